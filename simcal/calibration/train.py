"""Training a net for a user's own job."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simcal.calibration import supervised, training_sets
from simcal.calibration.direct import DirectNet
from simcal.calibration.objective import BP, MAX_MEAN_VOL
from simcal.calibration.protocol import FIT_OPTIONS
from simcal.calibration.settings import job_record
from simcal.calibration.solver import Solver
from simcal.calibration.space import Space
from simcal.calibration.training.stages import HELD_OUT, Stages
from simcal.errors import InputError, floats, one_of, whole_number
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.catalogue import find_model
from simcal.models.family import Family
from simcal.nets import paper
from simcal.nets.network import Network
from simcal.nets.training import Progress, silent, tensorflow
from simcal.scenarios.scenario import Scenario

MAX_POINTS = 600


def train(
    model: type[Model],
    *,
    kind: str = "direct",
    recipe: str = "simcal",
    grid: Grid | str = "default",
    curve: str | int | None = None,
    weights: Any = None,
    fixed: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    scenario: Scenario | None = None,
    data: tuple[np.ndarray, np.ndarray] | None = None,
    examples: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Network:
    """Train a net for `DirectNet(net=...)`, or with kind="surrogate" for `Solver(pricer=...)`.

    It learns from `data` = (params, surfaces) or else from `examples` generated surfaces, of which half come
    from `scenario` if there is one. recipe="paper" is Roeder and Dimitroff's direct net, or their two-step
    pricer. For a model with a slow pricer, a surrogate is learned first and kept in the net.
    Accuracy on rows held out of training is stored as `net.about["report"]`. It needs TensorFlow.

    `model` is the class to fit, and `grid` that of the surfaces. `curve`, `weights`, `fixed` and `bounds` are
    as for `Solver`. The shapes of `data` are (row, parameter) and (row, expiry, strike). `steps` sets the
    length of the training, and `seed` its random numbers. `progress(stage, share)` is told how far it is.
    """
    solver = Solver(model, curve=curve, weights=weights, fixed=fixed, bounds=bounds)
    grid, random = Grid.of(grid), np.random.default_rng(whole_number("seed", seed, 0, 2**31 - 1))
    space = solver.space(grid.expiries)
    job = (one_of("kind", kind, ("direct", "surrogate")), one_of("recipe", recipe, ("simcal", "paper")))
    if not 2 <= math.prod(grid.shape) <= MAX_POINTS:
        raise InputError(
            f"nets are trained on grids of 2 to {MAX_POINTS} points, not {math.prod(grid.shape):,}"
        )
    if kind == "surrogate" and grid.axis != "moneyness":
        raise InputError("a surrogate is trained on a moneyness grid; the shipped one serves every z grid")
    best_fit = job == ("direct", "simcal") and data is None
    if scenario is not None and not best_fit:
        raise InputError("a scenario serves only simcal's own direct net, without data files")
    if data is not None and examples:
        raise InputError("examples counts generated surfaces, so it does not go with your own data")
    size = space.family.training_size
    count = whole_number("examples", examples or (size.examples if best_fit else 80_000), 100, 5_000_000)
    steps = steps and whole_number("steps", steps, 1, 10**7)
    tensorflow()
    if best_fit:
        stages = Stages(solver, grid, count, steps, seed, progress)
        net = stages.on_nodes(scenario)
        # A scenario says which surfaces will come, and a user's model may be for another kind of market.
        return stages.on_markets(net) if scenario is None and model.is_built_in() else net
    params, vols = _checked(*(data or training_sets.own_surfaces(space, grid, count, random)), space, grid)
    held, rows = np.split(random.permutation(len(params)), [min(HELD_OUT, max(len(params) // 50, 10))])
    box, pairs = (params.min(axis=0), params.max(axis=0)), (params[rows], vols[rows])
    settings: dict[str, Any] = {"steps": steps, "seed": seed, "progress": progress}
    recipes = paper if recipe == "paper" else supervised
    if job == ("direct", "simcal"):
        settings |= {"expiries": grid.times, "pieces": len(space.family.pieces)}
    net = (recipes.fit_direct if kind == "direct" else recipes.fit_pricer)(*pairs, box, **settings)
    net.about |= job_record(kind, space.family, grid) | solver.options() | {"recipe": recipe, "seed": seed}
    net.arrays |= {"lower": box[0], "upper": box[1]}
    net.about["report"] = {
        "held-out rows": len(held),
        "parameter error, % of range": supervised.range_error(
            recovered(net, vols[held], model), params[held], box
        ),
    }
    if kind == "surrogate":
        net.about["report"]["vol error, bp"] = float(
            np.sqrt(np.mean((net(params[held]) - vols[held]) ** 2)) / BP
        )
    return net


def recovered(net: Network, vols: np.ndarray, model: type[Model] | None = None) -> np.ndarray:
    """Return the parameters that a net from `train` finds for surfaces, with no check and no repair."""
    model, grid = model or find_model(net.about["model"]), Grid(**net.about["grid"])
    options = {name: net.about[name] for name in FIT_OPTIONS}
    direct = net.about["kind"] == "direct"
    calibrator = (
        DirectNet(model, net=net, check=False, **options) if direct else Solver(model, pricer=net, **options)
    )
    return calibrator.fit(vols.reshape(-1, *grid.shape), grid).params


def in_model_order(
    model: type[Model], titles: Sequence[str], params: np.ndarray, grid: Grid
) -> tuple[str, np.ndarray]:
    """Find which kind of curve a table of parameters has, and put its columns in the family's order.

    The paper's titles are understood too: nu for eta, H for hurst, and xi_0 for a flat curve or for v0.
    """
    names = [re.sub(r"[\W_]", "", title.casefold()) for title in titles]
    flat = Family.of(model, "flat")
    aliases = {re.sub(r"[\W_]", "", stem.casefold()): stem for stem in flat.stems}
    aliases |= {
        alias: stem for stem, each in zip(flat.stems, flat.parameters, strict=True) for alias in each.aliases
    }
    names = [aliases.get(name, name) for name in names]
    of_curve = [flat.has_curve and name.startswith(flat.stems[0]) for name in names]
    pieces = sorted(np.flatnonzero(of_curve).tolist(), key=lambda i: (len(names[i]), names[i]))
    curve = "piecewise" if len(pieces) > 1 else "flat"
    wanted = Family.of(model, curve, grid.expiries).names
    columns = pieces + [
        names.index(name) for name in wanted if name in names and not of_curve[names.index(name)]
    ]
    if not len(columns) == len(wanted) == len(names):
        raise InputError(f"{model.name} needs the columns {', '.join(wanted)}, not {', '.join(titles)}")
    return curve, params[:, columns]


def _checked(params: Any, vols: Any, space: Space, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Check the user's training data, and return parameters (row, parameter) and flat surfaces."""
    params, vols, names = floats("params", params), floats("surfaces", vols), space.family.names
    if params.shape[1:] != (len(names),) or vols.shape != (len(params), *grid.shape) or len(params) < 100:
        raise InputError(
            f"training needs at least 100 rows, each with {', '.join(names)} and a surface of shape "
            f"{grid.shape}, not params of shape {params.shape} and surfaces of shape {vols.shape}"
        )
    for row in np.flatnonzero(~space.admits(params))[:1]:
        raise InputError(
            f"row {row + 1} has {', '.join(names)} = {params[row].tolist()}, which the model cannot take"
        )
    for row in np.flatnonzero(~((vols > 0) & (vols < MAX_MEAN_VOL)).all(axis=(1, 2)))[:1]:
        raise InputError(f"row {row + 1} has a vol that is missing or not between 0 and {MAX_MEAN_VOL:g}")
    return params, vols.reshape(len(vols), -1)
