"""Checks that authors of plug-ins can run on their calibrator or model."""

import functools
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from simcal.calibration.objective import BP, Objective
from simcal.calibration.protocol import Fit, Recalibration, Status, family_of
from simcal.calibration.repricing import measure_fit
from simcal.calibration.solver import Solver
from simcal.kernels.black import black_price
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.catalogue import SAMPLE_WORLD
from simcal.models.family import Family
from simcal.models.parameters import declared
from simcal.scenarios.scenario import Scenario

_TOLERANCE = 2  # bp, between a reported fit error and repricing
_SAME_VOL, _REFIT = 1e-7, 3 * BP
_PATHS, _HORIZON = 2**16, 0.5
_PATH_ALLOWANCE = 0.015  # of the vol, beyond noise: time steps and smile formulas are approximate


def check_calibrator(calibrator: Any, grid: Grid | str = "default") -> None:
    """Test a `calibrator` on `grid`, and raise an AssertionError that lists each rule that it breaks.

    It fits a few rough Bergomi nodes. How good the fits are is a question for `backtest`.
    """
    grid, world = Grid.of(grid), SAMPLE_WORLD
    vols = next(Scenario(world, [0.25], grid=grid).steps(6)).implied_vol
    day0 = Recalibration(calibrator, grid, world.surface(grid)).day0
    assert day0 is not None
    start = np.repeat(day0.params, len(vols), axis=0)

    def fit(surfaces: np.ndarray, rows: Any = slice(None)) -> Fit:
        return Fit(*map(np.asarray, calibrator.fit(surfaces[rows].copy(), grid, start[rows].copy())))

    def same(first: Any, second: Any) -> bool:
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))

    def leaves_input_alone() -> bool:
        given = vols.copy(), start.copy()
        calibrator.fit(given[0], grid, given[1])
        return same(given, (vols, start))

    def reports_true_error() -> bool:
        true = measure_fit(
            family_of(calibrator, grid), whole.params, vols, grid, getattr(calibrator, "weights", None)
        ).fit_error
        gaps = Objective.on_grid(vols, grid).in_bp(abs(true - whole.fit_error))
        return bool((gaps <= _TOLERANCE + 0.01 * true / BP)[whole.status != Status.UNCHECKED].all())

    def isolates_an_empty_surface() -> bool:
        result = fit(np.concatenate([np.full_like(vols[:1], np.nan), vols[1:]]))
        flagged = result.status[0] in (Status.FAILED, Status.UNCHECKED)
        return flagged and same([part[1:] for part in result], [part[1:] for part in whole])

    whole = fit(vols)
    rules = {
        "each status is a computed `Status`": lambda: np.isin(whole.status, list(Status)[1:]).all(),
        "ordinary surfaces do not fail": lambda: (whole.status != Status.FAILED).all(),
        "`fit` leaves its arguments unchanged": leaves_input_alone,
        "the parameters are admissible, and `fit_error` is their repricing error": reports_true_error,
        "results do not depend on the order of the rows": lambda: same(
            fit(vols, slice(None, None, -1)), [p[::-1] for p in whole]
        ),
        "results do not depend on the other rows": lambda: same(
            fit(vols, slice(2, 3)), [p[2:3] for p in whole]
        ),
        "a surface without quotes fails, and spoils no other": isolates_an_empty_surface,
        "it can be pickled, for dask's workers": lambda: bool(cloudpickle.dumps(calibrator)),
    }
    _enforce(type(calibrator).__name__, rules)


def _enforce(name: str, rules: dict[str, Callable[[], Any]]) -> None:
    """Try every rule, and raise one error that lists those that fail or raise."""
    broken = []
    for rule, holds in rules.items():
        try:
            broken += [] if holds() else [rule]
        except Exception as error:
            broken.append(f"{rule} ({type(error).__name__}: {error})")
    if broken:
        raise AssertionError(f"{name} breaks these rules:\n- " + "\n- ".join(broken))


def check_model(model: Model | type[Model], grid: Grid | str = "default") -> None:
    """Test a `model` on `grid`, and raise an AssertionError that lists each rule that it breaks.

    Give a model with ordinary parameters; a class stands for its parameters' starts. If it makes paths, they
    must reprice its own half-year smile within 1.5% of each vol plus four standard errors.
    """
    kind, grid = model if isinstance(model, type) else type(model), Grid.of(grid)
    family = Family.of(kind, "flat")
    world = family.starting_model() if isinstance(model, type) else model
    expiries, surface = grid.times, functools.cache(lambda: world.surface(grid))

    def same(first: Any, second: Any) -> bool:
        return np.allclose(first, second, rtol=0, atol=_SAME_VOL)

    def takes_any_points() -> bool:
        strikes = np.exp(grid.log_strikes(surface()))
        flat = world.implied_vol(expiries.repeat(grid.shape[1])[::-1], strikes.ravel()[::-1])
        one = world.implied_vol(float(expiries[-1]), float(strikes[-1, 0]))
        return same(flat, surface().ravel()[::-1]) and same(one, surface()[-1, 0])

    def takes_array_fields() -> bool:
        usual = np.array([getattr(family.starting_model(), name) for name in family.names])
        rows = np.array([usual, 0.95 * usual + 0.05 * np.array([p.typical[1] for p in family.parameters])])
        strikes = np.tile([-0.05, 0, 0.05], (2, len(expiries), 1))
        alone = [family.build(row).implied_vol(expiries[:, None], np.exp(strikes[0, 0])) for row in rows]
        together = family.reference_vols(rows, expiries, strikes)
        return all(map(same, together, alone))

    def refits() -> bool:
        # An optional parameter keeps this model's value.
        fixed = {name: getattr(world, name) for name in declared(kind)[1]}
        solver = Solver(kind, curve="piecewise" if family.has_curve else "flat", fixed=fixed, starts=4)
        return bool(solver.fit(surface()[None], grid).fit_error[0] < _REFIT)

    def has_unit_moments() -> bool:
        return same(world.characteristic_function(np.array([-1e-9j, -1j + 1e-9j]), _HORIZON), 1)

    @functools.cache
    def spots() -> np.ndarray:
        step = next(Scenario(world, [_HORIZON]).steps(_PATHS))
        return step.spot / step.forward

    def is_martingale() -> bool:
        return bool(abs(spots().mean() - 1) <= 4 * spots().std() / np.sqrt(_PATHS))

    def paths_reprice() -> bool:
        strikes = np.exp(np.array([-1, 0, 1]) * world.implied_vol(_HORIZON, 1.0) * np.sqrt(_HORIZON))
        vols, puts = world.implied_vol(_HORIZON, strikes), np.maximum(strikes - spots()[:, None], 0)
        # The spot is a control variate.
        moves = spots()[:, None] - 1
        puts -= moves * ((puts - puts.mean(axis=0)) * moves).mean(axis=0) / moves.var()
        low, high = (
            black_price(vols * (1 + s * _PATH_ALLOWANCE), 1, strikes, _HORIZON, False) for s in (-1, 1)
        )
        noise = 4 * puts.std(axis=0) / np.sqrt(_PATHS)
        return bool(((puts.mean(axis=0) >= low - noise) & (puts.mean(axis=0) <= high + noise)).all())

    rules: dict[str, Callable[[], Any]] = {
        "its vols on the grid are finite and above 0": lambda: ((surface() > 0) & (surface() < np.inf)).all(),
        "`implied_vol` takes numbers and arrays in any order": takes_any_points,
        "the solver refits its own surface": refits,
        "it can be hashed, and pickled for dask's workers": lambda: (hash(world), cloudpickle.dumps(world)),
    }
    if kind.broadcasts:
        rules["fields that are arrays give each row's own vols, or `broadcasts` is False"] = (
            takes_array_fields
        )
    if kind.defines("characteristic_function"):
        rules["the characteristic function is 1 at 0 and at -i"] = has_unit_moments
    if kind.defines("step") or kind.defines("process"):
        rules["spot / forward is a martingale on its paths"] = is_martingale
        rules["its paths reprice its own smile"] = paths_reprice
    _enforce(kind.__name__, rules)
