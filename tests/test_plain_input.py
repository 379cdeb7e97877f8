"""Across the public interface: bad input is an InputError, and a list serves as an array."""

import numpy as np
import pytest

import simcal as sc

HESTON, GRID, MARKET = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), sc.Grid.of("default"), sc.Market(rate=0.02)
BOOK = sc.Portfolio([sc.European("put", expiry=1, strike=95, option="put")])
PARAMS = np.array([[0.04, 1.5, 0.04, 0.5, -0.7]] * 2)


def surfaces(count=2):
    return np.array([HESTON.surface()] * count)


def host():
    return sc.Host(BOOK, [1.0], market=MARKET, today=HESTON.surface(), calibrator=sc.DirectNet(sc.Heston))


def step_with_a_short_fit():
    calibrator = sc.DirectNet(sc.Heston)
    valuation = sc.Valuation(BOOK, sc.Scenario(HESTON, [1.0], market=MARKET), calibrator)
    step = next(iter(valuation.scenario.steps(4)))
    valuation.block(range(4)).step(step, {"underlying": calibrator.fit(surfaces(3), GRID)})


def ask_a_pricers_market(method, *arguments):
    trade = sc.Pricer("own", expiry=1, price=lambda m: getattr(m, method)(*arguments), payoff=np.abs)
    return sc.simulate(HESTON, [1.0], 4, market=MARKET, portfolio=sc.Portfolio([trade])).epe.values


def evaluate_no_paths():
    scenarios = sc.simulate(HESTON, [0, 1], 2, market=MARKET)[["spot", "discount", "implied_vol"]].compute()
    sc.evaluate(scenarios.isel(path=slice(0)), calibrator=sc.DirectNet(sc.Heston), market=MARKET)


BAD = {
    "huge parameter": lambda: sc.Heston(10**400, 1, 0.04, 0.5, -0.7),
    "huge time": lambda: sc.Scenario(HESTON, [10**400]),
    "huge correlation": lambda: sc.Scenario(dict.fromkeys("ab", HESTON), [1], correlation=[[1, 10**400]] * 2),
    "huge threshold": lambda: sc.Collateral(threshold=10**400),
    "late run": lambda: sc.simulate(HESTON, [5.0], 2, market=sc.Market(date="2260-01-01")),
    "evaluate without paths": evaluate_no_paths,
    "host block without paths": lambda: host().block(0),
    "host block of an empty range": lambda: host().block(range(0)),
    "fit of too few rows": step_with_a_short_fit,
    "start of too few rows": lambda: sc.Solver(sc.Heston).fit(surfaces(3), GRID, PARAMS),
    "frozen start of too few rows": lambda: sc.Frozen(sc.Heston).fit(surfaces(3), GRID, PARAMS),
    "parameters of too few rows": lambda: sc.measure_fit(sc.Heston, PARAMS, surfaces(3), GRID),
    "negative strike of an option": lambda: ask_a_pricers_market("option", -5, 1, "call"),
    "negative strike of a digital": lambda: ask_a_pricers_market("digital", -5, 1, "call"),
    "negative strike of a vol": lambda: ask_a_pricers_market("implied_vol", -5, 1),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input(case):
    with pytest.raises(sc.InputError):
        BAD[case]()


def hosted(given):
    today, spots = given(HESTON.surface()), given(np.array([90.0, 110.0]))
    block = sc.Host(BOOK, given(np.array([0.5, 1])), market=MARKET, today=today).block(2)
    return block.step(spots, given(surfaces()), discount=given(np.array([0.99, 0.98]))).values


WITH_ARRAYS = {
    "direct": lambda given: sc.DirectNet(sc.Heston).fit(given(surfaces()), GRID, given(PARAMS)).params,
    "solver": lambda given: sc.Solver(sc.Heston).fit(given(surfaces()), GRID, given(PARAMS)).params,
    "frozen": lambda given: sc.Frozen(sc.Heston).fit(given(surfaces()), GRID, given(PARAMS)).params,
    "scipy": lambda given: sc.LeastSquares(sc.Heston).fit(given(surfaces()), GRID, given(PARAMS)).params,
    "measure": lambda given: sc.measure_fit(sc.Heston, given(PARAMS), given(surfaces()), GRID).fit_error,
    "steps": lambda given: sc.Recalibration(sc.DirectNet(sc.Heston)).step(given(surfaces())).params,
    "grid": lambda given: GRID.log_strikes(given(surfaces())),
    "price": lambda given: HESTON.price(given(np.array([0.5, 1])), given(np.array([0.9, 1.1]))),
    "black": lambda given: sc.black_price(*[given(np.array([0.2, 0.3]))] * 4),
    "curve": lambda given: MARKET.forward(given(np.array([0.5, 1]))),
    "host": hosted,
}


@pytest.mark.parametrize("case", WITH_ARRAYS)
def test_a_list_serves_as_an_array(case):
    np.testing.assert_array_equal(WITH_ARRAYS[case](np.ndarray.tolist), WITH_ARRAYS[case](np.asarray))
