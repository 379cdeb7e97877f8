"""A bought option's CVA is its price times the expected loss, so each sensitivity has a closed form."""

import math

import numpy as np
import pytest
from scipy.stats import norm

import simcal as sc

BANK, FLAT = sc.Credit(hazard=0.02, recovery=0.4), sc.RoughBergomi(xi=0.04, eta=0.01, rho=0, hurst=0.3)
LOSS = 0.6 * -math.expm1(-0.02 * 2)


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
