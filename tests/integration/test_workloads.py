"""Real frameworks and pretrained models, unchanged and then with a bug: make test-workloads."""

import os
import sys
from pathlib import Path

import pytest
from harness import JOBS, ROOT, TORCHRUN, free_port, marked_line

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ENV = {
    "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
    "CUDA_VISIBLE_DEVICES": "",
}


def command(name):
    script = JOBS / "workloads" / f"with_{name}.py"
    if name == "lightning":
        return [sys.executable, script]
    if name == "trainer":
        place = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
        return [*TORCHRUN, *place, script, ROOT / "LICENSE"]
    # Only this mode of accelerate's launcher starts several ranks without MPI.
    place = ["--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    return ["accelerate", "launch", *place, script]


@pytest.mark.parametrize("name", ["trainer", "lightning", "accelerate"])
def test_the_losses_are_the_same_and_a_planted_bug_is_found(jobs, name):
    alone = jobs.start(*command(name), env=ENV).finish()
    watched = jobs.start("instep", "watch", "--", *command(name), env=ENV).finish()
    assert len(alone.losses) >= 4 and watched.losses == pytest.approx(alone.losses, rel=1e-5)
    assert "instep:" not in watched.err
    unchecked = jobs.start("instep", "watch", "--no-checks", "--", *command(name), env=ENV).finish()
    assert unchecked.losses == watched.losses

    job = jobs.start("instep", "watch", "--", *command(name), "bug", env=ENV).finish(70)
    assert job.report["verdict"] == "mismatch" and "Rank 0's call depends on `if" in job.said
    # Two ranks tie, so the suspect is the one that departs from its earlier calls. Under the
    # Trainer rank 0 adds a call, and in the other two jobs rank 1 stops making one.
    assert job.report["suspects"] in ([0 if name == "trainer" else 1], [])
    assert job.line_of(0) == marked_line(f"workloads/with_{name}.py", "bug")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_deepspeed_is_unchanged_and_a_planted_bug_is_found(jobs, stage):
    script, env = (
        "workloads/with_deepspeed.py",
        ENV | {"PYTHONPATH": str(ROOT / "build" / "deepspeed" / "site-packages")},
    )
    checked, unchecked = (
        jobs.run(script, 2, *options, args=[stage], env=env).finish()
        for options in ([], ["--no-checks"])
    )
    assert "instep:" not in checked.err and checked.losses == unchecked.losses

    job = jobs.run(script, 2, args=[stage, "bug"], env=env).finish(70)
    assert job.line_of(0) == marked_line(script, "bug") and "DeepSpeed" in job.report["summary"]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("slip", "kind"), [("rate", "diverged"), ("nan", "nonfinite")])
def test_wrong_numbers_are_found_under_zero(jobs, stage, slip, kind):
    env = ENV | {"PYTHONPATH": str(ROOT / "build" / "deepspeed" / "site-packages")}
    script, ends = "workloads/with_deepspeed.py", ["--on-fault", f"{kind}=exit"]
    job = jobs.run(script, 3, *ends, args=[stage, slip], env=env).finish(70)
    assert (job.report["verdict"], job.report["suspects"]) == (kind, [1])


def test_deepspeeds_own_launcher_is_watched(jobs):
    script, packages = "workloads/with_deepspeed.py", ROOT / "build" / "deepspeed" / "site-packages"
    place = ["--num_accelerators", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    launch = [packages / "bin" / "deepspeed", *place, "--no_local_rank", JOBS / script, 2, "bug"]
    env = ENV | {"PYTHONPATH": str(packages)}
    job = jobs.start("instep", "watch", "--", *launch, env=env).finish(70)
    assert job.line_of(0) == marked_line(script, "bug")


@pytest.mark.parametrize("then", ["evaluate", "save"])
def test_a_rank_that_stops_the_trainer_early_is_told_so(jobs, then):
    env = ENV | {"HF_HUB_OFFLINE": "1"}
    job = jobs.run("workloads/stops_early.py", 2, args=[then], env=env).finish(70)
    assert "Rank 0 has left the training" in job.said and "should_evaluate" not in job.said
