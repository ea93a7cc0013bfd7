"""Correct jobs that look suspicious."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def say(*words):
    """In one write, so that the ranks' lines stay whole."""
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def harmless_differences(rank):
    total = torch.ones(()) if rank else torch.ones(1, 1)
    dist.all_reduce(total)
    payload = torch.zeros(4, dtype=torch.uint8) if rank else torch.tensor([1.5])
    dist.broadcast(payload, 0)
    assert (total.item(), payload.view(torch.float32).item()) == (3, 1.5)
    if rank < 2:
        dist.recv(torch.ones(9), 0) if rank else dist.send(torch.ones(2), 1)
    if rank == 1:  # refused for its arguments, and so never sent
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.ones(1)], torch.ones(1))
    dist.barrier()
    alone, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])
    dist.barrier(alone)
    if rank < 2:
        dist.barrier(dist.new_group([0, 1]))


def async_in_opposite_orders(rank):
    groups = [dist.new_group(), dist.new_group()]
    tensors, works = [torch.ones(3), torch.ones(300_000)], []
    for index in (1, 0) if rank == 2 else (0, 1):
        works.append(dist.all_reduce(tensors[index], group=groups[index], async_op=True))
        time.sleep(0.7)
    assert all(work.wait() for work in works)
    assert all((tensor == 3).all() for tensor in tensors)


def cycle_that_a_thread_breaks(rank):
    first, second = dist.new_group(), dist.new_group()
    if rank == 0:
        helper = threading.Timer(2, dist.barrier, (second,))
        helper.start()
        dist.barrier(first)
        helper.join()
    else:
        dist.barrier(second)
        dist.barrier(first)


def cycle_that_a_callback_breaks(rank):
    """Until the transfer ends, rank 0 and the others wait for each other."""
    second, third, large = dist.new_group(), dist.new_group(), torch.zeros(4 << 20)
    last = [dist.all_reduce(large, async_op=True) for _ in range(60)][-1]
    if rank == 0:
        last.get_future().then(lambda _: dist.barrier(second, async_op=True))
    else:
        dist.barrier(second)
    dist.barrier(third)
    dist.barrier()


def cycle_that_a_timeout_breaks(rank):
    groups = [dist.new_group(), dist.new_group()]
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), group=groups[rank == 0], async_op=True).wait(
            timedelta(seconds=2)
        )
    dist.barrier()
    os.write(1, b"DONE\n")
    os._exit(0)  # the abandoned calls would keep Gloo's destructor waiting


def listener_thread(rank):
    if rank == 0:
        listener = threading.Thread(target=lambda: [dist.recv(torch.ones(1)) for _ in range(2)])
        listener.start()
        time.sleep(1.5)
    dist.barrier()
    listener.join() if rank == 0 else dist.send(torch.ones(1), 0)
    dist.barrier()


def subclasses_torchs_classes(rank):
    class Counting(dist.ProcessGroup):
        calls = 0

        def allreduce(self, *args):
            self.calls += 1
            return super().allreduce(*args)

    class Bare(dist.Work):
        pass

    group, total = Counting(0, 1), torch.ones(1)
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    assert group.allreduce([total]).wait() and group.broadcast([total]).wait()
    assert group.calls == 1 and not Bare().is_completed()


def others_finish_early(rank):
    dist.barrier()
    time.sleep(2 * (rank == 0))


def groups_come_and_go(rank):
    for index in range(90):
        local = index % 2 == 1
        group = dist.new_group([0, 1, 2], use_local_synchronization=local and index < 3)
        total = torch.ones(1 + index)
        dist.all_reduce(total, group=group)
        assert total[-1] == 3
        dist.barrier()
        dist.destroy_process_group(group)


def raw_initialises_again(rank):
    store = dist.FileStore("store", 3)
    for phase in range(3):
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(str(phase), store), rank=rank, world_size=3
        )
        total = torch.ones(1 + phase)
        dist.all_reduce(total)
        assert total[-1] == 3
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3 * rank)


def forks_and_execs(rank):
    for _ in torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    subprocess.run([sys.executable, "-c", "raise SystemExit(3)"], check=False)
    dist.barrier()
    if rank == 1:
        os.execv("/bin/sh", ["sh", "-c", "sleep 1; echo DONE"])


def long_pause(rank):
    import instep

    with instep.long_pause("evaluating") if rank == 0 else contextlib.nullcontext():
        time.sleep(7 * (rank == 0))
    dist.barrier()


def fails_after_its_last_call(rank):
    dist.barrier()
    time.sleep(2)
    if rank == 1:
        os._exit(3)


def waits_for_a_file(rank):
    """Rank 1 is the slow one until the test makes the file `go`."""
    dist.barrier()
    say("READY", os.getpid())
    while rank == 1 and not os.path.exists("go"):
        time.sleep(0.05)
    total = torch.ones(1)
    dist.all_reduce(total)  # <- waits_for_a_file
    assert total == dist.get_world_size()


def raw_meets_when_told(rank):
    """At the launcher's store, or where the file `go` says."""
    while not os.path.exists("go"):
        time.sleep(0.05)
    with open("go") as go:
        dist.init_process_group("gloo", init_method=go.read() or None, rank=rank, world_size=2)
    dist.barrier()


def meets_again_elsewhere(rank):
    waits_for_a_file(rank)
    dist.destroy_process_group()
    time.sleep(rank)  # so that rank 0 is seen waiting
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    dist.barrier()


def at_a_breakpoint(rank):
    dist.barrier()
    if rank == 1:
        breakpoint()
    dist.barrier()


def saves_on_signal(rank):

    def save(number, frame):
        time.sleep(0.5)
        say("SAVED", signal.Signals(number).name)
        if number != signal.SIGUSR1:
            os._exit(0)

    def ignore_sigterm(worker):  # torchrun signals a rank's whole process group
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    workers = {
        "num_workers": 1,
        "multiprocessing_context": "fork",
        "worker_init_fn": ignore_sigterm,
    }
    loader = iter(torch.utils.data.DataLoader(range(99), **workers))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, save)
    say("READY", next(loader))
    while True:  # Python puts off a signal that comes just before a sleep until that has ended
        time.sleep(0.1)


def trains_with_checkpoints(rank):
    """Fails once, as FAIL says, and resumes. Prints its final weights."""
    weights, first = (
        torch.load(f"saved-{rank}") if os.path.exists(f"saved-{rank}") else (torch.ones(3), 0)
    )
    for index in range(first, 8):
        is_first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if (rank, index) == (dist.get_world_size() - 1, 5):
            if os.environ.get("FAIL") == "always":
                raise ValueError("a bug")
            if os.environ.get("FAIL") == "once" and is_first_try:
                os.kill(os.getpid(), 9)
        gradient = (weights * (rank + 1) * (index + 1)).sin()
        dist.all_reduce(gradient)
        weights -= 0.1 * gradient
        if index == 3:
            torch.save((weights, index + 1), f"saved-{rank}")
            dist.barrier()
    say("WEIGHTS", weights.tolist())


def raw_restarted_by_torchrun(rank):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store = dist.PrefixStore(attempt, dist.FileStore("store", -1))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    trains_with_checkpoints(rank)


def raw_restarted_on_cue(rank):
    """Each attempt waits for the test before it joins."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if attempt == "0":  # so that the survivor meets its error before torchrun ends it
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say("ATTEMPT", attempt)
    while not os.path.exists(f"go-{attempt}"):
        time.sleep(0.05)
    raw_restarted_by_torchrun(rank)


def corrupts_its_ledger(rank):
    import ctypes

    dist.barrier()
    with open("/proc/self/maps") as maps:
        start = next(int(line.split("-")[0], 16) for line in maps if "instep-ledger" in line)
    if rank == 1:
        ctypes.memset(start, 0xA5, 200_000)
    time.sleep(1)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 3


def raw_no_shared_memory(rank):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group())
    assert total == 3


def is_cut_off_twice(rank):
    waits_for_a_file(rank)
    dist.barrier()
    say("SURVIVED")
    while not os.path.exists("again"):
        time.sleep(0.05)
    dist.barrier()


def handler_raises_at_random_moments(rank):
    """Gloo counts the calls that it took, so a rank knows which of its attempts to make again."""
    count, is_armed, raised = dist.group.WORLD._get_sequence_number_for_group, False, 0

    def raise_alarm(number, frame):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise TimeoutError

    signal.signal(signal.SIGALRM, raise_alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.00013 * (rank == 0), 0.00013)
    first = count()
    while (made := count() - first) < 1500:
        tensor = torch.ones(1 + made % 7)
        try:
            is_armed = True
            dist.all_reduce(tensor, async_op=True)
            is_armed = False
        except TimeoutError:
            raised += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert rank != 0 or raised > 10
    dist.barrier()
    time.sleep(0.7)  # for the supervisor to compare the calls


def also_uses_the_c_library(rank):
    import ctypes

    library = ctypes.CDLL(os.environ["TEST_LIBRARY"])
    dist.barrier()
    assert library.sum_ranks(False) == 1
    time.sleep(rank)  # meanwhile the other rank waits for this one
    dist.barrier()
    library.sum_ranks(bool(os.environ.get("TEST_BUG")) and rank == 1)
