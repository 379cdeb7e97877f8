"""Quantos, composites and contracts under stochastic rates, against what the scenarios' own paths pay.

Each case draws a market at random: a dollar share and an FX rate with stochastic vols, and perhaps
Hull-White rates in both currencies. The scenarios step by code of their own, so the mean of a trade's
discounted payments is an independent value. It should equal the day-0 value, as should the mean value with
the payments so far on each date between.
"""

import numpy as np
from portfolio_book import parser
from printing import print_table

import simcal as sc

CASES = [  # the model, the years, whether rates are stochastic, and the calibrator
    ("Heston", 2, False, None),
    ("Heston", 5, True, None),
    ("Heston", 5, True, sc.DirectNet(sc.Heston)),
    ("Heston", 10, True, None),
    ("Rough Bergomi", 3, True, None),
]


def random_model(random, kind, vol):
    rho = random.uniform(-0.8, -0.3) if vol > 0.15 else random.uniform(-0.4, 0.4)
    if kind == "Rough Bergomi":
        return sc.RoughBergomi(vol**2, random.uniform(0.8, 1.8), -abs(rho), random.uniform(0.08, 0.2))
    variances = vol**2 * random.uniform(0.7, 1.3, 2)
    return sc.Heston(variances[0], random.uniform(1, 2.5), variances[1], vol * random.uniform(1, 2.5), rho)


def random_scenario(random, kind, years, with_rates):
    euro, dollar = (
        sc.HullWhite(random.uniform(0.01, 0.1), random.uniform(0.006, 0.014)) if with_rates else None
        for _ in range(2)
    )
    pairs = [("EUR", "USD"), ("USD", "S"), ("EUR", "FX"), ("USD", "FX")]
    rho = random.choice([-1, 1]) * random.uniform(0.3, 0.6)
    return sc.Scenario(
        {"S": random_model(random, kind, 0.22), "FX": random_model(random, kind, 0.11)},
        years * np.array([0.25, 0.5, 0.75, 1]),
        market={
            "S": sc.Market(100, 0.04, 0.02, currency="USD", rate_model=dollar),
            "FX": sc.Market(0.9, 0.03, 0.04, currency="EUR", foreign="USD", rate_model=euro),
        },
        currency="EUR",
        driver_correlation=[[1, rho], [rho, 1]],
        rate_correlation={pair: random.uniform(-0.3, 0.3) for pair in pairs} if with_rates else None,
        steps_per_year=100,
    )


def trades(years):
    quanto = {"underlying": "S", "currency": "EUR", "expiry": years}
    call, high, low = {"option": "call"}, 100 * np.exp(0.2 * years**0.5), 100 * np.exp(-0.2 * years**0.5)
    quarters = round(4 * years)
    note = {"fixings": quarters, "coupon": 0.015, "protection_level": 0.7, "quantity": 100}
    return [
        sc.Forward("quanto forward", strike=0, **quanto),
        sc.European("quanto call", strike=high, **call, **quanto),
        sc.European("quanto put", strike=low, option="put", **quanto),
        sc.Digital("quanto digital", strike=high, **call, **quanto),
        sc.VarianceSwap("quanto variance", strike=0, fixings=3 * quarters, **quanto),
        sc.Asian("quanto Asian", strike=100, fixings=quarters, **call, **quanto),
        sc.Barrier(
            "quanto knock-in",
            strike=100,
            option="put",
            fixings=quarters,
            kind="down-and-in",
            barrier=low,
            **quanto,
        ),
        sc.Autocallable("quanto callable", call_level=None, issuer_call=True, **note, **quanto),
        sc.European("composite", strike=90, composite=True, **call, **quanto),
        sc.Asian("dollar Asian", underlying="S", expiry=years, strike=100, fixings=quarters, option="put"),
        sc.Touch(
            "FX touch in dollars",
            underlying="FX",
            currency="USD",
            expiry=years,
            fixings=quarters,
            kind="up-and-in",
            barrier=0.95,
        ),
    ]


def gaps(case, seed, paths):
    """Return the market's description, and the largest gaps of any trade as shares of its day-0 value."""
    kind, years, with_rates, calibrator = CASES[case]
    scenario = random_scenario(np.random.default_rng([seed, case]), kind, years, with_rates)
    book = trades(years)
    run = sc.Valuation(sc.Portfolio(book), scenario, calibrator).run(paths)
    drift, error = (each / run.trade_value[:, :1] for each in (run.drift, run.errors["drift"]))
    rates = "Hull-White" if with_rates else "fixed"
    yield f"{kind}, {years} years, {rates} rates" + ", refitted" * (calibrator is not None)
    for dates in (slice(-1, None), slice(None)):
        trade, date = np.unravel_index(abs(drift[:, dates]).argmax(), drift[:, dates].shape)
        yield f"{drift[:, dates][trade, date]:+.1%} +- {error[:, dates][trade, date]:.1%}, {book[trade].id}"


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--paths", type=int, default=32_768)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    given = options.parse_args()
    cases, paths = ([0], 64) if given.small else (given.cases, given.paths)
    titles = ["Market", "Largest gap to what is paid", "Largest gap on any date"]
    print_table(titles, (gaps(case, given.seed, paths) for case in cases))
