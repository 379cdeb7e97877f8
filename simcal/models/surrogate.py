"""Per-smile surrogates: one small net serves every expiry and level of a model.

From scale-free features the net gives a level a and the coefficients c of a Chebyshev series:

    ATM vol x sqrt(expiry) = deviation exp(gate a),   vol = ATM vol exp(gate u sum of c_n T_n(place)).

`deviation` is about the root of the expected total variance, and u and `place` are the `coordinates` of z.
The `gate` is the first feature. It vanishes with the vol of vol, so the Black-Scholes limit is exact. Outside
the domain a vol is NaN.

A model's surrogate is a named tuple with `layers`, `expiries`, the class constants `Z_RANGE`, `FOCUS`,
`TERMS` and `FEATURES`, and a traced method `features(params, expiry_index, read) -> (features, deviation,
inside)`. One that is no net has a static method `evaluate` instead. With `jets = staticmethod(smile_jets)`
the solver takes its derivatives, and without it bumps the parameters.
"""

import math
from typing import Any

import numpy as np
from numba.extending import overload

from simcal.kernels import vmath
from simcal.kernels.algebra import exp, log, value_of, where
from simcal.kernels.dense import as_jets, forward, gather, read, scatter, stored, workspace
from simcal.kernels.jit import OPTIONS, kernel
from simcal.kernels.simd import LANES, Cell, Pack, View, blank_rows, lanewise, pack_rows, span

MAX_ATM_DEVIATION = 10.0  # ATM vol x sqrt(expiry)
MAX_LOG_STRIKE = 40.0


def coordinates(surrogate: Any, z: Any, asinh: Any, sqrt: Any) -> tuple[Any, Any]:
    """Stretch z to u, which is 0 at the money, and return u and its place in [-1, 1] over Z_RANGE.

    FOCUS is the z that the series resolves best, and how strongly the coordinate zooms in on it.
    """
    centre, zoom = surrogate.FOCUS
    u = asinh((z - centre) * zoom)
    low, high = (
        end / math.sqrt(9 + end * end)
        for end in np.arcsinh(np.subtract(surrogate.Z_RANGE, centre) * zoom).tolist()
    )
    stretched = u + math.asinh(centre * zoom)
    return stretched, u / sqrt(u * u + 9) * (2 / (high - low)) - (high + low) / (high - low)


def _asinh(x: Any) -> Any:
    sign = (value_of(x) < 0).select(value_of(x).like(-1), 1)  # the side on which the sum does not cancel
    return log(x * sign + (x * x + 1).sqrt()) * sign


@lanewise
def _features(surrogate: Any, params: View, expiry: Pack, inputs: View, kept: View, jets: Any) -> None:
    """Fill the net's `inputs`. `kept` gets the gate, and the deviation or NaN outside the domain."""
    features, deviation, inside = surrogate.features(params, expiry, lambda pack: read(pack, jets))
    for row, feature in enumerate(features):
        inputs[row, 0:] = stored(feature)
    kept[0, 0:], kept[1, 0:] = stored(features[0]), inside.select(stored(deviation), math.nan)


@lanewise
def _smile(
    surrogate: Any, outputs: View, kept: View, expiry: Pack, on_z: Pack, vols: View, jets: Any
) -> None:
    """Replace the strikes in `vols` (strike, LANES) by their vols."""
    gate = read(kept[0, 0:], jets)
    atm = read(kept[1, 0:], jets) * exp(gate * read(outputs[0, 0:], jets))
    level = atm * (1 / surrogate.expiries[expiry].sqrt())
    unit = where(on_z, atm * 0 + 1, 1 / atm)
    low, high = surrogate.Z_RANGE
    # Three short loops overlap their rounds, where one long one waits on its own results.
    for i in span(vols.shape[0]):
        z = unit * vols[i, 0:]
        u, place = coordinates(surrogate, z, _asinh, lambda x: x.sqrt())
        z, deviation = value_of(z), value_of(atm)
        inside = (z >= low) & (z <= high) & (abs(z * deviation) <= MAX_LOG_STRIKE)
        vols[i, 0:] = (inside & (deviation <= MAX_ATM_DEVIATION)).select(stored(gate * u), math.nan)
        kept[2 + i, 0:] = stored(place)
    for i in span(vols.shape[0]):
        terms = [read(outputs[1 + j, 0:], jets) for j in range(surrogate.TERMS)]
        vols[i, 0:] = stored(read(vols[i, 0:], jets) * vmath.chebyshev(read(kept[2 + i, 0:], jets), terms))
    for i in span(vols.shape[0]):
        vols[i, 0:] = stored(level * exp(read(vols[i, 0:], jets)))


@lanewise
def _has_strikes(strikes: View, first: Pack, count: Pack) -> Pack:
    """Tell whether any of `count` rows from `first` on holds a strike that is not NaN."""
    found = Cell(strikes[0, 0:].like(0))
    for i in span(count):
        found.value = (abs(strikes[first + i, 0:]) >= 0).select(1, found.value)
    return (found.value > 0).any()


def _evaluate_net(
    surrogate: Any, params: np.ndarray, on_z: bool, vols: np.ndarray, work: np.ndarray, jets: Any
) -> None:
    count = len(vols) // len(surrogate.expiries)
    kept = blank_rows(2 + count)
    for expiry in range(len(surrogate.expiries)):
        if not _has_strikes(vols, expiry * count, count):
            continue
        _features(surrogate, params, expiry, work[0], kept, jets)
        outputs = forward(surrogate.layers, work, jets)
        _smile(surrogate, outputs, kept, expiry, on_z, vols[expiry * count : (expiry + 1) * count], jets)


def evaluate(surrogate: Any, params: Any, on_z: Any, vols: Any, work: Any, jets: Any) -> Any:
    """Replace the z or log strikes in `vols` (expiry x strike, LANES) by their vols, inside a kernel.

    `params` is (row, LANES), and `work` a `dense.workspace`.
    """
    return getattr(surrogate.instance_class, "evaluate", _evaluate_net)


overload(evaluate, jit_options=OPTIONS, strict=False)(evaluate)


def smile_jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> None:
    """Fill in a surrogate's vols and their derivatives by the parameters, for `kernels.levenberg`."""
    lanes = as_jets(params)
    for i in range(len(strikes)):
        for lane in range(LANES):
            rows[i, lane] = strikes[i]
    evaluate(pricer, lanes, False, rows, workspace(pricer.layers), True)
    for i in range(len(strikes)):
        values[i] = rows[i, 0]


@kernel
def surrogate_vols(
    surrogate: Any, params: np.ndarray, strikes: np.ndarray, on_z: bool, out: np.ndarray
) -> None:
    """Fill float32 `out` (surface, point) from float32 `params` and `strikes`, which may have one row."""
    work, lanes, vols = workspace(surrogate.layers), pack_rows(params.shape[1]), pack_rows(out.shape[1])
    for first in range(0, len(params), LANES):
        gather(params, first, lanes)
        gather(strikes, first, vols)
        evaluate(surrogate, lanes, on_z, vols, work, None)
        scatter(vols, out, first)


@kernel
def feature_rows(surrogate: Any, params: np.ndarray, features: np.ndarray) -> None:
    """Fill `features` (row, feature) with the net's inputs at the first expiry, for training."""
    lanes, inputs, more = pack_rows(params.shape[1]), pack_rows(features.shape[1]), pack_rows(2)
    for first in range(0, len(params), LANES):
        gather(params, first, lanes)
        _features(surrogate, lanes, 0, inputs, more, None)
        scatter(inputs, features, first)
