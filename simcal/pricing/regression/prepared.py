"""What is settled about a contract before any path is valued."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from simcal.models.dynamics import Dynamics
from simcal.pricing.quanto import Quanto
from simcal.pricing.regression.basket import Basket
from simcal.pricing.regression.value_function import Regression
from simcal.trades.portfolio import Pricing
from simcal.trades.program import Program

MOST_STATE = 10
"""The most numbers and conditions in a state that a regression can follow."""


class RegressionDate(NamedTuple):
    """A point of a trade's life that gets a regression. They sort in the order in which they are reached."""

    position: int
    """The number of the program's operations that have run."""
    time: float
    decides: bool = False
    """Whether the program's next operation is a right to end the trade."""


Regressions = dict[RegressionDate, Regression]


class PreparedContract(NamedTuple):
    """A contract's program, with the market of day 0 and the regressions that value it."""

    program: Program
    basket: Basket
    quanto: Quanto | None
    """What prices its option on the surface, if it pays in another currency than its first underlying."""
    today: dict[str, Any]
    """The markets that the program was traced in."""
    models: list[tuple[Dynamics, np.ndarray]]
    """Each asset's pricing model and its state on day 0."""
    pricing: Pricing
    seed: int
    regressions: Regressions
    jumps: np.ndarray | None = None
    """By underlying, the factor on its spot when the counterparty defaults, unless all are 1."""
    with_errors: bool = False
    """Whether its regressions are to get `errors`."""

    @property
    def is_regressed(self) -> bool:
        """Tell whether regressions value the contract. If not, each node gets inner paths of its own."""
        program = self.program
        small = program.most_state <= MOST_STATE
        return bool(self.pricing.pilot_paths and program.needs_model and small and not program.calls_python)


def part_count(program: Program) -> int:
    """Return the number of parts in a contract's value: CASH alone, or also OPTION and VANILLA."""
    return 3 if program.vanilla and program.vanilla.quantity else 1
