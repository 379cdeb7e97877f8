"""SciPy's Sobol points, kept on disk. Importing scipy.stats for them is a fifth of a command's start-up."""

import contextlib
import io
import zipfile
from collections.abc import Callable

import numpy as np
import scipy

from simcal.files import WriteError, whole_file
from simcal.kernels.jit import cache_folder

MOST_DIMENSIONS = 21201  # that have published direction numbers


def _kept(name: str, draw: Callable[[], np.ndarray]) -> np.ndarray:
    """Read some points, or else `draw` and keep them. A file's checksum shows if it is damaged."""
    file = cache_folder() / f"scipy-{scipy.__version__}-numpy-{np.__version__}" / f"{name}.npz"
    with (
        contextlib.suppress(OSError, zipfile.BadZipFile, KeyError, ValueError),
        zipfile.ZipFile(file) as kept,
    ):
        return np.load(io.BytesIO(kept.read("points.npy")))
    points = draw()
    with contextlib.suppress(WriteError), whole_file(file, sync=False) as draft:
        np.savez(draft, points=points)
    return points


def direction_numbers(dimensions: int, bits: int) -> np.ndarray:
    """Return Sobol's first direction numbers (dimension, bit), as fractions."""

    def draw() -> np.ndarray:
        from scipy.stats import qmc

        # In Gray code order, point 2^(k + 1) - 1 is direction number k.
        sequence = qmc.Sobol(most, scramble=False).fast_forward(1)
        return np.vstack([sequence.fast_forward(2**k - 1).random(1) for k in range(bits)]).T

    most = min(max(1 << (dimensions - 1).bit_length(), 1024), MOST_DIMENSIONS)  # so that few files serve all
    return _kept(f"directions-{most}-{bits}", draw)[:dimensions]


def scrambled_points(dimensions: int, count: int) -> np.ndarray:
    """Return the first points (count, dimension) of one fixed scrambling."""

    def draw() -> np.ndarray:
        from scipy.stats import qmc

        return qmc.Sobol(dimensions, rng=0).random(count)

    return _kept(f"points-{dimensions}-{count}", draw)
