"""The models by the names that files and commands use."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

from simcal.errors import InputError, one_of
from simcal.models.base import DEFINED, Model
from simcal.models.bates.model import Bates
from simcal.models.bergomi.model import Bergomi, RoughBergomi
from simcal.models.family import Family
from simcal.models.heston.model import Heston
from simcal.models.local_vol.model import LocalVol
from simcal.models.parameters import declared
from simcal.models.rough_heston.model import RoughHeston

ENTRY_POINTS = "simcal.models"
MODELS: dict[str, type[Model]] = {
    model.name: model for model in (Heston, RoughBergomi, Bergomi, Bates, RoughHeston, LocalVol)
}
TRAINING_MIX = ((RoughBergomi, 0.42), (Bergomi, 0.13), (Heston, 0.23))
"""The shares of every direct net's training surfaces. The rest come from the model that it fits."""
SAMPLE_WORLD = RoughBergomi(xi=0.04, eta=1.5, rho=-0.7, hurst=0.15)
"""Its nodes serve as ordinary surfaces in checks."""


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _installed() -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}


def find_model(name: str) -> type[Model]:
    """Return the model class called `name`, such as "rough-bergomi".

    It is a built-in model, or one that an installed package lists under the entry points `simcal.models`.

    Case and punctuation do not matter.
    """
    for known, model in MODELS.items():
        if _letters(known) == _letters(name):
            return model
    points = _installed()
    known = next((each for each in points if _letters(each) == _letters(name)), name)
    model = points[one_of("the model", known, [*MODELS, *points])].load()
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise InputError(f"the entry point {known!r} of {ENTRY_POINTS} is not a subclass of sc.Model")
    return model


def _model_with_identity(identity: str) -> type[Model]:
    """Find the class with this `Model.identity`. A stored name causes no import, except of entry points."""
    if identity not in DEFINED:
        for point in _installed().values():
            point.load()
    if identity not in DEFINED:
        raise InputError(f"the model {identity} is not defined: import or install it first")
    return DEFINED[identity]


def family_named(names: Sequence[str], attrs: Mapping[str, Any]) -> Family:
    """Rebuild the family of stored parameters, from their names and their `Family.attrs`.

    Format 1 stored no model's name. Its models are the built-in ones, whose parameters' names differ.
    """
    pieces = tuple(attrs.get("pieces", ()))
    for model in [_model_with_identity(attrs["model"])] if "model" in attrs else MODELS.values():
        family = Family(model, pieces, tuple(name for name in declared(model)[1] if name in names))
        if family.names == tuple(names):
            return family
    raise InputError(f"{attrs.get('model', 'a built-in model')} does not have the parameters {list(names)}")
