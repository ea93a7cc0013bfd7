/* Advises on ranks that are stuck outside any call, and on calls that do not finish. */
#include "report/advice/rules.h"

#include "report/chain.h"
#include "verdict/queues.h"
#include "verdict/threads.h"

/* Names a `while` loop that the thread is in. `who` begins the sentence. */
static void say_loop(text *out, report_context *at, const thread_state *thread, const char *who) {
    const block *loop = while_around(&at->sources, thread->python);
    if (!loop)
        return;
    text_printf(out, "%s is in the loop ", who);
    say_block(out, loop);
    text_add(out, ". Check whether anything can still make it end or yield.");
}

static void on_loader(text *out, report_context *at, const thread_state *worker) {
    if (worker && worker->blocker == BLOCKER_LOCK && stack_find(worker->python, FRAME_FORKED).at &&
        !stack_find_below_user(worker->python, FRAME_HANDOFF).at)
        text_add(out,
                 "The worker was forked, and a lock that another thread held at that moment is "
                 "never released in it. Try multiprocessing_context=\"spawn\".");
    else if (worker)
        say_loop(out, at, worker, "The worker");
    else
        text_add(out, "num_workers=0 runs the dataset's code in the rank itself, where a report "
                      "shows its line.");
}

static bool has_child(const rank_state *rank) {
    for (size_t i = 0; i < rank->thread_count; i++)
        if (rank->threads[i].process != rank->process &&
            !stack_find(rank->threads[i].python, FRAME_HELPER_PROCESS).at)
            return true;
    return false;
}

void on_stuck_rank(text *out, report_context *at) {
    const rank_state *rank = state_of(at, &at->odd);
    const thread_state *main_thread = rank_main_thread(rank);
    chain behind = follow_chain(rank);
    const thread_state *last = behind.root ? behind.root : main_thread;
    frame_match known = stack_find_below_user(last ? last->python : &empty_stack, FRAME_BLOCKED);
    int number = at->odd.rank;
    if (at->found->calls_go_on || (!at->found->suspect_count && !nobody_waits(at->found)))
        return;
    if (rank->stopped)
        text_printf(out, "Something stopped rank %d. `kill -CONT %d` lets it go on.", number,
                    rank->process);
    else if (call_held_up_by_gpu(at->job, rank) || rank_waits_for_gpu(rank))
        text_printf(out,
                    "Work that rank %d queued on its GPU before that line has not ended. Run with "
                    "CUDA_LAUNCH_BLOCKING=1 to see which kernel it is. If it is always the same "
                    "GPU, look for Xid errors in that host's dmesg.",
                    number);
    else if (known.at)
        text_add(out, known.words);
    else if (last && last->blocker == BLOCKER_INPUT)
        text_add(out, "That is a prompt, which nobody answers. Give the answer beforehand, in an "
                      "option or a variable.");
    else if (behind.is_for_loader)
        on_loader(out, at, behind.root);
    else if (behind.death)
        text_add(out, "Fix the thread's exception. A thread that fails should hand its error to "
                      "whoever waits for it.");
    else if (last && stack_find_below_user(last->python, FRAME_PROCESS_QUEUE).at &&
             !has_child(rank))
        text_printf(out,
                    "Rank %d waits on a multiprocessing queue, and has no child process. If a "
                    "child was to fill the queue, it has ended: check its exitcode, and dmesg for "
                    "the out-of-memory killer.",
                    number);
    else if (behind.is_at_exit)
        text_add(out,
                 "Python waits at exit for threads and child processes that are not daemons. Tell "
                 "it to stop before the script ends, or start it with daemon=True.");
    else if (rank->view->finishing_ns && at->other.call)
        text_printf(out, "Rank %d has finished its script with fewer calls than the others.",
                    number);
    else if (behind.root)
        say_loop(out, at, behind.root,
                 behind.root->process == rank->process ? "That thread" : "That process");
    else if (main_thread && main_thread->blocker != BLOCKER_LOCK)
        say_loop(out, at, main_thread,
                 at->groups[0].count > 1 ? "Each of those ranks" : "That rank");
}

void on_lost_steps(text *out, report_context *at) {
    const ledger_view *view = state_of(at, &at->odd)->view;
    if (!at->found->calls_go_on)
        return;
    if (view->bad_losses > 1)
        text_add(
            out,
            "The loss is infinite or NaN before the backward pass, so a lower loss scale cannot "
            "help. Check the inputs, and whether the forward pass exceeds the range of its dtype.");
    else if (view->skips > 1)
        text_add(
            out,
            "torch.autograd.set_detect_anomaly(True) names the operation whose gradient is NaN. "
            "bfloat16 has a wider range than float16.");
}

void on_healthy_pause(text *out, report_context *at) {
    const rank_state *rank = state_of(at, &at->odd);
    chain behind = follow_chain(rank);
    bool is_broken =
        rank->stopped || rank->view->finishing_ns || behind.death ||
        (at->found->calls_go_on && (rank->view->skips > 1 || rank->view->bad_losses > 1));
    if (!is_broken)
        text_add(out, "If the pause is healthy, put the slow part in `with instep.long_pause():`, "
                      "or allow more time.");
}

void on_absent(text *out, report_context *at) {
    if (at->found->reason == REASON_SAME_RANK)
        text_add(
            out,
            "Each process needs a rank of its own in the whole job. That is RANK, not LOCAL_RANK. "
            "init_process_group reads it by itself if it is given no rank.");
    else if (at->found->reason == REASON_OTHER_PORTS)
        text_add(out,
                 "All ranks must use one MASTER_PORT. Choose it once, before the ranks start, and "
                 "leave alone the one that a launcher has set.");
    else
        text_printf(
            out,
            "The job expects %d ranks. Check that the world size is the number of processes "
            "started, and that all have the same MASTER_ADDR and MASTER_PORT.",
            at->job->size);
}

void on_transport(text *out, report_context *at) {
    const call *made = at->odd.call;
    const sequence_view *used =
        made ? view_sequence(state_of(at, &at->odd)->view, made->sequence) : NULL;
    if (at->found->reason == REASON_CUT_OFF)
        text_add(out, "Check that host and its network, then restart the job from a checkpoint.");
    else if (made && operation_creates_group(made->op))
        text_add(out, "All ranks arrived but cannot connect. Check MASTER_ADDR, MASTER_PORT, the "
                      "firewall, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME.");
    else if (used && (used->flags & SEQUENCE_QUEUED))
        text_add(
            out,
            "The calls agree, so look at NCCL, the GPUs and the network. Try NCCL_PROTO=^LL, then "
            "NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and read the output of NCCL_DEBUG=INFO.");
    else if (made && !(made->flags & CALL_SHARED))
        text_add(out,
                 "The calls agree, so look at the network. With Gloo, check GLOO_SOCKET_IFNAME.");
}
