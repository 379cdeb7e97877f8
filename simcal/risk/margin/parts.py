"""Adds up value changes in parts, by netting set and by what the trades read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Generic, TypeVar

import numpy as np

from simcal.risk.changes import netted_changes

Basket = tuple[str, ...]
Read = TypeVar("Read", str, Basket)


class Parts(Generic[Read]):
    """Some trades' changes add up in *parts*: one for each netting set and underlying, or basket.

    By row, `keys` have the place of the trade's netting set, and that underlying or basket.
    """

    def __init__(self, keys: Mapping[int, tuple[int, Read]], trades: int) -> None:
        parts = {key: i for i, key in enumerate(dict.fromkeys(keys.values()))}
        self.count, self._places = len(parts), np.full(trades, -1)
        self._places[list(keys)] = [parts[key] for key in keys.values()]
        self.rows = self._places >= 0
        self.reads: list[Read] = sorted({read for _, read in parts})
        self.of_set: dict[int, list[tuple[Read, int]]] = defaultdict(list)
        """What each of a netting set's parts reads, and its place."""
        for (place, read), part in sorted(parts.items()):
            self.of_set[place].append((read, part))

    def netted(self, after: np.ndarray, before: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return (part, path): the change of the trades in the mask `rows`."""
        return netted_changes(after, before, np.where(rows, self._places, -1), self.count)

    def by_row(self, numbers: np.ndarray) -> np.ndarray:
        """Return each trade's entry of the parts' `numbers`, or 0 if it is in no part."""
        return np.where(self.rows, numbers[self._places], 0)

    def of_rows(self, rows: np.ndarray) -> set[int]:
        """Return the parts that have a trade in the mask `rows`."""
        return set(self._places[rows & self.rows].tolist())
