"""simcal's recipes for given pairs of parameters and surfaces.

`params` and `vols` are (row, column), and `box` the lowest and highest value of each parameter. Such sets are
small, so the whitening has a ridge and the weights decay.
"""

from typing import Any

import numpy as np

from simcal.nets.network import Network
from simcal.nets.training import train_network

_RIDGE = 0.01  # of the mean vol
_HIDDEN = (96, 96, 96)


def _distance(tf: Any, outputs: Any, wanted: Any) -> Any:
    return tf.sqrt(tf.reduce_sum((outputs - wanted) ** 2, 1) + 1e-4)


def _fit(
    inputs: np.ndarray, targets: np.ndarray, hidden: tuple[int, ...], steps: int | None, **settings: Any
) -> Network:
    # Decay stands in for data: the more rows, the less of it.
    decay, sizes = min(1500 / len(inputs), 0.3), [*hidden, targets.shape[1]]
    return train_network(
        inputs, [targets], _distance, sizes, steps=steps or 20_000, batch=256, decay=decay, **settings
    )


def fit_direct(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    values, vectors = np.linalg.eigh(np.cov(vols.T))
    spreads = np.sqrt(abs(values) + (_RIDGE * vols.mean()) ** 2)
    matrix, centre = (
        vectors / spreads * np.sqrt(10 / (values / spreads**2).sum()),
        vols.mean(axis=0, dtype=np.float32),
    )
    unit, middle = np.maximum(box[1] - box[0], 1e-12) / 3, (box[1] + box[0]) / 2
    net = _fit((vols - centre) @ matrix, (params - middle) / unit, _HIDDEN, **settings)
    net.arrays["centre"] = centre
    return net.after(matrix, np.zeros(len(matrix))).then(np.diag(unit), middle)


def fit_pricer(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    unit, middle, centre = np.maximum(box[1] - box[0], 1e-12) / 3, (box[1] + box[0]) / 2, vols.mean(axis=0)
    net = _fit((params - middle) / unit, (vols - centre) / vols.std(), (48, 48, 48), **settings)
    return net.after(np.diag(1 / unit), -middle / unit).then(vols.std() * np.eye(len(centre)), centre)


def range_error(found: np.ndarray, params: np.ndarray, box: Any) -> float:
    """The root mean square over all parameters, in percent of each one's range."""
    return 100 * float(np.sqrt(np.mean(((found - params) / np.maximum(box[1] - box[0], 1e-12)) ** 2)))
