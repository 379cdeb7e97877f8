"""The base class of simcal's own calibrators, and the check that a net suits their job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from simcal.calibration.objective import Objective, checked_weights
from simcal.calibration.protocol import Calibrator
from simcal.calibration.recalibration import family_for
from simcal.calibration.space import Space
from simcal.errors import InputError
from simcal.market.grid import NAMED, Grid
from simcal.models.base import Model
from simcal.models.family import MAX_PIECES, Family
from simcal.nets.network import Network
from simcal.nets.storage import net_hash


class BuiltInCalibrator(Calibrator):
    """Holds the options that simcal's own calibrators share. `Solver` describes them."""

    _learned: Network | None = None

    def __init__(
        self,
        model: type[Model],
        *,
        curve: str | int | None = None,
        weights: Any = None,
        fixed: Mapping[str, float] | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self.curve = Family.of(model).default_curve if curve is None else curve
        self.model, self.weights = model, checked_weights(weights)
        self.fixed, self.bounds = dict(fixed or {}), dict(bounds or {})
        self.space(np.arange(1.0, MAX_PIECES + 1))  # bad options fail here, not in a worker

    def for_short_trades(self) -> BuiltInCalibrator | None:
        """Return what fits a short trade's own grid, or None if a net, pricer or option rules that out."""
        options = self.weights, *self._own_options().values()
        tied = any(callable(each) or isinstance(each, Network | np.ndarray) for each in options)
        return None if tied or any(name.startswith("xi_") for name in (*self.fixed, *self.bounds)) else self

    def space(self, expiries: Any) -> Space:
        """Return the parameters and their bounds, for surfaces with these expiries."""
        return Space.of(replace(family_for(self, expiries), learned=self._learned), self.fixed, self.bounds)

    def options(self) -> dict[str, Any]:
        """Return `curve`, `weights`, `fixed` and `bounds` as plain values."""
        weights = self.weights.tolist() if isinstance(self.weights, np.ndarray) else self.weights
        fixed = {name: float(value) for name, value in self.fixed.items()}
        bounds = {name: [float(end) for end in ends] for name, ends in self.bounds.items()}
        return {"curve": self.curve, "weights": weights, "fixed": fixed, "bounds": bounds}

    def _own_options(self) -> dict[str, Any]:
        return {}

    def describe(self) -> dict[str, Any]:
        """Return all that decides the results, for a run's recipe. A net appears as its hash."""
        own = {k: net_hash(v) if isinstance(v, Network) else v for k, v in self._own_options().items()}
        return {"calibrator": type(self).__name__, "model": self.model.identity(), **self.options(), **own}

    def __repr__(self) -> str:
        shown = {k: v for k, v in list(self.describe().items())[2:] if v and v != "flat"}
        options = "".join(f", {name}={value!r:.60}" for name, value in shown.items())
        return f"{type(self).__name__}({self.model.__name__}{options})"


def job_record(kind: str, family: Family, grid: Grid) -> dict[str, Any]:
    """Describe the model, parameters and grid that a net serves, as they are stored with it."""
    strikes = {"expiries": list(grid.expiries), grid.axis: list(grid.strikes)}
    return {"kind": kind, "model": family.model.name, "params": list(family.names), "grid": strikes}


def training_command(kind: str, family: Family, grid: Grid, weights: Any = None) -> str:
    """Write out the `simcal train` command that makes a net for this job."""
    words = ["simcal train --model", family.model.name, *(["--kind", kind] if kind != "direct" else [])]
    if family.pieces:
        curves: list[Any] = ["piecewise", *range(1, MAX_PIECES + 1)]
        same = (c for c in curves if Family.of(family.model, c, grid.expiries).pieces == family.pieces)
        words += ["--curve", str(next(same))]
    elif family.default_curve != "flat":
        words += ["--curve", "flat"]
    if name := next((name for name, named in NAMED.items() if named.matches(grid)), None):
        words += ["--grid", name]
    else:
        for option, values in job_record(kind, family, grid)["grid"].items():
            words.append(f"--{option}={','.join(f'{value:.8g}' for value in values)}")
    if isinstance(weights, str):
        words += ["--weights", weights]
    elif weights is not None:
        words += ["--weights", ",".join(f"{w:.8g}" for w in np.broadcast_to(weights, grid.shape).flat)]
    return " ".join([*words, "--out my.safetensors"])


def check_net(net: Network, kind: str, family: Family, grid: Grid, weights: Any = None) -> None:
    """Refuse a net that was trained for another job."""
    wanted, found = job_record(kind, family, grid), net.about
    differences = [key for key in ("kind", "model", "params") if found.get(key) != wanted[key]]
    if not differences and not Grid(**found["grid"]).matches(grid):
        differences = ["grid"]
    if not differences and kind == "direct" and not _same_weights(found.get("weights"), weights, grid):
        differences = ["weights"]
    if differences:
        raise InputError(
            f"this net was trained for {differences[0]} = {found.get(differences[0]) or 'equal'!s:.300}. "
            f"Make one for this job with: {training_command(kind, family, grid, weights)}"
        )


def _same_weights(first: Any, second: Any, grid: Grid) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return isinstance(first, str) and isinstance(second, str) and first == second
    shares = [Objective.on_grid(np.ones((1, *grid.shape)), grid, each).weights for each in (first, second)]
    return np.allclose(shares[0], shares[1], rtol=1e-6, atol=0)
