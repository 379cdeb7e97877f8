"""Roeder and Dimitroff (arXiv 2007.03494): their two methods and simcal's, on their five kinds of data.

    python examples/reproduce_paper.py [--data DIR] [--test-data DIR] [--recipes NAME ...] [--json FILE]
        [--folds K] [--seeds N]

DIR holds PREFIX_parameter.csv.gz and PREFIX_volatilities.csv.gz for each prefix below. Without --data the
sets are generated, at the sizes of the paper's Table 1. Without --test-data, 15% of the rows are kept for
testing, or with --folds each row is tested once, by a net trained on the other folds. --seeds repeats
all that, and each training has a seed of its own. Errors are the root mean square over all parameters and
seeds, in percent of each one's range. It needs TensorFlow.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import simcal as sc
from simcal.calibration.repricing import reference_vols
from simcal.calibration.supervised import range_error
from simcal.calibration.train import in_model_order, recovered
from simcal.calibration.training_sets import own_surfaces
from simcal.formats.surfaces import read_training_set
from simcal.nets.paper import zca

SKEWED, GRID = {"rho": (-0.95, -0.1)}, sc.Grid.of("paper")
# Model, curve, rows, and the ranges that differ from the usual ones.
SETS = {
    "RoughBergomiFlatForwardVariance": (sc.RoughBergomi, "flat", 40_000, SKEWED),
    "RoughBergomiPiecewiseForwardVariance": (sc.RoughBergomi, "piecewise", 80_000, {"eta": (0.5, 4)}),
    "1FactorFlatForwardVariance": (sc.Bergomi, "flat", 40_000, {"eta": (0.5, 4)}),
    "1FactorPiecewiseForwardVariance": (sc.Bergomi, "piecewise", 80_000, {"eta": (0.5, 4)} | SKEWED),
    "Heston": (sc.Heston, "flat", 12_000, {}),
}
RECIPES = {
    "paper_direct": ("direct", "paper"),
    "paper_two_step": ("surrogate", "paper"),
    "simcal": ("direct", "simcal"),
}


def read(folder, prefix, model):
    files = [
        next(folder.glob(f"{prefix}_{part}.csv*"), folder / f"{prefix}_{part}.csv")
        for part in ("parameter", "volatilities")
    ]
    table = read_training_set(*files)
    return in_model_order(model, table.names, table.params, table.grid)[1], table.vols


def with_generated_heston(params, vols, family, count, random):
    """The strikes whose cells the exact pricer reproduces, and training rows with generated ones added.

    The paper's Heston file holds strike 1 / x under the title x, at whole days, and noise in some far cells.
    Far strikes are dropped rather than short expiries, which alone show rho where sigma is small.
    """
    expiries, strikes = np.floor(365 * np.array(GRID.expiries)) / 365, -GRID.arrays[1]

    def priced(rows):
        return reference_vols(family, rows, expiries, np.broadcast_to(strikes, (len(rows), *GRID.shape)))

    sound = (abs(priced(params) - vols).max(axis=1) < 1e-5).mean(axis=0) > 0.999
    if sound.sum() < 4:
        return slice(None), (params, vols)
    more = random.uniform(params.min(axis=0), params.max(axis=0), (count, 5))
    print(f"  simcal's recipe uses {sound.sum()} strikes, and {count:,} generated rows as well")
    return sound, (np.concatenate([params, more]), np.concatenate([vols, priced(more)])[..., sound])


def draw(prefix, names, ranges, training_vols, params, nets, found, folder):
    figure = Figure(figsize=(16, 4 + 3.4 * np.ceil(len(names) / 4)), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[4, 3.4 * np.ceil(len(names) / 4)])
    before, after, loss, density = top.subplots(1, 4)
    flat = training_vols.reshape(len(training_vols), -1)
    for axes, rows, when in ((before, flat, "before"), (after, flat @ zca(flat)[0], "after")):
        image = axes.imshow(np.corrcoef(rows.T), vmin=-1, vmax=1, cmap="RdBu_r")
        axes.set(
            title=f"Correlation {when} whitening",
            xlabel="Point of the surface",
            ylabel="Point of the surface",
        )
    top.colorbar(image, ax=after)
    steps, *losses = np.transpose(next(iter(nets.values())).about["history"])
    loss.semilogy(steps, np.transpose(losses), label=["training", "validation"])
    loss.set(title=f"Training {next(iter(nets))}", xlabel="Step", ylabel="Loss")
    for recipe, values in found.items():
        errors = 100 * (values - params) / np.diff(ranges, axis=0)
        density.hist(
            errors.ravel(), np.linspace(-5, 5, 201), density=True, histtype="step", log=True, label=recipe
        )
    density.set(title="Test errors within 5%", xlabel="Error (% of range)", ylabel="Density")
    panels = bottom.subplots(int(np.ceil(len(names) / 4)), 4).ravel()
    for i, name in enumerate(names):
        for recipe, values in found.items():
            panels[i].plot(params[:, i], values[:, i], ".", markersize=2, label=recipe)
        panels[i].set(xlabel=f"Target {name}", ylabel=f"Predicted {name}")
    for axes in panels[len(names) :]:
        axes.remove()
    for axes in (loss, density, panels[0]):
        axes.legend(markerscale=5)
    figure.suptitle(prefix)
    figure.savefig(folder / f"{prefix}.png", dpi=80)


def splits(given, count, folds, seeds):
    """List each training's test rows. Rows from `given` on are a test set of their own."""
    if given < count or folds < 2:
        return seeds * [np.arange(given if given < count else round(0.85 * count), count)]
    return seeds * np.array_split(np.random.default_rng(0).permutation(count), folds)


def reproduce(prefix, arguments):
    (model, curve, count, bounds), random = SETS[prefix], np.random.default_rng(0)
    space = sc.Solver(model, curve=curve, bounds=bounds).space(GRID.expiries)
    typical = zip(space.family.stems, space.family.parameters, strict=True)
    ranges = np.array([bounds.get(stem, each.typical) for stem, each in typical]).T
    generated = not arguments.data
    params, vols = (
        own_surfaces(space, GRID, 300 if arguments.small else count, random)
        if generated
        else read(arguments.data, prefix, model)
    )
    given, found, wanted = len(params), {name: [] for name in arguments.recipes}, []
    if arguments.test_data:
        test = read(arguments.test_data, prefix, model)
        params, vols = np.concatenate([params, test[0]]), np.concatenate([vols, test[1]])
    for seed, held in enumerate(splits(given, len(params), arguments.folds, arguments.seeds)):
        known, nets = (np.delete(params, held, axis=0), np.delete(vols, held, axis=0)), {}
        for name in arguments.recipes:
            kind, recipe = RECIPES[name]
            strikes, data, steps = slice(None), known, None
            if name == "simcal" and model is sc.Heston and not generated:
                more, steps = 300 if arguments.small else 200_000, 12_000
                strikes, data = with_generated_heston(*known, space.family, more, random)
            job = {"grid": sc.Grid(GRID.expiries, moneyness=np.array(GRID.strikes)[strikes]), "curve": curve}
            job |= {"steps": 50 if arguments.small else steps, "seed": seed}
            nets[name] = sc.train(model, kind=kind, recipe=recipe, data=data, **job)
            found[name].append(recovered(nets[name], vols[held][..., strikes]))
            error = range_error(found[name][-1], params[held], ranges)
            print(f"  seed {seed}, {name}: {error:.3f}% on {len(held):,} rows", flush=True)
        wanted.append(params[held])
    found, wanted = {name: np.concatenate(parts) for name, parts in found.items()}, np.concatenate(wanted)
    draw(prefix, space.family.names, ranges, known[1], wanted, nets, found, arguments.figures)
    return {name: range_error(values, wanted, ranges) for name, values in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--test-data", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--figures", type=Path, default=Path("paper-figures"))
    parser.add_argument("--sets", nargs="+", choices=list(SETS))
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--folds", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="a quick trial on one set")
    arguments, results = parser.parse_args(), {}
    arguments.figures.mkdir(parents=True, exist_ok=True)
    try:
        for prefix in arguments.sets or list(SETS)[: 1 if arguments.small else None]:
            results[prefix] = reproduce(prefix, arguments)
            print(
                prefix,
                *(f"{name} {error:.3f}%" for name, error in results[prefix].items()),
                sep="  ",
                flush=True,
            )
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2))
    except sc.InputError as error:
        raise SystemExit(f"Error: {error}") from None
