"""`Model`, the class that every model derives from."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, floats, number, together
from simcal.kernels.black import black_price
from simcal.kernels.jit import kernel
from simcal.market.curves import Curve
from simcal.market.grid import MAX_EXPIRY, Grid
from simcal.market.surface import VolSurface
from simcal.models.family import Family
from simcal.models.parameters import declared, with_vol_shift
from simcal.models.process import Process
from simcal.models.stepping import SteppedProcess
from simcal.models.transform import characteristic_vols

DEFINED: weakref.WeakValueDictionary[str, type[Model]] = weakref.WeakValueDictionary()
"""The latest model class of each identity."""


@dataclass(frozen=True)
class Model:
    """A frozen dataclass whose fields are declared by `parameter`, with a method `implied_vol`.

    >>> import simcal as sc
    >>> @dataclass(frozen=True)
    ... class Smile(sc.Model):
    ...     level: float = sc.parameter(low=0.01, high=2.0, start=0.2)
    ...     skew: float = sc.parameter(low=-1.0, high=1.0, start=0.0)
    ...     def implied_vol(self, expiry, moneyness):
    ...         return self.level * moneyness**self.skew
    >>> sc.Solver(Smile).fit(Smile(0.3, -0.4).surface()[None], "default").params.round(6).tolist()
    [[0.3, -0.4]]
    """

    name: ClassVar[str]
    """In files and commands. By default it is the class's name, as in "rough-bergomi"."""
    broadcasts: ClassVar[bool] = True
    """Whether the methods take fields that are arrays. If not, they are called once per set of parameters."""
    numerics: ClassVar[type[Family]] = Family
    """The family's class, which may replace the general numerics by faster ones."""
    real_world: ClassVar[bool] = False
    """Whether its paths are statistical and not risk-neutral, so that their means are no prices."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()
        DEFINED[cls.identity()] = cls
        if not cls.is_built_in():
            _drop_shortcuts(cls)

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("simcal.models.") and cls.__module__ != __name__

    @classmethod
    def defines(cls, method: str) -> bool:
        """Tell whether the class has its own version of one of `Model`'s methods."""
        return getattr(cls, method) is not getattr(Model, method)

    @classmethod
    def identity(cls) -> str:
        """Return the model's name in stored results.

        A user's model has its module in it, so it is never taken for a built-in one of the same name.
        """
        return cls.name if cls.is_built_in() else f"{cls.__module__}.{cls.__qualname__}"

    def __post_init__(self) -> None:
        for name, about in declared(type(self))[0].items():
            value = getattr(self, name)
            if about.curve and isinstance(value, Curve):
                Curve.of(name, value, *about.limits)
            elif not (isinstance(value, np.ndarray) and value.ndim and self.broadcasts):
                object.__setattr__(self, name, number(name, value, *about.limits))

    def implied_vol(self, expiry: ArrayLike, moneyness: ArrayLike) -> np.ndarray:
        """Return Black vols at expiries in years and moneyness = strike / forward, which broadcast."""
        return characteristic_vols(self, *checked_points(expiry, moneyness)[:2])

    def characteristic_function(self, u: np.ndarray, expiry: ArrayLike) -> np.ndarray:
        """Return E exp(i u ln(spot / forward)) at complex `u` with -1 <= Im u <= 0.

        A model may define this in place of `implied_vol`.
        """
        raise InputError(f"{type(self).__name__} needs a method implied_vol or characteristic_function")

    def step(
        self, dt: float, spot_normal: np.ndarray, own_normal: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Move many paths by `dt` years, and return the log return of spot / forward and the new fields.

        Fields arrive as arrays, one value a path. The two standard normals are independent, and the first
        drives the spot. With its moved fields, the model must describe the market as seen after the step.
        """
        raise InputError(f"{type(self).__name__} needs a method `step` of its own to make paths")

    def process(self, times: np.ndarray) -> Process:
        """Return the `Process` that makes the model's paths on these step times."""
        if self.is_built_in():
            name = type(self).__name__
            raise InputError(
                f"{name} is a pricing model and drives no scenario: use it as sc.DirectNet(sc.{name})"
            )
        return SteppedProcess(self, times)

    def started_from(self, surface: VolSurface) -> Model:
        """Return the model that a scenario uses on a market with this surface. Most keep their parameters."""
        return self

    def with_vol_shift(self, shift: float) -> Model:
        """Return the model with `shift` added to its vols, as stresses and vegas need it."""
        return with_vol_shift(self, shift)

    def with_skew_shift(self, shift: float) -> Model:
        """Return the model with `shift` added to the correlation of its spot and its variance."""
        if not hasattr(self, "rho"):
            raise InputError(f"skew is added to rho, which {type(self).__name__} lacks")
        return replace(self, **{"rho": self.rho + shift})

    def squared_return_excess(self, edges: np.ndarray, variances: np.ndarray) -> np.ndarray | None:
        """Return E ln(end / forward)^2 less the fair total variance, for each period between `edges`.

        `edges` are years from a node, and `variances` (period, path) are those totals. Without a formula it
        is None, and the smile stands in.
        """
        return None

    def price(self, expiry: ArrayLike, moneyness: ArrayLike, call: ArrayLike = True) -> np.ndarray:
        """Price European calls or puts, undiscounted and per unit of forward."""
        return black_price(self.implied_vol(expiry, moneyness), 1.0, moneyness, expiry, call)

    def surface(self, grid: Grid | str = "default") -> np.ndarray:
        """Return the day-0 implied vols on a grid, shaped (expiry, strike)."""
        return Grid.of(grid).sample(self._surface)

    def _surface(self, grid: Grid) -> np.ndarray:
        expiries = np.array(grid.expiries)[:, None]
        atm = np.broadcast_to(self.implied_vol(expiries, 1.0), grid.shape)
        if np.isnan(atm).any():
            raise InputError(f"{self} has no ATM vol on this grid: vol x sqrt(expiry) is beyond about 10")
        vols = self.implied_vol(expiries, np.exp(grid.log_strikes(atm)))
        return np.broadcast_to(vols, grid.shape).copy()


def _drop_shortcuts(model: Any) -> None:
    """Take a built-in model's kernels and nets away from a subclass that changes it.

    They know only the original model.
    """
    own = [each for each in model.__mro__ if each not in (Model, object) and not _is_built_in(each)]
    parent = next((each for each in model.__mro__ if _is_built_in(each)), None)
    defined = {name for each in own for name in vars(each)}
    changes = {name for name in defined if not name.startswith("_") and hasattr(parent, name)}
    changes |= {name for each in own for name in vars(each).get("__annotations__", ())}
    if parent is None or not changes - {"name"}:
        return
    lost = {"numerics", "squared_return_excess", "process", "step"}
    # A new pricer of either kind also replaces the parent's pricer of the other kind.
    if defined & (pricers := {"implied_vol", "characteristic_function"}):
        lost |= pricers
    for name in lost - defined:
        setattr(model, name, getattr(Model, name))


def _is_built_in(kind: type) -> bool:
    return issubclass(kind, Model) and kind.is_built_in()


@kernel
def _all_within(values: np.ndarray, cap: float) -> bool:
    return len(values) > 0 and values.min() > 0 and values.max() <= cap


def checked_points(expiry: ArrayLike, moneyness: ArrayLike) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Check expiries and moneyness, and return the expiries, log strikes and their broadcast shape."""
    expiry, moneyness = floats("expiry", expiry), floats("moneyness", moneyness)
    if not _all_within(expiry.ravel(), MAX_EXPIRY):
        raise InputError(f"expiry must be in years, above 0 and at most {MAX_EXPIRY:g}")
    if not _all_within(moneyness.ravel(), 1e300):
        raise InputError("moneyness (strike / forward) must be a finite number above 0")
    return expiry, np.log(moneyness), together("expiry and moneyness", expiry, moneyness)
