"""Ctrl-C ends a wait for another thread or process."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.systems import linux_only

pytestmark = linux_only

NUMBERS = spaces.Discrete(9)
# The bytes of a buffer's file whose locks guard its claims and its updates.
GATE, UPDATES = 1 << 16, (1 << 16) + 1
DRAFT = 1 << 32


@pytest.fixture
def buffer(tmp_path):
    extras = {"h": ((), "int64")}
    with rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras=extras, mutable=["h"], path=tmp_path / "ring") as buffer:
        add(buffer)
    return buffer


def add(buffer):
    buffer.add(0, 0, 1, 1, True, False, extras={"h": 0})


@contextmanager
def locked(path, byte):
    """As a process that was stopped while it had the lock."""
    import fcntl
    import struct

    with open(path, "a+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0))
        yield


def interrupt(call):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, usual)


def test_update_and_save(buffer, tmp_path):
    ids = rs.Sampler(buffer, 1, fields=["step_id"], device=None).sample()["step_id"]
    with locked(buffer.path, UPDATES):
        interrupt(lambda: buffer.update(ids, {"h": [5]}))
        interrupt(lambda: buffer.save(tmp_path / "saved"))
    with locked(tmp_path / ".tmp-saved", DRAFT):
        interrupt(lambda: buffer.save(tmp_path / "saved"))
    buffer.update(ids, {"h": [7]})
    buffer.save(tmp_path / "saved")
    np.testing.assert_equal(rs.ReplayBuffer.load(tmp_path / "saved").episode(0)["h"], [7])


def test_add_behind_another_process_and_behind_another_thread(buffer):
    thread = threading.Thread(target=add, args=(buffer,))
    with locked(buffer.path, GATE):
        interrupt(lambda: add(buffer))
        thread.start()
        time.sleep(0.05)
        interrupt(lambda: add(buffer))
    thread.join()
    add(buffer)
    assert len(buffer) == 3
