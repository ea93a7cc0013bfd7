"""instep.parallel, instep.data and amp on several ranks, against one process on the whole batch."""

import contextlib
import copy
import os

import pytest
import torch
import torch.distributed as dist
from instep import _dtypes, amp, data, parallel
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

DEVICE = os.environ.get("TEST_DEVICE", "cpu")


def close(got, expected, tolerance=1e-10):
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance, check_dtype=False)


def gradients(*nets):
    return [parameter.grad for net in nets for parameter in net.parameters()]


def assert_identical(tensors):
    rows = [None] * dist.get_world_size()
    dist.all_gather_object(rows, [tensor.tolist() for tensor in tensors])
    assert all(row == rows[0] for row in rows)


def penalty(net, x):
    x = x.clone().requires_grad_()
    out = net(x)
    (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    return out, out.cos().sum() + slope.square().sum()


def matches_one_process(rank):
    size, counts = dist.get_world_size(), [3, 5, 0, 1][: dist.get_world_size()]
    for is_generic, layout, wrapper in [
        (False, torch.contiguous_format, parallel.DistributedDataParallel),
        (False, torch.channels_last, DistributedDataParallel),
        (True, torch.contiguous_format, parallel.DistributedDataParallel),
    ]:
        _dtypes._IS_GENERIC = is_generic
        torch.manual_seed(0)
        layers = [nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 5)]
        whole = nn.Sequential(*layers, nn.BatchNorm1d(5, momentum=None), nn.Linear(5, 1)).to(
            DEVICE, torch.float64
        )
        net = parallel.convert_syncbn_model(copy.deepcopy(whole))
        model = wrapper(net, bucket_cap_mb=1e-5)
        for step in range(4):
            x = torch.randn(sum(counts), 2, 3, 3, dtype=torch.float64).to(DEVICE)
            results = []
            for runner, part, factor in (
                (whole, x, 1),
                (model, x.split(counts)[rank].contiguous(memory_format=layout), size),
            ):
                runner.zero_grad()
                out, loss = (
                    penalty(runner, part) if step % 2 else (out := runner(part), out.cos().sum())
                )
                (loss * factor).backward()
                results.append(out)
            close(results[1], results[0].split(counts)[rank])
            close(gradients(net), gradients(whole))
            close(list(net.buffers()), list(whole.buffers()))


def batch_norm_is_stable_in_every_type(rank):
    torch.manual_seed(0)
    for dtype, offset, tolerance in [
        (torch.float32, 1e4, 1e-4),
        (torch.float16, 5, 2e-2),
        (torch.bfloat16, 5, 1e-1),
    ]:
        for layout in (torch.contiguous_format, torch.channels_last):
            x, slope = (
                (torch.randn(6, 19, 7, 9) + offset).to(dtype),
                torch.randn(6, 19, 7, 9).to(dtype),
            )
            wide, own = (
                x.double().requires_grad_(),
                x.chunk(2)[rank].contiguous(memory_format=layout).requires_grad_(),
            )
            expected, got = nn.BatchNorm2d(19).double()(wide), parallel.SyncBatchNorm(19)(own)
            expected.backward(slope.double())
            got.backward(slope.chunk(2)[rank])
            assert got.dtype == dtype and got.stride() == own.stride()
            close([got, own.grad], [expected.chunk(2)[rank], wide.grad.chunk(2)[rank]], tolerance)
    alone = parallel.SyncBatchNorm(
        3, process_group=parallel.create_syncbn_process_group(1), channel_last=True, fuse_relu=True
    )
    x, z = torch.randn(4, 5, 3) + rank, torch.randn(4, 5, 3)
    close(alone(x, z), (nn.BatchNorm1d(3)(x.mT).mT + z).relu(), 1e-5)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.never = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.early, self.heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.norm = nn.BatchNorm1d(4)

    def before(self, x, choice):
        hidden = self.stem(x) + (self.early(x) if choice else 0)
        for _ in range(1 + choice):
            hidden = checkpoint(lambda h: self.shared(h).tanh(), hidden, use_reentrant=choice != 1)
        return hidden

    def forward(self, x, choice):
        return self.heads[choice](self.norm(self.before(x, choice)))


def ranks_take_different_paths(rank):
    """Unused and shared weights, checkpointing, two models, two backward passes, evaluation alone."""
    torch.manual_seed(0)
    wholes = [Branches().double(), nn.Linear(4, 1).double()]
    nets = [parallel.convert_syncbn_model(copy.deepcopy(whole)) for whole in wholes]
    critic, model = (
        parallel.DistributedDataParallel(net, message_size=1) for net in reversed(nets)
    )
    for step in range(8):
        xs, choices = (
            torch.randn(3, 2, 4, dtype=torch.float64),
            [(step * r + step // 4) % 3 for r in range(3)],
        )
        for net in (*wholes, *nets):
            net.zero_grad()
        normal = wholes[0].norm(torch.cat(list(map(wholes[0].before, xs, choices)))).chunk(3)
        expected = (
            sum(
                wholes[1](wholes[0].heads[c](h)).sin().sum()
                for h, c in zip(normal, choices, strict=True)
            )
            / 3
        )
        for loss in (expected, critic(model(xs[rank], choices[rank])).sin().sum()):
            loss.backward(retain_graph=True)
            if step % 2:
                (2 * loss).backward()
        close(gradients(*nets), gradients(*wholes))
        if rank == 0:
            model.eval()(xs[0], 0)
            model.train()
    assert nets[0].never.weight.grad is None


def options_of_apex(rank):
    for options, expected in [
        ({"delay_allreduce": True, "gradient_average": False}, 3),
        ({"allreduce_always_fp32": True, "gradient_predivide_factor": 2.0}, 1.5),
    ]:
        net = nn.Sequential(nn.Linear(1, 1).half(), nn.Identity())
        net.register_buffer("mark", torch.tensor(rank))
        model = parallel.DistributedDataParallel(net, **options)
        net.mark += 5 + rank
        (model(torch.ones(1).half()).sum() * (rank + 1)).backward()
        assert (net[0].bias.grad.item(), net.mark.item()) == (expected, 5)
    net = nn.Linear(1, 1)
    reducer = parallel.Reducer(net)
    net.bias.grad = torch.ones(1) if rank else None
    reducer.reduce()
    assert net.bias.grad == 0.5 and net.weight.grad is None


def gan_at_every_level(rank):
    """Only rank 1 overflows, and the ranks run different numbers of micro-batches."""
    for wrapper in (DistributedDataParallel, parallel.DistributedDataParallel):
        for level in ("O0", "O1", "O2", "O3"):
            torch.manual_seed(rank)
            nets = [
                nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, width)).to(DEVICE)
                for width in (4, 1)
            ]
            optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
            amp.initialize(
                nets,
                optimizers,
                opt_level=level,
                loss_scale="dynamic",
                num_losses=2,
                max_loss_scale=64,
                verbosity=0,
            )
            generator, critic = map(wrapper, nets)
            start = nets[0][0].weight.clone()
            for step in range(4):
                x = torch.randn(3, 4).to(DEVICE)
                optimizers[1].zero_grad()
                for left in reversed(range(1 + rank)):
                    with critic.no_sync() if left else contextlib.nullcontext():
                        loss = penalty(critic, x)[1] * (float("inf") if left and step == 1 else 1)
                        with amp.scale_loss(loss, optimizers[1], loss_id=1) as scaled:
                            scaled.backward()
                optimizers[1].step()
                optimizers[0].zero_grad()
                with amp.scale_loss(critic(generator(x)).mean(), optimizers[0]) as scaled:
                    scaled.backward()
                optimizers[0].step()
            assert [saved["loss_scale"] for saved in amp.state_dict().values()] == [64, 32]
            assert not torch.equal(start, nets[0][0].weight)
            assert_identical(
                [*nets[0].parameters(), *nets[1].parameters(), *amp.master_params(optimizers[1])]
            )


def what_cannot_be_right_is_an_error(rank):
    with pytest.raises(
        RuntimeError,
        match=r"rank 1 has weight float32\[3, 2\] where the others have weight float32\[2, 2\]",
    ):
        parallel.DistributedDataParallel(nn.Linear(2, 2 + rank))
    model = parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="rank 1 skipped a backward pass"):
        [model(torch.ones(2)) for _ in range(1 + rank)][-1].sum().backward()
    layers = parallel.convert_syncbn_model(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)))
    with pytest.raises(
        RuntimeError, match=f"SyncBatchNorm {rank}, in the forward pass: .* skipped one"
    ):
        layers[rank](torch.randn(3, 2))


def shared_decisions(rank):
    assert list(data.lockstep(range(3 + rank))) == [0, 1, 2]
    assert [
        data.any_rank(rank == 1),
        data.any_rank(False),
        data.all_ranks(rank == 1),
        data.all_ranks(True),
    ] == [True, False, False, True]


def drifts(rank):
    wrapper = (
        DistributedDataParallel
        if os.environ.get("INSTEP_CHECK_REPLICAS")
        else parallel.DistributedDataParallel
    )
    model = wrapper(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(12):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        model.module.bias.data += (rank, step) == (2, 2)
    dist.barrier()
