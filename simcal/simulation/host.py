"""A portfolio on a host engine's own scenarios, a step at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, increasing
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.risk.exposure.tally import Values
from simcal.risk.measure import Measure
from simcal.scenarios.scenario import DEFAULT_NAME, path_range
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.simulation.layout import Layout, lay_out
from simcal.simulation.plan import Planner
from simcal.simulation.steps import PreparedPortfolio, SteppedBlock
from simcal.state.host_source import HostSource, positive
from simcal.trades.portfolio import Portfolio


class Host(PreparedPortfolio):
    """A portfolio, prepared for a host's scenarios with the output dates `times`. It is picklable.

    `market` and `today`, the day-0 surface (expiry, strike) on `grid`, are one each or mappings by the name
    of the underlying. The host steps a `block` through `host.times`, which also has the close-out dates and
    the `extra_times`: further default dates, which make the integrals over time more exact. Trades on several
    underlyings need the `correlation` matrix of the pricing models' spot drivers, in the order of `market`.
    Results are in `currency`, by default the first market's. `bond_tenors` are the years to maturity of each
    step's `bonds`, by default the grid's expiries.
    With `pilot=False`, regressions wait for `fit_regressions` or for the first block.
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
        correlation: ArrayLike | None = None,
        extra_times: Any = (),
        currency: str | None = None,
        bond_tenors: Any = None,
        measures: Sequence[Measure] = (),
        pilot: bool = True,
    ) -> None:
        markets = market if isinstance(market, Mapping) else {DEFAULT_NAME: market}
        if not markets or not all(isinstance(each, Market) for each in markets.values()):
            raise InputError("market must be a Market, or map each underlying's name to one")
        date = next((each.date for each in markets.values() if each.date), None)
        outputs = increasing("times", years("times", times, date), 0, MAX_HORIZON)
        extra = years("extra_times", extra_times, date)
        extra = increasing("extra_times", extra, 0, MAX_HORIZON) if extra.size else extra
        if today is None:
            raise InputError("a host needs `today`, the day-0 surface")
        self._source = HostSource(
            markets,
            today,
            Grid.of(grid),
            outputs,
            extra_times=extra,
            seed=seed,
            correlation=correlation,
            currency=currency,
            bond_tenors=bond_tenors,
        )
        super().__init__(lay_out(self._source, portfolio, calibrator, measures, every_date=True))
        if pilot:
            self.fit_regressions()

    @property
    def grid(self) -> Grid:
        return self._source.grid

    def fit_hazards(self, spots: ArrayLike | Mapping[str, ArrayLike]) -> None:
        """Make hazards with an elasticity keep their survival curves, on a sample of the host's paths.

        `spots` is (path, time) on `times`, or a mapping of such arrays by the name of the underlying.
        """
        self._planner = self._planner.changed(lambda layout: with_host_hazards(layout, self._source, spots))

    def fixings_before(self, date: int) -> np.ndarray:
        """Return the fixing times strictly between `times[date]` and the date before it."""
        return self._setup.timeline.fixings_before(self.times[date])

    def block(self, paths: int | range, run_paths: int | None = None, *, vega: bool = False) -> HostBlock:
        """Start a number of paths or a range of path numbers, out of `run_paths` in all if that is known.

        Blocks whose sums are to merge each need a range of their own.
        """
        return HostBlock(self._planner, self._source, path_range(paths), run_paths, vega)


def with_host_hazards(
    layout: Layout, source: HostSource, spots: ArrayLike | Mapping[str, ArrayLike]
) -> Layout:
    """Fit a layout's hazards to a host's `spots` (path, step)."""
    assert layout.exposure
    steps, sample = layout.setup.timeline.steps, {}
    for name in {link.name for link in layout.exposure.wrong_way.links if link.credit.elasticity}:
        given = source.pick("spots", spots, name)
        sample[name] = positive("spots", given, (*np.shape(given)[:1], len(steps)))
    dates = steps.searchsorted(layout.exposure.netting.times[1:] - SAME_TIME)
    return layout.with_hazards({name: each[:, date] for name, each in sample.items()} for date in dates)


class HostBlock(SteppedBlock):
    def __init__(
        self, planner: Planner, source: HostSource, paths: range, run_paths: int | None, vega: bool
    ) -> None:
        super().__init__(planner, paths, run_paths, vega)
        self._source = source
        self.fits: Mapping[str, Fit] = {}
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
        accounts: Any = None,
    ) -> Values:
        """Value the date `self.time` from `spot` (path,) and `implied_vol` (path, expiry, strike).

        `discount` (a number or (path,)) discounts from this date to day 0. `fixings` (path, fixing) are the
        spots at `host.fixings_before(self.date)`. `bonds` (path, bond tenor) and `forwards` (path, expiry)
        are each node's discount factors and forwards. What is left out follows the day-0 market. With several
        underlyings, all but `discount` and `bonds` are mappings by name.

        With several currencies, `bonds` is a mapping by currency. So is `accounts` (path,): for each currency
        but the base, what a unit on day 0 has grown to at its overnight rate.
        """
        if spot is None:
            raise InputError(f"the step at time {self.time:g} needs `spot`")
        source, _ = self._source, self.time  # which refuses a step after the last
        given = {
            "discount": discount,
            "fixings": fixings,
            "bonds": bonds,
            "forwards": forwards,
            "accounts": accounts,
        }
        market = source.observed(
            self._setup.timeline, self.date, self.paths, spot, implied_vol=implied_vol, **given
        )
        values = self._advance(market)
        if self._setup.calibration.calibrator is not None:
            self.fits = {name: self._block.latest.fit(name) for name in source.markets}
        return values
