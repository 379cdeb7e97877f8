"""Time, memory and disk for a bank's book, stored with its spots, fits and exposure; then what-ifs.

It has 9,500 vanillas and forwards, 400 single-name exotics and 100 worst-ofs to five years, on 20 rough
Bergomi underlyings, in 200 netting sets of which half have collateral. The direct net fits Heston on
5,000 paths x 60 dates. A small run compiles first. The scenario file and the trades are written beside the
store. Each what-if adds an autocallable: to a netting set without collateral, to one with it, for a new
client, a year past the horizon and, with --simm, to a set under SIMM.
"""

import contextlib
import dataclasses
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from portfolio_book import BANK, MARKET, parser

import simcal as sc
from simcal.analyses.what_if import FIGURES
from simcal.trades.catalogue import TRADE_TYPES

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


def write_trades(path, trades):
    types, rows = {kind: name for name, kind in TRADE_TYPES.items()}, []
    for trade in trades:
        cells = {"type": types[type(trade)]}
        for field in dataclasses.fields(trade):
            if (value := getattr(trade, field.name)) != field.default or field.name == "quantity":
                cells[field.name] = " ".join(value) if isinstance(value, tuple) else str(value)
        rows.append(cells)
    pd.DataFrame(rows).to_csv(path, index=False)


def scenario_file(store, given, simm=None, capital=False):
    """Write `arguments` as files beside the store, and read them. `simm` is for the last netting set."""
    write_trades(store.with_suffix(".csv"), given["portfolio"].trades)
    lines = [
        f"paths = {given['paths']}",
        f"times = {given['times'].tolist()}",
        f"correlation = {given['correlation'].tolist()}",
        f"keep = {KEEP}",
        f"market = {{ spot = {MARKET.spot}, rate = {MARKET.rate}, dividend = {MARKET.dividend} }}",
        "calibrator = { name = 'direct' }",
        f"portfolio.file = '{store.stem}.csv'",
    ]
    lines += [f"portfolio.pricing.{key} = {each!r}" for key, each in vars(given["portfolio"].pricing).items()]
    for name, model in given["model"].items():
        terms = ", ".join(f"{key} = {getattr(model, key)}" for key in ("xi", "eta", "rho", "hurst"))
        lines.append(f"underlyings.{name}.model = {{ name = 'rough-bergomi', {terms} }}")
    sets, buckets = given["portfolio"].netting_sets, ", ".join(f"{name} = 5" for name in given["model"])
    for each in [*sets, sc.NettingSet("new client")]:
        table = f"portfolio.netting_sets.'{each.id}'"
        lines.append(f"{table}.counterparty = {{ hazard = {BANK.hazard}, recovery = {BANK.recovery} }}")
        if simm and each is sets[-1]:
            margin = f"{{ simm = '{simm.resolve()}', buckets = {{ {buckets} }} }}"
            lines.append(f"{table}.collateral.initial_margin = {margin}")
        elif each.collateral:
            lines.append(f"{table}.collateral = {{}}")
    lines += ["portfolio.capital.cost = 0.1"] * capital
    store.with_suffix(".toml").write_text("\n".join(lines) + "\n")
    return sc.read_scenario(store.with_suffix(".toml"))


def size(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file()) / 2**30


def timed(function, *given, **options):
    wall = time.perf_counter()
    return function(*given, **options), time.perf_counter() - wall


def what_ifs(store, verify, count=None):
    """Time the function, and the command with its start-up, against the run, in the first `count` cases."""
    file, run = sc.read_scenario(store.with_suffix(".toml")), sc.open_run(store, verify=False)
    whole, trades = float(store.with_suffix(".seconds").read_text()), store.with_suffix(".new.csv")
    terms, last = {each.id: each for each in file.netting_sets()}, file.portfolio.netting_sets[-1]
    end = round(file.scenario.times[-1])
    cases = {"no collateral": ("set 0", end), "collateral": ("set 1", end), "new client": ("new client", end)}
    cases |= {"past the horizon": ("set 0", end + 1)}
    cases |= {"SIMM": (last.id, end)} if last.initial_margin else {}
    for title, (home, years) in list(cases.items())[:count]:
        booking = {"id": "new", "netting_set": home, "quantity": 1.0, "expiry": years}
        note = exotic(0, np.random.default_rng(0), file.scenario.names[-1:], **booking)
        write_trades(trades, [note])
        book = {"portfolio": file.portfolio, "calibrator": file.calibrator, "netting_sets": [terms[home]]}
        table, function = timed(sc.what_if, run, file.scenario, [note], **book)
        line = [sys.executable, "-m", "simcal", "whatif", store, trades, "--json"]
        printed, command = timed(subprocess.check_output, line)
        assert json.loads(printed)["data_vars"]["cva"]["data"] == table.cva.values.tolist()
        times = f"{function:.1f} s by sc.what_if ({function / whole:.1%} of the run)"
        times += f", {command:.1f} s by the command"
        print(f"what-if, {title}: {times}", *table.reasons, sep="; valued again, since ")
        if verify:
            again, slow = timed(sc.what_if, run.drop_encoding(), file.scenario, [note], **book)
            error = float(abs(table / again - 1)[FIGURES].sel(case="after").to_dataarray().max())
            print(
                f"  valuing the set again takes {slow:.1f} s, and no figure differs by more than {error:.0e}"
            )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--workers", type=int, help="on a local cluster of this many processes")
    options.add_argument("--vanillas", action="store_true", help="time 10,000 and 100,000 vanillas instead")
    options.add_argument("--store", type=Path, help="keep the run here")
    options.add_argument("--what-if", action="store_true", help="time only that, on an earlier --store")
    options.add_argument("--simm", type=Path, help="a SIMM calibration, for one of the netting sets")
    options.add_argument("--verify", action="store_true", help="value each what-if's set again, and compare")
    options.add_argument("--capital", action="store_true", help="run again with KVA, and give the extra time")
    chosen = options.parse_args()
    if chosen.what_if:
        sys.exit(what_ifs(chosen.store, chosen.verify) if chosen.store else "--what-if needs --store")
    with contextlib.ExitStack() as stack:
        store = chosen.store or Path(stack.enter_context(tempfile.TemporaryDirectory()), "bank.zarr")
        if chosen.workers:
            from distributed import Client

            local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
            client = stack.enter_context(Client(n_workers=chosen.workers, **local))
        if not chosen.small:
            first = scenario_file(store, arguments(3, 20, 4, 1, 2, years=1) | {"paths": 64})
            first.simulate(store, overwrite=True)
        cases = [(1, 8, 0, 0, 2) if chosen.small else (20, 9500, 400, 100, 200)]
        if chosen.vanillas:
            cases = [(1, count // (10 if chosen.small else 1), 0, 0, 200) for count in (10_000, 100_000)]
        for case in cases:
            paths = 64 if chosen.small else 1000 if chosen.vanillas else 5000
            given = arguments(*case, years=1 if chosen.small else 5) | {"paths": paths}
            file = scenario_file(store, given, chosen.simm)
            elsewhere = sum(client.run(time.process_time).values()) if chosen.workers else 0
            processor = time.process_time()
            run, wall = timed(file.simulate, store, overwrite=True)
            processor = time.process_time() - processor
            store.with_suffix(".seconds").write_text(str(wall))
            cva, error = float(run.total_cva), float(run.total_cva_error)
            print(f"{run.sizes['trade']:,} trades: CVA {cva:.3f} +- {error:.3f}")
            print(f"  {wall:.1f} s, {processor:.1f} s of processor time here")
            print(
                f"  {size(store):.2f} GB of disk, of which {size(store / 'netted'):.2f} GB are netted values"
            )
            if chosen.workers:
                elsewhere = sum(client.run(time.process_time).values()) - elsewhere
                print(f"  {processor / (processor + elsewhere):.1%} of the work was in this process")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB (on Linux)")
        if not chosen.vanillas:
            what_ifs(store, chosen.verify, 1 if chosen.small else None)
        if chosen.capital:
            other = store.with_stem(f"{store.stem}-capital")
            run, seconds = timed(
                scenario_file(other, given, chosen.simm, True).simulate, other, overwrite=True
            )
            print(
                f"with capital: KVA {float(run.total_kva):.3f}; {seconds:.1f} s, or {seconds / wall - 1:+.0%}"
            )
