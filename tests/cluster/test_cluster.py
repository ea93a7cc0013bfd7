"""One verdict for several hosts."""

import os
import re
import shutil
import signal
import sys
import time

import pytest
from harness import JOBS, marked_line, shell, torchrun, warm_ranks
from hosts import SECRET, assert_same_verdict
from marks import serves_reductions
from warm import warm_python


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
    nodes = hosts.run_all(f"faults.py:{function}", *["--timeout", "6"] * (verdict == "stall"))
    assert_same_verdict(nodes, verdict, suspects, 75 if verdict == "stall" else 70)
    assert nodes[0].report == nodes[2].report
    assert len({node.report_path.with_suffix(".snapshot").read_bytes() for node in nodes}) == 1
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
    nodes = await_ready(hosts.run_all("healthy.py:is_cut_off_twice", "--timeout", "15"))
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


def test_a_host_whose_py_spy_and_disk_are_slow_is_not_taken_for_lost(hosts, tmp_path):
    """py-spy never answers on host 1, and hosts 0 and 1 need 8 s to save a report."""
    slow = tmp_path / "slow"
    slow.mkdir()
    shutil.copy(shutil.which("instep"), slow)
    (slow / "py-spy").write_text("#!/bin/sh\nexec sleep 5\n")
    (slow / "py-spy").chmod(0o755)
    shell(f"cc -shared -fPIC -o slow/disk.so '{JOBS}/slow_disk.c'", tmp_path)
    env = {"PATH": f"{slow}:{os.environ['PATH']}", "LD_PRELOAD": str(slow / "disk.so")}
    options = ["--timeout", "2", "--on-fault", "stall=warn"]
    nodes = [
        hosts.run(index, "faults.py:holds_the_gil", *options, env=env if index < 2 else {})
        for index in range(3)
    ]
    for node in nodes:
        node.await_output("as --on-fault says")
    assert all(
        (node.report["verdict"], node.report["suspects"]) == ("stall", [1]) for node in nodes
    )
    assert not any("stopped answering" in node.err for node in nodes)


def test_a_host_that_never_starts_is_absent(hosts):
    nodes = [hosts.run(index, "faults.py:all_asleep", "--timeout", "6") for index in (0, 1)]
    assert_same_verdict(nodes, "absent", [2], 75)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_wrong_secret_gives_no_link_and_harms_nothing(hosts, by_name):
    if by_name:
        if not hosts.are_apart:
            pytest.skip("needs network namespaces")
        hosts.master = "node0"
    target = "healthy.py:waits_for_a_file"
    nodes = [
        hosts.run(index, target, env={"INSTEP_SECRET": SECRET + "?" * (index == 1)})
        for index in range(3)
    ]
    nodes[1].await_output("does not accept this one's secret")
    nodes[0].await_output("failed the handshake")
    let_go(nodes)
    assert all("DONE" in node.finish().out and not node.report_path.exists() for node in nodes)


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_a_link_a_rank_that_loses_its_peer_is_no_suspect(hosts, ranks):
    hosts.count = 3 if ranks == 1 else 2
    nodes = []
    for index in range(hosts.count):
        env = {"INSTEP_SECRET": SECRET + "?" * index}
        # A warm rank is not the supervisor's child, so the signal that ends it may go unseen.
        is_warm = index < hosts.count - 1
        nodes.append(hosts.run(index, "faults.py:killed", ranks=ranks, env=env, warm=is_warm))
    assert nodes[-1].finish(137).report["suspects"] == [2]
    for node in nodes[:-1]:
        assert (node.finish(1).report["verdict"], node.report["suspects"]) == ("exited", [])
        assert "ranks that cannot be observed from here" in node.said


def test_a_host_that_is_left_from_an_earlier_job_does_not_end_the_next(hosts):
    hosts.count = 2
    leader, leftover = hosts.run_all("faults.py:other_dtype", "--on-fault", "hold")
    leftover.await_output("holding the job")
    leader.close()
    nodes = await_ready(hosts.run_all("healthy.py:waits_for_a_file"))
    let_go(nodes)
    assert all("DONE" in node.finish().out and "mismatch" not in node.err for node in nodes)


def test_a_failure_that_every_launcher_forgives_is_no_fault(hosts):
    launcher = ["sh", "-c", '"$@"; true', "sh", warm_python()]
    nodes = []
    for index in range(2):
        env = {"RANK": str(index), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        env |= {"MASTER_ADDR": hosts.master, "MASTER_PORT": str(hosts.port)}
        script = hosts.jobs.script("healthy.py:fails_after_its_last_call")
        nodes.append(hosts.start(index, "instep", "watch", "--", *launcher, *script, env=env))
    assert not any(node.finish().report_path.exists() for node in nodes)


def test_a_restart_on_all_hosts_ends_with_the_same_weights(hosts, jobs):
    target = "healthy.py:trains_with_checkpoints"
    unbroken = re.search(
        r"WEIGHTS [^]]*",
        jobs.unsupervised(target, 3, env={"TORCHELASTIC_RESTART_COUNT": "0"}).finish().out,
    )[0]
    for node in hosts.run_all(target, "--max-restarts", "2", env={"FAIL": "once"}, warm=False):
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
        launcher = [*torchrun(), "--nnodes", "2", "--local-addr", address, *meeting]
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


@serves_reductions
def test_collectives_share_memory_on_each_host_and_cross_on_gloo(hosts):
    if not hosts.are_apart:
        pytest.skip("needs network namespaces")
    for node in hosts.run_forked("collectives.py:across_hosts", [2, 1, 2], "--shm"):
        assert "DONE" in node.finish().out and "instep" not in node.err


@pytest.mark.parametrize(
    ("function", "verdict", "suspect", "code"),
    [
        ("other_dtype", "mismatch", 1, 70),
        ("opens_a_pipe", "stall", 1, 75),
        ("dies_between_calls", "exited", 3, 137),
    ],
)
def test_verdicts_hold_when_hosts_share_memory(hosts, function, verdict, suspect, code):
    options = ["--timeout", "6"] * (verdict == "stall")
    nodes = hosts.run_forked(f"faults.py:{function}", [2, 2], *options)
    assert_same_verdict(nodes, verdict, [suspect], code)


def test_a_store_that_is_kept_across_attempts_counts_only_who_shares_memory_now():
    from instep.shm.join import register_member
    from torch.distributed import HashStore

    store = HashStore()
    for attempt in ([True, True, True], [True, True, True], [True, False, True], [True] * 3):
        for index, is_present in enumerate(attempt):
            register_member(store, "roll", index, is_present)
        assert store.add("roll", 0) == sum(attempt)


def test_the_link_works_for_a_name_that_has_only_an_ipv6_address(hosts):
    if not hosts.are_apart or not hosts.add_ipv6_name("master6"):
        pytest.skip("needs network namespaces with IPv6")
    hosts.master = "master6"
    nodes = hosts.run_all("faults.py:other_dtype")
    assert_same_verdict(nodes, "mismatch", [1], 70)
    assert not any("no link" in node.err for node in nodes)


def start_unrelated_service(hosts, index):
    """Holds the link's port on one host, and never answers."""
    address = (f"10.77.0.{index + 1}" if hosts.are_apart else "127.0.0.1", hosts.port + 1009)
    serve = (
        f"import signal, socket; server = socket.create_server({address}); "
        "print('LISTENING', flush=True); signal.pause()"
    )
    hosts.start(index, sys.executable, "-c", serve).await_output("LISTENING")


def test_an_unrelated_service_at_a_names_ipv4_address_does_not_stop_a_link_over_ipv6(hosts):
    if not hosts.are_apart or not hosts.add_ipv6_name("master"):
        pytest.skip("needs network namespaces with IPv6")
    with open(hosts.name_table, "a") as table:
        table.write("10.77.0.3 master\n")
    start_unrelated_service(hosts, 2)
    hosts.master, hosts.count = "master", 2
    nodes = hosts.run_all("faults.py:other_dtype")
    assert [node.finish(70).report["verdict"] for node in nodes] == ["mismatch"] * 2
    assert not any("no link" in node.err for node in nodes)


def test_an_unrelated_service_on_the_links_port_is_named_as_a_possible_cause(hosts):
    start_unrelated_service(hosts, 0)
    hosts.count = 2
    nodes = hosts.run_all("healthy.py:waits_for_a_file", "--link-port", hosts.port + 1009)
    nodes[0].await_output("cannot listen for other hosts")
    nodes[1].await_output("no link")
    let_go(nodes)
    assert all("DONE" in node.finish().out and not node.report_path.exists() for node in nodes)
    assert "may be another program" in nodes[1].said


def test_the_store_of_one_host_answers_at_each_of_its_addresses_and_to_no_other_host(hosts):
    if not hosts.are_apart:
        pytest.skip("needs network namespaces")
    script = hosts.jobs.script("healthy.py:waits_for_a_file")
    launch = ["instep", "run", "--master-port", hosts.port, *script]
    job = hosts.start(0, *launch, env=warm_ranks()).await_output("READY")
    for index, address, code in [(0, "node0", 0), (0, "127.0.1.1", 0), (1, "node0", 1)]:
        connect = f"import socket; socket.create_connection(({address!r}, {hosts.port}), 1)"
        hosts.start(index, sys.executable, "-c", connect).finish(code)
    let_go([job])
    job.finish()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("schedules_on_one_rank", "differs on rank 1, after a step with different learning rates"),
        ("bad_loss", "NaN or infinite on rank 1 at step 7"),
        ("no_sampler", "ranks 0-2 train on the same samples"),
    ],
)
def test_every_host_gets_a_finding(hosts, function, words):
    for node in hosts.run_all(f"wrong_numbers.py:{function}"):
        assert words in node.finish().said and node.err.count("instep: finding") == 1


def test_a_fatal_finding_ends_every_host(hosts):
    nodes = hosts.run_all("wrong_numbers.py:bare_module_for_ever", "--on-fault", "diverged=exit")
    assert_same_verdict(nodes, "diverged", [], 70)
    assert nodes[0].report["step"] == 1
