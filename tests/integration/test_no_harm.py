"""What runs on stock torch runs the same under instep, and a verdict ends only its own job."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist
from harness import JOBS, free_port, until, warm_ranks
from warm import warm_python

recent_torch = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_pre_hook"), reason="this torch lacks what the job uses"
)
LIKE_GLOO = [
    pytest.param("one_rank_observes", marks=recent_torch),
    pytest.param("raw_one_rank_records", marks=recent_torch),
    pytest.param("raw_checks_for_nan", marks=recent_torch),
    pytest.param("answers_of_a_work", marks=recent_torch),
    "callbacks_wait_for_each_other",
    "destroys_a_group_with_an_open_call",
    "handler_raises_in_a_wait",
    "runs_far_ahead",
    "call_in_backward_is_joined_later",
    "pipeline_with_a_slow_root",
    "leaves_without_waiting",
    "a_broadcast_to_a_late_rank_keeps_no_tensor",
    "sums_do_not_depend_on_timing",
]


@pytest.mark.parametrize("function", LIKE_GLOO)
def test_shared_memory_is_like_gloo(jobs, function):
    started = [how(f"like_gloo.py:{function}", 3) for how in (jobs.unsupervised, jobs.forked)]
    for job in started:
        assert job.finish().out.count("DONE") == 3 and "instep:" not in job.err


@pytest.mark.parametrize(
    ("function", "ranks"),
    [
        ("second_world", 3),
        pytest.param("raw_changes_members", 3, marks=recent_torch),
        ("cycle_that_rpc_breaks", 3),
        ("raw_ranks_are_threads", 1),
    ],
)
def test_other_worlds_give_no_false_alarm(jobs, function, ranks):
    job = jobs.forked(f"other_worlds.py:{function}", ranks).finish()
    assert job.out.count("DONE") == ranks and "notice" not in job.err


@pytest.mark.parametrize(
    ("how", "which"),
    [
        ("run", "that_deadlocks"),
        ("forked", "that_deadlocks"),
        ("run", "before_its_own"),
        ("run", "while_its_own_meets"),
    ],
)
def test_a_fault_in_a_job_that_a_rank_started_ends_only_that(jobs, how, which):
    options = {"env": warm_ranks()} if how == "run" else {}
    job = getattr(jobs, how)(f"other_worlds.py:raw_starts_a_job_{which}", 2, **options)
    assert job.finish().out.count("DONE") == 2
    assert job.report["verdict"] == "deadlock" and "a job that rank 0 (process" in job.said


def test_a_test_that_expects_its_job_to_fail_passes_under_watch(jobs, tmp_path):
    job = [warm_python(), JOBS / "fork.py", 2, free_port(), *jobs.script("faults.py:other_dtype")]
    (tmp_path / "test_it.py").write_text(
        f"import subprocess\ndef test_it(): assert subprocess.call({list(map(str, job))})"
    )
    watched = jobs.start("instep", "watch", "--", sys.executable, "-m", "pytest", "test_it.py")
    assert "1 passed" in watched.finish().out and watched.report["verdict"] == "mismatch"
    assert "went on after the fault and has succeeded" in watched.said


@pytest.mark.parametrize(("end", "code"), [("leaves", 70), ("dies_in_a_call", 0)])
def test_a_mismatch_whose_ranks_end_unseen_is_forgiven_only_if_one_failed(jobs, end, code):
    script = jobs.script(f"faults.py:other_dtype_then_{end}")
    launcher = ["sh", "-c", '"$@" || true', "sh", warm_python(), JOBS / "fork.py", 2, free_port()]
    # Shared memory would refuse the call, whereas Gloo lets the ranks through.
    job = jobs.start("instep", "watch", "--no-shm", "--", *launcher, *script)
    job.await_output("READY", 2)
    # The launcher reaps the ranks meanwhile, so instep never learns their exit codes.
    job.process.send_signal(signal.SIGSTOP)
    (job.folder / "go").touch()
    ranks = re.findall(r"READY (\d+)", job.out)
    until(lambda: not any(os.path.exists(f"/proc/{rank}") for rank in ranks), "the ranks to end")
    job.process.send_signal(signal.SIGCONT)
    assert job.finish(code).report["verdict"] == "mismatch"


@pytest.mark.parametrize(("end", "code"), [("leaves", 70), ("dies_in_a_call", 0)])
def test_a_later_job_makes_up_for_a_mismatch_only_if_a_rank_failed_of_it(jobs, end, code):
    def command(case):
        words = [warm_python(), JOBS / "fork.py", 2, free_port(), *jobs.script(case)]
        return shlex.join(map(str, words))

    first = command(f"faults.py:other_dtype_then_{end}")
    second = "TORCHELASTIC_RESTART_COUNT=0 " + command("healthy.py:trains_with_checkpoints")
    script = f"{first}; until [ -e next ]; do sleep 0.05; done; {second}"
    job = jobs.start("instep", "watch", "--no-shm", "--", "sh", "-c", script)
    job.await_output("READY", 2)
    job.process.send_signal(signal.SIGSTOP)  # so that the ranks end before instep can end them
    (job.folder / "go").touch()
    ranks = re.findall(r"READY (\d+)", job.out)
    until(lambda: not any(os.path.exists(f"/proc/{rank}") for rank in ranks), "the ranks to end")
    job.process.send_signal(signal.SIGCONT)
    job.await_output("Full report")
    (job.folder / "next").touch()
    assert job.finish(code).out.count("WEIGHTS") == 2
    assert job.report["verdict"] == "mismatch"


def test_a_script_that_only_starts_a_job_gets_one_report_and_its_code(jobs, tmp_path):
    launcher = [JOBS / "fork.py", 2, free_port(), *jobs.script("faults.py:other_dtype")]
    job = jobs.start("instep", "run", *launcher).finish(70)
    assert [path.name for path in job.report_path.parent.glob("*.json")] == ["report.json"]


@pytest.mark.parametrize(("value", "is_watched"), [("n", True), ("", True), ("Yes", False)])
def test_a_switch_is_read_strictly(jobs, value, is_watched):
    script = "import sys; print('instep.tap.rank' in sys.modules)"
    job = jobs.start(
        "instep", "run", "--no-python", sys.executable, "-c", script, env={"INSTEP_DISABLE": value}
    )
    assert job.finish().out == f"{is_watched}\n"


def test_an_unclear_switch_is_refused(jobs):
    job = jobs.start("instep", "watch", "--", "true", env={"INSTEP_DISABLE": "maybe"})
    assert "INSTEP_DISABLE needs 1 or 0" in job.finish(2).err


def test_a_free_threaded_python_never_loads_the_extension():
    import instep

    boot = os.path.join(os.path.dirname(instep.__file__), "_boot", "sitecustomize.py")
    script = f"import runpy, sys; sys.abiflags = 't'; runpy.run_path({boot!r}); import instep"
    env = os.environ | {"RANK": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "the job is not watched: free-threaded" in done.stderr
    assert "ImportError: instep does not support free-threaded" in done.stderr


def test_a_kernel_that_misreports_the_peer_still_gives_the_verdict(jobs, tmp_path):
    library = tmp_path / "own_peer.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, JOBS / "own_peer.c"], check=True)
    job = jobs.forked("faults.py:other_dtype", 3, env={"LD_PRELOAD": str(library)}).finish(70)
    assert len({rank["process"] for rank in json.loads(job.report_path.read_text())["ranks"]}) == 3
