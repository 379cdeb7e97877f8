"""What the built-in models with a forward variance curve share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from simcal.market.curves import Curve
from simcal.models.base import Model


@dataclass(frozen=True)
class CurveModel(Model):
    """A model whose first parameter, `xi`, is a forward variance: a number or a `Curve`."""

    _highest_xi: ClassVar[float] = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.curve  # noqa: B018 (checks the curve)

    @property
    def curve(self: Any) -> Curve:
        """The day-0 forward variance."""
        return Curve.of("xi (a variance)", self.xi, 0, self._highest_xi, above=True)
