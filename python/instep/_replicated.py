"""Which of a model's tensors are meant to be the same on all ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def _not_ignored(module: nn.Module, named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """torch's wrapper lets a model list what is each rank's own, such as its experts."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [(name, tensor) for name, tensor in named if name not in ignored]


def shared_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _not_ignored(module, module.named_parameters())


def shared_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _not_ignored(module, module.named_buffers())
