"""Runs ORE's equity and FX exposure examples, unchanged, through `simcal ore`, and compares with ORE alone.

    python examples/benchmarks/ore_projects.py PATH/TO/ORE [equity] [fx]

For a trade that simcal values, it prints the gap to ORE's npv.csv, and the largest gap between the two EPE
profiles in standard errors of ORE's. For one that ORE keeps, it prints the change of its day-0 value.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from simcal.formats.ore_cube import read_cube


def main(checkout, *names):
    home = Path(checkout) / "Examples" / "Exposure"
    for name in names or ("equity", "fx"):
        with tempfile.TemporaryDirectory() as folder:
            out, command = Path(folder), [sys.executable, "-m", "simcal", "ore", f"Input/ore_{name}.xml"]
            subprocess.run([*command, "--out", out], cwd=home, check=True)
            npv = pd.read_csv(out / "ore_alone" / "npv.csv", index_col=0)["NPV(Base)"]
            alone, ours = (read_cube(each / "rawcube.csv") for each in (out / "ore_alone", out))
            for trade in pd.read_csv(out / "valued_by.csv").itertuples():
                theirs, new = (
                    np.maximum(x.values[list(x.trades).index(trade.Trade), 1:], 0) for x in (alone, ours)
                )
                live, errors = theirs.any(axis=1), theirs.std(axis=1) / np.sqrt(theirs.shape[1])
                gaps = (new.mean(axis=1) - theirs.mean(axis=1))[live]
                day0 = (
                    f"{trade.Day0 / npv[trade.Trade] - 1:+.3%}"
                    if trade.ValuedBy == "simcal"
                    else f"{trade.Day0 - trade.Day0OreAlone:+.2f}"
                )
                print(
                    f"{trade.Trade:28} {trade.ValuedBy:6} day 0 {day0}, EPE within "
                    f"{abs(gaps / errors[live]).max(initial=0):.1f} errors and "
                    f"{abs(gaps).max(initial=0) / max(theirs.mean(axis=1).max(), 1e-9):.1%} of its peak"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
