"""The two stages in which a direct net learns best fits: on simulated nodes, and then on markets as well.

The first stage needs the solver for each surface. In the second, searches start from the net's own answers,
so it is much shorter. Above all it teaches the net how closely the model can meet a market's surface. Without
that, the check rejects sound answers there.
"""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from simcal.calibration import training_sets
from simcal.calibration.direct import DirectNet
from simcal.calibration.monitor import excess_errors
from simcal.calibration.protocol import Status
from simcal.calibration.settings import job_record
from simcal.calibration.solver import Solver
from simcal.calibration.training import surrogate_learning
from simcal.calibration.training.direct_training import fit_direct, guided_examples, solved_examples
from simcal.calibration.training.refining import refined
from simcal.market.grid import Grid
from simcal.models.learned import with_surrogate
from simcal.nets.network import Network
from simcal.nets.training import Progress, silent
from simcal.scenarios.scenario import Scenario

HELD_OUT = 2000
"""The most surfaces that are kept out of training, for a net's report."""
_HELD_OUT_IF_SLOW = 100  # where the report prices with a slow model itself
# Enough to learn the markets, and gentle enough to keep what was learned of nodes: `accuracy.py shipped`.
_MARKET_STEPS, _MARKET_RATE = 8000, 3e-3


@dataclass(frozen=True)
class Stages:
    """The training of a net for the `solver`'s job on `grid`, with about `count` surfaces a stage."""

    solver: Solver
    grid: Grid
    count: int
    steps: int | None = None
    """Of each run of the optimiser, in place of the usual numbers."""
    seed: int = 0
    progress: Progress = silent
    markets: float = 0.25
    """The second stage's surfaces like a market's, for each node."""

    def on_nodes(self, scenario: Scenario | None = None) -> Network:
        """Train a new net on the nodes of all the models. With a `scenario`, half of them are its own."""
        grid, weights, progress = self.grid, self.solver.weights, self.progress
        space, random = self.solver.space(grid.expiries), np.random.default_rng(self.seed)
        size, held_out = space.family.training_size, HELD_OUT
        steps = self.steps or size.steps
        if surrogate_learning.is_slow(space.family, grid):
            learned = surrogate_learning.learn_surrogate(space, grid, self.count, steps, random, progress)
            space = dataclasses.replace(space, family=dataclasses.replace(space.family, learned=learned))
            held_out = _HELD_OUT_IF_SLOW
        vols = training_sets.surfaces(space.family, grid, self.count, scenario, random, progress)
        held = vols[-min(held_out, len(vols) // 10) :]
        fits = solved_examples(vols[: -len(held)], grid, space, weights, progress)
        settings: dict[str, Any] = {"seed": self.seed, "progress": progress}
        net = fit_direct(fits, space, hidden=(size.width,) * 3, steps=steps, **settings)
        if size.refining:
            # Refining needs no solving, so it can take more surfaces.
            random = np.random.default_rng([self.seed, 1])
            vols = training_sets.surfaces(space.family, grid, 3 * self.count, scenario, random, progress)
            net = refined(net, vols, grid, space, weights, steps=self.steps or size.refining, **settings)
        return self._reported(
            with_surrogate(net, space.family.learned) if space.family.learned else net, held
        )

    def on_markets(self, net: Network) -> Network:
        """Train a net from `on_nodes` further, on new nodes and on surfaces like a market's."""
        grid, weights, progress = self.grid, self.solver.weights, self.progress
        space, random = self.solver.space(grid.expiries), np.random.default_rng([self.seed, 2])
        vols = training_sets.surfaces_with_markets(
            space.family, grid, self.count, self.markets, random, progress
        )
        vols, held = np.split(vols, [-min(HELD_OUT, len(vols) // 10)])
        unchecked = DirectNet(self.solver.model, net=net, check=False, **self.solver.options())
        guesses = unchecked.fit(vols.reshape(-1, *grid.shape), grid).params
        fits = guided_examples(vols, guesses, grid, space, weights, progress)
        refining = space.family.training_size.refining
        steps = self.steps or refining or _MARKET_STEPS
        settings: dict[str, Any] = {"steps": steps, "seed": self.seed, "progress": progress}
        if refining:
            net = refined(net, fits.vols, grid, space, weights, fits.errors, **settings)
        else:
            hidden = tuple(len(bias) for bias in net.biases[:-1])
            net = fit_direct(fits, space, hidden=hidden, start=net, rate=_MARKET_RATE, **settings)
        return self._reported(net, held)

    def _reported(self, net: Network, vols: np.ndarray) -> Network:
        """Record in a net its job, and its accuracy, with check and repairs, on unseen surfaces."""
        model, grid, options = self.solver.model, self.grid, self.solver.options()
        record = job_record("direct", self.solver.space(grid.expiries).family, grid)
        net.about |= record | options | {"recipe": "simcal", "seed": self.seed}
        calibrator = DirectNet(model, net=net, **options)
        vols = vols.reshape(-1, *grid.shape)[: HELD_OUT // 20 if model.numerics.slow_exact_fits else None]
        with warnings.catch_warnings(action="ignore"):  # about repairs, which the report counts
            fit = calibrator.fit(vols, grid)
        excess = excess_errors(calibrator, vols, grid, fit.params, exact=not model.numerics.slow_reference)
        net.about["report"] = {
            "held-out surfaces": len(vols),
            "mean excess error, bp": float(np.nanmean(excess["excess_error"])),
            "99th percentile, bp": float(np.nanpercentile(excess["excess_error"], 99)),
            "repaired or failed, %": 100
            * float(np.isin(fit.status, [Status.REPAIRED, Status.FAILED]).mean()),
        }
        return net
