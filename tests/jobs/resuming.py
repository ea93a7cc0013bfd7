"""A resumable job that fails at the moments in FAULTS, and prints each step and its final state.

FAULTS is JSON: for each attempt, a list of [rank, step, moment, how]. OPTIONS are the words below.
"""

import contextlib
import hashlib
import json
import os
import random
import signal
import time

import gloo_exit
import instep
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

OPTIONS = set(os.environ.get("OPTIONS", "").split())
ATTEMPT = int(os.environ.get("ATTEMPT") or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
FAULTS = (json.loads(os.environ.get("FAULTS", "[]"))[ATTEMPT:] or [[]])[0]
EPOCHS, BATCHES, BATCH = 3, 6, 4
PASSES = 2 if "accumulate" in OPTIONS else 1
WIDTH = int(os.environ.get("WIDTH", "1100" if "large" in OPTIONS else "24"))
now = {"step": -1}


def may_fail(moment):
    for rank, step, when, how in FAULTS:
        if (rank, when) == (dist.get_rank(), moment) and step in (now["step"], None):
            print(f"FAILING {moment}\n", end="", flush=True)
            if how == "hang":
                time.sleep(999)
            elif how == "raise":
                raise ValueError("planted")
            os.kill(os.getpid(), getattr(signal, f"SIG{how.upper()}"))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return BATCHES * BATCH * int(os.environ["WORLD_SIZE"])

    def __getitem__(self, index):
        if "loads" in OPTIONS:
            print(f"LOAD {ATTEMPT}\n", end="", flush=True)
        noise = torch.randn(8) + random.random() + np.random.rand()
        return torch.sin(torch.arange(8.0) * index) + noise / 8, index % 3


class Failing(torch.optim.Adam):
    """Fails after it has changed only some of the weights."""

    def _init_group(self, group, *lists):
        if group is self.param_groups[1]:
            may_fail("optimizer")
        return super()._init_group(group, *lists)


class Notes:
    """Fails while it is being restored."""

    def __init__(self):
        self.epochs = []

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, saved):
        may_fail("resume")
        self.epochs = saved["epochs"]


def build():
    net = nn.Sequential(
        *(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3)),
    )
    if "fsdp" in OPTIONS:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(net[4], mesh=mesh)
        fully_shard(net, mesh=mesh)
    weights = list(net.parameters())
    optimizer = Failing([{"params": weights[:3]}, {"params": weights[3:]}], lr=0.01, foreach=False)
    if "amp" in OPTIONS:
        net, optimizer = instep.amp.initialize(net, optimizer, opt_level="O2", verbosity=0)
    net[3].register_forward_hook(lambda *_: may_fail("forward"))
    net.register_state_dict_pre_hook(lambda *_: now["step"] >= 0 and may_fail("rescue"))
    if "fsdp" in OPTIONS:
        return net, optimizer
    wrapper = instep.parallel if "ours" in OPTIONS else nn.parallel
    return wrapper.DistributedDataParallel(net), optimizer


def make_loader():
    data = Noisy()
    sampler = None if "shuffle" in OPTIONS else DistributedSampler(data)
    options = {
        "num_workers": 2 * bool({"workers", "kept"} & OPTIONS),
        "persistent_workers": "kept" in OPTIONS,
    }
    batch = BATCH * (1 if sampler else dist.get_world_size())
    return DataLoader(data, batch, shuffle=not sampler, sampler=sampler, **options), sampler


def train_on(model, optimizer, batch, is_last):
    inputs, labels = batch
    holds_back = not is_last and hasattr(model, "no_sync") and "amp" not in OPTIONS
    with model.no_sync() if holds_back else contextlib.nullcontext():
        loss = nn.functional.cross_entropy(model(inputs).float(), labels)
        loss.register_hook(lambda _: may_fail("backward"))
        if "amp" in OPTIONS:
            with instep.amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            loss.backward()
    return loss.detach()


def digest(*things):
    tensors = [
        getattr(each, "_local_tensor", each).detach().double().numpy().tobytes() for each in things
    ]
    return hashlib.sha256(b"".join(tensors)).hexdigest()[:16]


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model, optimizer = build()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank + 1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    (loader, sampler), notes = make_loader(), Notes()
    state = {"model": model, "optimizer": optimizer, "schedulers": [scheduler], "notes": notes}
    for epoch in instep.resumable(range(EPOCHS), **state):
        if sampler:
            sampler.set_epoch(epoch)
        notes.epochs = [*notes.epochs, random.random()]
        for index, batch in enumerate(instep.resumable(loader), 1):
            now["step"] = scheduler.last_epoch
            loss = train_on(model, optimizer, batch, index % PASSES == 0)
            if index % PASSES:
                continue
            may_fail("reduced")
            optimizer.step()
            optimizer.zero_grad()
            may_fail("stepped")
            if "logs" in OPTIONS:
                dist.all_reduce(loss)
            if "saves" in OPTIONS and rank == 0:
                torch.save(
                    {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()},
                    f"after-{now['step'] + 1}",
                )
            scheduler.step()
            print(f"STEP {ATTEMPT} {now['step']}\n", end="", flush=True)
            time.sleep(float(os.environ.get("PAUSE", "0")))
        may_fail("between")
        dist.barrier()
    may_fail("after")
    now["step"] = -1
    final = digest(
        *model.state_dict().values(), torch.rand(1), torch.tensor([*notes.epochs, np.random.rand()])
    )
    dist.barrier()
    print(f"FINAL {rank} {final}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    gloo_exit.wait_at_exit()
    main()
