"""Learning a surrogate for a user's model whose pricer is too slow to solve a training set with."""

import dataclasses
import time

import numpy as np

from simcal.calibration import training_sets
from simcal.calibration.space import Space
from simcal.calibration.training import direct_training
from simcal.errors import InputError
from simcal.market.grid import Grid
from simcal.models.family import Family
from simcal.models.learned import MAX_PARAMETERS, LearnedSurrogate
from simcal.models.surrogate_training import UNTRAINED, train_smiles
from simcal.nets.network import Network
from simcal.nets.training import Progress

_SLOW = 50e-6  # seconds a surface
_BANDS = np.arcsinh([-8.1, -5, -3.2, -2.2, -1.4, -0.7, 0, 0.5, 1, 1.6, 3, 5.1])  # a smile has a z in each
_SMILES_PER_EXPIRY = 100
_HIDDEN = (64, 64, 64)


def is_slow(family: Family, grid: Grid) -> bool:
    """Tell whether a model has neither a surrogate nor a quick formula."""
    if family.surrogate(grid.expiries) is not None:
        return False
    if family.pieces or not (family.model.broadcasts and family.model.defines("implied_vol")):
        return True
    params, start = family.random_params(200, np.random.default_rng(0)), time.thread_time()
    family.reference_vols(params, grid.times, np.zeros((len(params), *grid.shape)))
    return time.thread_time() - start > _SLOW * len(params)


def learn_surrogate(
    space: Space, grid: Grid, count: int, steps: int, random: np.random.Generator, progress: Progress
) -> Network:
    """Train a surrogate of a model's pricer, in two stages.

    A rough net on all the typical parameters shows where fits lie, and the final one learns mostly there.
    """
    family = space.family
    if family.pieces or len(family.names) > MAX_PARAMETERS:
        raise InputError(
            f"a surrogate is learned only for a flat curve and up to {MAX_PARAMETERS} parameters"
        )

    def trained(params: np.ndarray, steps: int) -> Network:
        smiles = _smiles(family, params.clip(space.lower, space.upper), grid, random, progress)
        blank = LearnedSurrogate(UNTRAINED, np.ones(1, np.float32), space.shift.astype(np.float32))
        roots, seed = np.sqrt(smiles["params"][:, -1]), int(random.integers(2**31))
        return train_smiles(
            blank, smiles, roots, _HIDDEN, steps=steps, seed=seed, rate=6e-3, progress=progress
        )

    rough = trained(family.random_params(count // 4, random), steps // 4)
    guide = dataclasses.replace(space, family=dataclasses.replace(family, learned=rough))
    vols = training_sets.surfaces(guide.family, grid, min(count, 5000), None, random, progress)
    fits = random.choice(
        direct_training.solved_examples(vols, grid, guide, None, progress).params, count - count // 3
    )
    near = (fits + space.shift) * np.exp(0.1 * random.standard_normal(fits.shape)) - space.shift
    return trained(np.concatenate([near, family.random_params(count // 3, random)]), steps)


def _smiles(
    family: Family, params: np.ndarray, grid: Grid, random: np.random.Generator, progress: Progress
) -> dict[str, np.ndarray]:
    """Price a smile for each row of parameters, in random order, as `train_smiles` takes them."""
    parts = []
    blocks = np.array_split(random.permutation(params), len(params) // _SMILES_PER_EXPIRY + 1)
    for done, rows in enumerate(blocks, 1):
        # A net serves one grid, so only its expiries are learned.
        expiry = grid.times[[done % len(grid.times)]]
        atm = family.reference_vols(rows, expiry, np.zeros((len(rows), 1, 1)))[:, 0] * np.sqrt(expiry)
        strikes = atm * np.sinh(random.uniform(_BANDS[:-1], _BANDS[1:], (len(rows), len(_BANDS) - 1)))
        wings = family.reference_vols(rows, expiry, strikes[:, None].copy())[:, 0] * np.sqrt(expiry)
        part = (
            np.insert(rows, rows.shape[1], expiry, axis=1),
            np.hstack([0 * atm, strikes]),
            np.hstack([atm, wings]),
        )
        parts.append([each[atm[:, 0] > 0] for each in part])
        progress("Pricing smiles", done / len(blocks))
    columns = [np.concatenate(each).astype(np.float32) for each in zip(*parts, strict=True)]
    if len(columns[0]) < len(params) // 4:
        raise InputError(
            f"{family.model.__name__} has no ATM vol for most of its parameters: narrow their bounds"
        )
    order = random.permutation(len(columns[0]))
    names = ("params", "log_strikes", "deviations", "errors")
    return {name: column[order] for name, column in zip(names, [*columns, 0 * columns[2]], strict=True)}
