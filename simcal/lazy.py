"""Attributes that are computed on first use."""

import functools
from typing import Any, TypeVar

_T = TypeVar("_T")


class lazy(functools.cached_property[_T]):
    """`cached_property` without the lock that, up to Python 3.11, lets one thread at a time compute it."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return instance.__dict__.setdefault(self.attrname, self.func(instance))
