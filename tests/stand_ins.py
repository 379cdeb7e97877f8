import errno
from pathlib import Path

import numpy as np

import simcal as sc

HESTON = sc.Heston(v0=0.04, kappa=1.5, theta=0.04, sigma=0.5, rho=-0.7)
TIMES = [0.1, 0.5, 1.0]


class Smoother:
    """A cheap calibrator whose answer depends on the path's previous fit."""

    model = sc.Heston

    def __init__(self):
        self.fitted = 0

    def describe(self):
        return {}

    def fit(self, vols, grid, start=None):
        self.fitted += len(vols)
        vols = vols.astype(float)
        params = np.tile(HESTON.params, (len(vols), 1))
        params[:, 0] = vols[:, 0, 5] ** 2 if start is None else (vols[:, 0, 5] ** 2 + start[:, 0]) / 2
        return sc.Fit(params, vols[:, 0, 0], np.ones(len(vols)))


def fill_the_disk(patch, writes):
    """After that many files, a write stops half way."""
    original, left = Path.write_bytes, iter(range(writes))

    def write(path, data):
        if next(left, None) is None:
            original(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        original(path, data)

    patch.setattr(Path, "write_bytes", write)
