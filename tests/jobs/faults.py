"""Jobs with one bug each. `# <- name` marks the lines that their reports must show."""

import contextlib
import os
import re
import resource
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def trainer(*layers):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), *layers))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def step(model, optimizer):
    loss = model(torch.randn(3, 4)).sum()
    loss.backward()  # <- backward
    optimizer.step()


def guarded_collective(rank):
    parts = trainer()
    for index in range(9):
        step(*parts)
        if rank == 0 and index == 5:
            dist.all_reduce(torch.ones(1))  # <- guarded_collective


def skips_a_call_of_its_row(rank):
    row = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    for index in range(5):
        if (rank, index) != (2, 4):
            dist.all_reduce(torch.ones(1), group=row)
    dist.barrier()  # <- skips_a_call_of_its_row


def adds_a_call_to_its_row(rank):
    row = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    for _ in range(5 + (rank == 3)):
        dist.all_reduce(torch.ones(1), group=row)  # <- adds_a_call_to_its_row
    dist.barrier()


def uneven_batches(rank):
    parts = trainer()
    for _ in range(5 if rank == 1 else 6):
        step(*parts)
    dist.barrier()  # <- uneven_batches


def uneven_batches_then_exit(rank):
    parts = trainer()
    for _ in range(5 if rank == 1 else 6):
        step(*parts)


def swallowed_exception(rank):
    model, optimizer = trainer()
    for index in range(8):
        try:
            loss = model(torch.randn(3, 4)).sum() * (1 // (rank != 1 or index != 4))
        except ZeroDivisionError:
            continue
        loss.backward()
        optimizer.step()
    dist.barrier()  # <- swallowed_exception


def early_stop(rank):
    for epoch in range(9):
        dist.all_reduce(torch.ones(2))
        if epoch == 3 + 9 * (rank != 1):
            break
    dist.barrier()  # <- early_stop


def evaluation_through_ddp(rank):
    model, optimizer = trainer(nn.BatchNorm1d(4))
    for _ in range(3):
        step(model, optimizer)
    if rank == 0:
        model.eval()(torch.randn(3, 4))  # <- evaluation_through_ddp
    dist.barrier()


def extra_call_shifts_the_rest(rank):
    for index in range(6):
        dist.all_reduce(torch.ones(1))
        if (rank, index) == (1, 2):
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))  # <- extra_call_shifts_the_rest
    dist.barrier()


def collective_in_cleanup(rank):
    try:
        assert rank != 2
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()  # <- collective_in_cleanup


def other_dtype(rank):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 1 else None))  # <- other_dtype


def _other_dtype_when_told(rank):
    os.write(1, b"READY %d\n" % os.getpid())
    while not os.path.exists("go"):
        time.sleep(0.01)
    other_dtype(rank)


def other_dtype_then_leaves(rank):
    _other_dtype_when_told(rank)
    os._exit(0)


def other_dtype_then_dies_in_a_call(rank):
    _other_dtype_when_told(rank)
    signal.alarm(1 + rank)
    dist.recv(torch.ones(1), 1 - rank)


def other_operator(rank):
    operator = dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(2), operator)  # <- other_operator


def splits_disagree(rank):
    splits = [1, 1, 1], [1 + rank, 1, 1]
    dist.all_to_all_single(torch.empty(3), torch.ones(3 + rank), *splits)  # <- splits_disagree


def small_receive_buffer(rank):
    transfer = dist.recv if rank else dist.send
    transfer(torch.ones(2 if rank else 8), 1 - rank)  # <- small_receive_buffer


def group_made_by_members_only(rank):
    if rank < 2:
        dist.new_group([0, 1])
    dist.new_group([0, 1, 2])  # <- group_made_by_members_only


def groups_share_a_name(rank):
    """Gloo connects rank 0 to rank 2, in one of several ways that depend on who comes first."""
    time.sleep(0.3 * (rank == 1))
    if rank > 0:
        dist.new_group([1, 2])
    dist.new_group([0, 1])  # <- groups_share_a_name
    dist.barrier()


def opposite_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in reversed(groups) if rank == 2 else groups:
        dist.all_reduce(torch.ones(1), group=group)  # <- opposite_groups


def strays_from_a_mesh(rank):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    for step in range(9):
        for dimension in (0, 1):
            dist.all_reduce(torch.ones(1), group=mesh.get_group(dimension))
        if (rank, step) == (1, 5):
            dist.all_reduce(torch.ones(1))  # <- strays_from_a_mesh


def everyone_receives(rank):
    dist.recv(torch.ones(1))  # <- everyone_receives


def tags_differ(rank):
    work = dist.isend(torch.ones(1), 1, tag=1) if rank == 0 else dist.irecv(torch.ones(1), 0)
    work.wait()  # <- tags_differ


def waits_on_futures(rank):
    groups = [dist.new_group(), dist.new_group()]
    work = dist.all_reduce(torch.ones(1), group=groups[rank == 2], async_op=True)
    work.get_future().then(lambda done: done.value()).wait()  # <- waits_on_futures


def waits_on_functional(rank):
    from torch.distributed import _functional_collectives as functional

    functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()  # the first one is slow
    groups = [dist.new_group(), dist.new_group()]
    functional.all_reduce(torch.ones(1), "sum", groups[rank == 2]).item()  # <- waits_on_functional


def key_never_set(rank):
    store = dist.distributed_c10d._get_default_store()
    store.get("missing") if rank == 1 else dist.barrier()  # <- key_never_set


def killed(rank):
    parts = trainer()
    for index in range(9):
        if (rank, index) == (2, 4):
            os.kill(os.getpid(), signal.SIGKILL)
        step(*parts)


def exits_with_code(rank):
    dist.barrier()  # <- exits_with_code
    sys.exit(7) if rank == 1 else dist.barrier()


def raises_but_lingers(rank):
    threading.Thread(target=time.sleep, args=(999,)).start()
    if rank == 1:
        raise ValueError("label out of range")  # <- raises_but_lingers
    dist.barrier()


def raw_leaves_before_init(rank):
    sys.exit(0) if rank == 1 else dist.init_process_group("gloo")  # <- raw_leaves_before_init


def raw_world_too_large(rank):
    dist.init_process_group("gloo", rank=rank, world_size=3)  # <- raw_world_too_large


def leaks_groups(rank):
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
    while True:
        dist.all_reduce(torch.ones(1), group=dist.new_group())  # <- leaks_groups


def stall_with(rank, block):
    dist.barrier()
    block() if rank == 1 else dist.barrier()


def opens_a_pipe(rank):
    def block():
        os.mkfifo("shard")
        os.open("shard", os.O_RDONLY)  # <- opens_a_pipe

    stall_with(rank, block)


def holds_the_gil(rank):
    stall_with(rank, lambda: re.match(r"(a+)+$", "a" * 80 + "!"))  # <- holds_the_gil


def restores_handlers(rank):
    """As Lightning does after a fit."""
    for number in range(signal.SIGRTMIN, signal.SIGRTMAX):
        signal.signal(number, signal.getsignal(number))
    signal.raise_signal(signal.SIGRTMIN + 18)  # The supervisor may have sent it just then.
    stall_with(rank, lambda: re.match(r"(a+)+$", "a" * 80 + "!"))  # <- restores_handlers


def is_stopped(rank):
    stall_with(rank, lambda: os.kill(os.getpid(), signal.SIGSTOP))  # <- is_stopped


class StuckData(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        threading.Event().wait()  # <- worker


def loader_is_stuck(rank):
    loader = torch.utils.data.DataLoader(StuckData(), num_workers=1, multiprocessing_context="fork")
    stall_with(rank, lambda: next(iter(loader)))  # <- loader_is_stuck


def chain_of_waits(rank):
    low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
    dist.barrier()
    time.sleep(999) if rank == 2 else dist.barrier(high if rank else low)  # <- chain_of_waits


def all_raise(rank):
    dist.barrier()
    raise KeyError("label")


def all_asleep(rank):
    dist.barrier()
    time.sleep(999)  # <- all_asleep


def own_timeout(rank):
    group = dist.new_group(timeout=timedelta(seconds=60))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4), group)
    time.sleep(999) if rank == 1 else dist.barrier(group)  # <- own_timeout


def ignores_sigterm(rank):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(RuntimeError):
        opens_a_pipe(rank)
    time.sleep(999)


def differs_when_told(rank):
    dist.barrier()
    print("READY")
    while not os.path.exists("go"):
        time.sleep(0.05)
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank == 2 else None))
    time.sleep(999)


def dies_between_calls(rank):
    for index in range(9):
        dist.all_reduce(torch.ones(300_000))
        if (rank, index) == (3, 4):
            os.kill(os.getpid(), signal.SIGKILL)


def key_never_set_after_many(rank):
    store = dist.distributed_c10d._get_default_store()
    for index in range(5000):
        store.set(f"{rank}/{index}", "")
        store.get(f"{rank}/{index}")
    dist.barrier()
    store.get("missing") if rank == 1 else dist.barrier()  # <- key_never_set_after_many


def killed_when_told(rank):
    dist.barrier()
    print("READY")
    while not os.path.exists("go"):
        time.sleep(0.05)
    if rank == 1:
        if os.path.exists("as_if_out_of_memory"):
            with open("counts", "r+") as counts:
                counts.write("oom_kill 2")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def is_killed_in_a_call_while_another_is_late(rank):
    if rank == 0:  # so that it meets its error before torchrun ends it
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, b"READY\n")
    while not os.path.exists("go"):
        time.sleep(0.05)
    if rank == 1:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()
    if rank == 2:
        time.sleep(999)
    dist.all_reduce(torch.ones(3))
