"""Each date's market, from simcal's scenarios or from a host's arrays. The two differ only here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from simcal.errors import InputError, floats, one_of
from simcal.lazy import lazy
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.pricing.valuer import MarketState
from simcal.scenarios.nodes import Nodes, Step
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.curves import NodeCurves
from simcal.state.snapshot import Dividends, Factors, Snapshot

_HIGHEST_VOL = 10.0  # any above it is a sentinel
_PERCENT_FACTOR, _PERCENT_FLOOR = 25.0, 2.0  # a surface this far above day 0's, and this high, is in percent
_NO_TIMES = np.empty(0)


class Source:
    """What own and host scenarios share: the day-0 `markets`, the `grid` and the valuation `dates` from 0.

    `fixing_times` are those of each underlying's trades.
    """

    def __init__(
        self,
        markets: Mapping[str, Market],
        grid: Grid,
        dates: np.ndarray,
        fixing_times: Mapping[str, np.ndarray] | None = None,
        currencies: Currencies | None = None,
    ) -> None:
        self.markets, self.grid, self.dates, self.fixing_times = markets, grid, dates, fixing_times or {}
        self.rates = NodeCurves(markets, currencies or Currencies(markets, horizon=0))
        self.bond_tenors: Any = grid.expiries
        """The years to maturity of a host's bonds."""

    def _index(self, time: float) -> int:
        return int(self.dates.searchsorted(time - SAME_TIME))

    def of_step(self, step: Step, names: Iterable[str] | None = None) -> MarketState:
        underlyings, rates = {}, step.rates
        for name in step.nodes if names is None else names:
            nodes = step[name]
            underlyings[name] = Snapshot(
                step.time,
                nodes.paths,
                nodes.spot,
                *self.rates.curves(name, step.time, rates),
                self.grid,
                functools.partial(getattr, nodes, "implied_vol"),
                nodes=nodes,
                dividends=Dividends(self.markets[name]),
                spots_at=_Fixings(nodes, self.fixing_times.get(name, _NO_TIMES)),
            )
        date = self._index(step.time), step.time, nodes.paths, step.discount
        return MarketState(*date, underlyings, currencies=self.rates.states(step.time, rates))

    def between(self, time: float) -> np.ndarray:
        """The fixing times strictly between the valuation date `time` and the one before it."""
        due = self.all_fixing_times
        before = self.dates[max(self._index(time) - 1, 0)]
        return due[(due > before + SAME_TIME) & (due < time - SAME_TIME)]

    @lazy
    def all_fixing_times(self) -> np.ndarray:
        return np.unique(np.concatenate([_NO_TIMES, *self.fixing_times.values()]))

    def pick(self, what: str, given: Any, name: str) -> Any:
        """One underlying's part of an argument."""
        if isinstance(given, Mapping) and name in given:
            return given[name]
        if given is None or (len(self.markets) == 1 and not isinstance(given, Mapping)):
            return given
        raise InputError(f"{what} must be a mapping with an entry for each of {list(self.markets)}")

    def of_arrays(
        self,
        time: float,
        paths: range,
        today: Mapping[str, Any],
        spot: Any,
        implied_vol: Any,
        discount: Any = None,
        fixings: Any = None,
        bonds: Any = None,
        forwards: Any = None,
        accounts: Any = None,
    ) -> MarketState:
        """From the arguments of `HostBlock.step`, checked. `today` are the day-0 surfaces, where known."""
        count, between, ends = len(paths), self.between(time), time + np.array([0, *self.grid.expiries])
        base, maturities = self.rates.currencies.base, time + np.array([0, *self.bond_tenors])
        if discount is None:
            discount = self.rates.day0[base](time)[0]
        discount = positive("discount", discount, (count,) if np.ndim(discount) else ())
        bonds = {
            name: _host_factors("bonds", each, maturities, np.ones(count))
            for name, each in self._by_currency("bonds", bonds).items()
        }
        accounts = {
            name: np.log(positive("accounts", each, (count,)))
            for name, each in self._by_currency("accounts", accounts).items()
        } | {base: -np.log(discount)}
        underlyings = {}
        for name in self.markets:
            spots = positive("spot", self.pick("spot", spot, name), (count,))
            vols = self.pick("implied_vol", implied_vol, name)
            vols = screened("implied_vol", vols, (count, *self.grid.shape), today[name])
            if (fixed := self.pick("fixings", fixings, name)) is None and len(between):
                raise InputError(
                    f"the trades fix {len(between)} times from {between[0]:g} to {between[-1]:g} years, "
                    "between the host's dates: pass those spots as `fixings`"
                )
            fixed = positive(
                "fixings", np.empty((count, 0)) if fixed is None else fixed, (count, len(between))
            )
            discounts, growth = self.rates.host_curves(name, time, bonds)
            if (spots <= (cash := Dividends(self.markets[name]))(time)).any():
                raise InputError(f"each spot of {name} must be above the value of its cash dividends to come")
            if forwards is not None:
                later = positive("forwards", self.pick("forwards", forwards, name), (count, len(ends) - 1))
                growth = _host_factors("forwards", later - cash(ends[1:]).T, ends, spots - cash(time))
            known = functools.partial(_rows_at, np.append(between, time), np.vstack([fixed.T, spots]))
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
            )
        currencies = self.rates.host_states(time, bonds, accounts)
        return MarketState(self._index(time), time, paths, discount, underlyings, currencies=currencies)

    def _by_currency(self, what: str, given: Any) -> dict[str | None, Any]:
        """An array alone is the base currency's."""
        currencies = self.rates.currencies
        if not isinstance(given, Mapping):
            return {} if given is None else {currencies.base: given}
        return {one_of(f"each currency of {what}", name, currencies): each for name, each in given.items()}


class _Fixings:
    """Reading spots walks the steps again, so all that the book needs of a date are read at once."""

    def __init__(self, nodes: Nodes, wanted: np.ndarray) -> None:
        limits = wanted.searchsorted(np.add([nodes.previous_time, nodes.time], SAME_TIME), "right")
        self._nodes, self._times = nodes, wanted[slice(*limits)]

    @lazy
    def _spots(self) -> np.ndarray:
        return self._nodes.spots_at(self._times)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        if (
            np.min(times, initial=np.inf) >= self._nodes.time - SAME_TIME
            or not np.isin(times, self._times).all()
        ):
            return self._nodes.spots_at(times)
        return self._spots[self._times.searchsorted(times)]


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_: value


def _rows_at(times: np.ndarray, spots: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return spots[times.searchsorted(np.subtract(wanted, SAME_TIME))]


def screened(name: str, values: Any, shape: tuple[int, ...], today: Any = None) -> np.ndarray:
    """A host's surfaces, with NaN for each sentinel and for every vol of a surface that is in percent."""
    masked = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values
    vols, limit = _shaped(name, masked, shape), _HIGHEST_VOL
    if today is not None and np.isfinite(today).any():
        limit = min(max(_PERCENT_FACTOR * np.nanmedian(today), _PERCENT_FLOOR), limit)
    if vols.min() > 0 and vols.max() <= limit:
        return vols
    high, usual = (each.sum(axis=(-2, -1)) for each in (vols > limit, (vols > 0) & (vols <= limit)))
    if high.sum() > usual.sum():
        raise InputError(f"{name} must be in decimals (0.2 is 20%), but most of it is above {limit:.2g}")
    return np.where((vols > 0) & (vols <= _HIGHEST_VOL) & (high <= usual)[..., None, None], vols, np.nan)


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
