"""A portfolio on a host engine's own scenarios, a step at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, floats, increasing, whole_number
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.pricing.snapshot import Factors
from simcal.risk.tally import Values
from simcal.scenarios.scenario import DEFAULT_NAME, MAX_PATHS
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.simulation.block import Block, Observed
from simcal.simulation.plan import Plan
from simcal.trades.exotics import Exotic
from simcal.trades.portfolio import Portfolio

_HIGHEST_VOL = 10.0


class Host(Plan):
    """A portfolio, prepared for a host's scenarios with the output dates `times`. It is picklable.

    `market` and `today`, the day-0 surface (expiry, strike) on `grid`, are one each or mappings by the name
    of the underlying. The host steps a `block` through `host.times`, which also has the close-out dates.

    The first block to reach a date fits that date's regressions, on its first `pilot_paths` paths, and later
    blocks use them. So step the first block to the end before others start, or before the host is pickled.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        times: Any,
        *,
        market: Market | Mapping[str, Market],
        today: Any,
        calibrator: Calibrator | None = None,
        grid: Grid | str = "default",
        seed: int = 0,
    ) -> None:
        markets = market if isinstance(market, Mapping) else {DEFAULT_NAME: market}
        if not markets or not all(isinstance(each, Market) for each in markets.values()):
            raise InputError("market must be a Market, or map each underlying's name to one")
        date = next((each.date for each in markets.values() if each.date), None)
        outputs = increasing("times", years("times", times, date), 0, MAX_HORIZON)
        seed = whole_number("seed", seed, 0, 2**63 - 1)
        super().__init__(portfolio, markets, outputs, Grid.of(grid), calibrator, seed)
        for trade in portfolio.trades if calibrator is None else ():
            if isinstance(trade, Exotic) or portfolio.pricing.vanillas == "model":
                raise InputError(
                    f"trade {trade.id!r} is valued under a model, so the host needs a calibrator"
                )
        self._start(
            {name: _vols("today", self.pick("today", today, name), self.grid.shape) for name in markets}, {}
        )

    def pick(self, what: str, given: Any, name: str) -> Any:
        """One underlying's part of an argument."""
        if isinstance(given, Mapping) and name in given:
            return given[name]
        if given is None or (len(self.markets) == 1 and not isinstance(given, Mapping)):
            return given
        raise InputError(f"{what} must be a mapping with an entry for each of {list(self.markets)}")

    def fixings_before(self, date: int) -> np.ndarray:
        """The fixing times strictly between `times[date]` and the date before it."""
        due = self.fixings_on(date)
        return due[due < self.times[date] - SAME_TIME]

    def block(self, paths: int | range, run_paths: int | None = None) -> HostBlock:
        """For a number of paths or a range of path numbers, out of `run_paths` in all if that is known."""
        numbers = paths if isinstance(paths, range) else range(whole_number("paths", paths, 1, MAX_PATHS))
        return HostBlock(self, numbers, run_paths)


class HostBlock(Block):
    plan: Host

    def __init__(self, host: Host, paths: range, run_paths: int | None) -> None:
        super().__init__(host, paths, run_paths)
        self._drivers = {
            name: host.recalibration(name) for name in host.markets if host.calibrator is not None
        }
        self.fits: dict[str, Fit] = {}
        """The latest step's calibration, by the name of the underlying."""

    def step(
        self,
        spot: Any,
        implied_vol: Any,
        *,
        discount: Any = None,
        fixings: Any = None,
        bonds: Any = None,
        forwards: Any = None,
    ) -> Values:
        """Value the date `self.time` from `spot` (path,) and `implied_vol` (path, expiry, strike).

        `discount` (a number or (path,)) discounts from this date to day 0. `fixings` (path, fixing) are the
        spots at `host.fixings_before(self.date)`. `bonds` and `forwards` (path, expiry) are each node's
        discount factors and forwards to the grid's expiries. What is left out follows the day-0 market. With
        several underlyings, all but `discount` and `bonds` are mappings by name.
        """
        host, time, count = self.plan, self.time, len(self.paths)
        between, ends = host.fixings_before(self.date), time + np.array([0, *host.grid.expiries])
        if discount is None:
            discount = next(iter(host.markets.values())).discount(time)
        discount = _positive("discount", discount, (count,) if np.ndim(discount) else ())
        observed = {}
        for name in host.markets:
            spots = _positive("spot", host.pick("spot", spot, name), (count,))
            vols = _vols(
                "implied_vol", host.pick("implied_vol", implied_vol, name), (count, *host.grid.shape)
            )
            if (fixed := host.pick("fixings", fixings, name)) is None and len(between):
                raise InputError(
                    f"the trades fix {len(between)} times from {between[0]:g} to {between[-1]:g} years, "
                    "between the host's dates: pass those spots as `fixings`"
                )
            fixed = _positive(
                "fixings", np.empty((count, 0)) if fixed is None else fixed, (count, len(between))
            )
            discounts, growth = host.curves(name, time)
            if bonds is not None:
                own = _factors("bonds", bonds, ends, np.ones(count))
                # The dividend yield stays, so the forwards move with the rates.
                discounts, growth = own, Factors(ends, growth.log(ends) + discounts.log(ends) - own.logs)
            if forwards is not None:
                growth = _factors("forwards", host.pick("forwards", forwards, name), ends, spots)
            observed[name] = Observed(
                spots,
                functools.partial(np.asarray, vols),
                np.append(between, time),
                np.vstack([fixed.T, spots]),
                (discounts, growth),
                None,
            )
        self.fits = {name: driver.step(observed[name].surfaces()) for name, driver in self._drivers.items()}
        return self._value(discount, {n: seen._replace(fit=self.fits.get(n)) for n, seen in observed.items()})


def _shaped(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    # A copy, since a host may reuse its arrays while a margin period is still open.
    array = floats(name, values).copy()
    if array.shape != shape:
        raise InputError(f"{name} must be shaped {shape}, not {array.shape}")
    return array


def _positive(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = _shaped(name, values, shape)
    if not ((array > 0) & (array < np.inf)).all():
        raise InputError(f"{name} must be finite and above 0")
    return array


def _vols(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    vols = _shaped(name, values, shape)
    if (vols > _HIGHEST_VOL).sum() > (vols <= _HIGHEST_VOL).sum():
        raise InputError(f"{name} must be in decimals (0.2 is 20%), but most of it is above {_HIGHEST_VOL:g}")
    return vols


def _factors(name: str, values: Any, times: np.ndarray, first: np.ndarray) -> Factors:
    later = _positive(name, values, (len(first), len(times) - 1)).T
    return Factors(times, np.log(np.vstack([first, later]) / first))
