"""Making replicas equal at the start, and checking that they stay so."""

from __future__ import annotations

import itertools
import json
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from instep._exchange import describe_ranks, gather_rows, global_rank, group_size, odd_ones
from instep.tap import rank

_PERIOD = 128


def _named_tensors(module: nn.Module, with_buffers: bool) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *(module.named_buffers() if with_buffers else ())]


def require_same_model(module: nn.Module, group: Any, with_buffers: bool) -> None:
    own = [
        (
            name,
            f"{str(tensor.dtype)[6:]}{list(tensor.shape)}"
            + " without gradient" * (not tensor.requires_grad),
        )
        for name, tensor in _named_tensors(module, with_buffers)
    ]
    everyone: list[Any] = [None] * group_size(group)
    dist.all_gather_object(everyone, own, group=group)
    for entries in itertools.zip_longest(*everyone):
        if odd := odd_ones(list(entries), group):
            usual = max(entries, key=entries.count)
            other = next(entry for entry in entries if entry != usual)
            has, have = (" ".join(entry or ("nothing",)) for entry in (other, usual))
            raise RuntimeError(
                f"the model differs between ranks: {describe_ranks(odd)} has {has} where the "
                f"others have {have}; build the same model on every rank"
            )


def broadcast_state(module: nn.Module, group: Any, with_buffers: bool) -> None:
    tensors = [tensor.detach() for _, tensor in _named_tensors(module, with_buffers)]
    dense = [tensor.contiguous() for tensor in tensors]
    works: list[Any] = [
        dist.broadcast(tensor, global_rank(group, 0), group, async_op=True) for tensor in dense
    ]
    for tensor, received, work in zip(tensors, dense, works, strict=True):
        work.wait()
        tensor.copy_(
            received
        )  # also where they are one tensor, so that its version shows the change


def is_due(step: int) -> bool:
    """Often at first, when a fault is likeliest; then rarely enough to cost well under 1%."""
    return step > 1 and (step % _PERIOD == 0 or step & (step - 1) == 0)


def _checksums(module: nn.Module) -> Tensor:
    sums = []
    for parameter in module.parameters():
        bits = (
            parameter.detach()
            .reshape(-1)
            .contiguous()
            .view({1: torch.int8, 2: torch.int16}.get(parameter.itemsize, torch.int32))
        )
        sums.append(bits.sum(dtype=torch.int32))  # wrapping, and so the same in any order
    return torch.stack([total.to(sums[0].device) for total in sums])


def _agree(module: nn.Module, rows: list[list[int]], group: Any) -> bool:
    for (name, _), column in zip(module.named_parameters(), zip(*rows, strict=True), strict=False):
        if odd := odd_ones(list(column), group):
            rank.tell(
                f"notice: the replicas have drifted apart: {name} differs on "
                f"{describe_ranks(odd)}. Some gradient "
                "was not reduced, or the ranks do not all take the same optimizer steps."
            )
            return False
    return True


def check(module: nn.Module, group: Any) -> bool:
    """A collective. Gives a notice and returns False if the weights differ."""
    return _agree(module, gather_rows(_checksums(module), group).tolist(), group)


class _Audit:
    """The same check for torch's wrapper, through the store: an extra collective could hang its job."""

    numbers = itertools.count()

    def __init__(self, wrapper: Any):
        self.wrapper, self.number = weakref.ref(wrapper), next(self.numbers)
        self.steps, self.has_stepped = 0, False
        self.unread: list[str] = []

    def before_forward(self) -> None:
        wrapper: Any = self.wrapper()
        group = wrapper.process_group
        self.steps += self.has_stepped
        is_new, self.has_stepped = self.has_stepped, False
        store = dist.distributed_c10d._get_process_group_store(group)
        if is_new and self.unread and store.check(self.unread):
            rows = [json.loads(row) for row in store.multi_get(self.unread)]
            self.steps = self.steps if _agree(wrapper.module, rows, group) else -(2**62)
            self.unread = []
        if is_new and is_due(self.steps):
            keys = [
                f"instep/replicas/{self.number}/{self.steps}/{member}"
                for member in range(group.size())
            ]
            store.set(keys[group.rank()], json.dumps(_checksums(wrapper.module).tolist()))
            self.unread = keys if group.rank() == 0 else []


_audits: weakref.WeakKeyDictionary[nn.Module, _Audit] = weakref.WeakKeyDictionary()


def _before_forward(wrapper: nn.Module, args: Any) -> None:
    if wrapper in _audits and not torch.compiler.is_compiling():
        _audits[wrapper].before_forward()


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel):
        _audits[parent] = _Audit(parent)
        parent.register_forward_pre_hook(_before_forward)


def _note_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for audit in _audits.values():
        audit.has_stepped = True


def audit_stock_wrappers() -> None:
    """For --check-replicas."""
    nn.modules.module.register_module_module_registration_hook(_note_wrapper)
    register_optimizer_step_post_hook(_note_step)
