"""The vector math over its whole range, against NumPy and SciPy in higher precision."""

import numba
import numpy as np
import pytest
from scipy import special

from simcal.kernels import vmath
from simcal.kernels.simd import lanewise, span


def vectorised(function, *arrays):
    @lanewise
    def apply(x, y, out) -> None:
        for i in span(out.shape[0], out[0:].width):
            out[i:] = function(*(x[i:], y[i:])[: len(arrays)])

    out = np.empty_like(arrays[0])
    numba.njit(lambda x, y, out: apply(x, y, out))(arrays[0], arrays[-1], out)
    return out


def sweep(low, high, kind):
    """Even and logarithmic spacing, so that both large and tiny arguments are covered."""
    tiny = np.geomspace(np.finfo(kind).tiny * 4, high, 2**15)
    values = np.concatenate([np.linspace(low, high, 2**16), tiny, np.maximum(-tiny, low)])
    return values.astype(kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "reference", "last_places"),
    [
        ("exp", np.exp, 3),
        ("expm1", np.expm1, 6),
        ("log", np.log, 4),
        ("log1p", np.log1p, 4),
        ("erfcx", special.erfcx, 12),
    ],
)
def test_relative_error_over_the_whole_range(name, reference, last_places, kind):
    info = np.finfo(kind)
    reach = -np.log(info.tiny) - 0.4
    ranges = {"log": (info.tiny, info.max / 4), "log1p": (-0.9999, info.max / 4), "erfcx": (0, 1e17)}
    x = sweep(*ranges.get(name, (-reach, reach)), kind)
    x[:4096] = np.linspace(0.5, 12, 4096)
    exact = reference(x.astype(float))
    assert (abs(vectorised(getattr(vmath, name), x) - exact) <= last_places * info.eps * abs(exact)).all()


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_angles_and_the_normal_distribution(kind):
    eps, x = np.finfo(kind).eps, sweep(-1000, 1000, kind)
    for part, exact in enumerate((np.sin, np.cos)):
        found = vectorised(lambda x, part=part: vmath.sincos(x)[part], x)
        assert (abs(found - exact(x.astype(float))) <= eps * (2 + abs(x))).all()
    y = np.random.default_rng(0).permutation(x)
    assert abs(vectorised(vmath.atan2, y, x) - np.arctan2(y, x, dtype=float)).max() <= 4 * eps
    x = sweep(-12, 12, kind)
    exact = special.ndtr(x.astype(float))
    assert (abs(vectorised(vmath.normal_cdf, x) - exact) <= eps * (12 + x * x) * exact).all()


def test_the_nets_quick_exp():
    x = np.concatenate([sweep(-41, 41, np.float32), sweep(-1e38, 1e38, np.float32)])
    found, inside = vectorised(vmath.quick_exp, x), abs(x) < 41
    np.testing.assert_allclose(found[inside], np.exp(x[inside], dtype=float), rtol=1e-5)
    assert abs(1 / (1 + found) - special.expit(-x.astype(float))).max() < 2e-6


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_overflow_and_nan(kind):
    x = np.resize(np.array([np.nan, np.inf, -np.inf, 1e4, -1e4, 0], kind), 16)
    np.testing.assert_array_equal(vectorised(vmath.exp, x)[:6], [np.nan, np.inf, 0, np.inf, 0, 1])
    np.testing.assert_array_equal(vectorised(vmath.expm1, x)[:6], [np.nan, np.inf, -1, np.inf, -1, 0])
    np.testing.assert_array_equal(
        vectorised(vmath.log, x)[[0, 1, 2, 4, 5]], [np.nan, np.inf, np.nan, np.nan, -np.inf]
    )
