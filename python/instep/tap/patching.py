"""Replacing attributes of torch in a way that can be undone, and that torch.compile ignores."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch

Function = Callable[..., Any]

_undo: list[Callable[[], None]] = []


def wrap(
    owner: Any, name: str, wrapper_for: Callable[[Function], Function], optional: bool = False
) -> None:
    if optional and not hasattr(owner, name):
        return
    original = getattr(owner, name)
    wrapper = wrapper_for(original)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        with contextlib.suppress(AttributeError, TypeError):
            setattr(wrapper, attribute, getattr(original, attribute))
    if isinstance(owner, type) and not hasattr(original, "__code__"):
        # For a Python subclass, C++ takes the wrapper for an override and calls it again, unless
        # the calling frame has the method's name.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        _hide_code(wrapper.__code__)
    wrapper.__wrapped__ = original  # type: ignore[attr-defined]
    stored = vars(owner).get(name, original)
    setattr(owner, name, wrapper)
    on_undo(lambda: setattr(owner, name, stored))


def on_undo(action: Callable[[], None]) -> None:
    _undo.append(action)


def undo_all() -> None:
    while _undo:
        _undo.pop()()


def _hide_code(code: CodeType) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(code, skip)
    else:
        frames.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _hide_code(constant)


def hide_from_dynamo(*modules: ModuleType) -> None:
    """After a graph break, Dynamo would otherwise try to compile these modules' frames."""
    for module in modules:
        own = [
            item
            for item in vars(module).values()
            if getattr(item, "__module__", "") == module.__name__
        ]
        members = [
            member for item in own if isinstance(item, type) for member in vars(item).values()
        ]
        for item in own + members:
            if isinstance(code := getattr(item, "__code__", None), CodeType):
                _hide_code(code)
