"""A user's tests, which tests/integration/test_pytest_plugin.py runs under pytest."""

import asyncio
import ctypes
import logging
import os
import subprocess
import time
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist


def total(value):
    tensor = torch.tensor([float(value)])
    dist.all_reduce(tensor)
    return tensor.item()


def test_plain_work_comes_first():
    """Its threads and its autograd engine must not harm the forks."""
    torch.set_num_threads(2)
    weight = torch.rand(512, 512, requires_grad=True)
    (weight @ weight).exp().sum().backward()
    assert not dist.is_initialized()


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.instep(n)) for n in (1, 2, 4)])
def test_sum(size):
    assert total(1) == size == int(os.environ["WORLD_SIZE"])


@pytest.mark.instep(ranks=2)
def test_training():
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    model(torch.rand(512, 512)).exp().sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-6).step()
    assert total(model.module.bias[0].item()) == 2 * model.module.bias[0].item()


@pytest.mark.instep(ranks=2)  # <- drifts
def test_drift():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + dist.get_rank())
    for _ in range(20):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        time.sleep(0.1)


@pytest.fixture
def patched(monkeypatch):
    monkeypatch.setattr(time, "answer", lambda: 42, raising=False)


@pytest.mark.instep(ranks=2)
def test_fixtures(tmp_path, patched):
    (tmp_path / str(dist.get_rank())).touch()
    dist.barrier()
    warnings.warn("a rank's warning", stacklevel=1)
    assert len(list(tmp_path.iterdir())) == 2 and time.answer() == 42


@pytest.mark.instep(ranks=2, backend=None)
def test_own_group():
    dist.init_process_group("gloo")
    subprocess.Popen(["sleep", "999"])
    assert total(2) == 4


@pytest.mark.instep(ranks=3)
def test_assert_on_one_rank():
    print("said by", dist.get_rank())
    mine = [1, 2, 3 + (dist.get_rank() == 1)]
    assert mine == [1, 2, 3]
    dist.barrier()


@pytest.mark.instep(ranks=2)
def test_assert_on_all_ranks():
    assert total(1) == 3


@pytest.mark.instep(ranks=2)
def test_one_sided_call():
    if dist.get_rank() == 0:
        total(1)
    dist.barrier()


@pytest.mark.instep(ranks=2)
def test_early_return():
    if dist.get_rank() == 1:
        return
    total(1)


@pytest.mark.instep(ranks=2, timeout="2s")
def test_stuck_rank():
    if dist.get_rank() == 1:
        time.sleep(999)  # <- stuck
    dist.barrier()


@pytest.mark.instep(ranks=2, timeout="2s")
def test_endless_loop():
    while True:
        pass


@pytest.mark.instep(ranks=2)
def test_crash():
    if dist.get_rank() == 1:
        ctypes.string_at(0)


@pytest.mark.instep(ranks=2)
def test_skip_on_one_rank():
    if dist.get_rank() == 1:
        pytest.skip("not here")
    dist.barrier()


@pytest.mark.xfail(raises=KeyError, strict=True)
@pytest.mark.instep(ranks=2)
def test_expected_error():
    raise KeyError(dist.get_rank())


@pytest.mark.instep(ranks=0)
def test_bad_marker():
    pass


@pytest.mark.instep(ranks=2)
class TestCase(unittest.TestCase):
    def setUp(self):
        self.value = 3

    def test_method(self):
        self.assertEqual(total(self.value), 6)

    def test_subtest(self):
        with self.subTest():
            self.assertEqual(dist.get_rank(), 0)


@pytest.mark.instep(2)
async def test_async():
    raise AssertionError


@pytest.mark.instep(2)
def test_returns_a_coroutine():
    return asyncio.sleep(0)


@pytest.mark.instep(2, timeout=None)
def test_bad_timeout():
    raise AssertionError


@pytest.fixture
def own_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.instep(2)
def test_group_of_a_fixture(own_group):
    raise AssertionError


@pytest.mark.instep(2)
def test_logs():
    logging.getLogger("app").error("logged by %d", dist.get_rank())
    raise AssertionError("after the log")


def test_pytest_itself_is_untouched():
    assert not dist.is_initialized() and "RANK" not in os.environ
