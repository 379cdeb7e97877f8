import dataclasses
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import QuantLib as ql
from hypothesis import given
from hypothesis import strategies as st

import simcal as sc
from simcal.models.heston.fourier import implied_vols

NAMES = ["v0", "kappa", "theta", "sigma", "rho"]
models = st.builds(
    sc.Heston,
    st.floats(0.002, 0.5),
    st.floats(0, 16),
    st.floats(0.002, 0.5),
    st.floats(0, 4),
    st.floats(-0.99, 0.9),
)


def test_reference_prices_to_their_printed_digits(shared):
    for row in pd.read_csv(shared / "reference/heston_vanilla.csv", dtype={"price": str}).itertuples():
        model, forward = (
            sc.Heston(*(getattr(row, n) for n in NAMES)),
            row.spot * np.exp((row.r - row.q) * row.T),
        )
        price = (
            forward * np.exp(-row.r * row.T) * model.price(row.T, row.strike / forward, row.type == "call")
        )
        printed = float(row.price) - 1.6e-8 * (row.case == "fang_oosterlee_1")  # its known error
        # Some rows print up to 48 digits, far more than float64 holds.
        rounding = min(2e-12, 1e-10 * printed)
        assert abs(price - printed) <= max(10.0 ** Decimal(row.price).as_tuple().exponent, rounding), row


def test_reference_implied_vols(shared):
    for row in pd.read_csv(shared / "reference/heston_implied_vols.csv").itertuples():
        vol = sc.Heston(*(getattr(row, n) for n in NAMES)).implied_vol(row.T, row.strike / row.forward)
        assert vol == pytest.approx(row.implied_vol, abs=1e-12)


LEWIS = 0.01, 0.02, 4, 0.25, 1, -0.5
# Rate, dividend, kappa, theta, sigma and rho; then v0, expiry, strike, whether it is a call, and the price
# at a spot of 100. The figures are as the test suites of QuantLib and PyFENG list them for these authors.
PUBLISHED = {
    "Lewis, put": (LEWIS, 0.04, 1, 80, False, "7.958878113257"),
    "Lewis, call": (LEWIS, 0.04, 1, 90, True, "20.93334900060"),
    "Lewis, short wing": (LEWIS, 0.01, 0.01, 90, False, "4.518360359e-08"),
    "Lewis, short": (LEWIS, 0.01, 0.01, 100, True, "0.46778267151"),
    "Andersen, case II": ((0, 0, 0.3, 0.04, 0.9, -0.5), 0.04, 15, 100, True, "16.64922292"),
    "Broadie and Kaya, 1": ((0.0319, 0, 6.21, 0.019, 0.61, -0.7), 0.010201, 1, 100, True, "6.80611331"),
    "Broadie and Kaya, 2": ((0.05, 0, 2, 0.09, 1, -0.3), 0.09, 5, 100, True, "34.99975835"),
    "Fang and Oosterlee": ((0, 0, 1.5768, 0.0398, 0.5751, -0.5711), 0.0175, 10, 100, True, "22.318945791"),
    "Kahl and Jaeckel": ((0, 0, 1, 0.16, 2, -0.8), 0.16, 10, 200, True, "4.95212"),
}


@pytest.mark.parametrize("source", PUBLISHED)
def test_published_prices(source):
    (rate, dividend, *shape), v0, expiry, strike, call, printed = PUBLISHED[source]
    forward = 100 * np.exp((rate - dividend) * expiry)
    price = forward * np.exp(-rate * expiry) * sc.Heston(v0, *shape).price(expiry, strike / forward, call)
    assert abs(price - float(printed)) <= 2 * 10.0 ** Decimal(printed).as_tuple().exponent


def test_published_implied_vols():
    """Forde's case, as QuantLib's test suite lists it."""
    vols = sc.Heston(0.04, 1.15, 0.04, 0.2, -0.4).implied_vol(0.1, [0.8, 1, 1.1])
    assert vols == pytest.approx([0.223607582004, 0.199067478947, 0.191182306789], abs=2e-12)


def test_andersens_case_one():
    """Andersen (2008), table 2: ten years, strikes 100, 140 and 70."""
    prices = 100 * sc.Heston(0.04, 0.5, 0.04, 1, -0.9).price(10, [1, 1.4, 0.7])
    assert prices == pytest.approx([13.085, 0.296, 35.850], abs=5e-4)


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
    for step in sc.Scenario(model, [0.02, 1], grid=grid).steps(40):
        exact = [dataclasses.replace(model, v0=v).surface(grid) for v in step.variance]
        np.testing.assert_allclose(step.implied_vol, exact, rtol=2e-5)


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
