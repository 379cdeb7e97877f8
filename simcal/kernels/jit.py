"""The `kernel` decorator: Numba with fixed options, and a cache that cannot run stale or damaged code.

Numba offers no public way to replace its cache, so this file alone uses those of its private parts.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import caching, compiler, config, serialize
from numba.core.runtime import rtsys

_PACKAGE = Path(__file__).parent.parent
OPTIONS: Any = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def _source(module: str) -> str:
    file = _PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")
    return file.read_text("utf-8") if file.is_file() else ""


@functools.cache
def source_digest(module: str) -> str:
    """Hash a module, the numbers that it imports, and every file that it imports kernels from.

    Numba compiles all of these into a kernel, but notices a change only in the file that defines it.
    """
    modules, constants = [module], []
    for name in modules:
        for parent, names in re.findall(r"^from (simcal[\w.]*) import (\([^)]*|.*)", _source(name), re.M):
            children = re.findall(r"\w+", names)
            for found in (parent, *(f"{parent}.{child}" for child in children)):
                if found not in modules and ("kernels" in found or "simcal.kernels" in _source(found)):
                    modules.append(found)
            imported = (getattr(sys.modules.get(parent), child, None) for child in children)
            constants += [value for value in imported if isinstance(value, int | float)]
    return _digest(*map(_source, modules), *constants)


def cache_folder() -> Path:
    return Path(os.environ.get("SIMCAL_CACHE_DIR") or platformdirs.user_cache_dir("simcal"))


def _platform_folder(codegen: Any) -> Path:
    """Return a folder for each compiler and processor, since machines may share a home folder."""
    # The suffix tells a free-threaded Python, whose objects have another layout, from the usual one.
    versions = sys.implementation.cache_tag, EXTENSION_SUFFIXES[0], llvmlite.__version__, np.__version__
    settings = [getattr(config, name) for name in ("BOUNDSCHECK", "OPT", "DEBUGINFO_DEFAULT")]
    return cache_folder() / f"numba-{numba.__version__}-{_digest(codegen.magic_tuple(), versions, settings)}"


class _Cache(caching.NullCache):
    """One file for each kernel and signature: a checksum, then the compiled code.

    There is no index and a file appears by renaming, so any number of processes may write at once.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _file(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        # A named tuple brings its methods into the kernel, so its module counts too.
        homes = [
            source_digest(t.instance_class.__module__) for t in signature if hasattr(t, "instance_class")
        ]
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        name = f"{function.__name__.strip('<>')}-{_digest(place, str(signature), homes, closure)}.bin"
        return _platform_folder(codegen) / source_digest(function.__module__) / name

    @staticmethod
    def _checksum(file: Path, code: bytes) -> bytes:
        return hashlib.sha256("/".join(file.parts[-3:]).encode() + code).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache loads all that the compiler knows here, which takes a third of a second.
        rtsys.initialize(context)
        file = self._file(signature, context.codegen())
        try:
            content = file.read_bytes()
        except OSError:
            return None
        checksum, code = content[:32], content[32:]
        if checksum != self._checksum(file, code):
            return None  # Numba compiles again, and the result replaces the file
        try:
            payload = pickle.loads(code)
        except (AttributeError, ImportError):  # it names a class that has moved
            return None
        return compiler.CompileResult._rebuild(context, *payload)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            return  # the code holds addresses of this process
        file, code = self._file(signature, compiled.codegen), serialize.dumps(compiled._reduce())
        draft = file.with_name(f"{uuid.uuid4().hex}.tmp")
        # An unwritable or full folder costs compile time and nothing else.
        with contextlib.suppress(OSError):
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self._checksum(file, code) + code)
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use: serial, without the GIL, with IEEE handling of NaN."""
    compiled: Any = numba.njit(**OPTIONS)(function)
    if _source(function.__module__):
        compiled._cache = _Cache(function)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is cached as part of its callers."""
    return numba.njit(**OPTIONS | {"no_cpython_wrapper": True})(function)
