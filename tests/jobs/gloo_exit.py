"""Keeps test jobs clear of a race in stock torch, which has nothing to do with what they test.

A Gloo thread frees a call's tensors after the caller has moved on, and needs the GIL for that. If
Python is shutting down by then, the process aborts. `destroy_process_group` does not prevent this
while a DistributedDataParallel module still holds the group.
"""

import atexit
import contextlib
import sys
import threading
import time
from pathlib import Path


def _is_gloo_busy():
    # torch 2.7 does not name Gloo's threads, so there any thread that is not Python's counts.
    is_unnamed = getattr(sys.modules.get("torch"), "__version__", "").startswith("2.7.")
    running = b") R " if is_unnamed else b"(pt_gloo_runloop) R "
    pythons = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
    # Reading a file releases the GIL, so a thread that waits for it also shows as running.
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # Threads may end meanwhile.
            if int(stat.parent.name) not in pythons and running in stat.read_bytes():
                return True
    return False


def _await_gloo():
    deadline = time.monotonic() + 5
    while _is_gloo_busy() and time.monotonic() < deadline:
        time.sleep(0.01)


def wait_at_exit():
    atexit.register(_await_gloo)
