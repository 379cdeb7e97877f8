"""The least and the most that each of a contract's numbers can be on any path, by interval arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable

from simcal.trades.expressions import Expression

Range = tuple[float, float]
_ANY: Range = -math.inf, math.inf


def ranges_of(nodes: Iterable[Expression]) -> dict[int, Range]:
    """Return the range of each node by its number. A node must come after its arguments."""
    found: dict[int, Range] = {}
    for node in nodes:
        args = [found[a.number] if type(a) is Expression else (a, a) for a in node.args]
        found[node.number] = (0.0, 1.0) if node.is_condition else _range(node, args)
    return found


def _range(node: Expression, args: list[Range]) -> Range:
    if node.op in ("spot", "exp", "sqrt"):
        return 0.0, math.inf
    if len(args) < 2:
        return _ANY
    (a, b), (c, d) = args[-2:]
    match node.op:
        case "add":
            return a + c, b + d
        case "subtract" | "emit":
            return a - d, b - c
        case "max":
            return max(a, c), max(b, d)
        case "min":
            return min(a, c), min(b, d)
        case "where":
            return min(a, c), max(b, d)
        case "multiply" if node.args[0] is node.args[1]:
            return 0.0, max(a * a, b * b)
        case "multiply":
            return _product((a, b), (c, d))
        case "divide" if c >= 0 or d <= 0:
            return _product((a, b), (1 / d if d else -math.inf, 1 / c if c else math.inf))
    return _ANY


def _product(first: Range, second: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in first for y in second]  # 0 x infinity counts as 0
    return min(corners), max(corners)
