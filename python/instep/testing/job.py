"""Starts the ranks of one test with a store and a supervisor, and collects what they leave."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import pytest
import torch
from torch.distributed import TCPStore

from instep import _native, _shipping
from instep._boot.instep_spare import has_touched_a_gpu
from instep._fault import Fault
from instep._program import find_program
from instep.testing import one_rank
from instep.testing.outcomes import Failure, Outcome, merge

# After one rank has failed, the others get this long to fail too.
_GRACE_S = 0.25
_CONCLUSION_S = 20.0


class _Rank:
    def __init__(self, process: int, child: subprocess.Popen[bytes] | None = None):
        self.process, self.child = process, child

    def code(self) -> int | None:
        """Leaves the process unreaped, so that its id stays safe to signal."""
        ended = os.waitid(os.P_PID, self.process, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)

    def close(self) -> None:
        os.kill(self.process, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process, signal.SIGKILL)  # its loader's workers, for example
        if self.child:
            self.child.wait()
        else:
            os.waitpid(self.process, 0)


def _fork(task: one_rank.Task, folder: Path, environment: dict[str, str], store_fd: int) -> _Rank:
    # Each rank would spend seconds on the first, which DDP and the optimizers import.
    for module in ("torch._dynamo", "instep._patches"):
        importlib.import_module(module)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a math library's idle threads
        process = os.fork()
    if not process:
        one_rank.run_in_fork(task, folder, environment, store_fd)
    return _Rank(process)


def _ship(task: one_rank.Task, folder: Path) -> None:
    """The test's module goes by value, since only pytest's copy has asserts that show values."""
    module = sys.modules[task.test.func.__module__]
    cloudpickle.register_pickle_by_value(module)
    try:
        payload = _shipping.dumps(tuple(task), folder)
    except Exception as error:
        raise pytest.fail.Exception(
            "instep: pytest's own process has used a GPU, so this test's ranks start afresh, and "
            f"its fixtures must be pickled; that failed with {error!r}. Make that object in the test",
            pytrace=False,
        ) from None
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    (folder / "task").write_bytes(pickle.dumps((sys.path, payload)))


def _start_afresh(folder: Path, environment: dict[str, str]) -> _Rank:
    number = environment["RANK"]
    with (
        open(folder / f"stdout-{number}", "ab") as out,
        open(folder / f"stderr-{number}", "ab") as err,
    ):
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", one_rank.__name__, folder],
            env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err,
            start_new_session=True,
        )  # fmt: skip
    return _Rank(child.pid, child)


@contextlib.contextmanager
def _supervisor(
    name: str, ranks: int, timeout_s: float, folder: Path
) -> Iterator[subprocess.Popen[bytes]]:
    listener = _native.listen_as(name)
    if listener < 0:
        raise OSError(-listener, f"instep cannot start a supervisor: {os.strerror(-listener)}")
    settings = {key: value for key, value in os.environ.items() if not key.startswith("INSTEP_")}
    settings |= {"INSTEP_SUPERVISOR": name, "PYTHON_EXEC": sys.executable}
    settings |= {"INSTEP_REPORT": str(folder), "INSTEP_JSON_LOG": str(folder / "events")}
    settings |= dict.fromkeys(("INSTEP_TIMEOUT", "INSTEP_PROGRESS_TIMEOUT"), f"{timeout_s:.3f}")
    with open(listener, "rb") as given:
        process = subprocess.Popen(
            [find_program(), "attach", str(ranks)], env=settings, stdin=given,
            stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
        )  # fmt: skip
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _environment(number: int, size: int, port: int, supervisor: str) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        **dict.fromkeys(("MASTER_PORT", "INSTEP_STORE_PORT"), str(port)),
        **{
            name: os.environ.get(name, "lo")
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        },
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "INSTEP_SUPERVISOR": supervisor,
        "INSTEP_LINGER": "5",
    }


def _collect(
    ranks: list[_Rank], folder: Path, supervisor: subprocess.Popen[bytes]
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    give_up_at = float("inf")
    while time.monotonic() < give_up_at:
        is_over = all(rank.code() is not None for rank in ranks)
        for number in range(len(ranks)):
            if number not in outcomes and (path := folder / f"outcome-{number}").exists():
                outcomes[number] = pickle.loads(path.read_bytes())
        has_failed = any(each.kind == "failed" for each in outcomes.values())
        if has_failed and len(outcomes) == len(ranks):
            break
        if supervisor.poll() is not None and is_over:
            break
        if has_failed or is_over or supervisor.returncode is not None:
            patience_s = _GRACE_S if has_failed else _CONCLUSION_S
            give_up_at = min(give_up_at, time.monotonic() + patience_s)
        time.sleep(0.002)
    return [outcomes[number] for number in sorted(outcomes)]


def _relay_output(folder: Path, size: int) -> None:
    for name in ("stdout", "stderr"):
        for number in range(size):
            if (path := folder / f"{name}-{number}").exists():
                for line in path.read_text("utf-8", "replace").splitlines():
                    print(f"[rank {number}] {line}", file=getattr(sys, name))


def _read_events(folder: Path) -> list[dict[str, Any]]:
    path = folder / "events"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def _judge(
    item: pytest.Item, outcomes: list[Outcome], codes: list[int | None], folder: Path
) -> Failure | None:
    events, fault = _read_events(folder), None
    if any(event["event"] == "verdict" for event in events):
        loaded = Fault.load(str(folder))
        # Its end gives the time and the command, which are pytest's, and a folder that is removed.
        fault = Fault(str(loaded).partition("\n  When: ")[0], loaded.report)
    if failure := merge(outcomes, fault):
        return failure
    for number in sorted(set(range(len(codes))) - {each.rank for each in outcomes}):
        code = codes[number]
        how = "lost its supervisor" if code is None else f"ended with code {code}"
        return Failure(pytest.fail.Exception(f"rank {number} {how} during the test", pytrace=False))
    for event in events:
        if event["event"] == "finding":
            message = f"instep: {event['kind']}: {event['summary']}"
            warnings.warn_explicit(
                message, UserWarning, str(item.path), (item.location[1] or 0) + 1
            )
    return None


def run(
    test: functools.partial[Any],
    item: pytest.Item,
    size: int,
    backend: str | None,
    timeout_s: float,
) -> Failure | None:
    if torch.distributed.is_initialized():
        reason = (
            "instep: pytest's own process has a process group, which the ranks cannot use. "
            "Destroy it before this test, or make it inside the test with backend=None"
        )
        return Failure(pytest.fail.Exception(reason, pytrace=False))
    config = item.config
    shows = {"style": config.getoption("tbstyle", "auto"), "showlocals": config.option.showlocals}
    task, may_fork = one_rank.Task(test, backend, shows), not has_touched_a_gpu()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="instep-test-")))
        stack.callback(_relay_output, folder, size)
        if not may_fork:
            _ship(task, folder)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        port, name = listener.getsockname()[1], f"job/test-{os.getpid()}-{folder.name[-8:]}"
        supervisor = stack.enter_context(_supervisor(name, size, timeout_s, folder))
        ranks = []
        for number in range(size):
            environment = _environment(number, size, port, name)
            ranks.append(
                _fork(task, folder, environment, listener.fileno())
                if may_fork
                else _start_afresh(folder, environment)
            )
            stack.callback(ranks[-1].close)
        # It has a thread, so it comes after the forks. Before torch 2.8, libuv takes no descriptor.
        store = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False,
            master_listen_fd=listener.detach(), use_libuv=torch.__version__ >= "2.8",
        )  # fmt: skip
        outcomes = _collect(ranks, folder, supervisor)
        supervisor.kill()  # The deaths that follow are no fault of the test's.
        del store
        for warning in dict.fromkeys(each for outcome in outcomes for each in outcome.warnings):
            warnings.warn_explicit(*warning)
        return _judge(item, outcomes, [rank.code() for rank in ranks], folder)
