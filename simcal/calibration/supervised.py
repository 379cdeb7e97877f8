"""simcal's recipes for given pairs of parameters and surfaces.

`params` and `vols` are (row, column), and `box` the lowest and highest value of each parameter. Such sets are
small, so the whitening has a ridge and the weights decay.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from simcal.nets.network import Network, expanded
from simcal.nets.training import train_network

_SMALL_SET = 10_000  # rows; ridge and decay stand in for data, and shrink in larger sets
_ENOUGH_FOR_CURVES = 100_000  # rows, below which a set with curves is filled in
# These three were chosen on the first of five folds of the rough piecewise set, in `reproduce_paper.py`.
_FILLED_STEPS, _FILLED_RIDGE = 24_000, 0.005
_LEAST_GROWTH = 0.004  # of the total variance over an expiry. Less is seen as it is, and more by its log.


def _distance(knee: float) -> Callable[..., Any]:
    """Return a loss that is quadratic up to `knee`, and linear beyond."""
    return lambda tf, outputs, wanted: tf.sqrt(tf.reduce_sum((outputs - wanted) ** 2, 1) + knee**2)


def _fit(inputs: np.ndarray, targets: np.ndarray, width: int, knee: float = 0.01, **settings: Any) -> Network:
    usual: dict[str, Any] = {"batch": 256, "rate": 0.02, "decay": 0.1 * min(_SMALL_SET / len(inputs), 1)}
    settings["steps"] = settings["steps"] or max(20_000, min(len(inputs) // 2, 60_000))
    return train_network(
        inputs, [targets], _distance(knee), [width] * 3 + [targets.shape[1]], **usual | settings
    )


def _growth(vols: np.ndarray, expiries: np.ndarray) -> np.ndarray:
    """Return the `growth` with which `expanded` gives about the log of the total variance's relative growth.

    At a high vol of vol, a curve's late pieces add a hundredth to the total variance or less, which a net
    cannot resolve from the vols. Where noise makes the growth negative, the log begins above that noise.
    """
    logs = np.log(vols).reshape(len(vols), len(expiries), -1)
    spans = np.diff(np.log(expiries))[:, None]
    units = np.maximum(-2 * np.quantile(2 * np.diff(logs, axis=1) + spans, 0.005, axis=0), _LEAST_GROWTH)
    return np.array([2 / units, spans / units], np.float32).reshape(2, -1)


def fit_direct(
    params: np.ndarray, vols: np.ndarray, box: Any, expiries: np.ndarray, pieces: int, **settings: Any
) -> Network:
    """Train a net from surfaces at `expiries` to parameters, of which the first `pieces` are a curve."""
    growth = _growth(vols, expiries) if pieces > 1 else None
    ridge = max(0.03 * min(_SMALL_SET / len(vols), 1) ** 2, 1e-4)
    if pieces > 1 and len(vols) < _ENOUGH_FOR_CURVES:
        settings["steps"], ridge = settings["steps"] or _FILLED_STEPS, _FILLED_RIDGE
        params, vols = _filled_in(params, vols, box, pieces, **settings)
    if len(vols) > 5 * _SMALL_SET:
        # With rows to spare, the few hard ones can count by their squares without being memorised.
        settings |= {"knee": 0.1, "rate": 0.01, "decay": 0.005}
    inputs = expanded(vols, growth)
    values, vectors = np.linalg.eigh(np.cov(inputs.T))
    spreads, centre = np.sqrt(abs(values) + ridge**2), inputs.mean(axis=0).astype(np.float32)
    matrix = (vectors / spreads * np.sqrt(10 / (values / spreads**2).sum()))[:, -96:]
    unit, middle = np.maximum(box[1] - box[0], 1e-12) / 3, (box[1] + box[0]) / 2
    net = _fit((inputs - centre) @ matrix, (params - middle) / unit, 96, **settings)
    net.arrays["centre"], net.about["expanded"] = centre, True
    if growth is not None:
        net.arrays["growth"] = growth
    return net.after(matrix, np.zeros(matrix.shape[1])).then(np.diag(unit), middle)


def _filled_in(
    params: np.ndarray, vols: np.ndarray, box: Any, pieces: int, *, steps: int, **settings: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Enlarge a training set with many rows like the given ones, but with other curves.

    A few thousand rows cannot fill a dozen dimensions, least of all where a piece barely moves the surface.
    The forward map is much smoother than its inverse, so two nets learn it from the given rows. A new row
    moves a given one's curve far and its other parameters a little. Its surface is the nets', plus about
    their error on the given row. Rows that the first net finds hard are drawn more often.
    """
    random, width = np.random.default_rng(settings["seed"]), np.maximum(box[1] - box[0], 1e-12)
    places, logs, count = (params - box[0]) / width, np.log(vols), min(12 * steps, 400_000)

    def features(places: np.ndarray) -> np.ndarray:
        return np.hstack(
            [3 * places - 1.5, np.log(places + 0.05) + 0.8, np.log(1.05 - places[:, pieces:]) + 0.8]
        )

    def forward(rows: np.ndarray, steps: int) -> Network:
        values, vectors = np.linalg.eigh(np.cov(logs[rows].T))
        spreads, centre = 0.3 * np.sqrt(np.sqrt(abs(values)) + 0.002), logs.mean(axis=0)
        targets = (logs[rows] - centre) @ vectors / spreads
        net = _fit(features(places[rows]), targets, 96, steps=steps, decay=0.03, **settings)
        return net.then((vectors * spreads).T, centre)

    first = forward(np.arange(len(params)), steps // 3)
    hardness = (logs - first(features(places))).std(axis=1) + 1e-12
    chances = 0.6 * hardness / hardness.sum() + 0.4 / len(params)
    second = forward(random.choice(len(params), count // 2, p=chances), 2 * steps // 3)

    def surfaces(places: np.ndarray) -> np.ndarray:
        return 0.35 * first(features(places)) + 0.65 * second(features(places))

    rows, new = random.choice(len(params), count, p=chances), random.random((count, 1)) > 0.08
    reach = np.where(np.arange(params.shape[1]) < pieces, 0.3, 0.015) * random.lognormal(0, 0.5, (count, 1))
    moved = places[rows] + new * reach * random.standard_normal((count, params.shape[1]))
    moved = 1 - abs(1 - abs(moved) % 2)  # reflected into the box
    errors = (logs - surfaces(places))[rows] * (1 + new * random.normal(0, 0.5, (count, 1)))
    return box[0] + moved * (box[1] - box[0]), np.exp(surfaces(moved) + errors)


def fit_pricer(params: np.ndarray, vols: np.ndarray, box: Any, **settings: Any) -> Network:
    """Train a net from parameters to surfaces."""
    unit, middle, centre = np.maximum(box[1] - box[0], 1e-12) / 3, (box[1] + box[0]) / 2, vols.mean(axis=0)
    net = _fit((params - middle) / unit, (vols - centre) / vols.std(), 48, **settings)
    return net.after(np.diag(1 / unit), -middle / unit).then(vols.std() * np.eye(len(centre)), centre)


def range_error(found: np.ndarray, params: np.ndarray, box: Any) -> float:
    """Return the root mean square error of all parameters, in percent of each one's range."""
    return 100 * float(np.sqrt(np.mean(((found - params) / np.maximum(box[1] - box[0], 1e-12)) ** 2)))
