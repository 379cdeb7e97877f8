"""simcal against its peers, side by side in one run. A peer that is not installed is left out.

Everything runs on one core unless a row says otherwise. A time is the best of several runs, after one to
warm up.
"""

import os

os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1"))
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3")

import functools
import time
from pathlib import Path

import numpy as np
import speed_peers as peers
from portfolio_book import parser
from printing import duration, print_table, rounded

import simcal as sc
from simcal.calibration.quote_fit import fit_quotes
from simcal.calibration.training_sets import own_surfaces

ROUGH, HESTON = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07), sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
GRID, MONTHS = sc.Grid.of("default"), np.arange(1, 61) / 12
# The paper's grid in whole days, which QuantLib needs.
PAPER = sc.Grid(np.round(365 * np.array(GRID.expiries)) / 365, moneyness=sc.Grid.of("paper").strikes)
OPTIONS = parser(__doc__)
OPTIONS.add_argument("parts", nargs="*", help="names of this file's functions")
GIVEN = OPTIONS.parse_args()


def sized(count):
    return max(count // 1000, 2) if GIVEN.small else count


def timed(work, units, repeats=3):
    """Return the seconds per unit, and the result."""
    best = np.inf
    for _ in range(1 if GIVEN.small else 1 + repeats):
        start = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - start)
    return best / units, result


def row(work, ours, peer="", against=None):
    """Return a row of the table. `against()` gives the peer's time, and a note on both sides' accuracy."""
    try:
        theirs, note = against() if against else (None, "")
    except ModuleNotFoundError as missing:
        theirs, note = None, f"{missing.name} is not installed"
    return work, duration(ours), peer, rounded(theirs / ours) if theirs else "", note


def path_cost(model, steps):
    def spots():
        run = sc.simulate(model, times=[1.0], paths=paths, steps_per_year=steps)
        return run.spot.compute(scheduler="sync")

    paths = sized(50_000_000 // steps)
    return timed(spots, paths * steps)[0]


def paths():
    def pfhedge(steps):
        counts = map(sized, (500, 4000))
        return min(timed(peers.pfhedge_rough(ROUGH, n, steps), n * steps, 1)[0] for n in counts), ""

    def heston_peers():
        count, makers = sized(10_000), peers.HESTON_PATHS.values()
        return min(timed(make(HESTON, count, 250), 250 * count, 1)[0] for make in makers), ""

    for steps in (250, 2500):
        against = functools.partial(pfhedge, steps)
        yield row(f"A rough Bergomi step, of {steps:,}", path_cost(ROUGH, steps), "pfhedge", against)
    fastest = f"The fastest of {', '.join(peers.HESTON_PATHS)}"
    yield row("A Heston step", path_cost(HESTON, 250), fastest, heston_peers)


def implied_vol():
    random = np.random.default_rng(0)
    vols, expiries, z = random.uniform([0.05, 0.02, -3], [1, 5, 3], (sized(200_000), 3)).T.copy()
    strikes = 100 * np.exp(z * vols * np.sqrt(expiries))
    options = sc.black_price(vols, 100, strikes, expiries, z > 0), 100.0, strikes, expiries, z > 0
    ours, found = timed(lambda: sc.implied_vol(*options), len(z), 10)

    def pyvolr():
        theirs, other = timed(peers.pyvolr_vols(*options), len(z))
        return theirs, f"Vols to {abs(found - vols).max():.0e}; the peer's to {abs(other - vols).max():.0e}"

    yield row("An implied vol", ours, "pyvolr", pyvolr)


@functools.cache
def heston_surfaces():
    """The paper's Heston ranges, without the cells beyond four standard deviations."""
    space = sc.Solver(sc.Heston).space(PAPER.expiries)
    params, vols = own_surfaces(space, PAPER, sized(400), np.random.default_rng(1))
    return params, within_four_deviations(vols)


def within_four_deviations(vols):
    z = PAPER.log_strikes(vols) / (vols[..., 5:6] * np.sqrt(PAPER.expiries)[:, None])
    return np.where(abs(z) > 4, np.nan, vols)


def heston_surface():
    params, vols = heston_surfaces()
    expiries, strikes = np.array(PAPER.expiries)[:, None], np.array(PAPER.strikes)
    ours, _ = timed(
        lambda: [sc.Heston(*p).implied_vol(expiries, strikes) for p in params.tolist()], len(params)
    )

    def pyfeng(count=40):
        theirs, calls = timed(lambda: [peers.pyfeng_calls(p, PAPER) for p in params[:count]], count)
        gaps = np.nanmax(abs(sc.implied_vol(calls, 1, strikes, expiries) - vols[:count]), axis=(1, 2))
        return theirs, f"The peer's worst vol is typically {1e4 * np.nanmedian(gaps):.0f} bp off"

    yield row("An exact Heston surface of 88 vols", ours, "PyFENG's COS, prices only", pyfeng)


@functools.cache
def quantlib_calibration():
    params, vols = (each[:20] for each in heston_surfaces())
    cost, found = timed(lambda: [peers.quantlib_fit(surface, PAPER) for surface in vols], len(vols), 1)
    return cost, np.median(abs(np.array(found) / params - 1))


def heston_calibration():
    params, vols = heston_surfaces()
    ours, fit = timed(lambda: sc.Solver(sc.Heston).fit(vols, PAPER), len(vols))

    def quantlib():
        theirs, error = quantlib_calibration()
        return (
            theirs,
            f"Parameters to {np.median(abs(fit.params / params - 1)):.0e}; the peer's to {error:.0e}",
        )

    yield row("An exact Heston calibration, cold", ours, "QuantLib's Levenberg-Marquardt", quantlib)


def rough_calibration():
    vols = next(sc.Scenario(ROUGH, [1.0], grid=PAPER).steps(sized(1000))).implied_vol.astype(float)
    vols = within_four_deviations(vols)
    ours, fit = timed(lambda: sc.Solver(sc.Heston).fit(vols, PAPER), len(vols))

    def quantlib(count=20):
        few = vols[:count]
        theirs, found = timed(lambda: [peers.quantlib_fit(surface, PAPER) for surface in few], len(few), 1)
        return theirs, f"Parameters agree to {np.median(abs(np.array(found) / fit.params[:count] - 1)):.0e}"

    yield row("The same on rough Bergomi nodes", ours, "QuantLib's Levenberg-Marquardt", quantlib)


@functools.cache
def paper_net(kind):
    """Trained briefly: time per node hardly depends on the weights."""
    space = sc.Solver(sc.RoughBergomi, curve="piecewise").space(GRID.expiries)
    data = own_surfaces(space, sc.Grid.of("paper"), max(sized(20_000), 200), np.random.default_rng(2))
    job = {"curve": "piecewise", "grid": "paper", "recipe": "paper", "data": data, "steps": sized(8000)}
    return sc.train(sc.RoughBergomi, kind=kind, **job), data[1].astype(np.float32)


def two_step():
    (net, vols), many, few = paper_net("surrogate"), sized(2000), sized(200)
    solver = sc.Solver(sc.RoughBergomi, curve="piecewise", pricer=net)
    ours, fit = timed(lambda: solver.fit(vols[:many], sc.Grid.of("paper")), many)

    def scipy():
        theirs, errors = timed(lambda: [peers.scipy_two_step(net, each.ravel()) for each in vols[:few]], few)
        own, other = 1e4 * fit.fit_error[:few].mean(), 1e4 * np.mean(errors)
        return theirs, f"Fit error {own:.1f} bp within bounds; the peer's {other:.1f} without"

    yield row("A two-step calibration of 11 parameters", ours, "The same net with SciPy's `lm`", scipy)


def direct_nets():
    net, vols = paper_net("direct")
    vols = np.tile(vols, (4, 1, 1))
    calibrator = sc.DirectNet(sc.RoughBergomi, curve="piecewise", net=net, check=False)
    ours, fit = timed(lambda: calibrator.fit(vols, sc.Grid.of("paper")), len(vols), 5)

    def tensorflow():
        rows, graphs = vols.reshape(len(vols), -1), peers.tensorflow_nets(net)[: 1 if GIVEN.small else None]
        runs = (timed(functools.partial(graph, rows), len(rows)) for graph in graphs)
        theirs, params = min(runs, key=lambda run: run[0])
        return theirs, f"The same weights; parameters agree to {np.median(abs(params - fit.params)):.0e}"

    yield row("The paper's direct net", ours, "`tf.function` at its best batch size", tensorflow)


def anchored_world():
    """The default fit to the quote file in SIMCAL_QUOTES, or else to that of `simcal init`."""
    file = os.environ.get("SIMCAL_QUOTES") or Path(sc.__file__).parent / "cli/templates/example_quotes.csv"
    fit = fit_quotes(sc.read_quotes(file), sc.RoughBergomi, curve="piecewise")
    return fit.model, fit.market


def job_cost(workers, world=ROUGH, market=None):
    def job():
        run = sc.simulate(world, MONTHS, paths, seed=1, market=market, calibrator=sc.DirectNet(sc.Heston))
        return run[["params", "fit_error", "status"]].compute(scheduler="threads", num_workers=workers)

    paths = sized(20_000)
    return timed(job, paths * len(MONTHS), 2)[0]


def whole_job():
    quantlib = "One QuantLib calibration", lambda: (quantlib_calibration()[0], "")
    nodes = [step.implied_vol for step in sc.Scenario(ROUGH, MONTHS[5::6], seed=7).steps(sized(8192))]
    net = sc.DirectNet(sc.Heston)
    fits = timed(lambda: [net.fit(vols, GRID) for vols in nodes], sized(8192) * len(nodes), 5)[0]
    yield row("The default direct net for Heston, checked and repaired", fits, *quantlib)
    yield row("A node of the main job: its path, surface and checked fit", job_cost(1), *quantlib)
    yield row("The same, anchored to quotes", job_cost(1, *anchored_world()), *quantlib)
    yield row("The main job's node on two cores", job_cost(2))
    fits, surface = sc.Recalibration(net), ROUGH.surface()[None]
    yield row("One surface alone, by `Recalibration.step`", timed(lambda: fits.step(surface), 1, 2000)[0])


if __name__ == "__main__":
    parts = (paths, implied_vol, heston_surface, heston_calibration, rough_calibration)
    parts += (two_step, direct_nets, whole_job)
    rows = (each for part in parts if part.__name__ in GIVEN.parts or not GIVEN.parts for each in part())
    print_table(["Work", "simcal", "Peer", "Ratio", "Accuracy"], rows)
