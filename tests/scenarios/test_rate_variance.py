"""Surfaces under stochastic rates."""

import numpy as np
import pytest

import simcal as sc

RATES, FOREIGN = sc.HullWhite(0.03, 0.01), sc.HullWhite(0.1, sc.Curve([3, 9], [0.015, 0.008]))
HESTON, ROUGH = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), sc.RoughBergomi(0.04, 1.5, -0.8, 0.1)
STRIKES = np.array([0.5, 1, 1.4])


def with_rates(model, correlation, **settings):
    market = sc.Market(1, 0.0, rate_model=RATES, surface=settings.pop("surface", None))
    pairs = {("rate", "underlying"): correlation}
    return sc.Scenario(model, [10], market=market, rate_correlation=pairs, steps_per_year=25, **settings)


def vols_of(prices):
    return sc.implied_vol(np.array(prices), 1, STRIKES, 10, STRIKES >= 1)


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["long", sc.Grid([1, 10], moneyness=[0.5, 1.2])])
def test_a_black_scholes_fx_rate_has_the_closed_form_of_two_hull_white_rates(grid):
    market = sc.Market(
        1, 0.02, 0.01, currency="EUR", foreign="USD", rate_model=RATES, foreign_rate_model=FOREIGN
    )
    pairs = {("EUR", "USD"): 0.5, ("EUR", "fx"): 0.2, ("USD", "fx"): -0.3}
    scenario = sc.Scenario(
        {"fx": sc.Heston(0.01, 1, 0.01, 0, 0)}, [2], market=market, rate_correlation=pairs, grid=grid
    )
    times = 2 + (np.arange(10_000) + 0.5) / 1000
    own, theirs = RATES.bond_vol(times, 12), FOREIGN.bond_vol(times, 12)
    variance = 0.01 + own**2 + theirs**2 - own * theirs + 0.2 * (0.2 * own + 0.3 * theirs)
    assert next(scenario.steps(3)).implied_vol[:, -1] == pytest.approx(variance.mean() ** 0.5, rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", [HESTON, ROUGH])
@pytest.mark.parametrize("correlation", [0.3, -0.3])
def test_a_ten_year_options_node_values_and_payoffs_average_to_its_price(model, correlation):
    grid, rows = sc.Grid([6], z=np.sinh(np.arange(-18, 14) / 5)), np.arange(2**17)
    scenario = with_rates(model, correlation, grid=grid)
    today = scenario.rate_variances["underlying"].implied_vol(10, STRIKES)
    steps = list(scenario.steps(len(rows), at=[4]))
    assert [step.time for step in steps] == [4, 10]
    for step in steps:
        spots = step.discount * step.spot / np.mean(step.discount * step.spot)
        bonds = step.discount * np.exp(RATES.log_bond_shift(step.time, 10, step.rates[None].state))
        prices = []
        for strike in STRIKES:
            vol = 0
            if step.time < 10:
                vols = step.implied_vol[:, 0]
                z = np.log(strike * bonds / spots) / vols[:, 18] / 6**0.5
                left, share = np.divmod(np.clip(5 * np.arcsinh(z) + 18, 0, 30.999), 1)
                vol = (1 - share) * vols[rows, left.astype(int)] + share * vols[rows, left.astype(int) + 1]
            prices.append(sc.black_price(vol, spots, strike * bonds, 6, strike >= 1).mean())
        assert vols_of(prices) == pytest.approx(today, abs=15e-4)


def test_fixed_strikes_and_z_give_one_surface():
    nodes = next(with_rates(ROUGH, 0.3).steps(50, at=[2]))["underlying"]
    fixed, fine = (
        sc.Grid([8], moneyness=np.arange(5, 16) / 10),
        sc.Grid([8], z=np.sinh(np.arange(-90, 70) / 30)),
    )
    vols = nodes.surface(fine)
    read = [
        np.interp(np.log(fixed.strikes), k[0], smile[0])
        for k, smile in zip(fine.log_strikes(vols), vols, strict=True)
    ]
    assert nodes.surface(fixed)[:, 0] == pytest.approx(np.array(read), abs=10e-4)


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.3, -0.3])
@pytest.mark.parametrize("grid", ["long", sc.Grid([1, 5, 10], moneyness=np.arange(6, 16) / 10)])
def test_taking_the_rates_out_of_the_vols_leaves_the_models_own(grid, correlation):
    scenario = with_rates(HESTON, correlation, grid=grid)
    found = scenario.rate_variances["underlying"].removed(scenario.today().implied_vol, scenario.grid, 0.0)
    assert found[0] == pytest.approx(HESTON.surface(grid), abs=6e-4)


def test_an_anchored_scenario_still_starts_on_the_market():
    expiries, strikes = np.repeat([1.0, 5, 10], 5), np.tile([0.6, 0.8, 1, 1.2, 1.5], 3)
    quotes = sc.Quotes(expiries, strikes, 1, HESTON.implied_vol(expiries, strikes) + 0.01)
    grid = sc.Grid([5, 10], moneyness=[0.8, 1, 1.2])
    scenario = with_rates(HESTON, 0.3, surface=sc.VolSurface.fit(quotes), grid=grid)
    market = quotes.vol.reshape(3, 5)[1:, 1:4]
    assert scenario.today().implied_vol[0] == pytest.approx(market, abs=5e-4)
    assert next(scenario.steps(256, at=[0.001])).implied_vol.mean(axis=0) == pytest.approx(market, abs=15e-4)


def test_a_scenario_file_fits_its_model_net_of_the_rates(tmp_path):
    expiries, strikes = np.repeat([1.0, 3, 6, 10], 5), np.tile([0.6, 0.8, 1, 1.15, 1.3], 4)
    vols = with_rates(ROUGH, 0.3).rate_variances["underlying"].implied_vol(expiries, strikes)
    rows = "\n".join(f"{t},{k},1,{vol}" for t, k, vol in zip(expiries, strikes, vols, strict=True))
    (tmp_path / "quotes.csv").write_text("expiry,strike,forward,vol\n" + rows)
    (tmp_path / "scenario.toml").write_text(
        "paths = 16\ntimes = [10]\nsteps_per_year = 25\nrate_correlation = { rate.underlying = 0.3 }\n"
        'model = { name = "rough-bergomi" }\nquotes = "quotes.csv"\n'
        "market = { spot = 1, rate = 0.0, rate_model = { reversion = 0.03, vol = 0.01 } }"
    )
    fitted = sc.read_scenario(tmp_path / "scenario.toml").scenario.models["underlying"]
    assert vols[-3] - ROUGH.implied_vol(10, 1) > 0.015
    assert fitted.implied_vol(10, STRIKES) == pytest.approx(ROUGH.implied_vol(10, STRIKES), abs=20e-4)
