"""Elementary functions on packs, in float32 or float64, good to a few units in the last place."""

import math
from collections.abc import Sequence
from typing import Any

from simcal.kernels.simd import Pack

# Chebyshev fits, highest power first: (1 + 2x) erfcx(x) in (x - 4) / (x + 4), and atan(x) / x in x^2.
_ERFCX64 = (
    1.6403183696752708e-09, -6.984021100158542e-09, -1.673812797437216e-08, 9.290772873032215e-08,
    7.202517584836005e-08, -8.019174684327191e-07, 2.968409172531307e-07, 5.6894090899650724e-06,
    -1.1224122281497544e-05, -2.4387691264306046e-05, 0.00015062257137043143, -0.0001992610018544279,
    -0.0007577735257382458, 0.005031971017234254, -0.016197734020451597, 0.03716751538360477,
    -0.06633036581541651, 0.0937328350110569, -0.10103906603618064, 0.06809705425420673,
    0.015379652102618402, -0.139621116840557, 1.2329951186255526,
)  # fmt: skip
_ERFCX32 = (
    -0.000395060311931258, 0.004399607651136593, -0.016544314469716843, 0.037822434546226934,
    -0.06618193780983507, 0.09344223625502902, -0.10106528952131855, 0.06814928646120495,
    0.015380957818831767, -0.13962373490885394, 1.2329951186255526,
)  # fmt: skip
_ATAN = (
    0.021135373157693246, -0.04348052215716462, 0.056883492268090106, -0.06640233930429408,
    0.07689953496306857, -0.09090773074808414, 0.11111106180455946, -0.14285714180976467,
    0.1999999999885511, -0.3333333333332844, 1.0,
)  # fmt: skip
_EXP2 = (0.00956051021, 0.0559170392, 0.240249811, 0.693121968, 0.999999191)  # 2^x on [-1/2, 1/2]
_LN2 = math.log(2)


def polynomial(x: Pack, coefficients: Sequence[float]) -> Pack:
    """Evaluate a polynomial whose coefficients have the highest power first.

    A long one runs as two interleaved halves, which halves the latency.
    """
    if len(coefficients) > 8:
        rising, square = coefficients[::-1], x * x
        return polynomial(square, rising[0::2][::-1]) + x * polynomial(square, rising[1::2][::-1])
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _format(x: Pack) -> tuple[int, int]:
    """Return the mantissa bits and the exponent bias of the pack's type."""
    return (52, 1023) if x.is_double else (23, 127)


def _rounded(x: Pack) -> tuple[Pack, Pack]:
    """Round to the nearest whole number, and return it as a float and in the low bits of an integer."""
    magic = 1.5 * 2 ** _format(x)[0]
    shifted = x + magic
    return shifted - magic, shifted.reinterpret()


def _exp_parts(x: Pack) -> tuple[Pack, Pack]:
    """Split exp(x) into scale (1 + excess). At the clamps the scale is exactly 0 and infinity."""
    mantissa, bias = _format(x)
    x = x.at_least(-bias * _LN2).at_most((bias + 1.1) * _LN2)
    count, bits = _rounded(x * (1 / _LN2))
    high, low = (0.6931471803691238, 1.9082149292705877e-10) if x.is_double else (0.693359375, -2.12194440e-4)
    r = x - count * high - count * low
    series = [1 / math.factorial(n) for n in range(13 if x.is_double else 6, 0, -1)]
    return ((bits + bias) << mantissa).reinterpret(), r * polynomial(r, series)


def exp(x: Pack) -> Pack:
    """Return exp(x).

    Results below the smallest normal number are 0, and those above 70% of the largest are infinite.
    """
    scale, excess = _exp_parts(x)
    return scale * (1 + excess)


def expm1(x: Pack) -> Pack:
    scale, excess = _exp_parts(x)
    return (scale < math.inf).select(scale * excess + (scale - 1), scale * (1 + excess))


def quick_exp(x: Pack) -> Pack:
    """Approximate exp in float32, to 1e-5 for |x| < 41 and flat beyond.

    Nets spend a quarter of their time here.
    """
    power = (x * (1 / _LN2)).at_least(-60).at_most(60)
    count, bits = _rounded(power)
    return ((bits + 127) << 23).reinterpret() * polynomial(power - count, _EXP2)


def log(x: Pack) -> Pack:
    """Return the natural logarithm. Subnormal numbers count as 0."""
    mantissa, bias = _format(x)
    root_half = x.like(math.sqrt(0.5)).reinterpret()
    bits = x.reinterpret() + (x.like(1).reinterpret() - root_half)
    whole = x.like(2.0**mantissa)
    exponent = ((bits >> mantissa) | whole.reinterpret()).reinterpret() - (whole + bias)
    fraction = ((bits & (2**mantissa - 1)) + root_half).reinterpret()
    s = (fraction - 1) / (fraction + 1)
    value = exponent * _LN2 + s * polynomial(s * s, [2 / n for n in range(19 if x.is_double else 7, 0, -2)])
    special = (x >= 0).select(x.like(-math.inf), math.nan)
    return (x >= 2.0 ** (1 - bias)).select((x < math.inf).select(value, x), special)


def log1p(x: Pack) -> Pack:
    total = 1 + x
    return log(total) + (total > 0).select((x - (total - 1)) / total, 0)


def sincos(x: Pack) -> tuple[Pack, Pack]:
    """Return the sine and the cosine. The absolute error grows as |x| times the type's precision."""
    quarter, bits = _rounded(x * (2 / math.pi))
    high, low = (1.5707963267341256, 6.077100506506192e-11) if x.is_double else (1.5703125, 4.838267949e-4)
    r = x - quarter * high - quarter * low
    powers = range(7 if x.is_double else 4, -1, -1)
    sine = r * polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in powers])
    cosine = polynomial(r * r, [(-1) ** n / math.factorial(2 * n) for n in (powers[0] + 1, *powers)])
    odd, sign = (bits & 1) > 0, 62 if x.is_double else 30
    return (
        (odd.select(cosine, sine).reinterpret() ^ ((bits & 2) << sign)).reinterpret(),
        (odd.select(sine, cosine).reinterpret() ^ (((bits + 1) & 2) << sign)).reinterpret(),
    )


def atan2(y: Pack, x: Pack) -> Pack:
    steep = abs(y) > abs(x)
    small, large = steep.select(abs(x), abs(y)), steep.select(abs(y), abs(x))
    turned = small > math.tan(math.pi / 8) * large
    t = turned.select(small - large, small) / turned.select(small + large, large)
    angle = t * polynomial(t * t, _ATAN) + turned.select(t.like(math.pi / 4), 0)
    angle = steep.select(math.pi / 2 - angle, angle)
    angle = (x < 0).select(math.pi - angle, angle)
    return (y < 0).select(-angle, angle)


def erfcx(x: Pack) -> Pack:
    """Return exp(x^2) erfc(x), for 0 <= x < 1e18."""
    both = 1 / ((x + 4) * (1 + 2 * x))
    return polynomial((x - 4) * (1 + 2 * x) * both, _ERFCX64 if x.is_double else _ERFCX32) * (x + 4) * both


def normal_cdf(x: Pack) -> Pack:
    tail = 0.5 * exp(-0.5 * x * x) * erfcx(abs(x).at_most(1e6) * math.sqrt(0.5))
    return (x < 0).select(tail, 1 - tail)


def chebyshev(x: Any, coefficients: Sequence[Any]) -> Any:
    """Sum a Chebyshev series by Clenshaw's recurrence. The coefficients have the lowest order first."""
    twice, later, latest = 2 * x, coefficients[-1], 0.0
    for coefficient in coefficients[-2:0:-1]:
        later, latest = twice * later + (coefficient - latest), later
    return x * later + (coefficients[0] - latest)
