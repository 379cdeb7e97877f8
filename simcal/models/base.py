"""What every model offers, and how its parameters line up in a vector."""

from __future__ import annotations

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, one_of, together
from simcal.kernels.black import black_price
from simcal.kernels.jit import kernel
from simcal.kernels.simd import Pack, View, lanewise, when
from simcal.market.curves import Curve
from simcal.market.grid import MAX_EXPIRY, Grid

MAX_PIECES = 12


class Process(abc.ABC):
    """A model on a fixed list of step `times`, which starts at 0.

    A state is float32 (tile, row, LANES), for LANES paths a tile. Row 0 is ln(spot / its mean).
    """

    times: np.ndarray

    @abc.abstractmethod
    def start(self, tiles: int) -> np.ndarray:
        """The state on day 0."""

    @abc.abstractmethod
    def advance(
        self,
        state: np.ndarray,
        steps: range,
        spot_normals: np.ndarray,
        own_normals: np.ndarray,
        skipped: int,
        record: np.ndarray,
    ) -> None:
        """Take `steps` in place, and write row 0 after each to `record` (tile, step, LANES) unless it is
        empty.

        Normals are as `kernels.random.normals` returns them. `spot_normals` drive the whole spot, and
        `own_normals` the part of the variance that is independent of it.
        """

    @abc.abstractmethod
    def variance(self, state: np.ndarray, step: int, normals: np.ndarray) -> np.ndarray:
        """Instantaneous variance (tile, LANES) at times[step]. `normals` add what the steps do not
        resolve."""

    @abc.abstractmethod
    def model_at(self, state: np.ndarray, step: int, path: int) -> Model:
        """The model as seen from one node: its day 0 is the node's date."""

    @abc.abstractmethod
    def surfaces(self, state: np.ndarray, step: int, count: int, grid: Grid) -> np.ndarray:
        """The conditional implied vols of the first `count` paths, as float32 (path, expiry, strike)."""


@lanewise
def keep_log_spot(state: View, record: View, tile: Pack, step: Pack) -> None:
    with when(record.shape[1] > 0):
        record[tile, step, 0:] = state[tile, 0, 0:]


@dataclass(frozen=True)
class Model(abc.ABC):
    name: ClassVar[str]

    @abc.abstractmethod
    def process(self, times: np.ndarray) -> Process: ...

    @abc.abstractmethod
    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        """Black vols at expiries in years and moneyness = strike / forward, with NumPy broadcasting."""

    def price(self, expiry: ArrayLike, moneyness: ArrayLike, call: ArrayLike = True) -> np.ndarray:
        """Undiscounted European prices per unit of forward."""
        return black_price(self.implied_vol(expiry, moneyness), 1.0, moneyness, expiry, call)

    def surface(self, grid: Grid | str = "default") -> np.ndarray:
        """The day-0 implied vols on a grid, shaped (expiry, strike)."""
        grid = Grid.of(grid)
        expiries = np.array(grid.expiries)[:, None]
        atm = np.broadcast_to(self.implied_vol(expiries, 1.0), grid.shape)
        if np.isnan(atm).any():
            raise InputError(f"{self} has no ATM vol on this grid: vol x sqrt(expiry) is beyond about 10")
        return self.implied_vol(expiries, np.exp(grid.log_strikes(atm)))


@kernel
def _all_within(values: np.ndarray, cap: float) -> bool:
    return len(values) > 0 and values.min() > 0 and values.max() <= cap


def checked_points(expiry: ArrayLike, moneyness: ArrayLike) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Expiries, log strikes and the shape that they broadcast to."""
    expiry, moneyness = floats("expiry", expiry), floats("moneyness", moneyness)
    if not _all_within(expiry.ravel(), MAX_EXPIRY):
        raise InputError(f"expiry must be in years, above 0 and at most {MAX_EXPIRY:g}")
    if not _all_within(moneyness.ravel(), 1e300):
        raise InputError("moneyness (strike / forward) must be a finite number above 0")
    return expiry, np.log(moneyness), together("expiry and moneyness", expiry, moneyness)


@dataclass(frozen=True)
class Family:
    """A model class with the layout of its parameter vector.

    `pieces` are the ends of a piecewise forward variance curve, whose values come first, as xi_1, xi_2, ...
    """

    model: type[Model]
    pieces: tuple[float, ...] = ()

    @classmethod
    def of(cls, model: Any, curve: str = "flat", expiries: ArrayLike = ()) -> Family:
        """A piecewise curve has a piece per expiry, or MAX_PIECES that are evenly spread in sqrt(time)."""
        if not (isinstance(model, type) and issubclass(model, Model)):
            raise InputError(
                f"the model to fit must be Heston, RoughBergomi or Bergomi (a class), not {model!r}"
            )
        if one_of("curve", curve, ("flat", "piecewise")) == "flat":
            return cls(model)
        if "xi" not in cls(model).names:
            raise InputError(f"{model.__name__} has no forward variance curve, so curve must be 'flat'")
        ends = np.asarray(expiries, float)
        if len(ends) > MAX_PIECES:
            wanted = np.linspace(np.sqrt(ends[0]), np.sqrt(ends[-1]), MAX_PIECES) ** 2
            ends = np.unique(ends[abs(ends - wanted[:, None]).argmin(axis=1)])
        return cls(model, tuple(ends.tolist()))

    @property
    def names(self) -> tuple[str, ...]:
        """Parameters with a default, such as rough Bergomi's beta, are not fitted."""
        names = [f.name for f in dataclasses.fields(self.model) if f.default is dataclasses.MISSING]
        if self.pieces:
            names[:1] = [f"xi_{i + 1}" for i in range(len(self.pieces))]
        return tuple(names)

    def build(self, params: ArrayLike) -> Model:
        """The model with one vector of parameters."""
        values: list[Any] = np.asarray(params, float).tolist()
        if self.pieces:
            values[: len(self.pieces)] = [Curve(self.pieces, values[: len(self.pieces)])]
        return self.model(*values)
