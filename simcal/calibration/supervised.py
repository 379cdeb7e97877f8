"""simcal's recipes for given pairs of parameters and surfaces.

`params` and `vols` are (row, column), and `box` the lowest and highest value of each parameter. Such sets are
small, so the whitening has a ridge and the weights decay.
"""

from typing import Any

import numpy as np

from simcal.nets.network import Network, expanded
from simcal.nets.training import train_network

_SMALL_SET = 10_000  # rows; ridge and decay stand in for data, and shrink in larger sets


def _distance(tf: Any, outputs: Any, wanted: Any) -> Any:
    return tf.sqrt(tf.reduce_sum((outputs - wanted) ** 2, 1) + 1e-4)


def _fit(inputs: np.ndarray, targets: np.ndarray, width: int, steps: int | None, **settings: Any) -> Network:
    settings |= {
        "steps": steps or max(20_000, min(len(inputs) // 2, 60_000)),
        "batch": 256,
        "rate": 0.02,
        "decay": 0.1 * min(_SMALL_SET / len(inputs), 1),
    }
    return train_network(inputs, [targets], _distance, [width] * 3 + [targets.shape[1]], **settings)


def fit_direct(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    inputs, ridge = expanded(vols), 0.03 * min(_SMALL_SET / len(vols), 1)
    values, vectors = np.linalg.eigh(np.cov(inputs.T))
    spreads, centre = np.sqrt(abs(values) + ridge**2), inputs.mean(axis=0).astype(np.float32)
    matrix = vectors / spreads * np.sqrt(10 / (values / spreads**2).sum())
    unit, middle = np.maximum(box[1] - box[0], 1e-12) / 3, (box[1] + box[0]) / 2
    net = _fit((inputs - centre) @ matrix, (params - middle) / unit, 96, **settings)
    net.arrays["centre"], net.about["expanded"] = centre, True
    return net.after(matrix, np.zeros(len(matrix))).then(np.diag(unit), middle)


def fit_pricer(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    unit, middle, centre = np.maximum(box[1] - box[0], 1e-12) / 3, (box[1] + box[0]) / 2, vols.mean(axis=0)
    net = _fit((params - middle) / unit, (vols - centre) / vols.std(), 48, **settings)
    return net.after(np.diag(1 / unit), -middle / unit).then(vols.std() * np.eye(len(centre)), centre)


def range_error(found: np.ndarray, params: np.ndarray, box: Any) -> float:
    """The root mean square over all parameters, in percent of each one's range."""
    return 100 * float(np.sqrt(np.mean(((found - params) / np.maximum(box[1] - box[0], 1e-12)) ** 2)))
