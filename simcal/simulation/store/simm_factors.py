"""Numbers SIMM's risk factors, so that a store can keep a netting set's sensitivities as rows.

The margin reads an underlying's vegas through two sums only: their total, and for curvature their total
over the time to expiry. So two rows, at the shortest and the longest tenor, stand for any number of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from simcal.risk.simm import TENORS, Sensitivity, Simm
from simcal.state.source import Source

_SHORT, *_, _LONG = TENORS
Key = tuple[str, str, str, str]
"""A product class, a risk type, a qualifier and a tenor."""


class SimmFactors:
    """Lists all the factors that trades can have in a `source`, for a margin in this `currency`."""

    def __init__(self, source: Source, currency: str) -> None:
        pairs = source.currencies.pairs
        keys: list[Key] = []
        for product in ("Equity", "RatesFX"):
            for name in (each or currency for each in source.currencies):
                keys += [(product, "Risk_IRCurve", name, tenor) for tenor in TENORS]
                keys += [(product, kind, name, "") for kind in ("Risk_FX", "Risk_XCcyBasis") if pairs]
            for pair in ("".join(map(str, each)) for each in pairs.values()):
                keys += [(product, "Risk_FXVol", pair, tenor) for tenor in (_SHORT, _LONG)]
        self._of_any_trade, self._of_equity = range(len(keys)), dict[str, range]()
        for name in (name for name in source.markets if name not in pairs):
            vegas = [("Equity", "Risk_EquityVol", name, tenor) for tenor in (_SHORT, _LONG)]
            keys += [("Equity", "Risk_Equity", name, ""), *vegas]
            self._of_equity[name] = range(len(keys) - 3, len(keys))
        self._keys, self._numbers = keys, {key: i for i, key in enumerate(keys)}

    def reached_by(self, names: Iterable[str]) -> np.ndarray:
        """Return, in order, the numbers of the factors that trades on these underlyings may have."""
        own = (number for name in set(names) for number in self._of_equity.get(name, ()))
        return np.array([*self._of_any_trade, *sorted(own)])

    def amounts(self, sensitivities: Iterable[Sensitivity]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the numbers of factors, each with an amount to add to it."""
        for each in sensitivities:
            if not each.risk_type.endswith("Vol"):
                yield self._numbers[(*each[:3], each.label1)], each.amount
                continue
            short, own, long = (1 / TENORS[tenor] for tenor in (_SHORT, each.label1, _LONG))
            share = (own - long) / (short - long)
            yield self._numbers[(*each[:3], _SHORT)], share * each.amount
            yield self._numbers[(*each[:3], _LONG)], (1 - share) * each.amount

    def sensitivity(self, number: int, amount: np.ndarray, simm: Simm) -> Sensitivity:
        """Return the row of one factor. The margin finds a currency's bucket for itself."""
        product, kind, name, tenor = self._keys[number]
        bucket = simm.buckets[name] if kind.startswith("Risk_Equity") else ""
        return Sensitivity(product, kind, name, bucket, tenor, "OIS" * (kind == "Risk_IRCurve"), amount)
