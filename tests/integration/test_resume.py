"""Resumable loops: after any fault, a job ends with the bits of an unbroken run."""

import json
import os
import random
import signal

import instep
import pytest
from harness import warm_ranks
from resumes import finals, most_repeated, random_faults, settings, unbroken

# Its own timeout would take half an hour to end a hang.
RESTARTS = ["--max-restarts", "99", "--timeout", "2", "--grace", "1"]
KINDS = [
    (2, "workers logs"),
    (3, "large"),
    (2, "ours amp kept"),
    (2, "accumulate shuffle"),
    (2, "fsdp"),
    (2, "amp large workers"),
    (3, "ours accumulate"),
    (2, "shuffle kept"),
    (4, "workers"),
    (2, "ours large shuffle"),
]


def breaks_and_ends_alike(jobs, ranks, options, count, seed):
    faults = random_faults(random.Random(seed), count, ranks, options)
    env = settings(options, faults)
    # From three ranks on, shared memory sums in another order than the stock run does.
    route = ["--no-shm"] * (ranks > 2)
    job = jobs.run("resuming.py", ranks, *RESTARTS, *route, "--rescue", "saved", env=env).finish()
    assert finals(job.out) == unbroken(jobs, ranks, options), (faults, job.err)
    assert job.out.count("FAILING") >= len(faults) // 2 + 1, (faults, job.err)
    # Large state has a snapshot only now and then, which is all that is left if every rank dies.
    is_all_lost = "large" in options and ranks == 2 and job.out.count("FAILING rescue")
    assert most_repeated(job.out) <= 1 or is_all_lost, (faults, job.out, job.err)
    print("MOMENTS", job.out.count("FAILING"))


@pytest.mark.parametrize(("ranks", "options"), KINDS[:5])
def test_a_few_faults(jobs, ranks, options):
    breaks_and_ends_alike(jobs, ranks, options, 3, options)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "options"), KINDS)
def test_many_faults(jobs, ranks, options):
    breaks_and_ends_alike(jobs, ranks, options, 9, options + os.environ.get("TEST_SEED", ""))


def test_a_death_inside_the_step_of_a_large_model_costs_no_snapshots_interval(jobs):
    faults = [
        [[0, 8, "optimizer", "kill"]],
        [[1, 11, "stepped", "kill"]],
        [[0, None, "after", "kill"]],
    ]
    job = jobs.run(
        "resuming.py", 2, *RESTARTS, "--snapshot-steps", 50, env=settings("large", faults)
    ).finish()
    assert finals(job.out) == unbroken(jobs, 2, "large") and most_repeated(job.out) == 0


def test_shards_repeat_at_most_their_interval(jobs):
    env = settings("fsdp", [[[1, 11, "backward", "kill"]]])
    job = jobs.run("resuming.py", 2, *RESTARTS, "--snapshot-steps", 4, env=env).finish()
    assert finals(job.out) == unbroken(jobs, 2, "fsdp") and most_repeated(job.out) == 3


@pytest.mark.parametrize("workers", ["", "workers"])
def test_skipped_samples_are_not_loaded(jobs, workers):
    env = settings(f"loads {workers}", [[[1, 15, "forward", "kill"]]])
    job = jobs.run("resuming.py", 2, *RESTARTS, env=env).finish()
    assert job.out.count("LOAD 1") == 2 * 3 * 4  # ranks, batches that were left, samples


def test_torchruns_own_restarts_resume_too(jobs):
    # With one store for all attempts, stock torch's restarted Gloo ranks may find stale addresses.
    env = settings("large", [[[1, 9, "backward", "kill"]]], TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    job = jobs.torchrun("resuming.py", 2, launcher=["--max-restarts", "1"], env=env).finish()
    assert finals(job.out) == unbroken(jobs, 2, "large") and most_repeated(job.out) <= 1


def test_a_new_launch_goes_on_after_a_preemption_and_a_misfit_loses_nothing(jobs):
    def launch(ranks=2, **more):
        return jobs.run(
            "resuming.py", ranks, "--rescue", "saved", env=settings("large", **more) | warm_ranks()
        )

    first = jobs.run("resuming.py", 2, "--rescue", "saved", env=settings("large", PAUSE="0.2"))
    first.await_output("STEP 0 7").process.send_signal(signal.SIGTERM)
    assert "goes on from there" in first.finish(143).said and "is saved in" in first.said
    stored = {
        path: path.read_bytes() for path in (jobs.folder / "saved").rglob("*") if path.is_file()
    }
    assert not any(path.stat().st_mode & 0o077 for path in (jobs.folder / "saved").rglob("*"))

    assert (
        "is float32[24, 8], but in the saved state it is float32[1100, 8]"
        in launch(WIDTH="24").finish(1).said
    )
    assert "the state is of 2 ranks, and this job has 3" in launch(3).finish(1).said
    assert all(path.read_bytes() == content for path, content in stored.items())

    second = launch(ATTEMPT="1").finish()
    assert finals(second.out) == unbroken(jobs, 2, "large")
    # The ranks keep training while they write their files, and those steps may be taken again.
    # So only the steps up to 7, after which the signal was sent, count as lost work.
    until_signal = first.out.partition("STEP 0 8")[0]
    assert most_repeated(until_signal + second.out) <= 1 and "resumes from" in second.said


def test_a_fault_at_one_line_may_come_back_while_the_job_gets_further(jobs):
    faults = [[[1, step, "forward", "raise"]] for step in (2, 4, 6, 6, 6)]
    job = jobs.run("resuming.py", 2, *RESTARTS, env=settings("", faults)).finish(1)
    assert job.out.count("FAILING") == 4 and "with no progress in between" in job.said


def test_code_between_finished_loops_gets_a_warning(jobs):
    job = jobs.run("resuming_phases.py", 2, *RESTARTS).finish()
    assert "the code after each loop that had ended runs again" in job.said
    assert job.out.count("first 0") == 2 and job.out.count("second 2") == 2


def test_without_a_supervisor_it_is_a_plain_loop():
    loop = instep.resumable([3, 4], counts={}, nothing=None)
    assert (len(loop), list(loop), list(loop), next(loop), list(loop)) == (
        2,
        [3, 4],
        [3, 4],
        3,
        [4],
    )
    with pytest.raises(TypeError, match="cannot restore best, which is of type float"):
        instep.resumable([], best=0.5)


def test_a_restarted_rank_cannot_tell_that_it_is_a_fork(jobs):
    def attempts(*options, **env):
        job = jobs.run(
            "spared.py", 2, "--max-restarts", 2, *options, args=["a b", "$local_rank"], env=env
        ).finish()
        return [json.loads(line) for line in sorted(job.out.splitlines())], job

    (warm, _), (cold, _) = attempts(), attempts("--no-spares")
    assert [each.pop("was_warm") for each in warm] == [False] * 2 + [True] * 4
    assert not any(each.pop("was_warm") for each in cold)
    draws = [number for each in warm + cold for number in each.pop("draws")]
    assert len(set(draws)) == len(draws) and warm == cold
    shaped, job = attempts(SETS_THREADS="1")
    assert not any(each["was_warm"] for each in shaped) and "sets MKL_NUM_THREADS" in job.said
