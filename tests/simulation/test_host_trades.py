"""Trades that the host values itself, netted with simcal's."""

import dataclasses

import numpy as np
import pytest
import xarray as xr
from scipy.integrate import trapezoid

import simcal as sc
from simcal.trades.hosted import HostTrade

pytestmark = pytest.mark.slow
WORLD, MARKET, PATHS = sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), sc.Market(100, 0.03), 200
TIMES, OUTPUTS = np.arange(0, 29) * 7 / 365, np.arange(0, 27, 2) * 7 / 365
END = TIMES[17]
PUT, HEDGE = (
    sc.European("put", expiry=OUTPUTS[-1], strike=100, option="put"),
    sc.Forward("hedge", expiry=END, strike=98, quantity=0.5),
)
SETS = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4), sc.Collateral(threshold=1))]
BOOK = sc.Portfolio([PUT, HEDGE], SETS)
FIGURES = ["cva", "epe", "ene", "pfe", "peak_pfe"]


def hedge_value(spots, time):
    return 0.5 * (spots - 98 * np.exp(-0.03 * (END - time))) * (time < END - 1e-9)


def with_hedge(host, spots, **label):
    """The forward's values and its payment, by their formulas."""
    value, payment = hedge_value(spots, spots.time), 0.5 * (spots - 98) * (spots.time == END)
    return host.assign(host_value=value.expand_dims(label), host_payment=payment.expand_dims(label))


@pytest.fixture(scope="module")
def host():
    run = sc.simulate(WORLD, TIMES, PATHS, market=MARKET)[["spot", "implied_vol"]].compute()
    return run.drop_attrs()


def figures(host, book=BOOK, **options):
    return sc.evaluate(host, portfolio=book, market=MARKET, times=OUTPUTS, **options)[FIGURES].compute()


def test_a_split_set_has_the_figures_of_the_whole(host):
    split = figures(with_hedge(host, host.spot, trade=["hedge"]), chunk_size=64)
    xr.testing.assert_allclose(split, figures(host), rtol=1e-6)
    assert abs(figures(host, sc.Portfolio([PUT], SETS)).cva / split.cva - 1) > 0.1


def test_values_by_netting_set_need_no_trades_and_no_payments(host):
    given = with_hedge(host, host.spot, netting_set=["default"]).drop_vars("host_payment")
    book = dataclasses.replace(BOOK, integration="end-of-period")
    book = dataclasses.replace(
        book, netting_sets=[dataclasses.replace(SETS[0], collateral=sc.Collateral(flows="paid"))]
    )
    xr.testing.assert_allclose(
        figures(given, dataclasses.replace(book, trades=[PUT])), figures(host, book), rtol=1e-6
    )


@pytest.mark.parametrize("order", [1, -1])
def test_values_without_payments_change_only_their_own_set(host, order):
    """The host's set is worth a known amount until the hedge ends, and has dates of its own there."""
    credit, names = SETS[0].counterparty, [*FIGURES, "basel_epe"]
    put = dataclasses.replace(PUT, expiry=TIMES[23])
    hedge = dataclasses.replace(PUT, id="hedge", expiry=END, netting_set="host")
    paid = sc.Collateral(threshold=5, flows="paid")
    sets = [sc.NettingSet("default", credit), sc.NettingSet("host", credit, paid)]
    value = np.exp(0.03 * host.time) * (host.time < END) + 0 * host.spot
    given = host.assign(host_value=value.expand_dims(trade=["hedge"]))
    both, alone = (
        sc.evaluate(data, portfolio=book, market=MARKET, times=TIMES[:25:4])[names].compute()
        for data, book in (
            (given, sc.Portfolio([put, hedge][::order], sets[::order])),
            (host, sc.Portfolio([put], sets[:1])),
        )
    )
    xr.testing.assert_allclose(both.sel(netting_set=["default"]), alone, rtol=1e-9)
    # A default's claim is the value two weeks later, and the average loses part of the last week of that.
    exact = -0.6 * np.expm1(-0.02 * TIMES[14:16])
    assert exact[0] < both.cva.sel(netting_set="host") < exact[1]


def owed_until(host, end, **label):
    """A claim that is worth 1 on day 0, on every fourth date."""
    value = np.exp(0.03 * host.time) * (host.time < end - 1e-9) + 0 * host.spot
    return host.assign(host_value=value.expand_dims(label)).isel(time=slice(None, None, 4))


@pytest.mark.parametrize("end", [TIMES[13], TIMES[16]])
def test_a_set_without_payments_keeps_its_exposure_until_its_stated_end(host, end):
    book = sc.Portfolio([HostTrade("claim", expiry=end)], [sc.NettingSet("default", SETS[0].counterparty)])
    run = sc.evaluate(owed_until(host, end, trade=["claim"]), portfolio=book, market=MARKET)
    np.testing.assert_allclose(run.cva, -0.6 * np.expm1(-0.02 * end), rtol=1e-6)


def test_a_set_without_payments_or_a_stated_end_has_the_trapezoid_rule(host):
    sets = [sc.NettingSet("default", SETS[0].counterparty)]
    book = sc.Portfolio([sc.Forward("nothing", expiry=0.01, strike=100, quantity=0)], sets)
    run = sc.evaluate(owed_until(host, TIMES[13], netting_set=["default"]), portfolio=book, market=MARKET)
    times = TIMES[::4]
    exact = trapezoid(1.0 * (times < TIMES[13]), -0.6 * np.exp(-0.02 * times))
    np.testing.assert_allclose(run.cva, exact, rtol=1e-4)


def test_a_step_loop_values_its_trades_on_the_models_spots():
    options = {"market": MARKET, "model": WORLD, "host_vol": 0.2}
    today = {"hedge": hedge_value(100.0, 0)}
    split = sc.Host(BOOK, OUTPUTS[1:], host_trades=today, host_pays=True, extra_times=[END], **options)
    steps = np.diff(split.times, prepend=0)
    moves = 0.2 * np.sqrt(steps) * np.random.default_rng(0).standard_normal((PATHS, len(steps)))
    spots, block = 100 * np.exp(np.cumsum(moves + 0.01 * steps, axis=1)), split.block(PATHS)
    for time, spot in zip(split.times, spots.T, strict=True):
        date = block.step(
            spot,
            host_value=lambda new, time=time: {"hedge": hedge_value(new["underlying"], time)},
            host_payment=lambda new, time=time: (
                {"hedge": 0.5 * (new["underlying"] - 98)} if time == END else {}
            ),
        )
        if time == OUTPUTS[1]:
            np.testing.assert_allclose(date.values[1], hedge_value(block.spots["underlying"], time))
            assert (block.greeks().delta < 0).all()  # the put's alone
            assert 0 < np.median(block.greeks().gamma) < 10
    dataset = xr.Dataset({"spot": (("path", "time"), spots)}, {"time": split.times})
    del options["market"]
    np.testing.assert_allclose(split.exposure(block.sums()).epe, figures(dataset, **options).epe, rtol=1e-6)
    new = sc.evaluate(dataset, market=MARKET, **options).spot.compute()
    given = with_hedge(dataset, new, trade=["hedge"]).assign(day0_host_value=("trade", [today["hedge"]]))
    np.testing.assert_allclose(split.exposure(block.sums()).epe, figures(given, **options).epe, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "book", "message"),
    [
        (lambda x: x.assign_coords(trade=["swap"]), BOOK, "each trade that the host values"),
        (lambda x: x.isel(time=slice(1, None)), BOOK, "day0_host_value"),
        (lambda x: x.assign(host_value=x.host_value + 1), BOOK, "ends at time 0.326"),
        (lambda x: x.assign(host_value=x.host_value.where(x.path > 0)), BOOK, "finite"),
        (lambda x: x.drop_vars("host_payment"), BOOK, "give `host_payment`.*flows='paid'"),
        (lambda x: x.rename(trade="netting_set"), BOOK, "or give it a HostTrade"),
        (lambda x: x, sc.Portfolio([HEDGE, HostTrade("other", expiry=0.2)]), "only a host can value"),
        (lambda x: x, dataclasses.replace(BOOK, capital=sc.Capital(cost=0.1)), "each trade's delta"),
        (
            lambda x: x,
            sc.Portfolio(
                [HEDGE], [sc.NettingSet("default", None, sc.Collateral(initial_margin=sc.VarMargin()))]
            ),
            "leave out its initial margin",
        ),
    ],
)
def test_host_values_that_cannot_be_netted_are_refused(host, change, book, message):
    with pytest.raises(sc.InputError, match=message):
        figures(change(with_hedge(host, host.spot, trade=["hedge"])), book)
