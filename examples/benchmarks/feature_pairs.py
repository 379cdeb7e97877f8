"""Whether features are right together: each trade should be worth what the scenario's own paths pay.

A case draws a market and a book at random. The market has two dollar shares and an FX rate, and some of
`OF_MARKETS`. Each trade has some of `OF_TRADES`. tests/pricing/test_feature_pairs.py takes every pair.
"""

import argparse
import dataclasses
import itertools

import numpy as np

import simcal as sc

OF_MARKETS = "rough", "jumps", "anchored", "rates", "dividends"
OF_TRADES = "quanto", "composite", "basket", "rights", "barrier", "seasoned", "short"
APART = {"composite", "quanto"}, {"composite", "basket"}
"""A trade is converted at a fixed rate or at the market's, and a composite has one underlying."""
SHORT_LIFE = 12 / 365


def heston(random, vol):
    variances = vol**2 * random.uniform(0.8, 1.2, 2)
    return (
        variances[0],
        random.uniform(1, 2.5),
        variances[1],
        vol * random.uniform(1, 2),
        random.uniform(-0.8, -0.4),
    )


def share_market(random, features, years, rate_model):
    market = sc.Market(100, 0.04, currency="USD", rate_model=rate_model)
    if "dividends" in features:
        amounts = {time: random.uniform(0.8, 1.6) for time in np.arange(0.02, years, 0.4).tolist()}
        market = dataclasses.replace(market, cash_dividends=amounts)
    if "anchored" not in features:
        return market
    expiries, truth = np.geomspace(0.03, years, 5)[:, None], sc.Heston(*heston(random, 0.25))
    moneyness = np.exp(np.linspace(-3, 1.8, 13) * 0.25 * np.sqrt(expiries))
    forwards = market.forward(expiries)
    quotes = sc.Quotes(expiries, moneyness * forwards, forwards, truth.implied_vol(expiries, moneyness))
    return dataclasses.replace(market, surface=quotes.surface)


def scenario_of(random, features, years):
    """Share A may have rough vol, and share B jumps."""
    models = {name: sc.Heston(*heston(random, vol)) for name, vol in (("A", 0.22), ("B", 0.22), ("FX", 0.12))}
    if "rough" in features:
        models["A"] = sc.RoughBergomi(0.05, *random.uniform([1, -0.8, 0.08], [1.8, -0.5, 0.2]))
    if "jumps" in features:
        models["B"] = sc.Bates(*heston(random, 0.2), *random.uniform([0.3, -0.12, 0.05], [1, -0.05, 0.1]))
    euro, dollar = (
        sc.HullWhite(random.uniform(0.02, 0.1), random.uniform(0.02, 0.03) / max(years, 1) ** 0.4)
        if "rates" in features
        else None
        for _ in range(2)
    )
    markets = {name: share_market(random, features, years, dollar) for name in "AB"}
    markets["FX"] = sc.Market(1.0, 0.03, 0.04, currency="EUR", foreign="USD", rate_model=euro)
    with_fx, pairs = random.choice([-0.45, 0.45]), [("USD", "A"), ("USD", "B"), ("EUR", "USD"), ("EUR", "FX")]
    return sc.Scenario(
        models,
        [SHORT_LIFE / 2, SHORT_LIFE, years / 2, years],
        market=markets,
        currency="EUR",
        driver_correlation=[[1, 0.6, with_fx], [0.6, 1, with_fx], [with_fx, with_fx, 1]],
        rate_correlation={pair: random.uniform(-0.2, 0.3) for pair in pairs} if euro else None,
        seed=int(random.integers(2**31)),
    )


def knock_out_with_a_right(barrier, rebate, looks):
    """Return the script of a call that ends at a lower barrier. Halfway, the holder may take a rebate."""

    def script(c):
        for before, time in itertools.pairwise(c.dates):
            c.end(c.reach(before, time, False) <= barrier * c.level(c.start))
            if time == c.dates[looks // 2]:
                c.holder_may_end(time, rebate)
        c.pay(c.expiry, np.maximum(c.performance(c.expiry) - 1, 0))

    return script


def trade_of(features, share, years):
    """Return an option near the money, so that its premium is large beside the noise of the paths."""
    life, is_basket = SHORT_LIFE if "short" in features else years, "basket" in features
    width, level, seasoned = 0.25 * life**0.5, 1 if is_basket else 100, "seasoned" in features
    basket = "worst" if "rights" in features else "average"
    terms = {"id": " ".join([*(each for each in OF_TRADES if each in features), share]), "expiry": life}
    terms |= {"underlying": ["A", "B"], "basket": basket} if is_basket else {"underlying": share}
    if {"quanto", "composite"} & features:
        terms |= {"currency": "EUR", "composite": "composite" in features}
    past = [[100.5, 101.0] if is_basket else 101.0] * seasoned
    terms |= {"start": -0.1} if seasoned else {}
    quarters, barrier = (life * np.arange(1, 5) / 4).tolist(), np.exp(-0.8 * width)
    if {"rights", "barrier"} <= features:
        script, looks = knock_out_with_a_right(barrier, 0.3 * width, 32), life * np.arange(1, 33) / 32
        return sc.Contract(fixings=looks.tolist(), script=script, past_fixings=past, **terms)
    if "rights" in features:
        strike = level * np.exp(0.3 * width)
        return sc.Bermudan(
            fixings=quarters, strike=strike, option="put", past_fixings=past * is_basket, **terms
        )
    terms |= {"strike": level * np.exp(-0.5 * width), "option": "call"}
    if "barrier" in features:
        knock_out = {"kind": "down-and-out", "barrier": level * barrier, "continuous": True}
        return sc.Barrier(past_fixings=past * is_basket, knocked=False, **knock_out, **terms)
    return sc.Asian(fixings=[-0.05] * seasoned + quarters, past_fixings=past * (1 + is_basket), **terms)


def misses(trades, scenario, paths):
    """Return what the paths pay less the day-0 value, and the joint error of that, as shares of the value."""
    valuation = sc.Valuation(sc.Portfolio(trades, integration="end-of-period"), scenario)
    run, today = valuation.run(paths), valuation.day0
    errors = np.hypot(run.errors["drift"][:, -1], today.value_error)
    return run.drift[:, -1] / today.value, errors / today.value


def some_of(random, features):
    while True:
        chosen = {each for each in features if random.random() < (0.15 if each == "short" else 0.4)}
        if not any(pair <= chosen for pair in APART):
            return chosen


def gaps(seed, lives, trades, paths):
    """Yield a row for each trade of each case."""
    for case, years in enumerate(lives):
        random = np.random.default_rng([seed, case])
        world = {each for each in OF_MARKETS if random.random() < 0.7}
        drawn = (
            trade_of(some_of(random, OF_TRADES), str(random.choice(["A", "B"])), years) for _ in range(trades)
        )
        book = list({each.id: each for each in drawn}.values())
        found = misses(book, scenario_of(random, world, years), paths)
        title = f"{years:g}Y: {', '.join(sorted(world))}"
        for trade, miss, error in zip(book, *found, strict=True):
            verdict = "" if abs(miss) <= max(0.015, 3 * error) else " MISSED"
            yield title if trade is book[0] else "", trade.id, f"{miss:+.2%}{verdict}", f"{error:.2%}"


if __name__ == "__main__":
    from printing import print_table  # here, since a test loads the rest from another folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=32_768)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trades", type=int, default=6)
    parser.add_argument("--years", type=float, nargs="*", default=[1, 1, 3, 10], help="one for each case")
    options = parser.parse_args()
    rows = gaps(options.seed, options.years, options.trades, options.paths)
    print_table(["Market", "Trade", "Paid less the day-0 value", "Standard error"], rows)
