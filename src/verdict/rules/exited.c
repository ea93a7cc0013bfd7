/* Finds which of the ranks that ended or failed is the cause, and which are only its victims. */
#include "verdict/rule.h"

#include "verdict/history.h"
#include "verdict/queues.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define NEVER INT64_MAX
/* A rank that runs this long after an error from the backend has recovered from that error. */
#define RECOVERY_NS (30 * NS_PER_S)
/* The supervisor may notice a rank's death this long after the errors that it causes in peers. */
#define DETECTION_LAG_NS (1000 * NS_PER_MS)
/* An interpreter that is shutting down gets this long to show its exit code. */
#define SHUTDOWN_GRACE_NS (5 * NS_PER_S)

enum { MAX_HOPS = 16 };

static int64_t earliest(int64_t a, int64_t b) {
    return b ? MIN(a, b) : a;
}

static int64_t gone_time(const rank_state *rank) {
    int64_t time = rank->presence == RANK_ENDED ? rank->ended_ns : NEVER;
    return earliest(earliest(time, rank->view->raised_ns), rank->view->finishing_ns);
}

/* Returns the failed wait that this rank has not recovered from, or NULL. */
static const wait_view *fatal_wait(const snapshot *job, int r) {
    const wait_view *failure = &job->ranks[r].view->failure;
    int64_t until = MIN(gone_time(&job->ranks[r]), job->now_ns);
    return failure->call.op != OP_NONE && until - failure->failed_ns < RECOVERY_NS ? failure : NULL;
}

static int64_t trouble_time(const snapshot *job, int r) {
    const wait_view *failure = fatal_wait(job, r);
    return earliest(gone_time(&job->ranks[r]), failure ? failure->failed_ns : 0);
}

static bool has_timed_out(const wait_view *failure) {
    int64_t from = MIN(failure->since_ns, failure->call.time_ns);
    return failure->timeout_s > 0 &&
           seconds_of(failure->failed_ns - from) >= 0.9 * failure->timeout_s;
}

static bool is_missing(const wait_node *at, int rank) {
    return at->missing_count &&
           bsearch(&rank, at->missing, at->missing_count, sizeof rank, compare_ranks);
}

/* Scores how well `peer` explains the victim's failed wait, from 0 (not at all) to 3. */
static int explains(const snapshot *job, int victim, const wait_node *at, int peer) {
    const rank_state *other = &job->ranks[peer];
    const wait_view *failure = &job->ranks[victim].view->failure;
    int64_t time = trouble_time(job, peer);
    if (other->presence < RANK_ALIVE)
        return 0;
    if (fatal_wait(job, peer))
        return time < failure->failed_ns;
    /* The launcher sends SIGTERM to the others once it sees the victim fail. */
    int64_t slack_ns = other->signal == SIGTERM ? DETECTION_LAG_NS / 10 : DETECTION_LAG_NS;
    bool went_first = time != NEVER && time <= failure->failed_ns + slack_ns;
    if (went_first && rank_has_failed(other))
        return 3;
    const sequence_view *group = view_group_of(job->ranks[victim].view, failure->call.sequence);
    const sequence_view *theirs = group ? view_sequence(other->view, group->id) : NULL;
    bool left = theirs && (theirs->flags & SEQUENCE_CLOSED);
    return (went_first || left) && is_missing(at, peer) ? 2 : 0;
}

/*
 * A supervisor that was kept off the CPU notices a death too late for its time to mean anything.
 * But if the error says that a peer has gone, that peer is among the members that ended with no
 * error or exit code on record. Returns how many those are, and sets `*last` to one of them.
 */
static int count_vanished_members(const snapshot *job, int victim, const wait_node *at, int *last) {
    const char *error = job->ranks[victim].view->failure.detail;
    bool peer_has_gone = error && (strstr(error, "Connection closed by peer") ||
                                   strstr(error, "Connection reset by peer"));
    if (!peer_has_gone || !at->members || at->has_unknown)
        return 0;
    int count = 0;
    for (size_t i = 0; i < at->member_count; i++) {
        int peer = at->members[i];
        if (peer < 0 || peer >= job->size)
            continue;
        const rank_state *other = &job->ranks[peer];
        if (other->presence != RANK_ENDED || other->exit_code != EXIT_UNKNOWN ||
            other->view->raised_ns || other->view->finishing_ns || fatal_wait(job, peer))
            continue;
        *last = peer;
        count++;
    }
    return count;
}

/* Whether the error tells of a lost peer, and that peer may be one that cannot be observed. */
static bool may_have_lost_unseen_peer(const snapshot *job, const wait_view *failure,
                                      const wait_node *at) {
    const char *error = failure->detail;
    if (!error || !(strstr(error, "by peer") || strstr(error, "Broken pipe") ||
                    strstr(error, "remote process")))
        return false;
    bool is_listed = at->members && !at->any;
    for (size_t i = 0; i < (is_listed ? at->member_count : (size_t)job->size); i++) {
        int peer = is_listed ? at->members[i] : (int)i;
        if (peer >= 0 && peer < job->size && job->ranks[peer].presence == RANK_UNKNOWN)
            return true;
    }
    return false;
}

static int best_explanation(const snapshot *job, int victim, const wait_node *at) {
    int best = -1, best_score = 0;
    size_t count = at->members ? at->member_count : (size_t)job->size;
    for (size_t i = 0; i < count; i++) {
        int peer = at->members ? at->members[i] : (int)i;
        int score =
            peer == victim || peer < 0 || peer >= job->size ? 0 : explains(job, victim, at, peer);
        if (score > best_score ||
            (score && score == best_score && trouble_time(job, peer) < trouble_time(job, best))) {
            best = peer;
            best_score = score;
        }
    }
    return best;
}

static void give_victim_roles(judging *self, int cause) {
    const call *last = NULL;
    wait_node at = {0};
    for (int r = 0; r < self->job->size; r++) {
        const wait_view *failure = fatal_wait(self->job, r);
        if (!failure || (r == cause && self->job->ranks[r].view->raised_ns))
            continue;
        const call *made = &failure->call;
        if (!last || last->sequence != made->sequence || last->position != made->position)
            wait_node_build(&at, self->job, r, made, self->memory);
        last = made;
        give_role(self, r, failure, &at);
    }
    give_waiting_roles(self);
}

static bool everyone_has_arrived(const judging *self) {
    for (int r = 0; r < self->job->size; r++) {
        const rank_state *rank = &self->job->ranks[r];
        if (rank->presence == RANK_ALIVE && !self->found->roles[r].call && gone_time(rank) == NEVER)
            return false;
    }
    return true;
}

static bool blame_exit(judging *self, int cause, int64_t since_ns) {
    const snapshot *job = self->job;
    const rank_state *rank = &job->ranks[cause];
    if (!declare(self, FINDING_EXITED, CONFIDENCE_PROVED))
        return false;
    finding *found = self->found;
    add_suspect(self, cause);
    give_victim_roles(self, cause);
    bool ended = rank->presence == RANK_ENDED, failed = rank_has_failed(rank);
    if (failed)
        found->exit_code =
            ended && rank->exit_code > 0 && !(rank->view->raised_ns && rank->signal == SIGTERM)
                ? rank->exit_code
                : 1;
    if (!ended && gone_time(rank) == NEVER)
        found->reason = REASON_LEFT_GROUP;
    /* A scheduler's SIGTERM may be on its way to the supervisor too. */
    int64_t grace_ns = !ended && !failed && rank->view->finishing_ns ? SHUTDOWN_GRACE_NS
                       : (ended || failed) && everyone_has_arrived(self) && rank->signal != SIGTERM
                           ? 0
                           : ARRIVAL_NS;
    if (!job->is_over && job->now_ns - since_ns < grace_ns)
        found->confidence = CONFIDENCE_SETTLING;
    found->place = rank->view->raised_stack->place;
    for (int r = 0; r < job->size && !failed; r++)
        if (r != cause && found->roles[r].call) {
            found->desync = find_desync(job, cause, r, found->roles[r].call);
            break;
        }
    return true;
}

static bool came_too_late(const snapshot *job, const rank_state *rank, const wait_view *failure) {
    const call *made = view_call(rank->view, failure->call.sequence, failure->call.position);
    return made &&
           (made->time_ns > failure->failed_ns ||
            is_unreached(job, rank, view_sequence(rank->view, made->sequence), made->position));
}

/* Reports a job whose own timeout raised an error from which it did not recover. */
static bool blame_timeout(judging *self, int victim, const wait_view *failure,
                          const wait_node *at) {
    const snapshot *job = self->job;
    if (!declare(self, FINDING_TRANSPORT, CONFIDENCE_PROVED))
        return false;
    finding *found = self->found;
    found->waited_ns = failure->failed_ns - failure->since_ns;
    for (size_t i = 0; !at->any && i < at->member_count; i++) {
        int peer = at->members[i];
        if (peer < 0 || peer >= job->size ||
            !(is_missing(at, peer) || came_too_late(job, &job->ranks[peer], failure)))
            continue;
        add_suspect(self, peer);
        if (found->kind != FINDING_ABSENT)
            found->kind = job->ranks[peer].presence == RANK_UNSEEN ? FINDING_ABSENT : FINDING_STALL;
    }
    if (!found->suspect_count && (at->any || (at->has_unknown && !at->has_cut_off)))
        found->kind = FINDING_STALL;
    found->reason = !found->suspect_count && at->has_cut_off ? REASON_CUT_OFF : REASON_TIMED_OUT;
    give_role(self, victim, failure, at);
    give_victim_roles(self, -1);
    return true;
}

/*
 * torch's watchdog ends a rank whose queued call has timed out, and no wait fails. This finds the
 * oldest call that the backend's record or a missing peer shows to have been unfinished by then.
 */
static bool blame_watchdog(judging *self, int victim) {
    const rank_state *rank = &self->job->ranks[victim];
    wait_view *oldest = POOL_NEW(self->memory, wait_view, 1);
    wait_node at, oldest_at = {0};
    for (size_t i = 0; oldest && i < rank->view->sequence_count; i++) {
        const sequence_view *sequence = &rank->view->sequences[i];
        if (!(sequence->flags & SEQUENCE_QUEUED) || sequence->timeout_s <= 0)
            continue;
        const call *recorded = oldest_unfinished_call(rank->view, sequence);
        const call *made =
            recorded ? recorded : view_call(rank->view, sequence->id, sequence->issued);
        int64_t due_ns = made ? made->time_ns + ns_of(sequence->timeout_s) : NEVER;
        if (!made || due_ns > gone_time(rank) ||
            (oldest->failed_ns && due_ns >= oldest->failed_ns) ||
            !wait_node_build(&at, self->job, victim, made, self->memory))
            continue;
        bool needs_a_peer = at.missing_count && !at.loose && made->op != OP_SEND;
        if (!needs_a_peer && !(recorded && sequence->queue.time_ns > due_ns - DETECTION_LAG_NS))
            continue;
        *oldest = (wait_view){.call = *made,
                              .stack = made->site.stack,
                              .detail = "the backend's timeout ran out",
                              .since_ns = made->time_ns,
                              .failed_ns = due_ns,
                              .timeout_s = sequence->timeout_s};
        oldest_at = at;
    }
    return oldest && oldest->failed_ns && blame_timeout(self, victim, oldest, &oldest_at);
}

/* Reports a host that both the backend and the other supervisors have lost contact with. */
static bool blame_cut(judging *self) {
    if (!declare(self, FINDING_TRANSPORT, CONFIDENCE_PROVED))
        return false;
    self->found->reason = REASON_CUT_OFF;
    give_victim_roles(self, -1);
    return true;
}

/*
 * The rank that died first cannot be observed, or cannot be told from those that the launcher ended
 * afterwards.
 */
static bool blame_nobody(judging *self) {
    if (!declare(self, FINDING_EXITED, CONFIDENCE_PROVED))
        return false;
    self->found->exit_code = 1;
    give_victim_roles(self, -1);
    return true;
}

/* Follows errors from the backend back to the rank that set them off. */
static bool trace_failure(judging *self, int first) {
    const snapshot *job = self->job;
    int cause = first;
    for (int hop = 0; hop < MAX_HOPS && fatal_wait(job, cause); hop++) {
        const wait_view *failure = fatal_wait(job, cause);
        wait_node at;
        if (!wait_node_build(&at, job, cause, &failure->call, self->memory))
            return false;
        if (has_timed_out(failure))
            return blame_timeout(self, cause, failure, &at);
        int peer = best_explanation(job, cause, &at);
        if (peer < 0 && count_vanished_members(job, cause, &at, &peer) > 1)
            return blame_nobody(self);
        if (peer < 0 && at.has_cut_off)
            return blame_cut(self);
        if (peer < 0) {
            bool is_unseen = may_have_lost_unseen_peer(job, failure, &at);
            bool made =
                is_unseen ? blame_nobody(self) : blame_exit(self, cause, trouble_time(job, first));
            if (made && is_unseen)
                self->found->reason = REASON_UNSEEN_PEER;
            if (made && !job->is_over && job->now_ns - failure->failed_ns < ARRIVAL_NS)
                self->found->confidence = CONFIDENCE_SETTLING;
            return made;
        }
        cause = peer;
    }
    return blame_watchdog(self, cause) || blame_exit(self, cause, trouble_time(job, first));
}

static bool is_gone(const rank_state *rank) {
    return rank->presence == RANK_ENDED || rank_has_failed(rank);
}

/* Returns a rank that is gone and without which this node can never complete, or -1. */
static int gone_rank_at(const snapshot *job, const wait_node *at) {
    int gone = -1;
    bool needs_all_gone = at->any || at->loose;
    for (size_t i = 0; i < at->missing_count; i++) {
        int peer = at->missing[i];
        if (!is_gone(&job->ranks[peer]) && needs_all_gone)
            return -1;
        if (is_gone(&job->ranks[peer]) &&
            (gone < 0 || gone_time(&job->ranks[peer]) < gone_time(&job->ranks[gone])))
            gone = peer;
    }
    return needs_all_gone && at->has_unknown ? -1 : gone;
}

static bool has_dead_member(const snapshot *job, const wait_node *at) {
    for (size_t i = 0; !at->any && i < at->member_count; i++)
        if (at->members[i] >= 0 && at->members[i] < job->size &&
            rank_has_failed(&job->ranks[at->members[i]]))
            return true;
    return false;
}

/*
 * Whether a live rank waits for one that failed. Also sets `*leaver` to a rank that exited cleanly
 * but is still waited for.
 */
static bool failure_is_awaited(judging *self, int *leaver) {
    const snapshot *job = self->job;
    const graph *waits = &self->graph;
    bool *examined = POOL_NEW(self->memory, bool, waits->node_count), awaited = false;
    for (size_t i = 0; examined && i < waits->edge_count; i++) {
        const wait_edge *edge = &waits->edges[i];
        const wait_node *at = &waits->nodes[edge->node];
        if (examined[edge->node] || edge->presumed || !edge_is_settled(job, edge) ||
            edge->wait->call.op == OP_STORE)
            continue;
        examined[edge->node] = true;
        int gone = gone_rank_at(job, at);
        awaited |= has_dead_member(job, at) || (gone >= 0 && rank_has_failed(&job->ranks[gone]));
        /*
         * Allow some time: the backend may raise when a peer exits, and the job may catch that and
         * carry on.
         */
        if (gone >= 0 && !rank_has_failed(&job->ranks[gone]) &&
            job->now_ns - job->ranks[gone].ended_ns >= SETTLE_NS)
            *leaver = gone;
    }
    return awaited;
}

void find_exit(judging *self) {
    const snapshot *job = self->job;
    int first = -1, leaver = -1;
    bool ends_job = job->is_over, has_victim = false;
    for (int r = 0; r < job->size; r++) {
        if (!rank_has_failed(&job->ranks[r]))
            continue;
        ends_job |= job->failure_ends_job && job->ranks[r].presence == RANK_ENDED;
        has_victim |= fatal_wait(job, r) != NULL;
        first = first < 0 || trouble_time(job, r) < trouble_time(job, first) ? r : first;
    }
    bool awaited = failure_is_awaited(self, &leaver);
    if (first >= 0 && (ends_job || has_victim || awaited || a_queued_call_has_timed_out(job)))
        trace_failure(self, first);
    else if (leaver >= 0)
        blame_exit(self, leaver, gone_time(&job->ranks[leaver]));
}
