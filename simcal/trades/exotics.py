"""Path-dependent trades, which are valued by inner simulations under each node's model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from simcal.errors import InputError, one_of
from simcal.lazy import lazy
from simcal.trades.trades import Option, Scheduled, State, When

BARRIER_KINDS = ("down-and-out", "down-and-in", "up-and-out", "up-and-in")


@dataclass(frozen=True, kw_only=True)
class Exotic(Scheduled):
    """A trade whose value is regressed on its `features` and on the node's model."""

    def is_open(self, state: State, seen: int) -> Any:
        """Where the value needs the model. Elsewhere `value` gives it."""
        return seen < len(self.fixing_times)

    def value(self, state: State, seen: int, market: Any) -> Any:
        return market.discount(self.end) * self.payout(state)

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        """What the value depends on besides the model. `market.edge` marks where it bends sharply."""
        raise NotImplementedError

    def scale(self, market: Any) -> np.ndarray:
        """What the value is known to be proportional to, so that the regression need not learn it."""
        return np.ones_like(market.spot)

    def _flag(self, name: str) -> None:
        object.__setattr__(self, name, bool(one_of(name, getattr(self, name), (True, False))))


@dataclass(frozen=True, kw_only=True)
class ForwardStart(Option, Exotic):
    """An option whose strike is `strike` times the spot at `start`. From then on it is a European."""

    start: When = field()
    strike: float = 1.0
    fixings: int | Sequence[When] = 1

    def _check(self) -> None:
        super()._check()
        if self.fixings not in (1, (self.expiry,)):
            raise InputError("a forward start has one fixing after its start, at the expiry")
        if self.strike > 10:
            raise InputError(f"strike is a share of the spot at the start (1 is 100%), not {self.strike:g}")

    def begin(self) -> State:
        return 1.0, 1.0

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        return state[0] if first else spots[0], spots[-1]

    def payout(self, state: State) -> Any:
        return self.intrinsic(state[1], self.strike * state[0])

    def is_open(self, state: State, seen: int) -> Any:
        return not seen

    def value(self, state: State, seen: int, market: Any) -> Any:
        return market.option(self.strike * state[0], self.end, self.option)

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        return []

    def scale(self, market: Any) -> np.ndarray:
        return market.spot


@dataclass(frozen=True, kw_only=True)
class Barrier(Option, Exotic):
    """A European that a fixing at or beyond `barrier` knocks in or out. The expiry is always a fixing.

    `kind` is "down-and-out", "down-and-in", "up-and-out" or "up-and-in". `knocked` says that the barrier was
    hit before day 0.
    """

    barrier: float
    kind: str
    knocked: bool = False
    fixes_at_start: ClassVar[bool] = False
    fixes_at_expiry: ClassVar[bool] = True

    def _check(self) -> None:
        super()._check()
        self._number("barrier", 0, above=True)
        one_of("kind", self.kind, BARRIER_KINDS)
        self._flag("knocked")

    def begin(self) -> State:
        return self.knocked, 1.0

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        extreme, beyond = (
            (np.minimum, np.less_equal) if "down" in self.kind else (np.maximum, np.greater_equal)
        )
        hit = beyond(functools.reduce(extreme, spots), self.barrier)
        return state[0] | hit, spots[-1]

    def payout(self, state: State) -> Any:
        return self.intrinsic(state[1], self.strike) * (state[0] == self.kind.endswith("in"))

    def is_open(self, state: State, seen: int) -> Any:
        return np.logical_not(state[0])

    def value(self, state: State, seen: int, market: Any) -> Any:
        return market.option(self.strike, self.end, self.option) if self.kind.endswith("in") else 0.0

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        edges = [market.edge(np.log(market.spot / level), self.end) for level in (self.barrier, self.strike)]
        return [market.spot, *edges]


@dataclass(frozen=True, kw_only=True)
class Asian(Option, Exotic):
    """An option on the "arithmetic" or "geometric" `average` of the fixings. `start` is not one of them."""

    fixings: int | Sequence[When] = field()
    average: str = "arithmetic"
    fixes_at_start: ClassVar[bool] = False

    def _check(self) -> None:
        super()._check()
        one_of("average", self.average, ("arithmetic", "geometric"))

    def _term(self, spots: Any) -> Any:
        return np.log(spots) if self.average == "geometric" else spots

    def _mean(self, total: Any) -> Any:
        mean = total / len(self.fixing_times)
        return np.exp(mean) if self.average == "geometric" else mean

    def begin(self) -> State:
        return (0.0,)

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        return (sum(map(self._term, spots), state[0]),)

    def payout(self, state: State) -> Any:
        return self.intrinsic(self._mean(state[0]), self.strike)

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        ahead = self.fixing_times[seen:]
        middle = float(ahead.mean())
        mean = self._mean(state[0] + len(ahead) * self._term(market.forward(middle)))
        moving = len(ahead) / len(self.fixing_times)
        return [mean, market.spot, market.edge(np.log(mean / self.strike) / moving, middle)]


@dataclass(frozen=True, kw_only=True)
class Cliquet(Exotic):
    """Pays the sum of the returns between fixings, each within the local limits, within the global ones."""

    fixings: int | Sequence[When] = field()
    local_floor: float | None = None
    local_cap: float | None = None
    global_floor: float | None = None
    global_cap: float | None = None

    def _check(self) -> None:
        super()._check()
        for scope in ("local", "global"):
            low = -np.inf
            for name in (f"{scope}_floor", f"{scope}_cap"):
                if getattr(self, name) is not None:
                    self._number(name, low)
                    low = getattr(self, name)

    def _local(self, growth: Any) -> Any:
        return _limited(growth - 1, self.local_floor, self.local_cap)

    def begin(self) -> State:
        return 1.0, 0.0

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        last, total = state
        for i, spot in enumerate(spots, first):
            last, total = spot, total + (self._local(spot / last) if i else 0)
        return last, total

    def payout(self, state: State) -> Any:
        return _limited(state[1], self.global_floor, self.global_cap)

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        if not seen:
            return []
        growth = market.spot / state[0]
        total = state[1] + self._local(growth)
        marks = [
            (np.log(growth / (1 + limit)), self.fixing_times[seen])
            for limit in (self.local_floor, self.local_cap)
            if limit is not None and limit > -1
        ]
        limits = self.global_floor, self.global_cap
        marks += [(total - limit, self.fixing_times[-1]) for limit in limits if limit is not None]
        return [total, growth, *(market.edge(*mark) for mark in marks)]


def _limited(values: Any, floor: float | None, cap: float | None) -> Any:
    return np.clip(values, -np.inf if floor is None else floor, np.inf if cap is None else cap)


@dataclass(frozen=True, kw_only=True)
class Autocallable(Exotic):
    """A note on a notional of `quantity`. Levels are shares of the spot at `start`.

    At each fixing it pays `coupon` if the spot is at least `coupon_level` (by default `call_level`), with
    those missed before if it has `memory`, and is repaid if the spot is at least `call_level`. At the expiry,
    always a fixing, it is repaid in full from `protection_level` up, and below that at spot / first spot.
    """

    fixings: int | Sequence[When] = field()
    coupon: float
    protection_level: float
    call_level: float = 1.0
    coupon_level: float | None = None
    memory: bool = False
    fixes_at_expiry: ClassVar[bool] = True

    def _check(self) -> None:
        super()._check()
        if self.coupon_level is None:
            object.__setattr__(self, "coupon_level", self.call_level)
        self._number("coupon", 0, 1)
        for name in ("call_level", "coupon_level", "protection_level"):
            self._number(name, 0, 10)
        self._flag("memory")

    @lazy
    def pay_times(self) -> np.ndarray:
        return self.fixing_times[1:]

    def begin(self) -> State:
        return 1.0, 1.0, True, 0.0

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        return state[0] if first else spots[0], spots[-1], *state[2:]

    def settle(self, state: State, payment: int) -> tuple[State, Any]:
        initial, spot, alive, missed = state
        level, owed = spot / initial, missed + self.coupon
        coupons = owed * (level >= self.coupon_level)
        called = repaid = level >= self.call_level
        if payment == len(self.pay_times) - 1:
            repaid = np.where(called | (level >= self.protection_level), 1, level)
        return (initial, spot, alive & ~called, owed - coupons if self.memory else missed), alive * (
            coupons + repaid
        )

    def is_open(self, state: State, seen: int) -> Any:
        return state[2]

    def value(self, state: State, seen: int, market: Any) -> Any:
        return 0.0

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        if not seen:
            return []
        level, soon = market.spot / state[0], self.fixing_times[seen]
        marks = {(self.call_level, soon), (self.coupon_level, soon), (self.protection_level, self.end)}
        return [
            level,
            state[3],
            *(market.edge(np.log(level / mark), time) for mark, time in sorted(marks) if mark),
        ]


@dataclass(frozen=True, kw_only=True)
class Payoff(Exotic):
    """A user's own payoff, paid at the expiry: `payoff(spots)` maps spots (path, fixing) to (path,).

    The first column is the spot at `start`. `summary(spots)` gives the few numbers (path, number) through
    which the fixings so far affect the payoff. Without it they are the first, last, mean, lowest and highest.
    """

    fixings: int | Sequence[When] = field()
    payoff: Callable[[np.ndarray], Any]
    summary: Callable[[np.ndarray], Any] | None = None

    def _check(self) -> None:
        super()._check()
        if not (callable(self.payoff) and (self.summary is None or callable(self.summary))):
            raise InputError("payoff and summary must be functions")

    def observe(self, state: State, first: int, spots: list[np.ndarray]) -> State:
        return *state, *spots

    def payout(self, state: State) -> Any:
        # Column by column, reductions over the fixings are several times faster. A lone path is doubled,
        # since NumPy would add up its fixings in another order.
        rows = np.array(np.broadcast_arrays(*state))
        spots = rows.reshape(len(state), -1) if rows[0].size > 1 else rows.reshape(-1, 1).repeat(2, axis=1)
        amounts = np.asarray(self.payoff(spots.T))
        if amounts.shape != spots.shape[1:]:
            raise InputError(f"trade {self.id!r}: payoff must give one number a path, not {amounts.shape}")
        return amounts[: rows[0].size].reshape(rows.shape[1:])

    def features(self, state: State, seen: int, market: Any) -> list[Any]:
        now = [market.spot, market.spot * market.spread(self.fixing_times[-1])]
        if not seen:
            return now
        spots = np.stack(state, axis=-1)
        if self.summary:
            return [*now, *np.reshape(self.summary(spots), (len(spots), -1)).T]
        return [*now, state[0], state[-1], sum(state) / seen, spots.min(1), spots.max(1)]
