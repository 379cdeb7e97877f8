"""Total return swaps, in their underlying's currency and as quantos."""

from __future__ import annotations

import dataclasses
import datetime
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.curves import Market
from simcal.market.dates import DAYS_PER_YEAR
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.trades.script import Script
from simcal.trades.supervisory import Position
from simcal.trades.swaps import Cash, Growth, Legs, begun_periods, growing
from simcal.trades.trades import Schedule, Trade


@dataclass(frozen=True, kw_only=True)
class TotalReturnSwap(Legs):
    """A positive quantity receives each period's return of the underlying, with its dividends reinvested.

    It pays `fixed_rate` or, without one, the floating rate plus `spread`. A period that began before day 0
    and is not yet paid has in `past_fixings` the spot at its start, lowered by the dividends reinvested
    since.
    """

    fixed_rate: Schedule | None = None
    on_underlying = True

    def as_quanto(self, market: Market, today: datetime.date | None) -> Trade:
        if self.fixed_rate is None and self.floating == "overnight":
            raise InputError(
                f"trade {self.id!r} is a quanto, whose floating rate must be a term rate: give it a "
                "fixed_rate of 0, and book the overnight rate as a Leg of its own"
            )
        terms = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return QuantoReturnSwap(**terms, market=market, today=today)

    def reinvestment_times(self, market: Market) -> np.ndarray:
        return np.array([time for time, _ in market.cash_dividends if time <= self.end])

    def legs(self, today: datetime.date | None) -> list[Cash | Growth]:
        return self._one_leg(today, -self.quantity)

    def positions(self) -> list[Position]:
        """Each period holds the shares that its notional bought at its start."""
        return [
            Position(self.quantity * share, end, self.pay_time, start=start, in_units=False)._replace(
                since=start if i else -np.inf
            )
            for i, (start, end, share) in enumerate(zip(*self._periods(), strict=True))
        ]

    def known_fixings(self, spots: Sequence[float]) -> dict[tuple[int, float], Any]:
        starts, ends, _ = self._periods()
        paid = ends + self.payment_lag_days / DAYS_PER_YEAR
        begun = starts[begun_periods("past_fixings", len(self.past_fixings), starts, paid)]
        today = dict.fromkeys(starts[abs(starts) <= SAME_TIME], spots[0])
        return {
            (0, t): spot for t, spot in (today | dict(zip(begun, self.past_fixings, strict=True))).items()
        }

    def returns(self, spot: float) -> list[Cash | Growth]:
        starts, ends, shares = self._periods()
        paid = ends + self.payment_lag_days / DAYS_PER_YEAR
        begun = begun_periods("past_fixings", len(self.past_fixings), starts, paid)
        # A period that has ended and is not yet paid ends at the next one's fixing.
        so_far = np.append(self.past_fixings[1:], spot)[: len(self.past_fixings)] / self.past_fixings
        periods = Growth(self.currency, "equity", starts, ends, paid, self.quantity * shares)
        return growing(periods, begun, so_far, np.minimum(ends[begun], 0))


@dataclass(frozen=True, kw_only=True)
class QuantoReturnSwap(TotalReturnSwap):
    """A quanto as a run values it: as a contract, since the underlying's drift then follows the vols."""

    market: Market
    today: datetime.date | None
    needs_vols = True

    def as_quanto(self, market: Market, today: datetime.date | None) -> Trade:
        return self

    @property
    def needs_model(self) -> bool:
        return True

    @lazy
    def fixing_times(self) -> np.ndarray:
        return merged(self.schedule, self.reinvestment_times(self.market))

    def terms(self, c: Script) -> None:
        unit, lag = dataclasses.replace(self, quantity=1.0), self.payment_lag_days / DAYS_PER_YEAR
        totals = defaultdict[float, Any](float)
        for leg in (*unit.legs(self.today), *unit.returns(self.market.spot)):
            for i, time in enumerate(leg.times.tolist()):
                growth = 1.0 if isinstance(leg, Cash) else self._growth(c, leg, i)
                totals[time] += float(leg.amounts[i]) * growth
        for time in sorted(totals):
            c.pay(time - lag, totals[time])

    def _growth(self, c: Script, periods: Growth, i: int) -> Any:
        start, end = float(periods.starts[i]), float(periods.ends[i])
        if periods.index_name == "term":
            return 1 + c.interest(start, end)
        dividends = self.market.curve("dividend")
        shares = float(np.exp(dividends.integral(end) - dividends.integral(start)))
        for time, amount in self.market.cash_dividends:
            if max(start, 0) + SAME_TIME < time <= end + SAME_TIME:
                shares = shares * (1 + amount / c.spot(time))
        return shares * c.spot(end) / (c.spot(start) if start > SAME_TIME else self.market.spot)
