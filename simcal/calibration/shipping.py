"""The seeded command that makes the shipped nets.

    python -m simcal.calibration.shipping [NAME ...] [--work FOLDER]

Without names it makes those that are missing, surrogates first, since the direct nets learn from them. The
Monte Carlo smiles and each direct net's first stage are kept in the work folder, so an interrupted run goes
on where it stopped.
"""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from simcal.calibration.direct import SHIPPED_GRIDS, shipped_name
from simcal.calibration.solver import Solver
from simcal.calibration.training.stages import Stages
from simcal.market.grid import NAMED, Grid
from simcal.models.catalogue import MODELS
from simcal.models.family import Family
from simcal.nets.network import Network
from simcal.nets.storage import SHIPPED, load_net, save_net

_STEPS = {"direct-rough-bergomi-piecewise-long": 65_000}  # of the first stage, where the usual are not enough
# The second stage of the nets whose names match: see `history.py nets` and `accuracy.py shipped`. A shorter
# one serves many. Bates's valleys are so flat that it needs a longer one, with more surfaces like a market's.
_SECOND_STAGES: dict[str, dict[str, Any]] = {
    "direct-(bergomi-.*|rough-heston-.*|.*-piecewise-default)": {"count": 50_000, "steps": 4000},
    "direct-bates-.*": {"steps": 30_000, "markets": 0.6},
}


def _direct_net(work: Path, name: str, solver: Solver, grid: Grid) -> Network:
    """Train a direct net as `train` does, and keep its first stage in the work folder."""
    stages = Stages(solver, grid, solver.space(grid.expiries).family.training_size.examples)
    if not (first := work / f"{name}-on-nodes.safetensors").exists():
        save_net(dataclasses.replace(stages, steps=_STEPS.get(name)).on_nodes(), first)
    changes = next((each for names, each in _SECOND_STAGES.items() if re.fullmatch(names, name)), {})
    return dataclasses.replace(stages, **changes).on_markets(load_net(first))


def recipes() -> dict[str, Callable[[Path], Network]]:
    """Map each shipped net's name to the function that makes it, given the work folder."""
    families = [Family(model) for model in MODELS.values()]
    makers = {name: make for family in families for name, make in family.surrogate_recipes().items()}
    for grid, family in itertools.product(SHIPPED_GRIDS, families):
        model = family.model
        for curve in dict.fromkeys([family.default_curve, *["piecewise"] * family.has_curve]):
            name = shipped_name(Family.of(model, curve, NAMED[grid].expiries), grid)
            makers[name] = partial(
                _direct_net, name=name, solver=Solver(model, curve=curve), grid=NAMED[grid]
            )
    return makers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(recipes()))
    parser.add_argument("--work", type=Path, default=Path("build/training"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or [
        name for name in recipes() if not (SHIPPED / f"{name}.safetensors").exists()
    ]:
        net = recipes()[name](arguments.work)
        save_net(net, SHIPPED / f"{name}.safetensors", overwrite=True)
        print(name, net, flush=True)


if __name__ == "__main__":
    main()
