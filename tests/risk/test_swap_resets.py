"""A collateralised swap's risk steps down at each reset, wherever that falls among the dates."""

import itertools

import numpy as np
import pytest

import simcal as sc

REVERSION, VOL, RATE, HAZARD = 0.03, 0.008, 0.03, 0.02


def swap(expiry, periods, quantity=1.0):
    return sc.Swap(f"{expiry}", expiry=expiry, fixings=periods, fixed_rate=RATE, quantity=quantity)


def gaussian_cva(swaps, days):
    """The gain in a margin period is nearly normal, with the vols of the bonds that replicate the swaps."""
    edges = np.linspace(0, max(each.expiry for each in swaps), 4001)
    t, step = (edges[1:] + edges[:-1]) / 2, edges[1]
    vols = np.zeros_like(t)
    for each in swaps:
        for start, end in itertools.pairwise(np.linspace(0, each.expiry, each.fixings + 1)):
            first, last = (-VOL * np.expm1(-REVERSION * (u - t).clip(0)) / REVERSION for u in (start, end))
            floating = np.exp(-RATE * start) * np.where(t < start, first, last)
            vols += each.quantity * (floating - (1 + RATE * (end - start)) * np.exp(-RATE * end) * last)
    totals = np.append(0, np.cumsum(vols**2) * step)
    variances = np.interp(t + days / 365, edges, totals) - np.interp(t, edges, totals)
    return 0.6 * HAZARD * step * np.exp(-HAZARD * t) @ np.sqrt(variances / (2 * np.pi))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("swaps", "days"),
    [
        ([swap(1, 4)], 20),
        ([swap(0.5, 2)], 20),
        ([swap(1, 12)], 20),
        ([swap(1, 4), swap(1.6, 4, -0.4)], 10),
        ([swap(life, round(4 * life)) for life in np.linspace(0.43, 1.9, 15).tolist()], 10),
    ],
    ids=["quarterly", "one reset", "monthly", "hedged", "many"],
)
def test_cva_is_that_of_the_swaps_bonds(swaps, days):
    terms = sc.NettingSet(
        "default", sc.Credit(hazard=HAZARD, recovery=0.4), sc.Collateral(margin_period_days=days)
    )
    market = sc.Market(rate=RATE, rate_model=sc.HullWhite(REVERSION, VOL))
    scenario = sc.Scenario(
        sc.Heston(0.04, 1, 0.04, 0, 0), np.arange(1, 9) / 4, market=market, steps_per_year=12
    )
    found = sc.Valuation(sc.Portfolio(swaps, [terms]), scenario).run(32_768)
    assert found.cva[0] == pytest.approx(gaussian_cva(swaps, days), rel=0.012)
