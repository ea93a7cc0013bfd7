"""What happens in a Python process before its script starts. It must not import torch."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from instep import _native

if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def _hook_torch() -> None:
    try:
        from instep.tap import lifecycle

        lifecycle.install()
    except Exception as error:
        from instep.tap import rank

        rank.step_aside(error)


class _TorchFinder:
    """Calls _hook_torch once torch is imported. It stays in place: a lookup is not an import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader and hasattr(spec.loader, "__dict__"):
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "torch":
                    _hook_torch()

            vars(spec.loader)["exec_module"] = execute_and_hook
        return spec


def tap_torch() -> None:
    """Hooks torch now if it is imported, or else when it is."""
    if "torch" in sys.modules:
        _hook_torch()
    elif not any(isinstance(finder, _TorchFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TorchFinder())


def _was_started_as_rank() -> bool:
    """Whether torchrun or instep started this very process; its children inherit the variables."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or not os.environ.get("RANK", "").isdigit():
        return False
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as parent:
            inherited = parent.read().split(b"\0")
    except OSError:
        return False
    names = (b"RANK", b"TORCHELASTIC_RUN_ID")
    return not all(name + b"=" + os.environb[name] in inherited for name in names)


def start() -> None:
    if _native.is_set("INSTEP_APEX"):
        from instep import apex

        apex.install()
    if _native.is_set("INSTEP_DISABLE") or "INSTEP_SUPERVISOR" not in os.environ:
        return
    tap_torch()
    if _was_started_as_rank():
        from instep.tap import rank

        rank.announce_early()
