"""Peak PFE by tenor bucket and by counterparty, against runs in which every day is an output date."""

import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simcal as sc

FLAT, TODAY = sc.Heston(0.04, 1, 0.04, 0, 0), datetime.date(2027, 3, 1)
MARKET, DAYS = sc.Market(rate=0.03, date=TODAY), np.arange(1, 367)
BUCKETS, ENDS = ["3D", "1M", "100D", "6M", "1Y"], [3, 31, 100, 184, 366]
GROUP = sc.Counterparty("Group", limits={"6M": 200, "1Y": 40})
BANK, FUND = sc.Counterparty("Bank", GROUP), sc.Counterparty("Fund", GROUP, {1: 1000})
TRADES = [
    sc.Forward("long", expiry=350 / 365, strike=100, netting_set="plain"),
    sc.Forward("short", expiry=130 / 365, strike=95, quantity=4, netting_set="plain"),
    sc.European("put", expiry=160 / 365, strike=100, option="put", quantity=5, netting_set="other"),
    sc.Digital("digital", expiry=75 / 365, strike=100, option="call", quantity=60, netting_set="margined"),
    sc.European("call", expiry=250 / 365, strike=100, option="call", quantity=3, netting_set="margined"),
    sc.Forward("hedged", expiry=300 / 365, strike=100, quantity=4, netting_set="threshold"),
]
SETS = [
    sc.NettingSet("plain", BANK),
    sc.NettingSet("other", BANK),
    sc.NettingSet("margined", FUND, sc.Collateral()),
    sc.NettingSet("threshold", FUND, sc.Collateral(threshold=10, margin_period_days=7)),
]


def run(times, paths, trades=TRADES, sets=SETS, **settings):
    book = sc.Portfolio(trades, sets, **settings)
    return sc.Valuation(book, sc.Scenario(FLAT, times, market=MARKET)).run(paths)


@pytest.mark.slow
def test_each_buckets_peak_is_that_of_a_daily_run():
    sparse = run([0.5, 366 / 365], 8192, pfe_buckets=BUCKETS, pfe_quantiles=[0.9, 0.975])
    daily = run(DAYS / 365, 8192)
    assert sparse.labels["counterparty"][1] == ["Group", "Bank", "Fund"]
    for level in ("", "counterparty_"):
        peaks, profile = getattr(sparse, f"{level}bucket_pfe"), getattr(daily, f"{level}pfe")
        exact = [profile[:, a : b + 1].max(axis=1) for a, b in zip([0, *ENDS], ENDS, strict=False)]
        np.testing.assert_allclose(peaks, np.transpose(exact), rtol=0.05)
        np.testing.assert_array_equal(peaks.max(axis=1), getattr(sparse, f"{level}peak_pfe"))
        by_quantile = getattr(sparse, f"{level}bucket_pfe_by_quantile")
        np.testing.assert_array_equal(by_quantile[..., 1], peaks)
        assert (by_quantile[..., 0] < peaks)[peaks > 0].all()
    assert sparse.bucket_pfe[0, 3] > 3 * sparse.pfe[0].max()
    assert sparse.bucket_pfe_date[0, 3] == np.datetime64(TODAY) + 130
    assert np.isnat(sparse.bucket_pfe_date[1, 4])
    np.testing.assert_array_equal(sparse.limit[0], [200, 200, 200, 200, 40])
    np.testing.assert_array_equal(sparse.limit_usage[0], sparse.counterparty_bucket_pfe[0] / sparse.limit[0])
    assert np.isnan(sparse.limit_usage[1]).all()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.lists(st.sampled_from([GROUP, BANK, FUND]), min_size=4, max_size=4))
def test_a_parents_pfe_is_that_of_its_sets_exposures_added_by_path(seed, firms):
    values = np.random.default_rng(seed).normal(size=(4, 3, 41))
    sets = [sc.NettingSet(str(i), firm) for i, firm in enumerate(firms)]
    found = sc.exposure_from_cube(values, [0, 0.5, 1], {f"t{i}": str(i) for i in range(4)}, sets).to_dataset()
    for firm in {GROUP, *firms}:
        exposure = np.maximum(values, 0)[[firm in each.lineage for each in firms]].sum(axis=0)
        pfe = found.counterparty_pfe.sel(counterparty=firm.name)
        np.testing.assert_allclose(pfe, np.quantile(exposure, 0.975, axis=1), rtol=1e-12)


@pytest.mark.slow
def test_that_holds_with_collateral_and_has_the_same_bits_in_any_blocks():
    times, book = np.array([0.1, 0.3]), sc.Portfolio(TRADES, SETS, pfe_buckets=[0.2])
    whole, parts = (
        sc.exposure_of(sc.simulate(FLAT, times, 41, market=MARKET, portfolio=book, chunk_size=size))
        for size in (41, 8)
    )
    assert whole.identical(parts)
    valuation = sc.Valuation(book, sc.Scenario(FLAT, times, market=MARKET))
    block = valuation.block(41)
    dates = {round(365 * step.time, 3): block.step(step) for step in valuation.scenario.steps(41)}
    now, week, fortnight = (dates[36.5 + days] for days in (0, 7, 14))
    margined = fortnight.values[3:5].sum(axis=0) * fortnight.discount / now.discount - now.values[3:5].sum(
        axis=0
    )
    threshold = week.values[5] * week.discount / now.discount - SETS[3].collateral.required(now.values[5])
    total = np.maximum([now.values[:2].sum(axis=0), now.values[2], margined, threshold], 0).sum(axis=0)
    assert whole.counterparty_pfe.sel(counterparty="Group")[1] == pytest.approx(np.quantile(total, 0.975))
    assert whole.date.values[1] == np.datetime64("2027-04-06")


def test_buckets_change_no_other_figure():
    plain, found = (
        run([0.5, 1], 64, TRADES[:2], [sc.NettingSet("plain")], **more).to_dataset()
        for more in ({}, {"pfe_buckets": [0.3, "2027-12-01"], "pfe_quantiles": 0.5})
    )
    assert found.bucket.values.tolist() == ["0.3Y", "2027-12-01", "later"]
    assert found[list(plain)].identical(plain)


def test_no_limit_is_passed_in_silence():
    def usage(limits, horizon, **more):
        sets = [sc.NettingSet("plain", sc.Counterparty("Bank", limits=limits))]
        found = run([horizon], 64, TRADES[:1], sets, **more).to_dataset()
        return found.limit_usage[0].to_series().to_dict()

    assert usage({"6M": 100}, 1)["later"] == np.inf
    assert 0 < usage({"6M": 100, "later": 100}, 1)["later"] == usage(100, 1)["later"] < 1
    assert list(usage({"1Y": 100}, 1, pfe_buckets=[1])) == ["1Y"]
    short = usage({"3M": 100, "9M": 100, "1Y": 100, "2Y": 100}, 0.5)
    assert 0 < short["3M"] < 1
    assert np.isnan([short["9M"], short["1Y"]]).all()
    assert short["2Y"] == 0
    assert usage({"1Y": 1}, 0.5)["1Y"] > 1


def test_bad_counterparties_are_refused():
    for terms, message in [
        ({"parent": "Group"}, "must be a Counterparty"),
        ({"limits": {"soon": 1}}, "a tenor such as"),
        ({"limits": {"1Y": -1}}, "at least 0"),
        ({"limits": [1, 2]}, "by tenor"),
        ({"parent": GROUP, "shares_threshold": False}, "to 'Group'"),
    ]:
        with pytest.raises(sc.InputError, match=message):
            sc.Counterparty("Bank", **terms)
    with pytest.raises(sc.InputError, match="two counterparties are named 'Bank'"):
        sc.Portfolio(TRADES[:3], [SETS[0], sc.NettingSet("other", sc.Counterparty("Bank"))])
    with pytest.raises(sc.InputError, match="two limits up to"):
        run([1], 2, TRADES[:1], [sc.NettingSet("plain", sc.Counterparty("Bank", limits={"12M": 1, "1Y": 2}))])
