"""Where each trade of a book was read, and which of them cannot be valued."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class BadTrade(NamedTuple):
    """A trade that cannot be valued. Its id and netting set are as written, and empty if they were not."""

    id: str
    netting_set: str
    file: str
    row: int | None
    reason: str


@dataclass
class TradeLog:
    """Takes the faults of single trades, so that a reader can go on with the rest."""

    bad: list[BadTrade] = field(default_factory=list)
    places: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    """The file and the row of each trade that was read, by its id."""

    def reject(self, id: str, netting_set: str, reason: str) -> None:
        """Note a fault that shows only after a trade has been read."""
        self.bad.append(BadTrade(id, netting_set, *self.places.get(id, ("trades", None)), reason))


def described(bad: Iterable[BadTrade]) -> list[str]:
    """Return a line for each fault, with its place. A file's rows with the same fault share a line."""
    alike, lines = defaultdict(list), []
    for each in bad:
        reason = each.reason.removeprefix(f"trade {each.id!r}: ")
        alike[each.file, reason, each.id if each.row is None else None].append(each)
    for (file, reason, id), (first, *more) in alike.items():
        if id is not None:
            lines.append(f"{file}, trade {id!r}: {reason}")
        elif more:
            lines.append(
                f"{file}, rows {_ranges(sorted(each.row or 0 for each in (first, *more)))}: {reason}"
            )
        else:
            lines.append(f"{file}, row {first.row}: {first.reason}")
    return lines


def _ranges(lines: list[int]) -> str:
    """Return rising row numbers as a text such as "2 to 5, 9"."""
    runs = [
        [line for _, line in run] for _, run in itertools.groupby(enumerate(lines), lambda at: at[1] - at[0])
    ]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
