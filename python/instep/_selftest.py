"""The two-rank job that ``instep doctor`` runs: right sums first, then a planted mismatch."""

import torch
import torch.distributed as dist

from instep.tap import groups
from instep.tap.calls import Abilities


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    total = torch.arange(100_000.0) * (rank + 1)
    dist.all_reduce(total)
    if rank == 0 and torch.equal(total, torch.arange(100_000.0) * 3):
        is_shared = groups.uses_shared_memory(dist.group.WORLD)
        route = "through shared memory" if Abilities.reveals_reduce_op else "but only copies share"
        print("sums are right", route if is_shared else "", flush=True)
    dist.barrier()
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32))


if __name__ == "__main__":
    main()
