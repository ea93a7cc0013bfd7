"""Real faults get the right verdict, rank, line and advice; healthy jobs are left alone."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from harness import JOBS, free_port, marked_line, until
from warm import warm_python

CODES = {"mismatch": 70, "deadlock": 70, "leak": 70, "stall": 75, "absent": 75, "transport": 75}

# function, ranks, verdict, suspects, words in the report
FAULTS = [
    ("guarded_collective", 2, "mismatch", [0], "`if rank == 0 and index == 5:`"),
    ("uneven_batches", 2, "mismatch", [1], "instep.data.lockstep"),
    ("swallowed_exception", 3, "mismatch", [1], "swallowed by `except ZeroDivisionError:`"),
    ("early_stop", 3, "mismatch", [1], "stopped early at `if epoch == 3 + 9 * (rank != 1): break`"),
    ("evaluation_through_ddp", 3, "mismatch", [0], "model.module(...)"),
    ("extra_call_shifts_the_rest", 2, "mismatch", [1], "fell out of step earlier, at call 6"),
    ("collective_in_cleanup", 3, "mismatch", [2], "while handling an exception"),
    ("other_dtype", 3, "mismatch", [1], "same dtype"),
    ("other_dtype", 2, "mismatch", [], "does not settle"),
    ("other_operator", 3, "mismatch", [2], "max"),
    ("splits_disagree", 3, "mismatch", [], "output split"),
    ("small_receive_buffer", 2, "mismatch", [], "the size of what is sent"),
    ("group_made_by_members_only", 3, "mismatch", [2], "also ranks that are not in it"),
    ("groups_share_a_name", 3, "mismatch", [0], "also ranks that are not in it"),
    ("opposite_groups", 3, "deadlock", [2], "1 all_reduce float32[1], group 2, line"),
    ("skips_a_call_of_its_row", 4, "deadlock", [2], "which rank 2 has left"),
    ("adds_a_call_to_its_row", 4, "deadlock", [3], "Rank 3 is still in the loop"),
    ("strays_from_a_mesh", 4, "deadlock", [1], "Rank 1's call depends on"),
    ("everyone_receives", 3, "deadlock", [], "from any rank"),
    ("tags_differ", 2, "deadlock", [], "different tags"),
    ("waits_on_futures", 3, "deadlock", [2], "different orders"),
    ("waits_on_functional", 3, "deadlock", [2], "different orders"),
    ("leaks_groups", 2, "leak", [], "run out of file descriptors"),
    ("key_never_set", 3, "stall", [1], "not proved"),
    ("key_never_set_after_many", 3, "stall", [1], "on the store for 'missing'"),
    ("opens_a_pipe", 2, "stall", [1], "blocked opening"),
    ("holds_the_gil", 2, "stall", [1], "busy on the CPU"),
    ("is_stopped", 2, "stall", [1], "kill -CONT"),
    ("chain_of_waits", 3, "stall", [2], "asleep"),
    ("all_asleep", 2, "stall", [], "every rank has been idle"),
    ("raw_world_too_large", 2, "absent", [2], "expects 3 ranks"),
]
ALSO_ON_GLOO = ("guarded_collective", "other_dtype", "waits_on_futures", "waits_on_functional")


def check_report(job, verdict, suspects):
    job.finish(CODES.get(verdict))
    assert (job.report["verdict"], job.report["suspects"]) == (verdict, suspects), job.err


def check_line(job, rank, mark):
    assert job.line_of(rank) == marked_line("faults.py", mark), job.err


@pytest.mark.parametrize(
    ("function", "ranks", "verdict", "suspects", "words", "route"),
    [(*case, []) for case in FAULTS]
    + [(*case, ["--no-shm"]) for case in FAULTS if case[0] in ALSO_ON_GLOO],
)
def test_fault(jobs, function, ranks, verdict, suspects, words, route):
    timeout = ["--timeout", "3"] if CODES[verdict] == 75 else []
    job = jobs.forked(f"faults.py:{function}", ranks, *timeout, *route)
    check_report(job, verdict, suspects)
    check_line(job, suspects[0] if suspects and verdict != "absent" else 0, function)
    assert words in job.said
    assert sorted(rank for party in job.report["parties"] for rank in party["ranks"])[
        :ranks
    ] == list(range(ranks))


@pytest.mark.parametrize(
    ("function", "how", "suspect", "code", "words"),
    [
        ("killed", "run", 2, 137, "killed by SIGKILL"),
        ("killed", "torchrun", 2, 137, "killed by SIGKILL"),
        ("exits_with_code", "forked", 1, 7, "exited with code 7"),
        ("uneven_batches_then_exit", "forked", 1, 70, "instep.data.lockstep"),
        ("raises_but_lingers", "forked", 1, 1, "cannot exit"),
        ("raw_leaves_before_init", "run", 1, 70, "must reach init_process_group"),
    ],
)
def test_the_first_cause_is_blamed_and_not_its_victims(jobs, function, how, suspect, code, words):
    job = getattr(jobs, how)(f"faults.py:{function}", 3)
    check_report(job, "exited", [suspect])
    assert job.code == code and words in job.said
    # A rank that has ended is shown at its last call. One that made none has no line.
    mark = "backward" if function in ("killed", "uneven_batches_then_exit") else function
    check_line(job, 0 if function == "raw_leaves_before_init" else suspect, mark)
    if function == "killed":
        check_line(job, 0, "backward")


@pytest.mark.parametrize("is_out_of_memory", [False, True])
def test_only_a_recent_out_of_memory_kill_explains_a_sigkill(jobs, tmp_path, is_out_of_memory):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    counts = tmp_path / "counts"  # in place of the kernel's
    counts.write_text("oom_kill 0")
    mounts = 'mount -t tmpfs none /sys/fs/cgroup; mount --bind counts /proc/vmstat; exec "$@"'
    launcher = [
        warm_python(),
        JOBS / "fork.py",
        2,
        free_port(),
        *jobs.script("faults.py:killed_when_told"),
    ]
    job = jobs.start("unshare", "-m", "sh", "-c", mounts, "sh", "instep", "watch", "--", *launcher)
    job.await_output("READY", 2)
    counts.write_text("oom_kill 1")  # of some other process
    time.sleep(0 if is_out_of_memory else 4.5)
    if is_out_of_memory:
        (tmp_path / "as_if_out_of_memory").touch()
    (tmp_path / "go").touch()
    check_report(job, "exited", [1])
    assert ("by the out-of-memory killer" in job.report["summary"]) == is_out_of_memory


@pytest.mark.parametrize("route", [[], ["--no-shm"]])
def test_the_jobs_own_timeout_raises_and_the_report_names_the_cause(jobs, route):
    job = jobs.forked("faults.py:own_timeout", 2, *route)
    check_report(job, "stall", [1])
    check_line(job, 1, "own_timeout")
    is_ignored_by_gloo = route and torch.__version__ < "2.8"  # a timeout that is set afterwards
    assert "Timed out" in job.err or is_ignored_by_gloo


@pytest.mark.parametrize(
    "function", ["holds_the_gil", "restores_handlers", "is_stopped", "loader_is_stuck"]
)
def test_stacks_come_without_py_spy(jobs, tmp_path, function):
    # A copy of the command that has no py-spy beside it or in its PATH, as if ptrace were refused.
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("instep"), tmp_path / "bin")
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "PYTHON_EXEC": sys.executable}
    job = jobs.forked(f"faults.py:{function}", 2, "--timeout", "3", env=env)
    check_report(job, "stall", [1])
    check_line(job, 1, function)
    threads = job.report["ranks"][1]["threads"]
    assert threads[0]["native"]
    if function == "loader_is_stuck":
        assert (
            "blocked on a lock, a queue or an event at "
            f"faults.py:{marked_line('faults.py', 'worker')}" in job.said
        )


@pytest.mark.parametrize(
    "function",
    [
        "harmless_differences",
        "async_in_opposite_orders",
        "cycle_that_a_thread_breaks",
        "cycle_that_a_timeout_breaks",
        "cycle_that_a_callback_breaks",
        "listener_thread",
        "others_finish_early",
        "groups_come_and_go",
        "raw_initialises_again",
        "forks_and_execs",
    ],
)
@pytest.mark.parametrize("route", [[], ["--no-shm"]])
def test_healthy(jobs, function, route):
    job = jobs.forked(f"healthy.py:{function}", 3, *route).finish()
    assert job.out.count("DONE") == 3 and not job.report_path.exists()
    assert ("notice" in job.err) <= function.startswith("cycle")


def test_a_call_counts_if_the_backend_took_it_whenever_a_signal_handler_raises(jobs):
    job = jobs.forked("healthy.py:handler_raises_at_random_moments", 2, "--no-shm").finish()
    assert job.out.count("DONE") == 2 and "instep" not in job.err


def test_python_subclasses_of_groups_and_works_still_reach_their_base(jobs):
    assert jobs.forked("healthy.py:subclasses_torchs_classes", 2).finish().out.count("DONE") == 2


def test_a_long_pause_stops_the_clock(jobs):
    assert "instep" not in jobs.forked("healthy.py:long_pause", 2, "--timeout", "5").finish().err


def test_a_suspended_job_carries_on(jobs):
    job = jobs.forked("healthy.py:waits_for_a_file", 2, "--timeout", "5").await_output("READY", 2)
    job.signal_all(signal.SIGSTOP)
    time.sleep(6)
    job.signal_all(signal.SIGCONT)
    time.sleep(1)
    (job.folder / "go").touch()
    assert "instep" not in job.finish().err


def test_a_rank_at_a_breakpoint_carries_on(jobs):
    job = jobs.forked("healthy.py:at_a_breakpoint", 2, "--timeout", "4", stdin=subprocess.PIPE)
    job.await_output("(Pdb)")
    time.sleep(6)
    job.process.communicate(b"continue\n")
    assert "instep" not in job.finish().err


def test_torchrun_may_restart_its_workers(jobs):
    launcher = ["--max-restarts", "1"]
    job = jobs.torchrun(
        "healthy.py:raw_restarted_by_torchrun", 2, launcher=launcher, env={"FAIL": "once"}
    )
    assert job.finish().out.count("WEIGHTS") == 2


def test_a_late_verdict_spares_the_workers_that_torchrun_has_restarted(jobs):
    launcher = ["--max-restarts", "1"]
    job = jobs.torchrun(
        "healthy.py:raw_restarted_on_cue", 2, launcher=launcher, env={"FAIL": "once"}
    )
    job.await_output("ATTEMPT 0", 2)
    job.process.send_signal(signal.SIGSTOP)  # as on a host that is short of CPU
    (job.folder / "go-0").touch()
    job.await_output("ATTEMPT 1", 2)
    time.sleep(1.5)  # The death is then noticed too late for its time to show that it came first.
    job.process.send_signal(signal.SIGCONT)
    job.await_output("Full report")
    (job.folder / "go-1").touch()
    assert job.finish().out.count("WEIGHTS") == 2
    assert (job.report["verdict"], job.report["suspects"]) == ("exited", [1])


def test_a_late_verdict_does_not_blame_a_rank_that_torchrun_ended(jobs):
    job = jobs.torchrun("faults.py:is_killed_in_a_call_while_another_is_late", 3)
    job.await_output("READY", 3)
    job.process.send_signal(signal.SIGSTOP)
    (job.folder / "go").touch()
    job.await_output("ChildFailedError")
    time.sleep(1.5)
    job.process.send_signal(signal.SIGCONT)
    assert job.finish(1).report["verdict"] == "exited"
    assert job.report["suspects"] == [] and "nothing shows which was the first" in job.said


def test_a_notice_and_the_status_describe_a_wait_and_end_nothing(jobs):
    job = jobs.forked("healthy.py:waits_for_a_file", 2, "--notice-after", "2").await_output(
        "READY", 2
    )
    job.await_output("rank 1 is asleep")

    def status(*options):
        return subprocess.check_output(
            ["instep", "status", *options, str(job.process.pid)], text=True
        )

    waiter, _ = json.loads(status("--json"))["ranks"]
    assert waiter["waits_for"] == [1] and waiter["waiting_share"] > 0
    assert f"healthy.py:{marked_line('healthy.py', 'waits_for_a_file')}" in status()
    assert "usually wait for rank 1" in status()
    (job.folder / "go").touch()
    assert job.finish().err.count("rank 1 is asleep") == 1


def test_warn_reports_and_lets_the_job_finish(jobs):
    job = jobs.forked(
        "healthy.py:waits_for_a_file", 2, "--timeout", "2", "--on-fault", "stall=warn"
    )
    job.await_output("READY", 2).await_output("as --on-fault says")
    (job.folder / "go").touch()
    assert job.finish().report["verdict"] == "stall"


def test_hold_keeps_the_ranks_for_a_debugger(jobs):
    job = jobs.forked("faults.py:opposite_groups", 3, "--on-fault", "hold").await_output(
        "holding the job"
    )
    time.sleep(1)
    assert len(job.processes()) == 6  # the ranks, the launcher, its stand-in and the supervisor
    job.process.terminate()
    job.finish(70)


def test_a_rank_that_ignores_sigterm_is_killed(jobs):
    job = jobs.forked("faults.py:ignores_sigterm", 2, "--timeout", "2", "--grace", "1", warm=False)
    until(job.report_path.exists)
    check_report(job, "stall", [1])
