"""One verdict for several hosts."""

import re
import shutil
import signal
import sys
import time

import pytest
from harness import TORCHRUN, free_port, marked_line
from hosts import SECRET, Hosts


@pytest.fixture
def hosts(jobs):
    made = Hosts(jobs)
    yield made
    made.close()


def assert_same_verdict(nodes, verdict, suspects, code):
    for node in nodes:
        node.finish(code)
        assert (node.report["verdict"], node.report["suspects"]) == (verdict, suspects), node.err
        assert SECRET not in node.err + node.report_path.read_text()


def let_go(nodes):
    for node in nodes:
        (node.folder / "go").touch()


def await_ready(nodes):
    for node in nodes:
        node.await_output("READY")
    time.sleep(1.5)  # long enough for every host to learn of the leader's backups
    return nodes


@pytest.mark.parametrize(
    ("function", "verdict", "suspects"),
    [
        ("other_dtype", "mismatch", [1]),
        ("opposite_groups", "deadlock", [2]),
        ("opens_a_pipe", "stall", [1]),
    ],
)
def test_every_host_gets_the_verdict_with_the_remote_line(hosts, function, verdict, suspects):
    nodes = hosts.run_all(f"faults.py:{function}", *["--timeout", "15"] * (verdict == "stall"))
    assert_same_verdict(nodes, verdict, suspects, 75 if verdict == "stall" else 70)
    assert nodes[0].report == nodes[2].report
    assert nodes[0].line_of(suspects[0]) == marked_line("faults.py", function)
    assert not hosts.are_apart or nodes[0].party(suspects[0])["hosts"] == [f"node{suspects[0]}"]


@pytest.mark.parametrize("lost", [0, 2])
def test_a_killed_host_is_a_transport_fault_on_every_survivor(hosts, lost):
    nodes = await_ready(hosts.run_all("healthy.py:waits_for_a_file", "--timeout", "40"))
    nodes[lost].process.kill()
    nodes.pop(lost).signal_all(signal.SIGKILL)
    let_go(nodes)
    assert_same_verdict(nodes, "transport", [], 75)


def test_a_partition_ends_both_sides_and_a_short_one_nothing(hosts):
    if not hosts.are_apart:
        pytest.skip("needs network namespaces")
    nodes = await_ready(hosts.run_all("healthy.py:is_cut_off_twice", "--timeout", "20"))
    hosts.set_link(2, "down")
    let_go(nodes)
    time.sleep(5)
    hosts.set_link(2, "up")
    for node in nodes:
        node.await_output("SURVIVED")
    hosts.set_link(2, "down")
    for node in nodes:
        (node.folder / "again").touch()
    assert_same_verdict(nodes, "transport", [], 75)


def test_a_backup_leads_when_the_leading_supervisor_is_killed(hosts):
    nodes = await_ready(hosts.run_all("faults.py:differs_when_told"))
    nodes[0].process.kill()
    let_go(nodes)
    assert_same_verdict(nodes[1:], "mismatch", [], 70)
    assert nodes[1].report == nodes[2].report


def test_a_host_that_never_starts_is_absent(hosts):
    nodes = [hosts.run(index, "faults.py:all_asleep", "--timeout", "15") for index in (0, 1)]
    assert_same_verdict(nodes, "absent", [2], 75)


def test_a_wrong_secret_gives_no_link_and_harms_nothing(hosts):
    target = "healthy.py:waits_for_a_file"
    nodes = [
        hosts.run(index, target, env={"INSTEP_SECRET": SECRET + "?" * (index == 1)})
        for index in range(3)
    ]
    nodes[1].await_output("does not accept this one's secret")
    nodes[0].await_output("failed the handshake")
    let_go(nodes)
    assert all("DONE" in node.finish().out and not node.report_path.exists() for node in nodes)


def test_a_restart_on_all_hosts_ends_with_the_same_weights(hosts, jobs):
    target = "healthy.py:trains_with_checkpoints"
    unbroken = re.search(
        r"WEIGHTS [^]]*",
        jobs.unsupervised(target, 3, env={"TORCHELASTIC_RESTART_COUNT": "0"}).finish().out,
    )[0]
    for node in hosts.run_all(target, "--max-restarts", "2", env={"FAIL": "once"}):
        assert unbroken in node.finish().out and node.report["suspects"] == [2]


def test_watch_links_the_hosts_of_an_elastic_torchrun(hosts):
    nodes = []
    for index in range(2):
        address = f"10.77.0.{index + 1}" if hosts.are_apart else "127.0.0.1"
        meeting = [
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            f"{hosts.master}:{hosts.port}",
            "--rdzv-conf",
            f"is_host={int(index == 0)}",
        ]
        launcher = [*TORCHRUN, "--nnodes", "2", "--local-addr", address, *meeting]
        nodes.append(
            hosts.start(
                index,
                "instep",
                "watch",
                "--",
                *launcher,
                *hosts.jobs.script("faults.py:tags_differ"),
            )
        )
    assert_same_verdict(nodes, "deadlock", [], 70)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI")
def test_mpirun_is_watched(jobs):
    mpirun = [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "3",
    ]
    as_rank = ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK exec "$@"', "sh", sys.executable]
    env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = jobs.start(
        "instep", "watch", "--", *mpirun, *as_rank, *jobs.script("faults.py:other_dtype"), env=env
    )
    assert_same_verdict([job], "mismatch", [1], 70)
