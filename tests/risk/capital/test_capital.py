"""SA-CCR, BA-CVA and KVA against Basel's examples, formulas worked by hand, and quadrature."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate
from scipy.special import ndtr

import simcal as sc

pytestmark = pytest.mark.slow
BLACK, RATE = sc.Heston(0.04, 1, 0.04, 0, 0), 0.03
MARKET = sc.Market(spot=100, rate=RATE, dividend=RATE)
FIGURES = [
    "replacement_cost",
    "add_on",
    "ead",
    "ba_cva",
    "capital",
    "total_ba_cva",
    "total_capital",
    "kva",
    "total_kva",
]
DOLLARS = {"currency": "USD", "rate": RATE}
WORLD = {
    "A": sc.Market(spot=100, dividend=RATE, **DOLLARS),
    "B": sc.Market(spot=50, dividend=RATE, currency="EUR", rate=RATE),
    "EURUSD": sc.Market(spot=1.2, dividend=RATE, foreign="EUR", **DOLLARS),
    "USDCHF": sc.Market(spot=0.8, dividend=RATE, foreign="USD", currency="CHF", rate=RATE),
}
LIGHT = sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=4)


def run_of(trades, collateral=None, times=(0.01,), paths=8, world=None, keep=(), **terms):
    book = sc.Portfolio(
        trades, [sc.NettingSet("default", collateral=collateral)], capital=sc.Capital(**terms), pricing=LIGHT
    )
    several = {"market": world, "correlation": np.eye(len(world))} if world else {"market": MARKET}
    run = sc.simulate(
        dict.fromkeys(world, BLACK) if world else BLACK, times, paths, portfolio=book, **several
    )
    return run[[*FIGURES, *keep]].isel(netting_set=0).compute()


def today(*given, **terms):
    return run_of(*given, **terms).isel(exposure_time=0)


def delta(moneyness, years, vol=1.2, side=1):
    return side * ndtr(side * (np.log(moneyness) + vol**2 * years / 2) / (vol * np.sqrt(years)))


def duration(start, end):
    return (np.exp(-0.05 * start) - np.exp(-0.05 * end)) / 0.05


def test_basels_first_example():
    """BCBS 279, Annex 4a. Its swaption is booked as the swap that it delivers, times its delta."""
    swap = {"fixed_rate": 0.03, "currency": "USD"}
    euros = 5000 / 1.2 * delta(0.06 / 0.05, 1, 0.5, -1)
    trades = [
        sc.Swap("1", expiry=10, quantity=10_000, mark=30, **swap),
        sc.Swap("2", expiry=4, quantity=-10_000, mark=-20, **swap),
        sc.Swap("3", start=1, expiry=11, quantity=euros, mark=50 / 1.2, fixed_rate=0.05, currency="EUR"),
    ]
    found = today(trades, world=WORLD)
    assert found.replacement_cost == pytest.approx(60)
    assert round(found.ead.item()) == 569


@pytest.mark.parametrize(
    ("value", "terms", "cost"),
    [
        (80, {"minimum_transfer": 1, "independent_amount": 10}, 0),
        (-50, {}, 0),
        (-50, {"independent_amount": -10}, 10),
        (80, {"minimum_transfer": 1, "balance": 79.5}, 1),
        (80, {"balance": 60}, 20),
    ],
)
def test_replacement_cost_under_margin(value, terms, cost):
    """The first three are the examples of BCBS 279, Annex 4b."""
    forward = sc.Forward("f", expiry=2, strike=100, mark=value)
    assert today([forward], sc.Collateral(**terms)).replacement_cost == pytest.approx(cost)


@pytest.mark.parametrize(
    ("terms", "ead"),
    [
        ({}, 1.4 * 32 * 0.3),
        ({"margin_period_days": 0}, 1.4 * 32 * 0.3),
        ({"margin_period_days": 28}, 1.4 * 32 * 1.5 * np.sqrt(20 / 250)),
        ({"threshold": 7, "minimum_transfer": 1}, 1.4 * (8 + 32 * 0.3)),
        ({"threshold": 100}, 1.4 * (5 + 32)),
        ({"threshold": np.inf, "own_threshold": 0}, 1.4 * (5 + 32)),
        ({"independent_amount": 10}, 1.4 * 9.6 * (0.05 + 0.95 * np.exp(-10 / (1.9 * 9.6)))),
        ({"threshold": 5, "currency": "EUR"}, 1.4 * (6 + 32 * 0.3)),
    ],
)
def test_margin_shortens_the_horizon_and_never_raises_ead(terms, ead):
    forward = sc.Forward("f", expiry=2, strike=100, mark=5, underlying="A")
    assert today([forward], sc.Collateral(**terms), world=WORLD).ead == pytest.approx(ead)


def test_initial_margin_counts_as_independent_collateral():
    forward, terms = sc.Forward("f", expiry=2, strike=100), sc.Collateral(initial_margin=sc.VarMargin())
    found = today([forward], terms, keep=["initial_margin"])
    assert found.initial_margin > 5
    assert found.ead == pytest.approx(1.4 * 9.6 * (0.05 + 0.95 * np.exp(-found.initial_margin / (1.9 * 9.6))))


def on(name, kind, /, **terms):
    return kind(kind.__name__ + name, **{"underlying": name, "expiry": 2} | terms)


def digital(moneyness, side=1):
    return side * 10 * moneyness * (delta(moneyness / 0.95, 2) - delta(moneyness / 1.05, 2))


def equities(*add_ons):
    return np.sqrt((0.5 * sum(add_ons)) ** 2 + 0.75 * sum(each**2 for each in add_ons))


CALL, PAST = {"strike": 90, "option": "call"}, {"start": -0.5, "past_fixings": [80]}
NOTE = {"fixings": [1, 2], "coupon": 0.02, "protection_level": 0.6, "quantity": 1000}
SWAP = {"expiry": 4, "quantity": 1000, "currency": "USD"}
ADD_ONS = {
    "a short life": ([on("A", sc.Forward, strike=0, expiry=0.02)], 32 * 0.2),
    "two shares": (
        [on("A", sc.Forward, strike=1, expiry=0.25), on("B", sc.Forward, strike=1, quantity=-1)],
        equities(16, -0.32 * 60),
    ),
    "a quanto": ([on("B", sc.Forward, strike=1, currency="USD")], 0.32 * 50),
    "a composite": (
        [on("B", sc.European, currency="USD", composite=True, **CALL)],
        0.32 * 60 * delta(60 / 90, 2),
    ),
    "an American put": (
        [on("A", sc.American, strike=90, option="put", fixings=4)],
        -32 * delta(1 / 0.9, 2, side=-1),
    ),
    "a digital": ([on("A", sc.Digital, **CALL)], 0.32 * digital(1 / 0.9)),
    "a no-touch against a forward": (
        [
            on("A", sc.Touch, barrier=80, kind="down-and-out", fixings=4, quantity=100),
            on("A", sc.Forward, strike=1),
        ],
        32 * (digital(1 / 0.8) + 1),
    ),
    "a barrier": (
        [on("A", sc.Barrier, barrier=80, kind="down-and-in", fixings=4, **CALL)],
        32 * delta(1 / 0.9, 2),
    ),
    "a knocked barrier": (
        [on("A", sc.Barrier, barrier=80, kind="down-and-out", knocked=True, fixings=4, **CALL)],
        0,
    ),
    "a seasoned Asian": (
        [on("A", sc.Asian, fixings=[-0.1, 1, 2], past_fixings=[70], **CALL)],
        32 * delta(1, 2),
    ),
    "a forward start": ([on("A", sc.ForwardStart, option="call", **PAST)], 32 * delta(1.25, 2)),
    "a cliquet": (
        [on("A", sc.Cliquet, fixings=[0.5, 2], local_floor=0, local_cap=0.1, **PAST)],
        0.32 * 1.25 * (delta(1.25, 0.5) - delta(1.25 / 1.1, 0.5)),
    ),
    "an autocallable": ([on("A", sc.Autocallable, **NOTE, **PAST)], -320 * 1.25 * delta(1.25, 2, side=-1)),
    "a worst-of": (
        [
            sc.Autocallable(
                "w",
                expiry=2,
                underlying=["A", "B"],
                basket="worst",
                **NOTE | PAST | {"past_fixings": [[80, 100]]},
            )
        ],
        -320 * 0.5 * delta(0.5, 2, side=-1),
    ),
    "an average basket": (
        [sc.Forward("b", expiry=2, strike=1, underlying=["A", "B"], basket="average")],
        equities(0.16, 0.16),
    ),
    "a target forward": (
        [on("EURUSD", sc.Tarf, strike=1.1, fixings=[0.25, 2], target=1)],
        0.048 * sum(min(t, 1) ** 0.5 * (2 - delta(1.2 / 1.1, t, 0.15)) for t in (0.25, 2)),
    ),
    "variance beside a forward": (
        [on("A", sc.VarianceSwap, strike=0.3, quantity=-1000), on("A", sc.Forward, strike=1)],
        5 * 0.32 * 40 + 32,
    ),
    "a return swap": ([on("A", sc.TotalReturnSwap, fixings=[0.5, 2], fixed_rate=0.01, **PAST)], 0.32 * 1.25),
    "a rate against the base": ([on("USDCHF", sc.Forward, strike=0.9, quantity=100)], 0.04 * 90 / 0.8),
    "a forward that settles abroad": ([on("EURUSD", sc.Forward, strike=1.5, currency="EUR")], 0.04 * 1.2),
    "a currency swap hedged by a forward": (
        [
            sc.CrossCurrencySwap("x", foreign="CHF", fx_rate=1.25, **SWAP),
            on("USDCHF", sc.Forward, strike=0.8, quantity=600),
        ],
        0.04 * 400,
    ),
    "a currency swap in neither base": (
        [sc.CrossCurrencySwap("x", foreign="CHF", fx_rate=1.1, **SWAP | {"currency": "EUR"})],
        0.04 * 1200,
    ),
    "an amortising swap": (
        [sc.Swap("s", fixed_rate=0.03, fixings=[1, 4], amortisation=[1, 0.6], **SWAP)],
        0.005 * 700 * duration(0, 4),
    ),
    "a swap as two legs": ([sc.Leg("a", **SWAP), sc.Leg("b", fixed_rate=0.03, **SWAP)], 5 * duration(0, 4)),
    "a foreign bond": (
        [sc.Leg("b", fixed_rate=0.03, exchange="final", **SWAP | {"currency": "EUR"})],
        6 * duration(0, 4) + 48,
    ),
}


@pytest.mark.parametrize("case", ADD_ONS)
def test_each_trades_add_on(case):
    trades, add_on = ADD_ONS[case]
    assert today(trades, world=WORLD).add_on == pytest.approx(add_on, rel=1e-4)


def test_rate_buckets_offset_in_part():
    ends, sizes = np.array([0.5, 1, 5, 8]), np.array([9, -3, 1, 2.0])
    swaps = [
        sc.Swap(str(t), expiry=t, quantity=q, fixed_rate=0.03)
        for t, q in zip(ends.tolist(), sizes, strict=True)
    ]
    a, b, c = np.bincount([0, 1, 1, 2], sizes * duration(0, ends) * np.sqrt(ends.clip(max=1)))
    found = today(swaps)
    assert found.add_on == pytest.approx(
        0.005 * np.sqrt(a * a + b * b + c * c + 1.4 * b * (a + c) + 0.6 * a * c)
    )
    maturity = np.average(ends, weights=abs(sizes))
    assert found.ba_cva == pytest.approx(0.65 * 0.12 * found.ead / 1.4 * duration(0, maturity))


def test_indices_and_the_users_own_numbers():
    trades = [on("A", sc.European, **CALL), on("B", sc.Forward, strike=1)]
    found = today(trades, world=WORLD, indices=["A"], supervisory={"single_name_factor": 0.5, "alpha": 1})
    index, share = 20 * delta(1 / 0.9, 2, 0.75), 30
    assert found.add_on == pytest.approx(
        np.sqrt((0.8 * index + 0.5 * share) ** 2 + 0.36 * index**2 + 0.75 * share**2)
    )
    assert found.ead == pytest.approx(found.replacement_cost + found.add_on)


def test_later_nodes_remember_their_fixings():
    times, asian = [0.25, 0.5, 0.75], sc.Asian("a", expiry=2, fixings=[0.25, 0.5, 2], **CALL)
    trades = [
        asian,
        sc.ForwardStart("s", start=0.25, expiry=2, option="call"),
        sc.TotalReturnSwap("r", expiry=2, fixings=[0.5, 2], quantity=100),
        sc.Barrier("b", expiry=2, fixings=[0.5, 2], barrier=105, kind="up-and-out", **CALL),
    ]
    found = run_of(trades, times=times, paths=64, keep=["spot"])
    a, b, now = found.spot.values.T
    deltas = (
        delta((a + b + now) / 270, 1.25) + delta(now / a, 1.25) + 100 / b + (b < 105) * delta(now / 90, 1.25)
    )
    assert found.add_on[-1] == pytest.approx(0.32 * np.mean(now * deltas))


def forwards_kva(expiry, strike, hazard, is_margined):
    """Integrate over the lognormal spot and over time, with no carry."""
    normals = np.linspace(-7, 7, 1401)
    weights = np.exp(-(normals**2) / 2) / np.exp(-(normals**2) / 2).sum()

    def cost(time):
        spot, left = 100 * np.exp(0.2 * np.sqrt(time) * normals - 0.02 * time), expiry - time
        value, factor = (spot - strike) * np.exp(-RATE * left), np.sqrt(np.clip(left, 0.04, 1))
        value, add_on = value * (not is_margined), 0.32 * spot * (min(factor, 0.3) if is_margined else factor)
        ead = 1.4 * (value.clip(0) + add_on * (0.05 + 0.95 * np.exp(value.clip(max=0) / (1.9 * add_on))))
        capital = ead * (0.08 + 0.65 * 0.12 / 1.4 * duration(0, max(left, 1)))
        return 0.1 * np.exp(-(RATE + hazard) * time) * (weights @ capital)

    return integrate.quad(cost, 0, expiry, points=[max(expiry - each, 0) for each in (1, 0.09, 0.04)])[0]


@pytest.mark.parametrize("is_margined", [False, True])
def test_a_forwards_kva_matches_quadrature(is_margined):
    cases = [(0.05, 100), (0.25, 90), (0.6, 115), (1, 100), (2.3, 70), (5, 100), (9.9, 120)]
    trades = [sc.Forward(str(t), expiry=t, strike=k, netting_set=str(t)) for t, k in cases]
    terms = sc.Credit(hazard=0.04, recovery=0.4), sc.Collateral() if is_margined else None
    book = sc.Portfolio(
        trades, [sc.NettingSet(each.id, *terms) for each in trades], capital=sc.Capital(cost=0.1)
    )
    run = sc.simulate(BLACK, [1, 10], 2048, market=MARKET, portfolio=book, steps_per_year=12)
    found = run[["kva", "kva_error"]].compute()
    assert found.kva.values == pytest.approx(
        [forwards_kva(*each, 0.04, is_margined) for each in cases], rel=0.01
    )
    assert (found.kva_error > 0).all()


def test_kva_follows_coupons_and_early_ends_between_its_dates():
    """The reference adds up the capital on every other day, and all events are on those days."""
    days = np.arange(1, 366, 2) / 365
    trades = [
        sc.Leg("coupons", expiry=1, fixings=days[[19, 99, 182]], fixed_rate=0.1, netting_set="coupons"),
        sc.Autocallable("note", expiry=1, netting_set="note", **NOTE | {"fixings": days[[45, 90, 140, 182]]}),
        sc.Forward("long", expiry=days[49], strike=90, netting_set="hedge"),
        sc.Forward("short", expiry=days[125], strike=100, quantity=-1, netting_set="hedge"),
    ]
    book = sc.Portfolio(trades, capital=sc.Capital(cost=0.1), pricing=LIGHT)
    usual, daily = (sc.simulate(BLACK, each, 512, market=MARKET, portfolio=book) for each in ([1], days))
    capital = daily.capital.values[:, :-1] * np.exp(-RATE * np.append(0, days[:-1]))
    assert usual.kva.values == pytest.approx(0.1 * capital @ np.diff(days, prepend=0), rel=0.01)


def several_sets(**terms):
    trades = [
        sc.Forward("a", expiry=1, strike=95, netting_set="a"),
        sc.European("b", expiry=0.7, netting_set="b", **CALL),
        sc.Asian("c", expiry=1, fixings=7, netting_set="b", **CALL),
        sc.VarianceSwap("v", expiry=0.8, strike=0.2, fixings=8, quantity=100, netting_set="b"),
    ]
    sets = [sc.NettingSet("a"), sc.NettingSet("b", collateral=sc.Collateral(threshold=2))]
    return sc.Portfolio(trades, sets, capital=sc.Capital(**{"cost": 0.1} | terms), pricing=LIGHT)


def test_the_book_diversifies_ba_cva_and_weights_go_by_netting_set():
    book = several_sets(risk_weight={"a": 0.2, "b": 1.5}, cva_risk_weight={"a": 0.05, "b": 0.02}, ratio=0.1)
    run = sc.simulate(BLACK, [1], 16, market=MARKET, portfolio=book)[FIGURES].compute().isel(exposure_time=0)
    assert run.ba_cva.values == pytest.approx(0.65 * duration(0, 1) / 1.4 * run.ead.values * [0.05, 0.02])
    assert run.total_ba_cva == pytest.approx(
        np.sqrt(run.ba_cva.sum() ** 2 / 4 + 0.75 * (run.ba_cva**2).sum())
    )
    assert run.total_capital == pytest.approx(0.1 * (run.ead.values @ [0.2, 1.5] + 12.5 * run.total_ba_cva))
    assert run.kva.max() < run.total_kva < run.kva.sum()


def test_every_interface_gives_the_same_bits(tmp_path, known):
    book, terms = several_sets(), {"market": MARKET, "calibrator": known(BLACK)}
    whole = sc.simulate(BLACK, [0, 0.5, 1], 19, portfolio=book, **terms)[FIGURES].compute()
    stored = sc.simulate(
        BLACK, [0, 0.5, 1], 19, portfolio=book, chunk_size=9, store=tmp_path / "run", **terms
    )
    assert whole.equals(stored[FIGURES].compute())
    scenario = sc.Scenario(BLACK, [0, 0.5, 1], market=MARKET)
    valuation = sc.Valuation(book, scenario, terms["calibrator"])
    stepped = valuation.run(19)
    assert np.array_equal(stepped.ead, whole.ead)
    assert np.array_equal(stepped.kva, whole.kva)

    new = sc.Contract("new", expiry=1, script=lambda c: c.pay(1, c.spot(1) - 100), netting_set="a")
    with pytest.raises(sc.InputError, match="supervisory terms of trade 'new'"):
        sc.what_if(stored, scenario, [new], portfolio=book, calibrator=terms["calibrator"])
    same = {**book.capital.equivalents, "new": [sc.Forward("new", expiry=1, strike=100)]}
    book = dataclasses.replace(book, capital=dataclasses.replace(book.capital, equivalents=same))
    table = sc.what_if(stored, scenario, [new], portfolio=book, calibrator=terms["calibrator"])
    assert "the terms of capital are not the run's" not in table.reasons
    assert table.kva.sel(case="change") > 0


@settings(max_examples=8)
@given(st.floats(0.01, 100), st.floats(50, 150), st.floats(0.02, 3))
def test_ead_scales_with_size_and_a_full_hedge_has_none(size, strike, expiry):
    put = sc.European("p", expiry=expiry, strike=strike, option="put")
    larger = dataclasses.replace(put, id="l", quantity=size, netting_set="larger")
    hedge = [
        dataclasses.replace(put, id="sold", quantity=-1, netting_set="hedge"),
        dataclasses.replace(put, id="call", option="call", netting_set="hedge"),
        sc.Forward("f", expiry=expiry, strike=strike, quantity=-1, netting_set="hedge"),
    ]
    book = sc.Portfolio([put, larger, *hedge], capital=sc.Capital())
    ead = sc.simulate(BLACK, [0.01], 8, market=MARKET, portfolio=book).ead.values
    assert ead[1] == pytest.approx(size * ead[0], rel=1e-5, abs=1e-9)
    assert ead[2] == pytest.approx(0, abs=1e-4)


def test_a_seasoned_barrier_among_the_equivalents_says_whether_it_was_hit():
    forward = sc.Forward("f", expiry=2, strike=100)
    terms = {"kind": "down-and-out", "barrier": 80, "fixings": [-0.5, 1, 2], "expiry": 2, **CALL}
    with pytest.raises(sc.InputError, match=r"equivalent 1 of f.*state `knocked`"):
        today([forward], equivalents={"f": [sc.Barrier("b", **terms)]})
    assert today([forward], equivalents={"f": [sc.Barrier("b", knocked=True, **terms)]}).add_on == 0


def test_a_users_contract_counts_as_its_equivalents():
    own = sc.Contract("own", expiry=2, script=lambda c: c.pay(2, np.maximum(c.spot(2) - 90, 0)))
    with pytest.raises(sc.InputError, match=r"supervisory terms of trade 'own'.*equivalents"):
        today([own])
    found = today([own], equivalents={"own": [sc.European("any", expiry=2, **CALL)]})
    assert found.add_on == pytest.approx(32 * delta(1 / 0.9, 2))
    assert np.isnan(found.kva)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"cost": 10}, "0.1 is 10%"),
        ({"cost": 0.1}, "horizon that covers"),
        ({"risk_weight": {"Default": 1}}, "lacks netting set 'default'"),
        ({"indices": ["SPX"]}, "indices"),
        ({"supervisory": {"alfa": 1}}, "alpha"),
        ({"supervisory": {"index_factor": 20}}, "0.05 is 5%"),
        ({"equivalents": {"g": []}}, "not in the portfolio"),
        ({"equivalents": {"f": [sc.Asian("a", expiry=1, fixings=2, **CALL)]}}, "fixings to come"),
    ],
)
def test_bad_terms_are_refused(terms, message):
    with pytest.raises(sc.InputError, match=message):
        today([sc.Forward("f", expiry=1, strike=100)], **terms)


def test_a_run_without_capital_has_none_of_its_figures():
    run = sc.simulate(BLACK, [1], 8, portfolio=sc.Portfolio([sc.Forward("f", expiry=1, strike=100)]))
    assert not set(FIGURES) & set(run)


def test_a_hosts_scenarios_give_the_capital_of_simcals_own(known):
    trades = [several_sets().trades[0], sc.Asian("c", expiry=1, fixings=4, netting_set="b", **CALL)]
    book = sc.Portfolio(trades, capital=sc.Capital(cost=0.1), pricing=LIGHT)
    terms = {"market": MARKET, "portfolio": book, "calibrator": known(BLACK)}
    own = sc.simulate(
        BLACK, np.array([0, 0.2, 0.5, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]) / 12, 128, **terms
    )
    hosted = sc.evaluate(own[["spot", "implied_vol"]].compute(), **terms)
    ours, theirs = (each[["ead", "kva"]].compute() for each in (own, hosted))
    assert theirs.ead.values == pytest.approx(ours.ead.values, rel=0.01)
    assert theirs.kva.values == pytest.approx(ours.kva.values, rel=0.01)


def test_one_counterpartys_sets_share_its_weight_and_do_not_diversify():
    firm = sc.Counterparty("firm", parent=sc.Counterparty("group"))
    trades = [sc.Forward(id, expiry=1, strike=100, netting_set=id) for id in "abc"]
    sets = [sc.NettingSet("a", firm), sc.NettingSet("b"), sc.NettingSet("c", firm)]
    book = sc.Portfolio(trades, sets, capital=sc.Capital(cva_risk_weight={"group": 0.02, "b": 0.06}))
    run = (
        sc.simulate(BLACK, [0.01], 8, market=MARKET, portfolio=book)[FIGURES].compute().isel(exposure_time=0)
    )
    unit = 0.65 * 32 * duration(0, 1)
    assert run.ba_cva.values == pytest.approx([0.02 * unit, 0.06 * unit, 0.02 * unit])
    assert run.total_ba_cva == pytest.approx(unit * np.sqrt(0.05**2 + 0.75 * (0.04**2 + 0.06**2)))


def test_a_break_is_like_an_earlier_expiry():
    """Without rates, a forward's value does not depend on its expiry."""
    ends = {"broken": 5, "short": 0.6, "paid after its break": 0.62}
    trades = [sc.Forward(id, expiry=end, strike=90, netting_set=id) for id, end in ends.items()]
    sets = [sc.NettingSet(id, break_date=None if id == "short" else 0.6) for id in ends]
    book = sc.Portfolio(trades, sets, capital=sc.Capital(cost=0.1))
    run = sc.simulate(BLACK, [0.5, 1], 256, market=sc.Market(rate=0), portfolio=book)[FIGURES].compute()
    assert run.ead.values == pytest.approx(run.ead.values[[1, 1, 1]])
    assert run.kva.values == pytest.approx(run.kva.values[1], rel=0.002)
