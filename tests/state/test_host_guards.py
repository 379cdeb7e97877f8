"""Mistakes in a host's input are refused or counted."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import simcal as sc

CALL = sc.European("call", expiry=1, strike=100, option="call")
BOOK = sc.Portfolio([CALL])


def test_the_day_0_spot_comes_from_the_dataset(heston):
    market, book = sc.Market(spot=5000, rate=0.03), sc.Portfolio([dataclasses.replace(CALL, strike=5000)])
    given = sc.simulate(heston, [0, 0.5], 32, market=market)[["spot", "implied_vol"]].compute()
    stated, unstated = (
        sc.evaluate(given, portfolio=book, market=each).epe for each in (market, sc.Market(rate=0.03))
    )
    assert stated.equals(unstated)
    with pytest.raises(sc.InputError, match="has the spot 4000, but the scenarios start at 5000"):
        sc.evaluate(given, portfolio=book, market=sc.Market(spot=4000))
    with pytest.raises(sc.InputError, match="no paths"):
        sc.evaluate(given.isel(path=slice(0)), portfolio=book, market=market)
    block = sc.Host(book, [0.5], market=sc.Market(), today=heston.surface()).block(32)
    with pytest.raises(sc.InputError, match="give the market the host's day-0 spot"):
        block.step(given.spot[:, 1], given.implied_vol[:, 1])


@pytest.mark.parametrize("fitted", [False, True])
def test_a_surface_in_percent_or_with_a_sentinel_takes_a_counted_fallback(heston, fitted):
    calibrator = sc.Solver(sc.Heston) if fitted else None
    host = sc.Host(BOOK, [0.5], market=sc.Market(), today=heston.surface(), calibrator=calibrator)
    vols = np.ma.array(np.tile(heston.surface(), (6, 1, 1)))
    vols[0] *= 100
    vols[1, 2, 5], vols[2, 2, 5], vols[3, 1, 5] = 9999, -1, np.ma.masked
    date = host.block(6).step([100.0] * 6, vols)
    assert_allclose(date.values, date.values[0, -1], rtol=2e-3)
    assert date.counts["filled_surface"] == 4


def test_sums_merge_within_one_run_and_for_different_paths(heston):
    def valuation(quantity=1.0, times=(0.5,), seed=0):
        book = sc.Portfolio([dataclasses.replace(CALL, quantity=quantity)])
        return sc.Valuation(book, sc.Scenario(heston, times, seed=seed, steps_per_year=4))

    first = valuation().sums(8)
    assert valuation().exposure(first + valuation().sums(range(8, 20))).paths == 20
    with pytest.raises(sc.InputError, match="both sums hold path 7"):
        first + valuation().sums(range(7, 20))
    for other in (valuation(quantity=2), valuation(times=(0.4,)), valuation(seed=1)):
        with pytest.raises(sc.InputError, match="different runs"):
            first + other.sums(range(8, 20))
        with pytest.raises(sc.InputError, match="another run"):
            other.exposure(first)


def test_a_hosts_results_do_not_depend_on_the_order_of_blocks(heston, known):
    asian = sc.Asian("asian", expiry=1, fixings=2, strike=100, option="call")
    book, step = (
        sc.Portfolio([asian], pricing=sc.Pricing(pilot_paths=128)),
        next(sc.Scenario(heston, [0.5]).steps(40)),
    )

    def values(*blocks):
        host = sc.Host(book, [0.5], market=sc.Market(), today=heston.surface(), calibrator=known(heston))
        found = {
            each.start: host.block(each).step(step.spot[each], step.implied_vol[each]).values
            for each in blocks
        }
        return np.hstack([found[start] for start in sorted(found)])

    assert (values(range(3), range(3, 40)) == values(range(3, 40), range(3))).all()


def test_empty_blocks_wrong_fits_and_percent_moneyness_are_refused(heston, known):
    host = sc.Host(BOOK, [0.5], market=sc.Market(), today=heston.surface())
    for paths in (0, range(0), range(5, 2)):
        with pytest.raises(sc.InputError, match="paths must be"):
            host.block(paths)
    valuation = sc.Valuation(BOOK, sc.Scenario(heston, [0.01]), known(heston))
    step = next(valuation.scenario.steps(5))
    with pytest.raises(sc.InputError, match="a row for each of the block's paths"):
        valuation.block(5).step(
            step, {"underlying": known(heston).fit(step.implied_vol[:4], valuation.scenario.grid)}
        )
    with pytest.raises(sc.InputError, match="1 is 100%"):
        sc.Grid([1], moneyness=[80, 100, 120])


@pytest.mark.parametrize("random", ["discount", "accounts"])
def test_random_rates_need_bonds_where_a_trade_moves_with_the_curve(heston, random):
    market = sc.Market(1, 0.03, 0.03, currency="EUR", foreign="USD")
    currency, other = ("EUR", "USD") if random == "discount" else ("USD", "EUR")
    rates = {random: [0.99, 0.98] if random == "discount" else {"USD": [1.01, 1.02]}}

    def values(trade, **more):
        host = sc.Host(sc.Portfolio([trade]), [0.5], market=market, today=heston.surface(), bond_tenors=[2])
        return host.block(2).step([1.0, 1.0], [heston.surface()] * 2, **rates, **more).values[0]

    bond = sc.Leg("t", expiry=1, fixings=1, fixed_rate=0, exchange="final", currency=currency)
    for trade in bond, sc.Forward("t", expiry=2, strike=1):
        with pytest.raises(sc.InputError, match=f"`{random}` at time 0.5.*'t'.*{currency}.*`bonds`"):
            values(trade)
    assert_allclose(values(bond, bonds={currency: [[0.96], [0.92]]}), np.array([0.96, 0.92]) ** 0.25)
    assert_allclose(values(dataclasses.replace(bond, currency=other)), np.exp(-0.015))
    assert_allclose(values(sc.Forward("t", expiry=1, strike=0.5)), 0.5 * np.exp(-0.015))


def test_random_rates_are_noticed_in_blocks_of_one_path(heston):
    book = sc.Portfolio([sc.Forward("t", expiry=2, strike=100)])
    host = sc.Host(book, [0.5], market=sc.Market(rate=0.03), today=heston.surface())
    for path in range(2):
        host.block(range(path, path + 1)).step([100.0], [heston.surface()], discount=[0.99])
    with pytest.raises(sc.InputError, match="paths differ in `discount`"):
        host.block(range(2, 3)).step([100.0], [heston.surface()], discount=[0.98])


@pytest.mark.parametrize("currency", [None, "EUR"])
def test_random_bonds_need_a_rate_model_for_a_contract_that_is_an_option_on_rates(heston, currency):
    def observe(payoff, bonds):
        trade = sc.Contract("own", expiry=1, script=lambda c: c.pay(1, payoff(c.interest(0.75, 1))))
        options = {"market": sc.Market(rate=0.03, currency=currency), "today": heston.surface()}
        options |= {"calibrator": sc.DirectNet(sc.Heston), "bond_tenors": [1], "pilot": False}
        setup = sc.Host(sc.Portfolio([trade]), [0.5], **options)._setup
        arrays = {"implied_vol": [heston.surface()] * 2, "bonds": bonds}
        setup.source.observed(setup.timeline, 0, range(2), None, [100.0, 100.0], **arrays)

    with pytest.raises(sc.InputError, match=r"'own' is an option on rates.*`rate_model`"):
        observe(lambda rate: np.maximum(rate - 0.01, 0), [[0.96], [0.92]])
    observe(lambda rate: np.maximum(rate - 0.01, 0), [[0.96], [0.96]])
    observe(lambda rate: rate, [[0.96], [0.92]])


def test_var_margin_refuses_swaps_in_several_currencies(heston):
    rates = dict.fromkeys(["rate_model", "foreign_rate_model"], sc.HullWhite(0.03, 0.01))
    market = sc.Market(1, 0.03, 0.03, currency="EUR", foreign="USD", **rates)
    swaps = [sc.Swap(each, expiry=1, fixed_rate=0.03, currency=each) for each in ("EUR", "USD")]
    terms = sc.NettingSet("default", collateral=sc.Collateral(initial_margin=sc.VarMargin()))
    options = {"market": market, "today": heston.surface(), "calibrator": sc.DirectNet(sc.Heston)}
    with pytest.raises(sc.InputError, match=r"swaps in EUR and USD.*use SIMM"):
        sc.Host(sc.Portfolio(swaps, [terms]), [0.5], **options)
    apart = [dataclasses.replace(each, netting_set=each.id) for each in swaps]
    sc.Host(sc.Portfolio(apart, [dataclasses.replace(terms, id=each.id) for each in swaps]), [0.5], **options)


@pytest.mark.parametrize("field", ["rate_model", "foreign_rate_model"])
def test_a_driven_host_with_a_rate_model_states_its_rate_correlation(heston, field):
    market = sc.Market(100, 0.03, currency="EUR", foreign="USD", **{field: sc.HullWhite(0.03, 0.01)})
    book = sc.Portfolio([sc.Forward("f", expiry=1, strike=100)])
    options = {"market": market, "model": heston, "host_vol": 0.2}
    with pytest.raises(sc.InputError, match="give the `rate_correlation`"):
        sc.Host(book, [0.5], **options)
    host = sc.Host(book, [0.5], rate_correlation={}, **options)
    assert_allclose(host.day0.value, -100 * np.expm1(-0.03))


def test_a_missing_vol_is_filled_in_line_with_its_smile():
    """The last surface misses each expiry by another factor, which the smile's known vols tell."""
    grid = sc.Grid([0.5, 1, 2], moneyness=[0.8, 0.9, 1, 1.2, 1.3])
    today = sc.Heston(0.04, 1, 0.04, 0, 0).surface(grid)
    host = sc.Host(BOOK, [0.5], market=sc.Market(), today=today, grid=grid)
    vols = np.tile(today * [[1.3], [1], [0.9]], (4, 1, 1))
    vols[1, 0, 2] = vols[2, 0, :3] = vols[3, 0, 2:] = np.nan
    values = host.block(4).step([100.0] * 4, vols).values
    assert_allclose(values, 100 * sc.black_price(0.26, 1, 1, 0.5, True), rtol=1e-5)
