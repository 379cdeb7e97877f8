"""Keras models as simcal's own networks."""

from typing import Any

import numpy as np

from simcal.kernels.dense import ACTIVATIONS
from simcal.nets.network import Network

_SKIPPED = ("InputLayer", "Dropout", "GaussianNoise")  # they do nothing after training


def from_keras(model: Any) -> Any:
    """Copy a plain stack of dense layers into a `Network`. Any other model is returned as it is."""
    layers = [layer for layer in model.layers if type(layer).__name__ not in _SKIPPED]
    names = [getattr(getattr(layer, "activation", None), "__name__", "") for layer in layers]
    # Keras's hard sigmoid has another slope than the paper's.
    known = all(name in ACTIVATIONS and name != "hard_sigmoid" for name in names)
    all_dense = all(type(layer).__name__ == "Dense" for layer in layers)
    if not (type(model).__name__ == "Sequential" and known and all_dense):
        return model
    matrices = [np.asarray(layer.kernel) for layer in layers]
    biases = [np.asarray(layer.bias) if layer.use_bias else np.zeros(layer.units) for layer in layers]
    return Network(matrices, biases, names)
