"""Exposure with default settings, on 8,192 paths: its time beside ORE's, and its errors beside ORE's.

Shares follow Black-Scholes, with 60 monthly dates. The exact profiles come from a fine lattice of spots.
"""

import itertools
import time

import numpy as np
import ore_peer
import ore_peer_trades
from ore_peer import RATE, SPOT, VOL
from ore_peer_trades import MONTH_ENDS, SCRIPTED
from portfolio_book import BANK, parser
from printing import duration, print_table, rounded
from scipy.special import ndtr

import simcal as sc

DAYS = MONTH_ENDS[:60]
MONTHS = np.array(DAYS) / 365
TITLES = {"autocall": "autocallable", "barrier": "barrier", "asian": "Asian", "worstof": "worst-of on three"}


def european(i):
    """Return a trade for simcal and the same for ORE, as do `swap` and `scripted`."""
    days, strike, option, quantity = terms = ore_peer_trades.european_terms(i)
    ours = sc.European(str(i), expiry=days / 365, strike=strike, option=option, quantity=quantity)
    return ours, ore_peer_trades.european(*terms)


def swap(i):
    rate, notional = terms = ore_peer_trades.swap_terms(i)
    return sc.Swap(str(i), expiry=10, fixings=10, fixed_rate=rate, quantity=notional), ore_peer_trades.swap(
        *terms
    )


def scripted(kind, i):
    days, level = ore_peer_trades.scripted_terms(kind, i)
    terms = {"id": f"{kind} {i}", "expiry": 5, "fixings": [day / 365 for day in days]}
    call = terms | {"strike": level, "option": "call", "quantity": 1000}
    note = terms | {"coupon": 0.02, "protection_level": level, "quantity": 1e5}
    ours = {
        "barrier": lambda: sc.Barrier(barrier=150, kind="up-and-out", **call),
        "asian": lambda: sc.Asian(**call),
        "autocall": lambda: sc.Autocallable(**note),
        "worstof": lambda: sc.Autocallable(underlying=["A", "B", "C"], basket="worst", **note),
    }
    return ours[kind](), ore_peer_trades.scripted(kind, i)


def path_dependent(i):
    return scripted(SCRIPTED[i % len(SCRIPTED)], i // len(SCRIPTED))


def run(book, shares, days, paths, **settings):
    """Run simcal in the market of `ore_peer`. Without shares, the rate follows Hull-White."""
    rate_model = None if shares else sc.HullWhite(ore_peer.REVERSION, ore_peer.RATE_VOL)
    models = dict.fromkeys(shares or "A", sc.Heston(VOL**2, 1, VOL**2, 0, 0))
    scenario = sc.Scenario(
        models,
        np.array(days) / 365,
        market=sc.Market(SPOT, RATE, rate_model=rate_model),
        correlation=np.where(np.eye(len(models)), 1, ore_peer.CORRELATION),
    )
    portfolio = sc.Portfolio([ours for ours, _ in book], [sc.NettingSet("default", BANK)], **settings)
    return sc.Valuation(portfolio, scenario).run(paths)


def our_seconds(book, shares, days, paths, repeats):
    def once():
        start = time.process_time()
        run(book, shares, days, paths)
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def ore_run(book, *settings):
    return ore_peer.run([theirs for _, theirs in book], *settings)


def speed(small):
    paths, days, repeats = (64, DAYS[29::30], 1) if small else (8192, DAYS, 3)
    for kind in ["autocall"] if small else TITLES:
        book, shares = [scripted(kind, 0)], "ABC" if kind == "worstof" else "A"
        theirs = ore_run(book, shares, "amc", days, paths)[0]
        yield f"A whole run of one {TITLES[kind]}", our_seconds(book, shares, days, paths, repeats), theirs

    # Each side gets two books, whose sizes are far enough apart for its time to rise well above the noise.
    for title, make, shares, engine, our_sizes, their_sizes in (
        ("path-dependent trade", path_dependent, "A", "amc", (3, 15), (3, 9)),
        ("European", european, "A", "classic", (100, 1100), (5, 25)),
        ("swap", swap, "", "graph", (20, 1020), (20, 220)),
    ):
        if small:
            our_sizes = their_sizes = 1, 3
        if make is swap:
            paths, days = (paths, MONTH_ENDS[59::60]) if small else (2048, MONTH_ENDS)
        book, cells = list(map(make, range(our_sizes[1]))), paths * len(days)
        ours = [our_seconds(book[:size], shares, days, paths, repeats) for size in our_sizes]
        theirs = [ore_run(book[:size], shares, engine, days, paths)[0] for size in their_sizes]
        slopes = np.diff([ours, theirs]) / np.diff([our_sizes, their_sizes])
        yield f"A further {title}, for each path and date", *slopes.ravel() / cells


def exact_profile(kind, count):
    """Return the discounted EPE and the 97.5% PFE on each date, from a lattice of `count` spots.

    The lattice's cells end at 70, 100 and 150, where the trades' payments jump.
    """
    ends, width = np.log([3, 70, 100, 150, 3000]), np.log(1000) / count
    pieces = [np.linspace(a, b, round((b - a) / width), False) for a, b in itertools.pairwise(ends)]
    edges = np.concatenate([*pieces, ends[-1:]])
    spots, steps = np.exp((edges[1:] + edges[:-1]) / 2), np.diff([0, *DAYS])

    def chances(starts, days):
        mean, deviation = (RATE - VOL**2 / 2) * days / 365, VOL * np.sqrt(days / 365)
        return np.diff(ndtr((edges - np.log(starts)[:, None] - mean) / deviation))

    def fixing(month):
        """Return what is paid at each spot at the end of a month, and whether the trade goes on."""
        if kind == "barrier":
            return 1000 * np.maximum(spots - 100, 0) * (spots < 150) * (month == 60), spots < 150
        if kind == "autocall" and month % 3 == 0:
            redemption = np.where(spots < 70, 1000 * spots, 1e5) * (month == 60)
            return np.where(spots < 100, redemption, 102_000), spots < 100
        terms = [ore_peer_trades.european_terms(i) for i in range(100 if kind == "european" else 0)]
        due = [each[1:] for each in terms if each[0] == DAYS[month - 1]]
        paid = (size * np.maximum((spots - k) * (1 if side == "call" else -1), 0) for k, side, size in due)
        return sum(paid, 0 * spots), True

    moves, values = {days: chances(spots, days) for days in set(steps)}, [0 * spots]
    for month in range(60, 1, -1):
        (paid, goes_on), days = fixing(month), steps[month - 1]
        values.insert(0, moves[days] @ (paid + goes_on * values[0]) * np.exp(-RATE * days / 365))
    epe, pfe, alive = [], [], None
    for month, (days, value) in enumerate(zip(steps, values, strict=True), 1):
        alive = (chances(np.array([SPOT]), days)[0] if month == 1 else alive @ moves[days]) * fixing(month)[1]
        exposure, order = np.maximum(value, 0), np.argsort(-value)
        epe.append(np.exp(-RATE * MONTHS[month - 1]) * alive @ exposure)
        pfe.append(np.interp(0.025, np.cumsum(alive[order]) - alive[order] / 2, exposure[order]))
    return np.array(epe), np.array(pfe)


def accuracy(small):
    losses = (1 - BANK.recovery) * -np.diff(BANK.survival(np.append(0, MONTHS)))
    cases = [
        ("Up-and-out call", "barrier", [scripted("barrier", 0)], "amc"),
        ("Autocallable", "autocall", [scripted("autocall", 0)], "amc"),
        ("100 Europeans, netted", "european", list(map(european, range(100))), "classic"),
    ]
    for title, kind, book, engine in cases[: 1 if small else None]:
        paths, (epe, pfe) = 64 if small else 8192, exact_profile(kind, 300 if small else 3000)
        ours = run(book, "A", DAYS, paths, integration="end-of-period")
        theirs = ore_run(book, "A", engine, DAYS, paths)[1]
        cvas = ours.cva[0], losses @ theirs["EPE"][1:]
        gaps = (each[1:-1] / pfe[:-1] - 1 for each in (ours.pfe[0], theirs["PFE"].to_numpy()))
        yield (
            title,
            *(f"{cva / (losses @ epe) - 1:+.2%}" for cva in cvas),
            *(f"{np.sqrt(np.mean(each**2)):.2%}" for each in gaps),
        )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=("speed", "accuracy"))
    given = options.parse_args()
    if given.only != "accuracy":
        rows = (
            (work, duration(ours), duration(theirs), rounded(theirs / ours))
            for work, ours, theirs in speed(given.small)
        )
        print_table(["Work", "simcal", "ORE", "Ratio"], rows)
    if given.only != "speed":
        print_table(["Book", "Error of CVA", "ORE's", "RMS error of PFE", "ORE's"], accuracy(given.small))
