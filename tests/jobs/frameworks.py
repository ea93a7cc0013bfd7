"""torch's own parallel parts. Each prints numbers that must not depend on the route."""

import json

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def train(model, seed, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    losses = []
    for batch in torch.randn(steps, 4, 8, generator=torch.Generator().manual_seed(seed)):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def hooked(hook, state=None):
    model = DistributedDataParallel(net())
    model.register_comm_hook(state, hook)
    return model


def sharded_and_split(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(
        net(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    return fully_shard(model, mesh=mesh["data"]), rank // 2


def everything(rank):
    from torch.distributed import _functional_collectives as functional

    losses = train(DistributedDataParallel(net(), bucket_cap_mb=1e-4), rank)
    losses += train(
        DistributedDataParallel(net(), find_unused_parameters=True, static_graph=True), rank
    )
    losses += train(hooked(default_hooks.allreduce_hook), rank)
    low_rank = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    losses += train(hooked(powerSGD_hook.powerSGD_hook, low_rank), rank)
    uneven = DistributedDataParallel(net())
    with uneven.join():
        losses += train(uneven, rank, steps=4 - rank % 2)
    losses += train(torch.compile(DistributedDataParallel(net()), backend="aot_eager"), rank)

    @torch.compile(backend="aot_eager")
    def traced(x):
        y = functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
        torch._dynamo.graph_break()
        dist.all_reduce(y, async_op=True).wait()
        return y

    losses += traced(torch.ones(2) * rank).tolist()
    model, seed = sharded_and_split(rank)
    losses += train(model, seed)
    losses.append(model[0].weight.full_tensor().sum().item())
    if rank == 0:
        print("LOSSES", json.dumps(losses))


def gathers_on_one_rank(rank):
    model, seed = sharded_and_split(rank)
    train(model, seed)
    if rank == 0:
        model[0].weight.full_tensor()  # <- gathers_on_one_rank
    dist.barrier()
