"""Labels for a per-smile surrogate, from a pricer that takes many smiles at once."""

from collections.abc import Callable

import numpy as np

# Each smile has one strike in each band of z. Its ATM strike comes on top.
_BANDS = np.arcsinh(
    [-12.2, -7, -4, -2.7, -1.9, -1.2, -0.6, -0.25, 0, 0.25, 0.55, 0.9, 1.25, 1.6, 2.3, 4, 7.1]
)


def labelled_smiles(
    params: np.ndarray, deviations_at: Callable[[np.ndarray], np.ndarray], random: np.random.Generator
) -> dict[str, np.ndarray]:
    """Price smiles at random strikes, and return the columns that `train_smiles` takes.

    `deviations_at` prices log strikes (row, strike) at expiry 1.
    """
    atm = deviations_at(np.zeros((len(params), 1)))
    z = np.sinh(random.uniform(_BANDS[:-1], _BANDS[1:], (len(params), len(_BANDS) - 1)))
    strikes = np.where(abs(z * atm) < 45, z * atm, np.nan)
    found = np.hstack([atm, deviations_at(strikes)])
    columns = {"params": params, "log_strikes": np.hstack([0 * atm, strikes]), "deviations": found}
    columns["errors"] = 0 * found
    return {name: column[atm[:, 0] > 0].astype(np.float32) for name, column in columns.items()}
