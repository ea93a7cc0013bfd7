/* Writes a report's one-sentence summary. */
#include "report/context.h"

#include "report/chain.h"
#include "report/imported.h"
#include "verdict/history.h"
#include "verdict/queues.h"
#include "verdict/threads.h"

#include <stdlib.h>

enum { MAX_NAMED_GROUPS = 3 };

static void say_ranks(text *out, const rank_group *who) {
    text_add_ranks(out, who->ranks, who->count);
}

static void say_suspects(text *out, const finding *found) {
    text_add_ranks(out, found->suspects, found->suspect_count);
}

static const role *role_of(const report_context *self, const rank_group *who) {
    return &self->found->roles[who->ranks[0]];
}

static void say_called(text *out, const report_context *self, const rank_group *who) {
    const call *made = role_of(self, who)->call;
    say_ranks(out, who);
    text_add(out, " called ");
    if (operation_creates_group(made->op))
        say_call(out, view_for_call(self->job, &self->job->ranks[who->ranks[0]], made), made);
    else if (self->found->difference == DIFFER_IN_OPERATION && operation_is_collective(made->op))
        text_add(out, operation_name(made->op));
    else
        text_add_call(out, made);
    say_activity(out, role_of(self, who)->stack);
}

static bool calls_differ(const call *a, const call *b) {
    return call_difference(a, b) || (operation_creates_group(a->op) && a->count != b->count);
}

static void say_mismatch(text *out, const report_context *self) {
    const rank_group *first = &self->groups[0];
    const call *made = role_of(self, first)->call;
    if (!made) {
        text_add(out, "the ranks made different calls");
        return;
    }
    if (self->found->reason == REASON_TWO_THREADS)
        text_add(out, "two threads use one group, and their calls have crossed: ");
    say_called(out, self, first);
    const split_error *splits = &self->found->splits;
    if (self->found->reason == REASON_SPLIT_SIZES) {
        text_clear(out);
        if (splits->sender == NO_PEER)
            text_add(out, "in an all_to_all, a rank sends a size that its peer does not expect");
        else
            text_printf(out,
                        "in an all_to_all, rank %d sends %lld %s bytes than rank %d expects of it",
                        splits->sender, llabs(splits->excess),
                        splits->excess > 0 ? "more" : "fewer", splits->receiver);
    }
    for (size_t i = 1; i < self->group_count; i++) {
        const role *other = role_of(self, &self->groups[i]);
        if (other->call && !other->wait && calls_differ(made, other->call)) {
            text_add(out, " where ");
            say_called(out, self, &self->groups[i]);
            return;
        }
    }
}

static void say_deadlock(text *out, const report_context *self) {
    size_t shown = 0;
    for (size_t i = 0; i < self->group_count; i++) {
        const rank_group *who = &self->groups[i];
        const role *part = role_of(self, who);
        if (!part->call || !part->awaited_count)
            continue;
        if (shown++ == MAX_NAMED_GROUPS) {
            text_add(out, ", and so on round the cycle");
            return;
        }
        text_add(out, shown > 1 ? ", while " : "");
        say_ranks(out, who);
        text_add(out, who->count == 1 ? " waits " : " wait ");
        if (part->call->op == OP_STORE) {
            text_add(out, "on the store");
            continue;
        }
        text_printf(out, "in %s", operation_name(part->call->op));
        say_activity(out, part->stack);
        text_add(out, part->awaits_any ? " for any of " : " for ");
        text_add_ranks(out, part->awaited, part->awaited_count);
    }
}

/* Adds a clause such as ", while ranks 1-2 waited for it in barrier". */
static void say_waiters(text *out, const report_context *self, const char *verb) {
    const rank_group *waiting = first_group_in_call(self, false);
    if (!waiting)
        return;
    text_add(out, ", while ");
    say_ranks(out, waiting);
    text_printf(out, " %s", verb);
    if (self->found->waited_ns) {
        text_add(out, " ");
        text_add_duration(out, seconds_of(self->found->waited_ns));
    }
    const call *made = role_of(self, waiting)->call;
    if (made->op == OP_STORE)
        text_add(out, " on the store");
    else if (made->op != OP_OTHER || self->job->origin != FROM_STACKS)
        text_printf(out, " for %s in %s", self->found->suspect_count == 1 ? "it" : "them",
                    operation_name(made->op));
}

static void say_function(text *out, const call_stack *stack) {
    const char *name = stack->depth ? stack->frames[MAX(stack->user, 0)].function : "";
    if (*name && *name != '<')
        text_printf(out, " in %s", name);
}

/* Begins with the root of the chain, since the rank's own line only shows that it waits. */
static void say_held_up(text *out, const report_context *self, int rank) {
    const rank_state *state = &self->job->ranks[rank];
    const call *unreached = call_held_up_by_gpu(self->job, state);
    chain behind = follow_chain(state);
    text_printf(out, "rank %d ", rank);
    if (unreached) {
        text_printf(out, "issued %s", operation_name(unreached->op));
        say_at(out, unreached->site.stack);
        text_add(out, ", but ");
        say_gpu(out, state->view);
        text_add(out, " has not reached it");
    } else if (self->found->reason == REASON_TIMED_OUT && state->presence == RANK_ENDED) {
        text_add(out, "did not arrive in time");
    } else if (behind.root) {
        text_add(out, behind.is_at_exit ? "cannot exit until its " : "waits for its ");
        say_helper(out, state, behind.root);
        text_add(out, behind.is_at_exit ? " ends, which is " : ", which is ");
        say_thread(out, behind.root);
    } else if (behind.death) {
        text_printf(out, "lost a thread to %s", behind.death->text);
        say_at(out, behind.death->stack);
        text_add(out, " and is now blocked");
        say_at(out, stack_to_show(self, rank));
    } else if (behind.is_at_exit) {
        text_add(out, "has finished its script, but waits for a thread or a child before it exits");
    } else {
        say_state(out, state, true);
        if (rank_main_thread(state) &&
            (!state->view->finishing_ns || stack_to_show(self, rank)->user >= 0)) {
            say_at(out, stack_to_show(self, rank));
            say_activity(out, stack_to_show(self, rank));
        }
    }
}

static void say_whereabouts(text *out, const report_context *self) {
    const rank_group *first = &self->groups[0];
    const rank_state *state = &self->job->ranks[first->ranks[0]];
    const call_stack *stack = stack_to_show(self, first->ranks[0]);
    chain behind = follow_chain(state);
    if (first->count == 1 || behind.root || behind.death || behind.is_at_exit) {
        say_held_up(out, self, first->ranks[0]);
    } else {
        say_ranks(out, first);
        text_add(out, rank_main_thread(state) && !state->view->finishing_ns ? " are " : " ");
        say_state(out, state, false);
        say_at(out, stack);
        say_activity(out, stack);
    }
    if (!behind.root && !behind.death && !behind.is_at_exit && !*activity_of(stack))
        say_function(out, stack);
}

static void say_lost_steps(text *out, const report_context *self, const ledger_view *view) {
    const finding *found = self->found;
    text_add(out, "no optimizer step has been taken for ");
    text_add_duration(out, seconds_of(found->waited_ns));
    if (view->skips > 1)
        text_printf(out, ": the last %u were skipped because the gradients were not finite",
                    view->skips);
    else
        text_printf(out, ", although %s go on",
                    passes_since_step(view) > 1 ? "backward passes" : "collectives");
    if (view->bad_losses > 1 && found->suspect_count) {
        text_add(out, ", and the loss itself is not finite on ");
        say_suspects(out, found);
    } else if (view->bad_losses > 1) {
        text_add(out, ", and the loss itself is not finite");
    }
}

static void say_standstill(text *out, const report_context *self) {
    const finding *found = self->found;
    const ledger_view *view = self->job->ranks[self->groups[0].ranks[0]].view;
    bool any_joined = false, any_ended = false;
    for (int r = 0; r < self->job->size; r++) {
        any_joined |= self->job->ranks[r].view->flags & RANK_JOINING;
        any_ended |= self->job->ranks[r].presence == RANK_ENDED;
    }
    if (found->calls_go_on) {
        say_lost_steps(out, self, view);
        return;
    }
    text_add(out, !any_joined ? "no rank has reached init_process_group, or made progress for "
                  : any_ended ? "other ranks have ended, and the rest have made no progress for "
                  : found->reason == REASON_ALL_IDLE ? "every rank has been idle for "
                                                     : "no rank has made progress for ");
    text_add_duration(out, seconds_of(found->waited_ns));
    text_add(out, self->group_count > 1 && !any_ended ? ": for example, " : ": ");
    say_whereabouts(out, self);
}

static void say_ports(text *out, const report_context *self) {
    text_add(out, "the ranks wait for each other at different ports: ");
    for (size_t i = 0, shown = 0; i < self->group_count; i++) {
        if (!role_of(self, &self->groups[i])->call)
            continue;
        if (shown++ == MAX_NAMED_GROUPS) {
            text_add(out, ", and more");
            return;
        }
        const char *master = self->job->ranks[self->groups[i].ranks[0]].view->master;
        const char *port = strrchr(master, ':');
        text_printf(out, "%s%s", shown > 1 ? ", " : "", port ? port + 1 : master);
    }
}

static void say_stall(text *out, const report_context *self) {
    const finding *found = self->found;
    const rank_group *waiting = first_group_in_call(self, false);
    if (found->reason == REASON_SAME_RANK) {
        int claimed = self->job->ranks[found->suspects[0]].view->rank;
        text_printf(out, "the launcher's ranks %d and %d both try to join as rank %d", claimed,
                    found->suspects[0], claimed);
        say_at(out, found->roles[found->suspects[0]].stack);
        return;
    }
    if (found->reason == REASON_OTHER_PORTS) {
        say_ports(out, self);
        return;
    }
    if (found->suspect_count ? !waiting && nobody_waits(found)
                             : !waiting || found->reason == REASON_NO_PROGRESS) {
        say_standstill(out, self);
        return;
    }
    if (found->suspect_count == 1) {
        say_held_up(out, self, found->suspects[0]);
    } else if (found->suspect_count && self->groups[0].count == found->suspect_count &&
               rank_main_thread(&self->job->ranks[found->suspects[0]])) {
        say_whereabouts(out, self);
    } else if (found->suspect_count) {
        say_suspects(out, found);
        text_add(out, found->kind == FINDING_ABSENT ? " were never seen" : " did not arrive");
    } else {
        say_ranks(out, waiting);
        text_add(out, " waited ");
        text_add_duration(out, seconds_of(found->waited_ns));
        const call *made = role_of(self, waiting)->call;
        text_printf(out, " in %s, and nothing shows which rank is to blame",
                    operation_name(made->op));
        return;
    }
    say_waiters(out, self, "waited");
}

static void say_transport(text *out, const report_context *self) {
    const rank_group *waiting = first_group_in_call(self, false);
    for (int r = 0; self->found->reason == REASON_CUT_OFF && r < self->job->size; r++)
        if (self->job->ranks[r].presence == RANK_CUT_OFF) {
            text_printf(out, "host %s (rank %d) stopped answering", self->job->ranks[r].host, r);
            say_waiters(out, self, "waited");
            return;
        }
    text_printf(out, "every rank issued the same %s, and it has not finished after ",
                waiting ? operation_name(role_of(self, waiting)->call->op) : "call");
    text_add_duration(out, seconds_of(self->found->waited_ns));
}

static void say_leak(text *out, const report_context *self) {
    text_printf(out, "%zu groups were made", self->found->leaked_count);
    say_at(out, self->found->leaked->stack);
    text_add(out, " and never freed");
    for (int r = 0; r < self->job->size; r++)
        if (*self->job->ranks[r].view->exhausted) {
            text_printf(out, ", and rank %d is about to run out of %s", r,
                        self->job->ranks[r].view->exhausted);
            return;
        }
}

static void say_exited(text *out, const report_context *self) {
    if (self->found->reason == REASON_UNSEEN_PEER) {
        text_add(out, "a call lost its connection to a peer, and no rank that can be observed had "
                      "ended before");
        return;
    }
    if (!self->found->suspect_count) {
        text_add(out, "several ranks ended abruptly, and nothing shows which was the first");
        return;
    }
    const rank_state *rank = &self->job->ranks[self->found->suspects[0]];
    say_suspects(out, self->found);
    text_add(out, " ");
    if (self->found->reason == REASON_LEFT_GROUP)
        text_add(out, "destroyed its process group");
    else
        say_state(out, rank, true);
    say_at(out, rank->view->raised_stack);
    say_waiters(out, self, "waited");
}

void say_summary(text *out, const report_context *self) {
    if (is_imported(self->job) && say_imported_summary(out, self))
        return;
    switch (self->found->is_cycle ? FINDING_DEADLOCK : self->found->kind) {
    case FINDING_MISMATCH: say_mismatch(out, self); break;
    case FINDING_DEADLOCK: say_deadlock(out, self); break;
    case FINDING_EXITED: say_exited(out, self); break;
    case FINDING_LEAK: say_leak(out, self); break;
    case FINDING_TRANSPORT: say_transport(out, self); break;
    default: say_stall(out, self); break;
    }
}
