"""Ctrl-C during a long call of compiled code, which Python would notice only when the call returns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


def interruptible(function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)`, which must release the GIL. After Ctrl-C it ends unseen in the background."""
    if threading.current_thread() is not threading.main_thread():
        return function(*args)
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    while not outcome.done():
        wait([outcome], timeout=0.2)  # on Windows, an endless wait does not see the signal
    return outcome.result()
