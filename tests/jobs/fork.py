"""A small launcher: fork.py N PORT SCRIPT [ARGUMENTS...]. It waits for every rank."""

import os
import runpy
import sys

import gloo_exit
import quickly

size, port, *sys.argv = sys.argv[1:]
quickly.load("torch")
master, first, world_size = os.environ.get("TEST_PLACE", f"127.0.0.1 0 {size}").split()
ranks = []
for rank in range(int(size)):
    ranks.append(os.fork())
    if not ranks[-1]:
        os.environ.update(RANK=str(int(first) + rank), LOCAL_RANK=str(rank), WORLD_SIZE=world_size)
        os.environ.update(MASTER_ADDR=master, MASTER_PORT=port)
        gloo_exit.wait_at_exit()
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
os._exit(any([os.waitpid(rank, 0)[1] for rank in ranks]))  # noqa: C419 (it must wait for all)
