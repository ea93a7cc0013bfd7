"""Real NCCL on one GPU. NCCL refuses two ranks on a GPU, so these have one rank unless they say so."""

import os
import time

import torch
import torch.distributed as dist
from instep import amp, parallel
from torch.nn.parallel import DistributedDataParallel


def start():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))


def raw_trains_then_computes_for_long(rank):
    start()
    for wrapper in (DistributedDataParallel, parallel.DistributedDataParallel):
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), parallel.SyncBatchNorm(4)).cuda()
        net, optimizer = amp.initialize(
            net, torch.optim.SGD(net.parameters(), 0.1), opt_level="O2", loss_scale=8
        )
        model = wrapper(net)
        for _ in range(3):
            with amp.scale_loss(model(torch.randn(8, 4).cuda()).sum(), optimizer) as loss:
                loss.backward()
            optimizer.step()
        assert net[1].bias[0] < 0
    dist.barrier()
    deadline = time.monotonic() + 8
    while time.monotonic() < deadline:
        torch.ones(9, device="cuda").sum().item()


def raw_never_completes(rank):
    start()
    total = torch.ones(1, device="cuda")
    torch.cuda._sleep(40 * 10**9)  # about 20 s of work ahead of the call
    dist.all_reduce(total)  # <- never_completes
    total.item()


def raw_two_ranks_share_a_gpu(rank):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))
