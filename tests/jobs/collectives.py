"""torch.distributed on shared memory, against results that each rank computes alone."""

import itertools
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from instep.shm.groups import shared_groups
from instep.tap.traits import traits

Op = dist.ReduceOp
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.int32, torch.int64, torch.uint8]
FOLDS = {
    Op.SUM: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}
DEVICE = os.environ.get("TEST_DEVICE", "cpu")


def data(rank, shape, dtype=torch.float32, salt=0):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(rank * 100 + salt)) * 8 - 4
    return (
        values > 0 if dtype == torch.bool else values.abs() if dtype == torch.uint8 else values
    ).to(DEVICE, dtype)


def layouts(tensor):
    """The same values at three alignments. random_programs.py has the strided tensors."""
    blocks = (tensor.new_empty(tensor.numel() + shift)[shift:] for shift in (0, 1, 3))
    return [block.view(tensor.shape).copy_(tensor) for block in blocks]


def finish(work):
    assert work is None or work.wait()


def assert_all_on_shared_memory():
    assert DEVICE != "cpu" or not shared_groups[id(dist.group.WORLD)].backend.native.was_bypassed


def reductions(rank):
    size = dist.get_world_size()
    cases = [(dtype, op) for dtype in FLOATS for op in [*list(FOLDS)[:4], Op.AVG]]
    cases += itertools.product(INTEGERS, FOLDS)
    for index, ((dtype, op), count) in enumerate(itertools.product(cases, [1, 3, 70_001])):
        wide = {torch.float16: torch.float32, torch.bfloat16: torch.float32}.get(dtype, dtype)
        expected = data(0, count, dtype).to(wide).cpu()
        for other in range(1, size):
            expected = FOLDS.get(op, torch.add)(expected, data(other, count, dtype).to(wide).cpu())
        tensor = layouts(data(rank, count, dtype))[(index // 3 + rank) % 3]
        finish(dist.all_reduce(tensor, op, async_op=(index + rank) % 2 == 0))
        assert torch.equal(
            tensor.cpu(), (expected / size if op == Op.AVG else expected).to(dtype)
        ), (dtype, op)
    waves = torch.full((5,), complex(rank, 1))
    dist.all_reduce(waves)
    assert waves[0] == complex(sum(range(size)), size)
    assert_all_on_shared_memory()


def every_form(rank):
    size, root = dist.get_world_size(), 1
    for count, layout, is_async in itertools.product([5, 50_001], range(3), [False, True]):
        everyone = [data(other, (size * count,)) for other in range(size)]
        parts = [whole.view(size, count) for whole in everyone]
        total = sum(everyone[1:], everyone[0])

        def like(tensor, layout=layout):
            return layouts(tensor)[(layout + rank) % 3]

        def check(call, outputs, expected, *args, is_async=is_async, **kwargs):
            finish(call(*args, async_op=is_async, **kwargs))
            got = torch.cat(outputs) if isinstance(outputs, list) else outputs
            assert expected is None or torch.equal(got, expected), call.__name__

        def blanks(many, length):
            return [like(torch.zeros(length, device=DEVICE)) for _ in range(many)]

        own, mine, is_root = (
            like(everyone[rank]),
            [like(part) for part in parts[rank]],
            rank == root,
        )
        check(dist.broadcast, (out := like(own)), everyone[root], out, root)
        check(dist.reduce, (out := like(own)), total if is_root else None, out, root)
        check(dist.all_gather, (out := blanks(size, size * count)), torch.cat(everyone), out, own)
        check(
            dist.all_gather_into_tensor,
            (out := blanks(1, size * size * count)),
            torch.cat(everyone),
            out[0],
            own,
        )
        out = blanks(size, size * count)
        check(
            dist.gather,
            out,
            torch.cat(everyone) if is_root else None,
            own,
            out if is_root else None,
            root,
        )
        check(
            dist.scatter,
            (out := blanks(1, count)),
            parts[root][rank],
            out[0],
            mine if is_root else None,
            root,
        )
        share = total.view(size, count)[rank]
        check(dist.reduce_scatter, (out := blanks(1, count)), share, out[0], mine)
        check(dist.reduce_scatter_tensor, (out := blanks(1, count)), share, out[0], own)
        column = torch.cat([rows[rank] for rows in parts])
        if not own.is_cpu or torch.__version__ >= "2.12":  # Before that, Gloo refuses the call.
            check(dist.all_to_all, (out := blanks(size, count)), column, out, mine)
        check(dist.all_to_all_single, (out := blanks(1, size * count)), column, out[0], own)

        ragged = [
            [data(s, (count * ((2 * s + r) % 3),), salt=r) for r in range(size)]
            for s in range(size)
        ]
        incoming = [row[rank] for row in ragged]
        out = blanks(1, sum(map(len, incoming)))
        splits = [list(map(len, incoming)), list(map(len, ragged[rank]))]
        check(
            dist.all_to_all_single,
            out,
            torch.cat(incoming),
            out[0],
            torch.cat(ragged[rank]),
            *splits,
        )

        pair, gathered, scattered = (
            [like(own), like(own * 2)],
            blanks(2, size * size * count),
            blanks(2, count),
        )
        with dist._coalescing_manager():
            for tensor in pair:
                dist.all_reduce(tensor)
        with dist._coalescing_manager():
            for factor, tensor in enumerate(gathered, 1):
                dist.all_gather_into_tensor(tensor, own * factor)
        with dist._coalescing_manager():
            for factor, tensor in enumerate(scattered, 1):
                dist.reduce_scatter_tensor(tensor, own * factor)
        for got, expected in ((pair, total), (gathered, torch.cat(everyone)), (scattered, share)):
            assert torch.equal(got[0], expected) and torch.equal(got[1], expected * 2)
    objects = [None] * size
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": other} for other in range(size)]
    assert DEVICE != "cpu" or shared_groups[id(dist.group.WORLD)].backend.native.served > 80


def works_and_futures(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["issued"])
    tensor = torch.ones(500_000)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=100))
        store.set("issued", "")
    while not work.is_completed():  # nobody waits, and it still finishes
        time.sleep(0.01)
    assert tensor[-1] == 2 and work.get_future().value()[0] is not None

    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0] + 1

    assert dist.all_reduce(tensor, async_op=True).get_future().then(reduce_again).wait()[0] == 9

    sparse, dense = torch.eye(2).to_sparse(), torch.ones(400_000)
    unawaited = [dist.all_reduce(item, async_op=True) for item in (dense, sparse, dense[:0])]
    dist.barrier()  # it drains both routes
    assert sparse.to_dense()[0, 0] == 2 and dense[-1] == 2 and unawaited

    with torch.inference_mode():
        frozen = torch.ones(4)
        dist.all_reduce(frozen, async_op=True).wait()
    with torch.profiler.profile() as profile:
        dist.all_reduce(tensor)
    assert frozen[0] == 2 and any(event.name == "gloo:all_reduce" for event in profile.events())

    sides = [dist.new_group(), dist.new_group()]
    sums = [torch.ones(40_000), torch.ones(3)]
    threads = [
        threading.Thread(target=lambda g=g, t=t: [dist.all_reduce(t, group=g) for _ in range(10)])
        for g, t in zip(sides, sums, strict=True)
    ]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sums[0][0] == sums[1][0] == 1024


def errors_without_a_supervisor(rank):
    mismatched, late, dead = (dist.new_group() for _ in range(3))
    tensor = torch.ones(2 + rank)
    work = dist.all_reduce(tensor, group=mismatched, async_op=True)
    for wait in (work.wait, work.get_future().wait):
        with pytest.raises(RuntimeError, match="calls differ"):
            wait()
    assert (tensor == 1).all()
    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), late)
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier(late)
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"member 1 .* ended"):
        dist.barrier(dead)


def more_than_two_to_the_31(rank):
    tensor = torch.full((2**31 + 5,), rank + 1, dtype=torch.uint8)
    tensor[-1] = 10
    dist.all_reduce(tensor)
    assert tensor[-1] == 20 and tensor[:-1].min() == 3 == tensor[:-1].max()


def memory_is_bounded(rank):
    total = torch.ones(1)
    for _ in range(70):
        dist.all_reduce(total, Op.MAX, group=dist.new_group())
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "instep-team" in line]
    shared = sum(int(end, 16) - int(start, 16) for start, end in spans)
    assert len(spans) == 64 and shared / dist.get_world_size() < 5.2 * 2**20
    assert not [name for name in os.listdir("/dev/shm") if "instep" in name]


def across_hosts(rank):
    """On five ranks, of which 0 and 1 share a host, and so do 3 and 4."""
    world = shared_groups[id(dist.group.WORLD)]
    assert world.spans_hosts
    for dtype, count in itertools.product([*FLOATS, torch.int64], [0, 3, 1_200_001]):
        everyone = torch.stack([data(other, count, torch.int8).to(dtype) for other in range(5)])
        expected = {Op.SUM: everyone.sum(0), Op.MAX: everyone.amax(0)}
        if dtype in FLOATS and traits().reveals_reduce_op:
            expected[Op.AVG] = everyone.sum(0) / 5
        for index, (op, result) in enumerate(expected.items()):
            tensor = layouts(everyone[rank])[(index + rank) % 3]
            finish(dist.all_reduce(tensor, op, async_op=(index + rank) % 2 == 0))
            assert torch.equal(tensor, result), (dtype, op)

    parts = [data(other, (5, 200_000), torch.int32) for other in range(5)]
    own, total = parts[rank], sum(parts)
    outs = [own.clone(), own.clone(), torch.empty_like(own[0]), own.new_empty(25, 200_000)]
    works = [
        dist.broadcast(outs[0], 4, async_op=True),
        dist.reduce(outs[1], 1, async_op=True),
        dist.reduce_scatter_tensor(outs[2], own.flatten(), async_op=True),
        dist.all_gather_into_tensor(outs[3], own, async_op=True),
    ]
    while not works[-1].is_completed():  # nobody waits
        time.sleep(0.01)
    for work in works:
        work.wait()
    assert torch.equal(outs[0], parts[4]) and (rank != 1 or torch.equal(outs[1], total))
    assert torch.equal(outs[2], total[rank]) and torch.equal(outs[3], torch.cat(parts))
    assert world.backend.native.served > 20 * traits().reveals_reduce_op

    dist.all_to_all_single(outs[0], own)  # on Gloo, beside the job's own sends
    assert torch.equal(outs[0], torch.stack([part[rank] for part in parts]))
    work, note = dist.barrier(async_op=True), torch.tensor(rank)
    if rank in (0, 3):
        dist.send(note, 3) if rank == 0 else dist.recv(note)
        assert note == 0
    work.wait()

    store = dist.distributed_c10d._get_default_store()
    if rank == 3:
        store.wait(["gave up"])
    work = dist.barrier(async_op=True)
    if rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=100))
        store.set("gave up", "")
    work.wait()

    for members, is_shared in (([0, 2, 3], False), ([0, 3, 4], True), ([3, 4], True)):
        group, count = dist.new_group(members), torch.ones(1)
        if rank in members:
            dist.all_reduce(count, group=group)
            assert count == len(members) and (id(group) in shared_groups) == is_shared
    dist.barrier()
