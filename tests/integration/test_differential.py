"""Random correct programs do the same under instep as on stock Gloo."""

import os
import re

import pytest
from harness import JOBS, free_port
from marks import SHOWS_REDUCE_OP
from warm import warm_python

PROGRAMS = int(os.environ.get("TEST_PROGRAMS", "150"))
FIRST_SEED = int(os.environ.get("TEST_FIRST_SEED", "0"))


def compare(jobs, folder, ranks, *program):
    """Runs a job on stock Gloo and under instep. Its last argument names each rank's record."""

    def start(name, *before):
        launcher = [warm_python(), JOBS / "fork.py", ranks, free_port()]
        return jobs.start(*before, *launcher, *program, name).finish(None)

    stock, watched = start("stock"), start("watched", "instep", "watch", "--")
    assert watched.code == stock.code, watched.err
    for rank in range(ranks):
        expected, got = (folder / f"{name}-{rank}" for name in ("stock", "watched"))
        lines = zip(expected.read_text().splitlines(), got.read_text().splitlines(), strict=True)
        assert [pair for pair in lines if pair[0] != pair[1]][:3] == []
    assert "notice" not in watched.err
    return stock, watched


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_programs_give_the_same_values_exceptions_and_exit_code(jobs, tmp_path, ranks):
    program = [JOBS / "random_programs.py", FIRST_SEED + ranks * 1_000_000, PROGRAMS // 3]
    stock, watched = compare(jobs, tmp_path, ranks, *program)
    assert stock.out.count("SERVED 0") == ranks, stock.err
    # A torch that hides the reduce op keeps all reductions on Gloo. A broadcast, scatter or gather
    # also goes there if a rank is late for it, so on a busy machine shared memory serves few calls.
    least = PROGRAMS // (12 if SHOWS_REDUCE_OP else 50)
    assert int(re.search(r"SERVED (\d+)", watched.out)[1]) > least


def test_every_collective_takes_and_refuses_the_dtypes_that_gloo_does(jobs, tmp_path):
    stock, _ = compare(jobs, tmp_path, 2, JOBS / "every_dtype.py")
    assert stock.code == 0, stock.err
