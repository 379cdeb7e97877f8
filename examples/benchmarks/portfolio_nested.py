"""Path-dependent trades in a rough Bergomi world with Heston pricing, against brute-force nested Monte Carlo.

The brute force shares only the Heston paths with simcal's valuation. Each node gets paths of its own, with
a step per daily fixing, and the payoffs are written out again here, on whole histories. The nodes are not the
pilot's. Both sides price a knocked-in barrier and a struck forward start under Heston, not from the surface.
"""

import numpy as np
from portfolio_book import MARKET, ROUGH, parser, path_dependent

import simcal as sc
from simcal.kernels.random import by_path, normals
from simcal.kernels.simd import LANES


def discounted_payoff(trade, spots):
    """From spots (path, fixing) at all of a trade's fixings, discounted to day 0."""
    last = spots[:, -1]
    sign = 1 if getattr(trade, "option", None) == "call" else -1
    match trade:
        case sc.ForwardStart():
            amount = np.maximum(sign * (last - trade.strike * spots[:, 0]), 0)
        case sc.Cliquet():
            returns = np.clip(spots[:, 1:] / spots[:, :-1] - 1, trade.local_floor, trade.local_cap)
            amount = np.clip(returns.sum(axis=1), trade.global_floor, trade.global_cap)
        case sc.Barrier():
            hit = (spots <= trade.barrier if "down" in trade.kind else spots >= trade.barrier).any(axis=1)
            amount = np.maximum(sign * (last - trade.strike), 0) * (hit if "-in" in trade.kind else ~hit)
        case sc.Asian():
            mean = np.exp(np.log(spots).mean(axis=1)) if trade.average == "geometric" else spots.mean(axis=1)
            amount = np.maximum(sign * (mean - trade.strike), 0)
        case sc.Payoff():
            amount = trade.payoff(spots)
    return amount * MARKET.discount(trade.expiry)


def discounted_note(trade, spots, now):
    """The payments after `now` of an autocallable with memory."""
    levels, times = spots[:, 1:] / spots[:, :1], trade.fixing_times[1:]
    called = levels >= trade.call_level
    alive = np.cumsum(called, axis=1) - called == 0
    earned = np.maximum.accumulate((levels >= trade.coupon_level) * np.arange(1, len(times) + 1), axis=1)
    repaid = 1.0 * called
    repaid[:, -1] = np.where(levels[:, -1] >= trade.protection_level, 1, levels[:, -1])
    flows = alive * (trade.coupon * np.diff(earned, prepend=0) + repaid)
    return (flows * MARKET.discount(times) * (times > now + 1e-9)).sum(axis=1)


def brute_force(trades, times, now, history, spot, params, paths, seed):
    """The value of each trade at one node, whose `history` holds the spot at the first of `times`."""
    ahead = times[len(history) :]
    process, steps = sc.Heston(*params).process(np.append(0, ahead - now)), range(len(ahead))
    draws = [normals(seed, stream, range(paths), steps)[0] for stream in (0, 1)]
    logs = np.empty((paths // LANES, len(ahead), LANES), np.float32)
    process.advance(process.start(paths // LANES), steps, *draws, 0, logs)
    spots, values = np.empty((len(times), paths), np.float32), []
    spots[: len(history)] = history[:, None]
    spots[len(history) :] = np.exp(by_path(logs, paths))
    spots[len(history) :] *= (spot * MARKET.forward(ahead) / MARKET.forward(now)).astype(np.float32)[:, None]
    for trade in trades:
        own = spots[times.searchsorted(trade.fixing_times - 1e-9)].T
        is_note = isinstance(trade, sc.Autocallable)
        paid = discounted_note(trade, own, now) if is_note else discounted_payoff(trade, own)
        values.append(trade.quantity * paid.mean() / MARKET.discount(now))
    return values


def errors(years, dates, nodes, inner_paths, calibrator):
    """Relative errors of EPE and 97.5% PFE, (2, trade, date), and the trades' names."""
    portfolio = sc.Portfolio(path_dependent(years), pricing=sc.Pricing(vanillas="model"))
    valuation = sc.Valuation(portfolio, sc.Scenario(ROUGH, dates, market=MARKET, seed=1), calibrator)
    paths, trades = range(10_000, 10_000 + nodes), valuation.portfolio.trades
    block, recalibration = valuation.block(paths), valuation.recalibration("underlying")
    times, history, found = np.append(0, valuation.fixing_times), np.full((nodes, 1), MARKET.spot), []
    for step in valuation.scenario.steps(paths):
        values = block.step(step, {"underlying": recalibration.step(step.implied_vol)}).values
        history = np.hstack([history, step["underlying"].fixings])
        each = enumerate(zip(history, step.spot, recalibration.latest, strict=True), step.index * nodes)
        exact = np.transpose(
            [brute_force(trades, times, step.time, *node, inner_paths, i) for i, node in each]
        )
        ours, theirs = (np.array([x.clip(0).mean(1), np.quantile(x, 0.975, axis=1)]) for x in (values, exact))
        found.append(ours / theirs - 1)
    return np.moveaxis(found, 0, -1), [trade.id for trade in trades]


if __name__ == "__main__":
    small = parser(__doc__).parse_args().small
    sizes = (1, [0.8], 100, 4096) if small else (2, [0.25, 0.7, 1.0, 1.45, 1.9], 1500, 8192)
    table, names = errors(*sizes, sc.DirectNet(sc.Heston))
    for label, rows in zip(("EPE", "PFE"), 100 * table, strict=True):
        print(f"{label + ' error in % at':20}", *(f"{date:6.2f}" for date in sizes[1]))
        for name, row in zip(names, rows, strict=True):
            print(f"{name:20}", *(f"{error:6.2f}" for error in row))
        print(f"largest {label} error: {abs(rows).max():.2f}%\n")
