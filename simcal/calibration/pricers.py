"""The pricers that the solver and the check run on, in the form that `kernels.levenberg` takes."""

import functools
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError
from simcal.kernels import dense
from simcal.market.curves import Curve
from simcal.models.base import Family
from simcal.models.bergomi import surrogate as bergomi
from simcal.models.bergomi.model import Bergomi
from simcal.models.bergomi.montecarlo import cell_totals
from simcal.models.heston.fourier import implied_vols
from simcal.models.heston.model import Heston
from simcal.models.heston.surrogate import HestonSurrogate
from simcal.nets.storage import shipped

_SOLVER_TOLERANCE = 1e-8  # of prices; vols come out several digits better


class FourierPricer(NamedTuple):
    expiries: np.ndarray

    @staticmethod
    def jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> None:
        shape, jacobian = (
            (len(pricer.expiries), len(strikes) // len(pricer.expiries)),
            np.empty((len(strikes), 5)),
        )
        implied_vols(
            params,
            pricer.expiries,
            strikes.reshape(shape),
            _SOLVER_TOLERANCE,
            values.reshape(shape),
            jacobian,
        )
        for i in range(len(strikes)):
            for j in range(5):
                rows[i, j + 1] = jacobian[i, j]


class GridPricer(NamedTuple):
    """A net from parameters to the vols of one moneyness grid, as in the paper's two-step method."""

    layers: dense.Layers

    @staticmethod
    def jets(pricer: Any, params: Any, strikes: Any, values: Any, rows: Any) -> None:
        work = dense.workspace(pricer.layers)
        dense.copy_rows(dense.seeded(params), work[0], len(params))
        dense.copy_rows(dense.forward(pricer.layers, work, True), rows, len(rows))
        for i in range(len(rows)):
            values[i] = rows[i, 0]


@functools.lru_cache(64)
def surrogate_of(family: Family, expiries: tuple[float, ...]) -> Any:
    """The shipped per-smile surrogate of a family, on these expiries."""
    times = np.array(expiries)
    if family.model is Heston:
        return HestonSurrogate(shipped("heston").layers, times.astype(np.float32))
    if times[-1] > bergomi.MAX_EXPIRY * 1.0001:
        raise InputError(
            f"Bergomi models are fitted on expiries up to {bergomi.MAX_EXPIRY:g} years, not {times[-1]:g}"
        )
    ends, ones = family.pieces or (1.0,), np.ones((len(times), bergomi.CELLS, 1))
    pieces = [cell_totals(Curve(ends, unit), 0, times, bergomi.CELLS) for unit in np.eye(len(ends))]
    moments = np.concatenate([bergomi.moment_weights(totals, ones) for totals in pieces], axis=1)
    given = np.array([0.5, np.nan] if family.model is Bergomi else [np.nan, 0], np.float32)
    # Empty cells hold a tiny positive total, whose products would be slow subnormal numbers.
    moments[moments < 1e-20] = 0
    return bergomi.BergomiSurrogate(shipped("bergomi").layers, times.astype(np.float32), moments, given)
