"""Many models of one class at once, as rows of parameters. This is all that calibrators see of a model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, one_of, whole_number
from simcal.lazy import lazy
from simcal.market.curves import Curve
from simcal.market.grid import Grid
from simcal.models.dynamics import Dynamics, lanes_of
from simcal.models.learned import LearnedSurrogate
from simcal.models.parameters import Parameter, declared
from simcal.models.stepping import SteppedDynamics, moving_fields
from simcal.models.surrogate import surrogate_vols
from simcal.nets.network import Network

USUAL_PIECES, MAX_PIECES = 12, 40
POINTS_AT_ONCE = 2**15  # so that the temporary arrays of a NumPy formula stay in the cache


class TrainingSize(NamedTuple):
    """The size of a direct net's training run."""

    examples: int
    steps: int
    width: int
    """Units in each of the three hidden layers."""
    refining: int = 0
    """Further steps by `calibration.refining`, which needs a surrogate that is a shipped net."""


@dataclass(frozen=True)
class Family:
    """A model class with the layout of its parameter vector, and its numerics on many vectors.

    `pieces` are the ends of a piecewise curve, whose values come first, as xi_1, xi_2, ... `extra` names the
    optional parameters that the vector holds.

    The methods here need only the model's `implied_vol`. A model with faster ones names a subclass as its
    `numerics`, and `Family(model)` is then of that subclass.
    """

    model: Any
    pieces: tuple[float, ...] = ()
    extra: tuple[str, ...] = ()
    learned: Network | None = None
    """A surrogate that `train` made for a user's model."""

    default_curve: ClassVar[str] = "flat"
    slow_reference: ClassVar[bool] = False
    """Whether the reference pricer is too slow or noisy to search on. It then corrects a surrogate's fit."""
    slow_exact_fits: ClassVar[bool] = False
    """Whether exact fits are so slow that a direct net takes its examples and repairs from the surrogate."""
    surrogate_name: ClassVar[str | None] = None
    """The name of the shipped net that `train_surrogate` makes."""
    domain: ClassVar[str] = ""
    """Where fits are possible, for messages."""

    def __new__(cls, model: Any = None, *_: Any, **__: Any) -> Any:
        return object.__new__(getattr(model, "numerics", cls))

    def __reduce__(self) -> tuple[Any, ...]:
        return Family, (self.model, self.pieces, self.extra, self.learned)

    @staticmethod
    def of(
        model: Any, curve: str | int | None = None, expiries: ArrayLike = (), named: Iterable[str] = ()
    ) -> Family:
        """Return the family of a model class, for surfaces with these `expiries`.

        `curve` is "flat", a largest number of pieces, or "piecewise" for USUAL_PIECES. There is a piece per
        expiry if that is allowed, or else they are evenly spread in sqrt(time). Optional parameters are
        included if they are among `named`.
        """
        if not (isinstance(model, type) and hasattr(model, "numerics")):
            raise InputError(f"the model to fit must be a class, such as sc.Heston, not {model!r}")
        parameters, optional = declared(model)
        for field in dataclasses.fields(model):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.init and field.name not in parameters:
                raise InputError(
                    f"to fit {model.__name__}, declare its field {field.name} as "
                    "sc.parameter(low, high, start), or give it a default"
                )
        family = Family(model, (), tuple(name for name in optional if name in set(named)))
        if not family.names:
            raise InputError(f"{model.__name__} has no field declared as sc.parameter(low, high, start)")
        curve = family.default_curve if curve is None else curve
        if isinstance(curve, str) and one_of("curve", curve, ("flat", "piecewise")) == "flat":
            return family
        most = USUAL_PIECES if curve == "piecewise" else whole_number("curve", curve, 1, MAX_PIECES)
        if not family.has_curve:
            raise InputError(f"{model.__name__} has no forward variance curve, so curve must be 'flat'")
        ends = np.asarray(expiries, float)
        if len(ends) > most:
            wanted = np.linspace(np.sqrt(ends[-1]), np.sqrt(ends[0]), most) ** 2
            ends = np.unique(ends[abs(ends - wanted[:, None]).argmin(axis=1)])
        return Family(model, tuple(ends.tolist()), family.extra)

    # The layout

    @lazy
    def stems(self) -> tuple[str, ...]:
        """The name of the model's field for each entry of the vector: xi for each of xi_1, xi_2, ..."""
        parameters, optional = declared(self.model)
        fitted = [name for name in parameters if name not in optional or name in self.extra]
        return (*fitted[:1] * max(len(self.pieces), 1), *fitted[1:])

    @lazy
    def names(self) -> tuple[str, ...]:
        count = len(self.pieces)
        return (*(f"{self.stems[0]}_{i + 1}" for i in range(count)), *self.stems[count:])

    @lazy
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(declared(self.model)[0][stem] for stem in self.stems)

    @property
    def has_curve(self) -> bool:
        return self.parameters[0].curve

    @property
    def attrs(self) -> dict[str, Any]:
        """What labelled parameters carry, so that `catalogue.family_named` finds this family again."""
        return {"model": self.model.identity(), "pieces": list(self.pieces)}

    def column(self, params: np.ndarray, name: str) -> Any:
        """Pick one parameter from `params` (..., parameter), or the model's constant if it is not there."""
        return params[..., self.names.index(name)] if name in self.names else getattr(self.model, name)

    def build(self, params: ArrayLike) -> Any:
        """Make the model that has one vector of parameters."""
        values, count = np.asarray(params, float).tolist(), len(self.pieces)
        fields = dict(zip(self.stems, values, strict=True))
        if count:
            fields[self.stems[0]] = Curve(self.pieces, values[:count])
        return self.model(**fields)

    def starting_model(self) -> Any:
        """Make the model from which a search would begin on a surface at 20% vol."""
        return self.build([min(max(p.start * 0.2**p.power, p.low), p.high) for p in self.parameters])

    # Pricers

    def reference_vols(self, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray) -> np.ndarray:
        """Price `params` (row, parameter) accurately, each at its own strikes, as (row, expiry, strike).

        Arguments are C-ordered float64. A vol is NaN for a NaN strike or parameter, or beyond the pricer.
        """
        vols, wanted = np.full(log_strikes.shape, np.nan), np.isfinite(log_strikes)
        rows = np.flatnonzero(np.isfinite(params).all(axis=1) & wanted.any(axis=(1, 2)))
        if self.pieces or not self.model.broadcasts:
            times = np.broadcast_to(expiries[:, None], log_strikes.shape[1:])
            for row in rows:
                with contextlib.suppress(InputError), np.errstate(all="ignore"):
                    points = times[wanted[row]], np.exp(log_strikes[row][wanted[row]])
                    vols[row][wanted[row]] = self.accurate_vols(self.build(params[row]), *points)
        else:
            size = max(POINTS_AT_ONCE // max(vols[:1].size, 1), 1)
            for first in range(0, len(rows), size):
                part = rows[first : first + size]
                vols[part] = self._broadcast_vols(params[part], expiries, log_strikes[part])
        vols[~(wanted & (vols >= 0) & (vols < np.inf))] = np.nan
        return vols

    def _broadcast_vols(self, params: np.ndarray, expiries: np.ndarray, log_strikes: np.ndarray) -> Any:
        moneyness = np.exp(log_strikes)
        moneyness[np.isnan(moneyness)] = 1
        model = self.model(**dict(zip(self.stems, params.T[..., None, None], strict=True)))
        with np.errstate(all="ignore"):
            return self.accurate_vols(model, expiries[:, None], moneyness)

    def reference_surfaces(self, params: np.ndarray, grid: Grid) -> np.ndarray:
        """Price `reference_vols` on a grid, each surface at the strikes that its own ATM vols give."""
        if grid.axis == "delta":
            return grid.sample(functools.partial(self.reference_surfaces, params))
        expiries = grid.times
        levels = self.reference_vols(params, expiries, np.zeros((len(params), len(expiries), 1)))
        log_strikes = np.array(grid.log_strikes(levels.repeat(grid.shape[1], axis=2)), order="C")
        return self.reference_vols(params, expiries, log_strikes)

    def accurate_vols(self, model: Any, expiry: np.ndarray, moneyness: np.ndarray) -> Any:
        """Price one model's vols with its reference pricer."""
        return model.implied_vol(expiry, moneyness)

    def exact_pricer(self, expiries: np.ndarray) -> Any:
        """Return the reference pricer with its derivatives, as `kernels.levenberg` takes it.

        None means that derivatives are found by bumping.
        """
        return None

    def make_surrogate(self, expiries: np.ndarray) -> Any:
        """Make a fast float32 pricer on these expiries (see `models.surrogate`), or return None."""
        if self.learned is None:
            return None
        shifts = np.array([each.shift for each in self.parameters], np.float32)
        return LearnedSurrogate(self.learned.layers, expiries.astype(np.float32), shifts)

    def wide_surrogate(self, expiries: np.ndarray) -> Any:
        """Return a slower surrogate with a larger domain, or None if the model has none."""
        return None

    @functools.lru_cache(64)  # noqa: B019 (families are few, small and equal by value)
    def surrogate(self, expiries: tuple[float, ...]) -> Any:
        """Return the result of `make_surrogate`, which is cached by the expiries."""
        return self.make_surrogate(np.array(expiries))

    def surrogate_surfaces(self, params: np.ndarray, grid: Grid) -> np.ndarray:
        """Price `params` to flat float32 surfaces (row, point), with NaN outside the surrogate's domain."""
        if (surrogate := self.surrogate(grid.expiries)) is None:
            return self.reference_surfaces(params, grid).astype(np.float32).reshape(len(params), -1)

        def on(grid: Grid) -> np.ndarray:
            _, strikes, atm = grid.arrays
            vols, row = np.empty((len(params), strikes.size), np.float32), strikes.reshape(1, -1)
            surrogate_vols(surrogate, params.astype(np.float32, "C"), row.astype(np.float32), atm >= 0, vols)
            return vols.reshape(-1, *grid.shape)

        return grid.sample(on).reshape(len(params), -1)

    def dynamics(self, params: np.ndarray) -> tuple[Dynamics, np.ndarray]:
        """Return inner paths under fitted `params` (node, parameter), and a state with node i in lane i."""
        if not self.model.defines("step") or self.pieces:
            raise InputError(
                f"to value path-dependent trades, {self.model.__name__} needs a method `step` of its own"
                + " and a flat curve" * bool(self.pieces)
            )
        # A field that is not fitted may still move, from its default.
        rows = tuple(dict.fromkeys([*self.names, *moving_fields(self.starting_model())]))
        columns = [np.broadcast_to(self.column(params, name), len(params)) for name in rows]
        return SteppedDynamics(self.model, rows, {}), lanes_of(np.column_stack(columns))

    # The edge of the surrogate's domain

    def towards_edge(self, params: np.ndarray) -> np.ndarray:
        """Move `params` a few percent towards the edge of the surrogate's domain.

        If they cross it, the search goes on with the reference pricer.
        """
        return params

    def at_limit(self, params: np.ndarray, expiry: float) -> np.ndarray:
        """Tell which rows a curved limit of the domain holds back, for expiries up to `expiry`."""
        return np.zeros(len(params), bool)

    def boxes_inside_limit(
        self, lower: np.ndarray, upper: np.ndarray, expiry: float
    ) -> Iterator[tuple[Any, Any]]:
        """Yield (lower, upper) bounds that form a staircase just inside the domain's curved limit.

        A search stalls where it meets a curved limit, but it can slide along the side of a box.
        """
        return iter(())

    # Training

    @property
    def training_size(self) -> TrainingSize:
        return TrainingSize(130_000, 30_000, 112) if self.pieces else TrainingSize(80_000, 12_000, 96)

    def random_params(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw rows of parameters whose surfaces a direct net should know."""
        low, high = np.array([each.typical for each in self.parameters]).T
        shift = np.array([each.shift for each in self.parameters])
        return np.exp(random.uniform(np.log(low + shift), np.log(high + shift), (count, len(low)))) - shift

    def random_world(self, random: np.random.Generator) -> Any:
        """Draw a scenario model whose nodes are unlike any surface of `random_params`, or return None."""
        return None

    def surrogate_recipes(self) -> dict[str, Callable[[Path], Network]]:
        """Map each shipped surrogate's name to the function that makes it."""
        return {self.surrogate_name: self.train_surrogate} if self.surrogate_name else {}

    def train_surrogate(self, work: Path) -> Network:
        """Train the shipped surrogate from fixed seeds. Slow intermediate results may be kept in `work`."""
        raise NotImplementedError
