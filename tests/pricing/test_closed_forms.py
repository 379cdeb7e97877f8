"""The whole chain against closed forms, QuantLib and published tables."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from scipy.stats import norm

import simcal as sc
from simcal.state.smiles import Smiles

BLACK = sc.Heston(v0=0.04, kappa=1, theta=0.04, sigma=0, rho=0)
BANK = sc.Credit(hazard=0.03, recovery=0.4)
MONTHS, QUARTERS = np.arange(1, 13) / 12, np.arange(1, 5) / 4


def against_bank(trades, collateral=None, **settings):
    return sc.Portfolio(trades, [sc.NettingSet("default", BANK, collateral)], **settings)


def loss(time):
    return 0.6 * (1 - BANK.survival(time))


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
def test_value_plus_paid_flows_is_a_martingale(heston, market, known, every_type, calibrated):
    portfolio = sc.Portfolio(every_type, pricing=sc.Pricing(pilot_paths=2048))
    scenario = sc.Scenario(heston, QUARTERS, market=market, seed=1, steps_per_year=50)
    found = sc.Valuation(portfolio, scenario, known(heston) if calibrated else None).run(40_000)
    # A digital is the slope of an interpolated smile. Day 0 has one smile, whose error does not average
    # out, so its later means are held against Heston's own price.
    row, forward, drift = list(found.trade).index("digital"), market.forward(1), found.drift.copy()
    puts = heston.price(1, np.array([94.99, 95.01]) / forward, False) * forward * market.discount(1)
    exact = 10 * (puts[1] - puts[0]) / 0.02
    assert found.trade_value[row, 0] == pytest.approx(exact, rel=0.0025)
    drift[row, 1:] += found.trade_value[row, 0] - exact
    assert (abs(drift) <= 3.5 * found.errors["drift"]).all()
    assert (found.errors["drift"] < 0.1).all()
    if calibrated:
        # The market's variance swaps come from its forward variance, and the model's from its smiles.
        replicated = np.array([isinstance(trade, sc.VarianceSwap) for trade in every_type])
        assert (abs(found.day0_gap) <= 3.5 * found.errors["day0_gap"] + 1e-3)[~replicated].all()
        assert (abs(found.day0_gap[replicated]) < 5e-4 * 100 * heston.v0).all()


def test_a_frozen_model_shows_as_drift_and_a_wrong_one_as_a_gap(heston, market, every_type):
    class Stuck:
        model = sc.Heston

        def fit(self, vols, grid, start=None):
            return np.tile([0.09, 1, 0.09, 0, 0], (len(vols), 1)), np.zeros(len(vols)), np.ones(len(vols))

    trades = [trade for trade in every_type if trade.id in ("european", "asian")]
    found = sc.Valuation(sc.Portfolio(trades), sc.Scenario(heston, [1], market=market), Stuck()).run(20_000)
    prices = sc.black_price(
        [0.3, heston.implied_vol(0.9, 100 / market.forward(0.9))], market.forward(0.9), 100, 0.9
    )
    assert found.day0_gap[0] == pytest.approx(market.discount(0.9) * (prices[0] - prices[1]), rel=1e-3)
    assert found.day0_gap[1] > 2
    assert found.drift[:, -1] == pytest.approx([0, -found.day0_gap[1]], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("expiry", "times"), [(1, MONTHS), (0.87, MONTHS), (0.3, [1]), (0.6, [0.5, 1])])
def test_a_bought_options_cva_is_its_price_times_the_expected_loss(heston, market, expiry, times):
    portfolio = against_bank([sc.European("put", expiry=expiry, strike=110, option="put")])
    found = sc.Valuation(portfolio, sc.Scenario(heston, times, market=market, steps_per_year=50)).run(100_000)
    forward = market.forward(expiry)
    price = market.discount(expiry) * forward * heston.price(expiry, 110 / forward, False)
    assert found.cva[0] == pytest.approx(price * loss(expiry), abs=3 * found.errors["cva"][0])
    assert found.errors["cva"] < 0.003 * found.cva


@pytest.mark.slow
def test_the_end_of_period_sum_loses_the_last_month(market):
    put = sc.European("put", expiry=1, strike=110, option="put")
    scenario = sc.Scenario(BLACK, MONTHS, market=market, steps_per_year=1)
    ours, ores = (
        sc.Valuation(against_bank([put], integration=x), scenario).run(40_000)
        for x in ("trapezoid", "end-of-period")
    )
    assert ores.cva / ours.cva == pytest.approx(loss(11 / 12) / loss(1), rel=1e-3)


def test_a_notes_cva_follows_payments_between_dates(market):
    # It is never called and always repaid, so it is a bond.
    note = sc.Autocallable(
        "bond", expiry=0.9, fixings=3, coupon=0.1, call_level=10, coupon_level=0, protection_level=0
    )
    portfolio = against_bank([note], pricing=sc.Pricing(pilot_paths=128, inner_paths=32))
    found = sc.Valuation(portfolio, sc.Scenario(BLACK, [0.7, 1], market=market, steps_per_year=1)).run(10)
    times = np.array([0.3, 0.6, 0.9])
    assert found.cva[0] == pytest.approx([0.1, 0.1, 1.1] @ (market.discount(times) * loss(times)), rel=1e-6)


@pytest.mark.slow
def test_a_collateralised_forward_over_a_ten_day_margin_period():
    portfolio = against_bank([sc.Forward("f", expiry=1, strike=90)], sc.Collateral(margin_period_days=10))
    scenario = sc.Scenario(BLACK, MONTHS, market=sc.Market(rate=0.03), steps_per_year=1)
    found = sc.Valuation(portfolio, scenario).run(200_000)
    epe = 100 * (2 * norm.cdf(0.1 * math.sqrt(10 / 365)) - 1)
    assert (abs(found.epe[0, :-1] - epe) < 3.5 * found.errors["epe"][0, :-1]).all()
    assert found.epe[0, -1] == 0
    # In the last ten days the risk dies out as a square root, which takes off a third of them.
    assert found.cva[0] == pytest.approx(epe * loss(1 - 10 / 365 / 3), rel=0.012)


@pytest.mark.slow
def test_a_regressed_call_under_full_collateral_matches_the_surfaces(heston, market, known):
    terms = {"expiry": 1, "strike": 100, "option": "call"}
    trades = [
        sc.European("e", netting_set="e", **terms),
        sc.Asian("a", netting_set="a", fixings=[0.999, 1], **terms),
    ]
    portfolio = sc.Portfolio(trades, [sc.NettingSet(name, BANK, sc.Collateral()) for name in "ea"])
    found = sc.Valuation(portfolio, sc.Scenario(heston, QUARTERS, market=market), known(heston)).run(20_000)
    assert found.cva[1] == pytest.approx(found.cva[0], rel=0.01)
    assert found.epe[1] == pytest.approx(found.epe[0], rel=0.01)


def test_a_posted_independent_amount_is_at_risk_until_the_last_trade_ends():
    terms = sc.Collateral(independent_amount=-5, margin_period_days=0)
    scenario = sc.Scenario(BLACK, [0.5, 1, 2], market=sc.Market(rate=0), steps_per_year=1)
    found = sc.Valuation(against_bank([sc.Forward("f", expiry=0.7, strike=90)], terms), scenario).run(10)
    assert found.epe[0] == pytest.approx([5, 5, 0, 0])
    assert found.cva[0] == pytest.approx(5 * loss(0.7))


@pytest.mark.slow
def test_pfe_under_a_real_world_drift():
    scenario = sc.Scenario(BLACK, [1], market=sc.Market(rate=0.03, drift=0.08), steps_per_year=1)
    forward = sc.Forward("f", expiry=2, strike=90)
    found = sc.Valuation(sc.Portfolio([forward]), scenario).run(100_000)
    pfe = 100 * math.exp(0.06 + 0.2 * norm.ppf(0.975)) - 90 * math.exp(-0.03)
    assert found.pfe[0, 1] == pytest.approx(pfe, abs=3 * found.errors["pfe"][0, 1])
    with pytest.raises(sc.InputError, match="real-world drift"):
        sc.Valuation(against_bank([forward]), scenario)


@pytest.mark.slow
def test_cva_delta_and_vega_in_the_black_scholes_limit(known):
    trades = [
        sc.European("call", expiry=0.9, strike=105, option="call"),
        sc.ForwardStart(
            "struck today", start=0, expiry=0.9, strike=1.05, option="call", netting_set="struck"
        ),
        sc.Asian(
            "late", fixings=[0.899, 0.9], expiry=0.9, strike=105, option="call", netting_set="regressed"
        ),
    ]
    sets = [sc.NettingSet(trade.netting_set, BANK) for trade in trades]
    scenario = sc.Scenario(BLACK, QUARTERS, market=sc.Market(rate=0.03), steps_per_year=1)
    found = sc.cva_sensitivities(sc.Valuation(sc.Portfolio(trades, sets), scenario), 40_000)
    upper = (math.log(100 / 105) + 0.05 * 0.9) / (0.2 * math.sqrt(0.9))
    assert found.delta[0] == pytest.approx(loss(0.9) * norm.cdf(upper), rel=0.012)
    assert found.vega[0] == pytest.approx(loss(0.9) * 100 * norm.pdf(upper) * math.sqrt(0.9), rel=0.02)
    assert (found.delta_error < 0.005 * found.delta).all()


@pytest.mark.slow
def test_two_assets_with_strong_leverage_correlate_at_0_8():
    model = dataclasses.replace(BLACK, sigma=0.001, rho=-0.9)
    trades = [sc.Forward(x, underlying=x, expiry=2, strike=100, quantity=q) for x, q in (("a", 1), ("b", -1))]
    scenario = sc.Scenario({"a": model, "b": model}, [1], correlation=[[1, 0.8], [0.8, 1]], steps_per_year=12)
    found = sc.Valuation(sc.Portfolio(trades), scenario).run(100_000)
    margrabe = 100 * (2 * norm.cdf(0.1 * math.sqrt(2 - 2 * 0.8)) - 1)
    assert found.epe[0, 1] == pytest.approx(margrabe, abs=3 * found.errors["epe"][0, 1])


@pytest.mark.parametrize("expiry", [0.01, 0.2, 1.0, 1.9, 2.5])
def test_a_first_read_of_smiles_has_the_bits_of_later_ones(heston, expiry):
    smiles = Smiles(np.split(heston.surface("default")[None], [3], axis=1), sc.Grid.of("default"))
    first, later = (smiles.read(expiry, np.array([[-0.3], [0.1]])) for _ in range(2))
    assert (first == later).all()


@pytest.mark.parametrize("grid", ["default", "long", "paper"])
def test_interpolated_vols(heston, grid):
    smiles = Smiles([heston.surface(grid)[None]], sc.Grid.of(grid))
    for expiry in (0.2, 0.45, 1.0, 1.9):
        log_strikes = np.linspace(-2.4, 1.4, 20) * heston.implied_vol(expiry, 1) * math.sqrt(expiry)
        _, exercised, variances, beyond = smiles.read(expiry, log_strikes[:, None])[..., 0]
        errors = np.sqrt(variances / expiry) - heston.implied_vol(expiry, np.exp(log_strikes))
        assert abs(errors).max() < (40e-4 if grid == "paper" else 10e-4)
        assert not beyond.any()
        slopes = np.subtract(*(heston.price(expiry, np.exp(log_strikes) + h) for h in (-1e-5, 1e-5))) / 2e-5
        assert exercised == pytest.approx(slopes, abs=0.03 if grid == "paper" else 0.006)


def test_a_variance_swap_is_worth_the_mean_variance(heston):
    trades = [sc.VarianceSwap(str(t), expiry=t, strike=0) for t in (0.25, 1, 2)]
    values = sc.Valuation(sc.Portfolio(trades), sc.Scenario(heston, [1])).day0.value
    assert values == pytest.approx(
        [0.05 + 0.01 * math.expm1(-1.5 * t) / (1.5 * t) for t in (0.25, 1, 2)], rel=0.005
    )


def day_0(trades, model, market, known, inner_paths=256):
    portfolio = sc.Portfolio(trades, pricing=sc.Pricing(pilot_paths=0, inner_paths=inner_paths))
    today = {"today": model.surface("long"), "grid": "long"}
    return sc.Host(portfolio, [1], market=market, calibrator=known(model), **today).day0


@pytest.fixture(scope="module")
def quantlib(heston):
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate = ql.Date(2, 1, 2023)
    curves = [
        ql.YieldTermStructureHandle(ql.FlatForward(today, r, ql.Actual365Fixed())) for r in (0.03, 0.01)
    ]
    process = ql.HestonProcess(*curves, ql.QuoteHandle(ql.SimpleQuote(100)), *heston.params)

    def value(option, engine):
        option.setPricingEngine(engine)
        return option.NPV()

    return ql, process, today, value, sc.Market(rate=0.03, dividend=0.01, date="2023-01-02")


@pytest.mark.slow
def test_europeans_and_forward_starts_against_quantlib(quantlib, heston, known):
    ql, process, today, value, market = quantlib
    trades, expected, exercise = [], [], ql.EuropeanExercise(today + 500)
    for option, kind, strike in (
        ("put", ql.Option.Put, 80),
        ("call", ql.Option.Call, 100),
        ("call", ql.Option.Call, 115),
    ):
        terms, payoff = {"expiry": "2024-05-16", "option": option}, ql.PlainVanillaPayoff(kind, strike)
        trades.append(sc.European(f"e{strike}", strike=strike, **terms))
        expected.append(
            value(ql.VanillaOption(payoff, exercise), ql.AnalyticHestonEngine(ql.HestonModel(process)))
        )
        trades.append(sc.ForwardStart(f"f{strike}", start="2023-07-21", strike=strike / 100, **terms))
        # The Feller condition fails here, and QuantLib's analytic engine with it.
        engine = ql.MCForwardEuropeanHestonEngine(
            process, "ld", timeStepsPerYear=12, requiredSamples=2**16 - 1, seed=1
        )
        expected.append(value(ql.ForwardVanillaOption(strike / 100, today + 200, payoff, exercise), engine))
    found = day_0(trades, heston, market, known, 1024)
    assert found.value[::2] == pytest.approx(expected[::2], abs=0.01)
    assert found.value[1::2] == pytest.approx(expected[1::2], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "option", "barrier"), [("down-and-in", "put", 80), ("up-and-out", "call", 130)]
)
def test_barriers_against_quantlib(quantlib, heston, known, kind, option, barrier):
    ql, process, today, value, market = quantlib
    terms = {"expiry": 1, "strike": 100, "option": option, "barrier": barrier, "kind": kind}
    found = day_0([sc.Barrier(str(n), fixings=n, **terms) for n in (125, 500)], heston, market, known, 128)
    kinds = (ql.Barrier.DownIn, ql.Option.Put) if option == "put" else (ql.Barrier.UpOut, ql.Option.Call)
    contract = ql.BarrierOption(
        kinds[0], barrier, 0, ql.PlainVanillaPayoff(kinds[1], 100), ql.EuropeanExercise(today + 365)
    )
    expected = value(contract, ql.FdHestonBarrierEngine(ql.HestonModel(process), 100, 200, 80))
    # QuantLib watches all the time, and the gap to that halves with four times the fixings.
    assert 2 * found.value[1] - found.value[0] == pytest.approx(expected, abs=3 * found.value_error[1])
    assert found.value_error[1] < 0.006 * expected


# Asian calls under Heston at a spot of 100, by expiry, as QuantLib's test suite lists them.
# Kim and Wee's tables 1 and 4 are for a continuous geometric average, at strikes from 90 to 110 by 5.
KIM_AND_WEE = {
    sc.Heston(0.09, 1.15, 0.348, 0.39, -0.64): {
        0.2: [10.6571, 6.5871, 3.4478, 1.4552, 0.4724],
        1.5: [16.5030, 13.7625, 11.3374, 9.2245, 7.4122],
        3: [20.5102, 18.3060, 16.2895, 14.4531, 12.7882],
    },
    sc.Heston(0.09, 2, 0.09, 1, -0.3): {
        0.2: [10.6425, 6.4362, 3.1578, 1.1936, 0.3609],
        1.5: [14.9955, 11.6707, 8.7767, 6.3818, 4.5118],
        3: [18.1219, 15.2009, 12.5707, 10.2539, 8.2611],
    },
}
# Zeng and Kwok's are for the arithmetic average of 120 months, by strike.
ZENG_AND_KWOK = {60: 42.5990, 80: 29.3698, 100: 18.2360, 120: 10.0565, 140: 4.9609}


def assert_asians_match(trades, prices, model, rate, known, accuracy):
    found = day_0(trades, model, sc.Market(rate=rate), known, 128)
    assert (abs(found.value - prices) < accuracy + 3 * found.value_error).all()
    assert found.value_error.max() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("model", KIM_AND_WEE)
def test_geometric_asians_against_kim_and_wee(known, model):
    trades = []
    for expiry, strike in itertools.product(KIM_AND_WEE[model], range(90, 111, 5)):
        fixings = list((np.arange(round(expiry * 100)) + 0.5) / 100)
        terms = {"strike": strike, "option": "call", "average": "geometric"}
        trades.append(sc.Asian(str(len(trades)), expiry=expiry, fixings=fixings, **terms))
    assert_asians_match(trades, np.ravel(list(KIM_AND_WEE[model].values())), model, 0.05, known, 0.01)


@pytest.mark.slow
def test_arithmetic_asians_against_zeng_and_kwok(known):
    trades = [sc.Asian(str(k), expiry=10, fixings=120, strike=k, option="call") for k in ZENG_AND_KWOK]
    model = sc.Heston(0.0175, 1.5768, 0.0398, 0.5751, -0.5711)
    assert_asians_match(trades, list(ZENG_AND_KWOK.values()), model, 0.03, known, 0.03)


@pytest.mark.slow
def test_a_variance_swap_whose_cap_is_out_of_reach_is_worth_the_models_variance():
    """The regressions must hold the square of the return since the last fixing."""
    swap = sc.VarianceSwap("capped", expiry=2, fixings=104, strike=0, cap=2)
    book = sc.Portfolio([swap], [sc.NettingSet("default", None, sc.Collateral())])
    scenario = sc.Scenario(sc.Heston(0.04, 1.5, 0.04, 0.3, -0.7), np.arange(1, 25) / 12, seed=1)
    assert sc.Valuation(book, scenario).day0.value[0] == pytest.approx(0.04, rel=0.007)
