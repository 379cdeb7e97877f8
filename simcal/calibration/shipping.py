"""The seeded command that makes the shipped nets.

    python -m simcal.calibration.shipping [NAME ...] [--work FOLDER]

Without names it makes those that are missing, surrogates first, since the direct nets learn from them. The
Monte Carlo smiles are kept in the work folder, so an interrupted run goes on where it stopped.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from simcal.calibration.direct import SHIPPED_GRIDS, shipped_name
from simcal.calibration.train import train
from simcal.kernels.dense import stacked
from simcal.market.grid import NAMED
from simcal.models.base import Family
from simcal.models.bergomi import samples as bergomi_samples
from simcal.models.bergomi.montecarlo import edges
from simcal.models.bergomi.surrogate import CELLS, BergomiSurrogate, moment_weights
from simcal.models.catalogue import MODELS
from simcal.models.heston import samples as heston_samples
from simcal.models.heston.fourier import mean_variance
from simcal.models.heston.model import Heston
from simcal.models.heston.surrogate import HestonSurrogate
from simcal.models.surrogate_training import train_smiles
from simcal.nets.network import Network
from simcal.nets.storage import SHIPPED, save_net

_UNTRAINED = stacked([np.eye(1)], [np.zeros(1)], ["linear"])
_STEPS = {"direct-rough-bergomi-piecewise-long": 65_000}  # where the usual number is not enough
_SHARDS, _SHARD_SIZE = 48, 5000


def _heston_surrogate(_work: Path) -> Network:
    smiles = heston_samples.sample_smiles(300_000, seed=0)
    roots = np.sqrt([mean_variance.py_func(params, 1.0) for params in smiles["params"].astype(float)])
    surrogate = HestonSurrogate(_UNTRAINED, np.ones(1, np.float32))
    return train_smiles(surrogate, smiles, roots, (40, 40, 40), steps=50_000, seed=0, rate=6e-3, decay=0.002)


def _bergomi_surrogate(work: Path) -> Network:
    files = [work / f"bergomi-smiles-{seed}.npz" for seed in range(_SHARDS)]
    for seed, file in enumerate(files):
        if not file.exists():
            np.savez(
                work / "partial.npz", allow_pickle=False, **bergomi_samples.sample_smiles(_SHARD_SIZE, seed)
            )
            (work / "partial.npz").replace(file)
    shards = [dict(np.load(file)) for file in files]
    smiles = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
    lengths = np.diff(edges(CELLS))
    moments = moment_weights(np.array([[lengths], [lengths]]), np.eye(CELLS)[None])
    surrogate = BergomiSurrogate(_UNTRAINED, np.ones(1, np.float32), moments, np.full(2, np.nan, np.float32))
    roots = np.sqrt(smiles["params"][:, :CELLS] @ lengths)
    return train_smiles(
        surrogate, smiles, roots, (80, 80, 80), steps=30_000, seed=0, batch=1024, rate=6e-3, decay=0.005
    )


def _direct_net(_work: Path, **job: object) -> Network:
    return train(**job)  # type: ignore[arg-type]


def recipes() -> dict[str, Callable[[Path], Network]]:
    makers: dict[str, Callable[[Path], Network]] = {
        "heston": _heston_surrogate,
        "bergomi": _bergomi_surrogate,
    }
    for grid, model, curve in itertools.product(SHIPPED_GRIDS, MODELS.values(), ("flat", "piecewise")):
        if model is not Heston or curve == "flat":
            name = shipped_name(Family.of(model, curve, NAMED[grid].expiries), grid)
            makers[name] = partial(_direct_net, model=model, curve=curve, grid=grid, steps=_STEPS.get(name))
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
