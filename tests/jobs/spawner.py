"""Ranks under torch.multiprocessing, of which one raises."""

import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank):
    dist.init_process_group("gloo", "file:///proc/self/cwd/store", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise KeyError("label")
    dist.barrier()


if __name__ == "__main__":
    mp.spawn(work, nprocs=2)
