"""Worked cases and identities of netting, collateral and the adjustments."""

import functools
import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import simcal as sc
from simcal.pricing.valuer import Flow
from simcal.risk.exposure.netting import Netting
from simcal.risk.exposure.summary import summarise
from simcal.risk.exposure.tally import Tally, Values
from simcal.risk.sums import added, as_float, exact_sum
from simcal.trades.trades import Trade

BANK, US = sc.Credit(hazard=0.05, recovery=0.4), sc.Credit(hazard=0.02, recovery=0.25)
EVERYTHING = {"own_credit": US, "funding": sc.Funding(borrowing=0.01, lending=0.004)}
TIMES = np.array([0, 0.5, 1, 2])


def margined(**terms):
    return sc.Collateral(**{"margin_period_days": 0} | terms)


def exposure(cube, collateral=None, times=TIMES, discount=1.0, **settings):
    trades = {f"t{i}": "set" for i in range(len(cube))}
    sets = [sc.NettingSet("set", BANK, collateral)]
    return sc.exposure_from_cube(cube, times, trades, sets, discount=discount, **settings)


def one_path(values, collateral=None, **settings):
    return exposure(np.array(values, float)[None, :, None], collateral, **settings)


def test_thresholds():
    found = one_path([3, 12, -4, -30], margined(threshold=10, own_threshold=5))
    assert_allclose(
        [found.epe[0], found.ene[0], found.collateral[0]], [[3, 10, 0, 0], [0, 0, 4, 5], [0, 2, 0, -25]]
    )


def test_calls_below_the_minimum_transfer_are_skipped():
    found = one_path([4, 10, 14, 7], margined(minimum_transfer=5))
    assert_allclose(
        [found.collateral[0], found.epe[0], found.ene[0]], [[0, 10, 10, 10], [4, 0, 4, 0], [0, 0, 0, 3]]
    )


def test_independent_amount():
    held, posted = (one_path([1, 5, 12, -3], margined(threshold=8, independent_amount=x)) for x in (4, -4))
    assert_allclose([held.epe[0], posted.epe[0]], [[0, 1, 4, 0], [5, 9, 12, 1]])


def test_thresholds_apply_to_amounts_that_are_not_discounted():
    found = one_path([20, 20, 20, 20], margined(threshold=10), discount=[1, 0.9, 0.8, 0.5])
    assert_allclose([found.epe[0], found.pfe[0], found.basel_ee[0]], [[10, 9, 8, 5], [10] * 4, [10] * 4])


@pytest.mark.parametrize(("flows", "expected"), [("withheld", 1), ("paid", 7)])
def test_a_flow_inside_the_margin_period(flows, expected):
    # We pay 6 three days after the default at 0.5, while the value goes from 2 to 9.
    terms = sc.NettingSet("default", collateral=sc.Collateral(margin_period_days=10, flows=flows))
    portfolio, times = sc.Portfolio([Trade("t", expiry=2)], [terms]), np.array([0, 0.5])
    netting = Netting(portfolio, times, times, np.ones(2))
    tally = Tally(netting, range(1))
    for time, value in ((0, 0), (10 / 365, 0), (0.5, 2)):
        tally.add(Values(time, 1.0, np.full((1, 1), value)))
    with pytest.raises(sc.InputError, match="still to come"):
        tally.sums()
    tally.add(Values(0.5 + 10 / 365, 1.0, np.full((1, 1), 9), [Flow(0, 0.5 + 3 / 365, np.array([-6.0]))]))
    assert_allclose(summarise(netting, tally.sums()).epe, [[0, expected]])


def test_cva_dva_and_fva_of_constant_exposures():
    times = np.linspace(0, 2, 201)
    found = exposure(np.tile([10.0, -6.0], (1, 201, 1)), times=times, **EVERYTHING)
    annuity = -math.expm1(-0.07 * 2) / 0.07
    expected = [0.6 * 5 * -math.expm1(-0.1), 0.75 * 3 * -math.expm1(-0.04), 0.05 * annuity, 0.012 * annuity]
    assert_allclose(np.ravel([found.cva, found.dva, found.fca, found.fba]), expected, rtol=1e-6)
    assert_allclose(found.fva, 0.038 * annuity, rtol=1e-6)
    assert_allclose(found.errors["cva"], found.cva)  # one path has twice the mean, the other nothing


def test_end_of_period_cva_is_ores_sum():
    found = one_path([1, 2, 5, 3], integration="end-of-period")
    assert_allclose(found.cva, 0.6 * -np.diff(BANK.survival(TIMES)) @ [2, 5, 3])
    assert np.isnan([found.dva, found.fva, found.trade_dva]).all()


def test_basel_measures():
    found = one_path([1, 4, 2, 3, 9], times=[0, 0.25, 0.5, 1, 2])
    assert_allclose(found.basel_eee, [[1, 4, 4, 4, 9]])
    assert_allclose([found.basel_epe, found.basel_eepe], [[3], [4]])


@pytest.mark.slow
def test_standard_errors_match_the_spread_between_runs():
    cubes = np.random.default_rng(1).standard_normal((300, 1, 2, 2000))
    runs = [exposure(cube, times=[0, 1]) for cube in cubes]
    for name in ("epe", "pfe", "cva"):
        spread = np.std([getattr(run, name).ravel()[-1] for run in runs])
        assert np.mean([run.errors[name].ravel()[-1] for run in runs]) == pytest.approx(spread, rel=0.12)


def test_the_dataset_says_what_is_discounted():
    data = one_path([1, 2, 3, 4]).to_dataset()
    assert [data[name].discounted for name in ("epe", "epe_error", "pfe", "cva")] == [
        "yes",
        "yes",
        "no",
        "yes",
    ]
    assert data.epe.sel(netting_set="set", time=1) == 3


def test_bad_cubes_are_refused():
    for arguments, message in (
        ({"discount": None}, "XVA needs `discount`"),
        ({"times": [1, 2, 3, 4]}, "start at 0"),
        ({"times": [0, 1]}, "must be shaped"),
        ({"collateral": sc.Collateral()}, "lacks the close-out dates"),
    ):
        with pytest.raises(sc.InputError, match=message):
            one_path([1, 2, 3, 4], **arguments)
    with pytest.raises(sc.InputError, match="finite"):
        one_path([1, np.nan, 3, 4])


cubes = st.builds(
    lambda seed, trades: 10 * np.random.default_rng(seed).standard_normal((trades, 4, 50)),
    st.integers(0, 2**32),
    st.integers(1, 12),
)
amounts = st.floats(0, 20)
agreements = st.builds(
    margined,
    threshold=amounts,
    own_threshold=amounts,
    minimum_transfer=amounts,
    independent_amount=st.floats(-9, 9),
)


@given(cubes, st.none() | agreements)
def test_identities(cube, terms):
    found = exposure(cube, terms, **EVERYTHING)
    assert_allclose(found.epe - found.ene + found.collateral, [cube.sum(0).mean(1)], atol=1e-10)
    for name in ("epe", "ene", "cva", "dva", "fva"):
        assert_allclose(getattr(found, f"trade_{name}").sum(0), getattr(found, name)[0], atol=1e-10)


@given(cubes, agreements)
def test_the_counterparty_sees_the_mirror_image(cube, terms):
    mirrored = margined(
        threshold=terms.own_threshold,
        own_threshold=terms.threshold,
        minimum_transfer=terms.minimum_transfer,
        independent_amount=-terms.independent_amount,
    )
    ours, theirs = exposure(cube, terms), exposure(-cube, mirrored, own_credit=BANK)
    assert_allclose([*ours.epe[0], *ours.cva], [*theirs.ene[0], *theirs.dva], atol=1e-12)


@given(cubes, amounts, amounts)
def test_netting_and_collateral_only_reduce_exposure(cube, threshold, minimum):
    apart = sc.exposure_from_cube(cube, TIMES, {str(i): str(i) for i in range(len(cube))})
    netted = exposure(cube)
    assert (netted.epe <= apart.epe.sum(0) + 1e-12).all()
    assert (exposure(cube, margined(threshold=threshold)).epe <= netted.epe + 1e-12).all()
    assert (
        exposure(cube, margined(threshold=threshold, minimum_transfer=minimum)).pfe.max()
        <= threshold + minimum + 1e-12
    )
    assert_array_equal(exposure(cube, margined(threshold=math.inf)).cva, netted.cva)
    assert exposure(cube, margined()).cva == pytest.approx(0, abs=1e-12)


@given(cubes)
def test_a_trades_share_is_its_marginal_cva(cube):
    grown = cube.copy()
    grown[0] *= 1 + 1e-7
    assert exposure(cube).trade_cva[0] == pytest.approx(
        (exposure(grown).cva - exposure(cube).cva)[0] / 1e-7, abs=1e-6
    )


@given(cubes, agreements, st.lists(st.integers(1, 49), max_size=5), st.randoms())
def test_blocks_merge_to_the_same_bits_in_any_order(cube, terms, cuts, random):
    whole = exposure(cube, terms, **EVERYTHING)
    trades = [Trade(id, expiry=3, netting_set="set") for id in whole.trade]
    portfolio, parts = sc.Portfolio(trades, [sc.NettingSet("set", BANK, terms)], **EVERYTHING), []
    netting = Netting(portfolio, TIMES, TIMES, np.ones(4), knows_flows=False)
    for start, stop in itertools.pairwise(sorted({0, 1, *cuts, 50})):
        tally = Tally(netting, range(start, stop), 50)
        for i, time in enumerate(TIMES):
            tally.add(Values(time, 1.0, cube[:, i, start:stop]))
        parts.append(tally.sums())
    random.shuffle(parts)
    assert (
        summarise(netting, functools.reduce(operator.add, parts)).to_dataset().identical(whole.to_dataset())
    )


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=50), st.randoms())
def test_sums_are_as_good_as_their_largest_term_and_the_same_in_any_order(numbers, random):
    total = exact_sum(np.array(numbers))
    assert abs(as_float(total) - math.fsum(numbers)) <= 2**-52 * sum(map(abs, numbers)) + 1e-280
    random.shuffle(numbers)
    assert_array_equal(functools.reduce(added, (exact_sum(np.array([x])) for x in numbers)), total)
