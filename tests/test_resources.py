"""Ctrl-C and a container's memory limit."""

import _thread
import signal
import threading

import distributed.system
import pytest

import simcal as sc
from simcal.models.bergomi import montecarlo
from simcal.simulation.sizes import check_memory


def test_ctrl_c_does_not_wait_for_the_monte_carlo_kernel(monkeypatch):
    released, finished = threading.Event(), threading.Event()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

    def long_kernel(*_):
        try:
            _thread.interrupt_main()
            released.wait(60)
        finally:
            finished.set()

    monkeypatch.setattr(montecarlo, "smile", long_kernel)
    with pytest.raises(KeyboardInterrupt):
        sc.RoughBergomi(0.04, 1.9, -0.9, 0.07).monte_carlo(1, 1, paths=1024, steps=32)
    assert not finished.is_set()
    released.set()


def test_the_memory_check_respects_a_containers_limit(monkeypatch):
    check_memory(2**29, "this", "ask for less")
    monkeypatch.setattr(distributed.system, "memory_limit", lambda: 2**29)
    with pytest.raises(sc.InputError, match="ask for less"):
        check_memory(2**29, "this", "ask for less")
