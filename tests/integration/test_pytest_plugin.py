"""The instep marker, under a real pytest."""

import shutil
import signal
import sys
from xml.etree import ElementTree

import pytest
from harness import JOBS, Jobs, marked_line, until
from manual import blocks

PYTEST = [sys.executable, "-m", "pytest", "-ra", "--junitxml=results.xml"]
FAILURES = {
    "test_assert_on_one_rank": ["assert [1, 2, 4] == [1, 2, 3]", "that of rank 1 "],
    "test_assert_on_all_ranks": ["where 2.0 = total(1)", "that of ranks 0, 1 "],
    "test_one_sided_call": ["mismatch: rank 0 called all_reduce where rank 1 called barrier"],
    "test_early_return": ["exited: rank 1 exited", "if dist.get_rank() == 1: return"],
    "test_stuck_rank": [
        f"stall: rank 1 is asleep at test_user.py:{marked_line('marked_tests.py', 'stuck')}"
    ],
    "test_endless_loop": ["stall: no rank has made progress"],
    "test_crash": ["rank 1 was killed by SIGSEGV"],
    "test_bad_marker": ["ranks must be a number from 1 to 64, not 0"],
    "test_bad_timeout": ["timeout must be a number of seconds"],
    "test_async": ["an async test cannot run on ranks"],
    "test_returns_a_coroutine": ["an async test cannot run on ranks"],
    "test_group_of_a_fixture": ["pytest's own process has a process group"],
    "test_logs": ["after the log"],
    "test_subtest": ["1 != 0", "that of rank 1 "],
}


def start(jobs, *options, before=(), **how):
    shutil.copy(JOBS / "marked_tests.py", jobs.folder / "test_user.py")
    return jobs.start(*before, *PYTEST, *options, **how)


def failures(job):
    cases = ElementTree.parse(job.folder / "results.xml").iter("testcase")
    return {case.get("name"): each.text for case in cases for each in case.iter("failure")}


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    job = start(Jobs(tmp_path_factory.mktemp("pytest")), env={"CI": "true"})
    try:
        return job.finish(1)
    finally:
        job.close()


def test_each_fault_fails_its_own_test_and_is_shown_once(whole_run):
    shown = failures(whole_run)
    assert shown.keys() == FAILURES.keys(), whole_run.out
    for name, parts in FAILURES.items():
        assert all(part in shown[name] for part in parts), shown[name]
        is_raised_by_us = name == "test_returns_a_coroutine"
        assert "_pytest" not in shown[name] and (
            is_raised_by_us or "one_rank.py" not in shown[name]
        )
    assert "10 passed, 1 skipped, 1 xfailed" in whole_run.out and not whole_run.err
    assert whole_run.out.count("rank 1 (suspect): asleep") == 1
    assert "[rank 2] said by 2" in whole_run.out and "a rank's warning" in whole_run.out
    assert "[rank 1] ERROR:app:logged by 1" in whole_run.out
    drifts = marked_line("marked_tests.py", "drifts")
    assert f"test_user.py:{drifts}: UserWarning: instep: diverged" in whole_run.out
    assert "distributed_c10d.py" not in shown["test_early_return"].partition("Last calls")[0]
    assert "Connection closed" not in whole_run.out
    assert not (whole_run.folder / "instep-reports").exists()


def test_it_works_under_xdist_and_inside_a_watched_job(jobs):
    chosen = [
        "-n",
        "2",
        "-k",
        "sum or one_sided or assert_on_one",
        "-W",
        "error::pytest.PytestWarning",
    ]
    job = start(jobs, *chosen, before=["instep", "watch", "--"]).finish(1)
    assert failures(job).keys() == {"test_one_sided_call", "test_assert_on_one_rank"}
    assert "3 passed" in job.out and (job.out + job.err).count("What to do") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_pytest(jobs, number):
    (jobs.folder / "test_user.py").write_text(
        "import pathlib, pytest, time\n@pytest.mark.instep(2)\n"
        "def test_waits():\n    pathlib.Path('began').touch()\n    time.sleep(999)\n"
    )
    job = jobs.start(*PYTEST)
    until((jobs.folder / "began").exists)
    job.process.send_signal(number)
    job.finish(2 if number == signal.SIGINT else -number, leftovers_end_later=True)


def test_the_manuals_example_passes(jobs):
    (jobs.folder / "test_user.py").write_text(blocks("docs/testing.md", "python")[0])
    assert "1 passed" in jobs.start(*PYTEST).finish().out


def test_a_run_without_the_marker_does_not_import_torch(jobs):
    (jobs.folder / "test_user.py").write_text(
        "import sys\ndef test_light():\n    assert 'torch' not in sys.modules\n"
    )
    assert "1 passed" in jobs.start(*PYTEST).finish().out
