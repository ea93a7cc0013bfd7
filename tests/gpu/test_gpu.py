"""Numbers on a real GPU."""

import json
import re
import sys

import pytest
from harness import ROOT, TORCHRUN


@pytest.mark.parametrize(
    "target",
    [
        "collectives.py:every_form",
        "training.py:matches_one_process",
        "training.py:gan_at_every_level",
    ],
)
def test_gpu_tensors_on_gloo(real, target):
    assert real.run(target, 2, TEST_DEVICE="cuda").finish().out.count("DONE") == 2


def test_amp(real):
    tests = ROOT / "tests" / "unit" / "test_amp.py"
    real.jobs.start(
        sys.executable, "-m", "pytest", "-q", tests, env={"TEST_DEVICE": "cuda"}
    ).finish()


def test_the_training_parts_match_one_process_on_nccl(real):
    job = real.run("nccl_numbers.py:raw_matches_one_process", 2, TEST_DEVICE="cuda").finish()
    assert job.out.count("DONE") == 2


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_watched_and_resumed_jobs_end_with_the_weights_of_torchrun(real, wrapper):
    def weights(job):
        return sorted(re.findall(r"WEIGHTS (\d \w+)", job.finish().out))

    jobs, env = real.jobs, real.env | {"TEST_WRAPPER": wrapper}
    flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    expected = weights(
        jobs.start(*TORCHRUN, *flags, *jobs.script("nccl_numbers.py:raw_trains"), env=env)
    )
    assert len(expected) == 2
    watched = jobs.run("nccl_numbers.py:raw_trains", 2, env=env)
    assert weights(watched) == expected and "instep: " not in watched.err
    options = ["--max-restarts", "1", "--snapshot-steps", "4"]
    resumed = jobs.run("nccl_numbers.py:raw_is_killed_and_resumes", 2, *options, env=env)
    assert weights(resumed) == expected and "resumes after step" in resumed.said


@pytest.mark.parametrize(
    ("function", "ranks", "kind"),
    [("has_a_bad_batch", 2, "nonfinite"), ("changes_a_weight", 3, "diverged")],
)
def test_wrong_numbers_name_their_rank(real, function, ranks, kind):
    job = real.run(f"nccl_numbers.py:raw_{function}", ranks, "--json-log", "events").finish()
    events = map(json.loads, (job.folder / "events").read_text().splitlines())
    found = [(each["kind"], each["suspects"]) for each in events if each["event"] == "finding"]
    assert found == [(kind, [1])], job.err
