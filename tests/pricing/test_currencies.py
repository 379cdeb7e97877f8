"""Swaps, FX trades and collateral in several currencies, against closed forms and QuantLib."""

import dataclasses
import datetime
import itertools

import numpy as np
import pytest
import xarray as xr
from scipy.stats import norm

import simcal as sc
from simcal.market.rates import quadrature

EUR, USD = sc.HullWhite(0.03, 0.01), sc.HullWhite(0.05, 0.012)
FIXED_RATES = sc.Market(spot=0.9, rate=0.03, dividend=0.04, currency="EUR", foreign="USD")
FX = dataclasses.replace(FIXED_RATES, rate_model=EUR, foreign_rate_model=USD)
CORRELATIONS = {("EUR", "USD"): 0.5, ("EUR", "FX"): 0.2, ("USD", "FX"): -0.3}
FLAT = sc.Heston(0.01, 1, 0.01, 0, 0)
REFERENCE = {
    "swap": (sc.Swap, {"fixings": 10, "fixed_rate": 0.03, "quantity": 1e6}),
    "fx_forward": (sc.Forward, {"strike": 0.81, "quantity": 1e6}),
    "xccy_swap": (
        sc.CrossCurrencySwap,
        {"fixed_rate": 0.03, "quantity": 9e5, "foreign": "USD", "fx_rate": 0.9, "exchange": "final"},
    ),
}
# Their EPE and ENE at 0 to 10 years, and their CVA, computed exactly (for the swap, by Jamshidian).
# ORE 1.8.17 on 65,536 paths is within 0.16% of each profile.
EXACT = {
    "swap": (
        [3868, 28656, 34761, 36331, 35202, 32173, 27695, 22060, 15471, 8079, 0],
        [0, 25228, 31762, 33747, 33022, 30384, 26286, 21019, 14787, 7743, 0],
        2678.49,
    ),
    "fx_forward": (
        [3225, 40532, 55512, 66239, 74639, 81481, 87170, 91958, 96021, 99490, 0],
        [0, 37307, 52287, 63013, 71414, 78256, 83945, 88733, 92796, 96265, 0],
        7518.01,
    ),
    "xccy_swap": (
        [3481, 44288, 56830, 64182, 68899, 72025, 74117, 75520, 76467, 77127, 0],
        [0, 49894, 70914, 86166, 98236, 108194, 116626, 123904, 130283, 135957, 0],
        6644.66,
    ),
}
SEASONED = {"start": -0.1, "current_rate": 0.02}
BOOK = [
    sc.Swap("swap", expiry=1.9, fixings=3, floating_fixings=9, fixed_rate=0.03, quantity=100, **SEASONED),
    sc.Swap(
        "ois", expiry=1.7, fixings=5, fixed_rate=0.04, quantity=-100, floating="overnight", currency="USD",
        payment_lag_days=5, amortisation=[1, 1, 0.5, 0.5, 0.2], **SEASONED,
    ),
    sc.CrossCurrencySwap("xccy", start=0.2, expiry=1.8, fixings=4, foreign="USD", fx_rate=0.9, quantity=9),
    sc.Leg("bond", expiry=1.6, fixed_rate=0.05, exchange="final", currency="USD", quantity=10),
    sc.TotalReturnSwap("trs", underlying="SPX", expiry=1.85, fixings=3, spread=0.01, quantity=5),
    sc.European("call", underlying="SPX", expiry=1.3, strike=100, option="call", quantity=0.05),
    sc.Forward(
        "ndf", underlying="FX", expiry=1.4, strike=0.9, currency="USD", payment_lag_days=200, quantity=9
    ),
    sc.Forward("paid", underlying="SPX", expiry=1, strike=0, premium=9, premium_date=0.7, quantity=0.1),
]  # fmt: skip
WORLD = {
    "market": {"FX": FX, "SPX": sc.Market(rate=0.04, dividend=0.02, currency="USD")},
    "driver_correlation": [[1, -0.5], [-0.5, 1]],
    "rate_correlation": CORRELATIONS,
    "steps_per_year": 12,
}
MODELS = {"FX": FLAT, "SPX": sc.Heston(0.04, 1, 0.04, 0, 0)}


def exposure(trades, times, paths, market=FX, collateral=None, **settings):
    """With each trade in a netting set of its own."""
    trades = [dataclasses.replace(trade, netting_set=trade.id) for trade in trades]
    sets = [sc.NettingSet(trade.id, sc.Credit(hazard=0.02, recovery=0.4), collateral) for trade in trades]
    correlations = CORRELATIONS if market.rate_model else None
    scenario = sc.Scenario(
        {"FX": FLAT}, times, market=market, steps_per_year=4, rate_correlation=correlations
    )
    return sc.Valuation(sc.Portfolio(trades, sets, **settings), scenario).run(paths)


def reference(name):
    kind, terms = REFERENCE[name]
    return kind(name, expiry=10, **terms)


@pytest.mark.slow
def test_profiles_match_the_exact_ones():
    found = exposure(map(reference, REFERENCE), np.arange(1, 11), 65536, integration="end-of-period")
    for i, name in enumerate(REFERENCE):
        epe, ene, cva = EXACT[name]
        for ours, wanted in ((found.epe[i], epe), (found.ene[i], ene)):
            np.testing.assert_allclose(ours, wanted, atol=0.005 * max(wanted))
        assert found.cva[i] == pytest.approx(cva, rel=0.003)


@pytest.mark.parametrize("floating", ["term", "overnight"])
def test_a_running_period_follows_the_path(floating):
    """One period from 4.3 to 5.3, seen at 5, is an option to exchange two lognormal amounts."""
    leg = sc.Swap("s", start=4.3, expiry=5.3, fixed_rate=0.03, floating=floating)
    found = exposure([leg], [5, 6], 32768, integration="end-of-period")
    times, weights = map(np.concatenate, zip(quadrature(0, 4.3, EUR), quadrature(4.3, 5, EUR), strict=True))
    vols = EUR.bond_vol(times, 5.3) - EUR.bond_vol(times, 4.3) * (times < 4.3)
    deviation = np.sqrt(weights @ (vols * ((times < 4.3) | (floating == "overnight"))) ** 2)
    received, paid = np.exp(-0.03 * 4.3), 1.03 * np.exp(-0.03 * 5.3)
    d = np.log(received / paid) / deviation + deviation / 2
    assert found.epe[0, 1] == pytest.approx(
        received * norm.cdf(d) - paid * norm.cdf(d - deviation), rel=0.004
    )


@pytest.mark.slow
def test_a_swap_between_resets_matches_quadrature():
    """In the measure of the bond to t, the states at the last reset s and at t are jointly normal."""
    times = np.array([0.5, 3.9, 9.6])
    found = exposure([reference("swap")], [*times, 10], 65536, integration="end-of-period").epe[0, 1:-1]
    normals = norm.ppf((np.arange(500) + 0.5) / 500)
    for t, s, ours in zip(times, np.floor(times), found, strict=True):
        early, kept, ends = EUR.state_variance(s), np.exp(-0.03 * (t - s)), np.arange(s + 1, 11)
        moves = np.sqrt(early) * normals[:, None]
        state = (kept * moves + np.sqrt(EUR.state_variance(t) - kept**2 * early) * normals).ravel()
        growth = np.exp(0.03 - EUR.log_bond_shift(s, s + 1, moves - early * EUR.loading(t - s))).repeat(500)
        bonds = np.exp(-0.03 * ends[:, None] + EUR.log_bond_shift(t, ends, state))
        value = 1e6 * (growth * bonds[0] - bonds[-1] - 0.03 * bonds.sum(axis=0))
        assert ours == pytest.approx(np.maximum(value, 0).mean(), rel=0.005)


@pytest.mark.slow
def test_every_trade_is_a_martingale_in_the_base_currency():
    shares = dataclasses.replace(WORLD["market"]["SPX"], cash_dividends={0.4: 3, 1.5: 4})
    for market, book in ((WORLD["market"], BOOK), (WORLD["market"] | {"SPX": shares}, BOOK[4:5])):
        scenario = sc.Scenario(MODELS, [0.5, 1, 1.5, 2], **WORLD | {"market": market})
        found = sc.Valuation(sc.Portfolio(book), scenario).run(16384)
        assert abs(found.drift).max() < 0.004
        assert not found.trade_value[:, -1].any()


def test_seasoned_swaps_match_quantlib():
    ql = pytest.importorskip("QuantLib")
    today, start = datetime.date(2025, 3, 12), datetime.date(2024, 1, 31)
    ql.Settings.instance().evaluationDate = ql.Date.from_date(today)
    curve = ql.YieldTermStructureHandle(ql.FlatForward(0, ql.NullCalendar(), 0.03, ql.Actual365Fixed()))
    fixed, floating = (sc.schedule(start, "5Y", every, calendar="TARGET") for every in ("1Y", "6M"))
    theirs = [ql.Schedule([ql.Date.from_date(day) for day in (start, *each)]) for each in (fixed, floating)]
    terms = "", ql.Period("6M"), 0, ql.EURCurrency(), ql.TARGET(), ql.ModifiedFollowing, False, ql.Actual360()
    term, overnight, growth = ql.IborIndex(*terms, curve), ql.Estr(curve), 1.0
    term.addFixing(theirs[1][2], 0.025, True)
    days = list(ql.TARGET().businessDayList(theirs[0][1], ql.Date.from_date(today)))
    for day, later in itertools.pairwise(days):
        overnight.addFixing(day, 0.027, True)
        growth *= 1 + 0.027 * (later - day) / 360
    bond_basis = ql.Thirty360(ql.Thirty360.BondBasis)
    swaps = [
        ql.VanillaSwap(
            ql.Swap.Payer, 1e6, theirs[0], 0.028, bond_basis, theirs[1], term, 0.001, ql.Actual360()
        ),
        ql.OvernightIndexedSwap(ql.Swap.Payer, 1e6, theirs[0], 0.028, ql.Actual360(), overnight, 0.001),
    ]
    for swap in swaps:
        swap.setPricingEngine(ql.DiscountingSwapEngine(curve))
    ours = sc.Swap(
        "a", start=start, expiry=fixed[-1], fixings=fixed, fixed_rate=0.028, spread=0.001, quantity=1e6
    )
    so_far = (growth - 1) * 360 / (days[-1] - days[0])
    trades = [
        dataclasses.replace(
            ours,
            day_count="30/360",
            floating_fixings=floating,
            floating_day_count="ACT/360",
            current_rate=0.025,
        ),
        dataclasses.replace(ours, id="b", day_count="ACT/360", floating="overnight", current_rate=so_far),
    ]
    scenario = sc.Scenario(FLAT, [1], market=sc.Market(rate=0.03, date=today))
    found = sc.Valuation(sc.Portfolio(trades), scenario).day0.value
    np.testing.assert_allclose(found, [swap.NPV() for swap in swaps], atol=1e-4)


def test_an_fx_option_is_worth_the_same_in_either_currency():
    home = sc.European("home", expiry=1, strike=0.9, option="put", premium=0.09, premium_date=0.5)
    abroad = dataclasses.replace(home, id="abroad", currency="USD", premium=0.09 / FIXED_RATES.forward(0.5))
    late = sc.European("late", expiry=1, strike=0.9, option="put", currency="USD", payment_lag_days=73)
    found = exposure([home, abroad, late], [0.75, 1.25], 512, FIXED_RATES)
    np.testing.assert_allclose(found.trade_value[1], found.trade_value[0], atol=1e-9)
    assert found.trade_value[2, 1] == pytest.approx(found.trade_value[0, 1] * np.exp(-0.04 * 0.2))


@pytest.mark.slow
def test_collateral_carries_the_fx_risk_of_its_currency():
    """A dollar deposit has no exposure against dollars. A euro one has a two-week FX option's."""
    deposits = [
        sc.Leg(name, expiry=2, fixed_rate=0, exchange="final", currency=name) for name in ("USD", "EUR")
    ]
    option = 2 * norm.cdf(0.05 * np.sqrt(14 / 365)) - 1
    for currency, risks in (("USD", [0, 1]), ("EUR", [1, 0])):
        found = exposure(deposits, [1, 2], 32768, FIXED_RATES, sc.Collateral(currency=currency, flows="paid"))
        wanted = option * found.trade_value[:, 0] * risks
        np.testing.assert_allclose(found.epe[:, 1], wanted, rtol=0.04, atol=1e-9)
        np.testing.assert_allclose(
            found.cva, 0.6 * -np.expm1(-0.04) * wanted, rtol=0.04, atol=0.06 * found.cva.max()
        )
    capped = sc.Collateral(currency="USD", threshold=0.25, margin_period_days=0)
    found = exposure(deposits[:1], [1, 2], 8192, FIXED_RATES, capped)
    assert found.epe[0, 1] == pytest.approx(0.25 * 0.9 * np.exp(-0.04), rel=1e-3)
    assert found.cva[0] == pytest.approx(0.6 * 0.25 * 0.9 * 0.02 * -np.expm1(-0.12) / 0.06, rel=2e-3)


@pytest.mark.slow
def test_stored_and_hosted_runs_agree_in_any_chunks(tmp_path):
    times, book = np.arange(0, 41) / 20, [*BOOK[2:4], sc.Swap("s", expiry=2, fixed_rate=0.03, quantity=100)]
    book += [sc.Leg("o", expiry=2, floating="overnight", currency="USD", quantity=100), BOOK[6]]
    terms = sc.NettingSet(
        "default",
        sc.Credit(hazard=0.02, recovery=0.4),
        sc.Collateral(currency="USD", margin_period_days=0, threshold=5),
    )
    portfolio = sc.Portfolio(book, [terms], integration="end-of-period")
    stored = sc.simulate(
        MODELS, times, 96, portfolio=portfolio, store=tmp_path / "run", keep="all", **WORLD
    ).compute()
    chunked = sc.simulate(MODELS, times, 96, portfolio=portfolio, chunk_size=37, **WORLD)
    xr.testing.assert_equal(chunked[["value", "cva", "bonds"]].compute(), stored[["value", "cva", "bonds"]])
    assert stored.attrs["currency"] == "EUR"
    given = stored[["spot", "implied_vol", "discount", "bonds", "accounts"]]
    given["fixings"] = stored.spot.interp(time=[1.4 + 200 / 365]).rename(time="fixing_time")

    def host(scenarios):
        return sc.evaluate(scenarios, portfolio=portfolio, market=WORLD["market"]).compute()

    hosted = host(given)
    np.testing.assert_allclose(hosted.value, stored.value, atol=0.03)  # bonds are interpolated between tenors
    np.testing.assert_allclose(hosted.cva, stored.cva, rtol=1e-3)
    for scenarios, message in (
        (given.drop_vars("accounts"), "USD has a rate model"),
        (given.drop_vars("discount"), "EUR has a rate model"),
        (given.sel(tenor=[0.5, 1]), "bonds reach 1"),
    ):
        with pytest.raises(sc.InputError, match=message):
            host(scenarios)


def test_swaps_come_from_files(tmp_path):
    (tmp_path / "book.csv").write_text(
        "id,type,start,expiry,fixings,floating fixings,fixed rate,qty,currency,day count,foreign,fx rate\n"
        "a,swap,2025-01-15,2027-01-15,every 1Y TARGET,every 6M TARGET,3%,1000000,usd,30/360,,\n"
        "b,cross currency swap,2025-01-15,2027-01-15,8,,,900000,EUR,act/360,USD,0.9\n"
    )
    swap, other = sc.read_portfolio(tmp_path / "book.csv").trades
    assert (swap.currency, swap.fixed_rate, swap.day_count, len(swap.floating_fixings)) == (
        "USD",
        0.03,
        "30/360",
        4,
    )
    assert (other.foreign, other.day_count, other.fixed_rate) == ("USD", "ACT/360", None)


@pytest.mark.parametrize(
    ("kind", "terms", "message"),
    [
        (sc.Leg, {"currency": "GBP"}, "trade 'x' is in GBP, which has no curve and no FX rate"),
        (sc.CrossCurrencySwap, {"foreign": "CHF", "fx_rate": 1}, "foreign leg of trade 'x' is in CHF"),
        (sc.CrossCurrencySwap, {"foreign": "EUR", "fx_rate": 1}, "both legs"),
        (sc.Leg, {"start": -0.25, "fixings": 2}, "1 unpaid period.*current_rate"),
        (sc.Leg, {"current_rate": [0.01, 0.02]}, "0 unpaid period"),
        (sc.TotalReturnSwap, {"start": -0.25, "fixings": 2, "current_rate": 0.01}, "past_fixings"),
        (sc.Leg, {"fixed_rate": 3}, "fixed_rate"),
        (sc.Leg, {"fixed_rate": 0.03, "spread": 0.01}, "no spread"),
        (sc.Leg, {"day_count": "30/360"}, "needs calendar dates"),
        (sc.Leg, {"underlying": "FX"}, "no underlying"),
        (
            sc.Swap,
            {"fixed_rate": 0, "fixings": 2, "floating_fixings": 3, "amortisation": [1, 0.5]},
            "both legs",
        ),
        (
            sc.Asian,
            {"strike": 1, "option": "put", "fixings": 2, "currency": "USD"},
            "only forwards and Europeans",
        ),
    ],
)
def test_bad_trades_name_their_cause(kind, terms, message):
    with pytest.raises(sc.InputError, match=message):
        exposure([kind("x", expiry=1, **terms)], [1], 16)


def test_a_currency_needs_a_stated_curve():
    market = sc.Market(spot=0.9, rate=0.03, currency="EUR", foreign="USD")
    with pytest.raises(sc.InputError, match="needs the curve of USD"):
        exposure([sc.Leg("x", expiry=1, currency="USD")], [1], 16, market)
