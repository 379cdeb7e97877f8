"""A model's inner paths with the variance that stochastic rates add to each forward."""

from collections.abc import Sequence

import numpy as np

from simcal.kernels.simd import aligned_copy
from simcal.market.rates import HullWhite
from simcal.models.dynamics import Dynamics

_SIMPSON = ((0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6))


class DynamicsWithRates(Dynamics):
    """A model's inner paths, with the variance of rates but not their moves.

    An inner path keeps its node's curve. To make up for that, at a time t after the node the spot also gets
    the vol of a bond with t to run. Under a constant vol of rates, every expiry's forward then has its true
    variance.

    A state is the model's, with one more row for t. `with_spot` and `among` are the correlations of the
    rates, each signed as it moves the forward.
    """

    def __init__(
        self, plain: Dynamics, models: Sequence[HullWhite], with_spot: np.ndarray, among: np.ndarray
    ) -> None:
        self._plain = plain
        self._models = models
        self._with_spot = with_spot.tolist()
        self._among = among.tolist()
        self.drivers = plain.drivers + 1

    @staticmethod
    def start(state: np.ndarray) -> np.ndarray:
        return aligned_copy(np.concatenate([state, np.zeros_like(state[:, :1])], axis=1))

    def _added(self, ages: np.ndarray, times: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The added variance per year, and the added vol along the spot's driver."""
        vols = []
        for model in self._models:
            reversion = model.reversion or 1e-9
            vols.append(np.expm1(-reversion * ages) * np.float32(model.vol_curve(times) / -reversion))
        variance = sum(a * b * self._among[i][j] for i, a in enumerate(vols) for j, b in enumerate(vols))
        along = sum(vol * rho for vol, rho in zip(vols, self._with_spot, strict=True))
        return np.asarray(variance), np.asarray(along)

    def advance(self, state: np.ndarray, times: np.ndarray, normals: np.ndarray, record: np.ndarray) -> None:
        lengths, middles = np.diff(times).astype(np.float32)[:, None], 0.5 * (times[1:] + times[:-1])[:, None]
        variances, along = self._added(state[:, -1:] + (middles - times[0]).astype(np.float32), middles)
        variances, along = variances * lengths, along * np.sqrt(lengths)
        added = (
            along * normals[0] + np.sqrt(np.maximum(variances - along**2, 0)) * normals[-1] - 0.5 * variances
        )
        # The model is a martingale in the measure that the added part sets, where its driver has this drift.
        shifted, plain = aligned_copy(normals[:-1]), aligned_copy(state[:, :-1])
        shifted[0] -= along
        self._plain.advance(plain, times, shifted, record)
        record += np.cumsum(added, axis=1)
        state[:, :-1] = plain
        state[:, 0] = record[:, -1]
        state[:, -1] += np.float32(times[-1] - times[0])

    def mean_variance(self, state: np.ndarray, time: float, horizon: float) -> np.ndarray:
        total = self._plain.mean_variance(aligned_copy(state[:, :-1]), time, horizon)
        vol = np.sqrt(total)
        for place, weight in _SIMPSON:
            variance, along = self._added(state[:, -1] + np.float32(place * horizon), time + place * horizon)
            total = total + weight * (variance + 2 * along * vol)
        return total

    def shape(self, state: np.ndarray, time: float, horizon: float) -> list[np.ndarray]:
        return [*self._plain.shape(aligned_copy(state[:, :-1]), time, horizon)[:3], np.log1p(state[:, -1])]
