"""What a surface prices, on simcal's own scenarios and on a host's."""

import dataclasses

import numpy as np
import pytest

import simcal as sc
from simcal.pricing.analytic.vanillas import VanillaValuer
from simcal.pricing.valuer import Sheet
from simcal.state.market import Timeline
from simcal.state.scenario_source import ScenarioSource

MARKET = sc.Market(spot=100, rate=0.03, dividend=0.01)
SPX_HESTON = sc.Heston(0.03075, 1.583, 0.06484, 0.7489, -0.718)
ANDERSEN = sc.Heston(0.04, 0.5, 0.04, 1.0, -0.9)
ROUGH = sc.RoughBergomi(xi=sc.Curve([0.5, 2], [0.04, 0.06]), eta=1.8, rho=-0.75, hurst=0.18)
EARNINGS = sc.RoughBergomi(xi=sc.Curve([0.2, 0.22, 2], [0.06, 0.38, 0.06]), eta=1.0, rho=-0.5, hurst=0.1)
_EVENTS = np.add.outer(np.arange(8) / 4 + 0.11, [0, 1 / 365])  # a move of 7% in a day, each quarter
QUARTERLY = sc.RoughBergomi(sc.Curve([*_EVENTS.flat, 3], [0.09, 2.0] * 8 + [0.09]), 1.5, -0.6, 0.12)


def states(scenario, paths):
    """Day 0, and then each date."""
    source, timeline = ScenarioSource(scenario), Timeline.of_outputs(scenario.times)
    return (source.state(step, timeline) for step in (scenario.today(), *scenario.steps(paths)))


def valued(trades, scenario, paths):
    """The day-0 values, and (date, trade, path) of discounted values plus payments so far."""
    today, *later = states(scenario, paths)
    valuer = VanillaValuer([trade.dated(None) for trade in trades], range(len(trades)), today)
    block, market = valuer.block(later[0].paths), scenario.markets["underlying"]
    paid, rows = np.zeros((len(trades), len(later[0].paths))), []
    for state in later:
        values = np.zeros_like(paid)
        for flow in block.step(state, Sheet(values, values == 0)):
            paid[flow.trade] += flow.amount * market.discount(flow.time)
        rows.append(paid + values * state.discount)
    return valuer.day0, np.array(rows)


def day0(trade, model, market=MARKET):
    return sc.Valuation(sc.Portfolio([trade]), sc.Scenario(model, [trade.expiry], market=market)).day0.value[
        0
    ]


@pytest.mark.parametrize(
    ("model", "days", "strike", "option"),
    [
        (SPX_HESTON, 7, 95, "put"),
        (SPX_HESTON, 7, 100, "call"),
        (SPX_HESTON, 7, 103, "call"),
        (ROUGH, 14, 90, "put"),
        (ROUGH, 14, 105, "call"),
        *((EARNINGS, days, 100, "call") for days in (55, 69, 77, 84)),
    ],
)
def test_short_expiries_and_earnings_have_the_models_price(model, days, strike, option):
    expiry = days / 365
    forward = MARKET.forward(expiry)
    price = day0(sc.European("e", expiry=expiry, strike=strike, option=option), model) / MARKET.discount(
        expiry
    )
    vol = sc.implied_vol(price, forward, strike, expiry, option == "call")
    assert vol == pytest.approx(model.implied_vol(expiry, strike / forward), abs=3e-4)


@pytest.mark.parametrize("model", [SPX_HESTON, ANDERSEN, ROUGH, EARNINGS, QUARTERLY])
def test_a_nodes_vols_are_its_own_models_at_any_expiry(model):
    market = list(states(sc.Scenario(model, [0.1], market=MARKET), 6))[1].underlyings["underlying"]
    models, z = [market.nodes.model(i) for i in range(6)], np.linspace(-3, 2, 11)[:, None]
    for years in 7 / 365, 0.03, 0.04, 0.09, 0.11, 0.13, 0.25, 0.3, 1.05, 1.4, 4.2, 9:
        moneyness = np.exp(z * [each.implied_vol(years, 1) for each in models] * np.sqrt(years))
        read = market.implied_vol(moneyness * market.forward(0.1 + years), 0.1 + years)
        exact = np.transpose(
            [each.implied_vol(years, m) for each, m in zip(models, moneyness.T, strict=True)]
        )
        assert np.sqrt(np.mean((read - exact) ** 2)) < 12e-4, years


BOOK = [
    sc.European("call", expiry=1.3, strike=105, option="call", quantity=3),
    sc.European("put", expiry=0.4, strike=90, option="put", quantity=-2),
    sc.Digital("digital", expiry=0.8, strike=95, option="put"),
    sc.Forward("forward", expiry=0.9, strike=80),
    sc.VarianceSwap("swap", expiry=1, strike=0.1, start=0.1, fixings=9),
    sc.Pricer(
        "own",
        expiry=1.3,
        price=lambda m: 3 * m.option(105, 1.3, "call"),
        payoff=lambda s: 3 * (s - 105).clip(0),
    ),
]


def test_each_type_is_a_martingale_and_a_pricer_sees_the_same_market():
    today, later = valued(BOOK, sc.Scenario(SPX_HESTON, [0.25, 0.6, 1.5], market=MARKET), 2**14)
    assert (abs(later.mean(axis=2) - today) < 3 * later.std(axis=2) / 2**7).all()
    np.testing.assert_allclose(later[:, 5], later[:, 0], atol=2e-4, rtol=1e-5)


def test_a_digital_is_the_limit_of_put_spreads():
    low, high = (day0(sc.European("e", expiry=0.8, strike=k, option="put"), ROUGH) for k in (94.75, 95.25))
    assert day0(BOOK[2], ROUGH) == pytest.approx((high - low) / 0.5, rel=1e-3)


def test_a_value_depends_neither_on_the_book_nor_on_the_grid_or_block():
    alone = valued(BOOK, sc.Scenario(ROUGH, [0.3, 0.85], market=MARKET), 40)
    others = [sc.European(f"e{i}", expiry=0.2 * i, strike=70 + i, option="call") for i in range(1, 45)]
    together = valued(
        others + BOOK, sc.Scenario(ROUGH, [0.3, 0.85], market=MARKET, grid="paper"), range(21, 22)
    )
    np.testing.assert_array_equal(together[0][len(others) :], alone[0])
    np.testing.assert_array_equal(together[1][:, len(others) :], alone[1][..., 21:22])


def test_a_bumped_snapshot_gives_blacks_greeks():
    market = next(states(sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), [1], market=MARKET), 1))
    price = market.underlyings["underlying"].bumped(spot=1.1, vol=0.05).option(100, 1.0, "call")
    assert price == pytest.approx(
        MARKET.discount(1) * sc.black_price(0.25, 1.1 * MARKET.forward(1), 100, 1), rel=1e-5
    )


@pytest.mark.parametrize("strike", [-5, 0, np.nan])
def test_a_pricer_that_asks_for_a_bad_strike_is_told(strike):
    trade = sc.Pricer("own", expiry=1, price=lambda m: m.option(strike, 1, "put"), payoff=abs)
    with pytest.raises(sc.InputError, match="strike must be"):
        day0(trade, SPX_HESTON)


@pytest.mark.parametrize("expiry", [1, 2, 5, 10])
def test_a_daily_variance_swap_has_the_models_forward_variance(expiry):
    swap, market = sc.VarianceSwap("v", expiry=expiry, strike=0), sc.Market(rate=0.0)
    assert day0(swap, ROUGH, market) == pytest.approx(ROUGH.xi.integral(expiry) / expiry, rel=1e-3)
    assert day0(swap, ANDERSEN, market) == pytest.approx(0.04, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SPX_HESTON, ROUGH, sc.Bergomi(0.04, 2.0, -0.7, 3.0)])
def test_quarterly_fixings_have_what_the_paths_pay(model):
    """A squared return x^2 less 2 (exp(x) - 1 - x), whose mean is the forward variance, has little noise."""
    market = sc.Market(rate=0.0)
    scenario = sc.Scenario(model, np.arange(5) / 4, market=market, steps_per_year=100)
    x = np.diff(np.log([step.spot for step in scenario.steps(2**18)]), axis=0)
    continuous = scenario.today()["underlying"].mean_variance(1.0)[0]
    paid = continuous + np.mean(x**2 - 2 * (np.expm1(x) - x), axis=1).sum()
    assert paid > 1.03 * continuous
    assert day0(sc.VarianceSwap("v", expiry=1, strike=0, fixings=4), model, market) == pytest.approx(
        paid, rel=0.005
    )


def test_a_host_is_told_how_much_of_a_variance_swap_is_extrapolated():
    book, shares = sc.Portfolio([sc.VarianceSwap("v", expiry=1, strike=0)]), []
    for z in np.arange(-5, 4) / 2, np.arange(-24, 9) / 2:
        grid = sc.Grid([0.1, 0.5, 1], z=z)
        host = sc.Host(book, [1.0], market=MARKET, today=SPX_HESTON.surface(grid), grid=grid)
        block = host.block(1)
        for _ in host.times:
            block.step(
                spot=[100.0],
                implied_vol=SPX_HESTON.surface(grid)[None],
                fixings=np.full((1, len(host.fixings_before(block.date))), 100.0),
            )
        shares.append(host.exposure(block.sums()).outside_strikes[0])
    assert 0.1 < shares[0] < 0.3
    assert shares[1] < 0.005
    assert host.day0.value[0] == pytest.approx(day0(book.trades[0], SPX_HESTON), rel=0.005)


CASH = dataclasses.replace(MARKET, cash_dividends={0.3: 3.0, 0.85: 3.0, 2: 10.0})


def test_with_cash_dividends_each_type_is_still_a_martingale():
    deep = sc.European("deep", expiry=1, strike=5, option="call")
    own = sc.Pricer(
        "own deep", expiry=1, price=lambda m: m.option(5, 1, "call"), payoff=lambda spot: spot - 5
    )
    today, later = valued(
        [*BOOK[:4], BOOK[5], deep, own], sc.Scenario(SPX_HESTON, [0.3, 0.6, 1.5], market=CASH), 2**14
    )
    assert (abs(later.mean(axis=2) - today) < 2 * later.std(axis=2) / 2**7).all()
    np.testing.assert_allclose(
        today[[4, 5, 6]], [today[0], *[CASH.discount(1) * (CASH.forward(1) - 5)] * 2], rtol=1e-5
    )
    with pytest.raises(sc.InputError, match="state its `cap`"):
        day0(BOOK[4], SPX_HESTON, CASH)


def test_cash_dividends_give_quantlibs_escrowed_price_on_a_host_too():
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate = ql.Date(2, 1, 2025)
    curves = [ql.YieldTermStructureHandle(ql.FlatForward(today, r, ql.Actual365Fixed())) for r in (0.0, 0.03)]
    vol = ql.BlackVolTermStructureHandle(
        ql.BlackConstantVol(today, ql.NullCalendar(), 0.2, ql.Actual365Fixed())
    )
    process = ql.BlackScholesMertonProcess(ql.QuoteHandle(ql.SimpleQuote(100)), *curves, vol)
    option = ql.VanillaOption(ql.PlainVanillaPayoff(ql.Option.Put, 95), ql.EuropeanExercise(today + 365))
    option.setPricingEngine(
        ql.AnalyticDividendEuropeanEngine(process, ql.DividendVector([today + 146], [4.0]))
    )
    market, flat = sc.Market(rate=0.03, cash_dividends={0.4: 4.0}), sc.Heston(0.04, 1, 0.04, 0, 0)
    put = sc.European("put", expiry=1, strike=95, option="put")
    host = sc.Host(sc.Portfolio([put]), [1.0], market=market, today=flat.surface())
    assert [day0(put, flat, market), host.day0.value[0]] == pytest.approx([option.NPV()] * 2, rel=1e-5)


def test_variance_swaps_count_each_jump_once():
    """Without vol of vol the log returns' mean and variance are Merton's."""
    model, market = sc.Bates(0.04, 1, 0.04, 0, 0, 0.5, -0.12, 0.12), sc.Market(rate=0.0)
    variance, mean = 0.04 + 0.5 * 2 * 0.12**2, -0.02 + 0.5 * (-0.12 - np.expm1(-0.12 + 0.12**2 / 2))
    for fixings in 252, 2:
        swap = sc.VarianceSwap("v", expiry=1, strike=0, fixings=fixings)
        assert day0(swap, model, market) == pytest.approx(variance + mean**2 / fixings, rel=1e-4)
