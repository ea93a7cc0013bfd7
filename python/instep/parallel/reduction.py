"""The reduction of one model's gradients.

Every pass sends all buckets and then one tail of bytes, reduced with MAX. The tail says which
parameters any rank used, which buckets went out too early on any rank and must go again, and
whether the ranks are in step. It also carries the first rank's buffers.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep import _native
from instep._exchange import describe_ranks, gather_rows, global_rank
from instep.parallel import backward, buckets, replicas
from instep.parallel.buckets import AT_THE_END, Options
from instep.tap import drift

_numbers = itertools.count()
_MOST_LESSONS = 8


def _on_gradient(reference: weakref.ref[Reduction], index: int, parameter: Tensor) -> None:
    if reduction := reference():
        reduction.take_gradient(index)


def _remove_all(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class Reduction:
    def __init__(
        self, module: nn.Module, options: Options, shares_buffers: bool, checks_replicas: bool
    ):
        self.module, self.options = module, options
        self.shares_buffers, self.checks_replicas = shares_buffers, checks_replicas
        self.number = next(_numbers)
        self.world_size = dist.get_world_size(options.group)
        self.is_enabled = self.forward_was_enabled = True
        self.passes = 0
        self.unanswered: set[object] = set()  # training forwards that no backward has entered
        self.all_parameters = list(module.parameters())
        self.hooks: list[Any] = []
        weakref.finalize(self, _remove_all, self.hooks)
        self.traits: list[tuple[Any, ...]] | None = None
        self.follow_parameters()

    def follow_parameters(self) -> None:
        """Plans again when parameters have been frozen, thawed, cast or moved."""
        traits = [(p.requires_grad, p.dtype, p.device) for p in self.all_parameters]
        if traits == self.traits:
            return
        self.traits = traits
        self.parameters: list[Tensor] = [p for p in self.all_parameters if p.requires_grad]
        self.sparse: set[Tensor] = {
            m.weight
            for m in self.module.modules()
            if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        _remove_all(self.hooks)
        for index, parameter in enumerate(self.parameters):
            hook = functools.partial(_on_gradient, weakref.ref(self), index)
            self.hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        self.used = [0] * len(self.parameters)  # since the last reduction
        self.lessons = 0
        self.plan([[-index, AT_THE_END] for index in range(len(self.parameters))])

    def plan(self, arrivals: list[list[int]]) -> None:
        self.core, self.buckets = buckets.plan(self.parameters, arrivals, self.options)

    def will_reduce(self) -> bool:
        return self.is_enabled and self.forward_was_enabled and bool(self.parameters)

    def begin(self) -> None:
        _native.buckets_reset(self.core)
        self.late = [0] * len(self.buckets)
        self.arrivals = [[AT_THE_END, AT_THE_END] for _ in self.parameters]
        self.turns = itertools.count()

    def enter_through_output(self, forward: object, gradient: Tensor) -> None:
        self.unanswered.discard(forward)
        # False in autograd.grad and backward(inputs=...), which need not reach any parameter.
        if self.will_reduce() and torch.autograd._is_checkpoint_valid():
            with backward.lock:
                backward.join(self, through_output=True)

    def take_gradient(self, index: int) -> None:
        self.used[index] = 1
        if not self.will_reduce():
            return
        with backward.lock:
            synced_calls = backward.join(self)
            may_send = synced_calls is not None and self.options.overlap
            self.arrivals[index] = [next(self.turns), synced_calls if may_send else AT_THE_END]  # type: ignore[list-item]
            if _native.buckets_arrived(self.core, index):
                self.late[_native.buckets_locate(self.core, index)[0]] = 1
            if synced_calls is not None:
                self.send_buckets(synced_calls, due=False)

    @torch.no_grad()
    def send_buckets(self, synced_calls: int, due: bool) -> None:
        while (number := _native.buckets_next(self.core, synced_calls, due)) >= 0:
            self.buckets[number].send(self.options, self.world_size)

    @torch.no_grad()
    def send_the_rest(self) -> None:
        self.send_buckets(AT_THE_END, due=True)
        device = self.parameters[0].device
        self.buffers = (
            [b for b in self.module.buffers() if b.numel()] if self.shares_buffers else []
        )
        is_source = dist.get_rank(self.options.group) == 0
        skipped = len(self.unanswered) % 256  # with its complement, MAX shows whether ranks differ
        flags = torch.tensor(
            [skipped, 255 - skipped, *self.used, *self.late], dtype=torch.uint8, device="cpu"
        )
        if is_source:
            rest = [
                b.detach().reshape(-1).contiguous().view(torch.uint8).to(device)
                for b in self.buffers
            ]
        else:
            rest = [
                torch.zeros(sum(b.nbytes for b in self.buffers), dtype=torch.uint8, device=device)
            ]
        self.tail = torch.cat([flags.to(device, non_blocking=True), *rest])
        self.tail_work: Any = dist.all_reduce(
            self.tail, dist.ReduceOp.MAX, self.options.group, async_op=True
        )

    @torch.no_grad()
    def finish(self) -> None:
        try:
            self.tail_work.wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"the gradients of backward pass {self.passes + 1} could not be reduced: another "
                "rank failed, "
                "skipped a backward pass, or has fewer batches (see instep.data.any_rank and "
                "instep.data.lockstep)"
            ) from error
        count = 2 + len(self.used) + len(self.late)
        skipped, complement, *flags = self.tail[:count].tolist()
        used, late = flags[: len(self.used)], flags[len(self.used) :]
        for bucket in itertools.compress(self.buckets, late):
            bucket.work.wait()
            bucket.send(self.options, self.world_size)
        for bucket in self.buckets:
            bucket.receive(self.options, self.world_size, used, self.sparse)
        for buffer, data in zip(
            self.buffers,
            self.tail[count:].split([b.nbytes for b in self.buffers]) if self.buffers else (),
            strict=True,
        ):
            buffer.data.copy_(data.clone().view(buffer.dtype).view(buffer.shape))
        self.used = [0] * len(self.used)
        self.passes += 1
        own_skipped, self.unanswered = len(self.unanswered), set()
        if skipped + complement != 255:
            self.refuse_skipped_pass(own_skipped)
        if self.options.overlap and self.lessons < (_MOST_LESSONS if any(late) else 1):
            self.learn_order()
        if self.checks_replicas and drift.is_due(self.passes):
            self.checks_replicas = replicas.check(self.module, self.options.group)

    def learn_order(self) -> None:
        """Takes the order in which the first rank got its gradients."""
        self.lessons += 1
        arrivals = torch.tensor(self.arrivals, device=self.tail.device)
        dist.broadcast(arrivals, global_rank(self.options.group, 0), self.options.group)
        self.plan(arrivals.tolist())

    def refuse_skipped_pass(self, own_skipped: int) -> None:
        counts = (
            gather_rows(torch.tensor([own_skipped], device=self.tail.device), self.options.group)
            .flatten()
            .tolist()
        )
        ahead = [
            global_rank(self.options.group, member)
            for member, count in enumerate(counts)
            if count > min(counts)
        ]
        raise RuntimeError(
            f"{describe_ranks(ahead)} skipped a backward pass before pass {self.passes}, so the "
            "ranks "
            "are combining different steps. Skip on all ranks or on none, with "
            "instep.data.any_rank. If that "
            "forward pass was for evaluation, run it under torch.no_grad() or after model.eval()."
        )
