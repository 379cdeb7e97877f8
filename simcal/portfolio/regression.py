"""A smooth function through noisy inner estimates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

FEWEST = 48


@dataclass(frozen=True, eq=False)
class Regression:
    mean: np.ndarray
    scale: np.ndarray
    centres: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(
        cls, features: np.ndarray, values: np.ndarray, noise: np.ndarray, limits: tuple[float, float]
    ) -> Regression:
        mean, scale = features.mean(1)[:, None], 1 / (features.std(1)[:, None] + 1e-6)
        x = (features - mean) * scale
        centres = x[:, : min(100, x.shape[1] // 4)]
        return cls(mean, scale, centres, np.linalg.lstsq(_design(x, centres).T, values, rcond=1e-9)[0])

    def predict(self, features: np.ndarray) -> np.ndarray:
        return sum(
            w * row
            for w, row in zip(
                self.weights, _design((features - self.mean) * self.scale, self.centres), strict=True
            )
        )  # type: ignore[return-value]


def _design(x: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.vstack(
        [x[:1] * 0 + 1, x, np.sqrt(1 + sum((a - c[:, None]) ** 2 for a, c in zip(x, centres, strict=True)))]
    )
