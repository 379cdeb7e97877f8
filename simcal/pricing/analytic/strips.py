"""Prices the part of a contract that vanillas replicate, from the nodes' surfaces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simcal.pricing.analytic.variance_swaps import Accrual
from simcal.scenarios.timeline import SAME_TIME
from simcal.state.snapshot import Snapshot
from simcal.trades.replication import OptionStrip, VarianceStrip

Markets = Callable[[int], Snapshot]
"""Gives the snapshot that prices options on each of a trade's underlyings, by its number."""
_VEGA_BUMP = 0.002  # a vol, well above the rounding of float32 prices
_GAP_MEDIAN = 10.0
"""A heuristic. What a model misses of a variance swap comes from the wings, and so from large variances:
half of it from beyond this many times the mean. tests/pricing/test_replicated.py checks it against paths."""
_TINY = 1e-12  # a total variance


class Strips(NamedTuple):
    """The strips of one contract that have yet to fix, on a block of paths. Values are per unit."""

    options: tuple[OptionStrip, ...]
    variances: tuple[tuple[VarianceStrip, Accrual], ...]

    @classmethod
    def on_day_0(cls, strips: Sequence[OptionStrip | VarianceStrip]) -> Strips:
        variances = (
            (each, Accrual.starting(np.array(each.times), each.first_level))
            for each in strips
            if isinstance(each, VarianceStrip)
        )
        return cls(tuple(each for each in strips if isinstance(each, OptionStrip)), tuple(variances))

    def __bool__(self) -> bool:
        return bool(self.options or self.variances)

    def advanced(self, time: float, markets: Markets) -> Strips:
        """Move on to a later date. The contract's program makes the payments."""
        options = tuple(each for each in self.options if each.time > time + SAME_TIME)
        running = (each for each in self.variances if each[0].times[-1] > time + SAME_TIME)
        return Strips(
            options, tuple((strip, so_far.advanced(markets(strip.asset))) for strip, so_far in running)
        )

    def values(self, markets: Markets) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each strip's last fixing time, and its value."""
        for option in self.options:
            yield option.time, _option_value(option, markets(option.asset))
        for strip, accrual in self.variances:
            market = markets(strip.asset)
            yield strip.times[-1], strip.weight * market.discount(strip.pay_time) * accrual.expected(market)

    def vegas(self, markets: Markets) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each strip's last fixing time, and its value's slope by all vols."""
        higher = self.values(lambda asset: markets(asset).bumped(vol=_VEGA_BUMP))
        for (time, value), (_, bumped) in zip(self.values(markets), higher, strict=True):
            yield time, (bumped - value) / _VEGA_BUMP

    def capped_squares(
        self, markets: Markets, cap: float, capped: np.ndarray, swap: np.ndarray
    ) -> np.ndarray:
        """Price the last strip's sum of squares up to a `cap`, from the model's values with and without it.

        It gets the share of the swap's gap between surface and model that lies below the cap. So a cap that
        is out of reach leaves the surface's swap, and one that has been reached leaves the cap.
        """
        if not self.variances:
            return np.zeros_like(capped)
        strip, accrual = self.variances[-1]
        market = markets(strip.asset)
        discount, expected = market.discount(strip.pay_time), accrual.expected(market)
        reach = np.maximum(cap - accrual.squares, 0) / np.maximum(
            _GAP_MEDIAN * (expected - accrual.squares), _TINY
        )
        value = capped + reach**3 / (1 + reach**3) * (discount * expected - swap)
        return value.clip(*(discount * np.minimum(each, cap) for each in (accrual.squares, expected)))


def _option_value(strip: OptionStrip, market: Snapshot) -> np.ndarray:
    """Take the payoff's smallest piece as a forward, with puts below it and calls above it.

    A far option is then never the small difference of two large prices.
    """
    time, (knots, pieces) = strip.time, strip.payoff
    scale = knots[0] if knots else 1.0
    middle = min(range(len(pieces)), key=lambda i: abs(pieces[i][0]) + scale * abs(pieces[i][1]))
    offset, slope = pieces[middle]
    total = offset + slope * market.forward(time) if slope else np.full(len(market.paths), offset)
    changes = strip.payoff.changes()
    for option, sign, some in (("put", -1, changes[:middle]), ("call", 1, changes[middle:])):
        if some:
            prices, chances, _ = market.read([[strike] for strike, *_ in some], time, option)
            for (_, bend, jump), price, chance in zip(some, prices, chances, strict=True):
                total = total + bend * price.astype(float) + sign * jump * chance.astype(float)
    return total * market.discount(strip.pay_time)
