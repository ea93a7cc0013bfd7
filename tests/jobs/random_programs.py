"""Runs random correct programs, and writes what each rank saw: random_programs.py FIRST COUNT OUT.

Every rank draws the same numbers, also for what only one of them does, so the program is the same
on all. All ranks issue their calls in one order, so no program can deadlock on Gloo. Values are
small whole numbers, whose sums do not depend on the order of adding.
"""

import contextlib
import hashlib
import os
import random
import sys
import time
import warnings

import torch
import torch.distributed as dist
from random_calls import BAD_CALLS, CALLS, Maker, all_reduce, barrier


def digest(value):
    if isinstance(value, list | tuple):
        return [digest(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    data = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    content = (
        hashlib.sha1(data.view(torch.uint8).numpy().tobytes()).hexdigest()[:8] if len(data) else ""
    )
    return f"{list(value.shape)}{content}"


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def poll(work):
    work.get_future()  # This raises for the kind of Work that completes only in wait().
    while not work.is_completed():
        time.sleep(0.0005)
    return work.result()


ENDINGS = {
    "wait": lambda work: work.wait(),
    "result": lambda work: (work.wait(), work.result(), work.is_completed(), work._get_op_type()),
    "future": lambda work: work.get_future().wait(),
    "then": lambda work: work.get_future().then(lambda done: len(done.value())).wait(),
    "all": lambda work: torch.futures.wait_all([work.get_future()]),
    "poll": poll,
}


class Program:
    def __init__(self, seed, groups):
        self.random, self.groups = random.Random(seed), groups
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.seen, self.open, self.may_have_failed = [], [], False

    def choose_group(self, may_fail):
        members, group = self.random.choice(self.groups)
        # A maker of its own keeps the numbers in step on ranks that are no members.
        return Maker(self.random.getrandbits(32), members, group, may_fail)

    def each_rank(self, choices):
        return self.random.choices(choices, k=self.size)[self.rank]

    def dawdle(self):
        time.sleep(self.each_rank([0, 0, 0.0002, 0.002, self.random.choice([0.002, 0.002, 0.012])]))

    def issue(self, call, maker, is_async, ending):
        if maker.index < 0:
            return
        function, arguments, keywords = call(maker)
        work = attempt(function, *arguments, **keywords, group=maker.group, async_op=is_async)
        self.open.append((call.__name__, work, ending, maker))
        # Gloo's barrier takes over the error of a call that is still open, on some ranks only.
        if not is_async or maker.may_fail:
            self.finish(len(self.open) - 1)

    def finish(self, place):
        name, work, ending, maker = self.open.pop(place)
        outcome = work
        if isinstance(work, dist.Work):
            outcome = (attempt(ENDINGS[ending], work), attempt(work.wait))
        elif isinstance(work, torch.Future):
            outcome = attempt(work.wait)
        has_failed = str(outcome).rstrip("')").endswith("Error")  # The buffers are undefined then.
        if "Error" in str(outcome):
            # Until Gloo's thread has dropped a failed call, a barrier would take over its error on
            # this rank alone, and the other ranks would hang.
            time.sleep(0.02)
        self.seen.append((name, ending, digest(outcome), has_failed or digest(maker.buffers)))

    def collective(self, is_async=None):
        may_fail = is_async is None and self.random.random() < 0.15
        is_async = self.each_rank([False, True]) if is_async is None else is_async
        is_observed = self.each_rank([False] * 30 + [True])
        call, maker = self.random.choice(CALLS), self.choose_group(may_fail)
        if call is barrier and self.may_have_failed:
            call = all_reduce  # Whether Gloo's barrier takes over an earlier error is a race.
        self.may_have_failed |= may_fail
        ending = self.each_rank(list(ENDINGS))
        with contextlib.ExitStack() as stack:
            if is_observed and maker.index >= 0 and hasattr(maker.group, "register_pre_hook"):
                maker.group.register_pre_hook(1, lambda _: None)
                stack.callback(maker.group.unregister_pre_hook, 1)
            self.issue(call, maker, is_async, ending)

    def refused(self):
        call, maker = self.random.choice(BAD_CALLS), self.choose_group(True)
        if self.each_rank([False, True]):
            self.issue(call, maker, False, "wait")

    def pass_note(self, sender, receiver, tag):
        note = torch.full((3,), float(self.rank))
        if self.rank == sender:
            dist.send(note, receiver, tag=tag)
        elif self.rank == receiver:
            dist.recv(note, sender, tag=tag)
            self.seen.append(digest(note))

    def send(self):
        self.pass_note(*self.random.sample(range(self.size), 2), self.random.randrange(3))

    def issue_before_the_peer_can(self):
        """An asynchronous call must return although a member comes only after a later message."""
        early, late = self.random.sample(range(self.size), 2)
        if self.rank == late:
            self.pass_note(early, late, 5)
        for _ in range(self.random.randint(1, 4)):
            self.collective(is_async=True)
        if self.rank == early:
            self.pass_note(early, late, 5)

    def run_ahead(self):
        """A member finishes a rooted call, and only then lets another enter it."""
        root, count = self.random.randrange(self.size), self.random.choice([1, 3000])
        kind = self.random.choice(["broadcast", "scatter", "gather"])
        early, late = (root + 1) % self.size, (root + 2) % self.size
        if self.size < 3:
            return
        own = torch.full((count,), float(self.rank))
        parts = [own + other for other in range(self.size)] if self.rank == root else None
        if self.rank == late:
            self.pass_note(early, late, 6)
        getattr(dist, kind)(own, *([] if kind == "broadcast" else [parts]), root)
        if self.rank == early:
            self.pass_note(early, late, 6)
        self.seen.append((kind, digest(own), digest(parts)))

    def finish_one(self):
        share = self.each_rank([0, 0.4, 0.99])
        if self.open:
            self.finish(int(share * len(self.open)))

    def run(self):
        steps = [self.collective] * 12 + [self.finish_one] * 3 + [self.dawdle] * 2
        steps += [self.refused, self.send, self.issue_before_the_peer_can, self.run_ahead]
        for step in self.random.choices(steps, k=self.random.randint(3, 14)):
            step()
        while self.open:
            self.finish(0)
        return self.seen


def make_groups(seed):
    size, choose = dist.get_world_size(), random.Random(seed)
    lists = [sorted(choose.sample(range(size), choose.randint(1, size))) for _ in range(2)]
    made = [(members, dist.new_group(members)) for members in lists]
    return [(list(range(size)), dist.group.WORLD)] * 3 + made


def destroy(group):
    """Stock torch 2.7 deadlocks here if one of Gloo's threads still needs the GIL to free a tensor."""
    if "instep.tap.groups" not in sys.modules:
        time.sleep(0.2)
    dist.destroy_process_group(group)


def served_calls():
    groups = sys.modules.get("instep.shm.groups")
    shared = groups and groups.shared_groups.get(id(dist.group.WORLD))
    return shared.backend.native.served if shared else 0


def main(first, count, out):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    groups = []
    with open(f"{out}-{dist.get_rank()}", "w") as record:
        for seed in range(int(first), int(first) + int(count)):
            if not groups or seed % 25 == 0:
                for _, group in groups[3:]:
                    destroy(group)
                groups = make_groups(seed)
            for step, seen in enumerate(Program(seed, groups).run()):
                print(seed, step, seen, file=record)
    os.write(1, b"SERVED %d\n" % served_calls())
    dist.barrier()
    destroy(None)
    sys.exit(int(os.environ["RANK"] == "3"))  # so that one size of job ends with an error


main(*sys.argv[1:])
