"""`Historical`, the real-world scenario model."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, one_of
from simcal.files import PathLike
from simcal.kernels.simd import LANES
from simcal.lazy import lazy
from simcal.market.dates import as_date
from simcal.market.grid import Grid
from simcal.market.history import History, on_common_dates
from simcal.market.surface import VolSurface
from simcal.models.base import Model, checked_points
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.historical import estimation, paths, storage
from simcal.models.historical.smiles import FIRST_FACTOR, FactorSurfaces, Slices, coordinates
from simcal.models.process import Process

if TYPE_CHECKING:
    import xarray as xr

    from simcal.market.history import Day, Splits

FEWEST_STEPS = 200
"""A year. Longer steps would hide whole days of the history from the fixings and dates inside them."""
_ROUND_UP = 0.7  # of a trading day, so that a horizon of half a calendar day has one, and two weeks have ten


@dataclass(frozen=True, eq=False, repr=False)
class Historical(Model):
    """Spots and whole surfaces that move as they did in a history. Make one with `fit` or `load`.

    A few factors of the surface revert to history's mean. Each path replays runs of consecutive days, with
    each day's return scaled by the path's own short ATM vol. In a scenario it starts from the market's
    surface, or else from the history's last. It is no pricing model, so XVA on it is refused.
    """

    moves: estimation.Moves
    factors: np.ndarray
    """Their values on day 0."""
    shift: np.ndarray
    """What stresses have added to the coordinates of all its surfaces."""
    notes: tuple[str, ...] = ()
    """What the fit left out or assumed."""
    broadcasts: ClassVar[bool] = False
    real_world: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.moves, estimation.Moves):
            raise InputError("make a Historical with sc.Historical.fit(history)")
        if self.factors.shape != self.moves.kept.shape or self.shift.shape != self.moves.centre.shape:
            raise InputError("the factors and the shift of a Historical do not fit its moves")

    @classmethod
    def fit(
        cls,
        history: xr.Dataset | Mapping[str, xr.Dataset],
        *,
        period: tuple[Day, Day] | None = None,
        borrow: Mapping[str, str] | None = None,
        splits: Splits | Mapping[str, Splits] | None = None,
    ) -> Any:
        """Fit a daily history, as `read_history` gives it. Print the result to see what was left out.

        Several underlyings come as a mapping by name, or along a dimension `underlying`. The result is then a
        dict of models that replay the same days. `borrow` maps each underlying with closes alone to the one
        whose surfaces stand in; it may be left out if only one has surfaces.

        With a stress `period` (first date, last date), paths replay only its days and revert to its mean
        surface. `splits` maps ex-dates to new shares per old one, by underlying if there are several.
        """
        datasets = _by_name(history)
        if datasets is None:
            only = History.of(cast("xr.Dataset", history), splits=cast("Splits", splits))
            return fit_together([only], period, {})[only.name]
        by_name = {
            one_of("each name in splits", name, datasets): each for name, each in (splits or {}).items()
        }
        histories = [
            History.of(each, name, cast("Splits", by_name.get(name))) for name, each in datasets.items()
        ]
        return fit_together(on_common_dates(histories), period, borrow or {})

    def save(self, path: PathLike) -> None:
        """Write the model to a file, which `Historical.load` reads."""
        storage.save(path, [_entry(None, self)])

    @classmethod
    def load(cls, path: PathLike) -> Any:
        """Read a model, or a dict of models, that `save` wrote."""
        models = {each.name: cls(*each[1:]) for each in storage.load(path)}
        return models.get(None) or JointHistorical({str(name): each for name, each in models.items()})

    def __repr__(self) -> str:
        first, last = self.moves.days[[0, -1]].astype("datetime64[D]")
        summary = f"{len(self.moves.days):,} days from {first} to {last}, {len(self.factors)} factors"
        return "\n".join([f"Historical({summary}, hash {self._hash[:12]})", *self.notes])

    def describe(self) -> dict[str, Any]:
        """Return what tells this model from another in a run's recipe."""
        return {"days": len(self.moves.days), "hash": self._hash}

    @lazy
    def _hash(self) -> str:
        arrays = *dataclasses.astuple(self.moves), self.factors, self.shift
        return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Historical) and self._hash == other._hash

    def __hash__(self) -> int:
        return hash(self._hash)

    @property
    def centre(self) -> np.ndarray:
        """Return the coordinates of the surface to which paths revert."""
        return self.moves.centre + self.shift

    @lazy
    def factor_surfaces(self) -> FactorSurfaces:
        return FactorSurfaces(self.moves.knots, self.centre, self.moves.loadings)

    def state(self, tiles: int) -> np.ndarray:
        """Return the state of paths on day 0."""
        return lanes_of(np.tile(np.append(0, self.factors), (tiles * LANES, 1)))

    def with_factors(self, factors: np.ndarray) -> Historical:
        """Return the model with other values of its factors on day 0."""
        same = np.array_equal(factors, self.factors)
        return self if same else dataclasses.replace(self, factors=factors.astype(float))

    def started_from(self, surface: VolSurface) -> Historical:
        """Return the model with the factors that come closest to today's surface."""
        return self.started_from_each(lambda grid: surface.surface(grid)[None])[0]

    def started_from_each(self, vols_on: Callable[[Grid], np.ndarray]) -> list[Historical]:
        """Return a model for each of the surfaces (surface, expiry, z) that `vols_on` gives on a grid."""
        grid = Grid(self.moves.knots, z=self.moves.z)
        return [self.with_factors(each) for each in self.moves.factors_of(coordinates(vols_on(grid), grid))]

    @property
    def _today(self) -> np.ndarray:
        return self.centre + np.einsum("f,fce->ce", self.factors, self.moves.loadings)

    def with_vol_shift(self, shift: float) -> Historical:
        """Add `shift` to today's ATM vols. Later ones rise in the same proportion."""
        vols, change = np.exp(self._today[0]), np.zeros_like(self.shift)
        if vols.min() + shift <= 0:
            raise InputError(f"a vol shift of {shift:g} takes an ATM vol of {vols.min():.3g} below 0")
        change[0] = np.log1p(shift / vols)
        return dataclasses.replace(self, shift=self.shift + change)

    def with_skew_shift(self, shift: float) -> Historical:
        """Add `shift` to the SSVI rho of each of today's smiles."""
        level, skew, curvature = today = self._today
        width = np.hypot(skew, 2 * curvature)
        if abs(rho := skew / width + shift).max() >= 1:
            raise InputError(f"a skew shift of {shift:g} takes a smile's rho to {max(rho, key=abs):.2f}")
        moved = np.array([level, width * rho, 0.5 * width * np.sqrt(1 - rho**2)])
        return dataclasses.replace(self, shift=self.shift + moved - today)

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        expiries, log_strikes, _ = checked_points(expiry, moneyness)
        distinct, places = np.unique(expiries, return_inverse=True)
        slices = self.factor_surfaces.slices(self.state(1), distinct)
        own = Slices(*(each[places.reshape(expiries.shape), 0, 0] for each in slices))
        return np.sqrt(own.total_variance(log_strikes) / expiries)[()]

    def process(self, times: np.ndarray) -> HistoricalProcess:
        return HistoricalProcess(self, times)


class HistoricalProcess(Process):
    """A state's rows are the log spot, the first day of the current run, and the factors.

    A step takes the whole days of history that fall in it. Its second normal picks a new run where one is
    due, so underlyings with the same second driver replay the same days.
    """

    smiles_follow_spot = True

    def __init__(self, model: Historical, times: np.ndarray) -> None:
        self.model, self.times, moves = model, times, model.moves
        self._days = np.floor(times * moves.days_per_year + _ROUND_UP).astype(np.int64)
        self._shocks = np.column_stack([moves.shocks, moves.levers]).astype(np.float32)
        self._run_length = moves.run_length
        # Later columns are the factors'. The first has half the spot's variance per day, the centre of the
        # short ATM vol, and the limits of the pull and of the stress.
        shares = np.append(0.5 * moves.run_variance, 1 - moves.kept)
        short_vol = np.append(model.centre[0, moves.short], moves.loadings[:, 0, moves.short])
        pull, leverage = 0 * shares + estimation.FULL_PULL, np.append(moves.most_stress, moves.leverage)
        self._constants = np.array([shares, short_vol, pull, leverage], np.float32)
        self._realised = float(moves.shocks[:, 0].var() * moves.days_per_year)

    @property
    def dynamics(self) -> Dynamics:  # type: ignore[override]
        """Refuse, since a history is no pricing model."""
        raise InputError(
            "a Historical world moves spots and surfaces, but prices no path-dependent trade: give a "
            "calibrator, such as sc.DirectNet(sc.Heston), whose model is then fitted at each node"
        )

    def start(self, tiles: int) -> np.ndarray:
        return self.model.state(tiles)

    def advance(
        self,
        state: np.ndarray,
        steps: range,
        spot_normals: np.ndarray,
        own_normals: np.ndarray,
        skipped: int,
        record: np.ndarray,
    ) -> None:
        days = self._days[steps.start : steps.stop + 1]
        paths.advance(
            state, self._constants, self._shocks, days, self._run_length, own_normals, skipped, record
        )

    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        log_vol = self._constants[1, 0]
        for row, loading in enumerate(self._constants[1, 1:], FIRST_FACTOR):
            log_vol = log_vol + loading * state[:, row]
        return (self._realised * np.exp(2 * log_vol.astype(float))).astype(np.float32)

    def mean_variance(self, state: np.ndarray, step: int, horizon: float) -> np.ndarray:
        """Return the fair variance that the surface prices or, inside a step, the one that paths realise."""
        if horizon <= 1.001 / FEWEST_STEPS:
            return self.variance(state, step, state[:, 0])
        return self.model.factor_surfaces.slices(state, np.array([horizon])).fair_variance()[0] / horizon

    def model_at(self, state: np.ndarray, step: int, path: int) -> Historical:
        return self.model.with_factors(state[path // LANES, FIRST_FACTOR:, path % LANES])

    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        return self.model.factor_surfaces.vols(state, count, grid)


class JointHistorical(dict[str, Historical]):
    """The models of several underlyings by name, which replay the same days."""

    def save(self, path: PathLike) -> None:
        """Write the models to one file, which `Historical.load` reads."""
        storage.save(path, [_entry(name, model) for name, model in self.items()])


def _entry(name: str | None, model: Historical) -> storage.Entry:
    return storage.Entry(name, model.moves, model.factors, model.shift, model.notes)


def _by_name(history: Any) -> Mapping[str, xr.Dataset] | None:
    """Return each underlying's Dataset, or None for the history of one without a name."""
    if "underlying" in getattr(history, "dims", ()):
        return {str(name): history.sel(underlying=name) for name in history["underlying"].values}
    if not isinstance(history, Mapping) or hasattr(history, "data_vars"):
        return None
    if not history:
        raise InputError("the history must hold at least one underlying")
    return history


def fit_together(
    histories: list[History], period: tuple[Day, Day] | None, borrow: Mapping[str, str]
) -> JointHistorical:
    """Fit checked histories that have the same dates. The other arguments are those of `Historical.fit`."""
    if period is not None and not (isinstance(period, tuple | list) and len(period) == 2):
        raise InputError("period must be a first and a last date, as in ('2008-01-01', '2009-12-31')")
    ends = period and (np.datetime64(as_date(period[0])), np.datetime64(as_date(period[1])))
    chosen = estimation.checked_days(histories[0], ends)
    quoted = {each.name: each for each in histories if each.vols is not None}
    for name in borrow:
        one_of("each borrower", name, [each.name for each in histories if each.name not in quoted])
    fitted, models = {name: estimation.surface_coordinates(each) for name, each in quoted.items()}, {}
    for history in histories:
        lender = quoted.get(history.name) or _lender(history.name, borrow, quoted)
        grid, surfaces = fitted[lender.name]
        if lender is not history:
            own, other = (np.diff(np.log(each.spots))[history.one_day].std() for each in (history, lender))
            surfaces = surfaces + np.array([np.log(own / other), 0, 0])[:, None]
            history = history.noting(
                f"Surfaces are those of {lender.name} times {own / other:.3g}, the ratio of realised vols."
            )
        moves = estimation.estimate(history, lender, grid, surfaces, chosen)
        notes = *history.notes, *estimation.remarks(history, grid.times)
        models[history.name] = Historical(moves, moves.factors_of(surfaces[-1:])[0], 0 * moves.centre, notes)
    return JointHistorical(models)


def _lender(name: str, borrow: Mapping[str, str], quoted: Mapping[str, History]) -> History:
    """Return the history whose surfaces stand in for an underlying with closes alone."""
    if not quoted:
        raise InputError(f"{name} has closes alone: fit it together with an underlying that has surfaces")
    if name not in borrow and len(quoted) > 1:
        raise InputError(
            f"{name} has closes alone: say whose surfaces stand in, "
            f"as in borrow={ {name: next(iter(quoted))} }"
        )
    return quoted[one_of(f"the lender of {name}", borrow.get(name, next(iter(quoted))), quoted)]
