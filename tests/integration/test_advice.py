"""Every rule of advice speaks where it is true. In every other case here, it must stay silent."""

import re

import pytest
import torch
from harness import free_port, marked_line

RULES = {
    "threads": "a group of its own",
    "dtype": "same dtype on every rank",
    "size": "same size on every rank",
    "operator": "same reduce op",
    "root": "same src or dst",
    "members": "call new_group for every group",
    "splits": "input split",
    "buffer": "receive buffer",
    "models": "models differ",
    "exception": "while handling an exception",
    "hidden": "is a collective",
    "graphs": "graphs differ",
    "backward": "runs a backward pass",
    "skipped": "without its backward pass",
    "guard": "needs every rank of its group",
    "left": "has left",
    "lockstep": "lockstep",
    "break": "stopped early",
    "quit": "exit together",
    "while": "loop's test together",
    "condition": "must come out the same",
    "branches": "different branches",
    "store": "set the key",
    "creation": "new_group waits",
    "group names": "torch names a group",
    "logged names": "Log the same names",
    "progress bar": "progress bar runs on rank 0",
    "generate": "synced_gpus",
    "validation": "training data has the same length",
    "unused": "find_unused_parameters",
    "tensors": "gather different tensors",
    "buffers": "broadcasts the model's buffers",
    "monitor": "the monitored value",
    "no child": "has no child process",
    "unmatched": "before the collective",
    "tags": "different tags",
    "send first": "side send first",
    "receive first": "side receive first",
    "messages": "how many messages",
    "order": "different orders",
    "devices": "kinds of device",
    "stopped": "kill -CONT",
    "gpu": "CUDA_LAUNCH_BLOCKING",
    "fork": "worker was forked",
    "no workers": "num_workers=0",
    "loop": "end or yield",
    "dead thread": "thread's exception",
    "exit": "waits at exit",
    "finished": "with fewer calls",
    "build": "leaves its lock",
    "loss": "loss is infinite",
    "anomaly": "detect_anomaly",
    "pause": "long_pause",
    "handler": "in the `try` of",
    "join": "stands in only",
    "queue": "cancel_join_thread",
    "prompt": "is a prompt",
    "twins": "not LOCAL_RANK",
    "ports": "one MASTER_PORT",
    "absent": "The job expects",
    "transport": "The calls agree|cannot connect|Check that host",
    "failed": "Fix (rank .'s|the) exception|own output|SIGKILL|crashed|out of memory",
    "init": "must reach init_process_group",
    "second init": "old addresses",
    "leak": "holds sockets",
}

# Each case has its function, ranks, verdict, suspects, all the rules that speak, and a pattern that
# the summary or the evidence must have.
CASES = [
    ("periodic_call_comes_early", 3, "mismatch", [0], {"condition"}, "`if index % 10 == 9:`"),
    (
        "returns_early_on_other_ranks",
        3,
        "mismatch",
        [0],
        {"guard"},
        "past `if me != 0: return`",
    ),
    ("guard_that_all_ranks_pass", 3, "mismatch", [1], {"left", "lockstep"}, "stacks part in guard"),
    ("extra_call_passes_for_the_next", 2, "mismatch", [0], {"guard"}, "out of step earlier"),
    ("swallows_an_error_under_lockstep", 2, "mismatch", [1], {"handler"}, ""),
    ("names_a_group_differently", 3, "deadlock", [1], {"group names"}, ""),
    ("returns_before_a_barrier", 2, "mismatch", [], {"condition"}, "past `if is_cached: return`"),
    ("each_makes_only_its_own_group", 4, "mismatch", [], {"members"}, ""),
    ("exits_inside_a_loop", 3, "exited", [2], {"left", "quit"}, ""),
    ("exits_at_once_inside_a_loop", 3, "exited", [2], {"left", "quit"}, ""),
    ("has_fewer_batches_in_each_epoch", 3, "mismatch", [2], {"left", "lockstep"}, ""),
    ("has_fewer_batches_and_ends", 3, "exited", [2], {"left", "lockstep"}, ""),
    ("producer_is_gone", 2, "stall", [1], {"no child", "pause"}, ""),
    ("two_branches", 3, "mismatch", [0], {"branches"}, "the else of `if rank == 0:`"),
    ("sizes_differ_between_branches", 3, "mismatch", [0], {"size"}, ""),
    ("other_lines_with_other_sizes", 3, "mismatch", [2], {"condition"}, ""),
    ("goes_on_after_its_loop", 3, "mismatch", [1], {"left", "while"}, ""),
    ("evaluates_between_two_runs_of_the_loop", 3, "mismatch", [2], {"condition"}, "`if best > 1:`"),
    ("skips_with_buffers", 3, "mismatch", [2], {"skipped"}, r"past `if loss.isnan\(\): continue`"),
    ("models_differ", 3, "exited", [1], {"failed"}, "same shape|appears not to match"),
    ("extra_backward", 3, "mismatch", [1], {"backward"}, ""),
    ("all_handle_an_exception", 3, "mismatch", [1], set(), ""),
    ("logs_from_a_thread", 3, "mismatch", [], {"threads"}, "a thread that runs <lambda>"),
    ("trains_in_a_thread", 3, "mismatch", [1], {"size"}, ""),
    ("groups_in_another_order", 3, "mismatch", [2], {"members"}, ""),
    ("differs_in_its_last_moment", 3, "mismatch", [1], {"dtype"}, ""),
    ("extra_call_on_a_second_group", 3, "deadlock", [2], {"guard"}, ""),
    ("all_send_first", 2, "deadlock", [], {"receive first"}, "which has asked for 0"),
    ("one_message_too_few", 2, "deadlock", [], {"messages"}, "message 6 .* has sent it 5"),
    ("message_without_a_receiver", 3, "deadlock", [1], {"unmatched"}, ""),
    ("group_made_late", 3, "deadlock", [1], {"creation"}, ""),
    ("late_for_its_subgroup", 3, "stall", [1], {"pause"}, ""),
    ("stalls_beyond_a_guard", 2, "stall", [1], {"guard"}, ""),
    ("prefetcher_dies", 2, "stall", [1], {"dead thread"}, "KeyError: 'label' at @prefetcher"),
    ("thread_died_long_ago", 2, "stall", [1], {"pause"}, "is asleep.* died of KeyError"),
    ("joins_a_thread", 2, "stall", [1], {"loop", "pause"}, "its thread 'uploader', which is"),
    ("waits_for_a_program", 2, "stall", [1], {"pause"}, r"child process \d+ \(sleep\)"),
    ("child_blocks_exit", 2, "stall", [0], {"exit"}, "cannot exit until its child .* at @track"),
    ("worker_has_no_data", 2, "stall", [1], {"loop", "pause"}, "worker .* busy on the CPU"),
    ("worker_inherits_a_lock", 2, "stall", [1], {"fork", "pause"}, "worker .* on a lock"),
    ("waits_for_all_futures", 3, "stall", [1], {"pause"}, "for it in all_reduce"),
    ("polls_its_call", 2, "stall", [1], {"pause"}, "for it in all_reduce"),
    ("static_graph_waits", 2, "stall", [1], {"pause"}, "for it in all_reduce"),
    ("waits_for_several_keys", 3, "stall", [1], {"store"}, "on the store"),
    ("swallows_an_error_before_its_call", 2, "mismatch", [1], {"handler"}, ""),
    ("join_misses_a_call", 3, "mismatch", [1], {"join", "lockstep"}, "^(?!.*out of step)"),
    ("skips_a_call_like_the_next", 3, "mismatch", [2], {"condition"}, r"`if index \* rank != 6:`"),
    (
        "joins_before_it_reads",
        2,
        "stall",
        [1],
        {"queue", "pause"},
        "flushing a multiprocessing.Queue",
    ),
    ("asks_a_question", 2, "stall", [1], {"prompt", "pause"}, "waiting for standard input"),
    ("raw_port_of_its_own", 3, "absent", [2], {"ports"}, "different ports"),
    ("raw_ports_of_their_own", 2, "absent", [], {"ports"}, r"ports: \d+, \d+"),
]


def speaking_rules(report):
    advice = " ".join(report["advice"])
    return {name for name, pattern in RULES.items() if re.search(pattern, advice)}


@pytest.mark.parametrize(
    ("function", "ranks", "verdict", "suspects", "rules", "pattern"),
    CASES,
    ids=[case[0] for case in CASES],
)
def test_advice(jobs, function, ranks, verdict, suspects, rules, pattern):
    ports = {name: str(free_port()) for name in ("SPARE_PORT", "PORT_0", "PORT_1")}
    timeout = ["--timeout", "3"] * (verdict in ("stall", "absent"))
    job = jobs.forked(f"explained.py:{function}", ranks, *timeout, env=ports).finish(None)
    report = job.report
    assert (report["verdict"], report["suspects"]) == (verdict, suspects), job.err
    assert job.code and len(list(job.report_path.parent.glob("*.json"))) == 1
    assert speaking_rules(report) == rules, job.err
    pattern = re.sub(
        r"@(\w+)", lambda m: f"explained.py:{marked_line('explained.py', m[1])}", pattern
    )
    assert re.search(pattern, " ".join([report["summary"], *report["evidence"]])), job.err


@pytest.mark.parametrize(
    ("function", "rules", "words"),
    [
        ("raw_logs_one_more_name", {"logged names"}, "Lightning reducing logged values"),
        ("raw_progress_bar_reduces_first", {"progress bar"}, "rank 0 (suspect)"),
        ("raw_validates_early", {"validation"}, "rank 0 (suspect)"),
        ("raw_stops_early_under_accelerate", {"left", "break"}, "rank 1 (suspect)"),
        ("raw_monitors_a_value_of_its_own", {"monitor"}, "has gone on"),
        ("registers_a_buffer_late", {"buffers"}, "rank 1 (suspect)"),
        ("leaves_a_parameter_unused", {"unused"}, "rank 1 (suspect)"),
        ("gathers_in_another_order", {"tensors"}, "does not settle"),
        ("raw_saves_on_rank_0", {"hidden", "guard"}, "`if trainer.is_global_zero:`"),
        ("generates_fewer_tokens", {"generate"}, "Rank 1 has gone on"),
    ],
)
def test_advice_inside_libraries(jobs, function, rules, words):
    if function == "generates_fewer_tokens" and torch.__version__ < "2.8":
        pytest.skip("this torch keeps the root's weights gathered, so the job does not hang")
    job = jobs.run(f"explained_in_libraries.py:{function}", 2).finish(70)
    assert speaking_rules(job.report) == rules and words in job.said, job.err


def test_two_ranks_that_join_under_one_number_get_one_report(jobs):
    job = jobs.run("explained.py:raw_local_rank_as_rank", 3, "--timeout", "6").finish(75)
    assert "ranks 0 and 2 both try to join as rank 0" in job.report["summary"]
    assert job.report["suspects"] == [2] and speaking_rules(job.report) == {"twins"}
    assert job.err.count("instep: absent") == 1


def test_joining_again_through_torchruns_store_is_explained(jobs):
    job = jobs.torchrun("explained.py:raw_joins_again", 2, "--timeout", "5").finish(None)
    assert job.code and speaking_rules(job.report) == {"second init"}, job.err
