"""The time to read a portfolio of 100,000 trades, and one day from a chain of 200,000 rows."""

import datetime
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import simcal as sc
from simcal.formats.portfolio import read_trades
from simcal.kernels.black import black_price

rng, count = np.random.default_rng(0), 100_000
book = pd.DataFrame(
    {
        "id": [f"T{i}" for i in range(count)],
        "type": "european",
        "underlying": rng.choice([f"U{i}" for i in range(20)], count),
        "counterparty": rng.choice([f"C{i}" for i in range(200)], count),
        "expiry": np.datetime64("2024-03-04") + rng.integers(10, 1800, count),
        "option": rng.choice(["call", "put"], count),
        "strike": rng.uniform(50, 150, count).round(2),
        "quantity": rng.integers(-5000, 5000, count),
    }
)
axes = [pd.date_range("2024-03-04", periods=20), 7 * np.arange(4, 54), np.arange(50.0, 150), [True, False]]
chain = pd.MultiIndex.from_product(axes, names=["date", "days", "strike", "type"]).to_frame(index=False)
chain["price"] = black_price(0.4, 100, chain.strike, chain.days / 365, chain.type).round(4)
chain["type"] = np.where(chain.type, "C", "P")

with tempfile.TemporaryDirectory() as folder:
    for name, table, read in (
        ("portfolio", book, lambda path: read_trades(path, today=datetime.date(2024, 3, 4))),
        ("chain", chain, lambda path: sc.read_quotes(path, date="2024-03-04")),
    ):
        table.to_csv(path := Path(folder, f"{name}.csv"), index=False)
        seconds = []
        for _ in range(2):
            start = time.process_time()
            found = read(path)
            seconds.append(time.process_time() - start)
        print(f"{name}: {len(table):,} rows give {len(found):,} in {min(seconds):.2f} s")
