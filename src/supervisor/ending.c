/* Turns verdicts, signals and the job's own end into the lifecycle's events, and acts on them. */
#include "supervisor/ending.h"

#include "os/console.h"
#include "supervisor/announce.h"
#include "supervisor/event_log.h"
#include "supervisor/judging.h"
#include "supervisor/stopping.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_HELD_RANKS_LISTED = 16 };

#define USAGE_SAMPLE_NS (2 * NS_PER_S)
#define BUSY_CPU_SHARE 0.03

void give_up(supervisor *self, instep_status status) {
    say("%s", instep_last_error());
    self->lifecycle = (lifecycle){.phase = PHASE_DONE,
                                  .exit_code = status == INSTEP_INVALID ? EXIT_USAGE : EXIT_RETRY};
}

void begin_attempt(supervisor *self) {
    launcher *from = self->launcher;
    long attempt = self->restarts.attempt;
    instep_status status = from->ops->start ? from->ops->start(from, attempt) : INSTEP_OK;
    if (status) {
        give_up(self, status);
        return;
    }
    if (from->world_size)
        registry_add_attempt(&self->registry, from->world_size);
    log_event("start", json_pack("{sIsi}", "attempt", (json_int_t)attempt, "job", getpid()));
}

/* Starts the next attempt. It keeps the link, over which other hosts learn of the restart. */
static void restart(supervisor *self) {
    bool was_linked = self->linked != NULL;
    cluster *link = was_linked ? self->linked->cluster : NULL;
    if (was_linked)
        self->linked->cluster = NULL;
    self->linked = NULL;
    self->launcher->ops->finish(self->launcher, END_FOR_RESTART);
    self->has_diverged = false;
    registry_free(&self->registry);
    long attempt = ++self->restarts.attempt;
    say("restarting the job: attempt %ld of %ld", attempt + 1, self->restarts.max_restarts + 1);
    begin_attempt(self);
    if (was_linked && self->registry.attempts) {
        self->linked = self->registry.attempts;
        cluster *unused = self->linked->cluster;
        self->linked->cluster = link;
        cluster_begin_attempt(link, attempt);
        link = unused;
    }
    cluster_free(link);
}

/* Steps the lifecycle and returns its action. The caller must carry out DO_STOP_RANKS. */
static lifecycle_action handle(supervisor *self, lifecycle_event event) {
    phase before = self->lifecycle.phase;
    transition made = lifecycle_step(self->lifecycle, event);
    self->lifecycle = made.next;
    switch (made.action) {
    case DO_REPORT_INTERRUPT:
        for (job_attempt *of = self->registry.attempts; of; of = of->next)
            close_for_interrupt(self, of, event.now);
        break;
    case DO_PASS_ON_SIGNAL:
        interrupt_job(self, made.next.signal, self->signal_is_from_terminal);
        break;
    case DO_KILL_NOW:
        if (before == PHASE_INTERRUPTING)
            interrupt_job(self, made.next.signal, self->signal_is_from_terminal);
        self->stopper.deadline_ns = event.now;
        break;
    case DO_STOP_LAUNCHER: stop_launcher(self, made.next.signal, false); break;
    case DO_STOP_STUCK_LAUNCHER:
        say("the launcher has neither ended nor started new ranks, so it is ended too");
        stop_launcher(self, SIGTERM, true);
        break;
    case DO_SWEEP: sweep(self); break;
    case DO_RESTART: restart(self); break;
    default: break;
    }
    return made.action;
}

void pass_on_signal(supervisor *self, int number, bool from_terminal) {
    bool ends_job = number != SIGUSR1 && number != SIGUSR2;
    if (!ends_job || !self->lifecycle.signal)
        log_event("signal", json_pack("{si}", "number", number));
    if (!ends_job) {
        signal_job(self, number, from_terminal);
        return;
    }
    if (!self->lifecycle.signal)
        self->signal_is_from_terminal = from_terminal;
    handle(self, (lifecycle_event){.kind = ON_SIGNAL, .now = now_ns(), .number = number});
}

static void describe_held_job(const supervisor *self, const job_attempt *of) {
    text ids = {0};
    for (int r = 0; r < MIN(of->size, MAX_HELD_RANKS_LISTED); r++)
        if (of->ranks[r].presence == RANK_ALIVE && of->ranks[r].host == self->host)
            text_printf(&ids, "%srank %d is process %d", ids.length ? ", " : ": ", r,
                        of->ranks[r].process);
    say("holding the job for a debugger%s. End it with Ctrl-C or `kill %d`", text_string(&ids),
        getpid());
    text_free(&ids);
}

/* Returns the folder that has the report, or "". */
static const char *tell_verdict(supervisor *self, const job_attempt *of) {
    bool is_done = of->saver && saver_is_done(of->saver);
    const char *folder = is_done ? saver_folder(of->saver) : "";
    text closing = {0};
    if (is_done && *saver_error(of->saver))
        say("%s", saver_error(of->saver));
    if (*folder)
        text_printf(&closing, "Full report: %s/report.html", folder);
    else if (of->saver && !is_done)
        text_printf(&closing,
                    "The report is not saved yet: the file system of %s is slow to answer.",
                    self->settings->report_folder);
    else
        text_add(&closing, "The report could not be saved.");
    announce_verdict(&of->verdict.diagnosis, text_string(&closing));
    text_free(&closing);
    self->counts[of->verdict.diagnosis.kind]++;
    outlets_add_mark(&self->outlets, of->verdict.diagnosis.report);
    outlets_tell_kubernetes(&self->outlets, of->verdict.diagnosis.report);
    bool is_finding = is_advisory(of->verdict.diagnosis.kind);
    unsigned occasions = HOOK_ON_VERDICT | (is_finding ? HOOK_ON_FINDING : 0);
    if (self->settings->hook && (self->settings->hook_on & occasions))
        start_hook(self->settings->hook, HOOK_ON_VERDICT, of->verdict.diagnosis.report, folder,
                   &self->hooks);
    return folder;
}

static void end_inner_job(supervisor *self, job_attempt *of, const char *folder) {
    say("this report is about a job that rank %d (process %d) started. Only that job's ranks are "
        "ended, and what happens next is up to process %d",
        of->owner_rank, of->owner, of->owner);
    stop_attempt(self, of, folder);
    job_attempt *outer = registry_current(&self->registry);
    if (outer && outer->key)
        return;
    /* The owner has joined no job, and so is a launcher itself. Its failure needs no report. */
    handle(self, (lifecycle_event){.kind = ON_INNER_VERDICT,
                                   .now = now_ns(),
                                   .number = of->verdict.diagnosis.exit_code});
    if (outer && self->launcher->child_count == 1 && !self->settings->max_restarts)
        policy_excuse(&outer->diagnoser.policy, FINDING_EXITED);
}

static void act_on_verdict(supervisor *self, job_attempt *of) {
    const char *folder = tell_verdict(self, of);
    finding_kind kind = of->verdict.diagnosis.kind;
    of->has_had_verdict = true;
    of->has_wrong_results = spoils_results(kind);
    int64_t replaced_ns = attempt_replaced_at(&self->registry, of);
    if (replaced_ns && self->launcher->ops->after_stop == AFTER_STOP_AWAIT_LAUNCHER)
        of->decided_ns = MIN(of->decided_ns, replaced_ns);
    fault_action action = self->settings->on_fault[kind];
    lifecycle_event event = {.kind = action == ON_FAULT_HOLD ? ON_HELD_VERDICT : ON_VERDICT,
                             .now = of->decided_ns,
                             .number = of->verdict.diagnosis.exit_code,
                             .restarts = of->verdict.restarts && self->launcher->world_size,
                             .has_wrong_results = of->has_wrong_results};
    if (action == ON_FAULT_WARN)
        say("the job goes on, as --on-fault says");
    else if (of->owner && action == ON_FAULT_EXIT)
        end_inner_job(self, of, folder);
    else if (!of->owner && handle(self, event) == DO_STOP_RANKS)
        stop_attempt(self, of, folder);
    if (action == ON_FAULT_HOLD)
        describe_held_job(self, of);
    if (event.restarts && cluster_has_lost_store(of->cluster, now_ns()))
        say("host 0, which has the job's store, is gone; the job goes on if instep is started "
            "there again within 5 minutes");
    saver_free(self->late_saver);
    self->late_saver = of->saver;
    of->saver = NULL;
    diagnosis_free(&of->verdict.diagnosis);
    of->verdict = (cluster_result){0};
    of->decided_ns = 0;
}

static bool is_saved_or_overdue(const job_attempt *of, int64_t now) {
    return !of->rescuing_since_ns &&
           (!of->saver || saver_is_done(of->saver) || now - of->saving_since_ns > SAVE_LIMIT_NS);
}

static bool launcher_is_busy(supervisor *self, int64_t now) {
    usage before = self->launcher_usage, after = {.at_ns = now};
    if (self->lifecycle.phase != PHASE_AWAITING_LAUNCHER || now - before.at_ns < USAGE_SAMPLE_NS)
        return false;
    process_list all = {0};
    proc_descendants(getpid(), &all);
    for (size_t i = 0; i < all.count; i++)
        after.family_cpu_ns += proc_cpu_ns(all.items[i].id);
    process_list_free(&all);
    self->launcher_usage = after;
    /* The sum falls when a process ends, which is a sign of life too. */
    return (double)llabs(after.family_cpu_ns - before.family_cpu_ns) >
           BUSY_CPU_SHARE * (double)(now - before.at_ns);
}

/*
 * The exit code is unknown if the rank skipped its exit handlers and its launcher reaped it first.
 * Wrong results must not then pass as a success, so some other sign of failure is needed.
 */
static bool has_failed_of_verdict(const rank_process *who) {
    if (!who->attempt || !who->attempt->has_had_verdict || who->state.presence != RANK_ENDED)
        return false;
    if (who->state.exit_code != EXIT_UNKNOWN || !who->attempt->has_wrong_results)
        return who->state.exit_code != 0;
    const ledger_view *view = who->state.view;
    return who->was_stopped || view->wait_count || view->raised_ns ||
           view->failure.call.op != OP_NONE;
}

static job_facts gather_facts(supervisor *self, int64_t now) {
    const registry *all = &self->registry;
    const job_attempt *current = registry_current(all);
    job_facts facts = {.after_stop = self->launcher->ops->after_stop,
                       .is_stopping = self->stopper.is_active,
                       .has_ended = job_has_ended_here(self, now),
                       .job_exit_code = launcher_exit_code(self->launcher),
                       .launcher_restarts =
                           current && (attempt_flags(all, current) & RANK_RESTARTS),
                       .launcher_is_busy = launcher_is_busy(self, now),
                       .is_judged = true};
    for (const rank_process *who = all->processes; who; who = who->next) {
        facts.has_new_ranks |= who->arrived_ns > self->lifecycle.since_ns;
        facts.has_failed_rank |= has_failed_of_verdict(who);
    }
    for (const job_attempt *of = all->attempts; of; of = of->next) {
        facts.is_stopping |= of->stopper.is_active;
        facts.is_reporting |= of->dump || of->verdict.is_verdict || of->interrupt_report;
        /*
         * Do not wait for an open attempt while a process lives on. If that process cannot be
         * killed, the attempt would never see the job end.
         */
        if (facts.has_ended || of->is_closed)
            facts.is_judged &= cluster_may_leave(of->cluster, of->is_closed, now);
    }
    if (self->lifecycle.phase == PHASE_AWAITING_RESTART && self->linked)
        facts.next_attempt =
            cluster_await_attempt(self->linked->cluster, self->restarts.attempt + 1, now);
    const launcher_ops *ops = self->launcher->ops;
    if (self->lifecycle.phase == PHASE_AWAITING_RESTART &&
        facts.next_attempt == NEXT_ATTEMPT_READY && ops->is_getting_ready &&
        ops->is_getting_ready(self->launcher, now))
        facts.next_attempt = NEXT_ATTEMPT_PENDING;
    return facts;
}

/* This host has come back to a job that went on to a later attempt, or that waits to. */
static void catch_up(supervisor *self, int64_t now) {
    job_attempt *of = self->linked;
    long attempt = of && !of->is_closed && self->lifecycle.phase == PHASE_RUNNING
                       ? cluster_attempt_of_others(of->cluster)
                       : 0;
    if (!of || attempt <= self->restarts.attempt || attempt > self->restarts.max_restarts)
        return;
    say("the other hosts have had a fault, so this one joins them in their next attempt");
    self->restarts.attempt = attempt - 1;
    of->is_closed = true;
    of->decided_ns = now;
    handle(self, (lifecycle_event){
                     .kind = ON_VERDICT, .now = now, .number = EXIT_RETRY, .restarts = true});
    stop_attempt(self, of, "");
}

void advance_lifecycle(supervisor *self, int64_t now) {
    launcher *from = self->launcher;
    for (job_attempt *of = self->registry.attempts; of; of = of->next)
        if (of->verdict.is_verdict && is_saved_or_overdue(of, now))
            act_on_verdict(self, of);
    catch_up(self, now);
    if (self->lifecycle.phase == PHASE_RUNNING && from->ops->update &&
        !from->ops->update(from, &self->registry)) {
        say("the ranks cannot meet without their store, so the job is ended");
        handle(self, (lifecycle_event){.kind = ON_STORE_LOST, .now = now});
    }
    /* Several phases may pass in one turn, but each action gets a turn to take effect. */
    for (bool goes_on = true; goes_on;) {
        advance_stopping(self, now);
        phase before = self->lifecycle.phase;
        lifecycle_event tick = {.kind = ON_TICK, .now = now, .facts = gather_facts(self, now)};
        goes_on = handle(self, tick) == DO_NOTHING && self->lifecycle.phase != before;
    }
}
