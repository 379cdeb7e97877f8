"""Time, memory and disk for a bank's book, stored with its spots, fits and exposure.

It has 9,500 vanillas and forwards, 400 single-name exotics and 100 worst-ofs to five years, on 20 rough
Bergomi underlyings, in 200 netting sets of which half have collateral. The direct net fits Heston on
5,000 paths x 60 dates. A small run compiles first.
"""

import contextlib
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from portfolio_book import BANK, MARKET, parser

import simcal as sc

KEEP = ["spot", "params", "fit_error", "status"]


def exotic(i, random, names, **terms):
    years = terms["expiry"]
    note = {
        "fixings": 4 * years,
        "coupon": 0.02,
        "coupon_level": 0.8,
        "protection_level": 0.65,
        "memory": True,
    }
    if len(names) > 1:
        return sc.Autocallable(
            underlying=names, basket="worst", **note, **terms | {"quantity": 100 * terms["quantity"]}
        )
    terms |= {"underlying": names[0]}
    option, large = (
        {"strike": random.uniform(90, 110), "fixings": 12 * years},
        {"quantity": 100 * terms["quantity"]},
    )
    return [
        lambda: sc.Autocallable(**note, **terms | large),
        lambda: sc.Barrier(
            option="put", kind="down-and-in", barrier=random.uniform(60, 80), **option, **terms
        ),
        lambda: sc.Asian(option="call", **option, **terms),
        lambda: sc.Cliquet(fixings=4 * years, local_cap=0.05, global_floor=0, **terms | large),
    ][i % 4]()


def book(names, vanillas, exotics, worst_ofs, sets, years):
    random, trades = np.random.default_rng(0), []
    for i in range(vanillas + exotics + worst_ofs):
        terms = {"id": f"t{i}", "netting_set": f"set {i % sets}", "quantity": random.choice([-1.0, 1.0])}
        chosen = random.choice(names, 1 if i < vanillas + exotics else 3, replace=False).tolist()
        if i >= vanillas:
            trades.append(exotic(i, random, chosen, expiry=int(random.integers(1, years + 1)), **terms))
            continue
        terms |= {"underlying": chosen[0], "strike": random.uniform(70, 130)}
        terms["expiry"] = random.integers(30, 365 * years + 1) / 365
        kind = random.choice(["call", "put", "call", "put", "forward"])
        trades.append(sc.Forward(**terms) if kind == "forward" else sc.European(option=str(kind), **terms))
    terms = [sc.NettingSet(f"set {i}", BANK, sc.Collateral() if i % 2 else None) for i in range(sets)]
    return sc.Portfolio(trades, terms)


def arguments(underlyings, *sizes, years=5):
    """Those of `sc.simulate`, but for the paths."""
    models = {
        f"U{i}": sc.RoughBergomi(xi=0.03 + 0.002 * i, eta=1.5 + 0.02 * i, rho=-0.8, hurst=0.1)
        for i in range(underlyings)
    }
    return {
        "model": models,
        "times": np.arange(1, 12 * years + 1) / 12,
        "market": MARKET,
        "correlation": 0.4 + 0.6 * np.eye(underlyings),
        "calibrator": sc.DirectNet(sc.Heston),
        "portfolio": book(list(models), *sizes, years),
    }


def stored(folder, paths, given):
    """The run, and the most that its store held."""
    most, write = 0, Path.replace

    def measured(part, file):
        nonlocal most
        if file.suffix == ".npz" or file.name == "zarr.json":
            most = max(most, sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file()))
        return write(part, file)

    Path.replace = measured
    try:
        return sc.simulate(paths=paths, store=folder, keep=KEEP, overwrite=True, **given), most
    finally:
        Path.replace = write


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--workers", type=int, help="on a local cluster of this many processes")
    options.add_argument("--vanillas", action="store_true", help="time 10,000 and 100,000 vanillas instead")
    options.add_argument("--store", help="keep the run here")
    chosen = options.parse_args()
    with contextlib.ExitStack() as stack:
        folder = chosen.store or stack.enter_context(tempfile.TemporaryDirectory())
        if chosen.workers:
            from distributed import Client

            local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
            client = stack.enter_context(Client(n_workers=chosen.workers, **local))
        stored(folder, 64, arguments(3, 20, 4, 1, 2, years=1))
        cases = [(3, 950, 8, 2, 20) if chosen.small else (20, 9500, 400, 100, 200)]
        if chosen.vanillas:
            cases = [(1, count // (10 if chosen.small else 1), 0, 0, 200) for count in (10_000, 100_000)]
        for case in cases:
            given, paths = arguments(*case), 1000 if chosen.small or chosen.vanillas else 5000
            elsewhere = sum(client.run(time.process_time).values()) if chosen.workers else 0
            wall, processor = time.perf_counter(), time.process_time()
            run, disk = stored(folder, paths, given)
            wall, processor = time.perf_counter() - wall, time.process_time() - processor
            cva, error = float(run.total_cva), float(run.total_cva_error)
            print(f"{run.sizes['trade']:,} trades: CVA {cva:.3f} +- {error:.3f}")
            print(f"  {wall:.1f} s, {processor:.1f} s of processor time here, {disk / 2**30:.2f} GB of disk")
            if chosen.workers:
                elsewhere = sum(client.run(time.process_time).values()) - elsewhere
                print(f"  {processor / (processor + elsewhere):.1%} of the work was in this process")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB (on Linux)")
