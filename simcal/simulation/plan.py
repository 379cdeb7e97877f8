"""What is settled once for a run: the dates, the grid, the trades on day 0 and the regressions."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from simcal.calibration.protocol import Calibrator, Recalibration
from simcal.errors import InputError, one_of
from simcal.market.curves import Curve, Market
from simcal.market.grid import Grid
from simcal.pricing.dynamics import Calibrated, Dynamics
from simcal.pricing.modelled import Modelled, Regressions, is_open
from simcal.pricing.snapshot import Factors, Snapshot
from simcal.risk.exposure import Exposure, summarise
from simcal.risk.sums import Sums
from simcal.risk.xva import asked
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.day0 import value_day0
from simcal.trades.exotics import Exotic
from simcal.trades.ledger import Ledger
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Pricer


class Plan:
    """The part that `Valuation` and `Host` share."""

    def __init__(
        self,
        portfolio: Portfolio,
        markets: Mapping[str, Market],
        outputs: np.ndarray,
        grid: Grid,
        calibrator: Calibrator | None,
        seed: int,
    ) -> None:
        if not isinstance(portfolio, Portfolio):
            raise InputError(f"portfolio must be a Portfolio, not {portfolio!r}")
        self.markets, self.grid, self.calibrator, self.seed = dict(markets), grid, calibrator, seed
        self.portfolio = portfolio.dated(next((m.date for m in markets.values() if m.date), None))
        self.portfolio = self.portfolio.with_hazards(next(iter(markets.values())))
        trades = self.portfolio.trades
        self.quantities = np.array([trade.quantity for trade in trades])
        self.underlyings = [
            one_of(f"the underlying of trade {trade.id!r}", trade.underlying, markets)
            if trade.underlying is not None or len(markets) > 1
            else next(iter(markets))
            for trade in trades
        ]
        """The name of each trade's underlying."""
        self.modelled = {
            name
            for name, trade in zip(self.underlyings, trades, strict=True)
            if isinstance(trade, Exotic | Pricer) or portfolio.pricing.vanillas == "model"
        }
        """The underlyings whose trades read the calibrated model."""
        if outputs[-1] <= SAME_TIME:
            raise InputError("a portfolio needs an output date after day 0")
        self.profile_times = np.concatenate([[0], outputs[outputs > SAME_TIME]])
        """Day 0 and the output dates."""
        self.times = with_dates(outputs, self.portfolio.close_outs(self.profile_times).ravel())
        """The output dates and the close-out dates."""
        self.outputs = self.times.searchsorted(outputs)
        fixings = np.unique(np.concatenate([trade.fixing_times for trade in trades]))
        self.fixing_times = fixings[fixings > SAME_TIME]
        self.ledgers = [
            Ledger.on_day_0(t, markets[n].spot) for t, n in zip(trades, self.underlyings, strict=True)
        ]
        self.regressions: dict[tuple[int, str], Regressions] = {}
        """By the position of the date in `times`, and the underlying."""
        self._curves = {name: _factors(market) for name, market in markets.items()}
        self._check_xva()

    def _check_xva(self) -> None:
        portfolio = self.portfolio
        for terms, members, maturity in zip(
            portfolio.netting_sets, portfolio.members, portfolio.maturities, strict=True
        ):
            if not asked(portfolio, terms):
                continue
            for name in dict.fromkeys(self.underlyings[i] for i in members):
                if self.markets[name].drift is not None:
                    raise InputError(
                        f"XVA is a price, so it is refused on the real-world drift of {name}: "
                        "leave out the drift, or for PFE alone the credit and funding inputs"
                    )
                if not self.markets[name].has_rate:
                    raise InputError(
                        f"XVA needs an explicit discount curve: give the market of {name!r} a rate"
                        " (`rate` under [market] in a scenario file)"
                    )
            if maturity > self.profile_times[-1] + SAME_TIME:
                raise InputError(
                    f"XVA needs a horizon that covers the trades, but netting set {terms.id!r} runs to "
                    f"{maturity:.10g} years and the last date is at {self.profile_times[-1]:.10g}"
                )

    def uncovered(self) -> str:
        """Why the grid does not cover the trades, if it does not."""
        longest = max(self.portfolio.trades, key=lambda trade: trade.end * trade.needs_vols)
        if longest.end * longest.needs_vols <= self.grid.expiries[-1] + SAME_TIME:
            return ""
        return (
            f"trade {longest.id!r} runs for {longest.end:g} years, but the grid's longest expiry is "
            f"{self.grid.expiries[-1]:g}: use a grid that covers it (the one named 'long' reaches 10 years)"
        )

    def curves(self, name: str, time: float) -> tuple[Factors, Factors]:
        """The discount and growth factors from `time` on that the day-0 market implies."""
        return self._curves[name][0].since(time), self._curves[name][1].since(time)

    def fixings_on(self, date: int) -> np.ndarray:
        """The fixing times after the date before `times[date]`, up to and including that date."""
        limits = np.array([self.times[date - 1] if date else 0, self.times[date]])
        return self.fixing_times[slice(*self.fixing_times.searchsorted(limits + SAME_TIME, "right"))]

    def recalibration(self, name: str) -> Recalibration:
        """A fresh one for a block, which starts from the day-0 fit."""
        return copy.copy(self._recalibrations[name])

    def open_trades(self, name: str, market: Snapshot, ledgers: list[Ledger], key: int) -> Modelled | None:
        chosen = {
            i: ledger
            for i, ledger in enumerate(ledgers)
            if self.underlyings[i] == name and is_open(ledger) is not False
        }
        return Modelled(market, chosen, self.portfolio.pricing, self.seed, key) if chosen else None

    def known_values(
        self, ledgers: list[Ledger], markets: Mapping[str, Snapshot]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Unit values (trade, path) where no model is needed, and `Values.outside`."""
        shape = len(ledgers), len(next(iter(markets.values())).paths)
        values, outside = np.zeros(shape), np.zeros((2, *shape))
        for i, ledger in enumerate(ledgers):
            if not ledger.ended and not np.all(opened := is_open(ledger)):
                market = markets[self.underlyings[i]]
                market.outside = outside[:, i]
                value = ledger.trade.value(ledger.state, ledger.seen, market)
                if np.shape(value) not in ((), (1,), shape[1:]) or not np.isfinite(value).all():
                    raise InputError(
                        f"trade {ledger.trade.id!r} needs one finite value a path at time {market.time:g}"
                    )
                values[i] = value
                if opened is not False:
                    outside[:, i] *= np.logical_not(opened)
        return values, outside

    def _start(self, surfaces: Mapping[str, np.ndarray], worlds: Mapping[str, Dynamics]) -> None:
        """Value day 0. `worlds` are the models that made the `surfaces`, where these are known."""
        if problem := self.uncovered():
            raise InputError(problem)
        fitted: dict[str, Calibrated] = {}
        self._recalibrations: dict[str, Recalibration] = {}
        for name, surface in surfaces.items():
            if self.calibrator is not None:
                self._recalibrations[name] = start = Recalibration(self.calibrator, self.grid, surface)
                if start.day0 and np.isfinite(start.day0.params).all():
                    fitted[name] = Calibrated(start.family, start.day0.params)
                elif name in self.modelled:
                    raise InputError(
                        f"the calibration of {name} failed on day 0, so its trades have no model"
                    )
        self.day0 = value_day0(self, surfaces, fitted, worlds)

    def exposure(self, sums: Sums) -> Exposure:
        """The figures from the merged sums of all blocks."""
        return summarise(self.portfolio, self.profile_times, sums, self.day0)


def with_dates(times: np.ndarray, more: np.ndarray) -> np.ndarray:
    """`times` and those of `more` that are neither day 0 nor already there."""
    more = np.unique(more)
    more = more[np.diff(more, prepend=0) > SAME_TIME]
    return np.union1d(
        times, more[times.searchsorted(more - SAME_TIME) == times.searchsorted(more + SAME_TIME, "right")]
    )


def _factors(market: Market) -> tuple[Factors, Factors]:
    ends = [
        time for curve in (market.rate, market.dividend) if isinstance(curve, Curve) for time in curve.times
    ]
    times = np.unique([0, *ends, max(ends, default=0) + 1])
    discount, growth = market.discount(times), market.forward(times) / market.spot
    return Factors(times, np.log(discount)[:, None]), Factors(times, np.log(growth)[:, None])
