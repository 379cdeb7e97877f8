"""A euro worst-of note on shares in three currencies, with its hedges, read from three_currencies/."""

import dataclasses
import sys
from pathlib import Path

import simcal as sc

file = sc.read_scenario(Path(__file__).with_suffix("") / "scenario.toml")
if "--small" in sys.argv:
    light = dataclasses.replace(
        file.portfolio, pricing=sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=12)
    )
    file = dataclasses.replace(file, paths=128, portfolio=light)
found = sc.exposure_of(file.simulate())

print(f"In {file.scenario.currency}, by netting set:")
print(found[["cva", "cva_error", "dva", "fva", "peak_pfe"]].to_pandas().round())
print("\nBy trade, with the drift of its discounted value and payments, which should be 0:")
trades = found[["trade_cva", "drift", "drift_error"]].isel(time=-1, drop=True)
print(trades.assign(value=found.trade_value.isel(time=0, drop=True)).to_pandas().round())
