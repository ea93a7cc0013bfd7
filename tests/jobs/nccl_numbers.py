"""Training on NCCL whose numbers matter, so the simulated GPU cannot stand in."""

import hashlib
import os
import signal

import instep
import torch
import torch.distributed as dist
import training
from on_gpu import start
from torch import nn
from torch.distributed.fsdp import fully_shard

WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": fully_shard}


def train(rank, before_step=lambda step, model, batch: None, wrap_loop=lambda items, **_: items):
    """Batches and dropout both draw on the GPU's generator, which a resume must restore."""
    start(rank)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4)).cuda()
    model = WRAPPERS[os.environ.get("TEST_WRAPPER", "ddp")](net)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + rank)
    for step in wrap_loop(range(24), model=model, optimizer=optimizer):
        batch = torch.randn(16, 32, device="cuda")
        before_step(step, net, batch)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(model(batch).float(), batch[:, :4])
        loss.backward()
        optimizer.step()
    weights = [getattr(each, "to_local", each.detach)().tolist() for each in net.parameters()]
    print(f"WEIGHTS {rank} {hashlib.sha256(repr(weights).encode()).hexdigest()}\n", end="")


def raw_trains(rank):
    train(rank)


def raw_is_killed_and_resumes(rank):
    def kill(step, net, batch):
        if (rank, step) == (1, 13) and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    train(rank, kill, instep.resumable)


def raw_has_a_bad_batch(rank):
    def spoil(step, net, batch):
        if (rank, step) == (1, 7):
            batch[0, 0] = float("nan")

    train(rank, spoil)


def raw_changes_a_weight(rank):
    def change(step, net, batch):
        if (rank, step) == (1, 7):
            net[0].weight.data.mul_(1.01)

    train(rank, change)


def raw_matches_one_process(rank):
    start(rank)
    training.matches_one_process(rank)
    dist.barrier()
