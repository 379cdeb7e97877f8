"""The `kernel` decorator: Numba with fixed options and a cache that cannot run stale code."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching

_PACKAGE = Path(__file__).parent.parent
_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


@functools.cache
def cache_folder() -> Path:
    """Where compiled code is kept.

    Numba notices a change only in the file that defines a function, so the folder's name is a hash of
    every source file that can end up in a kernel.
    """
    digest = hashlib.sha256()
    for source in sorted(_PACKAGE.rglob("*.py")):
        text = source.read_bytes()
        if source.parent.name == "kernels" or b"simcal.kernels" in text:
            digest.update(text)
    root = os.environ.get("SIMCAL_CACHE_DIR") or platformdirs.user_cache_dir("simcal")
    return Path(root) / digest.hexdigest()[:16]


class _Locator(caching._CacheLocator):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return cache_folder().name

    def get_disambiguator(self) -> str:
        return self._module

    @classmethod
    def from_function(cls, function: Callable[..., Any], _file: str) -> "_Locator":
        return cls(function)


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [_Locator]  # noqa: RUF012


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl

    def _guard_against_spurious_io_errors(self) -> Any:
        # An unwritable or full cache folder costs compile time and nothing else.
        return contextlib.suppress(OSError)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use: serial, without the GIL, with IEEE handling of NaN."""
    compiled: Any = numba.njit(**_OPTIONS)(function)  # type: ignore[call-overload]
    compiled._cache = _Cache(function)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Like `kernel`, for a function that only kernels call. It is cached as part of its callers."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function)  # type: ignore[call-overload]
