"""simcal against its peers, side by side in one run. docs/performance.md explains each line.

    python examples/benchmarks/speed.py [NAME ...]

Everything runs on one core unless a line says otherwise. A time is the best of several runs, after one to
warm up.
"""

import os
import sys

os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1"))
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3")

import functools
import time
from pathlib import Path

import numpy as np
import speed_peers as peers

import simcal as sc
from simcal.calibration.quote_fit import fit_quotes
from simcal.calibration.training_sets import own_surfaces

ROUGH, HESTON = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07), sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
GRID, MONTHS = sc.Grid.of("default"), np.arange(1, 61) / 12
# The paper's grid in whole days, which QuantLib needs.
PAPER = sc.Grid(np.round(365 * np.array(GRID.expiries)) / 365, moneyness=sc.Grid.of("paper").strikes)


def timed(work, units, repeats=3):
    """Seconds per unit, and the result."""
    result, best = work(), np.inf
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best / units, result


def show(work, ours, peer, theirs, target, note=""):
    ours_text, theirs_text = (
        f"{1e9 * t:,.1f} ns" if t < 1e-6 else f"{1e6 * t:,.2f} us" for t in (ours, theirs)
    )
    print(
        f"{work}: {ours_text}; {peer} {theirs_text}; {theirs / ours:,.1f}x (target {target:,}x) {note}",
        flush=True,
    )


def path_cost(model, steps):
    def spots():
        return sc.simulate(model, times=[1.0], paths=paths, steps_per_year=steps).spot.compute(
            scheduler="sync"
        )

    paths = 50_000_000 // steps
    return timed(spots, paths * steps)[0]


def paths():
    costs = {steps: path_cost(ROUGH, steps) for steps in (250, 2500)}
    for steps, cost in costs.items():
        theirs = min(timed(peers.pfhedge_rough(ROUGH, n, steps), n * steps, 1)[0] for n in (500, 4000))
        show(
            f"rough Bergomi step, of {steps}",
            cost,
            "pfhedge",
            theirs,
            20,
            f"({cost / costs[250]:.2f} of the first)",
        )
    theirs = {
        name: timed(make(HESTON, 10_000, 250), 2_500_000, 1)[0] for name, make in peers.HESTON_PATHS.items()
    }
    fastest = min(theirs, key=theirs.get)
    show("Heston QE step", path_cost(HESTON, 250), fastest, theirs[fastest], 10)


def implied_vol():
    random = np.random.default_rng(0)
    vols, expiries, z = random.uniform([0.05, 0.02, -3], [1, 5, 3], (200_000, 3)).T.copy()
    strikes = 100 * np.exp(z * vols * np.sqrt(expiries))
    options = sc.black_price(vols, 100, strikes, expiries, z > 0), 100.0, strikes, expiries, z > 0
    ours, found = timed(lambda: sc.implied_vol(*options), len(z), 10)
    theirs, other = timed(peers.pyvolr_vols(*options), len(z))
    show(
        "implied vol",
        ours,
        "pyvolr",
        theirs,
        8,
        f"(errors {abs(found - vols).max():.0e}, {abs(other - vols).max():.0e})",
    )


@functools.cache
def heston_surfaces():
    """The paper's Heston ranges, without the cells beyond four standard deviations."""
    space = sc.Solver(sc.Heston).space(PAPER.expiries)
    params, vols = own_surfaces(space, PAPER, 400, np.random.default_rng(1))
    z = PAPER.log_strikes(vols) / (vols[..., 5:6] * np.sqrt(PAPER.expiries)[:, None])
    return params, np.where(abs(z) > 4, np.nan, vols)


def heston_surface():
    (params, vols), expiries, strikes = (
        heston_surfaces(),
        np.array(PAPER.expiries)[:, None],
        np.array(PAPER.strikes),
    )
    ours, _ = timed(
        lambda: [sc.Heston(*p).implied_vol(expiries, strikes) for p in params.tolist()], len(params)
    )
    theirs, calls = timed(lambda: [peers.pyfeng_calls(p, PAPER) for p in params[:40]], 40)
    gap = np.nanmedian(np.nanmax(abs(sc.implied_vol(calls, 1, strikes, expiries) - vols[:40]), axis=(1, 2)))
    show(
        "exact Heston surface", ours, "PyFENG COS", theirs, 100, f"(its median worst vol is off by {gap:.0e})"
    )


@functools.cache
def quantlib_calibration():
    params, vols = heston_surfaces()
    cost, found = timed(lambda: [peers.quantlib_fit(surface, PAPER) for surface in vols[:20]], 20, 1)
    return cost, np.median(abs(np.array(found) / params[:20] - 1))


def heston_calibration():
    (params, vols), (theirs, error) = heston_surfaces(), quantlib_calibration()
    ours, fit = timed(lambda: sc.Solver(sc.Heston).fit(vols, PAPER), len(vols))
    errors = f"(median parameter errors {np.median(abs(fit.params / params - 1)):.0e}, {error:.0e})"
    show("exact Heston calibration", ours, "QuantLib", theirs, 700, errors)


@functools.cache
def paper_net(kind):
    """Trained briefly: time per node hardly depends on the weights."""
    job = {"curve": "piecewise", "grid": "paper"}
    space = sc.Solver(sc.RoughBergomi, curve="piecewise").space(GRID.expiries)
    data = own_surfaces(space, sc.Grid.of("paper"), 20_000, np.random.default_rng(2))
    return sc.train(sc.RoughBergomi, kind=kind, recipe="paper", data=data, steps=8000, **job), data[1].astype(
        np.float32
    )


def two_step():
    net, vols = paper_net("surrogate")
    solver = sc.Solver(sc.RoughBergomi, curve="piecewise", pricer=net)
    ours, fit = timed(lambda: solver.fit(vols[:2000], sc.Grid.of("paper")), 2000)
    theirs, errors = timed(
        lambda: [peers.scipy_two_step(net, surface.ravel()) for surface in vols[:200]], 200
    )
    note = f"(mean fit errors {1e4 * fit.fit_error[:200].mean():.2f}, {1e4 * np.mean(errors):.2f} bp)"
    show("two-step calibration", ours, "NumPy and SciPy", theirs, 20, note)


def direct_nets():
    net, vols = paper_net("direct")
    vols, calibrator = (
        np.tile(vols, (4, 1, 1)),
        sc.DirectNet(sc.RoughBergomi, curve="piecewise", net=net, check=False),
    )
    ours, fit = timed(lambda: calibrator.fit(vols, sc.Grid.of("paper")), len(vols), 5)
    rows, (graphs, predict) = vols.reshape(len(vols), -1), peers.tensorflow_nets(net)
    theirs = {label: timed(functools.partial(run, rows), len(rows)) for label, run in graphs.items()}
    best = min(theirs, key=lambda label: theirs[label][0])
    note = f"(median gap {np.median(abs(theirs[best][1] - fit.params)):.0e})"
    show("the paper's direct net", ours, f"tf.function {best}", theirs[best][0], 2, note)
    nodes = [step.implied_vol for step in sc.Scenario(ROUGH, MONTHS[5::6], seed=7).steps(8192)]
    calibrator = sc.DirectNet(sc.Heston)
    ours, fits = timed(lambda: [calibrator.fit(vols, GRID) for vols in nodes], 8192 * len(nodes), 5)
    note = f"({np.mean([fit.status == sc.Status.REPAIRED for fit in fits]):.3%} repaired)"
    show(
        "default direct net, checked",
        ours,
        "Keras predict",
        timed(lambda: predict(rows), len(rows))[0],
        2,
        note,
    )


def anchored_world():
    """The default fit to the quote file in SIMCAL_QUOTES, or else to that of `simcal init`."""
    file = os.environ.get("SIMCAL_QUOTES") or Path(sc.__file__).parent / "cli/templates/example_quotes.csv"
    fit = fit_quotes(sc.read_quotes(file), sc.RoughBergomi, curve="piecewise")
    return fit.model, fit.market


def job(paths, workers, world=ROUGH, market=None):
    run = sc.simulate(
        world, times=MONTHS, paths=paths, seed=1, market=market, calibrator=sc.DirectNet(sc.Heston)
    )
    return run[["params", "fit_error", "status"]].compute(scheduler="threads", num_workers=workers)


def whole_job():
    one, two = (timed(functools.partial(job, 20_000, workers), 1_200_000, 2)[0] for workers in (1, 2))
    show("whole job per node", one, "one QuantLib calibration", quantlib_calibration()[0], 35_000)
    anchored = timed(functools.partial(job, 20_000, 1, *anchored_world()), 1_200_000, 2)[0]
    show(
        "the same, anchored to quotes",
        anchored,
        "one QuantLib calibration",
        quantlib_calibration()[0],
        25_000,
    )
    show("whole job on two cores", two, "on one", one, 1.8)

    def stepped(paths):
        fits = sc.Recalibration(sc.DirectNet(sc.Heston), GRID, ROUGH.surface())
        return [fits.step(step.implied_vol) for step in sc.Scenario(ROUGH, MONTHS, seed=1).steps(paths)]

    show("a step of 1,000 paths, per node", timed(lambda: stepped(1000), 60_000)[0], "in bulk", one, 0.5)
    fits, surface = sc.Recalibration(sc.DirectNet(sc.Heston)), ROUGH.surface()[None]
    print(f"one surface: {1e6 * timed(lambda: fits.step(surface), 1, 2000)[0]:.1f} us (target 50)")


if __name__ == "__main__":
    parts = (paths, implied_vol, heston_surface, heston_calibration, two_step, direct_nets, whole_job)
    for name in sys.argv[1:] or [part.__name__ for part in parts]:
        {part.__name__: part for part in parts}[name]()
