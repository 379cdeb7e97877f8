"""Stochastic rates, currencies and cash dividends in the paths."""

import numpy as np
import pytest

import simcal as sc

EUR, USD = sc.HullWhite(0.03, sc.Curve([1.234, 30], [0.012, 0.009])), sc.HullWhite(0.05, 0.012)
CURVE = sc.Curve([2, 10], [0.02, 0.035])


def black(vol):
    return sc.Heston(vol**2, 1, vol**2, 0, 0)


def three_currencies(stock, fx, times, steps):
    """The dollar is quoted the other way round, and the yen against the dollar."""
    markets = {
        "SPX": sc.Market(100, 0.04, 0.01, currency="USD", rate_model=USD),
        "NKY": sc.Market(100, 0.005, currency="JPY"),
        "JPYUSD": sc.Market(0.007, 0.04, 0.005, currency="USD", foreign="JPY"),
        "EURUSD": sc.Market(1.1, 0.04, CURVE, currency="USD", foreign="EUR", foreign_rate_model=EUR),
    }
    return sc.Scenario(
        dict(zip(markets, [stock, stock, fx, fx], strict=True)),
        times,
        market=markets,
        currency="EUR",
        driver_correlation=[[1, 0.5, 0.2, -0.4], [0.5, 1, -0.4, 0], [0.2, -0.4, 1, 0.3], [-0.4, 0, 0.3, 1]],
        rate_correlation={("EUR", "USD"): 0.5, ("USD", "EURUSD"): -0.3, ("SPX", "USD"): 0.3},
        steps_per_year=steps,
    )


def assert_mean(values, expected, bias=0.0):
    means = values.reshape(-1, sc.Scenario.scrambles).mean(axis=0) / expected
    assert abs(means.mean() - 1) < 4 * means.std() / 15**0.5 + bias
    assert means.std() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stock", "fx", "last", "steps"),
    [
        (black(0.12), black(0.1), 30, 4),
        (sc.Heston(0.02, 2, 0.02, 0.2, -0.7), sc.Heston(0.01, 1, 0.01, 0.12, 0.2), 30, 24),
        (sc.RoughBergomi(0.03, 1.5, -0.8, 0.1), sc.RoughBergomi(0.01, 1.2, -0.2, 0.15), 5, 100),
    ],
)
def test_bonds_and_foreign_assets_are_martingales_in_the_base_currency(stock, fx, last, steps):
    dates = list(three_currencies(stock, fx, [2, last], steps).steps(2**15, at=[3.1234]))
    assert [step.time for step in dates] == [2, 3.1234, last]
    for step in dates:
        time, dollar = step.time, step.discount / step["EURUSD"].spot * 1.1
        assert_mean(step.discount, np.exp(-CURVE.integral(time)))
        assert_mean(
            step.discount * np.exp(EUR.log_bond_shift(time, time + 5, step.rates["EUR"].state)),
            np.exp(-CURVE.integral(time)),
        )
        assert_mean(
            dollar * np.exp(USD.log_bond_shift(time, time + 5, step.rates["USD"].state)),
            np.exp(-0.04 * time),
            2e-4,
        )
        assert_mean(dollar * step["SPX"].spot, 100 * np.exp(-0.01 * time), 2e-4)
        assert_mean(dollar * step["JPYUSD"].spot * step["NKY"].spot, 0.7, 2e-4)


def test_rates_have_their_exact_law_on_long_steps_and_between_them():
    scenario = sc.Scenario(black(0.2), [10], market=sc.Market(rate=0.03, rate_model=EUR), steps_per_year=2)
    times = np.array([1.5, 4.2, 10])
    state, integral = next(scenario.steps(2**15)).rates[None].at(times)
    assert state.var(axis=1) == pytest.approx(EUR.state_variance(times), rel=0.015)
    for time, found in zip(times, integral, strict=True):
        points = (np.arange(4000) + 0.5) / 4000 * time
        assert found.var() == pytest.approx(time * np.mean(EUR.bond_vol(points, time) ** 2), rel=0.01)


def test_a_foreign_path_depends_on_nothing_that_is_asked_for():
    scenario = three_currencies(
        sc.RoughBergomi(0.04, 1.9, -0.9, 0.1), sc.Heston(0.01, 1, 0.01, 0.2, 0), [0.5], 50
    )
    between, last = scenario.steps(40, at=[0.1234])
    alone = next(scenario.steps(range(7, 40), names=["SPX"]))
    assert (alone["SPX"].spots_at([0.1234, 0.5]) == [between["SPX"].spot[7:], last["SPX"].spot[7:]]).all()
    assert (alone.rates["USD"].at([0.1234])[0] == between.rates["USD"].state[7:]).all()
    assert (alone.discount == last.discount[7:]).all()


def test_cash_dividends_keep_the_forward_and_drop_the_spot():
    market = sc.Market(100, 0.05, 0.01, cash_dividends={0.5: 30, 1.5: 40, -1: 5})
    assert market.forward(1) == pytest.approx(100 * np.exp(0.04) - 30 * np.exp(0.02))
    for step in sc.Scenario(black(0.6), [1, 2], market=market, steps_per_year=12).steps(2**14):
        assert_mean(step.spot, market.forward(step.time))
        before, after = step["underlying"].spots_at([step.time - 0.5 - 1e-8, step.time - 0.5])
        assert before - after == pytest.approx(20 + 10 * step.time, abs=0.1)
        assert after.min() > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sc.Market(100, 0.0, cash_dividends={1: 60, 2: 60}), "worth 120 today"),
        (lambda: sc.Market(cash_dividends=[1, 2]), "must map ex-dates to amounts"),
        (lambda: sc.Market(cash_dividends={1: -2}), "a cash dividend must be"),
        (
            lambda: three_currencies(black(0.2), black(0.1), [1], 1).varied(
                rate_correlation={("JPY", "SPX"): 0.1}
            ),
            "'JPY'",
        ),
        (
            lambda: three_currencies(black(0.2), black(0.1), [1], 1).varied(
                rate_correlation={("NKY", "SPX"): 0}
            ),
            "must pair",
        ),
        (
            lambda: three_currencies(black(0.2), black(0.1), [1], 1).varied(
                rate_correlation={("EUR", "SPX"): 1}
            ),
            "not positive",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(sc.InputError, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("quote", [("EUR", "USD"), ("USD", "EUR")])
def test_the_quanto_drift_counts_the_skew_within_rough_steps(quote):
    rough = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
    markets = {
        "a": sc.Market(1, 0.0, currency="USD"),
        "fx": sc.Market(1, 0.0, currency=quote[0], foreign=quote[1]),
    }
    settings = {"market": markets, "currency": "EUR", "driver_correlation": [[1, 0.8], [0.8, 1]]}
    step = next(sc.Scenario(dict.fromkeys(markets, rough), [0.5], **settings).steps(2**18))
    dollar = step["fx"].spot ** (1 if quote[0] == "EUR" else -1)
    assert [dollar.mean(), (dollar * step["a"].spot).mean()] == pytest.approx([1, 1], abs=7e-4)
