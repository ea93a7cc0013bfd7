/* Advises on a rank that has ended, or is about to. */
#include "report/advice/rules.h"

#include <signal.h>

static bool others_raised_the_same(const snapshot *job, int rank) {
    for (int r = 0; r < job->size; r++) {
        const ledger_view *view = job->ranks[r].view;
        if (r != rank && view->raised_ns && view->failure.call.op == OP_NONE &&
            strcmp(view->raised_text, job->ranks[rank].view->raised_text) == 0)
            return true;
    }
    return false;
}

void on_second_init(text *out, report_context *at) {
    const ledger_view *view = state_of(at, &at->odd)->view;
    const call *made = at->odd.call ? at->odd.call : &view->failure.call;
    bool cannot_connect = at->found->kind == FINDING_TRANSPORT
                              ? at->found->reason != REASON_CUT_OFF
                              : strstr(view->raised_text, "connectFullMesh") != NULL;
    if (made->op == OP_INIT && cannot_connect && view_has_met(view))
        text_add(out, "These ranks have connected before, and the store may still hold their old "
                      "addresses. Call init_process_group once, or give each call a new store.");
}

void on_exit_cause(text *out, report_context *at) {
    const rank_state *rank = state_of(at, &at->odd);
    int number = at->odd.rank;
    if (rank->view->raised_ns && others_raised_the_same(at->job, number))
        text_printf(out,
                    "Fix the exception. Several ranks raised it, and rank %d was only the first.",
                    number);
    else if (rank->view->raised_ns)
        text_printf(out, "Fix rank %d's exception, which came before any error on the other ranks.",
                    number);
    else if (rank->out_of_memory)
        text_add(out, "The host or container ran out of memory. Use fewer loader workers or a "
                      "smaller batch, or ask for more memory.");
    else if (rank->signal == SIGKILL)
        text_add(out, "SIGKILL usually comes from the out-of-memory killer or a scheduler's limit. "
                      "Look in dmesg and the scheduler's log.");
    else if (rank->signal == SIGSEGV || rank->signal == SIGABRT || rank->signal == SIGBUS)
        text_printf(out,
                    "Native code crashed in rank %d. Run with PYTHONFAULTHANDLER=1 to see where.",
                    number);
    else if (rank_has_failed(rank))
        text_printf(out, "Look at rank %d's own output, since it failed first.", number);
    else if (!(rank->view->flags & RANK_JOINING))
        text_add(out, "Every rank must reach init_process_group, also one that has no work. "
                      "Or start fewer ranks.");
}

void on_unordered_ends(text *out, report_context *at) {
    if (at->found->reason == REASON_UNSEEN_PEER)
        text_add(out, "Look at the output and reports of the ranks that cannot be observed from "
                      "here. If none of them ended first, check the network.");
    else
        text_add(out, "Look in the launcher's output for the rank that failed first. A launcher "
                      "usually ends the other ranks after that.");
}

void on_early_leave(text *out, report_context *at) {
    if (!at->other.call || !operation_is_collective(at->other.call->op))
        return;
    const char *words = stack_find(at->other.stack, FRAME_TRAINING).words;
    const call *last = view_last_call(state_of(at, &at->odd)->view);
    if (words && last && stack_find(last->site.stack, FRAME_TRAINING).at)
        text_printf(out, "Rank %d has left the training that rank %d is still in. %s", at->odd.rank,
                    at->other.rank, words);
    else
        text_printf(out,
                    "Rank %d finished with fewer calls than the others. Every rank of a group has "
                    "to make each of its collectives.",
                    at->odd.rank);
}

void on_leak(text *out, report_context *at) {
    (void)at;
    text_add(out, "Each group holds sockets and threads. Make the group once, outside forward and "
                  "the training loop, or free it with destroy_process_group(group).");
}
