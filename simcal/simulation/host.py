"""A portfolio on a host engine's own scenarios, a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, increasing, one_of
from simcal.market.curves import Market, day0_of
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.risk.exposure.tally import Values
from simcal.risk.measure import Measure
from simcal.risk.sums import Sums
from simcal.scenarios.scenario import DEFAULT_NAME, path_range
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME, merged
from simcal.simulation.host_trades import HostTrades, valued_by_host
from simcal.simulation.layout import Layout, lay_out
from simcal.simulation.plan import Planner
from simcal.simulation.steps import PreparedPortfolio, SteppedBlock
from simcal.state.bridged_fixings import Ends
from simcal.state.driven_source import DrivenPaths, DrivenSource, Grids, Models, RateCorrelation, Vols
from simcal.state.fits import surfaces_on
from simcal.state.host_source import HostSource, pick, positive
from simcal.state.market import MarketState
from simcal.trades.portfolio import Portfolio

ById = Mapping[str, ArrayLike] | Callable[[Mapping[str, np.ndarray]], Mapping[str, ArrayLike]] | None
"""Arrays (path,) by the id of a trade, or a function that gives them from the spots by underlying."""


class Host(PreparedPortfolio):
    """A portfolio, prepared for a host's scenarios with the output dates `times`. It is picklable.

    `market` and `today`, the day-0 surface (expiry, strike) on `grid`, are one each or mappings by the name
    of the underlying. The host steps a `block` through `host.times`, which also has the close-out dates and
    the `extra_times`: further default dates, which make the integrals over time more exact. Trades on several
    underlyings need the `correlation` matrix of the pricing models' spot drivers, in the order of `market`.
    Results are in `currency`, by default the first market's. `bond_tenors` are the years to maturity of each
    step's `bonds`, by default the grid's expiries.
    With `pilot=False`, regressions wait for `fit_regressions` or for the first block.

    A host with lognormal spots and no surfaces gives a `model`, or one by underlying, in place of `today`.
    Its returns then drive that model, and simcal fills in the dates between its own. `host_vol`,
    `correlation`, `rate_correlation` and the markets' rate models must be those of the host's own paths.
    With a rate model, `rate_correlation` is needed, and `{}` says that there is none.
    `grid` may then be a mapping by underlying. An underlying on which no trade needs vols may be left out of
    `model`, or of `today` and each step's `implied_vol`.

    `host_trades` maps the ids of the trades that the host values itself to their day-0 values. With
    `host_pays`, it tells their payments too.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        times: Any,
        *,
        market: Market | Mapping[str, Market],
        today: Any = None,
        model: Models | None = None,
        host_vol: Vols | None = None,
        rate_correlation: RateCorrelation | None = None,
        host_trades: Mapping[str, float] | None = None,
        host_pays: bool = False,
        calibrator: Calibrator | None = None,
        grid: Grids = "default",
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
        outputs = increasing("times", years("times", times, day0_of(markets)), 0, MAX_HORIZON)
        extra = years("extra_times", extra_times, day0_of(markets))
        extra = increasing("extra_times", extra, 0, MAX_HORIZON) if extra.size else extra
        if (today is None) == (model is None):
            raise InputError("a host needs either `today`, the day-0 surface, or a `model` that adds smiles")
        if model is None and not (host_vol is None and rate_correlation is None):
            raise InputError("host_vol and rate_correlation are for a host with a `model`")
        has_rate_models = any(each.rate_model or each.foreign_rate_model for each in markets.values())
        if model is not None and has_rate_models and rate_correlation is None:
            raise InputError(
                "with a `model` and a rate model, give the `rate_correlation` of the host's paths, "
                "or {} if its rates are independent of all else"
            )
        if not isinstance(host_trades, Mapping | None):
            raise InputError(
                "host_trades must map the id of each trade that the host values to its day-0 value"
            )
        self._host_trades, self._host_pays = dict(host_trades or {}), bool(host_pays)
        unvalued, knows_flows = valued_by_host(portfolio, self._host_trades), host_pays or not host_trades
        options: dict[str, Any] = {
            "seed": seed,
            "correlation": correlation,
            "currency": currency,
            "bond_tenors": bond_tenors,
        }
        source = HostSource(markets, today, shared_grid(grid, model), outputs, extra_times=extra, **options)
        self._source: HostSource | DrivenSource = source
        if model is not None:
            dates = merged(outputs, extra)
            if host_trades:  # only the host can value these, so it needs every date that exposure does
                every_id = [trade.id for trade in portfolio.trades]
                dates = lay_out(source, portfolio, None, unvalued=every_id).setup.timeline.steps
            options |= {
                "host_vol": host_vol,
                "rate_correlation": rate_correlation,
                "adds_dates": not host_trades,
            }
            self._source = DrivenSource(model, markets, dates, outputs, grid=grid, **options)
        layout = lay_out(
            self._source,
            portfolio,
            calibrator,
            measures,
            unvalued=unvalued,
            every_date=True,
            knows_flows=knows_flows,
        )
        super().__init__(with_vols_checked(layout, self._source))
        if pilot:
            self.fit_regressions()

    @property
    def times(self) -> np.ndarray:
        """The dates that the host steps through."""
        return self._source.host_times if isinstance(self._source, DrivenSource) else super().times

    @property
    def grid(self) -> Grid:
        return self._source.grid

    def fit_hazards(self, spots: ArrayLike | Mapping[str, ArrayLike]) -> None:
        """Make hazards with an elasticity keep their survival curves, on a sample of the host's paths.

        `spots` is (path, time) on `times`, or a mapping of such arrays by the name of the underlying.
        """
        if isinstance(self._source, DrivenSource):
            raise InputError("with a `model`, the hazards are fitted already, on its own paths")
        self._planner = self._planner.changed(lambda layout: with_host_hazards(layout, spots))

    def fixings_before(self, date: int) -> np.ndarray:
        """Return the fixing times strictly between `times[date]` and the date before it."""
        return self._setup.timeline.fixings_before(self.times[date])

    def block(self, paths: int | range, run_paths: int | None = None, *, vega: bool = False) -> HostBlock:
        """Start a number of paths or a range of path numbers, out of `run_paths` in all if that is known.

        Blocks whose sums are to merge each need a range of their own.
        """
        kind = DrivenBlock if isinstance(self._source, DrivenSource) else SurfaceBlock
        trades = HostTrades(
            self._setup.book, self._host_trades, len(chosen := path_range(paths)), self._host_pays
        )
        return kind(self._planner, chosen, run_paths, vega, trades)


def shared_grid(grid: Grids, model: Models | None) -> Grid:
    """Return the grid of a host's `params`. Beside grids by underlying, that is the default one."""
    if isinstance(grid, Mapping) and model is None:
        raise InputError("grids by underlying need a `model`: put the host's own surfaces on one grid")
    return Grid.of("default" if isinstance(grid, Mapping) else grid)


def with_vols_checked(layout: Layout, source: HostSource | DrivenSource) -> Layout:
    """Refuse an option on an underlying that has neither a model nor a surface."""
    book, lack = layout.setup.book, "a `model`" if isinstance(source, DrivenSource) else "its day-0 surface"
    for trade, names in ((book.trades[row], book.underlyings[row]) for row in book.valued):
        own = names[:1] if trade.composite else names
        for name in (name for name in own if trade.needs.vols and name in source.without_vols):
            raise InputError(f"trade {trade.id!r} needs the vols of {name}: give that {lack} too")
    return layout


def with_host_hazards(layout: Layout, spots: ArrayLike | Mapping[str, ArrayLike]) -> Layout:
    """Fit a layout's hazards to a host's `spots` (path, step)."""
    assert layout.exposure
    steps, sample = layout.setup.timeline.steps, {}
    for name in {link.name for link in layout.exposure.wrong_way.links if link.credit.elasticity}:
        given = pick("spots", spots, name, layout.setup.source.markets)
        sample[name] = positive("spots", given, (*np.shape(given)[:1], len(steps)))
    dates = steps.searchsorted(layout.exposure.netting.times[1:] - SAME_TIME)
    return layout.with_hazards({name: each[:, date] for name, each in sample.items()} for date in dates)


class HostBlock(SteppedBlock):
    """A portfolio on one block of a host's paths."""

    def __init__(
        self, planner: Planner, paths: range, run_paths: int | None, vega: bool, trades: HostTrades
    ) -> None:
        super().__init__(planner, paths, run_paths, vega, trades)
        self._trades = trades
        self.spots: Mapping[str, np.ndarray] = {}
        """The latest step's spots by underlying: the model's, if there is one."""
        self.fits: Mapping[str, Fit] = {}
        """The latest step's calibration, by the name of the underlying."""
        self._now: MarketState | None = None

    def implied_vol(self, name: str = DEFAULT_NAME) -> np.ndarray:
        """Return an underlying's surfaces (path, expiry, strike) of the latest step, on its own grid."""
        source, now = self._setup.source, self._now or self._setup.source.today()
        snapshot = now.underlyings[one_of("the underlying", name, source.markets)]
        return surfaces_on(source.own_grids.get(name, source.grid), snapshot).copy()

    def step(
        self,
        spot: Any,
        implied_vol: Any = None,
        *,
        discount: Any = None,
        fixings: Any = None,
        bonds: Any = None,
        forwards: Any = None,
        accounts: Any = None,
        host_value: ById = None,
        host_payment: ById = None,
    ) -> Values:
        """Value the date `self.time` from `spot` (path,) and `implied_vol` (path, expiry, strike).

        `discount` (a number or (path,)) discounts from this date to day 0. `fixings` (path, fixing) are the
        spots at `host.fixings_before(self.date)`. `bonds` (path, bond tenor) and `forwards` (path, expiry)
        are each node's discount factors and forwards. Fixings that are left out are bridged, and the rest
        follows the day-0 market. With several underlyings, all but `discount` and `bonds` are mappings by
        name.

        With several currencies, `bonds` is a mapping by currency. So is `accounts` (path,): for each currency
        but the base, what a unit on day 0 has grown to at its overnight rate.

        A host with a `model` gives no `implied_vol`, `fixings` or `forwards`. `host_value` has the values of
        the `host_trades` after this date's payments, and `host_payment` what they paid since the date before.
        Both are in the base currency, and not discounted.
        """
        if spot is None:
            raise InputError(f"the step at time {self.time:g} needs `spot`")
        rates = {"discount": discount, "bonds": bonds, "accounts": accounts}
        of_spots = {"implied_vol": implied_vol, "fixings": fixings, "forwards": forwards}
        now, due = self._markets(self.time, spot, rates, of_spots)
        self.spots = {name: each.spot.copy() for name, each in now.underlyings.items()}
        given = (each(self.spots) if callable(each) else each for each in (host_value, host_payment))
        self._trades.take(now.time, now.discount, *given)
        for market in due:
            self._block.advance(market)
        self._now = now
        if self._setup.calibration.calibrator is not None:
            self.fits = {name: self._block.latest.fit(name) for name in self.spots}
        return self._count_step()

    def _markets(
        self, time: float, spot: Any, rates: dict[str, Any], of_spots: dict[str, Any]
    ) -> tuple[MarketState, list[MarketState]]:
        """Return the market on the host's next date, and those of the valuation dates up to it."""
        raise NotImplementedError


class SurfaceBlock(HostBlock):
    def _markets(
        self, time: float, spot: Any, rates: dict[str, Any], of_spots: dict[str, Any]
    ) -> tuple[MarketState, list[MarketState]]:
        source = self._setup.source
        assert isinstance(source, HostSource)
        market = source.observed(
            self._setup.timeline,
            self.date,
            self.paths,
            Ends.of(self._now) if self._now else None,
            spot,
            **rates,
            **of_spots,
        )
        return market, [market]


class DrivenBlock(HostBlock):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        source = self._setup.source
        assert isinstance(source, DrivenSource)
        self._reader, self._times = source.reader, source.host_times
        self._driven = DrivenPaths(source, self._setup.timeline, self.paths, source.markets)

    def _markets(
        self, time: float, spot: Any, rates: dict[str, Any], of_spots: dict[str, Any]
    ) -> tuple[MarketState, list[MarketState]]:
        for name in (name for name, given in of_spots.items() if given is not None):
            raise InputError(
                f"a `model` gives new spots, which the host's {name} would not match: leave it out"
            )
        return self._driven.to(self._reader.date(time, len(self.paths), spot, **rates))

    def sums(self) -> Sums:
        """Value any close-out dates after the host's last, and return the block's sums."""
        for market in self._driven.beyond() if self.date == len(self._times) else ():
            self._block.advance(market)
        return super().sums()
