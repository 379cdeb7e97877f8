"""Tiny jobs of a run's later stages, which a spare core runs so that their kernels land in the cache.

Numba compiles one kernel at a time in a process. So a command's first run starts other processes, as
`python -m simcal.cli.precompile NUMBER COUNT`, each of which takes its share of the stages.
"""

import gc
import sys

import simcal as sc
from simcal.trades.trades import Trade


def _world() -> sc.Heston:
    return sc.Heston(v0=0.04, kappa=1.5, theta=0.04, sigma=0.5, rho=-0.7)


def _cva(trade: Trade) -> None:
    terms = sc.NettingSet("set", sc.Credit(hazard=0.02, recovery=0.4), sc.Collateral(minimum_transfer=1))
    book = sc.Portfolio([trade], [terms])
    sc.simulate(_world(), [0.25, 0.5], 64, market=sc.Market(rate=0.02), portfolio=book).cva.compute()


def _exposure() -> None:
    _cva(sc.European("call", netting_set="set", expiry=0.5, strike=100, option="call"))


def _contracts() -> None:
    _cva(sc.Asian("Asian", netting_set="set", expiry=0.5, fixings=4, strike=100, option="call"))


def _solver() -> None:
    grid = sc.Grid.of("default")
    sc.Solver(sc.Heston).fit(_world().surface(grid)[None], grid)


STAGES = _exposure, _solver, _contracts
"""With the slowest to compile first. A command itself starts with the paths and the fits."""

if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in the command: collecting is a twelfth of the compiler's time
    number, count = map(int, sys.argv[1:])
    for stage in STAGES[number::count]:
        stage()
