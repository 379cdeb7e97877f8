"""Implied vols of a model that has only a characteristic function."""

from typing import Any

import numpy as np

from simcal.errors import together
from simcal.models.characteristic import deviations
from simcal.models.stepping import fields_of, with_fields


def characteristic_vols(model: Any, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
    """Invert a model's characteristic function to implied vols.

    Its fields may be arrays. Strikes beyond about five standard deviations give NaN.
    """
    fields = fields_of(model)
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray) and value.ndim}
    shape = together("expiry, moneyness and the fields", expiries, log_strikes, *arrays.values())
    # Points with the same expiry and fields form one smile, whose strikes share their integrals.
    keys = np.stack(np.broadcast_arrays(expiries, *arrays.values()), axis=-1)
    smiles, owners = np.unique(keys.reshape(-1, keys.shape[-1]), axis=0, return_inverse=True)
    owners = np.broadcast_to(owners.reshape(keys.shape[:-1]), shape).ravel()
    order, counts = np.argsort(owners, kind="stable"), np.bincount(owners)
    places = owners[order], np.arange(len(order)) - (np.cumsum(counts) - counts).repeat(counts)
    table = np.full((len(smiles), counts.max()), np.nan)
    table[places] = np.broadcast_to(log_strikes, shape).ravel()[order]

    def log_moments(rows: np.ndarray, p: np.ndarray) -> np.ndarray:
        times, *values = smiles[rows].T[..., None]
        own = with_fields(type(model), fields | dict(zip(arrays, values, strict=True))) if arrays else model
        return np.log(own.characteristic_function(-1j * p, times))

    vols = np.empty(len(order))
    vols[order] = (deviations(log_moments, table, wings=False) / np.sqrt(smiles[:, :1]))[places]
    return vols.reshape(shape)[()]
