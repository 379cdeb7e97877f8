"""The check that a cluster's workers run the same simcal as the calling process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from simcal.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

_checked: weakref.WeakKeyDictionary[Client, set[str]] = weakref.WeakKeyDictionary()


def check_workers(client: Client) -> None:
    """Refuse a cluster in which a worker has another simcal, or none.

    Each worker is asked once, so call this again for those that join later.
    """
    checked = _checked.setdefault(client, set())
    if not (new := sorted(client.nthreads().keys() - checked)):
        return
    for address, found in client.run(_identifier(), workers=new, on_error="ignore").items():
        if found != _own_identity():
            raise InputError(
                f"the dask worker at {address} has {found}, and this process has {_own_identity()}: "
                "install the same simcal on every worker, and restart the workers"
            )
        checked.add(address)


@functools.cache
def _own_identity() -> str:
    return _identifier()()


def _identifier() -> Callable[[], str]:
    """Return a function that names the installed simcal. It is nested, so dask sends its code."""

    def identity() -> str:
        import hashlib
        from importlib import util
        from pathlib import Path

        if not (spec := util.find_spec("simcal")) or not spec.origin:
            return "no simcal"
        # Two checkouts may share a version number, so the source decides.
        digest = hashlib.sha256()
        for file in sorted(Path(spec.origin).parent.rglob("*.py"), key=Path.as_posix):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
        return f"the simcal whose source has the hash {digest.hexdigest()[:8]}"

    return identity
