/* Sorts rank processes into attempts. */
#include "supervisor/registry.h"

#include <stdlib.h>
#include <unistd.h>

#define LATECOMER_NS (10 * NS_PER_S)

static bool is_joining(const rank_process *who) {
    return (who->state.view->flags & RANK_JOINING) && who->state.view->rank >= 0;
}

static bool resize(job_attempt *of, int size) {
    rank_state *ranks =
        size > of->size ? realloc(of->ranks, (size_t)size * sizeof *ranks) : of->ranks;
    if (!ranks)
        return false;
    of->ranks = ranks;
    of->size = of->key ? MAX(size, of->size) : size;
    return true;
}

job_attempt *registry_add_attempt(registry *self, int size) {
    job_attempt *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->cluster = cluster_new(self->host);
    if (!made->cluster || !resize(made, size)) {
        cluster_free(made->cluster);
        free(made);
        return NULL;
    }
    made->is_spread = self->spans_hosts;
    made->began_ns = now_ns();
    made->next = self->attempts;
    self->attempts = made;
    return made;
}

job_attempt *registry_current(const registry *self) {
    job_attempt *of = self->attempts;
    while (of && of->owner)
        of = of->next;
    return of;
}

job_attempt *registry_main_job(const registry *self) {
    job_attempt *current = registry_current(self);
    return current && current->key ? current : self->attempts;
}

/* A script that a launcher started as a rank may leave that part to a process of its own. */
static bool is_of_same_job(const rank_process *ancestor, const ledger_view *view) {
    const ledger_view *theirs = ancestor->state.view;
    return theirs->job_key == view->job_key ||
           (!is_joining(ancestor) && theirs->rank == view->rank &&
            theirs->world_size == view->world_size);
}

/* Returns the nearest ancestor that is a rank of another job, or NULL. */
static const rank_process *find_owner(const registry *self, const rank_process *newcomer) {
    process_info info = {.parent = newcomer->who.id};
    while (info.parent > 1 && info.parent != getpid() && proc_info(info.parent, 0, &info)) {
        const rank_process *ancestor = registry_find(self, info.parent);
        if (ancestor && ancestor->state.view->rank >= 0 &&
            !is_of_same_job(ancestor, newcomer->state.view))
            return ancestor;
    }
    return NULL;
}

static bool descends_from(const rank_process *who, pid_t ancestor) {
    process_info info = {.parent = who->who.id};
    while (info.parent > 1 && proc_info(info.parent, 0, &info))
        if (info.parent == ancestor)
            return true;
    return false;
}

/*
 * A stray waits for its peers at another address than the rest of its attempt. It is counted with
 * them, so that the mistake gets one report, but only for as long as it fits nowhere else.
 */
static bool is_stray(const rank_process *who) {
    return who->attempt && who->attempt->key != who->key;
}

/*
 * One rank of an inner job can have its owner's rank and world size, and so pass for a process that
 * took the owner's part. A second rank under the same owner shows that it did not.
 */
static job_attempt *split_off_if_inner(registry *self, job_attempt *of, const rank_process *owner) {
    for (const rank_process *who = self->processes; who; who = who->next)
        if (who->attempt == of && !is_stray(who) && !descends_from(who, owner->who.id))
            return of;
    job_attempt *inner = registry_add_attempt(self, of->size);
    if (!inner)
        return of;
    for (rank_process *who = self->processes; who; who = who->next)
        who->attempt = who->attempt == of && !is_stray(who) ? inner : who->attempt;
    of->key = 0;
    return inner;
}

bool attempt_has_life(const registry *self, const job_attempt *of) {
    for (const rank_process *who = self->processes; who; who = who->next)
        if (who->attempt == of && who->state.presence == RANK_ALIVE)
            return true;
    return false;
}

int64_t attempt_replaced_at(const registry *self, const job_attempt *of) {
    if (attempt_has_life(self, of))
        return 0;
    int64_t ended_ns = 0;
    for (const rank_process *old = self->processes; old; old = old->next)
        ended_ns = old->attempt == of ? MAX(ended_ns, old->state.ended_ns) : ended_ns;
    /* A process with a rank that nobody had may be one of this attempt that started late. */
    for (const rank_process *who = self->processes; who; who = who->next) {
        if (who->attempt == of || who->arrived_ns <= ended_ns)
            continue;
        for (const rank_process *old = self->processes; old; old = old->next)
            if (old->attempt == of && old->rank == who->state.view->rank)
                return ended_ns;
    }
    return 0;
}

static bool has_launched_rank(const rank_process *who) {
    return who->launched_size == who->state.view->world_size && !view_has_met(who->state.view);
}

/* Whether a launcher started the two as different ranks, and they try to join as the same one. */
static bool are_twins(const rank_process *a, const rank_process *b) {
    return has_launched_rank(a) && has_launched_rank(b) && a->launched_rank != b->launched_rank;
}

static bool has_room_for(const registry *self, const job_attempt *of,
                         const rank_process *newcomer) {
    const ledger_view *view = newcomer->state.view;
    if (of->is_closed || of->is_provisional || (of->key && of->key != view->job_key))
        return false;
    /* A process that began after all of an attempt's ranks had ended belongs to a later attempt. */
    bool overlaps = !of->key;
    for (const rank_process *who = self->processes; who; who = who->next) {
        if (who->attempt == of && who->rank == view->rank && !is_stray(who) &&
            !are_twins(who, newcomer))
            return false;
        overlaps |= who->attempt == of && (who->state.presence == RANK_ALIVE ||
                                           who->state.ended_ns >= newcomer->arrived_ns);
    }
    return overlaps;
}

static bool may_stray_into(const registry *self, const job_attempt *of, const rank_process *stray) {
    const ledger_view *view = stray->state.view;
    if (of->owner || !of->key || of->size != view->world_size || view_has_met(view))
        return false;
    for (const rank_process *who = self->processes; who; who = who->next) {
        bool is_rival =
            who->attempt == of && (who->rank == view->rank || view_has_met(who->state.view));
        bool offers_a_home =
            who->attempt && who->attempt->key == view->job_key && !who->attempt->is_closed;
        if (who != stray && (is_rival || offers_a_home))
            return false;
    }
    return true;
}

static job_attempt *attempt_for_stray(const registry *self, const rank_process *stray) {
    for (job_attempt *of = self->attempts; of; of = of->next)
        if (!of->is_closed && may_stray_into(self, of, stray) && attempt_has_life(self, of))
            return of;
    return NULL;
}

static bool has_joined_since(const ledger_view *view, int64_t time_ns) {
    for (size_t i = view->call_count; i-- && view->calls[i].time_ns > time_ns;)
        if (view->calls[i].op == OP_INIT)
            return true;
    return false;
}

void registry_assign(registry *self, rank_process *newcomer) {
    const ledger_view *view = newcomer->state.view;
    job_attempt *of = newcomer->attempt;
    if (!is_joining(newcomer) && view->rank >= 0) {
        newcomer->launched_rank = view->rank;
        newcomer->launched_size = view->world_size;
    }
    if (is_stray(newcomer) && !of->is_closed && !may_stray_into(self, of, newcomer))
        newcomer->attempt = of = NULL;
    if (of &&
        (!is_joining(newcomer) || newcomer->key != view->job_key || newcomer->rank != view->rank)) {
        of->has_departed_rank = true;
        newcomer->attempt = of = NULL;
    }
    if (!is_joining(newcomer) ||
        (newcomer->detached_ns && !has_joined_since(view, newcomer->detached_ns)))
        return;
    /* A helper process with a world size of 1 waits for nobody, and must not displace the job. */
    const job_attempt *current = registry_current(self);
    if (!of && view->world_size == 1 && current && attempt_has_life(self, current))
        return;
    bool is_new = !of;
    const rank_process *owner = is_new ? find_owner(self, newcomer) : NULL;
    for (job_attempt *other = self->attempts; other && !of; other = other->next)
        of = has_room_for(self, other, newcomer) && (other->key || !owner) ? other : NULL;
    if (of && owner && !of->owner)
        of = split_off_if_inner(self, of, owner);
    of = of || owner ? of : attempt_for_stray(self, newcomer);
    of = of ? of : registry_add_attempt(self, MAX(view->world_size, view->rank + 1));
    if (of && resize(of, MAX(view->world_size, view->rank + 1))) {
        if (owner && !of->key) {
            of->owner = owner->who.id;
            of->owner_rank = owner->state.view->rank;
            of->is_spread = false; /* what the launcher knows of hosts is about its own job */
        } else if (is_new && !owner && of->owner && !descends_from(newcomer, of->owner)) {
            of->owner = 0; /* the supposed owner is one of the ranks, as with Lightning */
            of->is_spread |= self->spans_hosts;
        }
        of->key = of->key ? of->key : view->job_key;
        newcomer->key = view->job_key;
        of->began_ns = MIN(of->began_ns, newcomer->arrived_ns);
        newcomer->attempt = of;
        newcomer->rank = view->rank;
        newcomer->detached_ns = 0;
    }
}

/* Whether a launcher started the process as a rank, and it has yet to reach init_process_group. */
static bool is_pending(const rank_process *who, const job_attempt *of) {
    const ledger_view *view = who->state.view;
    return !who->attempt && !is_joining(who) && view->rank >= 0 && view->rank < of->size &&
           (who->state.presence == RANK_ALIVE || who->state.ended_ns >= of->began_ns);
}

void registry_watch_early_ranks(registry *self, int64_t now) {
    const rank_process *pending = NULL;
    for (const rank_process *who = self->processes; who; who = who->next)
        if (who->state.presence == RANK_ALIVE && !is_joining(who) && who->state.view->rank >= 0 &&
            now - who->arrived_ns > MIN_PAUSE_NS)
            pending = who;
    job_attempt *current = registry_current(self);
    for (job_attempt *of = self->attempts; of; of = of->next)
        if (of->is_provisional && (of != current || !pending) && !of->verdict.is_verdict) {
            registry_drop_attempt(self, of);
            return;
        }
    if (!pending || (current && (!current->is_closed || current->is_provisional ||
                                 attempt_has_life(self, current))))
        return;
    current = registry_add_attempt(self, pending->state.view->world_size);
    if (current) {
        current->is_provisional = true;
        policy_excuse(&current->diagnoser.policy,
                      FINDING_EXITED); /* nobody needs these ranks yet */
    }
}

bool attempt_includes(const registry *self, const job_attempt *of, const rank_process *who) {
    return who->attempt == of || (of == registry_current(self) && is_pending(who, of));
}

uint32_t attempt_flags(const registry *self, const job_attempt *of) {
    uint32_t flags = 0;
    for (const rank_process *who = self->processes; who; who = who->next)
        flags |= who->attempt == of ? who->state.view->flags : 0;
    return flags;
}

/*
 * Ranks that were started by hand do not say whether the job spans hosts. It does if the local
 * ranks finished their rendezvous although some ranks are not here. It may also if the missing
 * ranks are long overdue, and then only opening a link can tell.
 */
void attempt_look_for_hosts(const registry *self, job_attempt *of, int64_t now) {
    uint32_t flags = attempt_flags(self, of);
    int here = 0;
    bool have_met = true;
    for (const rank_process *who = self->processes; who && (flags & RANK_HOSTS_UNTOLD);
         who = who->next) {
        here += attempt_includes(self, of, who);
        have_met &= who->attempt != of || view_has_met(who->state.view);
    }
    bool lacks_ranks = here && here < of->size && !of->has_departed_rank;
    of->is_spread |= (flags & RANK_OTHER_HOSTS) ||
                     (lacks_ranks && (have_met || now - of->began_ns > LATECOMER_NS));
}

snapshot attempt_snapshot(const registry *self, job_attempt *of, int64_t now) {
    static ledger_view nothing;
    nothing = empty_view();

    snapshot job = {.now_ns = now, .ranks = of->ranks, .size = of->size};
    bool may_be_elsewhere = of->has_departed_rank || of->is_spread;
    for (int r = 0; r < of->size; r++)
        of->ranks[r] = (rank_state){.presence = may_be_elsewhere ? RANK_UNKNOWN : RANK_UNSEEN,
                                    .view = &nothing,
                                    .host = ""};
    /* Until the ranks have met, the numbers that they give themselves may be wrong. */
    bool goes_by_launcher = true;
    for (const rank_process *who = self->processes; who && goes_by_launcher; who = who->next)
        goes_by_launcher =
            who->attempt != of || (has_launched_rank(who) && who->launched_rank < of->size);
    for (const rank_process *who = self->processes; who; who = who->next)
        if (who->attempt == of)
            of->ranks[goes_by_launcher ? who->launched_rank : who->rank] = who->state;
    /* Of several pending processes that claim one rank, the newest live one wins. */
    for (int wants_live = 1; wants_live >= 0; wants_live--)
        for (const rank_process *who = self->processes; who; who = who->next)
            if (!who->attempt && attempt_includes(self, of, who) &&
                (who->state.presence == RANK_ALIVE) == wants_live &&
                of->ranks[who->state.view->rank].presence < RANK_ALIVE)
                of->ranks[who->state.view->rank] = who->state;
    return job;
}

rank_process *registry_find(const registry *self, pid_t id) {
    for (rank_process *who = self->processes; who; who = who->next)
        if (who->who.id == id && who->state.presence == RANK_ALIVE)
            return who;
    return NULL;
}

static bool is_superseded(const registry *self, const rank_process *old) {
    for (const rank_process *who = self->processes; who != old; who = who->next)
        if (who->state.view->rank == old->state.view->rank)
            return true;
    return false;
}

void registry_tidy(registry *self) {
    for (rank_process **link = &self->processes, *who; (who = *link);) {
        bool may_matter =
            who->attempt || who->state.presence == RANK_ALIVE ||
            (!is_joining(who) && who->state.view->rank >= 0 && !is_superseded(self, who));
        if (may_matter) {
            link = &who->next;
        } else {
            *link = who->next;
            rank_process_free(who);
        }
    }
}

void registry_drop_attempt(registry *self, job_attempt *gone) {
    for (rank_process *who = self->processes; who; who = who->next)
        who->attempt = who->attempt == gone ? NULL : who->attempt;
    job_attempt **link = &self->attempts;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    cluster_free(gone->cluster);
    diagnoser_free(&gone->diagnoser);
    stack_dump_free(gone->dump);
    diagnosis_free(&gone->verdict.diagnosis);
    saver_free(gone->saver);
    stopper_reset(&gone->stopper);
    free(gone->ranks);
    free(gone);
    registry_tidy(self);
}

void registry_free(registry *self) {
    while (self->attempts)
        registry_drop_attempt(self, self->attempts);
    for (rank_process *who; (who = self->processes);) {
        self->processes = who->next;
        rank_process_free(who);
    }
}
