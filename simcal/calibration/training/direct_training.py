"""Fitting a direct net to surfaces and their best fits."""

from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.direct_kernel import ERROR_FLOOR, REST_FLOOR
from simcal.calibration.objective import Objective
from simcal.calibration.pricers import bumped_surrogate
from simcal.calibration.repricing import model_vols
from simcal.calibration.search import BestFits, Tuning
from simcal.calibration.space import Space
from simcal.market.grid import Grid
from simcal.nets.network import Network
from simcal.nets.training import Progress, train_network

_BLOCK = 4096
_LABELS = Tuning(tolerance=3e-4)
_FROM_GUESSES = Tuning(tolerance=5e-5, damping=1e-5, rounds=25)
_POOR_GUESS = 10  # bp. A guess that is this much worse than where it leads may lie in the wrong basin.
_LEADING = 32  # principal components that the net sees
_RIDGE = 0.01  # directions of the log vols that are smaller than this are not amplified
_PARAMETER_WEIGHT = 2e-3  # a unit error in a parameter's coordinate counts as this share of the vol


class Examples(NamedTuple):
    """Surfaces with their best fits."""

    vols: np.ndarray
    """(row, point)."""
    params: np.ndarray
    errors: np.ndarray
    curvatures: np.ndarray
    """(row, 1 + parameter, parameter): how the squared error grows away from `params`. See `minimise`."""


def level_of(vols: np.ndarray) -> np.ndarray:
    """Return the geometric mean vol of each flat surface."""
    return np.exp(np.log(vols, dtype=float).mean(axis=1))


def solved_examples(vols: np.ndarray, grid: Grid, space: Space, weights: Any, progress: Progress) -> Examples:
    """Label flat surfaces with their best fits, and leave out those that have none."""
    parts = []
    for first in range(0, len(vols), _BLOCK):
        rows = vols[first : first + _BLOCK]
        objective, level = Objective.on_grid(rows.reshape(-1, *grid.shape), grid, weights), level_of(rows)
        best, starts = BestFits(objective, space, level), space.starts(objective, level, 2)
        if space.family.slow_exact_fits:
            best.improve(space.family.surrogate(grid.expiries), starts, 1, tuning=_LABELS)
        else:
            best.solve(starts, 1, exact=False)
        parts.append([part[best.errors > 0] for part in (rows, best.params, best.errors, best.curvatures)])
        progress("Solving", min((first + _BLOCK) / len(vols), 1))
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def guided_examples(
    vols: np.ndarray, guesses: np.ndarray, grid: Grid, space: Space, weights: Any, progress: Progress
) -> Examples:
    """Do the work of `solved_examples` many times faster, by searching from a net's `guesses`."""
    if (surrogate := space.family.surrogate(grid.expiries)) is None:
        return solved_examples(vols, grid, space, weights, progress)
    parts, doubtful = [], []
    for first in range(0, len(vols), _BLOCK):
        rows, starts = vols[first : first + _BLOCK], guesses[first : first + _BLOCK]
        objective = Objective.on_grid(rows.reshape(-1, *grid.shape), grid, weights)
        best = BestFits(objective, space, level_of(rows))
        best.improve(bumped_surrogate(surrogate), starts[:, None], 1, tuning=_FROM_GUESSES)
        before = objective.fit_error(
            model_vols(space.family, starts, objective.expiries, objective.log_strikes)
        )
        sound = (objective.in_bp(before - best.errors) < _POOR_GUESS) & (best.errors > 0)
        if not (space.family.slow_reference or space.family.slow_exact_fits):
            sound &= ~best.near_edge(surrogate)
        parts.append([part[sound] for part in (rows, best.params, best.errors, best.curvatures)])
        doubtful.append(rows[~sound])
        progress("Solving", min((first + _BLOCK) / len(vols), 1))
    if len(rest := np.concatenate(doubtful)):
        parts.append(list(solved_examples(rest, grid, space, weights, progress)))
    # Training holds back the last rows, which must not be the doubtful ones alone.
    order = np.random.default_rng(0).permutation(sum(len(part[0]) for part in parts))
    return Examples(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))


def _coordinates(examples: Examples, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Convert the best fits to the net's targets, and give the derivatives of that change of variables.

    These are shaped (row, solver's coordinate, net's coordinate).
    """
    scaled = examples.params / space.scales(level_of(examples.vols))
    change = np.tile(np.eye(len(space.shift)), (len(scaled), 1, 1))
    for i in np.flatnonzero(space.pooled >= 0):
        j = space.pooled[i]
        rate, base = scaled[:, j], scaled[:, i] + space.shift[i]
        scaled[:, i] *= rate / (rate + 1)
        change[:, i, j] = -scaled[:, i] / rate**2 * (rate + space.shift[j]) / base
        change[:, i, i] = (scaled[:, i] + space.shift[i]) * (rate + 1) / rate / base
    return np.log(scaled + space.shift), change


def whitened(vols: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Whiten the log vols, and return the net's inputs with the arrays that make them."""
    logs = np.log(vols, dtype=float)
    values, vectors = np.linalg.eigh(np.cov(logs.T))
    matrix = (vectors / np.sqrt(np.maximum(values, 0) + _RIDGE**2))[:, ::-1]
    offset = -logs.mean(axis=0) @ matrix
    arrays = {"whitening": matrix, "offset": offset}
    limits = np.quantile(_components(vols, arrays)[1], 0.9997, axis=1)  # of a familiar surface
    return net_inputs(vols, arrays), arrays | {"limits": limits}


def _components(vols: np.ndarray, arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading principal components, and the sums of squares of those and of the rest."""
    components = np.log(vols, dtype=float) @ arrays["whitening"] + arrays["offset"]
    parts = np.split(components, [min(_LEADING, components.shape[1] - 1)], axis=1)
    return parts[0], np.array([(part**2).sum(axis=1) for part in parts])


def net_inputs(vols: np.ndarray, arrays: dict[str, np.ndarray]) -> np.ndarray:
    leading, sums = _components(vols, arrays)
    return np.column_stack([leading, np.log(sums[1] / (vols.shape[1] - leading.shape[1]) + REST_FLOOR)])


def fit_direct(
    examples: Examples,
    space: Space,
    *,
    hidden: tuple[int, ...],
    start: Network | None = None,
    **settings: Any,
) -> Network:
    """Train a direct net on the excess error and the distance to the best fit's surface, without repricing.

    If the net misses the best coordinates by m, the squared error rises by about m'(2 slope + bowl m), where
    `slope` and `bowl` are r'WJ and J'WJ at the best fit. The slope is 0 unless that fit is on a bound.

    A net to `start` from keeps its whitening. `settings` are those of `train_network`.
    """
    inputs, arrays = (
        whitened(examples.vols) if start is None else (net_inputs(examples.vols, start.arrays), start.arrays)
    )
    level, (targets, change) = level_of(examples.vols), _coordinates(examples, space)
    errors, curvatures = examples.errors / level, examples.curvatures / level[:, None, None] ** 2
    slopes, bowls = curvatures[:, :1] @ change, change.transpose(0, 2, 1) @ curvatures[:, 1:] @ change
    targets = np.column_stack([targets, np.log(errors + ERROR_FLOOR)])
    centre = targets.mean(axis=0).astype(np.float32)
    spread = np.maximum(targets.std(axis=0), 1e-6).astype(np.float32)
    # Past a bound on which the best fit lies, the answer is put back on it.
    floors, caps = (
        np.where(examples.params == end, 0, sign * 1e3) for end, sign in ((space.lower, -1), (space.upper, 1))
    )
    slopes = np.where((floors == 0) | (caps == 0), slopes[:, 0], 0)

    def loss(
        tf: Any, outputs: Any, wanted: Any, slope: Any, bowl: Any, floor: Any, cap: Any, error: Any
    ) -> Any:
        gaps = outputs * spread + centre - wanted
        miss = tf.clip_by_value(gaps[:, :-1], floor, cap)
        rise = tf.reduce_sum(miss * (2 * slope + tf.reduce_sum(bowl * miss[:, None], 2)), 1)
        rise = (
            tf.nn.relu(rise)
            + _PARAMETER_WEIGHT**2 * tf.reduce_sum(miss**2 + 0.01 * gaps[:, :-1] ** 2, 1)
            + 1e-9
        )
        misjudged = tf.sqrt((gaps[:, -1] * (error + ERROR_FLOOR)) ** 2 + 1e-7)
        total = tf.sqrt(error**2 + rise) - error + 0.5 * tf.sqrt(rise) + 0.5 * misjudged
        # The solver repairs a large miss whatever its size, so the loss levels off.
        return 10 * tf.math.log1p(200 * total)

    labels = [targets, slopes, bowls, floors, caps, errors]
    sizes = [*hidden, targets.shape[1]]
    start = start and start.then(np.diag(1 / spread), -centre / spread)
    net = train_network(inputs, labels, loss, sizes, start=start, **settings)
    net.arrays = arrays
    return net.then(np.diag(spread), centre)
