"""A bought option's CVA is its price times the expected loss, so each sensitivity has a closed form."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

import simcal as sc
from simcal.analyses import sensitivities
from simcal.analyses.factors import KINDS, factors_of
from simcal.analyses.lockstep import Lockstep
from simcal.analyses.paired import outcome
from simcal.analyses.shifted import Base, shifted_runs
from simcal.analyses.shifts import Inputs, VolShift
from simcal.simulation.plan import SERIAL
from simcal.simulation.simulated import ScenarioJob

BANK, FLAT = sc.Credit(hazard=0.02, recovery=0.4), sc.RoughBergomi(xi=0.04, eta=0.01, rho=0, hurst=0.3)
LOSS = 0.6 * -math.expm1(-0.02 * 2)


@pytest.mark.slow
def test_each_factor_of_a_bought_call():
    call = sc.European("call", expiry=2, strike=105, option="call")
    book = sc.Portfolio(
        [call], [sc.NettingSet("default", BANK)], funding=sc.Funding(borrowing=0.01, lending=0)
    )
    scenario = sc.Scenario(FLAT, [2], market=sc.Market(rate=0.03), steps_per_year=12)
    table = sc.cva_sensitivities(sc.Valuation(book, scenario), 4096).table.set_index("factor")
    d1 = (math.log(100 / 105) + 0.05 * 2) / (0.2 * math.sqrt(2))
    cash = 105 * math.exp(-0.06) * norm.cdf(d1 - 0.2 * math.sqrt(2))
    price, vega = 100 * norm.cdf(d1) - cash, 100 * norm.pdf(d1) * math.sqrt(2)
    expected = {"spot underlying": LOSS * norm.cdf(d1), "vol underlying": LOSS * vega}
    expected |= {f"vega underlying {each:g}y": LOSS * vega * (each == 2) for each in (0.25, 0.5, 1, 2)}
    for year in (1, 2):
        expected[f"credit counterparty {year}y"] = price * math.exp(-0.04)
        expected[f"rate base {year}y"] = LOSS * cash
    assert list(table.index) == [*expected][:6] + sorted([*expected][6:])
    for factor, value in expected.items():
        assert table.cva[factor] == pytest.approx(value, rel=0.03, abs=0.02 * (value == 0)), factor
    assert table.fva["spot underlying"] == pytest.approx(0.01 * norm.cdf(d1) * LOSS / 0.6 / 0.02, rel=0.01)
    assert table.dva.isna().all()


@pytest.mark.slow
def test_the_rate_sensitivity_of_a_short_swap_is_that_of_a_small_central_stress():
    market = sc.Market(rate=0.03, rate_model=sc.HullWhite(reversion=0.03, vol=0.008))
    scenario = sc.Scenario(FLAT, [1], market=market, steps_per_year=12)
    swap = sc.Swap("swap", expiry=1, fixings=4, fixed_rate=0.0303, quantity=1e7)
    book = sc.Portfolio([swap], [sc.NettingSet("default", BANK)])
    found = sc.cva_sensitivities(sc.Valuation(book, scenario), 512, factors=()).table_of(["rate"])
    stresses = {"up": sc.Stress(rates=1e-4), "down": sc.Stress(rates=-1e-4)}
    _, up, down = sc.stress(scenario, 512, stresses, portfolio=book).cva.values[:, 0]
    assert found.cva.sum() == pytest.approx((up - down) / 2e-4, rel=0.02)


def test_the_vol_sensitivity_at_a_currencys_low_vol():
    call = sc.European("call", expiry=0.25, strike=100, option="call")
    book = sc.Portfolio([call], [sc.NettingSet("default", BANK)])
    valuation = sc.Valuation(book, sc.Scenario(replace(FLAT, xi=0.04**2), [0.25], market=sc.Market(rate=0.0)))
    exact = 0.6 * -math.expm1(-0.02 * 0.25) * 100 * norm.pdf(0.01) * 0.5
    assert sc.cva_sensitivities(valuation, 2048, factors=["vol"]).vega[0, 0] == pytest.approx(exact, rel=0.02)


def test_correlation_lowers_the_cva_of_a_spread():
    legs = [sc.Forward(x, underlying=x, expiry=1, strike=100, quantity=q) for x, q in (("a", 1), ("b", -1))]
    flat = sc.Heston(0.04, 1, 0.04, 0, 0)
    scenario = sc.Scenario(
        {"a": flat, "b": flat}, [1], market=sc.Market(rate=0.0), correlation=0.5 + 0.5 * np.eye(2)
    )
    valuation = sc.Valuation(sc.Portfolio(legs, [sc.NettingSet("default", BANK)]), scenario)
    row = sc.cva_sensitivities(valuation, 2048, factors=()).table_of(["correlation"]).iloc[0]
    # The exposure grows like sqrt(1 - correlation).
    assert row.cva == pytest.approx(-valuation.run(2048).cva[0] / (2 * 0.5), rel=0.03)
    assert (row.factor, row.cva_error < 0.03 * -row.cva) == ("correlation a/b", True)


def test_a_shift_that_skips_netting_sets_and_late_dates_equals_a_whole_run():
    """The trades on "a" end early, in one of two sets. The minimum transfer remembers them afterwards."""
    trades = [
        sc.Forward("a", underlying="a", netting_set="both", expiry=0.13, strike=100, payment_lag_days=20),
        sc.Forward("b", underlying="b", netting_set="both", expiry=0.4, strike=100),
        sc.Forward("alone", underlying="b", netting_set="alone", expiry=0.5, strike=100),
    ]
    sets = [sc.NettingSet("alone", BANK), sc.NettingSet("both", BANK, sc.Collateral(minimum_transfer=4))]
    book, models = sc.Portfolio(trades, sets), dict.fromkeys("ab", sc.Heston(0.04, 1, 0.04, 0.5, -0.7))
    scenario = sc.Scenario(models, [0.25, 0.5], market=sc.Market(rate=0.03), driver_correlation=0.5)
    job, shifts = ScenarioJob(scenario, 48, None, book), [VolShift(x, y) for x in "ab" for y in (0.02, -0.02)]
    before = outcome(job, adjustments=("cva",)).by_path[0]
    lockstep = Lockstep(job.plan, shifted_runs(Base(job.plan, scenario, False), shifts), range(48))
    lockstep.run(SERIAL, lambda: None)
    for shift, changes in zip(shifts, lockstep.changes(), strict=True):
        whole = ScenarioJob(shift.apply(Inputs.of(scenario, book)).scenario(), 48, None, book)
        after = outcome(whole, adjustments=("cva",)).by_path[0]
        np.testing.assert_allclose(changes[0], after - before, atol=1e-12)
        assert changes[0].any(axis=1).tolist() == [shift.name == "b", True]


def scenario_of(world):
    rough = sc.RoughBergomi(xi=0.04, eta=1.5, rho=-0.7, hurst=0.1)
    fx = sc.Market(spot=0.9, rate=0.03, dividend=0.04, currency="EUR", foreign="USD")
    markets = {"FX": fx, "a": sc.Market(rate=0.03, currency="EUR"), "b": sc.Market(rate=0.04, currency="USD")}
    models = {"FX": sc.Heston(0.01, 1, 0.01, 0.1, 0), "a": rough, "b": rough}
    if world == "stochastic rates":
        markets = {
            name: replace(each, rate_model=sc.HullWhite(0.03, 0.01)) if each.currency == "EUR" else each
            for name, each in markets.items()
        }
    if world == "anchored":
        expiry, moneyness = (each.ravel() for each in np.meshgrid([0.1, 0.5, 1], np.linspace(0.8, 1.2, 9)))
        forward = markets["a"].forward(expiry)
        vols = sc.Heston(0.05, 1, 0.05, 0.5, -0.5).implied_vol(expiry, moneyness)
        quotes = sc.Quotes(expiry, moneyness * forward, forward, vols)
        markets["a"] = replace(markets["a"], surface=sc.VolSurface.fit(quotes))
    if world == "other models":
        models |= {"a": sc.RoughHeston(0.04, 0.3, -0.7, 0.1), "b": sc.Heston(0.04, 1, 0.04, 0.5, -0.7)}
    correlation = [[1, 0.2, -0.3], [0.2, 1, 0.5], [-0.3, 0.5, 1]]
    return sc.Scenario(models, [0.2, 0.4], market=markets, driver_correlation=correlation, steps_per_year=50)


@pytest.mark.slow
@pytest.mark.parametrize(
    "world", ["plain", "stochastic rates", "anchored", "other models", "wrong way", "initial margin"]
)
def test_a_move_that_borrows_from_the_base_market_equals_a_whole_run(world):
    put = {"expiry": 0.4, "strike": 95, "option": "put"}
    trades = [
        sc.European("a", underlying="a", netting_set="margined", premium=2, premium_date=0.3, **put),
        sc.European("b", underlying="b", netting_set="margined", quantity=-1, mark=-3, **put),
        sc.European("quanto", underlying="b", currency="EUR", **put),
        sc.Forward("forward", underlying="a", expiry=0.27, strike=100, quantity=-1),
        sc.Swap("swap", expiry=0.4, fixings=2, fixed_rate=0.03, quantity=1000, currency="USD"),
    ]
    jump = {"jump": -0.2, "underlying": "a"} if world == "wrong way" else {}
    margin = sc.VarMargin(0.6) if world == "initial margin" else None
    terms = sc.Collateral(threshold=1, currency="USD", initial_margin=margin)
    sets = [sc.NettingSet("default", replace(BANK, **jump)), sc.NettingSet("margined", BANK, terms)]
    book = sc.Portfolio(trades, sets, own_credit=sc.Credit(cds={1: 0.01}, recovery=0.4))
    job = ScenarioJob(scenario := scenario_of(world), 48, None, book)
    before, base = outcome(job).exposure, Base(job.plan, scenario, scattered=False)
    factors = [each for each in factors_of(scenario, job.setup.book, 0.01, 0.005) if each.kind != "spot"]
    shifts = list(dict.fromkeys(shift for each in factors for shift in each.weights))
    shifts = [each for each in shifts if getattr(each, "size", 0) >= 0]  # one side of a central bump tells
    by_period = {shift for each in factors if each.kind == "vega" for shift in each.weights}
    # The shares' vols have the same periods, so those of one tell.
    shifts = [each for each in shifts if not (each in by_period and each.name == "b")]
    if margin:  # each move is then a whole run, whatever its kind
        shifts = list({(type(each), getattr(each, "name", "") == "FX"): each for each in shifts}.values())
    assert {"vol", "credit", "rate"} <= {each.kind for each in factors if each.weights}
    lockstep = Lockstep(job.plan, shifted_runs(base, shifts), range(48))
    lockstep.run(SERIAL, lambda: None)
    found = np.mean(lockstep.changes(), axis=-1)
    for shift, changes in zip(shifts, found, strict=True):
        inputs = shift.apply(Inputs.of(scenario, book))
        whole = ScenarioJob(inputs.scenario(), 48, None, inputs.portfolio())
        after = outcome(whole, held_gaps=job.plan.day0.mark_gap).exposure
        expected = [after.cva - before.cva, after.dva - before.dva]
        assert np.any(expected)
        np.testing.assert_allclose(changes[:2], expected, rtol=2e-3, atol=2e-8)


@pytest.mark.slow
@pytest.mark.parametrize("model", [FLAT, sc.RoughHeston(0.04, 0.002, 0, 0.3)])
def test_rates_and_vols_by_tenor_reach_a_regressed_trade(model):
    """The log of a geometric average is normal, and each period counts by the fixings that follow it."""
    asian = sc.Asian("Asian", expiry=2, fixings=8, strike=100, option="call", average="geometric")
    scenario = sc.Scenario(model, [2], market=sc.Market(rate=0.03), steps_per_year=12)
    valuation = sc.Valuation(sc.Portfolio([asian], [sc.NettingSet("default", BANK)]), scenario)
    table = sc.cva_sensitivities(valuation, 4096, factors=()).table_of(["vol", "vega", "rate"])
    later, ends = np.arange(8, 0, -1) / 8, np.arange(1, 9) / 4

    def cva(rates=0.0, variances=0.0):
        rate, variance = (0.03 + rates + 0 * ends) / 4, (0.04 + variances + 0 * ends) / 4
        mean, spread = later @ (rate - variance / 2), math.sqrt(later**2 @ variance)
        call = math.exp(mean + spread**2 / 2) * norm.cdf(mean / spread + spread) - norm.cdf(mean / spread)
        return LOSS * 100 * math.exp(-rate.sum()) * call

    def spread_over(start, stop):
        return ((ends > start) & (ends <= stop)) / (stop - start)

    tenors, step = [0, 0.25, 0.5, 1, 2, 3], 1e-6
    bumps = [{"variances": 0.4 * step}]
    for before, tenor, after in zip(tenors, tenors[1:], tenors[2:], strict=False):
        shape = spread_over(before, tenor) - spread_over(tenor, after)
        bumps.append({"variances": 0.4 * step * tenor * shape})
    bumps += [{"rates": step * spread_over(year, year + 1)} for year in (0, 1)]
    expected = np.array([(cva(**each) - cva()) / step for each in bumps])
    np.testing.assert_allclose(table.cva, expected, rtol=0.03, atol=0.005 * expected[0])


@pytest.mark.slow
def test_correlation_reaches_a_regressed_basket():
    """The worse of two shares is the first, less Margrabe's option to exchange it for the second."""
    worst = sc.European("worst", underlying=["a", "b"], basket="worst", expiry=2, strike=0.01, option="call")
    scenario = sc.Scenario(
        dict.fromkeys("ab", sc.Heston(0.04, 1, 0.04, 0, 0)),
        [2],
        market=sc.Market(rate=0.0),
        driver_correlation=0.5 + 0.5 * np.eye(2),
        steps_per_year=12,
    )
    valuation = sc.Valuation(sc.Portfolio([worst], [sc.NettingSet("default", BANK)]), scenario)
    row = sc.cva_sensitivities(valuation, 4096, factors=()).table_of(["correlation"]).iloc[0]
    spread = math.sqrt(2 * 0.08 * (1 - 0.5))
    assert row.cva == pytest.approx(LOSS * norm.pdf(spread / 2) * 0.08 / spread, rel=0.03)


@pytest.mark.slow
def test_groups_blocks_and_threads_change_no_bit(monkeypatch):
    note = sc.Autocallable("note", underlying="a", expiry=0.4, fixings=2, coupon=0.02, protection_level=0.8)
    small = sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=12)
    book = sc.Portfolio([note], [sc.NettingSet("default", BANK, sc.Collateral())], pricing=small)
    valuation, steps = sc.Valuation(book, scenario_of("plain"), sc.DirectNet(sc.Heston)), []
    together = sc.cva_sensitivities(valuation, 200, factors=()).table
    for name, value in (("_BYTES", 1), ("_FEWEST_SHIFTS", 3)):
        monkeypatch.setattr(sensitivities, name, value)
    with ThreadPoolExecutor(2) as pool:
        options = {"map": pool.map, "progress": lambda *each: steps.append(each)}
        apart = sc.cva_sensitivities(valuation, 200, factors=KINDS, **options).table
    assert apart.equals(together)
    assert steps[-1] == (len(steps), len(steps))
    assert len(steps) > 4 * len(valuation.times)
    assert not together.cva[together.name == "b"].any()
