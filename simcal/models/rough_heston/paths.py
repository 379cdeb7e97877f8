"""Rough Heston paths that carry their forward variance curve.

The kernel is a sum of exponentials (Abi Jaber and El Euch, "Multifactor approximation of rough volatility
models", 2019), so the curve is xi(t + lag) plus a sum of factors y exp(-rate lag). A step starts from the
curve's mean v over it, and is Andersen's Heston step v -> v' without mean reversion. Its vol of vol is sigma
times twice the kernel's mean between two points of the step, which gives the step's variance, (v + v') / 2,
the true covariance with the spot. The shock then moves the factors. The curve's mean is kept exactly, and the
spot is a martingale.
"""

import math

import numpy as np

from simcal.kernels import vmath
from simcal.kernels.jit import kernel
from simcal.kernels.simd import Pack, View, blank_rows, lanewise
from simcal.market.curves import Curve
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.heston.paths import CONSTANTS, quadratic_exponential, step_constants
from simcal.models.process import keep_log_spot

_RATIO = 4.0
_LADDER = 0.06 * _RATIO ** np.arange(10)  # rates a year
FACTORS = len(_LADDER) + 2
# A state's rows are the log spot and the factors. Any parameters of its own follow.
_XI, _SIGMA, _RHO, _RATES = range(1 + FACTORS, 5 + FACTORS)
_WEIGHTS = _RATES + FACTORS
_SLOT = 1 + CONSTANTS + 3 * FACTORS  # rows of a step's constants
_TOGETHER = 4  # a step waits on the one before, so several tiles take turns


def exponentials(hurst: np.ndarray, kappa: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find rates r and weights w (row, FACTORS) whose sum of w exp(-r t) is the forward variance's response.

    Without mean reversion that is t^(alpha - 1) / Gamma(alpha), the integral of exp(-r t) r^-alpha
    sin(pi alpha) / pi. The trapezoid rule in ln r is used, with each endless tail merged into one term.
    """
    alpha = np.minimum(hurst + 0.5, 1 - 1e-7)[:, None]
    weights = np.sin(math.pi * alpha) / math.pi * math.log(_RATIO) * _LADDER ** (1 - alpha)

    def tail(power: np.ndarray) -> np.ndarray:
        return 1 / np.expm1(power * math.log(_RATIO))

    # The slow term keeps its tail's sums of w and w r, and the fast one those of w / r and w / r^2.
    slow, fast = tail(2 - alpha) / tail(1 - alpha), tail(alpha) / tail(1 + alpha)
    rates = np.hstack([_LADDER[0] * slow, _LADDER + 0 * alpha, _LADDER[-1] * fast])
    weights = np.hstack([weights[:, :1] * tail(1 - alpha), weights, weights[:, -1:] * tail(alpha) * fast])
    if (pulled := kappa > 0).any():
        # Mean reversion couples the factors. Their normal modes are exponentials again.
        roots = np.sqrt(weights[pulled])[..., None]
        coupling = kappa[pulled, None, None] * roots * roots.transpose(0, 2, 1)
        rates[pulled], modes = np.linalg.eigh(coupling + rates[pulled, None] * np.eye(FACTORS))
        weights[pulled] = (modes * roots).sum(axis=1) ** 2
    return rates, weights


def _decays(x: Pack) -> tuple[Pack, Pack, Pack]:
    """Return exp(-x), its mean over [0, x], and its mean over the lags between two points of [0, x]."""
    x = x.at_least(1e-20)
    fallen = -vmath.expm1(-x)
    mean = fallen / x
    return 1 - fallen, mean, (x < 0.03).select(1 - x * (1 / 3 - x * (1 / 12)), 2 * (1 - mean) / x)


@lanewise
def _prepare(params: View, tile: Pack, length: Pack, constants: View, slot: Pack) -> None:
    """Fill `constants` from row `slot` on for a step of this `length`.

    They are xi, Heston's step constants, and for each factor its decay, its mean decay over the step, and its
    loading on the variance's shock.
    """
    weights = [params[tile, _WEIGHTS + k, 0:] for k in range(FACTORS)]
    decays = [_decays(params[tile, _RATES + k, 0:] * length) for k in range(FACTORS)]
    terms = [weight * decay[2] for weight, decay in zip(weights, decays, strict=True)]
    response = sum(terms[1:], terms[0])
    rows = step_constants(
        response * 0, response * 0, params[tile, _SIGMA, 0:] * response, params[tile, _RHO, 0:], length
    )
    for weight, (kept, mean, _) in zip(weights, decays, strict=True):
        rows += [kept, mean, weight * mean / response]
    for row, constant in enumerate([params[tile, _XI, 0:], *rows]):
        constants[slot + row, 0:] = constant


@lanewise
def _step(
    state: View, tile: Pack, constants: View, slot: Pack, level: Pack, spot: View, own: View, draw: Pack
) -> None:
    xi, *rows = (constants[slot + row, 0:] for row in range(_SLOT))
    kept, means, loadings = (rows[CONSTANTS + j :: 3] for j in range(3))
    v = sum((state[tile, 1 + k, 0:] * means[k] for k in range(FACTORS)), xi + level).at_least(1e-12)
    move, new = quadratic_exponential(rows[:CONSTANTS], v, spot[tile, draw, 0:], own[tile, draw, 0:])
    state[tile, 0, 0:] += move
    for k in range(FACTORS):
        state[tile, 1 + k, 0:] = state[tile, 1 + k, 0:] * kept[k] + (new - v) * loadings[k]


@kernel
def _advance(
    state: np.ndarray,
    params: np.ndarray,
    levels: np.ndarray,
    lengths: np.ndarray,
    spot_normals: np.ndarray,
    own_normals: np.ndarray,
    skipped: int,
    record: np.ndarray,
) -> None:
    """Move all tiles through steps of these `lengths`.

    `params` is the state itself, or one tile for all. `levels` are a shared curve's means by step.
    """
    constants, shared = blank_rows(_TOGETHER * _SLOT), len(params) == 1
    for first in range(0, len(state), _TOGETHER):
        for i in range(len(lengths)):
            changed = lengths[i] != lengths[i - 1] or (i == 0 and first < len(params))
            for tile in range(first, min(first + _TOGETHER, len(state))):
                slot = 0 if shared else (tile - first) * _SLOT
                if changed and (tile == first or not shared):
                    _prepare(params, 0 if shared else tile, lengths[i], constants, slot)
                _step(state, tile, constants, slot, levels[i], spot_normals, own_normals, skipped + i)
                keep_log_spot(state, record, tile, i)


@lanewise
def _mean_decays(params: View, tile: Pack, horizon: Pack, decays: View) -> None:
    for k in range(FACTORS):
        decays[k, 0:] = _decays(params[tile, _RATES + k, 0:] * horizon)[1]


@lanewise
def _mean(state: View, tile: Pack, xi: View, decays: View, out: View) -> None:
    out[tile, 0:] = sum((state[tile, 1 + k, 0:] * decays[k, 0:] for k in range(FACTORS)), xi[0:])


@kernel
def _means(state: np.ndarray, params: np.ndarray, horizon: float) -> np.ndarray:
    """Return each path's mean forward variance over `horizon`: its factors' mean plus the xi of `params`."""
    out, decays = blank_rows(len(state)), blank_rows(FACTORS)
    for tile in range(len(state)):
        if tile < len(params):
            _mean_decays(params, tile, horizon, decays)
        _mean(state, tile, params[min(tile, len(params) - 1), _XI], decays, out)
    return out


def starting_state(params: np.ndarray) -> np.ndarray:
    """Make the state of paths with their own rows of a flat xi, sigma, rho, hurst and kappa."""
    zeros = np.zeros((len(params), FACTORS))
    xi, sigma, rho, hurst, kappa = params.T
    return lanes_of(np.column_stack([zeros, xi, sigma, rho, *exponentials(hurst, kappa)]))


class RoughHestonDynamics(Dynamics):
    """Paths with their own parameters, or that `share` sigma, rho, hurst and kappa, and a `curve`."""

    def __init__(self, share: tuple[float, ...] | None = None, curve: Curve | None = None) -> None:
        self._shared = None if share is None else starting_state(np.array([[0, *share]]))
        self._curve = curve or Curve([1], [0])

    def _params(self, state: np.ndarray) -> np.ndarray:
        return state if self._shared is None else self._shared

    def _levels(self, times: np.ndarray) -> np.ndarray:
        """Average the shared curve between each two `times`. It is 0 for paths with an xi of their own."""
        return (np.diff(self._curve.integral(times)) / np.diff(times)).astype(np.float32)

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        self.take_steps(state, times, normals[0], normals[1], 0, record)

    def take_steps(self, state: np.ndarray, times: np.ndarray, *draws: object) -> None:
        """Move the state through `times` in place, on `draws` as in `Process.advance`."""
        _advance(state, self._params(state), self._levels(times), np.diff(times).astype(np.float32), *draws)

    def signed_mean(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        """Return `mean_variance` before its floor. It is negative where the day-0 curve falls too fast."""
        horizon = max(horizon, 1e-6)
        level = self._levels(np.array([time, time + horizon]))
        return _means(state, self._params(state), np.float32(horizon)) + level

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        return np.maximum(self.signed_mean(state, time, horizon), np.float32(1e-10))

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        if self._shared is not None:
            return []
        horizon, rates, weights = max(horizon, 1e-6), state[:, _RATES:_WEIGHTS], state[:, _WEIGHTS:]
        # About the kernel's integral to the horizon and to a tenth of it. Their ratio stands for hurst.
        far, near = ((weights / (rates + np.float32(scale / horizon))).sum(axis=1) for scale in (1, 10))
        deviation = np.sqrt(self.mean_variance(state, time, horizon) * np.float32(horizon))
        return [np.log1p(state[:, _SIGMA] * far / deviation), state[:, _RHO], near / far]
