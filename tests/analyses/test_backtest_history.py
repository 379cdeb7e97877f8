import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from known_history import SPEEDS, VOLS, history, normals
from scipy.stats import binomtest

import simcal as sc
from simcal.analyses.backtest import scores

PAST = history(normals(4500, 11))
QUICK = {"scenarios": "historical", "fit_until": "2008-12-31", "paths": 400}


@pytest.fixture(scope="module")
def result():
    return sc.backtest_history(PAST, quantile=0.95, every=10, **QUICK).sel(scenario="historical")


@pytest.mark.slow
def test_a_known_history_has_the_right_share_of_exceedances_and_its_moves(result):
    own = result.sel(smile="recalibrated")
    assert own.total_rate_low < 0.05 < own.total_rate_high < 0.075
    assert own.exposure_ratio.median() == pytest.approx(1, abs=0.1)
    assert "red" not in own.light
    weights = np.array([1 + 0 * result.expiry, np.exp(-2 * result.expiry)])
    exact = np.sqrt((VOLS**2 / SPEEDS * -np.expm1(-SPEEDS * 14 / 365))[:2] @ weights**2)
    past, simulated = result.vol_deviation.values
    # Each half of the history has about 200 fortnights, so these are three standard errors.
    assert np.array([past, simulated]) == pytest.approx(np.array([exact, exact]), rel=3 / np.sqrt(2 * 200))
    fitted = np.log(PAST.implied_vol.sel(date=slice("2008"), z=0).interp(expiry=result.expiry).values)
    assert simulated == pytest.approx((fitted[10:] - fitted[:-10]).std(axis=0), rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("smile", ["frozen", "sticky-strike"])
def test_still_smiles_miss_the_risk_of_vega(result, smile):
    straddle = result.sel(position="short 1Y straddle")
    assert straddle.light.sel(smile=smile) == "red"
    assert straddle.quantile_loss.sel(smile=smile) > 1.5 * straddle.quantile_loss.sel(smile="recalibrated")


@pytest.mark.slow
def test_a_risk_neutral_model_passes_on_a_history_of_its_own():
    days = np.flatnonzero(np.arange(2800) % 7 < 5)
    run = sc.simulate(sc.Heston(0.04, 3, 0.04, 0.3, -0.7), days / 365, 1, seed=2)[["spot", "implied_vol"]]
    past = (
        run.isel(path=0).compute().rename(time="date").assign_coords(date=np.datetime64("2001-01-01") + days)
    )
    options = {
        "scenarios": "risk-neutral",
        "smiles": "recalibrated",
        "quantile": 0.9,
        "paths": 200,
        "every": 10,
    }
    found = sc.backtest_history(past, model=sc.Heston, **options)
    assert found.total_rate_low < 0.1 < found.total_rate_high < 0.16
    refitted = sc.backtest_history(
        past.isel(date=slice(150)), model=sc.Heston, calibrator=sc.DirectNet(sc.Heston), **options
    )
    forecasts = xr.align(found.forecast, refitted.forecast)
    assert abs(forecasts[0] - forecasts[1]).max() < 0.02 * forecasts[0].mean()


def test_a_books_realised_gain_is_that_of_blacks_formula():
    trades = [
        sc.European("put", expiry=0.5, strike=45, option="put", quantity=-3),
        sc.Forward("hedge", expiry=1, strike=50, quantity=2),
    ]
    flat = PAST.assign(implied_vol=PAST.implied_vol.sel(expiry=1, z=0, drop=True) + 0 * PAST.implied_vol)
    found = sc.backtest_history(
        flat, portfolio=sc.Portfolio(trades), market=sc.Market(50), every=200, **QUICK
    )
    values = []
    for days in (0, 14):
        then = flat.sel(date=found.date.values + np.timedelta64(days, "D"))
        spots = 50 * then.spot.values / flat.spot.sel(date=found.date).values
        vols = then.implied_vol.sel(expiry=1, z=0).values
        values.append(2 * spots - 3 * sc.black_price(vols, spots, 45, 0.5 - days / 365, False))
    assert found.realised.sel(position="long default").values == pytest.approx(
        values[1] - values[0], abs=1e-4
    )


@pytest.mark.slow
def test_no_forecast_knows_a_later_date():
    options = {"scenarios": "historical", "smiles": "recalibrated", "paths": 200, "every": 30}
    early, whole = (sc.backtest_history(PAST.isel(date=slice(end)), **options) for end in (900, 1300))
    xr.testing.assert_allclose(*xr.align(early.forecast, whole.forecast))


def test_the_zones_are_basels():
    flags = np.arange(250) < np.array([0, 4, 5, 9, 10])[:, None]
    assert scores.traffic_light(flags, 0.99, 1).tolist() == ["green", "green", "yellow", "yellow", "red"]


@given(st.integers(20, 500), st.integers(0, 20))
def test_without_overlap_the_interval_is_clopper_and_pearsons(windows, count):
    found = scores.rate_interval((np.arange(windows) < count)[None], 0.99, 1)
    assert np.array(found) == pytest.approx(binomtest(count, windows).proportion_ci(), abs=1e-8)


def test_intervals_and_zones_hold_on_overlapping_windows():
    walks = np.random.default_rng(0).standard_normal((1000, 2010)).cumsum(axis=1)
    flags = (walks[:, 10:] - walks[:, :-10]) > 2.3263 * np.sqrt(10)
    assert scores.overlap_factor(0.99, 10) == pytest.approx(flags.sum(axis=1).var() / 19.8, rel=0.12)
    assert np.mean(scores.traffic_light(flags, 0.99, 10) == "green") > 0.88
    # A position that is held three times over is no more evidence.
    low, high = scores.rate_interval(flags[:, None].repeat(3, axis=1), 0.99, 10)
    assert np.mean((low < 0.01) & (high > 0.01)) > 0.85


@pytest.mark.parametrize(
    ("trade", "message"),
    [
        (sc.American("a", expiry=1, strike=100, option="put"), "Europeans and forwards alone"),
        (sc.European("a", expiry=5, strike=100, option="put"), "reach 2 years"),
    ],
)
def test_a_trade_that_history_cannot_value_is_refused(trade, message):
    with pytest.raises(sc.InputError, match=message):
        sc.backtest_history(PAST, portfolio=sc.Portfolio([trade]), market=sc.Market(), **QUICK)


def test_a_short_history_is_refused():
    with pytest.raises(sc.InputError, match="too short to test"):
        sc.backtest_history(PAST.isel(date=slice(500)))
