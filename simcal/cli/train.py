"""simcal train"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from simcal.cli.options import Json, fixed_parameter


def train(
    out: Annotated[Path, Option(help="The net file to write, such as my.safetensors.")],
    model: Annotated[str | None, Option(help="As in `simcal calibrate`; heston by default.")] = None,
    kind: Annotated[str, Option(help="direct, or surrogate for the solver.")] = "direct",
    recipe: Annotated[str, Option(help="simcal, or paper for Roeder and Dimitroff's nets.")] = "simcal",
    curve: Annotated[
        str | None,
        Option(help="Forward variance: flat, piecewise (local-vol's default), or a number of pieces."),
    ] = None,
    grid: Annotated[str | None, Option(help="default, long or paper.")] = None,
    expiries: Annotated[
        str | None, Option(metavar="A,B,...", help="Your own grid's expiries, in years,")
    ] = None,
    z: Annotated[str | None, Option(metavar="A,B,...", help="with its strikes as z")] = None,
    moneyness: Annotated[str | None, Option(metavar="A,B,...", help="or as strike / forward")] = None,
    delta: Annotated[str | None, Option(metavar="A,B,...", help="or as deltas, negative for puts.")] = None,
    weights: Annotated[
        str | None, Option(help="atm, vega, or one number for each point, expiry first.")
    ] = None,
    fix: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Hold a parameter. Repeatable.")
    ] = None,
    bound: Annotated[list[str] | None, Option(metavar="NAME=LOW,HIGH", help="Bound one. Repeatable.")] = None,
    scenario: Annotated[
        Path | None, Option(help="Learn this scenario file's nodes too, with its grid and calibrator.")
    ] = None,
    files: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="PARAMETERS SURFACES", help="Learn from your own two tables."),
    ] = None,
    examples: Annotated[int | None, Option(help="How many surfaces to generate.")] = None,
    steps: Annotated[int | None, Option(help="Of the optimiser.")] = None,
    seed: int = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    as_json: Json = False,
) -> None:
    """Train a direct net or a surrogate for your own grid, weights, bounds, scenario or data.

    It needs TensorFlow, from simcal's `train` extra.
    """
    import numpy as np

    from simcal.calibration import train as training
    from simcal.calibration.protocol import FIT_OPTIONS
    from simcal.cli.terminal import note, print_json, progress_bars, telling_of_compilation
    from simcal.errors import InputError
    from simcal.formats.scenario.reader import read_scenario
    from simcal.formats.surfaces import read_training_set
    from simcal.market.grid import Grid
    from simcal.models.catalogue import find_model
    from simcal.nets.storage import check_target, save_net

    check_target(out, overwrite)
    family, grids = find_model(model or "heston"), [Grid.of(grid)] if grid else []
    job: dict[str, Any] = {
        "kind": kind,
        "recipe": recipe,
        "curve": int(curve) if curve and curve.isdecimal() else curve,
        "fixed": dict(map(fixed_parameter, fix or ())),
    }
    job["bounds"] = {
        name.strip(): _numbers("--bound", ends) for name, _, ends in (b.partition("=") for b in bound or ())
    }
    with telling_of_compilation(), progress_bars() as add_bar:
        if expiries or z or moneyness or delta:
            strikes = {
                name: _numbers(f"--{name}", text)
                for name, text in (("z", z), ("moneyness", moneyness), ("delta", delta))
                if text
            }
            grids.append(Grid(_numbers("--expiries", expiries or ""), **strikes))
        if files:
            table = read_training_set(*files)
            job["curve"], params = training.in_model_order(family, table.names, table.params, table.grid)
            if curve not in (None, job["curve"]):
                raise InputError(f"--curve is {curve}, but the columns of {files[0]} make it {job['curve']}")
            job["data"], grids = (params, table.vols), [*grids, table.grid]
        if scenario:
            file = read_scenario(scenario)
            job["scenario"], grids = file.scenario, grids or [file.scenario.grid]
            if file.calibrator is not None and not model:
                family = file.calibrator.model
                for name in FIT_OPTIONS:
                    job[name] = job.get(name) or getattr(file.calibrator, name, None)
        job["grid"] = chosen = grids[0] if grids else Grid.of("default")
        if not all(chosen.matches(other) for other in grids):
            raise InputError("--grid, --expiries and --files each set the grid, and here they disagree")
        if weights and weights[0] in "0123456789.":
            if len(values := _numbers("--weights", weights)) != np.prod(chosen.shape):
                raise InputError(
                    f"--weights needs {np.prod(chosen.shape)} numbers on this grid, not {len(values)}"
                )
            job["weights"] = np.reshape(values, chosen.shape)
        elif weights:
            job["weights"] = weights
        job["curve"] = job["curve"] or family.numerics.default_curve
        bar = functools.cache(add_bar)
        job["progress"] = lambda stage, done: bar(stage)(round(1000 * done), 1000)
        net = training.train(family, examples=examples, steps=steps, seed=seed, **job)
    save_net(net, out, overwrite=overwrite)
    if as_json:
        print_json(net.about.get("report", {}))
    else:
        print(net)
    note(f"Saved as {out}. Use it as the `{'net' if kind == 'direct' else 'pricer'}` option.")


def _numbers(option: str, text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise typer.BadParameter(
            f"write numbers with commas between them, not {text!r}", param_hint=option
        ) from None
