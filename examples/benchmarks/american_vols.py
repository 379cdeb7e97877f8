"""American implied vols beside QuantLib's: the error and the time. Needs the `test` extra."""

import time

import numpy as np
import QuantLib as ql
from portfolio_book import parser
from printing import duration, print_table
from scipy.optimize import brentq

from simcal.market.american import american_vol

COUNT = 20 if parser(__doc__).parse_args().small else 2000
today = ql.Settings.instance().evaluationDate = ql.Date(4, 3, 2024)
rng = np.random.default_rng(0)
days, vol = np.exp(rng.uniform(np.log(5), np.log(1100), COUNT)).astype(int), rng.uniform(0.1, 0.8, COUNT)
rate, dividend = rng.uniform(0, 0.08, COUNT), rng.uniform(0, 0.06, COUNT)
z = rng.uniform(-1, 3, COUNT)  # standard deviations out of the money
call = rng.random(COUNT) < 0.5
strike = 100 * np.exp(np.where(call, z, -z) * vol * np.sqrt(days / 365))


def pricer(i, scheme):
    """QuantLib's price of option i as a function of its vol."""
    quote, basis = ql.SimpleQuote(0.2), ql.Actual365Fixed()
    curves = (ql.YieldTermStructureHandle(ql.FlatForward(today, x[i], basis)) for x in (dividend, rate))
    surface = ql.BlackConstantVol(today, ql.NullCalendar(), ql.QuoteHandle(quote), basis)
    process = ql.BlackScholesMertonProcess(
        ql.QuoteHandle(ql.SimpleQuote(100)), *curves, ql.BlackVolTermStructureHandle(surface)
    )
    option = ql.VanillaOption(
        ql.PlainVanillaPayoff(ql.Option.Call if call[i] else ql.Option.Put, strike[i]),
        ql.AmericanExercise(today, today + int(days[i])),
    )
    option.setPricingEngine(ql.QdFpAmericanEngine(process, scheme))

    def price(value):
        quote.setValue(value)
        return option.NPV()

    return price


def best_time(work):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        found = work()
        seconds.append(time.process_time() - start)
    return np.array(found), min(seconds) / len(found)


exact = [pricer(i, ql.QdFpAmericanEngine.highPrecisionScheme()) for i in range(COUNT)]
price = np.array([each(value) for each, value in zip(exact, vol, strict=True)])
# A price within a cent of exercise says nothing about the vol.
rows = np.flatnonzero(price > np.maximum(np.where(call, 100 - strike, strike - 100), 0) + 0.01)
fast = {i: pricer(i, ql.QdFpAmericanEngine.fastScheme()) for i in rows}
terms = [each[rows] for each in (strike, days / 365, rate, dividend, call)]
results = {
    "simcal": best_time(lambda: american_vol(price[rows], 100, *terms)),
    "QuantLib, fast scheme and Brent": best_time(
        lambda: [brentq(lambda x, i=i: fast[i](x) - price[i], 0.05, 1.5, xtol=1e-5) for i in rows]
    ),
}
table = []
for name, (found, seconds) in results.items():
    errors = 1e4 * abs(found - vol[rows])
    table.append((name, duration(seconds), f"{errors.mean():.3f} bp", f"{errors.max():.2f} bp"))
print_table([f"{len(rows):,} options", "Time for one vol", "Mean error", "Largest error"], table)
