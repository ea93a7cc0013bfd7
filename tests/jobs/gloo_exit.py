"""Keeps test jobs clear of a race in stock torch, which has nothing to do with what they test.

A Gloo thread frees a call's tensors after the caller has moved on, and needs the GIL for that. If
Python is shutting down by then, the process aborts. `destroy_process_group` does not prevent this
while a DistributedDataParallel module still holds the group.
"""

import atexit
import contextlib
import time
from pathlib import Path


def _is_gloo_busy():
    # Reading a file releases the GIL, so a thread that waits for it also shows as running.
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # Threads may end meanwhile.
            if b"(pt_gloo_runloop) R" in stat.read_bytes():
                return True
    return False


def _await_gloo():
    deadline = time.monotonic() + 5
    while _is_gloo_busy() and time.monotonic() < deadline:
        time.sleep(0.01)


def wait_at_exit():
    atexit.register(_await_gloo)
