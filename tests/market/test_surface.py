import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc

HESTON = sc.Heston(0.04, 1.5, 0.06, 0.7, -0.7)


def quoted(model, expiries=(0.1, 0.25, 0.5, 1, 2), z=(-3, 2, 21), half_spread=np.nan, **more):
    expiries = np.array(expiries)[:, None]
    moneyness = np.exp(np.linspace(*z) * model.implied_vol(expiries, 1) * np.sqrt(expiries))
    vols = model.implied_vol(expiries, moneyness)
    return sc.Quotes(expiries, 100 * moneyness, 100, vols, vols - half_spread, vols + half_spread, **more)


def shifted(quotes, change):
    return dataclasses.replace(
        quotes, **{name: getattr(quotes, name) + change for name in ("vol", "bid", "ask")}
    )


def assert_no_arbitrage(surface):
    """From prices alone: convex in the strike, and rising with the expiry."""
    known = surface.quotes.expiries
    expiries = np.union1d(np.geomspace(known[0] / 4, min(8 * known[-1], 50), 150), known)[:, None]
    deviations = surface.implied_vol(expiries, 1) * np.sqrt(expiries)
    strikes = np.exp(np.minimum(deviations, 1) * np.sinh(np.linspace(-3, 2.3, 600)))
    vols = surface.implied_vol(expiries, strikes)
    slopes = np.diff(sc.black_price(vols, 1, strikes, expiries, call=False)) / np.diff(strikes)
    assert np.diff(slopes).min() > -1e-9
    assert -1e-9 < slopes.min() < slopes.max() < 1 + 1e-9
    later = surface.implied_vol(expiries[1:], strikes[:-1]) ** 2 * expiries[1:]
    assert (later / (vols**2 * expiries)[:-1]).min() > 1 - 1e-12


@pytest.mark.slow
def test_spx_is_met_inside_its_spreads(shared):
    quotes = sc.read_quotes(shared / "market" / "spx_implied_vol_20230215.csv")
    surface = sc.VolSurface.fit(quotes)
    vols = surface.implied_vol(quotes.expiry, quotes.strike / quotes.forward)
    outside = (vols < quotes.bid) | (vols > quotes.ask)
    assert outside.mean() < 0.003
    np.testing.assert_array_equal(surface.missed.strike, quotes.strike[outside])
    assert_no_arbitrage(surface)


def test_dax_is_met_despite_its_butterfly_arbitrage(shared):
    quotes = sc.read_quotes(shared / "market" / "dax_20020705.csv")
    surface = sc.VolSurface.fit(quotes)
    assert np.sqrt(np.mean((surface.fitted - quotes.vol) ** 2)) < 8e-4
    assert_no_arbitrage(surface)


def test_a_model_is_recovered_between_its_quotes_and_in_its_wings():
    surface, between = sc.VolSurface.fit(quoted(HESTON)), quoted(HESTON, z=(-2.9, 1.9, 17))
    assert abs(surface.fitted - surface.quotes.vol).max() < 1e-5
    assert abs(surface.implied_vol(between.expiry, between.strike / 100) - between.vol).max() < 1e-4
    wings = quoted(HESTON, z=(-6, 3, 2))
    np.testing.assert_allclose(surface.implied_vol(wings.expiry, wings.strike / 100), wings.vol, rtol=0.06)
    assert surface.fair_variance(1.0) == pytest.approx(0.06 - 0.02 * (1 - np.exp(-1.5)) / 1.5, rel=0.005)


@pytest.mark.parametrize("strikes", [[100], [90, 110], [80, 90, 100, 110, 120]])
def test_flat_quotes_give_a_flat_surface(strikes):
    surface = sc.VolSurface.fit(sc.Quotes([[0.25], [1]], strikes, 100, 0.2))
    vols = surface.implied_vol(np.geomspace(0.003, 50, 30)[:, None], np.geomspace(0.3, 3, 31))
    np.testing.assert_allclose(vols, 0.2, atol=1e-4)


def test_a_noisy_last_quote_does_not_tilt_the_wing_and_ripples_die_out():
    """The quotes reach only one deviation down, and the lowest of the last expiry is 30 bp too high."""
    clean = quoted(HESTON, expiries=(1, 2), z=(-1, 0.7, 11))
    noise = np.zeros(22)
    noise[[11, 15]] = 0.003
    right, found = (sc.VolSurface.fit(each) for each in (clean, shifted(clean, noise)))
    assert found.fair_variance(2.0) == pytest.approx(right.fair_variance(2.0), rel=0.1)
    moneyness = np.exp(np.linspace(-0.3, 0.2, 41))
    gaps = found.implied_vol(5, moneyness) - right.implied_vol(5, moneyness)
    assert abs(gaps - np.polyval(np.polyfit(moneyness, gaps, 2), moneyness)).max() < 3e-4


def test_past_the_last_expiry_the_forward_variance_stays():
    surface = sc.VolSurface.fit(sc.Quotes([1, 2], 100, 100, [0.2, 0.25]))
    forward_variance = 0.25**2 * 2 - 0.2**2
    assert surface.implied_vol(7, 1) ** 2 * 7 == pytest.approx(0.25**2 * 2 + 5 * forward_variance, rel=1e-4)


@pytest.mark.parametrize("change", [0.03, -0.03])
@pytest.mark.parametrize("half_spread", [0.002, np.nan])
def test_stale_quotes_are_listed_and_leave_the_others_alone(change, half_spread):
    quotes = quoted(HESTON, half_spread=half_spread)
    stale = np.isin(np.arange(len(quotes)), [10, 50, 93])
    surface = sc.VolSurface.fit(shifted(quotes, change * stale))
    assert surface.missed.index.tolist() == [10, 50, 93]
    assert abs(surface.fitted - quotes.vol).max() < 0.002


def test_a_stale_expiry_gives_way_to_its_neighbours():
    quotes = quoted(HESTON, expiries=(0.4, 0.45, 0.5, 0.55, 0.6, 1), half_spread=0.003)
    surface = sc.VolSurface.fit(shifted(quotes, 0.05 * (quotes.expiry == 0.5)))
    assert surface.met[quotes.expiry != 0.5].mean() > 0.95
    assert_no_arbitrage(surface)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    level=st.floats(0.02, 1.2),
    wildness=st.floats(0.1, 4),
    rho=st.floats(-0.9, 0.6),
    expiries=st.lists(st.sampled_from([0.003, 0.02, 0.025, 0.1, 0.5, 1, 3, 10]), min_size=1, unique=True),
    count=st.sampled_from([1, 2, 3, 7, 25]),
    noise=st.sampled_from([0, 0.003, 0.03]),
    half_spread=st.sampled_from([np.nan, 0.002, 0.03]),
)
def test_any_chain_gives_a_surface_without_arbitrage(
    level, wildness, rho, expiries, count, noise, half_spread
):
    model = sc.Heston(level**2, 2, level**2, level * wildness, rho)
    quotes = quoted(model, expiries, (-2, 1.2, count), half_spread * level)
    quotes = shifted(quotes, quotes.vol * noise * np.random.default_rng(count).normal(size=len(quotes)))
    surface = sc.VolSurface.fit(quotes)
    assert_no_arbitrage(surface)
    assert np.median(abs(surface.fitted / quotes.vol - 1)) < 0.03 + 3 * noise


def test_a_market_carries_the_surface_and_travels():
    quotes = quoted(HESTON)
    market = pickle.loads(pickle.dumps(quotes.market(0.02)))
    assert market == quotes.market(0.02) != quotes.market(0.02, anchor=False)
    assert market.surface.implied_vol(1, 1) == pytest.approx(HESTON.implied_vol(1, 1), abs=1e-5)
    assert market.surface != shifted(quotes, 1e-4).surface


@pytest.mark.slow
@pytest.mark.parametrize("stated", ["spot,", ""])
def test_another_spot_moves_the_forwards(tmp_path, stated):
    forwards = {0.02: 100.06, 0.5: 101.5, 1: 103.0}
    rows = [f"{'100,' * bool(stated)}{t},{f},{k},0.2" for t, f in forwards.items() for k in (95, 100, 105)]
    (file := tmp_path / "quotes.csv").write_text("\n".join([f"{stated}expiry,forward,strike,vol", *rows]))
    times, quoted_forwards = np.array(list(forwards.items())).T
    np.testing.assert_allclose(sc.read_quotes(file, spot=100).market().forward(times), quoted_forwards)
    for market in sc.read_quotes(file, spot=110).market(), sc.read_quotes(file).market(spot=110):
        assert market.spot == 110
        np.testing.assert_allclose(market.forward(times), 1.1 * quoted_forwards, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sc.VolSurface.fit([0.2]), "takes Quotes"),
        (lambda: sc.VolSurface.fit(sc.Quotes(1, 100, 100, 20)), "in percent"),
        (lambda: sc.Market(surface=HESTON), "must be a VolSurface"),
        (lambda: quoted(HESTON).surface.implied_vol(0, 1), "expiry must be"),
        (lambda: quoted(HESTON).surface.implied_vol(1, -1), "moneyness"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(sc.InputError, match=message):
        make()


def test_the_surface_on_a_grid_of_deltas():
    grid = sc.Grid([0.25, 1], delta=[-0.1, -0.25, 0.5, 0.25, 0.1])
    assert quoted(HESTON).surface.surface(grid) == pytest.approx(HESTON.surface(grid), abs=3e-4)
