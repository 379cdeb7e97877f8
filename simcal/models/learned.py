"""A per-smile surrogate for any model, learned from its own pricer and stored with a direct net."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simcal.kernels.algebra import log
from simcal.kernels.dense import Layers
from simcal.kernels.simd import Pack, View
from simcal.nets.network import Network

MAX_PARAMETERS = 14
_PREFIX = "surrogate."


class _Arrays(NamedTuple):
    layers: Layers
    expiries: np.ndarray
    shifts: np.ndarray


class LearnedSurrogate(_Arrays):
    """The features are the logarithms of the expiry and of the shifted parameters.

    Training prices each smile at an expiry of its own, which then follows the parameters as a further row.
    """

    Z_RANGE = (-8.0, 5.0)
    FOCUS = (0.25, 1.0)
    TERMS = 15
    FEATURES = 2 + MAX_PARAMETERS

    def features(self: Any, params: View, index: Pack, read: Callable[[Pack], Any]) -> tuple[Any, Any, Pack]:
        size, last = self.shifts.shape[0], params.shape[0] - 1
        expiry = (last >= size).select(params[last, 0:], self.expiries[index])
        features = [expiry.like(1), log(expiry)]
        for i in range(MAX_PARAMETERS):
            row = (size - 1).at_most(i)
            features.append((size > i).select(log(params[row, 0:] + self.shifts[row]), 0))
        return features, expiry.sqrt(), expiry > 0


def with_surrogate(net: Network, surrogate: Network) -> Network:
    """Store in a direct net the surrogate that checks it, and return the net."""
    for i, (matrix, bias) in enumerate(zip(surrogate.matrices, surrogate.biases, strict=True)):
        net.arrays[f"{_PREFIX}{i}"] = np.vstack([matrix, bias])
    net.about["surrogate"] = surrogate.activations
    return net


def surrogate_in(net: Network) -> Network | None:
    """Return the surrogate that `with_surrogate` put in a direct net, or None."""
    if not (activations := net.about.get("surrogate")):
        return None
    layers = [net.arrays[f"{_PREFIX}{i}"] for i in range(len(activations))]
    return Network(
        [each[:-1] for each in layers], [each[-1] for each in layers], activations, about={"kind": "smile"}
    )
