/* Helps a rule to fill in its finding. */
#include "verdict/rule.h"

bool declare(judging *self, finding_kind kind, confidence certainty) {
    finding *found = POOL_NEW(self->memory, finding, 1);
    if (!found)
        return false;
    found->suspects = POOL_NEW(self->memory, int, (size_t)self->job->size);
    found->roles = POOL_NEW(self->memory, role, (size_t)self->job->size);
    if (!found->suspects || !found->roles)
        return false;
    found->kind = kind;
    found->splits = (split_error){NO_PEER, NO_PEER, 0};
    found->confidence = certainty;
    found->exit_code = kind >= FINDING_STALL && !is_advisory(kind) ? EXIT_RETRY : EXIT_JOB_BUG;
    if (self->found)
        self->found->next = found;
    else
        self->first = found;
    self->found = found;
    return true;
}

bool declare_warning(judging *self, finding_kind kind) {
    if (!declare(self, kind, CONFIDENCE_SUSPECTED))
        return false;
    self->found->is_warning = true;
    return true;
}

bool declare_about_numbers(judging *self, finding_kind kind, uint32_t step,
                           const call_stack *stack) {
    bool is_fatal = !self->only_warnings && (self->job->fatal >> kind & 1);
    if (!(is_fatal ? declare(self, kind, CONFIDENCE_PROVED) : declare_warning(self, kind)))
        return false;
    self->only_warnings |= is_fatal;
    self->found->step = step;
    self->found->stack = stack;
    self->found->place = 1; /* one finding of a kind for each job, unless the rule says otherwise */
    return true;
}

void give_event_role(judging *self, int rank, const rank_event *event) {
    self->found->roles[rank] = (role){.event = event, .stack = event->stack};
}

bool others_have_had_time(const judging *self, int64_t since_ns) {
    const snapshot *job = self->job;
    return job->is_over || job->failure_ends_job || job->now_ns - since_ns > 2 * NS_PER_S;
}

void add_suspect(judging *self, int rank) {
    finding *found = self->found;
    if (found->suspect_count < (size_t)self->job->size)
        found->suspects[found->suspect_count++] = rank;
}

void give_role(judging *self, int rank, const wait_view *wait, const wait_node *at) {
    self->found->roles[rank] = (role){.call = &wait->call,
                                      .stack = wait->stack,
                                      .wait = wait,
                                      .awaited = at->missing,
                                      .awaited_count = at->missing_count,
                                      .awaits_any = at->any};
}

void give_waiting_roles(judging *self) {
    const graph *waits = &self->graph;
    for (int r = 0; r < self->job->size; r++) {
        const wait_edge *best = NULL;
        int best_score = 0;
        for (size_t i = waits->first_edge[r]; i < waits->first_edge[r + 1]; i++) {
            const wait_edge *edge = &waits->edges[i];
            int score = edge->presumed ? 0
                                       : 1 + 2 * (waits->nodes[edge->node].missing_count > 0) +
                                             (edge->wait->thread == self->job->ranks[r].process);
            best = score > best_score ? edge : best;
            best_score = MAX(score, best_score);
        }
        if (best && !self->found->roles[r].call)
            give_role(self, r, best->wait, &waits->nodes[best->node]);
    }
}

void note_timing(judging *self, const wait_edge *edge) {
    finding *found = self->found;
    const wait_view *wait = edge->wait;
    found->waited_ns = MAX(found->waited_ns, edge_counted_ns(self->job, edge));
    if (wait->timeout_s <= 0)
        return;
    /* A device's watchdog counts from when the call was issued, not from when the rank blocked. */
    int64_t due = (edge->queued ? wait->call.time_ns : wait->since_ns) + ns_of(wait->timeout_s);
    if (!found->backend_due_ns || due < found->backend_due_ns) {
        found->backend_due_ns = due;
        found->backend_timeout_s = wait->timeout_s;
        found->lacks_deadline = wait->flags & WAIT_NO_DEADLINE;
    }
}
