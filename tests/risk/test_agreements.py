"""Margin terms against a simulation by brute force, in which every day is a default date."""

import numpy as np
import pytest
from scipy.stats import norm, qmc

import simcal as sc

VOL, RATE, DAYS, PERIOD = 0.2, 0.03, 365, 14
FLAT, MARKET = sc.Heston(VOL**2, 1, VOL**2, 0, 0), sc.Market(rate=RATE)
BANK, OURS = sc.Credit(hazard=0.02, recovery=0.4), sc.Credit(hazard=0.01, recovery=0.4)
FUNDING = sc.Funding(borrowing=0.01, lending=0)
TIMES = np.arange(DAYS + PERIOD + 1) / 365
FORWARD = sc.Forward("f", expiry=1, strike=100)


@pytest.fixture(scope="module")
def spots():
    """(day, path). The first numbers of each quasi-random point set the coarsest moves."""
    draws = norm.ppf(qmc.Sobol(len(TIMES) - 1, seed=1).random(2**14)).T
    variances, directions = np.linalg.eigh(np.minimum.outer(TIMES[1:], TIMES[1:]))
    motion = np.pad((directions * np.sqrt(variances))[:, ::-1] @ draws, [(1, 0), (0, 0)])
    return 100 * np.exp((RATE - VOL**2 / 2) * TIMES[:, None] + VOL * motion)


def forward_gains(spots, days=DAYS):
    """Return a forward's discounted value, which stays at its payment once that is made."""
    days_until = np.minimum(np.arange(len(TIMES)), days)
    return spots[days_until] * np.exp(-RATE * TIMES[days_until, None]) - 100 * np.exp(-RATE * days / 365)


def integral(by_day, hazard=0.0):
    """Integrate the mean of (day, path) x survival, from day 0 to its last day, by the trapezoid rule."""
    return np.trapezoid(by_day.mean(axis=1) * np.exp(-hazard * TIMES[: len(by_day)]), dx=1 / 365)


def run(sets, trades=(FORWARD,), paths=8192, times=(0.5, 1), **settings):
    book = sc.Portfolio(trades, sets, funding=FUNDING, **settings)
    return sc.Valuation(book, sc.Scenario(FLAT, times, market=MARKET)).run(paths)


def margined(id="default", counterparty=BANK, **margin):
    return sc.NettingSet(id, counterparty, sc.Collateral(initial_margin=sc.VarMargin(**margin)))


def forward_margins(spots):
    """Return the margin received and posted on each day for a whole margin period, before any threshold."""
    sizes = VOL * np.sqrt(PERIOD / 365)
    return [
        spots[: DAYS + 1] * abs(np.expm1(side * norm.ppf(0.99) * sizes - sizes**2 / 2)) for side in (1, -1)
    ]


def cva_and_mva(spots, received, posted):
    gains, discounts = forward_gains(spots), np.exp(-RATE * TIMES[: DAYS + 1, None])
    exposure = np.maximum(gains[PERIOD:] - gains[:-PERIOD] - received * discounts, 0)
    return 0.6 * 0.02 * integral(exposure, 0.02), 0.01 * integral(posted * discounts, 0.02)


@pytest.mark.slow
def test_under_its_threshold_a_set_has_the_figures_of_no_initial_margin():
    found = run([margined(threshold=1000)], paths=64)
    plain = run([sc.NettingSet("default", BANK, sc.Collateral())], paths=64)
    for name in ("cva", "fva", "epe", "pfe", "peak_pfe", "basel_eepe", "initial_margin", "collateral"):
        np.testing.assert_array_equal(getattr(found, name), getattr(plain, name))
    assert found.mva == 0


@pytest.mark.slow
def test_above_its_threshold_a_set_exchanges_the_rest(spots):
    found = run([margined(threshold=8)], paths=4096)
    exact = cva_and_mva(spots, *(np.maximum(each - 8, 0) for each in forward_margins(spots)))
    np.testing.assert_allclose([found.cva[0], found.mva[0]], exact, rtol=0.02)


@pytest.mark.slow
def test_a_threshold_is_in_the_collaterals_currency():
    market = sc.Market(spot=2, rate=0.03, dividend=0.03, currency="USD", foreign="EUR")
    margins = []
    for threshold in (0, 5):
        terms = sc.Collateral(currency="EUR", initial_margin=sc.VarMargin(threshold=threshold))
        trade = sc.Forward("f", expiry=1, strike=2, quantity=100)
        book = sc.Portfolio([trade], [sc.NettingSet("default", None, terms)], integration="end-of-period")
        margins.append(sc.Valuation(book, sc.Scenario(FLAT, [1], market=market)).run(2).initial_margin[0, 0])
    assert margins[0] - margins[1] == pytest.approx(10)


@pytest.mark.slow
def test_a_group_shares_its_threshold():
    sizes = {"a": 1, "b": 3}
    trades = [
        sc.Forward(id, expiry=1, strike=100, quantity=size, netting_set=id) for id, size in sizes.items()
    ]

    def figures(**terms):
        group = sc.Counterparty("Group", **terms)
        sets = [margined(id, sc.Counterparty(id, group, credit=BANK), threshold=24) for id in sizes]
        found = run(sets, trades, paths=64)
        return np.array([found.cva, found.mva])

    def alone(threshold):
        found = run([margined(threshold=threshold)], paths=64)
        return np.array([found.cva[0], found.mva[0]])

    np.testing.assert_allclose(figures(), np.outer(alone(24 / 4), [1, 3]), rtol=1e-5)
    np.testing.assert_allclose(figures(shares_threshold=False).T, [alone(24), 3 * alone(24 / 3)], rtol=1e-5)


def test_a_groups_sets_must_agree_on_its_threshold():
    bank, trades = (
        sc.Counterparty("Bank"),
        [sc.Forward(id, expiry=1, strike=100, netting_set=id) for id in "ab"],
    )
    with pytest.raises(sc.InputError, match=r"'a' and 'b' share .* shares_threshold=False"):
        run([margined("a", bank, threshold=1), margined("b", bank, threshold=2)], trades)


def two_forwards(spots):
    """Return two trades, and by day their discounted gain and their discounted value."""
    trades = [FORWARD, sc.Forward("short", expiry=200 / 365, strike=80, quantity=2)]
    short = 2 * (forward_gains(spots, 200) + 20 * np.exp(-RATE * 200 / 365))
    gains = forward_gains(spots) + short
    return trades, gains, gains - short * (np.arange(len(TIMES)) >= 200)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "haircut", "own_haircut"), [(0, 0.08, 0.15), (10, 0.2, 0.04)])
def test_haircuts_and_spreads(spots, threshold, haircut, own_haircut):
    terms = {"haircut": haircut, "own_haircut": own_haircut, "spread": 0.002, "own_spread": -0.001}
    trades, gains, values = two_forwards(spots)
    sets = [sc.NettingSet("default", BANK, sc.Collateral(threshold=threshold, **terms))]
    found = run(sets, trades, own_credit=OURS)
    limits = threshold * np.exp(-RATE * TIMES[:, None])
    held = np.maximum(values - limits, 0) / (1 - haircut) + np.minimum(values + limits, 0) / (1 - own_haircut)
    exposure = gains[PERIOD:] - (gains - values + held)[:-PERIOD]
    exact = [
        0.6 * 0.02 * integral(np.maximum(exposure, 0), 0.02),
        0.6 * 0.01 * integral(np.maximum(-exposure, 0), 0.01),
        integral((held * np.where(held > 0, 0.002, -0.001))[:-PERIOD], 0.03),
    ]
    np.testing.assert_allclose([found.cva[0], found.dva[0], found.colva[0]], exact, rtol=0.02)
    assert found.total_colva == found.colva[0]
    assert found.trade_cva.sum() == pytest.approx(found.cva[0])


@pytest.mark.parametrize(("integration", "years"), [("trapezoid", 0.8), ("end-of-period", 0.5)])
def test_full_collateral_on_a_martingale_costs_its_value_times_the_spread(integration, years):
    terms = sc.Collateral(spread=0.002, independent_amount=0)
    trade = sc.Forward("f", expiry=0.8, strike=50)
    found = run([sc.NettingSet("default", None, terms)], [trade], 1024, integration=integration)
    assert found.colva[0] == pytest.approx(0.002 * years * (100 - 50 * np.exp(-0.8 * RATE)), rel=0.003)
    assert run([sc.NettingSet("default", None, sc.Collateral())], paths=2).colva is None


@pytest.mark.slow
@pytest.mark.parametrize("days", [100, 195, 300])
@pytest.mark.parametrize("margined", [False, True])
def test_exposure_ends_on_a_break_date(spots, days, margined):
    trades, gains, values = two_forwards(spots)
    terms = sc.Collateral(spread=0.002) if margined else None
    found = run([sc.NettingSet("default", BANK, terms, break_date=days / 365)], trades)
    exposure = np.maximum(gains[PERIOD:] - gains[:-PERIOD] if margined else values, 0)[: days + 1]
    pfe = np.quantile(exposure * np.exp(RATE * TIMES[: days + 1, None]), 0.975, axis=1)
    assert found.cva[0] == pytest.approx(0.6 * 0.02 * integral(exposure, 0.02), rel=0.02)
    assert found.peak_pfe[0] == pytest.approx(pfe.max(), rel=0.05)
    for name in ("epe", "ene", "pfe", "collateral"):
        assert not getattr(found, name)[0, found.time > days / 365].any()
    if margined:
        assert found.colva[0] == pytest.approx(0.002 * integral(values[: days + 1], 0.02), rel=0.02)


@pytest.mark.slow
def test_a_break_ends_initial_margin_and_the_horizon_need_only_reach_it(spots):
    terms = sc.Collateral(initial_margin=sc.VarMargin())
    found = run([sc.NettingSet("default", BANK, terms, break_date=146 / 365)], times=[0.25, 0.5], paths=256)
    posted = (forward_margins(spots)[1] * np.exp(-RATE * TIMES[: DAYS + 1, None]))[:147]
    assert found.mva[0] == pytest.approx(0.01 * integral(posted, 0.02), rel=0.02)
    assert found.initial_margin[0, 1] > 0 == found.initial_margin[0, 2]


def test_bad_terms_are_refused():
    for terms, message in (({"haircut": 2}, "0.02 is 2%"), ({"own_spread": 10}, "10 bp")):
        with pytest.raises(sc.InputError, match=message):
            sc.Collateral(**terms)
    with pytest.raises(sc.InputError, match="threshold"):
        sc.VarMargin(threshold=-1)
    with pytest.raises(sc.InputError, match="has passed"):
        sc.NettingSet("a", break_date=-1)
    with pytest.raises(sc.InputError, match="needs day 0"):
        run([sc.NettingSet("default", break_date="2030-01-01")])
