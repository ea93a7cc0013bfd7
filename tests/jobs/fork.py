"""A small launcher: fork.py N PORT SCRIPT [ARGUMENTS...]. It waits for every rank."""

import os
import runpy
import sys

import torch

size, port, *sys.argv = sys.argv[1:]
if os.environ.get("TEST_PRELOAD"):
    import torch._dynamo  # noqa: F401 (DistributedDataParallel and optimizers import it)
ranks = []
for rank in range(int(size)):
    ranks.append(os.fork())
    if not ranks[-1]:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
os._exit(any([os.waitpid(rank, 0)[1] for rank in ranks]))  # noqa: C419 (it must wait for all)
