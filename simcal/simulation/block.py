"""Values a portfolio on one block of paths, date by date."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.protocol import Fit
from simcal.errors import InputError
from simcal.pricing.dynamics import Calibrated, Dynamics
from simcal.pricing.modelled import Modelled
from simcal.pricing.snapshot import Factors, Snapshot, completed
from simcal.risk.sums import Sums
from simcal.risk.tally import Tally, Values
from simcal.risk.xva import Flow
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.plan import Plan


class Observed(NamedTuple):
    """One underlying on one date."""

    spot: np.ndarray
    surfaces: Callable[[], np.ndarray]
    fixing_times: np.ndarray
    fixings: np.ndarray
    """(fixing, path), since the previous date."""
    curves: tuple[Factors, Factors]
    fit: Fit | None
    own_dynamics: Dynamics | None = None


class Block:
    """The part that the blocks of `Valuation` and `Host` share."""

    def __init__(self, plan: Plan, paths: range, run_paths: int | None) -> None:
        self.plan, self.paths, self.date = plan, paths, 0
        self.tally = Tally(plan.portfolio, plan.profile_times, len(paths), run_paths)
        self._ledgers = [ledger.spread(len(paths)) for ledger in plan.ledgers]
        self._params: dict[str, np.ndarray] = {}
        self._previous: tuple[float, Any] = 0.0, 1.0
        self._discounts = {name: plan.curves(name, 0.0)[0] for name in plan.markets}
        today = plan.day0.value[:, None], plan.day0.outside
        values, outside = (each.repeat(len(paths), axis=-1) for each in today)
        self._today = Values(0.0, 1.0, values, (), outside)
        self.tally.add(self._today)

    @property
    def time(self) -> float:
        """The date that the next step must be for."""
        if self.date == len(self.plan.times):
            raise InputError(f"this block has already had all of its {self.date} dates")
        return float(self.plan.times[self.date])

    def sums(self) -> Sums:
        """After the last date: this block's part of the exposure."""
        return self.tally.sums()

    def _snapshot(self, name: str, seen: Observed, counts: Counter[str]) -> Snapshot:
        plan, model, surfaces = self.plan, None, seen.surfaces
        if seen.fit is not None and plan.calibrator is not None:
            start, params = plan.recalibration(name), seen.fit.params
            assert start.day0
            failed = ~np.isfinite(params).all(axis=1)
            counts["previous_fit"] += int(failed.sum())
            self._params[name] = np.where(failed[:, None], self._params.get(name, start.day0.params), params)
            model = Calibrated(start.family, self._params[name])
            if plan.portfolio.pricing.vanillas == "model":
                surfaces = functools.partial(model.surfaces, plan.grid)
        elif name in plan.modelled and plan.calibrator is not None:
            raise InputError(f"the trades on {name} need its fit on every date")
        if any(
            n == name and x.trade.needs_vols and not x.ended
            for n, x in zip(plan.underlyings, self._ledgers, strict=True)
        ):
            vols, filled = completed(surfaces(), plan.grid, model)
            surfaces = functools.partial(np.asarray, vols)
            counts["filled_surface"] += filled
        return Snapshot(
            self.time, self.paths, seen.spot, *seen.curves, plan.grid, surfaces, model or seen.own_dynamics
        )

    def _follow(self, discount: Any, observed: Mapping[str, Observed]) -> list[Flow]:
        """Take in the fixings since the previous date, and make the payments."""
        (before, earlier), now, flows = self._previous, self.time, []
        for i, name in enumerate(self.plan.underlyings):
            ledger, payments = self._ledgers[i].advanced(
                now, observed[name].fixing_times, observed[name].fixings
            )
            self._ledgers[i] = (
                ledger if ledger.state is self._ledgers[i].state else ledger.spread(len(self.paths))
            )
            for time, amount in payments:
                # The previous date's curve, bent so that it meets this date's discount factor.
                curve, share = self._discounts[name], (time - before) / (now - before)
                factor = earlier * curve(time) * (discount / (earlier * curve(now))) ** share
                if np.shape(amount) not in ((), (len(self.paths),)) or not np.isfinite(amount).all():
                    raise InputError(
                        f"trade {ledger.trade.id!r} needs one finite payment a path at time {time:g}"
                    )
                flows.append(
                    Flow(i, time, np.broadcast_to(ledger.trade.quantity * factor * amount, len(self.paths)))
                )
        self._previous = now, discount
        self._discounts = {name: seen.curves[0] for name, seen in observed.items()}
        return flows

    def move(
        self, discount: Any, observed: Mapping[str, Observed]
    ) -> tuple[Values, dict[str, Snapshot], dict[tuple[int, str], Modelled]]:
        """Go to the next date without valuing anything."""
        counts: Counter[str] = Counter()
        date = Values(self.time, discount, np.empty(0), self._follow(discount, observed), None, counts)
        markets = {name: self._snapshot(name, seen, counts) for name, seen in observed.items()}
        # A close-out date takes the key of the output date before it.
        key = int(self.plan.profile_times.searchsorted(self.time + SAME_TIME))
        tasks = {
            (self.date, name): trades
            for name, market in markets.items()
            if self.time > SAME_TIME and (trades := self.plan.open_trades(name, market, self._ledgers, key))
        }
        self.date += 1
        return date, markets, tasks

    def _value(self, discount: Any, observed: Mapping[str, Observed]) -> Values:
        date, markets, tasks = self.move(discount, observed)
        if date.time <= SAME_TIME:
            return self._today
        values, date.outside = self.plan.known_values(self._ledgers, markets)
        for key, trades in tasks.items():
            if key not in self.plan.regressions:
                self.plan.regressions[key] = trades.fit()
            date.counts["inner_simulation"] += trades.fill(values, self.plan.regressions[key])
        date.values = values * self.plan.quantities[:, None]
        self.tally.add(date)
        return date
