"""VarMargin against closed forms, and against the changes that the run's own paths then have."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.stats import norm

import simcal as sc
from simcal.pricing.regression import contract_state

FLAT, MARKET = sc.Heston(0.04, 1, 0.04, 0, 0), sc.Market(rate=0.03)
# Near a flat surface the check sends many nodes to the solver, which is slow and not under test.
UNCHECKED_NET = sc.DirectNet(sc.Heston, check=False)
ROUGH = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1)
RATES = sc.HullWhite(reversion=0.03, vol=0.01)
BANK, FUNDING = sc.Credit(hazard=0.02, recovery=0.4), sc.Funding(borrowing=0.01, lending=0)
MARGINED, PERIOD = sc.Collateral(initial_margin=sc.VarMargin(quantile=0.99)), 14 / 365
SMALL = sc.Pricing(pilot_paths=256, inner_paths=32, inner_steps_per_year=12)
NOTE = sc.Autocallable("note", expiry=1.5, fixings=3, coupon=0.04, protection_level=0.7, quantity=100)


def book_of(*sets, terms=MARGINED, **settings):
    trades = [dataclasses.replace(each, netting_set=str(i)) for i, own in enumerate(sets) for each in own]
    netting_sets = [sc.NettingSet(str(i), None, terms) for i in range(len(sets))]
    return sc.Portfolio(trades, netting_sets, integration="end-of-period", **settings)


def dates_of(valuation, paths):
    block = valuation.block(paths)
    return [block.step(step) for step in valuation.scenario.steps(paths)]


def exceeded(valuation, paths):
    """(output date, netting set, side): the share of the live paths whose change is beyond the margin."""
    dates, shares = dates_of(valuation, paths), []
    for before, after in (dates[at : at + 2] for at in valuation.outputs):
        gains = after.values * after.discount - before.values * before.discount
        for flow in after.flows:
            gains[flow.trade] += flow.amount
        for i, members in enumerate(valuation.portfolio.members):
            gain, alive = gains[members].sum(axis=0), before.values[members].any(axis=0)
            beyond = [gain, -gain] > before.initial_margin[:, i] * before.discount + 1e-4
            shares.append(beyond[:, alive].mean(axis=1))
    return np.reshape(shares, (len(valuation.outputs), -1, 2))


def assert_covered(shares):
    assert ((shares > 0.005) & (shares < 0.02)).all(), shares


@pytest.mark.slow
def test_a_forwards_margin_and_mva_have_their_closed_forms():
    sets = [sc.NettingSet("default", BANK, MARGINED)]
    book = sc.Portfolio([sc.Forward("f", expiry=1, strike=100)], sets, funding=FUNDING)
    found = sc.Valuation(book, sc.Scenario(FLAT, [0.5, 1], market=MARKET)).run(4096)
    size = 0.2 * np.sqrt(PERIOD)
    up, down = (np.expm1(side * norm.ppf(0.99) * size - size**2 / 2) for side in (1, -1))
    assert_allclose(found.initial_margin[0], [100 * up, 100 * np.exp(0.015) * up, 0], rtol=0.005)
    assert_allclose(found.mva, -100 * down * 0.01 * quad(lambda t: np.exp(-0.02 * t), 0, 1)[0], rtol=0.005)
    beyond = 100 * float(sc.black_price(0.2, 1, 1 + up, PERIOD, True))
    assert (abs(found.epe[0, :2] - beyond) < 3 * found.errors["epe"][0, :2]).all()
    assert_allclose(found.cva, beyond * 0.6 * -np.expm1(-0.02), rtol=0.12)


def test_a_bonds_margin_is_the_quantile_of_hull_whites_lognormal_price():
    bond = sc.Leg("bond", expiry=10, fixings=1, fixed_rate=0, exchange="final")
    scenario = sc.Scenario(FLAT, [2], market=sc.Market(rate=0.03, rate_model=RATES))
    valuation = sc.Valuation(book_of([bond]), scenario)
    date = dates_of(valuation, 16)[valuation.outputs[0]]
    size = RATES.loading(8 - PERIOD) * np.sqrt(RATES.state_variance(PERIOD))
    exact = abs(np.expm1(np.array([1, -1]) * norm.ppf(0.99) * size - size**2 / 2))
    assert_allclose(date.initial_margin[:, 0], exact[:, None] * date.values, rtol=0.005)


@pytest.mark.slow
def test_margin_covers_options_and_an_autocallable_in_a_rough_world():
    options = [sc.European(kind, expiry=1.5, strike=103, option=kind) for kind in ("call", "put")]
    scenario = sc.Scenario(
        ROUGH, [0.2, 0.4, 0.7, 0.98], market=MARKET
    )  # the note fixes a week after the last
    shares = exceeded(sc.Valuation(book_of(options, [NOTE]), scenario, sc.DirectNet(sc.Heston)), 8192)
    assert_covered(shares[:, 0])
    assert_covered(shares[:, 1, 1])
    # The note's gain has a ceiling, beside which the regressions' errors move a single date's share.
    assert_covered(shares[:, 1, 0].mean())


def test_margin_covers_the_hedge_that_an_option_leaves_when_it_expires_inside_the_period():
    call = sc.European("call", expiry=0.51, strike=20, option="call")
    hedge = sc.Forward("hedge", expiry=1, strike=100, quantity=-1)
    assert_covered(
        exceeded(sc.Valuation(book_of([call, hedge]), sc.Scenario(FLAT, [0.5], market=MARKET)), 8192)
    )


@pytest.mark.parametrize("expiry", [0.005, 0.02, PERIOD])
def test_the_margin_of_a_digital_that_expires_in_the_period_is_what_it_can_win_or_lose(expiry):
    chances = np.array([0.003, 0.05, 0.5, 0.95, 0.997])
    strikes = 100 * np.exp(0.01 * expiry - 0.2 * np.sqrt(expiry) * norm.ppf(chances))
    sets = [[sc.Digital(str(each), expiry=expiry, strike=each, option="call")] for each in strikes]
    valuation = sc.Valuation(book_of(*sets), sc.Scenario(FLAT, [0, 0.1], market=MARKET))
    exact = [(1 - chances) * (chances > 0.01), chances * (chances < 0.99)]
    assert_allclose(dates_of(valuation, 1)[0].initial_margin[..., 0], exact, atol=0.002)


@pytest.mark.slow
def test_margin_covers_swaps_in_two_currencies_with_stochastic_rates():
    euro = {"currency": "EUR", "rate": 0.03, "rate_model": RATES}
    usdeur = sc.Market(spot=0.9, foreign="USD", dividend=0.04, foreign_rate_model=RATES, **euro)
    swaps = [
        sc.Swap(name, expiry=5, fixed_rate=0.03, quantity=quantity, currency=name)
        for name, quantity in (("EUR", 100), ("USD", -100))
    ]
    across = sc.CrossCurrencySwap("xccy", expiry=5, fixed_rate=0.03, quantity=90, foreign="USD", fx_rate=0.9)
    resetting = sc.Swap("resetting", expiry=2, fixings=2, fixed_rate=0.03, quantity=100)
    world = {"USDEUR": sc.Heston(0.01, 1.5, 0.01, 0.15, 0.1)}
    scenario = sc.Scenario(world, [0.5, 0.98], market=usdeur, rate_correlation={("EUR", "USD"): 0.7})
    assert_covered(exceeded(sc.Valuation(book_of(swaps, [across], [resetting]), scenario), 8192))


def on_basket(names, basket, expiry=0.5, strike=1):
    terms = {"basket": basket, "expiry": expiry, "strike": strike, "option": "put", "quantity": 100}
    return sc.European(f"{basket} of {names}", underlying=list(names), **terms)


def alike(model, correlation, times):
    matrix = np.where(np.eye(3), 1, correlation)
    return sc.Scenario(dict.fromkeys("ABC", model), times, market=MARKET, correlation=matrix)


def hedged(trades, scenario, calibrator):
    """With forwards that undo day 0's deltas."""
    deltas = sc.Valuation(sc.Portfolio(trades), scenario, calibrator).block(1).greeks().delta[0, :, 0]
    hedges = [
        sc.Forward(name, underlying=name, expiry=1, strike=100, quantity=-delta)
        for name, delta in zip(scenario.names, deltas, strict=True)
        if delta
    ]
    return [dataclasses.replace(each, id=f"{each.id} with {trades[0].id}") for each in (*trades, *hedges)]


def against_full_revaluation(sets, scenario, calibrator=None):
    """Day 0's margins (side, set), over the quantiles of the scenario model's changes on 16,384 paths."""
    scenario = scenario.varied(times=[0, PERIOD])
    margins = dates_of(sc.Valuation(book_of(*sets), scenario, calibrator), 1)[0].initial_margin[..., 0]
    plain = sc.Valuation(book_of(*sets, terms=None), scenario)
    before, after = dates_of(plain, 16384)
    gains = after.values * after.discount - before.values
    for flow in after.flows:
        gains[flow.trade] += flow.amount
    by_set = np.array([gains[members].sum(axis=0) for members in plain.portfolio.members])
    return margins / np.quantile([by_set, -by_set], 0.99, axis=2)


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [1, 0.9, 0, -0.3])
def test_margin_of_baskets_and_their_hedges_is_that_of_full_revaluation(correlation):
    scenario, net = alike(FLAT, correlation, [1]), UNCHECKED_NET
    worst, average = on_basket("AB", "worst", 0.25), on_basket("ABC", "average", 0.25)
    overlapping = [on_basket("BC", "best", 0.25, 1.1), dataclasses.replace(worst, id="sold", quantity=-100)]
    sets = [worst], hedged([worst], scenario, net), hedged([average], scenario, net), overlapping
    assert_allclose(against_full_revaluation(sets, scenario, net), 1, atol=0.1)


@pytest.mark.slow
def test_margin_stops_at_what_a_worst_of_note_gains_when_it_is_called_inside_the_period():
    terms = {"underlying": list("ABC"), "basket": "worst", "expiry": 0.27, "fixings": [0.02, 0.27]}
    note, net = dataclasses.replace(NOTE, **terms), UNCHECKED_NET
    (received,), (posted,) = against_full_revaluation([[note]], alike(FLAT, 0.7, [1]), net)
    assert_allclose(received, 1, atol=0.01)
    assert_allclose(posted, 1, atol=0.1)


@pytest.mark.slow
def test_margin_of_short_touches_in_a_rough_world_is_that_of_full_revaluation():
    terms = {"expiry": 40 / 365, "fixings": 40, "kind": "down-and-out"}
    sets = [[sc.Touch(str(barrier), barrier=barrier, **terms)] for barrier in (97, 95, 89.5)]
    scenario = sc.Scenario(ROUGH, [1], market=MARKET)
    assert_allclose(against_full_revaluation(sets, scenario, UNCHECKED_NET), 1, atol=0.1)


@pytest.mark.slow
def test_a_daily_no_touch_posts_its_whole_value_once_a_hit_is_likelier_than_the_quantile():
    steps = 0.2 / np.sqrt(252) * np.random.default_rng(0).standard_normal((9, 200_000)) + 0.01 / 252
    likely, unlikely = 100 * np.exp(np.quantile(steps.cumsum(axis=0).min(axis=0), [0.013, 0.006]))
    terms = {"expiry": 40 / 252, "fixings": 40, "kind": "down-and-out"}
    sets = [[sc.Touch(str(each), barrier=each, **terms)] for each in (likely, unlikely)]
    valuation = sc.Valuation(book_of(*sets), sc.Scenario(FLAT, [0, PERIOD], market=MARKET), UNCHECKED_NET)
    shares = dates_of(valuation, 1)[0].initial_margin[1, :, 0] / valuation.day0.value
    assert shares[0] == pytest.approx(1, abs=0.005)
    assert shares[1] < 0.95


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.5, -0.5])
def test_margin_of_a_hedged_long_call_has_the_product_of_the_spots_and_the_rates_moves(correlation):
    market, pair = sc.Market(rate=0.03, rate_model=RATES), {("rate", "underlying"): correlation}
    scenario, terms = (
        sc.Scenario(FLAT, [1], market=market, rate_correlation=pair),
        {"expiry": 5, "strike": 116},
    )
    trades = [sc.European("call", option="call", **terms), sc.Forward("hedge", quantity=-0.59, **terms)]
    assert_allclose(against_full_revaluation([trades], scenario), 1, atol=0.1)


@pytest.mark.slow
def test_a_hedged_foreign_call_has_that_product_too():
    """It reads the FX rate, and so takes a basket's points."""
    markets = {
        "FX": sc.Market(spot=1, rate=0.03, dividend=0.03, currency="EUR", foreign="USD"),
        "share": sc.Market(rate=0.03, rate_model=RATES, currency="USD"),
    }
    models, pair = {"FX": sc.Heston(1e-4, 1, 1e-4, 0, 0), "share": FLAT}, {("USD", "share"): 0.5}
    scenario = sc.Scenario(models, [1], market=markets, driver_correlation=0, rate_correlation=pair)
    terms = {"underlying": "share", "expiry": 5, "strike": 116}
    trades = [sc.European("call", option="call", **terms), sc.Forward("hedge", quantity=-0.59, **terms)]
    assert_allclose(against_full_revaluation([trades], scenario), 1, atol=0.1)


@pytest.mark.slow
def test_a_no_touch_that_is_almost_sure_to_pay_is_never_worth_more_than_its_payment():
    touch = sc.Touch("touch", expiry=0.25, barrier=94, kind="down-and-out")
    scenario = sc.Scenario(ROUGH, [0.08, 0.2], market=MARKET, seed=7)
    for date in dates_of(sc.Valuation(book_of([touch], terms=None), scenario, UNCHECKED_NET), 2048):
        assert (date.values * date.discount).max() <= np.exp(-MARKET.rate * 0.25) + 1e-6
    assert (date.values * date.discount).max() > 0.99


def hosts_margins(sets, world):
    """Day 0's margins (side, set) and values, from the world's surface alone."""
    today = world.surface()
    host = sc.Host(
        book_of(*sets), [0, PERIOD], market=MARKET, today=today, calibrator=sc.DirectNet(sc.Heston)
    )
    date = host.block(1).step(np.array([100.0]), today[None])
    return date.initial_margin[..., 0], date.values[:, 0]


@pytest.mark.slow
def test_a_double_no_touchs_margins_on_a_host_stay_within_what_it_can_win_and_lose():
    terms = {"kind": "double-out", "expiry": 42 / 365, "fixings": 6}
    sets = [[sc.Touch(str(x), barrier=100 - x, upper_barrier=100 + x, **terms)] for x in (4, 8)]
    (received, posted), values = hosts_margins(sets, sc.RoughBergomi(0.04, 1.5, -0.7, 0.1))
    assert (received < 1 - values).all()
    assert_allclose(posted, values, rtol=0.01)
    assert_allclose(received[1], 0.233, rtol=0.1)  # the quantile of 8,192 of the world's own paths


@pytest.mark.slow
def test_a_straddles_margin_on_a_rough_hosts_surface_is_the_quantile_of_the_hosts_paths():
    straddle = [sc.European(kind, expiry=0.25, strike=100, option=kind) for kind in ("call", "put")]
    scenario = sc.Scenario(ROUGH, [0, PERIOD], market=MARKET)
    before, after = dates_of(sc.Valuation(book_of(straddle, terms=None), scenario), 16384)
    gains = (after.values * after.discount - before.values).sum(axis=0)
    exact = np.quantile([gains, -gains], 0.99, axis=1)
    assert_allclose(hosts_margins([straddle], ROUGH)[0][:, 0], exact, rtol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.8, 0, -0.5])
def test_margin_of_a_foreign_share_has_the_product_of_its_return_and_the_fx_rates(correlation):
    markets = {
        "USDEUR": sc.Market(spot=1, currency="EUR", rate=0, foreign="USD", dividend=0),
        "S": sc.Market(currency="USD", rate=0),
    }
    matrix = [[1, correlation], [correlation, 1]]
    scenario = sc.Scenario(dict.fromkeys(markets, FLAT), [1], market=markets, correlation=matrix)
    # S(t) - S(0) in dollars, less the same in euros, leaves (S(t) - S(0)) x (FX(t) - 1) alone.
    share = sc.Forward("dollars", underlying="S", expiry=PERIOD, strike=100)
    trades = [share, dataclasses.replace(share, id="euros", currency="EUR", quantity=-1)]
    assert_allclose(against_full_revaluation([trades], scenario), 1, atol=0.1)


@pytest.mark.slow
def test_a_basket_that_has_ended_leaves_the_margin_of_the_other_trades():
    markets = {
        "USDEUR": sc.Market(spot=1, currency="EUR", rate=0, foreign="USD", dividend=0),
        "S": sc.Market(currency="USD", rate=0),
    }
    scenario = sc.Scenario(dict.fromkeys(markets, FLAT), [0.25], market=markets, driver_correlation=np.eye(2))
    share = sc.Forward("share", underlying="S", expiry=0.1, strike=100)
    fx = sc.Forward("fx", underlying="USDEUR", expiry=1, strike=1)
    book = book_of([share, fx], [dataclasses.replace(fx, id="alone")])
    both, alone = sc.Valuation(book, scenario).run(16).initial_margin
    assert both[0] > 10 * alone[0]
    assert both[1] == pytest.approx(alone[1])


@pytest.mark.slow
def test_margin_covers_baskets_on_later_dates_in_a_rough_world():
    scenario, net = alike(ROUGH, 0.6, [0.1, 0.3]), sc.DirectNet(sc.Heston)
    sets = [on_basket("ABC", "worst")], hedged([on_basket("AB", "average")], scenario, net)
    assert_covered(exceeded(sc.Valuation(book_of(*sets), scenario, net), 4096))


@pytest.mark.slow
def test_a_baskets_margin_depends_on_no_other_set_or_path(heston):
    mine = [on_basket("AB", "worst"), sc.Forward("hedge", underlying="B", expiry=1, strike=100)]
    others = [on_basket("ABC", "average", expiry=0.26)]  # more rungs, and a fixing inside the period
    scenario, net = alike(heston, 0.5, [0.25]), sc.DirectNet(sc.Heston)
    alone, beside = (
        dates_of(sc.Valuation(book, scenario, net), paths)[1].initial_margin[:, 0, -8:]
        for book, paths in (
            (book_of(mine, pricing=SMALL), 20),
            (book_of(mine, others, pricing=SMALL), range(12, 20)),
        )
    )
    assert alone.all()
    assert_array_equal(alone, beside)


@pytest.mark.slow
def test_margin_changes_no_value_and_depends_on_no_other_set_or_path(heston):
    mine = [
        dataclasses.replace(NOTE, underlying="A"),
        sc.VarianceSwap("variance", underlying="A", expiry=1, fixings=4, strike=0.2),
        sc.TotalReturnSwap("return", underlying="A", expiry=1, fixings=4, floating="overnight"),
    ]
    others = [sc.European(name, underlying=name, expiry=0.51, strike=100, option="put") for name in "AB"]
    scenario = sc.Scenario(dict.fromkeys("AB", heston), [0.49, 0.7], market=MARKET, correlation=np.eye(2))
    partly = book_of(mine, others)
    partly = dataclasses.replace(partly, netting_sets=[partly.netting_sets[0], sc.NettingSet("1")])
    books = book_of(mine, terms=sc.Collateral()), book_of(mine), book_of(mine, others), partly
    plain, *margined = (
        dates_of(
            sc.Valuation(dataclasses.replace(book, pricing=SMALL), scenario, sc.DirectNet(sc.Heston)), paths
        )
        for book, paths in zip(books, (40, 40, range(5, 40), range(21, 40)), strict=True)
    )
    assert [plain[at].time for at in (1, 3)] == [0.49, 0.7]
    for at, (unmargined, alone, *beside) in enumerate(zip(plain, *margined, strict=True)):
        assert_array_equal(alone.values, unmargined.values)
        for each in beside if at in (1, 3) else ():
            margin = each.initial_margin[:, 0]
            assert margin.any()
            assert_array_equal(margin, alone.initial_margin[:, 0, -margin.shape[1] :])


@pytest.mark.slow
def test_a_hosts_margin_is_that_of_the_same_scenarios(heston):
    market, net = sc.Market(rate=0.03, rate_model=RATES), sc.DirectNet(sc.Heston)
    book = book_of(
        [sc.European("put", expiry=1, strike=95, option="put")], [sc.Swap("s", expiry=2, fixed_rate=0.03)]
    )
    own = sc.simulate(heston, [0.5], 256, market=market, portfolio=book, calibrator=net).initial_margin
    paths = sc.simulate(heston, [0, PERIOD, 0.5, 0.5 + PERIOD], 256, market=market)
    hosted = sc.evaluate(paths, portfolio=book, calibrator=net, market=market, times=[0.5]).initial_margin
    assert_allclose(hosted, own, rtol=0.05)


def test_margin_is_refused_where_its_moves_are_not_known(heston):
    with pytest.raises(sc.InputError, match="needs a calibrator"):
        sc.Valuation(book_of([NOTE]), sc.Scenario(heston, [1], market=MARKET))
    book, today = book_of([sc.Swap("s", expiry=1, fixed_rate=0)]), heston.surface("default")
    with pytest.raises(sc.InputError, match="a `rate_model`"):
        sc.Host(book, [1], market=MARKET, today=today, calibrator=sc.DirectNet(sc.Heston))
    with pytest.raises(sc.InputError, match="margin_period_days must be above 0"):
        sc.Collateral(initial_margin=sc.VarMargin(), margin_period_days=0)


@pytest.mark.slow
def test_a_world_of_the_calibrated_model_needs_no_nested_paths(monkeypatch):
    put = sc.Barrier("put", expiry=1, fixings=12, barrier=80, kind="down-and-in", strike=100, option="put")
    scenario = sc.Scenario(sc.Heston(0.04, 1.5, 0.05, 0.5, -0.7), [0.3], market=MARKET)
    valuation, simulated = sc.Valuation(book_of([put]), scenario, sc.DirectNet(sc.Heston)), []
    nested = contract_state.simulated_parts

    def counted(*arguments):
        parts = nested(*arguments)
        simulated.append(parts.shape[-1])
        return parts

    monkeypatch.setattr(contract_state, "simulated_parts", counted)
    date, close_out = dates_of(valuation, 4096)[-2:]
    gain = close_out.values[0] * close_out.discount / date.discount - date.values[0]
    exceeded = ([gain, -gain] > date.initial_margin[:, 0]).mean(axis=1)
    assert sum(simulated) < 4096
    assert (exceeded < 0.02).all()
    assert exceeded[0] > 0.005
    # Day 0's relative moves of the variance serve all nodes, but a calm Heston node's can hardly fall. That
    # adds a few percent to the posted margin. The loss has a thin tail, so they halve the share beyond it.
    needed = np.quantile([gain, -gain] / date.initial_margin[:, 0], 0.99, axis=1)
    assert_allclose(needed, 1, atol=0.1)
