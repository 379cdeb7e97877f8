"""The models by the names that files and commands use."""

from simcal.models.base import Model
from simcal.models.bergomi.model import Bergomi, RoughBergomi
from simcal.models.heston.model import Heston

MODELS: dict[str, type[Model]] = {model.name: model for model in (Heston, RoughBergomi, Bergomi)}
