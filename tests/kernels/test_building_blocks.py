import os
import subprocess
import sys

import mpmath
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import simcal as sc
from simcal.kernels import simd
from simcal.kernels.random import by_path, normals, philox
from simcal.kernels.simd import lanewise


def test_philox_gives_the_published_answer():
    """The known-answer vector of Random123 whose counter and key are digits of pi."""

    @lanewise
    def run(words, key) -> None:
        for row, word in enumerate(philox([words[i, 0:] for i in range(4)], [key[0], key[1]])):
            words[row, 0:] = word

    words = np.repeat(np.array([[0x243F6A88], [0x85A308D3], [0x13198A2E], [0x03707344]], np.uint32), 16, 1)
    numba.njit(lambda w, k: run(w, k))(words, np.array([0xA4093822, 0x299F31D0]))
    assert words[:, 7].tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def drawn(seed, stream, paths, draws):
    tiles, skipped = normals(seed, stream, paths, draws)
    return by_path(tiles, len(paths))[skipped : skipped + len(draws)]


def test_normals_are_standard_and_independent():
    x = drawn(1, 0, range(50_000), range(8)).astype(float)
    assert stats.kstest(x.ravel(), "norm").pvalue > 0.01
    others = [drawn(2, 0, range(50_000), range(1)), drawn(1, 1, range(50_000), range(1)), np.roll(x[:1], 1)]
    for rows in (np.vstack([x, *others]), np.vstack([x, *others]) ** 2):
        assert abs(np.corrcoef(rows) - np.eye(11)).max() < 4 / np.sqrt(50_000)


@given(st.integers(0, 90), st.integers(0, 20))
def test_a_normal_depends_only_on_its_key(path, draw):
    whole = drawn(7, 3, range(100), range(30))
    assert (drawn(7, 3, range(path, 100), range(draw, 30)) == whole[draw:, path:]).all()


def test_black_prices_match_high_precision_arithmetic():
    with mpmath.workdps(60):
        for strike, deviation in [(1, 0.2), (1.3, 0.02), (0.01, 0.3), (50, 4), (1.0001, 1e-3)]:
            d1 = -mpmath.log(strike) / deviation + mpmath.mpf(deviation) / 2
            sign = 1 if strike >= 1 else -1
            exact = sign * (mpmath.ncdf(sign * d1) - strike * mpmath.ncdf(sign * (d1 - deviation)))
            assert sc.black_price(deviation, 1, strike, 1, strike >= 1) == pytest.approx(
                float(exact), 1e-11, 0
            )


@given(st.floats(0.005, 3), st.floats(-8, 8), st.floats(1 / 365, 10))
def test_implied_vol_round_trip_and_parity(vol, z, expiry):
    strike = 80 * np.exp(z * vol * np.sqrt(expiry))
    call, put = sc.black_price(vol, 80, strike, expiry, [True, False])
    assert call - put == pytest.approx(80 - strike, abs=1e-12 * max(strike, 80))
    found = sc.implied_vol(call if z >= 0 else put, 80, strike, expiry, z >= 0)
    assert found == pytest.approx(vol, rel=1e-10)


def test_prices_without_a_vol():
    found = sc.implied_vol([19.9, 20, 100, 101, np.nan], 100, 80, 1.0)
    np.testing.assert_array_equal(found, [np.nan, 0, np.nan, np.nan, np.nan])


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_kernels_run_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    code = "import simcal as sc; print(sc.black_price(0.2, 100, 100, 1))"
    assert float(run_python(code, SIMCAL_CACHE_DIR=str(tmp_path / "file" / "cache"))) == pytest.approx(
        7.965567455
    )


@pytest.mark.slow
def test_results_hold_without_avx512(capsys):
    code = """import simcal as sc
world = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
step = next(sc.Scenario(world, [1.0]).steps(20))
fit = sc.DirectNet(sc.Heston).fit(step.implied_vol, sc.Grid.of("default"))
print(*step.spot, *fit.params.ravel(), *fit.fit_error)
print(sc.Heston(0.04, 1, 0.04, 1, -0.7).implied_vol(1, 1.2))"""
    exec(code, {})
    native = np.array(capsys.readouterr().out.split(), float)
    portable = np.array(run_python(code, NUMBA_CPU_NAME="generic").split(), float)
    np.testing.assert_allclose(portable, native, rtol=2e-3)


@pytest.mark.parametrize("misuse", [lambda x: x if x > 0 else -x, lambda x: max(x, 0), lambda x: x == 0 or x])
def test_python_cannot_branch_on_a_pack(misuse):
    @simd.lanewise
    def traced(values) -> None:
        values[0:] = misuse(values[0:])

    with pytest.raises(TypeError, match="a pack has no value"):
        numba.njit(lambda values: traced(values))(np.ones(16, np.float32))
