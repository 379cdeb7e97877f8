"""One turned market gives the sensitivities to all pairs' correlations."""

import math

import numpy as np
import pytest
from scipy.stats import norm

import simcal as sc
from simcal.analyses import factors
from simcal.analyses.shifts import PairShift

BANK, FLAT = sc.Credit(hazard=0.02, recovery=0.4), sc.Heston(0.04, 1, 0.04, 0, 0)
CALM = sc.Heston(0.0025, 1, 0.0025, 0, 0)


def correlations(trades, sets, scenario, paths):
    book = sc.Portfolio(trades, sets, own_credit=BANK)
    found = sc.cva_sensitivities(sc.Valuation(book, scenario), paths, factors=())
    return found.table_of(["correlation"]).set_index(["netting_set", "name"])


@pytest.mark.slow
def test_each_pair_counts_by_its_share_of_a_sets_variance(monkeypatch):
    """At low vols the value of forwards is normal, so exposure is proportional to its deviation."""
    sizes = dict(zip("abcde", (1.0, -1.0, 0.8, -1.2, 0.6), strict=True))
    sets = [sc.NettingSet("plain", BANK), sc.NettingSet("margined", BANK, sc.Collateral())]
    trades = [
        sc.Forward(each.id + x, underlying=x, netting_set=each.id, expiry=0.5, strike=100, quantity=size)
        for each in sets
        for x, size in sizes.items()
    ]
    market, matrix = sc.Market(rate=0.0), 0.3 + 0.7 * np.eye(5)
    scenario = sc.Scenario(
        dict.fromkeys(sizes, CALM), [0.5], market=market, driver_correlation=matrix, steps_per_year=12
    )
    monkeypatch.delattr(PairShift, "reach")  # no pair gets a run of its own
    table = correlations(trades, sets, scenario, 8192)
    held = np.array(list(sizes.values()))
    cvas = sc.Valuation(sc.Portfolio(trades, sets), scenario).run(4096).cva
    for each, cva in zip(sets, cvas, strict=True):
        own = table.loc[each.id]
        exact = (
            np.array([sizes[name[0]] * sizes[name[2]] for name in own.index]) * cva / (held @ matrix @ held)
        )
        for found in (own.cva, own.dva):
            assert len(found) == 10
            np.testing.assert_allclose(found, exact, rtol=0.15)
            assert found @ exact / (exact @ exact) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_the_pass_reaches_a_regressed_basket(monkeypatch):
    """The worse of two shares is the first, less Margrabe's option to exchange it for the second."""
    monkeypatch.setattr(factors, "_PAIRS_PER_NAME", 0)
    worst = sc.European("worst", underlying=["a", "b"], basket="worst", expiry=1, strike=0.01, option="call")
    scenario = sc.Scenario(
        dict.fromkeys("ab", FLAT),
        [1],
        market=sc.Market(rate=0.0),
        driver_correlation=0.5 + 0.5 * np.eye(2),
        steps_per_year=12,
    )
    row = correlations([worst], [sc.NettingSet("default", BANK)], scenario, 4096).iloc[0]
    assert row.cva == pytest.approx(0.6 * -math.expm1(-0.02) * norm.pdf(0.1) * 0.04 / 0.2, rel=0.05)


@pytest.mark.slow
def test_the_pass_agrees_with_bumps_at_thresholds_and_calls(monkeypatch):
    terms = {
        "threshold": sc.Collateral(threshold=5),
        "transfer": sc.Collateral(minimum_transfer=2),
        "no": None,
    }
    trades = [
        trade
        for id in terms
        for trade in (
            sc.European(id + "a", underlying="a", netting_set=id, expiry=0.5, strike=100, option="call"),
            sc.Forward(id + "b", underlying="b", netting_set=id, expiry=0.4, strike=100, quantity=-0.8),
        )
    ]
    sets = [sc.NettingSet(id, BANK, each) for id, each in terms.items()]
    world = dict.fromkeys("ab", sc.Heston(0.04, 1.5, 0.05, 0.6, -0.7))
    scenario = sc.Scenario(
        world, [0.5], market=sc.Market(rate=0.03), correlation=0.3 + 0.7 * np.eye(2), steps_per_year=25
    )
    bumped = correlations(trades, sets, scenario, 4096)
    monkeypatch.setattr(factors, "_PAIRS_PER_NAME", 0)
    turned = correlations(trades, sets, scenario, 4096)
    for name in ("cva", "dva"):
        joint = np.hypot(bumped[name + "_error"], turned[name + "_error"])
        assert (abs(turned[name] - bumped[name]) < 3 * joint).all()
        # Collateral changes these figures by far more than that.
        assert (abs(bumped[name] - bumped[name].loc["no"].item()) > 6 * joint).drop("no").all()
    assert not turned.cva.equals(bumped.cva)
