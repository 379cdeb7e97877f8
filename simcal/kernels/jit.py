"""The `kernel` decorator: Numba with fixed options and a cache that cannot run stale code."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching

_PACKAGE = Path(__file__).parent.parent
OPTIONS: Any = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


@functools.cache
def _source(module: str) -> str:
    file = _PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")
    return file.read_text("utf-8") if file.is_file() else ""


@functools.cache
def cache_folder(module: str) -> Path:
    """Where the compiled code of a module is kept.

    Numba notices a change only in the file that defines a function, so the folder's name is a hash of the
    module and of every file that it imports kernels from, directly or not.
    """
    modules = [module]
    for name in modules:
        for parent, names in re.findall(r"^from (simcal[\w.]*) import (\([^)]*|.*)", _source(name), re.M):
            for found in (parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))):
                if found not in modules and ("kernels" in found or "simcal.kernels" in _source(found)):
                    modules.append(found)
    digest = hashlib.sha256("".join(map(_source, modules)).encode()).hexdigest()[:16]
    return Path(os.environ.get("SIMCAL_CACHE_DIR") or platformdirs.user_cache_dir("simcal")) / digest


class _Locator(caching._CacheLocator):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__

    def get_cache_path(self) -> str:
        return str(cache_folder(self._module))

    def get_source_stamp(self) -> str:
        return cache_folder(self._module).name

    def get_disambiguator(self) -> str:
        return self._module

    @classmethod
    def from_function(cls, function: Callable[..., Any], _file: str) -> "_Locator":
        return cls(function)


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes: Any = [_Locator]  # noqa: RUF012


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # A named tuple brings its methods into the kernel, so its module counts too.
        homes = [cache_folder(t.instance_class.__module__).name for t in sig if hasattr(t, "instance_class")]
        return super()._index_key((str(sig), *homes), codegen)

    def _guard_against_spurious_io_errors(self) -> Any:
        # An unwritable or full cache folder costs compile time and nothing else.
        return contextlib.suppress(OSError)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use: serial, without the GIL, with IEEE handling of NaN."""
    compiled: Any = numba.njit(**OPTIONS)(function)
    if _source(function.__module__):
        compiled._cache = _Cache(function)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Like `kernel`, for a function that only kernels call. It is cached as part of its callers."""
    return numba.njit(**OPTIONS | {"no_cpython_wrapper": True})(function)
