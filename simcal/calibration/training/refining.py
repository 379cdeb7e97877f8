"""Further training of a direct net, on the fit error itself.

Where many parameters fit almost equally well, the solver's answers jump about a curved valley, and a net that
learns their mean leaves the valley. Here the loss reprices through the model's surrogate, so the net may find
a smooth way along the valley's floor. It needs no solved examples.
"""

import operator
from typing import Any

import numpy as np

from simcal.calibration.direct_kernel import ERROR_FLOOR
from simcal.calibration.objective import Objective
from simcal.calibration.space import Space
from simcal.calibration.training.direct_training import level_of, net_inputs
from simcal.kernels.vmath import chebyshev
from simcal.market.grid import Grid
from simcal.models.surrogate import coordinates
from simcal.nets.network import Network
from simcal.nets.storage import shipped
from simcal.nets.training import tensorflow, train_network


def _lifted(function: Any) -> Any:
    """Wrap a function of tensors so that it takes and returns `_Tensor`s."""
    return lambda *numbers: _Tensor(function(*(getattr(each, "tensor", each) for each in numbers)))


class _Tensor:
    """A tensor with the methods of a pack, so that a surrogate's `features` run in TensorFlow."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        tf = tensorflow()
        function = _lifted(tf.where if name == "select" else getattr(tf.math, name))
        return lambda *others: function(self, *others)


for _name in ("add", "sub", "mul", "truediv", "and", "lt", "le", "neg", "abs"):
    _function = getattr(operator, f"__{_name}__")
    setattr(_Tensor, f"__{_name}__", _lifted(_function))
    setattr(_Tensor, f"__r{_name}__", _lifted(lambda right, left, function=_function: function(left, right)))


def _vols(tf: Any, space: Space, grid: Grid, params: list[Any], log_strikes: Any) -> Any:
    """Price on the surrogate in TensorFlow, as `models.surrogate.evaluate` does in kernels.

    Each parameter is shaped (row, 1), and the strikes and vols (row, expiry, strike).
    """
    family, expiries = space.family, grid.times.astype(np.float32)
    surrogate, net = family.surrogate(grid.expiries), shipped(str(family.surrogate_name))
    rows = np.empty((len(params), 1), object)
    for row, column in zip(rows, params, strict=True):
        row[0] = _Tensor(column + 0 * expiries)
    on_tensors = surrogate._replace(expiries=[_Tensor(tf.constant(expiries))])
    features, deviation, _ = on_tensors.features(rows, 0, operator.itemgetter(0))
    values = tf.reshape(tf.stack([each.tensor for each in features], 2), (-1, len(features)))
    for matrix, bias, activation in zip(net.matrices, net.biases, net.activations, strict=True):
        values = values @ matrix.astype(np.float32) + bias.astype(np.float32)
        values = values if activation == "linear" else tf.nn.silu(values)
    level, *terms = tf.unstack(tf.reshape(values, (-1, len(expiries), 1, values.shape[1])), axis=3)
    gate = features[0].tensor[..., None]
    atm = deviation.tensor[..., None] * tf.exp(gate * level)
    u, place = coordinates(
        surrogate, tf.clip_by_value(log_strikes / atm, *surrogate.Z_RANGE), tf.asinh, tf.sqrt
    )
    return (
        atm / np.sqrt(expiries)[:, None] * tf.exp(tf.clip_by_value(gate * u * chebyshev(place, terms), -3, 3))
    )


def refined(
    net: Network,
    vols: np.ndarray,
    grid: Grid,
    space: Space,
    weights: Any,
    best_errors: np.ndarray | None = None,
    **settings: Any,
) -> Network:
    """Train `net` further, on its fit error to flat `vols`.

    Its estimate of the best error learns `best_errors`, or is kept without them.
    """
    inputs, level = net_inputs(vols, net.arrays), level_of(vols)
    before = net(inputs)
    if best_errors is not None:
        before[:, -1] = np.log(best_errors / level + ERROR_FLOOR)
    centre, spread = before.mean(axis=0).astype(np.float32), (before.std(axis=0) + 1e-3).astype(np.float32)
    objective = Objective.on_grid(vols.reshape(-1, *grid.shape), grid, weights)
    box, pooled = np.column_stack([space.shift, space.lower, space.upper]).tolist(), space.pooled

    def loss(
        tf: Any, outputs: Any, old: Any, scales: Any, level: Any, wanted: Any, strikes: Any, shares: Any
    ) -> Any:
        outputs, params = outputs * spread + centre, list[Any]()
        for i, (shift, low, high) in enumerate(box):
            value = scales[:, i : i + 1] * (tf.exp(tf.minimum(outputs[:, i : i + 1], 12)) - shift)
            if pooled[i] >= 0:
                value = value * (1 + 1 / params[pooled[i]])
            params.append(tf.clip_by_value(value, low, high))
        gaps = (_vols(tf, space, grid, params, strikes) - wanted) / level[:, None, None]
        best = tf.exp(old[:, -1])
        excess = tf.sqrt(tf.reduce_sum(shares * gaps**2, (1, 2)) + 1e-9) - (best - ERROR_FLOOR)
        moved = (outputs - old) / spread
        misjudged = tf.sqrt(((outputs - old)[:, -1] * best) ** 2 + 1e-7)
        # The pull towards the old answers keeps the net inside the surrogate's domain.
        total = tf.maximum(excess, -0.005) + 0.5 * misjudged + 1e-5 * tf.reduce_sum(moved**2, 1)
        return 10 * tf.math.log1p(100 * total)

    labels = [before, space.scales(level), level, objective.vols, objective.log_strikes, objective.weights]
    start = net.then(np.diag(1 / spread), -centre / spread)
    sizes = [len(bias) for bias in net.biases]
    better = train_network(
        inputs, labels, loss, sizes, start=start, batch=192, rate=4e-3, decay=0.002, **settings
    )
    better.arrays, better.about = net.arrays, net.about
    return better.then(np.diag(spread), centre)
