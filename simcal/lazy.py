"""Attributes that are computed on first use."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")


class lazy(functools.cached_property[_T]):
    """`cached_property` without the lock that, up to Python 3.11, lets one thread at a time compute it."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return instance.__dict__.setdefault(self.attrname, self.func(instance))


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which imports each name from its module in `homes` on first use."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        setattr(sys.modules[package], name, found)
        return found

    return load
