"""The errors of exposure profiles under Hull-White rates: a swap's between its resets, against ORE's.

With --data it also compares a swap and two FX trades with the exact profiles in that folder. Each file, such
as swap.csv, has the columns exact_epe and exact_ene for the years 0 to 10.
"""

from pathlib import Path

import numpy as np
import ore_peer
import ore_peer_trades
import pandas as pd
from portfolio_book import parser

import simcal as sc

EUR, USD = sc.HullWhite(0.03, 0.01), sc.HullWhite(0.05, 0.012)
FX = sc.Market(0.9, 0.03, 0.04, currency="EUR", rate_model=EUR, foreign="USD", foreign_rate_model=USD)
CORRELATIONS = {("EUR", "USD"): 0.5, ("EUR", "FX"): 0.2, ("USD", "FX"): -0.3}
BANK = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))]
TRADES = [
    sc.Swap("swap", expiry=10, fixings=10, fixed_rate=0.03, quantity=1e6),
    sc.Forward("fx_forward", expiry=10, strike=0.81, quantity=1e6),
    sc.CrossCurrencySwap(
        "xccy_swap", expiry=10, fixed_rate=0.03, quantity=9e5, foreign="USD", fx_rate=0.9, exchange="final"
    ),
]


def run(trades, times, paths):
    world = {"FX": sc.Heston(0.01, 1, 0.01, 0, 0)}
    scenario = sc.Scenario(world, times, market=FX, rate_correlation=CORRELATIONS, steps_per_year=12)
    return sc.Valuation(sc.Portfolio(trades, BANK, integration="end-of-period"), scenario).run(paths)


def against_exact(folder, paths):
    for trade in TRADES:
        found = run([trade], np.arange(1, 11), paths)
        exact = pd.read_csv(folder / f"{trade.id}.csv")
        for name in ("epe", "ene"):
            wanted = exact[f"exact_{name}"]
            gap = abs(getattr(found, name)[0] - wanted).max() / wanted.max()
            print(f"{trade.id} {name}: within {gap:.3%} of the peak")


def between_resets(our_paths, their_paths):
    """ORE fixes a period on its next date, so its dates are 5 days apart. Its errors are taken as ours."""
    theirs = ore_peer.run([ore_peer_trades.swap(0.03, 1e6)], "", "classic", range(5, 3651, 5), their_paths)[1]
    days = np.add.outer(np.arange(0, 3650, 365), [90, 180, 270, 360]).ravel()
    found = run(TRADES[:1], [*days / 365, 10], our_paths)
    for name in ("epe", "ene"):
        ours = getattr(found, name)[0, 1:-1]
        gaps = ours - theirs[name.upper()].to_numpy()[days // 5]
        errors = found.errors[name][0, 1:-1] * np.sqrt(1 + our_paths / their_paths)
        print(
            f"between resets, {name}: within {abs(gaps).max() / ours.max():.2%} of the peak of ORE's,",
            end=" ",
        )
        print(f"or {abs(gaps / errors).max():.1f} standard errors")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--data", type=Path)
    given = options.parse_args()
    our_paths, their_paths = (64, 16) if given.small else (65_536, 4096)
    if given.data:
        against_exact(given.data, our_paths)
    between_resets(our_paths, their_paths)
