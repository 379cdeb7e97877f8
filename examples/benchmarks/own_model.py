"""A direct net for a user's model: the training time, then accuracy and cost on nodes not trained on.

    python examples/benchmarks/own_model.py [sabr] [merton]

SABR has a formula. Merton's model has only a characteristic function, so a surrogate is learned first.
"""

import runpy
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import any_grid
import numpy as np

import simcal as sc

Sabr = runpy.run_path(str(Path(__file__).parents[1] / "sabr.py"))["Sabr"]


@dataclass(frozen=True)
class Merton(sc.Model):
    vol: float = sc.parameter(low=0.01, high=2, start=0.2)
    intensity: float = sc.parameter(low=0.01, high=3, start=0.5)
    jump: float = sc.parameter(low=-0.8, high=0.3, start=-0.1)

    def characteristic_function(self, u, expiry):
        def exponent(p):
            return 0.5 * (self.vol * p) ** 2 + self.intensity * (np.exp(p * self.jump + 0.005 * p * p) - 1)

        return np.exp(expiry * (exponent(1j * u) - 1j * u * exponent(1)))


if __name__ == "__main__":
    grid = sc.Grid.of("default")
    for model in (Sabr, Merton):
        if model.name in (sys.argv[1:] or ["sabr"]):
            start = time.process_time()
            net = sc.train(model)
            print(f"{time.process_time() - start:.0f} s to train {net}", flush=True)
            any_grid.SAMPLE = 300 if model is Sabr else 50
            for world in (any_grid.ROUGH, sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7), Sabr(0.2, 0.6, -0.6)):
                any_grid.show(world, sc.DirectNet(model, net=net), any_grid.nodes(world, grid), grid)
