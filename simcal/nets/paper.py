"""The two nets of Roeder and Dimitroff (arXiv 2007.03494), as they describe them.

`params` and `vols` are (row, column), and `box` the lowest and highest value of each parameter. A tenth of
the rows decides when to stop, where the authors used their test set.
"""

import math
from typing import Any

import numpy as np

from simcal.nets.network import Network
from simcal.nets.training import Progress, tensorflow

_BATCH, _EPOCHS, _PATIENCE = 256, 1000, 50


def zca(vols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and offset of ZCA whitening, which decorrelates columns without rotating them."""
    values, vectors = np.linalg.eigh(np.cov(vols.T))
    matrix = vectors / np.sqrt(np.maximum(values, 1e-14 * values[-1])) @ vectors.T
    return matrix, -vols.mean(axis=0) @ matrix


def direct_widths(inputs: int, outputs: int) -> list[int]:
    """List the widths of three hidden layers, which step evenly from inputs to outputs, and of the last."""
    return [int(width) for width in np.linspace(inputs, outputs, 5)[1:]]


def fit_direct(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    """Train the paper's net from surfaces to parameters.

    It has ZCA whitening, three SELU layers, and a hard sigmoid onto parameters scaled to [0, 1].
    """
    (matrix, offset), (low, high) = zca(vols), box
    layers = zip(direct_widths(vols.shape[1], params.shape[1]), ["selu"] * 3 + ["hard_sigmoid"], strict=True)
    net = _fit(
        vols @ matrix + offset, (params - low) / np.maximum(high - low, 1e-12), list(layers), **settings
    )
    net.about["weights_trained"] = net.size
    # Whitening magnifies rounding, so the mean is taken off before the float32 product.
    net.arrays["centre"] = vols.mean(axis=0).astype(np.float32)
    return net.after(matrix, net.arrays["centre"] @ matrix + offset).then(np.diag(high - low), low)


def fit_pricer(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    """Train the paper's net from parameters in [-1, 1] to standardised vols.

    It has ELU layers of 30 units: three for a model of five parameters, and otherwise four.
    """
    half, middle = np.maximum(box[1] - box[0], 1e-12) / 2, (box[1] + box[0]) / 2
    layers = [(30, "elu")] * (3 if params.shape[1] == 5 else 4) + [(vols.shape[1], "linear")]
    net = _fit((params - middle) / half, (vols - vols.mean(axis=0)) / vols.std(axis=0), layers, **settings)
    return net.after(np.diag(1 / half), -middle / half).then(np.diag(vols.std(axis=0)), vols.mean(axis=0))


def _fit(
    inputs: np.ndarray,
    targets: np.ndarray,
    layers: list[tuple[int, str]],
    steps: int | None,
    seed: int,
    progress: Progress,
) -> Network:
    """Minimise the mean squared error, with L2 of 1e-6, by Adam.

    The rate begins at 1e-3, and halves when progress stalls.
    """
    tf = tensorflow()
    keras, random = tf.keras, np.random.default_rng(seed)
    functions = {"hard_sigmoid": lambda x: tf.clip_by_value(0.2 * x + 0.5, 0, 1)}
    model = keras.Sequential([keras.Input(inputs.shape[1:])])
    for i, (width, name) in enumerate(layers):
        initial = keras.initializers.LecunNormal if name == "selu" else keras.initializers.GlorotUniform
        model.add(
            keras.layers.Dense(
                width,
                functions.get(name, name),
                kernel_initializer=initial(seed + i),
                kernel_regularizer=keras.regularizers.L2(1e-6),
            )
        )
    adam, used = keras.optimizers.Adam(1e-3), len(inputs) - len(inputs) // 10
    adam.build(model.trainable_variables)
    x, y = (tf.constant(part, tf.float32) for part in (inputs, targets))

    def error(rows: Any) -> Any:
        return tf.reduce_mean((model(tf.gather(x, rows)) - tf.gather(y, rows)) ** 2)

    # One compiled call an epoch: `model.fit` spends most of its time between such small batches.
    @tf.function(jit_compile=True, autograph=False)
    def epoch(batches: Any) -> Any:
        def step(i: Any, total: Any) -> Any:
            with tf.GradientTape() as tape:
                value = error(batches[i])
                penalised = value + sum(model.losses)
            adam.apply(tape.gradient(penalised, model.trainable_variables))
            return i + 1, total + value / batches.shape[0]

        training_error = tf.while_loop(lambda i, _: i < batches.shape[0], step, (0, 0.0))[1]
        return training_error, error(tf.range(used, len(inputs)))

    batches, history = math.ceil(used / _BATCH), []
    epochs = math.ceil(steps / batches) if steps else _EPOCHS
    for done in range(1, epochs + 1):
        losses = epoch(tf.constant(np.resize(random.permutation(used), (batches, _BATCH))))
        history.append((done * batches, *map(float, losses)))
        since_best = len(history) - 1 - int(np.argmin([check[2] for check in history]))
        if since_best == 0:
            best = model.get_weights()
        elif since_best >= _PATIENCE:
            break
        elif since_best % (_PATIENCE // 3) == 0:
            adam.learning_rate.assign(0.5 * adam.learning_rate)
        progress("Training", done / epochs)
    return Network(best[0::2], best[1::2], [name for _, name in layers], about={"history": history})
