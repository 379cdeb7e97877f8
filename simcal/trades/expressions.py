"""Numbers that depend on the path. Arithmetic on them computes nothing, and builds a graph of operations."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError

MAX_OPERATIONS = 1_000_000  # of one contract; they take about 200 MB
_counter = itertools.count()
KINKS = ("max", "min", "less", "at_most")
"""The operations whose result bends or jumps where their two arguments meet."""


class _Allowance(threading.local):
    """Counts the operations of the contract that this thread is building, and stops it at the limit."""

    left = MAX_OPERATIONS

    def renew(self) -> None:
        self.left = MAX_OPERATIONS

    def spend(self) -> None:
        self.left -= 1
        if self.left < 0:
            self.renew()  # a payoff that is too large to trace can still be called on numbers
            raise InputError(f"its terms take over {MAX_OPERATIONS:,} operations")


allowance = _Allowance()


class Line(NamedTuple):
    """Says that an expression is slope x level / divisor + offset, for the level of one fixing.

    A comparison of it with a number then names a level at which the trade's value bends.
    """

    slope: float = 1.0
    offset: float = 0.0
    divisor: Expression | None = None


class _Symbol:
    """The operators of a contract's numbers."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc.__name__ not in FUNCTIONS or method != "__call__" or options:
            raise InputError(f"a contract cannot use np.{ufunc.__name__} here")
        if any(isinstance(each, np.ndarray) and each.ndim for each in inputs):
            raise InputError("a contract works on one number at a time: loop over the array")
        return FUNCTIONS[ufunc.__name__](*inputs)

    def __array_function__(self, function: Any, _types: Any, args: Any, options: Any) -> Any:
        if function.__name__ not in ("where", "clip") or options:
            raise InputError(f"a contract cannot use np.{function.__name__} here")
        return FUNCTIONS[function.__name__](*args)

    # fmt: off
    def __add__(self, other: Any) -> Any: return add(self, other)
    def __radd__(self, other: Any) -> Any: return add(other, self)
    def __sub__(self, other: Any) -> Any: return subtract(self, other)
    def __rsub__(self, other: Any) -> Any: return subtract(other, self)
    def __mul__(self, other: Any) -> Any: return multiply(self, other)
    def __rmul__(self, other: Any) -> Any: return multiply(other, self)
    def __truediv__(self, other: Any) -> Any: return divide(self, other)
    def __rtruediv__(self, other: Any) -> Any: return divide(other, self)
    def __pow__(self, other: Any) -> Any: return power(self, other)
    def __rpow__(self, other: Any) -> Any: return power(other, self)
    def __neg__(self) -> Any: return multiply(self, -1.0)
    def __abs__(self) -> Any: return maximum(self, -self)
    def __lt__(self, other: Any) -> Any: return less(self, other)
    def __le__(self, other: Any) -> Any: return at_most(self, other)
    def __gt__(self, other: Any) -> Any: return less(other, self)
    def __ge__(self, other: Any) -> Any: return at_most(other, self)
    def __eq__(self, other: Any) -> Any: return equal(self, other)
    def __ne__(self, other: Any) -> Any: return negate(equal(self, other))
    def __and__(self, other: Any) -> Any: return both(self, other)
    def __or__(self, other: Any) -> Any: return either(self, other)
    def __invert__(self) -> Any: return negate(self)
    # fmt: on
    __rand__, __ror__ = __and__, __or__


class Expression(_Symbol):
    """A number or a condition that becomes known along a path.

    It takes `+ - * / **`, comparisons, `& | ~`, and NumPy's `maximum`, `minimum`, `where`, `clip`, `abs`,
    `log`, `exp` and `sqrt`. A condition counts as 1 or 0.
    """

    __slots__ = ("args", "detail", "earliest", "is_condition", "known", "line", "number", "op")

    def __init__(self, op: str, args: tuple[Any, ...], is_condition: bool = False, detail: Any = None):
        allowance.spend()
        self.op, self.args, self.is_condition, self.detail = op, args, is_condition, detail
        self.number, self.line = next(_counter), None
        self.known, self.earliest = (-math.inf, 0), math.inf
        for arg in args:
            if type(arg) is Expression:
                self.known, self.earliest = max(self.known, arg.known), min(self.earliest, arg.earliest)

    known: tuple[float, int]
    """The time when it is known, and how many rights to end the trade were decided before then."""
    earliest: float
    """The time of the first fixing that it depends on."""
    line: Line | None

    def __bool__(self) -> bool:
        raise InputError(
            "a contract's `if`, `and`, `or`, `not`, `max` and `min` cannot depend on a spot or a rate, which "
            "differs by path: use np.where, &, |, ~, np.maximum and np.minimum"
        )

    def __float__(self) -> float:
        raise InputError("a spot is not one number: use NumPy's log, exp and sqrt, not those of `math`")

    def __hash__(self) -> int:
        return self.number


class Known(_Symbol):
    """A number or a condition that is known on day 0. It works like an `Expression`, and in `if` too."""

    __slots__ = ("is_condition", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.is_condition = float(value), isinstance(value, bool | np.bool_)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def operand(value: Any) -> Any:
    """Return an expression as it is, or a number as a float."""
    if type(value) is Expression or type(value) is float:
        return value
    if isinstance(value, Known | numbers.Real | np.bool_) or (
        isinstance(value, np.ndarray) and not value.ndim
    ):
        return float(value)
    raise InputError(f"a contract computes with numbers and spots, not with {value!r:.60}")


def _operation(on_numbers: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates an operation. If no argument depends on the path, `on_numbers` works it out at once."""

    def decorate(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def apply(*args: Any) -> Any:
            args = tuple(map(operand, args))
            return build(*args) if Expression in map(type, args) else Known(on_numbers(*args))

        return apply

    return decorate


def _with_line(node: Expression, source: Expression, factor: float, shift: float) -> Expression:
    """Return `node`, which is source x factor + shift, with the `Line` that follows from the source's."""
    if line := source.line:
        node.line = Line(line.slope * factor, line.offset * factor + shift, line.divisor)
    return node


@_operation(np.add)
def add(a: Any, b: Any) -> Any:
    a, b = (b, a) if type(a) is float else (a, b)
    if type(b) is float:
        return _with_line(Expression("add", (a, b)), a, 1.0, b) if b else a
    return Expression("add", (a, b))


@_operation(np.subtract)
def subtract(a: Any, b: Any) -> Any:
    if type(b) is float:
        return add(a, -b)
    node = Expression("subtract", (a, b))
    return _with_line(node, b, -1.0, a) if type(a) is float else node


@_operation(np.multiply)
def multiply(a: Any, b: Any) -> Any:
    a, b = (b, a) if type(a) is float else (a, b)
    if type(b) is float:
        return a if b == 1 else _with_line(Expression("multiply", (a, b)), a, b, 0.0) if b else Known(0.0)
    return Expression("multiply", (a, b), a.is_condition and b.is_condition)


@_operation(np.divide)
def divide(a: Any, b: Any) -> Any:
    node = Expression("divide", (a, b))
    if type(b) is float:
        return _with_line(node, a, 1 / b, 0.0) if b else node
    if type(a) is Expression and a.line and b.line and b.known < a.known:
        plain = all(line.offset == 0 and line.divisor is None and line.slope > 0 for line in (a.line, b.line))
        node.line = Line(a.line.slope, 0.0, b) if plain else None
    return node


def _extreme(op: str, a: Any, b: Any) -> Expression:
    a, b = (b, a) if type(a) is float else (a, b)
    node = Expression(op, (a, b))
    # A floored level keeps its line, so that a cap on it is found too.
    return _with_line(node, a, 1.0, 0.0) if type(b) is float else node


@_operation(np.maximum)
def maximum(a: Any, b: Any) -> Any:
    return _extreme("max", a, b)


@_operation(np.minimum)
def minimum(a: Any, b: Any) -> Any:
    return _extreme("min", a, b)


@_operation(np.less)
def less(a: Any, b: Any) -> Any:
    return Expression("less", (a, b), True)


@_operation(np.less_equal)
def at_most(a: Any, b: Any) -> Any:
    return Expression("at_most", (a, b), True)


def equal(a: Any, b: Any) -> Any:
    return both(at_most(a, b), at_most(b, a))


def _condition(value: Any) -> Any:
    if type(value) is Expression and not value.is_condition:
        raise InputError("&, |, ~, np.where and `end` take conditions, such as spot >= 100, and not numbers")
    return value


@_operation(np.logical_and)
def both(a: Any, b: Any) -> Any:
    a, b = map(_condition, (b, a) if type(a) is float else (a, b))
    return (a if b else Known(False)) if type(b) is float else Expression("multiply", (a, b), True)


@_operation(np.logical_or)
def either(a: Any, b: Any) -> Any:
    a, b = map(_condition, (b, a) if type(a) is float else (a, b))
    return (Known(True) if b else a) if type(b) is float else Expression("max", (a, b), True)


@_operation(np.logical_not)
def negate(a: Any) -> Any:
    return Expression("subtract", (1.0, _condition(a)), True)


def where(condition: Any, yes: Any, no: Any) -> Any:
    if type(condition := operand(condition)) is float:
        return yes if condition else no
    conditions = all(getattr(each, "is_condition", isinstance(each, bool | np.bool_)) for each in (yes, no))
    return Expression("where", (_condition(condition), operand(yes), operand(no)), conditions)


def _unary(op: str) -> Callable[..., Any]:
    return _operation(getattr(np, op))(lambda a: Expression(op, (a,)))


log, exp, sqrt = map(_unary, ("log", "exp", "sqrt"))


@_operation(np.power)
def power(base: Any, exponent: Any) -> Any:
    if type(exponent) is float and exponent.is_integer() and abs(exponent) <= 16:
        product = functools.reduce(multiply, [base] * int(abs(exponent)), 1.0)
        return product if exponent >= 0 else divide(1.0, product)
    return exp(multiply(log(base), exponent))


def clip(value: Any, floor: Any, cap: Any) -> Any:
    value = value if floor is None else maximum(value, floor)
    return value if cap is None else minimum(value, cap)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (add, subtract, multiply, divide, maximum, minimum, less, equal)},
    **{each.__name__: each for each in (where, clip, power)},
    **dict.fromkeys(("logical_and", "bitwise_and"), both),
    **dict.fromkeys(("logical_or", "bitwise_or"), either),
    **dict.fromkeys(("logical_not", "invert"), negate),
    "log": log,
    "exp": exp,
    "sqrt": sqrt,
    "less_equal": at_most,
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: at_most(b, a),
    "not_equal": lambda a, b: negate(equal(a, b)),
    "negative": lambda a: multiply(a, -1.0),
    "absolute": abs,
    "square": lambda a: multiply(a, a),
    "log1p": lambda a: log(add(a, 1.0)),
    "expm1": lambda a: add(exp(a), -1.0),
}
"""By the names of NumPy's functions."""


class ExpressionArray(np.ndarray):
    """An array of expressions, on which a function written for NumPy arrays builds its graph."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        shaping: dict[str, Any] = {name: options[name] for name in ("axis", "keepdims") if name in options}
        if ufunc is np.matmul and np.ndim(inputs[1]) == 1:
            return (inputs[0] * inputs[1]).sum(axis=-1)
        if options.get("where", True) is not True or isinstance(options.get("initial"), numbers.Real):
            return NotImplemented
        found = _elementwise(ufunc.__name__, method, inputs, shaping)
        for target in options.get("out", ()):
            target[...] = found
        return found

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where:
            return _elementwise("where", "__call__", args, {})
        found = super().__array_function__(function, types, args, options)
        return found.view(ExpressionArray) if isinstance(found, np.ndarray) else found

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        if np.dtype(dtype).kind != "f" and not all(
            getattr(each, "is_condition", False) for each in self.flat
        ):
            raise TypeError("only conditions keep their values as whole numbers")
        return self.copy()


def _elementwise(name: str, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    function = np.frompyfunc(FUNCTIONS[name], len(inputs) if method == "__call__" else 2, 1)
    found = getattr(function, method)(*(np.array(each, object) for each in inputs), **options)
    return np.asarray(found, object).view(ExpressionArray)
