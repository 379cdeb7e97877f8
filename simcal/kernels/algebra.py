"""Complex and dual numbers over packs, so that a formula is written once for values and derivatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from simcal.kernels import vmath
from simcal.kernels.simd import Pack


class _Field:
    """The operators that follow from +, *, negation and `inverse`."""

    __bool__: Any = Pack.__bool__

    def __radd__(self: Any, other: Any) -> Any:
        return self + other

    def __rmul__(self: Any, other: Any) -> Any:
        return self * other

    def __sub__(self: Any, other: Any) -> Any:
        return self + -other

    def __rsub__(self: Any, other: Any) -> Any:
        return -self + other

    def __truediv__(self: Any, other: Any) -> Any:
        return self * (1 / other)

    def __rtruediv__(self: Any, other: Any) -> Any:
        return self.inverse() * other


@dataclass
class Complex(_Field):
    real: Pack
    imag: Pack

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Dual):
            return NotImplemented
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Dual):
            return NotImplemented
        if isinstance(other, Complex):
            return Complex(self.real_of_product(other), self.real * other.imag + self.imag * other.real)
        return Complex(self.real * other, self.imag * other)

    def real_of_product(self, other: Complex) -> Pack:
        return self.real * other.real - self.imag * other.imag

    def norm(self) -> Pack:
        """Return the squared modulus."""
        return self.real * self.real + self.imag * self.imag

    def inverse(self) -> Complex:
        return Complex(self.real, -self.imag) * (1 / self.norm())

    def sqrt(self) -> Complex:
        """Return the principal root. Its larger part is computed first, so that nothing cancels."""
        large = (0.5 * (self.norm().sqrt() + abs(self.real))).sqrt()
        small, right = 0.5 * self.imag / large, self.real >= 0
        signed_large = (self.imag < 0).select(-large, large)
        return Complex(right.select(large, abs(small)), right.select(small, signed_large))

    def exp(self) -> Complex:
        sine, cosine = vmath.sincos(self.imag)
        return Complex(cosine, sine) * vmath.exp(self.real)

    def expm1(self) -> Complex:
        sine, cosine = vmath.sincos(0.5 * self.imag)
        growth = vmath.expm1(self.real)
        factor = 2 * sine * (1 + growth)
        return Complex(growth - factor * sine, factor * cosine)

    def log1p(self) -> Complex:
        shifted = self + 1
        near_zero = self.norm() < 0.25
        norm = shifted.norm()
        # Near 0, put back what rounding |1 + z|^2 lost.
        lost = near_zero.select((2 * self.real + self.norm() - (norm - 1)) / norm, 0)
        return Complex(0.5 * (vmath.log(norm) + lost), vmath.atan2(self.imag, shifted.real))


@dataclass
class Dual(_Field):
    """A value and its derivative."""

    value: Any
    slope: Any

    def __neg__(self) -> Dual:
        return Dual(-self.value, -self.slope)

    def __add__(self, other: Any) -> Dual:
        if isinstance(other, Dual):
            return Dual(self.value + other.value, self.slope + other.slope)
        return Dual(self.value + other, self.slope)

    def __mul__(self, other: Any) -> Dual:
        if isinstance(other, Dual):
            return Dual(self.value * other.value, self.slope * other.value + other.slope * self.value)
        return Dual(self.value * other, self.slope * other)

    def inverse(self) -> Dual:
        value = 1 / self.value
        return Dual(value, -self.slope * (value * value))

    def sqrt(self) -> Dual:
        value = self.value.sqrt()
        return Dual(value, self.slope * (0.5 / value))

    def exp(self) -> Dual:
        value = exp(self.value)
        return Dual(value, self.slope * value)

    def expm1(self) -> Dual:
        value = expm1(self.value)
        return Dual(value, self.slope * (value + 1))

    def log(self) -> Dual:
        return Dual(log(self.value), self.slope / self.value)

    def log1p(self) -> Dual:
        return Dual(log1p(self.value), self.slope / (self.value + 1))

    @staticmethod
    def unpack(pack: Pack) -> Dual:
        """Read a dual number from a pack with its value in lane 0 and a derivative in each other lane."""
        return Dual(pack.shuffle([0] * pack.width), pack)

    def pack(self) -> Pack:
        return (self.slope.lane_numbers() > 0).select(self.slope, self.value)


def _elementary(name: str) -> Any:
    return lambda x: getattr(vmath, name)(x) if isinstance(x, Pack) else getattr(x, name)()


exp, expm1, log, log1p = map(_elementary, ("exp", "expm1", "log", "log1p"))


def value_of(x: Any) -> Any:
    """Return a dual number's value, or a plain number as it is."""
    return x.value if isinstance(x, Dual) else x


def where(mask: Pack, yes: Any, no: Any) -> Any:
    """Choose lane by lane between two numbers of the same kind: plain, complex or dual."""
    if isinstance(yes, Dual):
        return Dual(where(mask, yes.value, no.value), where(mask, yes.slope, no.slope))
    if isinstance(yes, Complex):
        return Complex(mask.select(yes.real, no.real), mask.select(yes.imag, no.imag))
    return mask.select(yes, no)
