"""A trained dense network, which runs without TensorFlow."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError
from simcal.kernels import dense


def expanded(vols: np.ndarray, growth: np.ndarray | None = None) -> np.ndarray:
    """Make a net's inputs from flat surfaces: ln(vol) beside 10 vol^2.

    Logs suit a surface's shape, and squares its forward variances. The factor puts them on one scale.

    `growth` is a gain and an offset for each point past the first expiry. It adds the input
    asinh(gain d + offset) / 4, where d is the rise of ln(vol) from the expiry before.
    """
    with np.errstate(all="ignore"):
        columns = [logs := np.log(vols), 10 * vols * vols]
        if growth is not None:
            gain, offset = growth
            columns.append(np.arcsinh(gain * (logs[:, -len(gain) :] - logs[:, : len(gain)]) + offset) / 4)
        return np.hstack(columns)


@dataclass(eq=False, repr=False)
class Network:
    """Layers of (input, output) matrices, with whatever else its user needs.

    `arrays` holds further tensors, such as a whitening. `about` is JSON: what the net is for, how it was
    trained, and under "report" its held-out accuracy.

    `matrices`, `biases` and `activations` have an entry for each layer. Calling the net maps (row, input) to
    (row, output).
    """

    matrices: list[np.ndarray]
    biases: list[np.ndarray]
    activations: list[str]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        sizes = " > ".join(str(n) for n in (len(self.matrices[0]), *map(len, self.biases)))
        report = "".join(f"\n  {name}: {value:.4g}" for name, value in self.about.get("report", {}).items())
        return f"Network({self.about.get('kind', 'dense')}, {sizes}, {self.size:,} weights){report}"

    @property
    def size(self) -> int:
        """The number of weights and biases."""
        return sum(part.size for part in self.matrices + self.biases)

    @functools.cached_property
    def layers(self) -> dense.Layers:
        return dense.stacked(self.matrices, self.biases, self.activations)

    def __call__(self, inputs: ArrayLike) -> np.ndarray:
        """Run the net on inputs (row, input) in float32, and return (row, output).

        The inputs are first replaced by `expanded` ones if `about["expanded"]`, and `arrays["centre"]` is
        subtracted if there is one.
        """
        if self.about.get("expanded"):
            inputs = expanded(np.asarray(inputs), self.arrays.get("growth"))
        rows = np.ascontiguousarray(inputs, np.float32)
        if rows.shape[1:] != self.matrices[0].shape[:1]:
            raise InputError(f"this net takes (row, {len(self.matrices[0])}) inputs, not {rows.shape}")
        outputs = np.empty((len(rows), len(self.biases[-1])))
        dense.predict(self.layers, rows, self.arrays.get("centre", np.empty(0, np.float32)), outputs)
        return outputs

    def after(self, matrix: np.ndarray, bias: np.ndarray) -> Network:
        """Return a net that applies this one to inputs @ matrix + bias, at no extra cost."""
        first = self.matrices[0].astype(float)
        matrices = [matrix @ first, *self.matrices[1:]]
        biases = [bias @ first + self.biases[0], *self.biases[1:]]
        return Network(matrices, biases, self.activations, self.arrays, self.about)

    def then(self, matrix: np.ndarray, bias: np.ndarray) -> Network:
        """Return a net that gives outputs @ matrix + bias, at no extra cost if the last layer is linear."""
        matrices, biases, activations = [*self.matrices, matrix], [*self.biases, bias], self.activations
        if activations[-1] != "linear":
            return Network(matrices, biases, [*activations, "linear"], self.arrays, self.about)
        # einsum, unlike BLAS, gives the same bits in every worker.
        matrices[-2:] = [np.einsum("ij,jk", matrices[-2].astype(float), matrix)]
        biases[-2:] = [np.einsum("j,jk", biases[-2].astype(float), matrix) + bias]
        return Network(matrices, biases, activations, self.arrays, self.about)
