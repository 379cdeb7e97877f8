import numpy as np
import pytest

import simcal as sc

WORLD = sc.Heston(0.04, 1.5, 0.04, 0.6, -0.7)


def compared(seed):
    terms = sc.Credit(hazard=0.02, recovery=0.4), sc.Collateral()
    trades = [sc.European(n, underlying=n, expiry=1, strike=100, option="put", netting_set=n) for n in "ab"]
    book = sc.Portfolio(trades, [sc.NettingSet(name, *terms) for name in "ab"])
    markets = dict.fromkeys("ab", sc.Market(rate=0.02))
    scenario = sc.Scenario(
        dict.fromkeys("ab", WORLD), [0.5, 1], seed=seed, market=markets, correlation=np.eye(2)
    )
    timed = {"direct": sc.DirectNet(sc.Heston)} if seed == 0 else None
    return sc.compare(scenario, 250, {"frozen": sc.Frozen(sc.Heston)}, portfolio=book, timed_only=timed)


@pytest.mark.slow
def test_the_error_of_a_gap_is_its_scatter_over_seeds_with_two_underlyings():
    tables = [compared(seed) for seed in range(12)]
    first = tables[0]
    assert first.calibrator.values.tolist() == ["frozen", "direct", "scenario model"]
    assert first.total_cva.isnull().values.tolist() == [False, True, False]
    np.testing.assert_allclose(first.total_cva_gap[0], first.cva[0].sum() - first.cva[2].sum())
    gaps, errors = (
        [table[name][0].item() for table in tables] for name in ("total_cva_gap", "total_cva_gap_error")
    )
    assert 0.5 < np.std(gaps, ddof=1) / np.mean(errors) < 2
