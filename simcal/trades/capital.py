"""The terms on which regulatory capital is computed, and Basel's supervisory numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from simcal.errors import InputError, number, one_of
from simcal.trades.netting import NettingSet
from simcal.trades.trades import Trade


class Supervisory(NamedTuple):
    """Holds the numbers of the Basel Framework, each beside the paragraph that sets it."""

    alpha: float = 1.4  # CRE52.1
    multiplier_floor: float = 0.05  # CRE52.23
    duration_rate: float = 0.05  # CRE52.34 and MAR50.15
    business_days: float = 250.0  # in a year; CRE52.49
    least_days: float = 10.0  # business days of a maturity or a duration; CRE52.34 and CRE52.48
    least_margin_days: float = 10.0  # business days; CRE52.50
    large_set_margin_days: float = 20.0  # CRE52.51
    large_set_trades: float = 5000.0  # CRE52.51
    margined_scale: float = 1.5  # CRE52.52
    near_bucket_correlation: float = 0.7  # CRE52.57
    far_bucket_correlation: float = 0.3  # CRE52.57
    rate_factor: float = 0.005  # this and the next eight: CRE52.72
    fx_factor: float = 0.04
    fx_vol: float = 0.15
    single_name_factor: float = 0.32
    single_name_correlation: float = 0.5
    single_name_vol: float = 1.2
    index_factor: float = 0.2
    index_correlation: float = 0.8
    index_vol: float = 0.75
    volatility_scale: float = 5.0  # CRE52.73
    cva_correlation: float = 0.5  # MAR50.14
    cva_scale: float = 0.65  # MAR50.14
    least_maturity: float = 1.0  # years; CRE32.46


@dataclass(frozen=True, kw_only=True)
class Capital:
    """Asks for SA-CCR's exposure at default and for BA-CVA and, given the yearly `cost` of capital, for KVA.

    Capital is `ratio` x (`risk_weight` x EAD + 12.5 x BA-CVA). BA-CVA has its own `cva_risk_weight`. Each
    weight is a number, or a dict by netting set or counterparty. The defaults are an unrated company's.

    An equity is a single name unless it is among the `indices`; True marks all. `equivalents` maps a trade's
    id to the plain trades that stand for it in the add-on. `supervisory` replaces Basel's numbers by name.

    >>> Capital(cost=0.1, indices=["SPX"], supervisory={"alpha": 1}).numbers.alpha
    1.0
    """

    cost: float | None = None
    ratio: float = 0.08
    risk_weight: float | Mapping[str, float] = field(default=1.0, hash=False)
    cva_risk_weight: float | Mapping[str, float] = field(default=0.12, hash=False)
    indices: Sequence[str] | bool = ()
    equivalents: Mapping[str, Sequence[Trade]] = field(default_factory=dict, hash=False)
    supervisory: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("equivalents", "supervisory"):
            if not isinstance(given := getattr(self, name), Mapping):
                raise InputError(f"{name} must be a dict, not {given!r}")
        checked = {
            "cost": None if self.cost is None else number("cost (0.1 is 10% a year)", self.cost, 0, 1),
            "ratio": number("ratio (0.08 is 8%)", self.ratio, 0, 1),
            "risk_weight": _weights("risk_weight (1 is 100%)", self.risk_weight, 12.5),
            "cva_risk_weight": _weights("cva_risk_weight (0.05 is 5%)", self.cva_risk_weight, 1),
            "indices": self.indices
            if isinstance(self.indices, bool)
            else _listed("indices", self.indices, str),
            "equivalents": {
                id: _listed(f"the equivalents of trade {id!r}", each, Trade)
                for id, each in self.equivalents.items()
            },
            "supervisory": {name: _supervisory(name, each) for name, each in self.supervisory.items()},
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if 2 * self.numbers.near_bucket_correlation**2 > 1 + self.numbers.far_bucket_correlation:
            raise InputError("2 x near_bucket_correlation^2 must be at most 1 + far_bucket_correlation")

    @property
    def numbers(self) -> Supervisory:
        """Basel's numbers, with the user's in their place."""
        return Supervisory(**self.supervisory)

    def weights(self, name: str, netting_sets: Sequence[NettingSet]) -> list[float]:
        """Return each set's `risk_weight` or `cva_risk_weight`: its own, or else its nearest firm's."""
        if not isinstance(given := getattr(self, name), Mapping):
            return [given] * len(netting_sets)
        found = []
        for terms in netting_sets:
            keys = [terms.id, *(each.name for each in (terms.firm.lineage[::-1] if terms.firm else ()))]
            if not (known := [given[key] for key in keys if key in given]):
                raise InputError(
                    f"the capital's {name} lacks netting set {terms.id!r}: add it or its counterparty, "
                    "or give one number for all"
                )
            found.append(known[0])
        return found


def _weights(name: str, given: object, most: float) -> float | dict[str, float]:
    if isinstance(given, Mapping):
        return {id: number(f"{name} of {id!r}", each, 0, most) for id, each in given.items()}
    return number(name, given, 0, most)


def _listed(name: str, given: object, kind: type) -> tuple[object, ...]:
    items = [given] if isinstance(given, kind) else given
    if not (isinstance(items, list | tuple) and all(isinstance(each, kind) for each in items)):
        raise InputError(f"{name} must be a list of {'names' if kind is str else 'trades'}, not {given!r}")
    return tuple(items)


def _supervisory(name: str, value: object) -> float:
    one_of("each name in supervisory", name, Supervisory._fields)
    if name.endswith(("correlation", "factor", "rate", "floor")):
        return number(f"{name} (0.05 is 5%)", value, 0, 0.9999, above=name.startswith(("far", "duration")))
    most = 10 if name.endswith(("vol", "alpha", "scale")) else 1e9
    return number(name, value, 0, most, above=not name.startswith("least"))
