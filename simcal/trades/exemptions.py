"""What the rules on initial margin exempt: FX forwards that deliver, and swaps' exchanges of principal."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Iterable

from simcal.trades.swaps import Cash, CrossCurrencySwap, Growth
from simcal.trades.trades import Trade
from simcal.trades.vanillas import Forward


def delivers_currency(trade: Trade, underlyings: Collection[str], pairs: Collection[str]) -> bool:
    """Tell whether a trade is a physically settled forward on one of the FX `pairs`.

    The trade is as `denominate` restates it, so it names a currency only if it is a quanto.
    """
    is_plain = isinstance(trade, Forward) and not (trade.cash_settled or trade.basket or trade.currency)
    return is_plain and set(underlyings) <= set(pairs)


def currency_swap_legs(
    trades: Iterable[Trade], today: datetime.date | None
) -> tuple[list[Cash | Growth], list[Cash]]:
    """Return all the legs of the cross-currency swaps among `trades`, and their exchanges of principal."""
    swaps = [each for each in trades if isinstance(each, CrossCurrencySwap)]
    return [leg for each in swaps for leg in each.legs(today)], [
        leg for each in swaps for leg in each.principal()
    ]
