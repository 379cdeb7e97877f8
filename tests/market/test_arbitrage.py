import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import simcal as sc

GRID = sc.Grid([0.5, 1.0, 2.0], moneyness=[0.8, 0.9, 1.0, 1.1, 1.2])


def call(vol, strike, expiry):
    upper = -np.log(strike) / (vol * np.sqrt(expiry)) + vol * np.sqrt(expiry) / 2
    return norm.cdf(upper) - strike * norm.cdf(upper - vol * np.sqrt(expiry))


def test_calendar_size_is_the_gap_to_equal_total_variance():
    vols = np.array([0.3, 0.2, 0.2])[:, None] * np.ones(GRID.shape)
    found = sc.check_arbitrage(vols, GRID, tolerance=0)
    np.testing.assert_allclose(found.calendar[0], 0.3 - 0.2 * np.sqrt(2), rtol=1e-6)
    assert not found.calendar[1:].any()
    assert not found.butterfly.any()
    assert not sc.check_arbitrage(vols, GRID, tolerance=0.008).calendar.any()


def test_calendar_on_a_z_grid_compares_equal_moneyness():
    grid = sc.Grid([1.0, 1.1], z=[-2, -1, 0, 1])
    vols = np.array([[0.4, 0.3, 0.2, 0.2], [0.36, 0.3, 0.2, 0.2]])
    strikes = grid.log_strikes(vols)
    ceiling = np.sqrt(np.interp(strikes[0], strikes[1], 1.1 * vols[1] ** 2))
    found = sc.check_arbitrage(vols, grid, tolerance=0).calendar
    assert found[0, 0] > 0
    np.testing.assert_allclose(found[0], np.maximum(vols[0] - ceiling, 0), rtol=1e-6)


@given(st.integers(0, 10**6))
def test_butterflies_agree_with_the_shape_of_call_prices(seed):
    random = np.random.default_rng(seed)
    vols = random.uniform(0.15, 0.3, GRID.shape)
    vols[random.random(GRID.shape) < 0.2] = np.nan
    found = sc.check_arbitrage(vols, GRID, tolerance=0).butterfly
    for expiry, smile, sizes in zip(GRID.expiries, vols, found, strict=True):
        known = ~np.isnan(smile)
        strikes = np.array(GRID.strikes)[known]
        slopes = np.diff(call(smile[known], strikes, expiry), prepend=1) / np.diff(strikes, prepend=0)
        assert ((sizes[known] > 0) == (np.diff(slopes, append=0) < 0)).all()
        assert not sizes[~known].any()


def test_lowering_a_vol_by_its_size_closes_the_butterfly():
    vols = np.full(GRID.shape, 0.2)
    vols[2, 1] = 0.24
    size = sc.check_arbitrage(vols, GRID, tolerance=0).butterfly[2, 1]
    assert call(0.24 - size, 0.9, 2) == pytest.approx((call(0.2, 0.8, 2) + call(0.2, 1.0, 2)) / 2, rel=1e-7)


def test_quotes_trade_at_bid_and_ask():
    terms = {"expiry": 1.0, "strike": [95, 100, 105], "forward": 100, "vol": np.array([0.2, 0.21, 0.2])}
    assert (sc.check_arbitrage(sc.Quotes(**terms)).butterfly > 0).tolist() == [False, True, False]
    wide = sc.Quotes(**terms, bid=terms["vol"] - 0.005, ask=terms["vol"] + 0.005)
    assert not sc.check_arbitrage(wide).butterfly.any()


def test_a_lazy_array_stays_lazy_and_gives_the_same():
    vols = np.random.default_rng(0).uniform(0.1, 0.3, (6, *GRID.shape))
    coords = {"expiry": list(GRID.expiries), "moneyness": list(GRID.strikes)}
    found = sc.check_arbitrage(xr.DataArray(vols, coords, ("path", *coords)).chunk(path=4, expiry=1))
    assert found.calendar.chunks
    np.testing.assert_array_equal(found.to_dataarray(), sc.check_arbitrage(vols, GRID))


VARIANCE, ETA, RHO = st.floats(0.01, 0.2), st.floats(0.5, 2.5), st.floats(-0.9, -0.1)


@given(
    st.builds(sc.Heston, VARIANCE, st.floats(0.5, 5), VARIANCE, st.floats(0.2, 1.5), RHO)
    | st.builds(sc.RoughBergomi, VARIANCE, ETA, RHO, st.floats(0.05, 0.3))
    | st.builds(sc.Bergomi, VARIANCE, ETA, RHO, st.floats(1, 10)),
    st.integers(0, 1000),
)
def test_nodes_have_no_arbitrage(model, seed):
    scenario = sc.Scenario(model, [0.5], seed=seed)
    vols = next(scenario.steps(64)).implied_vol
    assert np.isfinite(vols).all()
    assert not np.any(sc.check_arbitrage(vols, scenario.grid))


@pytest.mark.parametrize(
    ("vols", "grid", "message"),
    [(np.ones((3, 5)), None, "grid"), (np.ones((5, 3)), GRID, "shaped"), (np.zeros((3, 5)), GRID, "above 0")],
)
def test_bad_input(vols, grid, message):
    with pytest.raises(sc.InputError, match=message):
        sc.check_arbitrage(vols, grid)


def test_a_smile_without_its_atm_vol_is_still_checked():
    vols = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7).surface()
    vols[3, 2], vols[3, 5] = 2 * vols[3, 2], np.nan
    assert sc.check_arbitrage(vols, "default").butterfly[3, 2] > 0.1


@pytest.mark.parametrize("deltas", [[0.75, 0.5, 0.25], [0.25, 0.5, 0.75]])
def test_surfaces_by_delta_in_either_order(deltas):
    vols = xr.DataArray([[0.2, 0.3, 0.2], [0.4, 0.4, 0.4]], {"expiry": [0.5, 1], "delta": deltas})
    found = sc.check_arbitrage(vols)
    assert (found.butterfly > 0).values.tolist() == [[False, True, False], [False] * 3]
    assert not found.calendar.any()
