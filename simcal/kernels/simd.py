"""Explicit SIMD for Numba.

Numba's vectoriser gives up on calls, complex numbers and masks, and where it succeeds it leaves a scalar
remainder loop. A `@lanewise` function avoids both. It is ordinary Python that runs once, at compile time,
on `Pack` objects, and each operation on a pack emits one vector instruction. Every lane runs the same
instructions, so a result never depends on its position in a batch.

    @lanewise
    def double(values: View, i: Pack) -> None:
        values[i:] = 2 * values[i:]  # `i:` is the pack that starts at i

Python loops and branches in such a function are unrolled at compile time; `span` and `when` happen at run
time. Nothing checks bounds: callers pad their arrays with `padded`.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from simcal.kernels.jit import kernel

LANES = 16  # of 32-bit numbers
LANES64 = 8
F32, F64, I32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Pack, Any], Any]:
    def operate(self: Pack, other: Any) -> Any:
        if not isinstance(other, Pack | int | float):
            return NotImplemented
        left, right = self.matched(other)[:: -1 if reflected else 1]
        if left.is_float:
            return self.wrap(getattr(self.builder, on_floats)(left.value, right.value, flags=("contract",)))
        return self.wrap(getattr(self.builder, on_integers)(left.value, right.value))

    return operate


def _comparison(operator: str) -> Callable[[Pack, Any], Pack]:
    def compare(self: Pack, other: Any) -> Pack:
        left, right = self.matched(other)
        emit = self.builder.fcmp_ordered if left.is_float else self.builder.icmp_signed
        return self.wrap(emit(operator, left.value, right.value))

    return compare


class Pack:
    """A vector, a mask or a scalar in the code being emitted. Scalars broadcast."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element = _element(value.type)
        self.width = value.type.count if isinstance(value.type, ir.VectorType) else 0
        self.is_float = self.element in (F32, F64)
        self.is_double = self.element == F64

    def __bool__(self) -> bool:
        raise TypeError(
            "a pack has no value while it is traced, so `if`, `and`, `or`, `max` and `min` cannot use it: "
            "write select, at_least, at_most or `with when(...)`"
        )

    def wrap(self, value: ir.Value) -> Pack:
        return Pack(self.builder, value)

    def _type_of(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.width) if self.width else element

    def like(self, other: Any) -> Pack:
        """Give `other` this pack's type and width. It is a number, a list with one per lane, or a scalar."""
        if not isinstance(other, Pack):
            lanes = other if isinstance(other, list) else [other] * max(self.width, 1)
            constants = [ir.Constant(self.element, (float if self.is_float else int)(x)) for x in lanes]
            return self.wrap(ir.Constant(self.value.type, constants) if self.width else constants[0])
        other = other.astype(self.element)
        return other.broadcast(self.width) if self.width and not other.width else other

    def broadcast(self, width: int) -> Pack:
        blank = ir.Constant(ir.VectorType(self.element, width), ir.Undefined)
        first = self.builder.insert_element(blank, self.value, I32(0))
        return self.wrap(self.builder.shuffle_vector(first, blank, ir.VectorType(I32, width)(None)))

    def matched(self, other: Any) -> tuple[Pack, Pack]:
        if isinstance(other, Pack) and (other.width, other.is_float) > (self.width, self.is_float):
            return other.like(self), other
        return self, self.like(other)

    def astype(self, element: ir.Type) -> Pack:
        """Convert. Integers widen as unsigned and become floats as signed."""
        if element == self.element:
            return self
        if element in (F32, F64):
            how = ("fpext" if element == F64 else "fptrunc") if self.is_float else "sitofp"
        else:
            how = "fptosi" if self.is_float else "zext" if element.width > self.element.width else "trunc"
        return self.wrap(getattr(self.builder, how)(self.value, self._type_of(element)))

    def reinterpret(self) -> Pack:
        """Read the bits of floats as integers, or the other way round."""
        twin = {F32: I32, F64: I64, I32: F32, I64: F64}[self.element]
        return self.wrap(self.builder.bitcast(self.value, self._type_of(twin)))

    def _call(self, name: str) -> Pack:
        suffix = (f"v{self.width}" if self.width else "") + ("f64" if self.is_double else "f32")
        signature = ir.FunctionType(self.value.type, [self.value.type])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{suffix}")
        return self.wrap(self.builder.call(function, [self.value]))

    def sqrt(self) -> Pack:
        return self._call("sqrt")

    def __abs__(self) -> Pack:
        return self._call("fabs")

    def __neg__(self) -> Pack:
        return self.wrap(self.builder.fneg(self.value))

    def __invert__(self) -> Pack:
        return self.wrap(self.builder.not_(self.value))

    def select(self, yes: Any, no: Any) -> Pack:
        """Choose `yes` in the lanes where this mask is set, and `no` in the others."""
        yes, no = yes.matched(no) if isinstance(yes, Pack) else no.matched(yes)[::-1]
        if self.width and not yes.width:
            yes, no = yes.broadcast(self.width), no.broadcast(self.width)
        return self.wrap(self.builder.select(self.value, yes.value, no.value))

    def at_least(self, floor: Any) -> Pack:
        """Raise each lane to `floor` if it is below it. A NaN in `self` stays NaN."""
        return (self < floor).select(floor, self)

    def at_most(self, cap: Any) -> Pack:
        return (self > cap).select(cap, self)

    def any(self) -> Pack:
        return self.wrap(self.builder.bitcast(self.value, ir.IntType(self.width))).astype(I32) > 0

    def shuffle(self, order: list[int], other: Pack | None = None) -> Pack:
        """Pick lanes. Numbers from the width upwards pick from `other`."""
        mask = ir.VectorType(I32, len(order))([I32(lane) for lane in order])
        return self.wrap(
            self.builder.shuffle_vector(self.value, (self if other is None else other).value, mask)
        )

    def sum(self) -> Pack:
        """Add up the lanes, in a fixed order."""
        if self.width == 1:
            return self.wrap(self.builder.extract_element(self.value, I32(0)))
        lanes = list(range(self.width))
        return (self.shuffle(lanes[: self.width // 2]) + self.shuffle(lanes[self.width // 2 :])).sum()

    def lane_numbers(self) -> Pack:
        return self.like(list(range(self.width)))

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")
    __eq__: Any = equals


class View:
    """An array inside a `@lanewise` function. `a[i, j]` is a scalar and `a[i, j:]` a pack."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> None:
        self._context, self._builder, self._kind = context, builder, kind
        self._array = context.make_array(kind)(context, builder, value)
        self._element = context.get_data_type(kind.dtype)
        self._bytes = kind.dtype.bitwidth // 8
        self._lanes = LANES64 if self._bytes == 8 else LANES
        self.shape = [Pack(builder, size) for size in cgutils.unpack_tuple(builder, self._array.shape)]

    def by(self, lanes: int) -> View:
        """Return the same array with packs of so many `lanes`.

        Wider packs overlap the steps of a long formula, which otherwise wait on each other.
        """
        view = copy.copy(self)
        view._lanes = lanes
        return view

    def _locate(self, index: Any) -> tuple[ir.Value, ir.Type]:
        *leading, last = index if isinstance(index, tuple) else (index,)
        kind = self._element
        if isinstance(last, slice):
            if self._kind.layout != "C":
                raise TypeError("packs need a C-contiguous array")
            last, kind = 0 if last.start is None else last.start, ir.VectorType(kind, self._lanes)
        indices = [self.shape[0].like(i).value for i in (*leading, last)]
        pointer = cgutils.get_item_pointer(self._context, self._builder, self._kind, self._array, indices)
        return self._builder.bitcast(pointer, kind.as_pointer()), kind

    def __getitem__(self, index: Any) -> Pack:
        return Pack(self._builder, self._builder.load(self._locate(index)[0], align=self._bytes))

    def __setitem__(self, index: Any, value: Any) -> None:
        pointer, kind = self._locate(index)
        value = Pack(self._builder, ir.Constant(kind, None)).like(value)
        self._builder.store(value.value, pointer, align=self._bytes)


class Cell:
    """A pack that changes from one round of a `span` to the next."""

    def __init__(self, first: Pack) -> None:
        self._first = first
        self._slot = cgutils.alloca_once_value(first.builder, first.value)

    @property
    def value(self) -> Pack:
        return self._first.wrap(self._first.builder.load(self._slot))

    @value.setter
    def value(self, new: Pack) -> None:
        self._first.builder.store(self._first.like(new).value, self._slot)


def span(stop: Pack, step: int = 1) -> Iterator[Pack]:
    """Emit a loop over range(0, stop, step) that runs at run time."""
    with cgutils.for_range_slice(stop.builder, I64(0), stop.value, I64(step)) as (index, _):
        yield stop.wrap(index)


@contextlib.contextmanager
def when(condition: Pack) -> Iterator[None]:
    """Emit a branch on a scalar that is taken at run time."""
    with condition.builder.if_then(condition.value):
        yield


def _traced(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.Array):
        return View(context, builder, kind, value)
    if isinstance(kind, types.BaseTuple):
        items = zip(cast(Any, kind), cgutils.unpack_tuple(builder, value), strict=True)
        return getattr(kind, "instance_class", lambda *x: x)(*(_traced(context, builder, *i) for i in items))
    return None if kind == types.none else Pack(builder, value)


def lanewise(function: Callable[..., Any]) -> Any:
    """Make `function` callable from kernels. It returns nothing, or one scalar, which arrives as a float."""
    returns = types.none if function.__annotations__["return"] in (None, "None") else types.float64

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = function(*(_traced(context, builder, *i) for i in zip(signature.args, values, strict=True)))
        if result is None:
            return context.get_dummy_value()
        return (result if result.is_float else result.astype(I32)).astype(F64).value

    def declare(_context: Any, *kinds: types.Type) -> tuple[Any, Any]:
        return returns(*map(types.unliteral, kinds)), emit

    # Numba reads the number of arguments from the signature.
    plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = ["_context", *inspect.signature(function).parameters]
    declare.__signature__ = inspect.Signature([inspect.Parameter(n, plain) for n in names])  # type: ignore[attr-defined]
    declare.__name__ = function.__name__
    return intrinsic(declare)


def padded(count: int, lanes: int = LANES) -> int:
    """Round `count` up to whole packs."""
    return -(-count // lanes) * lanes


@kernel
def blank_rows(rows: int) -> np.ndarray:
    """Allocate unset float32 (rows, LANES), each row on its own cache line.

    A read across two lines takes twice as long.
    """
    spare = np.empty((rows + 1) * LANES, np.float32)
    skip = (LANES - np.int64(spare.ctypes.data) // 4 % LANES) % LANES
    return spare[skip : skip + rows * LANES].reshape(rows, LANES)


@kernel
def pack_rows(rows: int) -> np.ndarray:
    """Allocate `blank_rows`, and set them to 0."""
    zeros = blank_rows(rows)
    zeros.fill(0)
    return zeros


def aligned_copy(tiles: np.ndarray) -> np.ndarray:
    copy = blank_rows(tiles.size // LANES).reshape(tiles.shape)
    copy[...] = tiles
    return copy
