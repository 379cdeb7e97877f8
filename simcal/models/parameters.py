"""A model's parameters: their bounds, their starts, and the coordinates in which they are fitted."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.market.curves import Curve

Range = tuple[float, float]


class Parameter(NamedTuple):
    """See `parameter`."""

    low: float
    high: float
    start: float
    limits: Range
    power: int
    shift: float
    spread: Range
    typical: Range
    curve: bool
    expiry: int | None
    pooled_with: str | None
    aliases: tuple[str, ...]


def parameter(
    low: float,
    high: float,
    start: float,
    *,
    default: Any = dataclasses.MISSING,
    limits: Range | None = None,
    power: int = 0,
    shift: float | None = None,
    spread: Range | None = None,
    typical: Range | None = None,
    curve: bool = False,
    expiry: int | None = None,
    pooled_with: str | None = None,
    aliases: tuple[str, ...] = (),
) -> Any:
    """Declare a field of a `Model` that calibrators fit between `low` and `high`, beginning at `start`.

    The other options are seldom needed.

    - `default` makes the field optional. It is then fitted only when `bounds` or `fixed` names it.
    - `limits` say how far `bounds`, `fixed` and the model itself may go, if beyond `low` and `high`.
    - `power` is 1 for a vol and 2 for a variance. `start`, `spread` and `shift` are then in units of the
      surface's mean vol to that power.
    - `shift` sets the coordinate ln(value + shift), in which searches and nets work.
    - `spread` is the range from which further searches begin.
    - `typical` is the range of the values that nets are trained on.
    - `curve` lets the model's first field be a `Curve` of forward variances, fitted piece by piece.
    - `expiry` is a position among the expiries, such as 0 or -1. A variance starts from the ATM vol there.
    - `pooled_with` names an earlier rate k. Nets learn value x k / (k + 1), which stays finite as k -> 0.
    - `aliases` are its other titles in files of training data, in lower case without punctuation.
    """
    low = number("a parameter's low", low)
    high = number("a parameter's high", high, low, above=True)
    one_of("a parameter's power", power, (0, 1, 2))
    start = number("a parameter's start", start, *((min(low, 0), math.inf) if power else (low, high)))
    if shift is None:
        # Close to linear for a parameter of either sign, and to logarithmic for a positive one.
        margin = 0.5 if low < 0 else 0.1 if low == 0 else 0.01
        shift = 0.05 if power else margin * (high - low) - low * (low < 0 or 2 * low > high)
    limits = limits or (low, high)
    number("a parameter's shift plus its lowest value", shift + limits[0], 0, above=True)
    inner = low + 0.03 * (high - low), high - 0.03 * (high - low)
    spread, typical = spread or ((0.3 * start, 3 * start) if power else inner), typical or (low, high)
    about = Parameter(
        low, high, start, limits, power, shift, spread, typical, curve, expiry, pooled_with, aliases
    )
    return dataclasses.field(default=default, metadata={"parameter": about})


def variance_parameter(start: float = 1.0, **options: Any) -> Any:
    """Declare a `parameter` for a variance, whose search begins at `start` times the surface's own."""
    options = {"limits": (0, 100), "power": 2, "spread": (0.3, 2), **options}
    return parameter(1e-8, 100, start, **options)


def with_vol_shift(model: Any, shift: float) -> Any:
    """Add `shift` to the root of each of a model's variances or, if it has none, to its vols."""
    changes: dict[str, Any] = {}
    parameters = declared(type(model))[0]
    power = max(about.power for about in parameters.values())
    for name, about in parameters.items():
        if about.power == power > 0:
            level = getattr(model, name)
            vols = np.power(level.values if isinstance(level, Curve) else level, 1 / about.power) + shift
            if vols.min() < 0:
                raise InputError(f"a vol shift of {shift:g} takes {name} below 0")
            moved = vols**about.power
            changes[name] = Curve(level.times, moved) if isinstance(level, Curve) else float(moved)
    if not changes:
        raise InputError(
            f"{type(model).__name__} has no parameter with `power` 1 or 2, so its vols cannot be shifted"
        )
    return dataclasses.replace(model, **changes)


def declared(model: Any) -> tuple[dict[str, Parameter], tuple[str, ...]]:
    """Return a model class's parameters by name, and the names of the optional ones."""
    return _declared(model)  # the cache's own signature would refuse a class


@functools.lru_cache(256)
def _declared(model: Any) -> tuple[dict[str, Parameter], tuple[str, ...]]:
    fields = dataclasses.fields(model)
    for name in vars(model).get("__annotations__", ()):
        if isinstance(vars(model).get(name), dataclasses.Field):
            raise InputError(f"{model.__name__} needs the decorator @dataclass(frozen=True)")
    found = {field.name: field.metadata["parameter"] for field in fields if "parameter" in field.metadata}
    if any(each.curve for each in list(found.values())[1:]):
        raise InputError(f"only the first parameter of {model.__name__} may be a curve")
    optional = tuple(f.name for f in fields if f.name in found and f.default is not dataclasses.MISSING)
    return found, optional


def forward_vols(model: object) -> Curve | None:
    """Return the root of a model's forward variance curve `xi`, if it has one."""
    if (xi := getattr(model, "xi", None)) is None:
        return None
    curve = Curve.of("xi", xi, 0, np.inf)
    return Curve(curve.times, np.sqrt(curve.values))


def with_forward_vols(model: Any, vols: Curve) -> Any:
    return dataclasses.replace(model, xi=Curve(vols.times, np.square(vols.values)))
