"""Training in TensorFlow. No other module imports it, and this one only when asked to train.

Small smooth nets reach errors several times lower with SOAP (Vyas et al., "SOAP: improving and stabilizing
Shampoo using Adam", 2024) than with Adam: it is Adam in the eigenbasis of each layer's gradient covariances.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simcal.errors import InputError
from simcal.nets.network import Network

Progress = Callable[[str, float], None]
"""Called with the name of a stage and the share of it that is done."""
_ROUND = 25  # steps between updates of the eigenbases
_CHECKS = 50  # of the validation loss, over a whole run
_PATIENCE = 15  # checks without a better validation loss


def silent(_stage: str, _done: float) -> None:
    """Ignore a report of progress."""


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow
    except ImportError:
        raise InputError("training needs TensorFlow: install simcal with its `train` extra") from None
    return tensorflow


class _SoapLayer:
    """A matrix whose last row is the bias, with its optimiser state."""

    def __init__(self, tf: Any, initial: np.ndarray) -> None:
        self.tf = tf
        self.weights, self.momentum, self.square = (
            tf.Variable(value, dtype=tf.float32) for value in (initial, 0 * initial, 0 * initial)
        )
        self.covariances = [tf.Variable(1e-20 * tf.eye(size)) for size in initial.shape]
        self.bases = [tf.Variable(tf.eye(size)) for size in initial.shape]

    def __call__(self, inputs: Any) -> Any:
        return self.tf.nn.bias_add(inputs @ self.weights[:-1], self.weights[-1])

    def descend(self, gradient: Any, rate: Any, decay: float) -> None:
        """Take one Adam step in the eigenbases, with weight `decay`."""
        tf, (left, right) = self.tf, self.bases
        self.momentum.assign(0.95 * self.momentum + 0.05 * gradient)
        rotated, momentum = (
            tf.matmul(left, each, transpose_a=True) @ right for each in (gradient, self.momentum)
        )
        self.square.assign(0.99 * self.square + 0.01 * rotated**2)
        step = tf.clip_by_value(momentum / (tf.sqrt(self.square) + 1e-12), -1.0, 1.0)
        self.weights.assign_sub(
            rate * (tf.matmul(left @ step, right, transpose_b=True) + decay * self.weights)
        )
        for covariance, rows in zip(self.covariances, (gradient, tf.transpose(gradient)), strict=True):
            covariance.assign(0.99 * covariance + 0.01 * tf.matmul(rows, rows, transpose_b=True))

    def update_bases(self) -> None:
        """Refine each eigenbasis by one power iteration, and reorder the squares by the new eigenvalues."""
        tf = self.tf
        for axis, (covariance, basis) in enumerate(zip(self.covariances, self.bases, strict=True)):
            image = (covariance / tf.linalg.trace(covariance)) @ basis + 1e-9 * basis
            order = tf.argsort(tf.reduce_sum(basis * image, axis=0), direction="DESCENDING")
            self.square.assign(tf.gather(self.square, order, axis=axis))
            basis.assign(tf.linalg.qr(tf.gather(image, order, axis=1))[0])


def train_network(
    inputs: np.ndarray,
    labels: Sequence[np.ndarray],
    loss: Callable[..., Any],
    sizes: Sequence[int],
    *,
    steps: int,
    seed: int,
    batch: int = 512,
    rate: float = 1e-2,
    decay: float = 0.005,
    start: Network | None = None,
    progress: Progress = silent,
) -> Network:
    """Fit a SiLU net with hidden and output `sizes` by minimising the mean of `loss(tf, outputs, *labels)`.

    The weights begin as those of `start`, or at random. Inputs should be of order 1. The last twentieth of
    the rows only picks the best weights and stops early; `about["history"]` lists the (step, training loss,
    validation loss) seen.
    """
    tf, random = tensorflow(), np.random.default_rng(seed)
    layers: list[_SoapLayer] = []
    for fan_in, fan_out in itertools.pairwise([inputs.shape[1], *sizes]):
        spread = (0.1 if len(layers) == len(sizes) - 1 else 1.0) / np.sqrt(fan_in)
        initial = spread * random.standard_normal((fan_in + 1, fan_out))
        if start is not None:
            initial = np.vstack([start.matrices[len(layers)], start.biases[len(layers)]])
        layers.append(_SoapLayer(tf, initial))
    used = len(inputs) - max(len(inputs) // 20, 1)
    columns = [np.asarray(column, np.float32) for column in (inputs, *labels)]
    training = [tf.constant(column[:used]) for column in columns]
    validation = [tf.constant(column[used:]) for column in columns]

    # XLA pays for the many small operations of a loss. TensorFlow's own kernels are faster for the layers.
    fused_loss = tf.function(lambda *rows: tf.reduce_mean(loss(tf, *rows)), jit_compile=True, autograph=False)

    def mean_loss(values: Any, *targets: Any) -> Any:
        for layer in layers[:-1]:
            values = tf.nn.silu(layer(values))
        return fused_loss(layers[-1](values), *targets)

    def descend(rows: list[Any], step_size: Any) -> Any:
        with tf.GradientTape() as tape:
            value = mean_loss(*rows)
        for layer, gradient in zip(layers, tape.gradient(value, [x.weights for x in layers]), strict=True):
            layer.descend(gradient, step_size, decay)
        return value

    @tf.function(autograph=False)
    def run_round(data: list[Any], picks: Any, step_size: Any) -> Any:
        def body(i: Any, total: Any) -> tuple[Any, Any]:
            return i + 1, total + descend([tf.gather(column, picks[i]) for column in data], step_size)

        total = tf.while_loop(lambda i, _: i < _ROUND, body, (0, 0.0), parallel_iterations=1)[1]
        for layer in layers:
            layer.update_bases()
        return total / _ROUND

    rounds = max(steps // _ROUND, 1)
    history: list[tuple[int, float, float]] = []
    for done in range(1, rounds + 1):
        # The step size rises over 12 rounds, and falls to 0 over the last 80% of the run.
        step_size = rate * min(done / 12, 1, 1.25 * (1 - (done - 0.9) / rounds))
        picks = random.integers(used, size=(_ROUND, batch))
        seen = run_round(training, tf.constant(picks), tf.constant(step_size, tf.float32))
        if done % max(rounds // _CHECKS, 1) and done < rounds:
            continue
        history.append((done * _ROUND, float(seen), float(mean_loss(*validation))))
        if not np.isfinite(history[-1][2]):
            raise InputError("training diverged: the loss is not finite")
        since_best = len(history) - 1 - int(np.argmin([check[2] for check in history]))
        if since_best == 0:
            best = [layer.weights.numpy() for layer in layers]
        progress("Training", done / rounds)
        # While the step size is high, the validation loss is too noisy to stop on.
        if since_best > _PATIENCE and done > 0.7 * rounds:
            break
    activations = ["silu"] * (len(sizes) - 1) + ["linear"]
    return Network([w[:-1] for w in best], [w[-1] for w in best], activations, about={"history": history})
