"""Train a direct Heston net for one's own grid, save it and use it. Needs TensorFlow and a few minutes."""

import sys
import tempfile
from pathlib import Path

import simcal as sc

grid = sc.Grid([1 / 12, 0.25, 0.5, 1, 2, 3], z=[-2, -1.5, -1, -0.5, 0, 0.5, 1])
size = {"examples": 300, "steps": 50} if "--small" in sys.argv else {}
net = sc.train(sc.Heston, grid=grid, seed=1, **size)
print(net)

with tempfile.TemporaryDirectory() as folder:
    sc.save_net(net, Path(folder) / "own-grid.safetensors")
    calibrator = sc.DirectNet(sc.Heston, net=Path(folder) / "own-grid.safetensors")

world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
run = sc.simulate(world, times=[0.5, 1, 2], paths=1000, seed=1, grid=grid, calibrator=calibrator)
print(sc.backtest(run, calibrator).to_dataframe().round(3))
