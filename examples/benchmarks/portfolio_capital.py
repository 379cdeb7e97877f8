"""The processor time that capital adds to a share of the book in portfolio_bank.py, on one thread."""

import dataclasses
import time

import dask
from portfolio_bank import arguments
from portfolio_book import parser

import simcal as sc


def seconds(given, paths, capital):
    book, start = dataclasses.replace(given["portfolio"], capital=capital), time.process_time()
    run = sc.simulate(**given | {"portfolio": book}, paths=paths)
    run[["total_cva", *["total_kva"] * bool(capital)]].compute()
    return time.process_time() - start


if __name__ == "__main__":
    small, capital = parser(__doc__).parse_args().small, sc.Capital(cost=0.1)
    with dask.config.set(scheduler="sync"):
        seconds(arguments(3, 20, 4, 1, 2, years=1), 64, capital)  # to compile
        given = arguments(3, 475, 20, 5, 10) if small else arguments(20, 9500, 400, 100, 200)
        without, with_it = (seconds(given, 5000, each) for each in (None, capital))
    print(f"{without:.1f} s without capital, and {with_it:.1f} s with it: {with_it / without - 1:+.0%}")
