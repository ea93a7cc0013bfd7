/* Turns findings and the time that they have lasted into decisions. */
#include "policy/policy.h"

#include "verdict/queues.h"
#include "verdict/threads.h"

#include <signal.h>

#define IDLE_NOTICE_S 10.0
#define BUSY_NOTICE_S 60.0
/* A first evaluation is longer than any pause before it, and must not look like a hang. */
#define EVALUATION_NOTICE_S 600.0
#define UNUSUAL_FACTOR 3
/* A wait that outlasts the job's own timeout by at least this long gets a verdict. */
#define OVERDUE_S 10.0
#define FRESH_STACKS_NS (500 * NS_PER_MS)
#define FRESH_PRE_TIMEOUT_NS (5 * NS_PER_S)
#define PRE_TIMEOUT_KEEPS_NS (120 * NS_PER_S)
/* When the job is interrupted, a wait longer than this is reported. */
#define MIN_INTERRUPT_WAIT_NS (2 * NS_PER_S)
#define MIN_INTERRUPT_PAUSE_NS (5 * NS_PER_S)

/* The inputs and the result of one call of policy_decide. */
typedef struct {
    policy *state;
    const policy_settings *settings;
    const snapshot *job;
    const finding *cause;
    decision out;
} deciding;

/* No time counts while the job is stopped, in a debugger or in a long pause. */
void policy_prepare(policy *self, snapshot *job, dump_depth taken) {
    bool any_runs = false, is_traced = false, in_debugger = false;
    for (int r = 0; r < job->size; r++) {
        const rank_state *rank = &job->ranks[r];
        if (rank->presence != RANK_ALIVE)
            continue;
        any_runs |= !rank->stopped;
        is_traced |= rank->traced;
        in_debugger |= taken && rank_is_in_debugger(rank);
        policy_restart_clock(self, MIN(rank->view->paused_until_ns, job->now_ns));
    }
    if (is_traced || !any_runs || in_debugger || self->in_debugger)
        policy_restart_clock(self, job->now_ns);
    if (taken) {
        self->in_debugger = in_debugger;
        self->stacks_ns = job->now_ns;
    }
    job->counted_from_ns = self->counted_from_ns;
    job->excused = self->excused;
}

static bool is_overdue(const finding *found) {
    double limit = found->backend_timeout_s + MAX(OVERDUE_S, found->backend_timeout_s / 10);
    /* A backend's timeout is per message, so a long transfer may rightly outlast it. */
    bool may_be_moving =
        found->kind == FINDING_TRANSPORT && !found->awaited_are_idle && !found->reason;
    return found->backend_due_ns && !found->lacks_deadline && !may_be_moving &&
           seconds_of(MIN(found->waited_ns, found->quiet_ns)) > limit;
}

static bool is_verdict_due(const finding *found, const policy_settings *settings) {
    /* Long work on all ranks is not a wait. */
    bool is_past_timeout = settings->timeout_s > 0 && found->reason != REASON_NO_PROGRESS &&
                           seconds_of(found->waited_ns) >= settings->timeout_s;
    bool is_past_progress_timeout = settings->progress_timeout_s > 0 &&
                                    seconds_of(found->paused_ns) >= settings->progress_timeout_s;
    return !found->is_guess && (is_past_timeout || is_past_progress_timeout || is_overdue(found));
}

/* How long a job may go without progress before that is far longer than it ever has. */
static double unusual_pause_s(const finding *found, const policy_settings *settings) {
    double least_s = found->may_be_evaluating ? EVALUATION_NOTICE_S : BUSY_NOTICE_S;
    if (settings->notice_after_s > 0)
        least_s = settings->notice_after_s;
    else if (settings->timeout_s > 0)
        least_s = MIN(least_s, settings->timeout_s);
    return MAX(least_s, UNUSUAL_FACTOR * seconds_of(found->usual_pause_ns));
}

static bool is_notice_due(const deciding *self, const finding *found) {
    double after_s = self->settings->notice_after_s > 0 ? self->settings->notice_after_s
                     : found->awaited_are_idle          ? IDLE_NOTICE_S
                                                        : BUSY_NOTICE_S;
    if (found->reason == REASON_NO_PROGRESS)
        after_s = unusual_pause_s(found, self->settings);
    bool at_once =
        found->is_warning || (found->confidence == CONFIDENCE_SUSPECTED && found->waited_ns > 0);
    return (at_once || seconds_of(found->waited_ns) >= after_s) &&
           !map_find(&self->state->noticed, found->place);
}

static void give_notice(deciding *self, const finding *found) {
    if (self->out.notice_count < MAX_NOTICES && map_slot(&self->state->noticed, found->place))
        self->out.notices[self->out.notice_count++] = found;
}

/*
 * When the job's own timeout raises, the ranks unwind their stacks or exit. So a pre-timeout report
 * is prepared just before. It is not renewed after torch's watchdog has fired, which frees the
 * devices and lets the ranks run on.
 */
static bool is_pre_timeout_due(const deciding *self) {
    const finding *found = self->cause;
    int64_t now = self->job->now_ns, kept_ns = self->state->pre_timeout_ns;
    int64_t margin_ns = ns_of(MIN(2, found->backend_timeout_s / 3));
    return found->backend_due_ns && now >= found->backend_due_ns - margin_ns &&
           (!kept_ns ||
            (now - kept_ns > FRESH_PRE_TIMEOUT_NS && !a_queued_call_has_timed_out(self->job)));
}

/* Whether the job is failing because of the timeout that the pre-timeout report anticipated. */
static bool pre_timeout_applies(const deciding *self) {
    const snapshot *job = self->job;
    const finding *found = self->cause;
    int64_t kept_ns = self->state->pre_timeout_ns;
    if (kept_ns && self->state->pre_timeout_is_queued && a_queued_call_has_timed_out(job))
        return true;
    if (!kept_ns || job->now_ns - kept_ns > PRE_TIMEOUT_KEEPS_NS)
        return false;
    for (int r = 0; found->reason == REASON_TIMED_OUT && r < job->size; r++)
        if (found->roles[r].wait && found->roles[r].wait->failed_ns)
            return found->roles[r].wait->since_ns <= kept_ns;
    /* A watchdog aborts the rank that waits, without any error passing through Python. */
    int rank = found->kind == FINDING_EXITED && found->suspect_count ? found->suspects[0] : -1;
    return rank >= 0 && found->roles[rank].call && job->ranks[rank].signal == SIGABRT &&
           job->ranks[rank].view->active_ns <= kept_ns;
}

static uint64_t hash_suspects(const finding *found) {
    return hash_bytes(0, found->suspects, found->suspect_count * sizeof *found->suspects);
}

/*
 * A job that its launcher counts as a success gets no verdict, except for what gives wrong
 * results even if the job exits cleanly.
 */
static bool is_forgiven(const deciding *self) {
    return self->settings->launcher_decides_success && self->job->is_over &&
           !self->job->failure_ends_job && !spoils_results(self->cause->kind);
}

static void begin_verdict(deciding *self) {
    if (is_forgiven(self))
        return;
    if (pre_timeout_applies(self)) {
        self->out.verdict = VERDICT_FROM_PRE_TIMEOUT;
        self->state->pre_timeout_ns = 0;
        return;
    }
    self->state->draft.kind = self->cause->kind;
    self->state->draft.suspects = hash_suspects(self->cause);
    self->state->draft.is_proved = finding_is_proved(self->cause);
    self->state->draft.is_all_idle = self->cause->reason == REASON_ALL_IDLE;
    self->out.keep = KEEP_DRAFT;
    self->out.dump = DUMP_FULL;
}

/* Taking full stacks disturbs the job, so the new finding is used only if it matches the draft. */
static void finish_verdict(deciding *self) {
    const finding *found = self->cause;
    policy *state = self->state;
    bool agrees = found && found->kind == state->draft.kind &&
                  hash_suspects(found) == state->draft.suspects &&
                  finding_is_proved(found) >= state->draft.is_proved;
    self->out.verdict = agrees ? VERDICT_FROM_CAUSE : VERDICT_FROM_DRAFT;
    state->draft.kind = FINDING_NONE;
    /* Only full stacks show that an idle rank is asleep in a sync, while its GPU works. */
    for (int r = 0; state->draft.is_all_idle && r < self->job->size; r++)
        if (rank_waits_for_gpu(&self->job->ranks[r])) {
            self->out.verdict = VERDICT_WITHDRAWN;
            policy_restart_clock(state, self->job->now_ns);
        }
}

static bool stacks_are_stale(const deciding *self) {
    return self->job->now_ns - self->state->stacks_ns > FRESH_STACKS_NS;
}

/* Decides what to do about a wait that is not proved to be a fault. */
static void decide_unproved_wait(deciding *self, dump_depth taken) {
    const finding *found = self->cause;
    bool verdict_due = is_verdict_due(found, self->settings) && !is_excused(self->job, found->kind);
    bool notice_due = is_notice_due(self, found), pre_timeout_due = is_pre_timeout_due(self);
    bool proof_wanted = found->is_cycle && found->wants_stacks && stacks_are_stale(self);
    /*
     * Take stacks before deciding. They also reveal a rank at a debugger's prompt, which must not
     * time out.
     */
    if (!taken) {
        if (verdict_due || notice_due || pre_timeout_due || proof_wanted)
            self->out.dump = DUMP_QUIET;
        return;
    }
    if (verdict_due) {
        begin_verdict(self);
        return;
    }
    if (notice_due)
        give_notice(self, found);
    if (pre_timeout_due) {
        self->out.keep = KEEP_PRE_TIMEOUT;
        self->state->pre_timeout_ns = self->job->now_ns;
        self->state->pre_timeout_is_queued = found->reason == REASON_QUEUED;
    }
}

/*
 * Once the job is ending, only findings about numbers are still given, since those matter
 * however it ends. The verdict's own report covers leaks and GPU misuse.
 */
static void give_warnings(deciding *self, const findings *found) {
    bool is_ending = self->out.verdict || self->state->draft.kind || self->job->is_over;
    for (const finding *each = found->first; each; each = each->next)
        if (each->is_warning && (!is_ending || is_advisory(each->kind)) &&
            is_notice_due(self, each))
            give_notice(self, each);
}

decision policy_decide(policy *self, const policy_settings *settings, const snapshot *job,
                       const findings *found, dump_depth taken) {
    const finding *cause = found->cause;
    deciding now = {.state = self, .settings = settings, .job = job, .cause = cause};
    if (self->in_debugger && stacks_are_stale(&now))
        now.out.dump = DUMP_QUIET;
    now.out.is_settling = cause && cause->confidence == CONFIDENCE_SETTLING;
    if (self->draft.kind)
        finish_verdict(&now);
    else if (cause && cause->confidence == CONFIDENCE_PROVED && !is_excused(job, cause->kind))
        begin_verdict(&now);
    else if (cause && cause->confidence < CONFIDENCE_SETTLING)
        decide_unproved_wait(&now, taken);
    give_warnings(&now, found);
    return now.out;
}

void policy_restart_clock(policy *self, int64_t now) {
    self->counted_from_ns = MAX(self->counted_from_ns, now);
}

void policy_excuse(policy *self, finding_kind kind) {
    self->excused |= 1U << kind;
}

bool policy_reports_interrupt(const finding *cause) {
    if (cause && cause->reason == REASON_NO_PROGRESS)
        return cause->waited_ns > MIN_INTERRUPT_PAUSE_NS &&
               cause->waited_ns / UNUSUAL_FACTOR > cause->usual_pause_ns;
    return cause && cause->kind != FINDING_EXITED && cause->waited_ns > MIN_INTERRUPT_WAIT_NS;
}

void policy_free(policy *self) {
    map_free(&self->noticed);
}
