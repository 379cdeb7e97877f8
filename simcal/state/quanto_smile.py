"""How an underlying's smiles differ in the measure of another currency."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from simcal.kernels.simd import Pack

Numbers = TypeVar("Numbers", np.ndarray, Pack)
# tests/pricing/test_joint_paths.py checks both, by prices on the two wings.
POWERS = 6  # of a polynomial; with fewer, a digital on a steep wing is 1.5% off
_REACH = 2.0  # ATM deviations, beyond which the change levels off, since few paths measure it there
ATM_VARIANCE, LOG_FAIR_VARIANCE = POWERS, POWERS + 1


def change(
    log_strikes: Numbers, terms: Sequence[Numbers], sqrt: Callable[[Numbers], Numbers]
) -> tuple[Numbers, Numbers]:
    """Return the change of the log implied variance at ln(strike / forward), and its slope in that.

    The `terms` are a polynomial's coefficients, and then the ATM total variance. Its variable is the distance
    from the forward in ATM deviations, squashed into (-1, 1).
    """
    width = terms[ATM_VARIANCE] * _REACH**2
    unit = 1 / sqrt(width + log_strikes * log_strikes)
    place, level, slope = log_strikes * unit, terms[POWERS - 1], 0 * unit
    for coefficient in terms[POWERS - 2 :: -1]:
        level, slope = level * place + coefficient, slope * place + level
    return level, slope * width * unit * unit * unit


class QuantoSmile(NamedTuple):
    """The `terms` (time, term, path) of `change` for some expiries. They are linear between `times`.

    The last term is the change of the log fair variance, for variance swaps.
    """

    times: np.ndarray
    terms: np.ndarray

    def locate(self, expiries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row before each expiry, and the share of the next row."""
        rows = self.times[1:-1].searchsorted(expiries)
        return rows, (expiries - self.times[rows]) / (self.times[rows + 1] - self.times[rows])

    def at(self, expiries: np.ndarray) -> np.ndarray:
        """Return the terms (term, expiry, path)."""
        rows, shares = self.locate(expiries)
        terms = self.terms[rows] + shares[:, None, None] * (self.terms[rows + 1] - self.terms[rows])
        return terms.swapaxes(0, 1)
