"""Contracts after their underlying has jumped at the counterparty's default, far from any node of the run."""

import dataclasses

import pytest

import simcal as sc

NOTE = {"fixings": 3, "coupon": 0.02, "protection_level": 0.7, "quantity": 100}
TRADES = [
    sc.Asian("Asian", expiry=1, fixings=12, strike=100, option="put"),
    sc.VarianceSwap("daily variance", expiry=1, fixings=126, strike=0.2, cap=0.6, quantity=100),
    sc.Cliquet("cliquet", expiry=1, fixings=5, local_floor=-0.1, local_cap=0.05, quantity=-100),
    sc.Autocallable("note", expiry=1, knock_in=[0.1, 0.3, 0.5, 0.7, 0.9], **NOTE),
]


def cva(jump, pricing):
    trades = [dataclasses.replace(each, netting_set=each.id) for each in TRADES]
    sets = [sc.NettingSet(each.id, sc.Credit(hazard=0.02, recovery=0.4, jump=jump)) for each in TRADES]
    book = sc.Portfolio(trades, sets, pricing=pricing, integration="end-of-period")
    scenario = sc.Scenario(
        sc.Heston(0.04, 1.5, 0.04, 0.4, -0.7), [0.25, 0.75, 1], market=sc.Market(rate=0.03)
    )
    return sc.Valuation(book, scenario).run(32).cva


@pytest.mark.slow
def test_regressions_hold_after_the_jump_as_nested_monte_carlo_does():
    nested = cva(-0.6, sc.Pricing(pilot_paths=0, inner_paths=512))
    assert nested.min() > 0
    assert cva(-0.6, sc.Pricing(pilot_paths=512)) == pytest.approx(nested, rel=0.015)
