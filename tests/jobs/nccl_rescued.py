"""On NCCL, a rank's Python runs on through steps that its GPU never begins."""

import os
import signal

import instep
import torch
from on_gpu import start
from torch import nn


def train(rank, wrap_loop, fails):
    start(rank)
    torch.manual_seed(0)
    net = nn.Linear(4, 4).cuda()
    model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
    for step in wrap_loop(range(12), model=model, optimizer=optimizer):
        if (rank, step) == (1, 5) and fails:
            torch.cuda.synchronize()  # The signal would also stop the GPU work of the step before.
            os.kill(os.getpid(), signal.SIGSTOP)
        optimizer.zero_grad()
        model(torch.ones(2, 4, device="cuda")).sum().backward()
        optimizer.step()
        print(f"STEP {rank} {step}\n", end="", flush=True)
    torch.cuda.synchronize()
    print(f"ADAM {int(optimizer.state[net.weight]['step'])}\n", end="", flush=True)


def raw_one_stops(rank):
    """Rank 1 cannot save, so rank 0 has to, with its stream hung."""
    train(rank, lambda items, **_: items, True)


def raw_resumes(rank):
    train(rank, instep.resumable, os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
