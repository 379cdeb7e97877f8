"""A portfolio on a host engine's own scenarios, a step at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.calibration.protocol import Calibrator, Fit
from simcal.errors import InputError, increasing, whole_number
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.market.dates import years
from simcal.market.grid import Grid
from simcal.pricing.valuer import MarketState
from simcal.risk.exposure.tally import Values
from simcal.scenarios.correlation import checked
from simcal.scenarios.scenario import DEFAULT_NAME, Scenario, path_range
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.simulation.block import Block
from simcal.simulation.plan import Plan, by_pair
from simcal.state.fits import Fits
from simcal.state.pilot import Need, Pilot
from simcal.state.shifted_fits import ShiftedPilot
from simcal.state.source import constant, positive, screened
from simcal.trades.portfolio import Portfolio
from simcal.trades.swaps import Legs

SAME_SPOT = 1e-6  # relative, and more than float32 rounds by
_FAR_DEVIATIONS, _FAR_JUMP = 8.0, 0.5  # no first date lies this far from day 0 on every path


class Host(Plan):
    """A portfolio, prepared for a host's scenarios with the output dates `times`. It is picklable.

    `market` and `today`, the day-0 surface (expiry, strike) on `grid`, are one each or mappings by the name
    of the underlying. The host steps a `block` through `host.times`, which also has the close-out dates and
    the `extra_times`: further default dates, which make the integrals over time more exact. Trades on several
    underlyings need the `correlation` matrix of the pricing models' spot drivers, in the order of `market`.
    Results are in `currency`, by default the first market's. `bond_tenors` are the years to maturity of each
    step's `bonds`, by default the grid's expiries.
    With `pilot=False`, regressions wait for `fit_regressions` or for the first block.
    """

    hosted = True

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
        pilot: bool = True,
    ) -> None:
        markets = market if isinstance(market, Mapping) else {DEFAULT_NAME: market}
        if not markets or not all(isinstance(each, Market) for each in markets.values()):
            raise InputError("market must be a Market, or map each underlying's name to one")
        date = next((each.date for each in markets.values() if each.date), None)
        outputs = increasing("times", years("times", times, date), 0, MAX_HORIZON)
        extra = years("extra_times", extra_times, date)
        extra = increasing("extra_times", extra, 0, MAX_HORIZON) if extra.size else extra
        seed = whole_number("seed", seed, 0, 2**63 - 1)
        named = any(each.currency for each in markets.values())
        currencies = Currencies(markets, currency, outputs[-1] if named else 0)
        super().__init__(portfolio, markets, currencies, outputs, extra, Grid.of(grid), calibrator, seed)
        if bond_tenors is not None:
            self.source.bond_tenors = increasing("bond_tenors", bond_tenors, 0, MAX_HORIZON, above=True)
        swaps = [each for each in self.portfolio.trades if isinstance(each, Legs)]
        self._longest_swap = max(swaps, key=lambda each: each.end, default=None)
        for trade in self.portfolio.trades:
            if calibrator is None and (trade.needs_model or portfolio.pricing.vanillas == "model"):
                raise InputError(
                    f"trade {trade.id!r} is valued under a model, so the host needs a calibrator"
                )
            quanto = trade.currency and not isinstance(trade, Legs)
            if correlation is None and (len(trade.underlyings) > 1 or quanto):
                raise InputError(
                    f"trade {trade.id!r} depends on several underlyings, so the host needs a `correlation`"
                )
        matrix = (
            np.eye(len(markets))
            if correlation is None
            else checked("correlation", correlation, tuple(markets))
        )
        self.correlations = matrix, matrix
        self.return_correlations = by_pair(tuple(markets), self.correlations[0])
        self._correlated = correlation is not None
        self.surfaces = {
            name: screened("today", self.source.pick("today", today, name), self.grid.shape)
            for name in markets
        }
        self._calibrate(self.grid)
        if pilot:
            self.fit_regressions()
            self.prepared  # noqa: B018 (checks the trades)

    def observed_today(self) -> MarketState:
        spots = {name: [market.spot] for name, market in self.markets.items()}
        vols = {name: each[None] for name, each in self.surfaces.items()}
        return self.source.of_arrays(0.0, range(1), self.surfaces, spots, vols)

    def pilot(self, needs: set[Need], shifted: bool = False) -> Pilot:
        """A host's paths are not known ahead, so these nodes are spread widely around day 0."""
        partners = ShiftedPilot(self, needs) if shifted else None

        def fit(name: str, vols: np.ndarray) -> Any:
            market = self.observed_today()
            market.underlyings[name].surfaces = constant(vols)
            market.underlyings = {name: market.underlyings[name]}
            models = Fits(self.calibration).step(market)
            if partners:
                partners.add(models, 0.0)
            return models.dynamics((name, self.grid))

        paths = self.portfolio.pricing.pilot_paths
        pilot = Pilot.around(self.today(), self.netting.dates, self.is_shared, needs, fit, paths, self.seed)
        return partners.attached(pilot) if partners else pilot

    def scenario_to(self, time: float) -> Scenario:
        """The host's own model is not known, so the day-0 fits stand in."""
        if self.calibrator is None or (len(self.markets) > 1 and not self._correlated):
            raise InputError(
                "a host's VarMargin needs a calibrator and, for several underlyings, a `correlation`"
            )
        starts = {name: self.calibration.starts[name, self.grid] for name in self.markets}
        models = {name: each.family.build(each.day0.params[0]) for name, each in starts.items()}  # type: ignore[union-attr]
        options = {"seed": self.seed, "grid": self.grid, "currency": self.currencies.base}
        return Scenario(models, [time], market=self.markets, driver_correlation=self.correlations, **options)  # type: ignore[arg-type]

    def _describe(self) -> Any:
        return self.seed, self.grid, [each.tobytes() for each in self.surfaces.values()]

    def fit_hazards(self, spots: Any) -> None:
        """Make hazards with an elasticity keep their survival curves, on a sample of the host's paths.

        `spots` is (path, time) on `times`, or a mapping of such arrays by the name of the underlying.
        """
        sample = {}
        for name in self.wrong_way.unfitted:
            given = self.source.pick("spots", spots, name)
            sample[name] = positive("spots", given, (*np.shape(given)[:1], len(self.times)))
        dates = self.times.searchsorted(self.netting.times[1:] - SAME_TIME)
        self.wrong_way.fit({name: each[:, date] for name, each in sample.items()} for date in dates)

    def _check_rates(self, time: float, given: Mapping[str, Any]) -> None:
        swap, reach, bonds = self._longest_swap, self.source.bond_tenors[-1], given.get("bonds")
        if bonds is not None and swap and swap.end > time + reach + SAME_TIME:
            raise InputError(
                f"trade {swap.id!r} has {swap.end - time:g} years to go, but the bonds reach {reach:g}: "
                "give longer `bond_tenors`"
            )
        for name, currency in self.currencies.items():
            is_base, has_bonds = name == self.currencies.base, isinstance(bonds, Mapping) and name in bonds
            if is_base:
                complete = given.get("discount") is not None and (
                    has_bonds or not isinstance(bonds, Mapping | None)
                )
            else:
                complete = (
                    has_bonds and isinstance(accounts := given.get("accounts"), Mapping) and name in accounts
                )
            if currency.model and not complete:
                raise InputError(
                    f"{name or 'the market'} has a rate model, so the host must give its `bonds` and its "
                    f"`{'discount' if is_base else 'accounts'}` on each date"
                )

    def fixings_before(self, date: int) -> np.ndarray:
        """The fixing times strictly between `times[date]` and the date before it."""
        return self.source.between(self.times[date])

    def block(self, paths: int | range, run_paths: int | None = None, *, vega: bool = False) -> HostBlock:
        """For a number of paths or a range of path numbers, out of `run_paths` in all if that is known.

        Blocks whose sums are to merge each need a range of their own.
        """
        return HostBlock(self, path_range(paths), run_paths, vega)

    def observed(self, date: int, paths: range, **arrays: Any) -> MarketState:
        """The market of `times[date]`, from the arguments of `HostBlock.step`."""
        state = self.source.of_arrays(float(self.times[date]), paths, self.surfaces, **arrays)
        self._check_rates(state.time, arrays)
        for name, snapshot in state.underlyings.items() if date == 0 else ():
            market, time = self.markets[name], state.time
            far = _FAR_DEVIATIONS * np.nanmax(self.surfaces[name]) * np.sqrt(time) + _FAR_JUMP
            distances = abs(np.log(snapshot.spot / market.forward(time)))
            if distances.min() > far if time > SAME_TIME else distances.max() > SAME_SPOT:
                raise InputError(
                    f"the market of {name} has the spot {market.spot:g}, but the spots at time {time:g} "
                    f"are near {np.median(snapshot.spot):g}: give the market the host's day-0 spot"
                )
        return state


class HostBlock(Block):
    plan: Host
    fits: Mapping[str, Fit] = {}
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
        host, _ = self.plan, self.time
        given = {"discount": discount, "fixings": fixings, "bonds": bonds, "forwards": forwards}
        market = host.observed(
            self.date, self.paths, spot=spot, implied_vol=implied_vol, accounts=accounts, **given
        )
        names = () if host.calibrator is None else host.markets
        values, models = self.advance(market, names)
        self.fits = {name: models.fit((name, host.grid)) for name in names}
        return values
