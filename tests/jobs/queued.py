"""A stand-in for NCCL: calls return at once with no Work, and the rank blocks in a later sync."""

import json
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend


class Queued(Backend):
    uid = 7

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.issued = 0
        backends.append(self)

    def getBackendName(self):  # noqa: N802
        return "queued"

    def name(self):
        return "queued"

    def allreduce(self, tensors, options):
        self.issued += 1

    def send(self, tensors, peer, tag):
        self.issued += 1

    recv = send


backends = []


def start(finished=None, **options):
    """`finished` maps the number of calls issued to what Flight Recorder says has completed."""

    def record(**_):
        issued = backends[0].issued
        status = {"last_enqueued_collective": issued, "last_completed_collective": finished(issued)}
        return json.dumps({"pg_status": {"7": status}})

    torch._C._distributed_c10d._dump_nccl_trace_json = record if finished else lambda **_: "{}"
    dist.Backend.register_backend("queued", Queued, devices=["cpu"])
    dist.init_process_group("queued", **options)
    dist.barrier(dist.new_group(backend="gloo"))


def sync(seconds=999):
    """Like a device sync, it spins."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def raw_mismatch(rank):
    start()
    for index in range(300):
        dist.all_reduce(torch.ones(2 if (rank, index) == (1, 5) else 1))  # <- raw_mismatch
    sync()


def raw_one_rank_is_behind(rank):
    start()
    for _ in range(3 if rank == 1 else 5):
        dist.all_reduce(torch.ones(1))
    sync()


def raw_one_rank_leaves(rank):
    start()
    for _ in range(3 if rank == 1 else 5):
        dist.all_reduce(torch.ones(1))
    os._exit(0) if rank == 1 else sync()


def raw_never_completes(rank):
    start(finished=lambda issued: min(issued, 3))
    for _ in range(5):
        dist.all_reduce(torch.ones(1))
    sync()


def raw_computes_for_long(rank):
    start(finished=lambda issued: issued)
    dist.all_reduce(torch.ones(1))
    sync(8)


def raw_opposite_orders(rank):
    start()
    pair = [dist.new_group(), dist.new_group()]
    for group in reversed(pair) if rank == 1 else pair:
        dist.all_reduce(torch.ones(1), group=group)
        sync(1.5)


def raw_sends_finish_out_of_order(rank):
    start(finished=lambda issued: issued - 1)
    dist.all_reduce(torch.ones(1))
    (dist.isend if rank == 0 else dist.irecv)(torch.ones(1), 1 - rank)
    sync(8)


def raw_raises_its_timeout(rank):
    start()
    group = dist.new_group(timeout=timedelta(seconds=0.5))
    dist.all_reduce(torch.ones(1), group=group)
    group._add_ephemeral_timeout(timedelta(minutes=5))
    if rank == 1:
        dist.irecv(torch.ones(1), 0, group)
    time.sleep(12)
    if rank == 0:
        dist.isend(torch.ones(1), 1, group)
    time.sleep(1)
