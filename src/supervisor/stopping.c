/* Chooses which process gets which signal, and when. */
#include "supervisor/stopping.h"

#include <unistd.h>

#define FAULT_GRACE_S 5.0
#define SIGNAL_GRACE_S 30.0
/* A rank that raised this recently may still be printing its traceback or flushing its output. */
#define STILL_PRINTING_NS (1000 * NS_PER_MS)
#define FIRST_RELEASE_NS (250 * NS_PER_MS)
#define NEXT_RELEASE_NS (100 * NS_PER_MS)

static void begin_grace(const supervisor *self, stopper *ending, double usual_s) {
    stopper_begin(ending, self->settings->grace_s >= 0 ? self->settings->grace_s : usual_s);
}

static void stop_rank(supervisor *self, rank_process *rank, stopper *ending, int exit_code,
                      const char *folder) {
    const ledger_view *view = rank->state.view;
    const launcher_ops *ops = self->launcher->ops;
    if (view->flags & RANK_SPARED) {
        rank_process_ask(rank, ASK_RAISE, 0, folder);
        rank->detached_ns = now_ns();
        rank->attempt = NULL;
        return;
    }
    rank->was_stopped = !rank_process_has_begun_exit(rank);
    stopper_add(ending, rank->who);
    if (rank->is_stuck_in_rescue)
        proc_signal(rank->who, SIGKILL);
    if (ops->end_rank && ops->end_rank(rank, exit_code))
        return;
    ending->is_hurried &=
        !view->raised_ns || view->finishing_ns || (view->flags & RANK_HAS_RESCUED);
    if (view->raised_ns && now_ns() - view->raised_ns < STILL_PRINTING_NS)
        process_list_add(&ending->finishing, rank->who);
    else
        proc_deliver(rank->who, SIGTERM);
}

/* A process that connected after `decided_ns` belongs to the launcher's next attempt. */
static bool is_of_next_attempt(const supervisor *self, const job_attempt *of,
                               const rank_process *rank) {
    return self->launcher->ops->after_stop != AFTER_STOP_END && rank->arrived_ns > of->decided_ns;
}

void stop_attempt(supervisor *self, job_attempt *of, const char *folder) {
    stopper *ending = of->owner ? &of->stopper : &self->stopper;
    ending->is_hurried = self->lifecycle.restarts;
    for (const rank_process *who = self->registry.processes; who; who = who->next)
        if (who->state.view->flags & RANK_SPARED)
            rank_process_ask(who, ASK_REMEMBER, 0, folder);
    for (rank_process *rank = self->registry.processes; rank; rank = rank->next)
        if (attempt_includes(&self->registry, of, rank) && rank->state.presence == RANK_ALIVE &&
            !is_of_next_attempt(self, of, rank))
            stop_rank(self, rank, ending, of->verdict.diagnosis.exit_code, folder);
    if (!of->owner && self->launcher->ops->end_children)
        self->launcher->ops->end_children(self->launcher, &self->registry, ending);
    begin_grace(self, ending, FAULT_GRACE_S);
}

static void send_signal(supervisor *self, job_signal sent) {
    const launcher_ops *ops = self->launcher->ops;
    for (const rank_process *rank = self->registry.processes; rank; rank = rank->next) {
        if (rank->state.presence != RANK_ALIVE || (rank->state.view->flags & RANK_SPARED))
            continue;
        if (sent.stopper)
            stopper_add(sent.stopper, rank->who);
        bool gets_it_anyway = (ops->passes_signal_to && ops->passes_signal_to(rank, sent)) ||
                              (sent.from_terminal && getpgid(rank->who.id) == getpgrp());
        if (!gets_it_anyway)
            proc_deliver(rank->who, sent.number);
    }
    if (ops->signal_children)
        ops->signal_children(self->launcher, &self->registry, sent);
}

void signal_job(supervisor *self, int number, bool from_terminal) {
    send_signal(self, (job_signal){number, from_terminal, NULL});
}

void interrupt_job(supervisor *self, int number, bool from_terminal) {
    send_signal(self, (job_signal){number, from_terminal, &self->stopper});
    begin_grace(self, &self->stopper, SIGNAL_GRACE_S);
}

void stop_launcher(supervisor *self, int number, bool again) {
    self->launcher->ops->stop_launcher(self->launcher, (job_signal){number, false, &self->stopper},
                                       again);
    begin_grace(self, &self->stopper, SIGNAL_GRACE_S);
}

void sweep(supervisor *self) {
    process_list all = {0};
    proc_descendants(getpid(), &all);
    for (size_t i = 0; i < all.count; i++) {
        pid_t id = all.items[i].id;
        if (!process_list_has(&self->launcher->helpers, id) &&
            !process_list_has(&self->hooks, getsid(id)))
            process_list_add(&self->stopper.leftovers, all.items[i]);
    }
    process_list_free(&all);
    stopper_begin(&self->stopper, 0);
}

/* Whether the main thread is still in a wait from before the signal, and runs no handler. */
static bool is_stuck(const stopper *ending, const rank_process *rank) {
    const ledger_view *view = rank->state.view;
    for (size_t i = 0; (view->flags & RANK_PYTHON) && i < view->wait_count; i++)
        if (view->waits[i].thread == rank->who.id && view->waits[i].since_ns < ending->began_ns &&
            !(view->waits[i].flags & WAIT_INTERRUPTED))
            return true;
    return false;
}

/*
 * Python runs a signal handler only between calls, so ranks that all wait for each other never run
 * theirs. This kills one rank at a time, the highest first. The others then get an error and can
 * save their work.
 */
static void release_stuck_ranks(supervisor *self, const stopper *ending, int64_t now) {
    const rank_process *highest = NULL;
    for (const rank_process *rank = self->registry.processes; rank; rank = rank->next)
        if (process_list_has(&ending->ranks, rank->who.id) && is_stuck(ending, rank))
            highest = !highest || rank->rank > highest->rank ? rank : highest;
    if (highest && now - ending->began_ns > FIRST_RELEASE_NS &&
        now - self->released_ns > NEXT_RELEASE_NS) {
        proc_signal(highest->who, SIGKILL);
        self->released_ns = now;
    }
}

void advance_stopping(supervisor *self, int64_t now) {
    if (self->stopper.is_active && !stopper_advance(&self->stopper, now) &&
        self->lifecycle.fault_code)
        release_stuck_ranks(self, &self->stopper, now);
    for (job_attempt *of = self->registry.attempts; of; of = of->next)
        if (of->stopper.is_active && !stopper_advance(&of->stopper, now))
            release_stuck_ranks(self, &of->stopper, now);
}
