"""Defines the ``instep`` marker. pytest loads this file in every run, so it imports little."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from instep.testing.outcomes import Failure

_MAX_RANKS = 64
_USAGE = "instep(ranks=2, backend='gloo', timeout='60s')"
_failure: pytest.StashKey[Failure] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "instep_timeout", "how long a rank of a marked test may wait or stand still", default="60s"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: run the test on that many supervised ranks")


def _read_marker(
    ranks: int = 2, *, backend: str | None = "gloo", timeout: float | str
) -> tuple[int, str | None, float]:
    from instep._watch import seconds

    if isinstance(ranks, bool) or not isinstance(ranks, int) or not 1 <= ranks <= _MAX_RANKS:
        raise ValueError(f"ranks must be a number from 1 to {_MAX_RANKS}, not {ranks!r}")
    if not isinstance(backend, str | None):
        raise ValueError(f"backend must be a name such as 'gloo', or None, not {backend!r}")
    if not isinstance(timeout, float | int | str):
        raise ValueError(
            f"timeout must be a number of seconds, or text such as '2m', not {timeout!r}"
        )
    return ranks, backend, seconds(timeout)


def _settings(
    item: pytest.Function, test: Any, marker: pytest.Mark
) -> tuple[int, str | None, float]:
    try:
        if inspect.iscoroutinefunction(test) or inspect.isasyncgenfunction(test):
            raise ValueError("an async test cannot run on ranks; call asyncio.run in a plain one")
        if "subtests" in item.fixturenames:
            raise ValueError("the subtests fixture cannot run on ranks; use parametrize")
        named = {"timeout": item.config.getini("instep_timeout"), **marker.kwargs}
        return _read_marker(*marker.args, **named)
    except (TypeError, ValueError) as error:
        reason = str(error).replace("_read_marker", "the marker")
    pytest.fail(f"instep: {reason}. The marker's form is {_USAGE}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Replaces the test's function, which serves plain tests and those of unittest alike."""
    marker = item.get_closest_marker("instep")
    if not marker or not isinstance(item, pytest.Function):
        return (yield)
    test = item.obj

    @functools.wraps(test)
    def on_ranks(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        settings = _settings(item, test, marker)
        job = importlib.import_module("instep.testing.job")
        if failure := job.run(functools.partial(test, *args, **kwargs), item, *settings):
            item.stash[_failure] = failure
            raise failure.error

    item.obj = on_ranks
    try:
        return (yield)
    finally:
        item.obj = test


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if failure := item.stash.get(_failure, None):
        del item.stash[_failure]
        if report.failed:
            report.longrepr = failure.shown(report.longrepr)
        elif isinstance(report.longrepr, tuple):  # A skip would be placed inside pytest.
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
    return report
