"""`instep run` takes torchrun's launch lines. torchrun and its own parser are the oracles."""

import contextlib
import json
import socket
import sys

import pytest
import torch
from harness import free_port, torchrun, warm_ranks
from torch.distributed.run import get_args_parser

SHOW = """
import json, os, sys
with open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w") as out:
    json.dump([sys.argv[2:], dict(os.environ)], out)
open(os.environ["TORCHELASTIC_ERROR_FILE"], "w").close()
"""
# These name a run, a port, a host or a file, and so differ between two runs of torchrun too.
PER_RUN = {
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "TEST_JOB",
    "PWD",
}
# `run` does the work of these flags itself, at least for some values.
CARRIED_OUT = {
    "nnodes", "nproc_per_node", "rdzv_endpoint", "rdzv_id", "standalone", "max_restarts", "role",
    "module", "no_python", "log_dir", "redirects", "tee", "local_ranks_filter", "node_rank",
    "master_addr", "master_port", "shutdown_timeout",
}  # fmt: skip
FLAGS = [a for a in get_args_parser()._actions if a.option_strings and a.dest != "help"]


def value_for(action):
    if action.nargs == 0:
        return []
    if action.dest == "nnodes":
        return ["1:3"]
    if action.dest in ("redirects", "tee"):
        return ["0:3"]
    return [str(list(action.choices)[-1] if action.choices else 7)]


@pytest.fixture
def handed_over(jobs, tmp_path):
    """Returns the arguments with which `run` starts torchrun, or None if it starts the ranks."""
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\ncase "$1" in -m) printf "%s\\n" "$@" >line;; -c) exec {sys.executable} "$@";; esac\n'
    )
    python.chmod(0o755)
    (tmp_path / "job.py").touch()

    def run(*flags, env=None):
        (tmp_path / "line").unlink(missing_ok=True)
        env = {"PYTHON_EXEC": str(python), **(env or {})}
        jobs.start("instep", "run", *flags, "job.py", "--lr", "1", env=env).finish()
        line = tmp_path / "line"
        return line.read_text().splitlines()[2:] if line.exists() else None

    return run


def test_every_flag_of_torchruns_reaches_it_or_is_carried_out(handed_over):
    for action in FLAGS:
        for name in action.option_strings:
            line = [name, *value_for(action)]
            forced = handed_over("--monitor-interval=9", *line)
            if action.dest != "print_completion":
                wanted = get_args_parser().parse_args(
                    ["--monitor-interval=9", *line, "job.py", "--lr", "1"]
                )
                assert get_args_parser().parse_args(forced) == wanted, name
        if action.dest not in CARRIED_OUT:
            assert handed_over(*line) == [word for word in forced if word != "--monitor-interval=9"]


def test_every_variable_of_torchruns_reaches_it_or_is_carried_out(handed_over):
    for action in FLAGS:
        if action.dest not in CARRIED_OUT:
            setting = {f"PET_{action.dest.upper()}": [*value_for(action), "1"][0]}
            assert handed_over(env=setting) == ["job.py", "--lr", "1"], setting
    assert handed_over(env={"PET_OF_A_LATER_TORCH": "1"}) is not None
    assert handed_over(env={"TORCHELASTIC_HEALTH_CHECK_PORT": "1"}) is not None
    assert handed_over(env={"PET_RDZV_BACKEND": "static", "PET_RUN_PATH": "0"}) is None


def seen(tmp_path, name, rank):
    arguments, env = json.loads((tmp_path / f"{name}-{rank}.json").read_text())
    own = ("INSTEP_", "PYTHON", "TEST_WARM", "TORCHINDUCTOR")
    variables = {(k, k in PER_RUN or v) for k, v in env.items() if not k.startswith(own)}
    return variables | {tuple(arguments)}


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--standalone --nproc_per 2 --role trainer --max_restart 2", {}),
        ("--nproc-per-node 2 --node-rank 1 --rdzv-id= --master-addr=", {"PET_NPROC_PER_NODE": "3"}),
        ("", {"PET_NPROC_PER_NODE": "2", "PET_STANDALONE": "1", "PET_ROLE": "pod"}),
        ("--nnodes 1:2 --nproc-per-node 2 --tee 0:3 --rdzv-backend c10d --rdzv-conf last_call_timeout=1"
         " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1", {}),
    ],
)  # fmt: skip
def test_ranks_get_the_arguments_and_variables_that_torchrun_gives(jobs, tmp_path, flags, env):
    if "--master-addr=" in flags and torch.__version__ < "2.16":
        pytest.skip("the torchrun of 2.7 and 2.11 refuses an empty address")
    (tmp_path / "show.py").write_text(SHOW)
    arguments = [
        "--",
        "--gpu=${local_rank}",
        "$local_rank.log",
        "$local_ranks",
        "$$local_rank",
        "$",
    ]
    for name, launcher in (("stock", torchrun()), ("ours", ["instep", "run"])):
        jobs.start(*launcher, *flags.split(), "show.py", "--", name, *arguments, env=env).finish()
    for rank in range(2):
        differences = seen(tmp_path, "ours", rank) ^ seen(tmp_path, "stock", rank)
        if "signals_to_handle" not in [action.dest for action in FLAGS]:  # an older torchrun
            differences = {each for each in differences if "SIGNALS_TO_HANDLE" not in each[0]}
        assert not differences, sorted(differences)


def test_kubeflows_variables_make_one_job_of_two_pods(jobs):
    env = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    env |= {"PET_NPROC_PER_NODE": "1", **warm_ranks()}
    script = jobs.script("faults.py:other_dtype")
    pods = [jobs.start("instep", "run", *script, env=env | {"PET_NODE_RANK": n}) for n in "01"]
    assert [pod.finish(70).report["world_size"] for pod in pods] == [2, 2]


def can_hold_link_of(port, holder):
    with contextlib.suppress(OSError), socket.socket() as master:
        master.bind(("127.0.0.1", port))
        holder.bind(("127.0.0.1", port + 1009))
        return True
    return False


@pytest.mark.parametrize("listens", [False, True])
def test_hosts_link_although_an_ephemeral_link_port_is_taken(jobs, listens):
    with socket.socket() as holder:
        # Linux picks no port above 60999 by default, so these stay free until the job starts.
        port = next(port for port in range(61001, 64000) if can_hold_link_of(port, holder))
        if listens:
            holder.listen()
        flags = (
            f"--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}".split()
        )
        script = jobs.script("faults.py:other_dtype")
        hosts = [
            jobs.start("instep", "run", *flags, "--node-rank", n, *script, env=warm_ranks())
            for n in "01"
        ]
        assert [host.finish(70).report["verdict"] for host in hosts] == ["mismatch"] * 2
        assert not any("no link" in host.said for host in hosts)


def test_the_usual_slurm_line_gets_its_verdict(jobs):
    line = (
        f"--nnodes 2 --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    )
    flags = [*line.split(), "--rdzv-id", "7", "--local-addr", "127.0.0.1"]
    hosts = [
        jobs.start("instep", "run", *flags, *jobs.script("faults.py:other_dtype")) for _ in "01"
    ]
    assert [host.finish(70).report["verdict"] for host in hosts] == ["mismatch"] * 2


@pytest.mark.parametrize(
    "flags", ["--standalone --master-port {}", "--rdzv-backend c10d --rdzv-endpoint localhost:{}"]
)
def test_a_port_that_torchrun_would_not_need_may_be_taken(jobs, flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = [*flags.format(port).split(), "--no-python", "printenv", "MASTER_PORT"]
        assert int(jobs.start("instep", "run", *line).finish().out) != port
