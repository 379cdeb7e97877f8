"""Risk by the quotes of CDS and swaps, against runs in which one quote is bumped."""

import datetime
from dataclasses import replace

import numpy as np
import pytest

import simcal as sc

FLAT, TODAY, PATHS = sc.Heston(0.04, 1, 0.04, 0, 0), datetime.date(2026, 3, 16), 64
CDS, SWAPS = {"1Y": 0.008, "3Y": 0.015, "5Y": 0.02}, {"1Y": 0.02, "3Y": 0.03, "5Y": 0.035}
TRADES = [
    sc.Forward("forward", expiry=3, strike=100, netting_set="quoted"),
    sc.European("put", expiry=1.5, strike=100, option="put", netting_set="quoted"),
    sc.European("call", expiry=2, strike=100, option="call", netting_set="flat"),
]


def valuation(cds=CDS, swaps=SWAPS):
    market = sc.Market(rate=sc.swap_curve(swaps, TODAY, day_count="ACT/360"), date=TODAY)
    credits = {"quoted": sc.Credit(cds=cds, recovery=0.4), "flat": sc.Credit(hazard=0.02, recovery=0.4)}
    book = sc.Portfolio(TRADES, [sc.NettingSet(*each) for each in credits.items()])
    return sc.Valuation(book, sc.Scenario(FLAT, [3], market=market, steps_per_year=4))


def bumped(key, quotes, maturity):
    """Each set's CVA per bp of one quote."""
    down, up = (
        valuation(**{key: quotes | {maturity: quotes[maturity] + step}}).run(PATHS).cva
        for step in (-1e-4, 1e-4)
    )
    return (up - down) / 2


@pytest.fixture(scope="module")
def risk():
    return sc.cva_sensitivities(valuation(), PATHS, factors=["credit", "rate"])


def rows(risk, instrument, name):
    return risk.hedges.set_index("maturity").query("instrument == @instrument and name == @name")


@pytest.mark.slow
def test_credit_risk_is_that_of_bumping_each_cds_quote(risk):
    found = rows(risk, "cds", "quoted").cva_per_bp
    assert list(found.index) == ["1Y", "3Y", "5Y"]  # the standard 3Y contract ends before the forward does
    np.testing.assert_allclose(found, [bumped("cds", CDS, each)[0] for each in found.index], rtol=0.01)


@pytest.mark.slow
def test_a_bought_option_is_hedged_by_protection_on_its_price(risk):
    """Its CVA is its price times the expected loss, and a CDS's protection leg is that loss, discounted."""
    found, valued = rows(risk, "cds", "flat"), valuation()
    price = valued.run(PATHS).cva[1] / (0.6 * -np.expm1(-0.02 * 2))
    assert found.notional["2Y"] == pytest.approx(price * np.exp(0.025 * 1.5), rel=0.05)
    assert abs(found.notional[["1Y", "3Y"]]).max() < 0.1 * price


@pytest.mark.slow
def test_rate_risk_is_that_of_bumping_each_swap_quote(risk):
    found = rows(risk, "swap", "base")
    exact = [bumped("swaps", SWAPS, each).sum() for each in ("1Y", "3Y")]
    np.testing.assert_allclose(found.cva_per_bp[["1Y", "3Y"]], exact, atol=0.02 * exact[1])
    annuity = 365 / 360 / (1 + 0.02 * 365 / 360)
    assert found.notional["1Y"] * annuity * 1e-4 == pytest.approx(found.cva_per_bp["1Y"], rel=1e-6)


@pytest.mark.slow
def test_the_books_total_has_the_error_of_its_sum_by_path():
    """A bought and a sold forward in two sets have deltas that both rise with the spot, so noises add."""
    bought = sc.Forward("bought", expiry=0.5, strike=100, netting_set="a")
    trades = [bought, replace(bought, id="sold", quantity=-1, netting_set="b")]
    sets = [sc.NettingSet(id, sc.Credit(hazard=0.02, recovery=0.4)) for id in "ab"]
    scenario = sc.Scenario(FLAT, [0.5], market=sc.Market(rate=0.0), steps_per_year=4)
    risk = sc.cva_sensitivities(sc.Valuation(sc.Portfolio(trades, sets), scenario), 256, factors=["spot"])
    (total,) = risk.totals_of(["spot"]).itertuples()
    assert total.cva == pytest.approx(risk.delta.sum())
    assert total.cva_error == pytest.approx(risk.delta_error.sum(), rel=0.25)
    assert np.isnan(total.dva)
