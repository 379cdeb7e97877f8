"""The plan of a run, the loop over its dates, the executor and the store."""

import os
import sys
import threading


def _forget_dask_threads() -> None:
    """Make dask start new threads in a forked child, which would wait for ever on its parent's."""
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None, pools_lock=threading.Lock())
        threaded.pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_dask_threads)
