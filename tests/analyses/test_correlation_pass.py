"""One turned market gives the sensitivities to all pairs' correlations."""

import math

import numpy as np
import pytest
from scipy.stats import norm

import simcal as sc
from simcal.analyses import factors
from simcal.analyses.correlation_pass import CorrelationPass, PassFollower, Turn
from simcal.analyses.lockstep import Lockstep
from simcal.analyses.shifted import Base
from simcal.analyses.shifts import PairShift
from simcal.simulation.plan import SERIAL
from simcal.simulation.simulated import ScenarioJob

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
@pytest.mark.parametrize("integration", [{"integration": "end-of-period"}, {}])
def test_the_pass_nets_as_a_run_does(integration):
    """A run that does not bridge between its dates does the very same sums."""
    terms = {
        "none": None,
        "threshold": sc.Collateral(threshold=3, own_threshold=1, haircut=0.1, independent_amount=0.5),
        "transfer": sc.Collateral(minimum_transfer=3, flows="paid"),
        "dollars": sc.Collateral(currency="USD", margin_period_days=20),
    }
    trades = [
        trade
        for id in terms
        for trade in (
            sc.European(id + "a", underlying="a", netting_set=id, expiry=0.5, strike=100, option="call"),
            sc.Forward(id + "b", underlying="b", netting_set=id, expiry=0.27, strike=100, quantity=-0.8),
        )
    ]
    euros, sets = (
        sc.Market(rate=0.03, currency="EUR"),
        [sc.NettingSet(id, BANK, x) for id, x in terms.items()],
    )
    markets = {"a": euros, "b": euros, "FX": sc.Market(0.9, 0.03, 0.04, currency="EUR", foreign="USD")}
    scenario = sc.Scenario(
        dict.fromkeys(markets, FLAT),
        [0.25, 0.5],
        market=markets,
        driver_correlation=np.eye(3),
        steps_per_year=25,
    )
    funding = sc.Funding(borrowing=0.01, lending=0.004)
    book = sc.Portfolio(trades, sets, own_credit=BANK, funding=funding, **integration)
    plan, paths = ScenarioJob(scenario, 512, None, book).plan, range(512)
    turned = CorrelationPass(Base(plan, scenario, scattered=False), [Turn(("a", "b"), 0.04, (1, 1))])
    lockstep = Lockstep(plan, [], paths)
    follower = PassFollower(turned, turned.source(), turned.variants([]), lockstep.base)
    lockstep.run(SERIAL, lambda: None, [follower])
    found, run = (
        follower.totals()[turned.corners[:, -1]],
        lockstep.base.arrays()["adjustments"].swapaxes(0, 1),
    )
    if integration:
        np.testing.assert_allclose(found, run, atol=1e-12)
    else:
        np.testing.assert_allclose(found[:, :2].mean(axis=-1), run[:, :2].mean(axis=-1), rtol=0.08)
