"""Hangs that resemble those of faults.py, but have another cause and so need other words."""

import atexit
import contextlib
import multiprocessing
import os
import queue
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import instep.data
import torch
import torch.distributed as dist
from faults import stall_with, step, trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def reduce(size=1):
    dist.all_reduce(torch.ones(size))


def extra_call_passes_for_the_next(rank):
    if rank == 0:
        dist.barrier()
    dist.barrier()
    reduce()


def swallows_an_error_under_lockstep(rank):
    for index in instep.data.lockstep(range(8)):
        try:
            assert (index, rank) != (5, 1)
            reduce(2)
        except AssertionError:
            pass


def names_a_group_differently(rank):
    if rank != 1:
        dist.new_group([0, 2], use_local_synchronization=True)
    dist.new_group([0, 1, 2], use_local_synchronization=True)


def returns_before_a_barrier(rank):
    def prepare(is_cached):
        if is_cached:
            return
        dist.barrier()

    prepare(rank == 1)
    trainer()


def each_makes_only_its_own_group(rank):
    time.sleep(rank % 2)  # Gloo then connects ranks 0 and 2, and ranks 1 and 3.
    dist.all_reduce(torch.ones(1), group=dist.new_group([0, 3] if rank in (0, 3) else [1, 2]))


def producer_is_gone(rank):
    forks = multiprocessing.get_context("fork")
    items = forks.Queue()
    forks.Process(target=items.put if rank == 0 else os._exit, args=[1]).start()
    reduce(items.get())


def periodic_call_comes_early(rank):
    parts = trainer()
    for index in range(7 * (rank == 0), 30):
        step(*parts)
        if index % 10 == 9:
            dist.barrier()


def log_on_main(me):
    if me != 0:
        return
    reduce(2)


def returns_early_on_other_ranks(_):
    me = dist.get_rank()
    for _ in range(3):
        reduce()
    log_on_main(me)
    reduce()


def guard_that_all_ranks_pass(rank):
    def average(local_rank=rank):
        if local_rank != -1 and dist.is_initialized():
            reduce()

    for _ in range(3 + (rank == 1)):
        average()
    dist.barrier()


def two_branches(rank):
    reduce()
    if rank == 0:
        dist.barrier()
    else:
        reduce(2)


def sizes_differ_between_branches(rank):
    if rank == 0:
        dist.broadcast(torch.ones(5), 0)
    else:
        dist.broadcast(torch.empty(4), 0)


def other_lines_with_other_sizes(rank):
    for index in range(4):
        reduce(3)
        if torch.tensor(index * rank) == 4:
            reduce(5)


def exits_inside_a_loop(rank):
    for index in range(8):
        if index * rank == 10:
            raise SystemExit
        dist.barrier()


def exits_at_once_inside_a_loop(rank):
    for index in range(8):
        if index * rank == 10:
            os._exit(0)
        dist.barrier()


def has_fewer_batches_and_ends(rank):
    for _ in range(3):
        for _ in range(4 - (rank == 2)):
            reduce()


def has_fewer_batches_in_each_epoch(rank):
    has_fewer_batches_and_ends(rank)
    dist.barrier()


def goes_on_after_its_loop(rank):
    done = 0
    while done < 3 + (rank != 1):
        reduce()
        done += 1
    dist.barrier()


def evaluates_between_two_runs_of_the_loop(rank):
    for epoch in range(3):
        for _ in range(3):
            reduce()
        best = epoch * rank
        if best > 1:
            dist.barrier()


def skips_with_buffers(rank):
    model, optimizer = trainer(nn.BatchNorm1d(4))
    for index in range(8):
        loss = model(torch.randn(3, 4)).sum() * (torch.nan if (rank, index) == (2, 4) else 1)
        if loss.isnan():
            continue
        loss.backward()
        optimizer.step()


def models_differ(rank):
    DistributedDataParallel(nn.Sequential(*(nn.Linear(4, 4 + (rank == 1)) for _ in range(2))))


def extra_backward(rank):
    model, optimizer = trainer()
    step(model, optimizer)
    step(model, optimizer)
    loss = model(torch.randn(3, 4)).sum()
    loss.backward() if rank == 1 else dist.barrier()


def all_handle_an_exception(rank):
    try:
        raise KeyError
    except KeyError:
        dist.barrier() if rank == 1 else reduce()


def logs_from_a_thread(rank):
    reduce()
    logger = threading.Thread(target=lambda: (time.sleep(0.5 * (rank != 1)), reduce(2)))
    logger.start()
    time.sleep(0.5 * (rank == 1))
    reduce()
    logger.join()


def trains_in_a_thread(rank):
    def train():
        reduce()
        reduce(1 + (rank == 1))

    dist.barrier()
    ThreadPoolExecutor().submit(train).result()


def groups_in_another_order(rank):
    lists = [[0, 2], [1, 2]][:: -1 if rank == 2 else 1]
    for members, group in [(members, dist.new_group(members)) for members in lists]:
        if rank in members:
            dist.all_reduce(torch.ones(1), group=group)


def differs_in_its_last_moment(rank):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 1 else None))
    os._exit(0)


def extra_call_on_a_second_group(rank):
    second = dist.new_group()
    for index in range(4):
        if rank == 2 and index == 2:
            dist.barrier(second)
        reduce()


def all_send_first(rank):
    dist.send(torch.ones(1), 1 - rank)


def one_message_too_few(rank):
    for count in (3, 2 + rank):
        for _ in range(count):
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)


def message_without_a_receiver(rank):
    reduce()
    dist.send(torch.ones(1), 0) if rank == 1 else reduce()


def group_made_late(rank):
    dist.new_group() if rank == 1 else reduce()


def late_for_its_subgroup(rank):
    low = dist.new_group([0, 1])
    dist.barrier()
    time.sleep(999 * (rank == 1))
    if rank < 2:
        dist.barrier(low)
    dist.barrier()


def stalls_beyond_a_guard(rank):
    dist.barrier()
    if rank == 0:
        reduce()
    time.sleep(999)


def prefetcher_dies(rank):
    def block():
        batches = queue.Queue()
        threading.Thread(target=lambda: batches.put({}["label"])).start()  # <- prefetcher
        batches.get()

    stall_with(rank, block)


def thread_died_long_ago(rank):
    threading.Thread(target=lambda: {}["label"]).start()
    stall_with(rank, lambda: time.sleep(999))


def joins_a_thread(rank):
    def upload():
        while not os.path.exists("uploaded"):  # <- upload
            time.sleep(0.1)

    def block():
        uploader = threading.Thread(target=upload, name="uploader")
        uploader.start()
        uploader.join()

    stall_with(rank, block)


def waits_for_a_program(rank):
    stall_with(rank, lambda: subprocess.run(["sleep", "999"]))


def track(records):
    records.get()  # <- track


def child_blocks_exit(rank):
    if rank == 0:
        child_blocks_exit.records = multiprocessing.Queue()
        multiprocessing.Process(target=track, args=(child_blocks_exit.records,)).start()
    dist.barrier()


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield from []


class Locked(torch.utils.data.Dataset):
    lock = threading.Lock()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.lock.acquire()


def stall_in_loader(rank, data):
    loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork")
    stall_with(rank, lambda: next(iter(loader)))


def worker_has_no_data(rank):
    stall_in_loader(rank, Endless())


def worker_inherits_a_lock(rank):
    with Locked.lock:
        stall_in_loader(rank, Locked())


def waits_for_all_futures(rank):
    dist.barrier()
    time.sleep(999 * (rank == 1))
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
    torch.futures.wait_all([work.get_future() for work in works])


def polls_its_call(rank):
    dist.barrier()
    time.sleep(999 * (rank == 1))
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        pass


def static_graph_waits(rank):
    model = DistributedDataParallel(nn.Linear(4, 4), static_graph=True)
    loss = model(torch.randn(3, 4)).sum()
    time.sleep(999 * (rank == 1))
    loss.backward()


def waits_for_several_keys(rank):
    store = dist.distributed_c10d._get_default_store()
    stall_with(rank, lambda: store.multi_get(["missing"]))


def raw_port_of_its_own(rank):
    os.environ["MASTER_PORT"] = os.environ["SPARE_PORT" if rank == 2 else "MASTER_PORT"]
    dist.init_process_group("gloo")


def raw_ports_of_their_own(rank):
    dist.init_process_group(
        "gloo", f"tcp://127.0.0.1:{os.environ[f'PORT_{rank}']}", rank=rank, world_size=2
    )


def all_spin(rank):
    for _ in range(5):
        reduce()
    while True:  # <- all_spin
        pass


def raw_all_poll_before_init(rank):
    while not os.path.exists("built"):
        time.sleep(0.05)


def scaled_training(rank, steps, factor, **options):
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)  # or many skips take the scale to 0
    for index in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(3, 4)).sum() * factor(index)).backward()
        scaler.step(optimizer)
        scaler.update()
        time.sleep(0.02)


def bad_loss_on_one_rank(rank):
    scaled_training(rank, 99999, lambda index: torch.inf if rank == 1 and index > 4 else 1)


def bad_loss_everywhere_with_a_fused_optimizer(rank):
    scaled_training(rank, 99999, lambda index: torch.nan if index > 4 else 1, fused=True)


def collectives_without_steps(rank):
    step(*trainer())
    while True:
        reduce()
        time.sleep(0.02)


def skips_now_and_then(rank):
    scaled_training(rank, 350, lambda index: torch.inf if index % 20 < 10 else 1)


def steps_that_run_no_hooks(rank):
    model, optimizer = trainer()
    step(model, optimizer)
    for _ in range(140):
        model(torch.randn(3, 4)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        time.sleep(0.05)


def raw_trains_alone(rank):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(140):
        step(model, optimizer)
        time.sleep(0.05)


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.001 * bool(sum(range(50000))))


def long_work_on_all_ranks(rank):
    reduce()
    spin(6)
    reduce()


def is_slow_to_exit(rank):
    reduce()
    atexit.register(spin, 8)


def long_work_in_a_pause(rank):
    import instep

    reduce()
    with instep.long_pause():
        spin(6)


def stuck_until_interrupted(rank):
    dist.barrier()
    print("READY")
    with contextlib.suppress(RuntimeError):
        time.sleep(999) if rank == 1 else dist.barrier()  # <- stuck_until_interrupted


def swallows_an_error_before_its_call(rank):
    for index in range(6):
        try:
            reduce(2 // (rank != 1 or index != 4))
        except ZeroDivisionError:
            print("skipped")
        dist.barrier()


def join_misses_a_call(rank):
    model, optimizer = trainer()
    with model.join():
        for _ in range(4 + (rank != 1)):
            step(model, optimizer)
            dist.barrier()


def skips_a_call_like_the_next(rank):
    for index in range(5):
        if index * rank != 6:
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.zeros(1))
        dist.barrier()


def joins_before_it_reads(rank):
    def block():
        results = multiprocessing.Queue()
        worker = multiprocessing.Process(target=results.put, args=(bytes(1 << 20),))
        worker.start()
        worker.join()

    stall_with(rank, block)


def asks_a_question(rank):
    os.dup2(os.pipe()[0], 0)
    stall_with(rank, lambda: os.read(0, 1))


def raw_joins_again(rank):
    """Whether an old address does harm depends on the order of the ports, so it tries often."""
    for _ in range(40):
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3 * rank)


def raw_local_rank_as_rank(rank):
    dist.init_process_group("gloo", rank=rank % 2)
