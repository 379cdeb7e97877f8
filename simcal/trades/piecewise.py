"""Reads an expression as a function of one number that is made of straight pieces."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

_ROUNDING = 1e-10  # relative: far above float64's rounding, and far below any term of a trade
Piece = tuple[float, float]
"""An offset and a slope."""


class Piecewise(NamedTuple):
    """A function of a positive number. It has one more piece than `knots`, at which it may bend or jump."""

    knots: tuple[float, ...]
    pieces: tuple[Piece, ...]

    @classmethod
    def line(cls, offset: float, slope: float = 0.0) -> Piecewise:
        return cls((), ((offset, slope),))

    def changes(self) -> list[tuple[float, float, float]]:
        """Return each knot with the rise of the slope there, and the jump."""
        found = []
        for knot, ((a, b), (c, d)) in zip(self.knots, itertools.pairwise(self.pieces), strict=True):
            bend, jump = d - b, c - a + (d - b) * knot
            size = _ROUNDING * (abs(a) + abs(c) + (abs(b) + abs(d)) * knot)
            found.append((knot, bend * (abs(bend) * knot > size), jump * (abs(jump) > size)))
        return found


def combined(op: str, args: Sequence[Piecewise]) -> Piecewise | None:
    """Apply one of a contract's operations, or return None if the result is not straight between knots."""
    edges = [0.0, *sorted({knot for each in args for knot in each.knots}), math.inf]
    knots, pieces = list[float](), list[Piece]()
    for low, high in itertools.pairwise(edges):
        lines = [each.pieces[bisect.bisect_right(each.knots, low)] for each in args]
        cuts = [low, high]
        if op in ("max", "min", "less", "at_most") and lines[0][1] != lines[1][1]:
            crossing = (lines[1][0] - lines[0][0]) / (lines[0][1] - lines[1][1])
            cuts[1:1] = [crossing] * (low * (1 + _ROUNDING) < crossing < high * (1 - _ROUNDING))
        for start, stop in itertools.pairwise(cuts):
            inside = (start + stop) / 2 if stop < math.inf else 2 * start + 1
            if (piece := _piece(op, lines, inside)) is None or not all(map(math.isfinite, piece)):
                return None
            if not pieces or piece != pieces[-1]:
                knots.append(start)
                pieces.append(piece)
    return Piecewise(tuple(knots[1:]), tuple(pieces))


def _piece(op: str, lines: Sequence[Piece], inside: float) -> Piece | None:
    """Apply an operation to lines that do not cross around the number `inside`."""
    if op == "where":
        return lines[1] if lines[0][0] > 0 else lines[2]
    if len(lines) != 2:
        return None
    (a, b), (c, d) = lines
    first, second = a + b * inside, c + d * inside
    return {
        "add": (a + c, b + d),
        "subtract": (a - c, b - d),
        "multiply": None if b and d else (a * c, a * d + b * c),
        "divide": (a / c, b / c) if c and not d else None,
        "max": lines[first < second],
        "min": lines[first > second],
        "less": (float(first < second), 0.0),
        "at_most": (float(first <= second), 0.0),
    }.get(op)
