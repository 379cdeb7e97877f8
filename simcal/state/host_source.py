"""Each date's market from a host engine's arrays, which are checked on the way in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.calibration.direct import DirectNet
from simcal.calibration.protocol import Recalibration
from simcal.errors import InputError, floats, increasing, one_of, whole_number
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.bergomi.model import RoughBergomi
from simcal.scenarios.correlation_forms import checked
from simcal.scenarios.mixing import mixing_matrix
from simcal.scenarios.rates import Economy
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.state.bridged_fixings import Ends, bridge_normals, bridged, realised_variance, short_variance
from simcal.state.fits import Calibration, Key, Models, constant
from simcal.state.host_returns import is_random
from simcal.state.market import MarketState, Timeline
from simcal.state.pilot import Need, Pilot
from simcal.state.shifted_fits import ShiftedPilot
from simcal.state.snapshot import Dividends, Factors, Snapshot
from simcal.state.source import Arrays, Source

SAME_SPOT = 1e-6  # relative, and more than float32 rounds by
HIGHEST_VOL = 10.0  # any above it is a sentinel
_PERCENT_FACTOR, _PERCENT_FLOOR = 25.0, 2.0  # a surface this far above day 0's, and this high, is in percent
# No first date lies so many standard deviations, plus such a log jump, from day 0 on every path.
_FAR_DEVIATIONS, _FAR_JUMP = 8.0, 0.5
_EXACT_FIT = (
    0.0025  # of the mean vol: a model misses its own surfaces by less, and others' by several times that
)


class HostSource(Source):
    """A host that hands in one date at a time. The arguments are those of `Host`, with times in years."""

    def __init__(
        self,
        markets: Mapping[str, Market],
        today: ArrayLike | Mapping[str, ArrayLike | None] | None,
        grid: Grid,
        outputs: np.ndarray,
        *,
        extra_times: np.ndarray,
        seed: int = 0,
        correlation: ArrayLike | None = None,
        currency: str | None = None,
        bond_tenors: ArrayLike | None = None,
    ) -> None:
        horizon = outputs[-1] if any(each.currency for each in markets.values()) else 0
        currencies = Currencies(markets, currency, horizon)
        super().__init__(markets, currencies, grid, outputs, whole_number("seed", seed, 0, 2**63 - 1))
        self.long_grid, self.vol_reach, self._extra_times = grid, grid.expiries[-1], extra_times
        self.bond_tenors = grid.times
        """The years to maturity of each step's bonds."""
        if bond_tenors is not None:
            self.bond_tenors = increasing("bond_tenors", bond_tenors, 0, MAX_HORIZON, above=True)
        names = tuple(markets)
        matrix = np.eye(len(names)) if correlation is None else checked("correlation", correlation, names)
        self.driver_correlations = None if correlation is None else (matrix, matrix)
        self.economy = Economy(currencies, (matrix, matrix), None)
        self._mixing = mixing_matrix(matrix)
        given = {
            name: today.get(name) if isinstance(today, Mapping) else pick("today", today, name, names)
            for name in names
        }
        self._surfaces = {
            name: None if vols is None else _screened("today", vols, grid.shape)
            for name, vols in given.items()
        }
        self.without_vols = [name for name, x in self._surfaces.items() if x is None or np.isnan(x).all()]
        """The underlyings without a day-0 surface, such as an FX rate that only converts."""
        self._surfaces |= dict.fromkeys(self.without_vols)
        self._spread = _Spread()

    def today(self) -> MarketState:
        spots = {name: [market.spot] for name, market in self.markets.items()}
        unknown = np.full(self.grid.shape, np.nan)
        vols = {name: (unknown if each is None else each)[None] for name, each in self._surfaces.items()}
        return self._state(Timeline.of_outputs(self.outputs), 0.0, range(1), spots, vols)

    def surfaces_today(self, keys: Iterable[tuple[str, Grid]]) -> list[np.ndarray | None]:
        return [self._surfaces[name] for name, _ in keys]

    def needs_short_fits(self, name: str, calibration: Calibration) -> bool:
        """A model that fits all of day 0's surface is taken to be the host's own."""
        if (vols := self._surfaces[name]) is None:
            return False
        key = calibration.model_key(name, self.vol_reach)
        fit = calibration.fitted_today([key], self.surfaces_today).starts[key].day0
        return not (fit and fit.fit_error[0] <= _EXACT_FIT * np.nanmean(vols))

    def states(
        self, timeline: Timeline, paths: range, names: Collection[str], inputs: Arrays
    ) -> Iterator[MarketState]:
        raise InputError("this host hands in its own dates: step one of its blocks")

    def pilot(
        self, timeline: Timeline, calibration: Calibration, needs: set[Need], paths: int, shifted: bool
    ) -> Pilot:
        """Spread nodes widely around day 0, since the host's paths are not known ahead."""
        partners = ShiftedPilot(calibration, needs, self.seed) if shifted else None

        today, states = calibration.on_day_0(self.today()).market(), dict[Key, np.ndarray]()

        def fit(need: Need, vols: np.ndarray, time: float) -> np.ndarray:
            name, key = need[0], calibration.model_key(*need)
            # Only a short fit changes with the date, as it reaches no further than its trades.
            if (is_short := key in calibration.short_fits) or key not in states:
                time = time if is_short else 0.0
                moved = dataclasses.replace(today.underlyings[name], time=time, surfaces=constant(vols))
                market = dataclasses.replace(today, time=time, underlyings={name: moved})
                models = Models(calibration, market, calibration.starts, {}, {})
                if partners:
                    partners.add(models, time, [key])
                states[key] = models.dynamics(key)[1]
            return states[key]

        pilot = Pilot.around(today, timeline.dates, timeline.is_shared, needs, fit, paths, self.seed)
        return partners.attached(pilot) if partners else pilot

    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        return self._extra_times

    def has_times(self, times: np.ndarray) -> np.ndarray:
        return np.zeros(len(times), bool)

    def payment_discounts(self, earlier: MarketState, market: MarketState, times: np.ndarray) -> np.ndarray:
        """Scale the earlier date's curve to match this date's discount factor: a host has none in between."""
        logs = np.log(earlier.discount) + earlier.currencies[None].discount.log(np.append(times, market.time))
        shares = (times[:, None] - earlier.time) / (market.time - earlier.time)
        return np.exp(logs[:-1] + shares * (np.log(market.discount) - logs[-1]))

    def scenario_to(self, time: float, calibration: Calibration, curves: Collection[str | None]) -> Scenario:
        """Let fits to day 0 stand in for the host's own model, which is not known."""
        for name in (name for name in curves if self.currencies[name].model is None):
            raise InputError(
                "the VarMargin of a swap must know how the host's rates move: give "
                f"{name or 'the market'} a `rate_model`"
            )
        if calibration.calibrator is None or (len(self.markets) > 1 and self.driver_correlations is None):
            raise InputError(
                "a host's VarMargin needs a calibrator and, for several underlyings, a `correlation`"
            )
        return Scenario(
            {name: self._stand_in(name, calibration) for name in self.markets},
            [time],
            market=self.markets,
            driver_correlation=self.driver_correlations or (np.eye(1), np.eye(1)),
            seed=self.seed,
            grid=self.grid,
            currency=self.currencies.base,
        )

    def _stand_in(self, name: str, calibration: Calibration) -> Model:
        """Return the pricing model if it is the host's own, and else rough Bergomi if that fits better.

        Heston meets a steep short skew with so much vol of vol that its variance often collapses within a
        margin period. Neither a rough world's vols nor a market's do that.
        """
        key, vols = (name, self.grid), self._surfaces[name]
        own = calibration.starts[key].day0
        if own and vols is not None and not own.fit_error[0] <= _EXACT_FIT * np.nanmean(vols):
            rough = Recalibration(DirectNet(RoughBergomi, curve="piecewise"), self.grid, vols)
            if rough.day0 and rough.day0.fit_error[0] < np.nan_to_num(own.fit_error[0], nan=np.inf):
                return rough.family.build(rough.day0.params[0])
        return calibration.model_today(key)

    def check_joint_rates(self, curves: Collection[str | None]) -> None:
        if len(curves) > 1:
            raise InputError(
                f"the VarMargin of swaps in {' and '.join(sorted(map(str, curves)))} must know how the "
                "host's rates move together: use SIMM, or give a `model` and its `rate_correlation`"
            )

    def unmodelled_rates(self) -> Collection[str | None]:
        return [name for name, each in self.currencies.items() if each.model is None]

    def describe(self) -> object:
        return self.seed, self.grid, [np.asarray(each, float).tobytes() for each in self._surfaces.values()]

    def observed(
        self,
        timeline: Timeline,
        step: int,
        paths: range,
        earlier: Ends | None,
        spot: Any = None,
        **arrays: Any,
    ) -> MarketState:
        """Return the market of `timeline.steps[step]`, from the arguments of `HostBlock.step`.

        `earlier` is of the step before, if there is one.
        """
        fixings = arrays.pop("fixings", None)
        state = self._state(timeline, float(timeline.steps[step]), paths, spot, **arrays)
        self._add_fixings(state, timeline, earlier, fixings)
        if spot is not None:  # fits alone need no spots or rates
            rates = arrays.get("discount"), arrays.get("bonds"), arrays.get("accounts")
            check_rates(self.currencies, *rates)
            _check_random_rates(state.time, timeline, self.currencies, self._spread, *rates)
        if arrays.get("bonds") is not None:
            check_bonds_reach(state.time, timeline, self.bond_tenors)
            _check_rate_options(state.time, timeline, self.currencies, self._spread, arrays["bonds"])
        for name, snapshot in state.underlyings.items() if step == 0 and spot is not None else ():
            self._check_first_spots(name, snapshot)
        return state

    def _add_fixings(
        self, state: MarketState, timeline: Timeline, earlier: Ends | None, fixings: Any
    ) -> None:
        """Give each underlying its spots since the date before. Fixings that the host lacks are bridged."""
        between, count, draws = timeline.fixings_before(state.time), len(state.paths), None
        if fixings is None and not len(between):
            return
        earlier = earlier or Ends.of(self.today())
        times = np.array([earlier.time, *between, state.time])
        for place, (name, snapshot) in enumerate(state.underlyings.items()):
            given = pick("fixings", fixings, name, self.markets)
            fixed = np.full((count, len(between)), np.nan) if given is None else given
            fixed = _shaped("fixings", fixed, (count, len(between))).T
            missing = np.isnan(fixed).all(axis=1)
            positive("fixings", fixed[~missing], fixed[~missing].shape)
            spots = np.vstack([np.broadcast_to(earlier.spots[name], count), fixed, snapshot.spot])
            if missing.any():
                if draws is None:
                    # Each step between two fixings or dates of the run has a draw of its own.
                    first = int(timeline.all_fixing_times.searchsorted(between[0])) + state.index
                    draws = bridge_normals(
                        self.seed, self._mixing, state.paths, range(first, first + len(times) - 1)
                    )
                if (today := self._surfaces[name]) is None:
                    variance = realised_variance(self.markets[name], times, spots)
                else:
                    variance = short_variance(self.grid, today, earlier.surfaces[name], snapshot.surfaces())
                spots = bridged(self.markets[name], times, spots, variance, draws[place])
            snapshot.spots_at = functools.partial(_rows_at, times[1:], spots[1:])

    def _check_first_spots(self, name: str, snapshot: Snapshot) -> None:
        market, time, today = self.markets[name], snapshot.time, self._surfaces[name]
        highest = np.nan_to_num(snapshot.surfaces() if today is None else today).max()
        far = _FAR_DEVIATIONS * highest * np.sqrt(time) + _FAR_JUMP
        distances = abs(np.log(snapshot.spot / market.forward(time)))
        if distances.min() > far if time > SAME_TIME else distances.max() > SAME_SPOT:
            raise InputError(
                f"the market of {name} has the spot {market.spot:g}, but the spots at time {time:g} "
                f"are near {np.median(snapshot.spot):g}: give the market the host's day-0 spot"
            )

    def _state(
        self,
        timeline: Timeline,
        time: float,
        paths: range,
        spot: Any,
        implied_vol: Any,
        discount: Any = None,
        bonds: Any = None,
        forwards: Any = None,
        accounts: Any = None,
    ) -> MarketState:
        count = len(paths)
        ends = time + np.array([0, *self.grid.expiries])
        base, maturities = self.currencies.base, time + np.array([0, *self.bond_tenors])
        if discount is None:
            discount = self.curves.day0[base](time)[0]
        discount = positive("discount", discount, (count,) if np.ndim(discount) else ())
        bonds = {
            name: _host_factors("bonds", each, maturities, np.ones(count))
            for name, each in by_currency("bonds", bonds, self.currencies).items()
        }
        accounts = {
            name: np.log(positive("accounts", each, (count,)))
            for name, each in by_currency("accounts", accounts, self.currencies).items()
        } | {base: -np.log(discount)}
        underlyings = {}
        for name in self.markets:
            given = np.full(count, np.nan) if spot is None else pick("spot", spot, name, self.markets)
            spots = given if spot is None and not timeline.fixing_times else positive("spot", given, (count,))
            if name in self.without_vols and isinstance(implied_vol, Mapping) and name not in implied_vol:
                vols = np.full((count, *self.grid.shape), np.nan)
            else:
                vols = pick("implied_vol", implied_vol, name, self.markets)
            vols = _screened("implied_vol", vols, (count, *self.grid.shape), self._surfaces[name])
            discounts, growth = self.curves.host_curves(name, time, bonds)
            if (spots <= (cash := Dividends(self.markets[name]))(time)).any():
                raise InputError(f"each spot of {name} must be above the value of its cash dividends to come")
            if forwards is not None:
                later = positive(
                    "forwards", pick("forwards", forwards, name, self.markets), (count, len(ends) - 1)
                )
                growth = _host_factors("forwards", later - cash(ends[1:]).T, ends, spots - cash(time))
            known = functools.partial(_rows_at, np.array([time]), spots[None])
            underlyings[name] = Snapshot(
                time,
                paths,
                spots,
                discounts,
                growth,
                self.grid,
                constant(vols),
                spots_at=known,
                dividends=cash,
                rate_variance=self.rate_variances.get(name),
            )
        currencies = self.curves.host_states(time, bonds, accounts)
        return MarketState(timeline.index(time), time, paths, discount, underlyings, currencies=currencies)


def pick(what: str, given: Any, name: str, names: Collection[str]) -> Any:
    """Return the part of an argument that is for one of the underlyings `names`."""
    if isinstance(given, Mapping) and name in given:
        return given[name]
    if given is None or (len(names) == 1 and not isinstance(given, Mapping)):
        return given
    raise InputError(f"{what} must be a mapping with an entry for each of {list(names)}")


def by_currency(what: str, given: Any, currencies: Currencies) -> dict[str | None, Any]:
    """Return an argument by currency. An array alone is the base currency's."""
    if not isinstance(given, Mapping):
        return {} if given is None else {currencies.base: given}
    return {one_of(f"each currency of {what}", name, currencies): each for name, each in given.items()}


def check_bonds_reach(time: float, timeline: Timeline, tenors: np.ndarray) -> None:
    if (trade := timeline.longest_swap) and trade[1] > time + tenors[-1] + SAME_TIME:
        raise InputError(
            f"trade {trade[0]!r} has {trade[1] - time:g} years to go, but the bonds reach "
            f"{tenors[-1]:g}: give longer `bond_tenors`"
        )


def check_rates(
    currencies: Currencies, discount: Any, bonds: Any, accounts: Any, needs_accounts: bool = True
) -> None:
    """Refuse a date that lacks the rates of a currency with a rate model."""
    base, with_bonds = currencies.base, by_currency("bonds", bonds, currencies)
    with_accounts = by_currency("accounts", accounts, currencies).keys() - {base}
    with_accounts |= {base} if discount is not None else set()
    for name in (name for name, currency in currencies.items() if currency.model):
        if name not in with_bonds or (needs_accounts and name not in with_accounts):
            account = f" and its `{'discount' if name == base else 'accounts'}`" * needs_accounts
            raise InputError(
                f"{name or 'the market'} has a rate model, so the host must give its `bonds`{account} "
                "on each date"
            )


class _Spread(dict[tuple[str, str | None, float], np.ndarray]):
    """Tells whether a host's rates differ by path. A block of one path is held against the first such."""

    def is_random(self, what: str, currency: str | None, time: float, given: Any) -> bool:
        logs = np.atleast_1d(np.log(floats(what, given)))
        if len(logs) == 1:
            first = self.setdefault((what, currency, time), logs)
            logs = np.concatenate([first, logs]) if first.shape == logs.shape else logs
        return any(map(is_random, np.atleast_2d(logs.T)))


def _check_random_rates(
    time: float,
    timeline: Timeline,
    currencies: Currencies,
    spread: _Spread,
    discount: Any,
    bonds: Any,
    accounts: Any,
) -> None:
    """Refuse random rates without bonds, while a trade would be wrong on day 0's forward rates."""
    with_bonds = by_currency("bonds", bonds, currencies)
    grown = by_currency("accounts", accounts, currencies) | {currencies.base: discount}
    for name, (trade, until) in timeline.curve_readers.items():
        if name in with_bonds or time >= until - SAME_TIME or (given := grown.get(name)) is None:
            continue
        what = "discount" if name == currencies.base else "accounts"
        if spread.is_random(what, name, time, np.ravel(given)):
            raise InputError(
                f"the paths differ in `{what}` at time {time:g}, so trade {trade!r} needs each one's curve"
                f"{f' in {name}' if name else ''}: give the host's `bonds` too"
            )


def _check_rate_options(
    time: float, timeline: Timeline, currencies: Currencies, spread: _Spread, bonds: Any
) -> None:
    """Refuse random bonds without a rate model, while a contract would be valued at no rate vol."""
    given = by_currency("bonds", bonds, currencies)
    for name, (trade, until) in timeline.rate_options.items():
        is_live = name in given and time < until - SAME_TIME
        if is_live and spread.is_random("bonds", name, time, np.atleast_2d(given[name])):
            raise InputError(
                f"the paths differ in `bonds` at time {time:g}, and trade {trade!r} is an option on rates, "
                f"which needs their vol: give {name or 'the market'} a `rate_model`"
            )


def _rows_at(times: np.ndarray, spots: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return spots[times.searchsorted(np.subtract(wanted, SAME_TIME))]


def _screened(name: str, values: Any, shape: tuple[int, ...], today: Any = None) -> np.ndarray:
    """Return a host's surfaces, with NaN for each sentinel and for all of a surface that is in percent."""
    masked = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values
    vols, limit = _shaped(name, masked, shape), HIGHEST_VOL
    if today is not None and np.isfinite(today).any():
        limit = min(max(_PERCENT_FACTOR * np.nanmedian(today), _PERCENT_FLOOR), limit)
    if vols.min() > 0 and vols.max() <= limit:
        return vols
    high, usual = (each.sum(axis=(-2, -1)) for each in (vols > limit, (vols > 0) & (vols <= limit)))
    if high.sum() > usual.sum():
        raise InputError(f"{name} must be in decimals (0.2 is 20%), but most of it is above {limit:.2g}")
    return np.where((vols > 0) & (vols <= HIGHEST_VOL) & (high <= usual)[..., None, None], vols, np.nan)


def _shaped(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    # A copy, since a host may reuse its arrays while a margin period is still open.
    array = floats(name, values).copy()
    if array.shape != shape:
        raise InputError(f"{name} must be shaped {shape}, not {array.shape}")
    return array


def positive(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = _shaped(name, values, shape)
    if not ((array > 0) & (array < np.inf)).all():
        raise InputError(f"{name} must be finite and above 0")
    return array


def _host_factors(name: str, values: Any, times: np.ndarray, first: np.ndarray) -> Factors:
    later = positive(name, values, (len(first), len(times) - 1)).T
    return Factors(times, np.log(np.vstack([first, later]) / first))
