import dataclasses
from decimal import Decimal

import numpy as np
import pytest
import QuantLib as ql
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc
from simcal.models.heston.fourier import implied_vols

models = st.builds(
    sc.Heston,
    st.floats(0.002, 0.5),
    st.floats(0, 16),
    st.floats(0.002, 0.5),
    st.floats(0, 4),
    st.floats(-0.99, 0.9),
)


# By author, as the test suites of QuantLib and PyFENG list them: (rate, dividend, expiry), Heston's
# parameters, and prices at a spot of 100. Lewis's 48 digits are cut to 16.
PUBLISHED_PRICES = {
    "Lewis, one year": ((0.01, 0.02, 1), (0.04, 4, 0.25, 1, -0.5), [
        (80, "put", "7.9588781132567682"), (80, "call", "26.774758743998854"),
        (90, "put", "12.017966707346304"), (90, "call", "20.933349000596710"),
        (100, "put", "17.055270961270109"), (100, "call", "16.070154917028834"),
        (110, "put", "23.017825898442800"), (110, "call", "12.132211516709844"),
        (120, "put", "29.811026202682471"), (120, "call", "9.0249134834578356"),
    ]),
    "Lewis, 0.01 years": ((0.01, 0.02, 0.01), (0.01, 4, 0.25, 1, -0.5), [
        (90, "put", "4.51836035868617e-08"), (95, "put", "0.000461954855653851"),
        (100, "put", "0.477781171629504"), (100, "call", "0.467782671512844"),
        (105, "call", "2.5274478231947e-06"), (110, "call", "1.29932760052624e-13"),
    ]),
    "Andersen, case I": ((0, 0, 10), (0.04, 0.5, 0.04, 1, -0.9), [
        (60, "call", "44.32997507"), (70, "call", "35.8497697"),
        (100, "call", "13.08467014"), (140, "call", "0.29577444"),
    ]),
    "Andersen, case II": ((0, 0, 15), (0.04, 0.3, 0.04, 0.9, -0.5), [
        (60, "call", "45.287"), (100, "call", "16.64922292"),
        (140, "call", "5.138"),
    ]),
    "van Haastrecht and Pelsser": ((0.05, 0, 5), (0.09, 1, 0.09, 1, -0.3), [
        (60, "call", "56.575"), (100, "call", "33.597"),
        (140, "call", "18.157"),
    ]),
    "Broadie and Kaya, 1": ((0.0319, 0, 1), (0.010201, 6.21, 0.019, 0.61, -0.7), [
        (100, "call", "6.80611331"),
    ]),
    "Broadie and Kaya, 2": ((0.05, 0, 5), (0.09, 2, 0.09, 1, -0.3), [(100, "call", "34.99975835")]),
    "Fang and Oosterlee, one year": ((0, 0, 1), (0.0175, 1.5768, 0.0398, 0.5751, -0.5711), [
        (100, "call", "5.785155450"),
    ]),
    "Fang and Oosterlee, ten years": ((0, 0, 10), (0.0175, 1.5768, 0.0398, 0.5751, -0.5711), [
        (100, "call", "22.318945791"),
    ]),
    "Kahl and Jaeckel": ((0, 0, 10), (0.16, 1, 0.16, 2, -0.8), [(200, "call", "4.95212")]),
    "QuantLib's test of its COS engine": ((0.15, 0.07, 1), (0.1, 4, 0.22, 1.8, -0.75), [
        (120, "call", "9.364410588426075"), (250, "call", "0.01036797658132471"),
        (80, "put", "5.319092971836708"), (10, "put", "0.01032681906278383"),
    ]),
    "Andersen, case III": ((0, 0, 5), (0.09, 1, 0.09, 1, -0.3), [(100, "call", "21.795287742473523")]),
}  # fmt: skip
# Forde's case, as QuantLib's test suite lists it: by expiry, at strikes from 80% to 120% of the forward.
PUBLISHED_VOLS = {
    0.1: [0.22360758200372, 0.21023988547031, 0.19906747894716, 0.19118230678920, 0.18721342919371],
    1: [0.21272759209532, 0.20286528150875, 0.19479398358152, 0.18872591728968, 0.18470857955412],
    5: [0.20077227130455, 0.19721753043236, 0.19422330237842, 0.19169321140157, 0.18955229722897],
    10: [0.19858306216443, 0.19668274423923, 0.19504202313542, 0.19361036434471, 0.19235028278865],
}


@pytest.mark.parametrize("source", PUBLISHED_PRICES)
def test_published_prices_to_their_printed_digits(source):
    (rate, dividend, expiry), params, prices = PUBLISHED_PRICES[source]
    forward, model = 100 * np.exp((rate - dividend) * expiry), sc.Heston(*params)
    for strike, option, text in prices:
        price = forward * np.exp(-rate * expiry) * model.price(expiry, strike / forward, option == "call")
        printed = float(text) - 1.6e-8 * (source == "Fang and Oosterlee, one year")  # its known error
        rounding = min(2e-12, 1e-10 * printed)  # some have more digits than float64 resolves
        assert abs(price - printed) <= max(10.0 ** Decimal(text).as_tuple().exponent, rounding), strike


@pytest.mark.parametrize("expiry", PUBLISHED_VOLS)
def test_published_implied_vols(expiry):
    vols = sc.Heston(0.04, 1.15, 0.04, 0.2, -0.4).implied_vol(expiry, [0.8, 0.9, 1, 1.1, 1.2])
    assert vols == pytest.approx(PUBLISHED_VOLS[expiry], abs=1e-12)


def quantlib_prices(model, days, strikes, tolerance):
    today = ql.Settings.instance().evaluationDate
    flat = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.0, ql.Actual365Fixed()))
    process = ql.HestonProcess(flat, flat, ql.QuoteHandle(ql.SimpleQuote(1.0)), *model.params)
    engine, prices = ql.AnalyticHestonEngine(ql.HestonModel(process), tolerance, 100_000), []
    for strike in strikes:
        payoff = ql.PlainVanillaPayoff(ql.Option.Call if strike >= 1 else ql.Option.Put, strike)
        option = ql.VanillaOption(payoff, ql.EuropeanExercise(today + days))
        option.setPricingEngine(engine)
        try:
            prices.append(option.NPV())
        except RuntimeError:
            prices.append(np.nan)
    return prices


def test_vols_match_quantlib_wherever_it_converges():
    random, compared = np.random.default_rng(0), 0
    for _ in range(60):
        v0, kappa, theta, sigma = np.exp(
            random.uniform(np.log([0.005, 0.1, 0.005, 0.05]), np.log([0.3, 16, 0.3, 4]))
        )
        model = sc.Heston(v0, kappa, theta, sigma, random.choice([-0.99, random.uniform(-0.99, 0.9)]))
        days = int(random.choice([1, 7, 91, 365, 1825, 10950]))
        expiry = days / 365
        strikes = np.exp(np.array([-4, -2, 0, 1.5, 3]) * model.implied_vol(expiry, 1) * np.sqrt(expiry))
        loose, tight = (
            sc.implied_vol(quantlib_prices(model, days, strikes, tolerance), 1, strikes, expiry, strikes >= 1)
            for tolerance in (1e-9, 1e-12)
        )
        # Its error is absolute, so a price near rounding has no vol to compare.
        converged = (abs(loose - tight) < 1e-7) & (
            sc.black_price(tight, 1, strikes, expiry, strikes >= 1) > 1e-11
        )
        assert model.implied_vol(expiry, strikes)[converged] == pytest.approx(tight[converged], abs=1e-6), (
            model
        )
        compared += converged.sum()
    assert compared > 220


def test_no_vol_of_vol_is_black_scholes():
    mean_variance = 0.09 + (0.04 - 0.09) * (1 - np.exp(-3)) / 3
    assert sc.Heston(0.04, 1.5, 0.09, 0, -0.7).implied_vol(2, [0.1, 1, 9]) == pytest.approx(
        mean_variance**0.5, 1e-10
    )


def test_a_hopeless_call_is_worth_nothing():
    assert sc.Heston(0.007, 0.8, 0.007, 0.1, -0.2).price(1 / 365, 2.0) == 0


@given(models, st.floats(1 / 365, 30))
def test_call_prices_fall_and_are_convex(model, expiry):
    strikes = np.exp(np.linspace(-4, 3, 29) * model.implied_vol(expiry, 1) * np.sqrt(expiry))
    calls, puts = model.price(expiry, strikes), model.price(expiry, strikes, False)
    assert calls - puts == pytest.approx(1 - strikes, abs=1e-12 * strikes[-1])
    slopes = np.diff(puts) / np.diff(strikes)
    assert (np.diff([0, *slopes, 1]) > -1e-8).all()


def test_the_jacobian_matches_differences():
    params, (expiries, strikes, _) = np.array([0.05, 2, 0.08, 0.9, -0.6]), sc.Grid.of("paper").arrays

    def vols(at, jacobian):
        implied_vols(at, expiries, strikes, 1e-12, out := np.empty(strikes.shape), jacobian)
        return out.ravel()

    vols(params, jacobian := np.empty((88, 5)))
    differences = [
        vols(params + h, np.empty((0, 5))) - vols(params - h, np.empty((0, 5))) for h in 1e-5 * np.eye(5)
    ]
    assert jacobian == pytest.approx(np.transpose(differences) / 2e-5, abs=1e-6)


@pytest.mark.parametrize("grid", ["default", "paper"])
def test_node_surfaces_are_those_of_the_nodes_variance(grid):
    model = sc.Heston(9, 15.7, 0.075, 12, -0.5)
    steps = list(sc.Scenario(model, [0.02, 1], grid=grid).steps(40))
    assert [step.time for step in steps] == [0.02, 1]
    for step in steps:
        exact = [dataclasses.replace(model, v0=v).surface(grid) for v in step.variance]
        np.testing.assert_allclose(step.implied_vol, exact, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expiry", "steps_per_year"),
    [
        (sc.Heston(0.04, 0.5, 0.04, 1, -0.9), 10, 32),  # Andersen's case I
        (sc.Heston(0.196, 15.7, 0.075, 3.4, -0.51), 1, 250),
        (sc.Heston(0.04, 1.5, 0.09, 0, -0.7), 1, 50),
    ],
)
def test_paths_give_the_fourier_prices(model, expiry, steps_per_year):
    spots = (
        next(sc.Scenario(model, [expiry], seed=3, steps_per_year=steps_per_year).steps(200_000)).spot / 100
    )
    payoffs = np.column_stack([spots, np.maximum(np.array([0.7, 1, 1.4]) - spots[:, None], 0)])
    exact = [1, *model.price(expiry, [0.7, 1, 1.4], False)]
    assert (abs(payoffs.mean(axis=0) - exact) < 3.5 * payoffs.std(axis=0) / np.sqrt(len(spots))).all()


def test_steps_without_andersens_correction_stay_martingales():
    """With rho near 1 and one long step, the expectation that his correction needs is infinite."""
    spots = next(sc.Scenario(sc.Heston(1.5, 3, 1.5, 4, 0.95), [2], steps_per_year=1).steps(2_000_000)).spot
    assert np.isfinite(spots).all()
    assert abs(spots.mean() - 100) < 3.5 * spots.std() / np.sqrt(len(spots))
