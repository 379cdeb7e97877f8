"""Training the per-smile surrogates."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from simcal.files import whole_file
from simcal.kernels.dense import stacked
from simcal.models.surrogate import coordinates, feature_rows, surrogate_vols
from simcal.nets.network import Network
from simcal.nets.training import train_network

UNTRAINED = stacked([np.eye(1)], [np.zeros(1)], ["linear"])
"""Layers for a surrogate that only computes its features."""


def log_uniform(random: np.random.Generator, low: float, high: float, size: int | None = None) -> Any:
    return np.exp(random.uniform(math.log(low), math.log(high), size))


def mixture(random: np.random.Generator, share: float, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Take each entry from `first` with probability `share`, and otherwise from `second`."""
    return np.where(random.random(len(first)) < share, first, second)


def kept_smiles(file: Path, sample: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Read the smiles in `file`, sampling them first if it is missing, so that training can resume."""
    if not file.exists():
        smiles = sample()
        with whole_file(file) as draft:
            np.savez(draft, allow_pickle=False, **smiles)
    return dict(np.load(file))


def root_variances(surrogate: Any, params: np.ndarray) -> np.ndarray:
    """Return the deviation that scales a surrogate's output, for each row at expiry 1.

    It is NaN outside the surrogate's domain.
    """
    outputs = 1 + surrogate.TERMS
    nothing = stacked([np.zeros((surrogate.FEATURES, outputs))], [np.zeros(outputs)], ["linear"])
    found = np.zeros((len(params), 1), np.float32)
    surrogate_vols(surrogate._replace(layers=nothing), params.astype(np.float32, "C"), found, True, found)
    return found[:, 0].astype(float)


def train_smiles(
    surrogate: Any,
    smiles: dict[str, np.ndarray],
    root_variance: np.ndarray,
    hidden: tuple[int, ...],
    fading: float = 2,
    **settings: Any,
) -> Network:
    """Fit a surrogate's net to smiles of expiry 1.

    `smiles` holds `params` (row, parameter), and `log_strikes`, `deviations` and their standard `errors`
    (row, strike), with the ATM strike first. `root_variance` is the deviation that the net's level
    multiplies. Errors in the wings count for less, the larger `fading` is.
    """
    features = np.empty((len(root_variance), surrogate.FEATURES), np.float32)
    feature_rows(surrogate, smiles["params"], features)
    deviations, (low, high) = smiles["deviations"], surrogate.Z_RANGE
    z = smiles["log_strikes"] / deviations[:, :1]
    known = np.isfinite(deviations) & (z > 1.02 * low) & (z < 1.02 * high)
    # Errors count in units of the ATM vol for z from -3 to 2, and ever less beyond.
    beyond = np.maximum(np.arcsinh(np.maximum(-z - 3, z - 2)), 0)
    weights = np.minimum(deviations / deviations[:, :1], 1.3) / (1 + fading * beyond)
    # A label's own error is correlated with its value, so it counts for less than its whole smile's.
    errors = np.where(known, smiles["errors"] / deviations[:, :1] * weights, 0)
    weights /= np.sqrt(1 + (errors / 0.015) ** 2 + (errors.mean(axis=1, keepdims=True) / 0.003) ** 2)
    noise = float(np.nanmedian(smiles["errors"] / deviations))
    targets = np.log(deviations / root_variance[:, None])
    labels = [np.where(known, column, 0) for column in (smiles["log_strikes"], targets, weights)]
    # Higher terms of the series are smaller, so the net's outputs are scaled to match.
    term_sizes = 1 / (1 + np.arange(-1, surrogate.TERMS).clip(0) / 2)

    def loss(tf: Any, outputs: Any, strikes: Any, wanted: Any, weight: Any, gate: Any, root: Any) -> Any:
        outputs = outputs * term_sizes.astype(np.float32) * gate
        u, x = coordinates(surrogate, strikes / (root * tf.exp(wanted[:, :1])), tf.asinh, tf.sqrt)
        basis = [tf.ones_like(x), x]
        while len(basis) < surrogate.TERMS:
            basis.append(2 * x * basis[-1] - basis[-2])
        smile = tf.reduce_sum(tf.stack(basis, 1) * outputs[:, 1:, None], 1)
        # Quadratic over the labels' noise, so that the noise averages out, and linear beyond.
        knee = max(8 * noise, 1e-3)
        return knee**2 * (tf.sqrt(1 + (weight * (outputs[:, :1] + u * smile - wanted) / knee) ** 2) - 1) * 2e6

    centre, spread = features.mean(axis=0), np.where(np.ptp(features, axis=0) > 0, features.std(axis=0), 1)
    labels += [features[:, :1], root_variance[:, None]]
    sizes = [*hidden, len(term_sizes)]
    net = train_network((features - centre) / spread, labels, loss, sizes, **settings)
    net = net.after(np.diag(1 / spread), -centre / spread).then(np.diag(term_sizes), 0 * term_sizes)
    held = slice(-len(z) // 20, None)
    found = np.empty_like(deviations[held])
    surrogate_vols(
        surrogate._replace(layers=net.layers),
        smiles["params"][held],
        smiles["log_strikes"][held],
        False,
        found,
    )
    gaps = (abs(found - deviations[held]) / deviations[held, :1])[(z[held] >= -3) & (z[held] <= 2)]
    net.about |= {"kind": "smile", "seed": settings["seed"]}
    net.about["report"] = {
        f"{label} validation gap, bp at 20% vol": 2000 * float(np.nanpercentile(gaps, percent))
        for label, percent in (("median", 50), ("99th percentile", 99))
    }
    return net
