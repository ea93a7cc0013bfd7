/* Implements the transitions of the lifecycle's state machine. */
#include "supervisor/lifecycle.h"

#include <signal.h>

/* A launcher that is idle for this long after a fault is itself stuck. */
#define LAUNCHER_NS (60 * NS_PER_S)
/* One Ctrl-C can arrive twice: from the terminal, and passed on by a parent. */
#define SAME_KEYPRESS_NS (250 * NS_PER_MS)

static transition go(lifecycle state, phase next, lifecycle_action action) {
    state.phase = next;
    return (transition){state, action};
}

static transition stay(lifecycle state) {
    return (transition){state, DO_NOTHING};
}

static transition on_verdict(lifecycle state, const lifecycle_event *event) {
    if (state.signal && state.phase != PHASE_INTERRUPTING)
        return stay(state);
    state.fault_code = event->number;
    state.is_unnoticed = event->has_wrong_results;
    if (event->kind == ON_HELD_VERDICT)
        return go(state, state.phase == PHASE_RUNNING ? PHASE_HOLDING : state.phase, DO_NOTHING);
    if (state.signal)
        return go(state, PHASE_INTERRUPTING, DO_STOP_RANKS);
    state.restarts = event->restarts;
    state.since_ns = event->now;
    return go(state, PHASE_STOPPING_RANKS, DO_STOP_RANKS);
}

static transition interrupt(lifecycle state, int number, int64_t now) {
    state.signal = number;
    state.restarts = false;
    state.since_ns = now;
    return go(state, PHASE_INTERRUPTING, DO_REPORT_INTERRUPT);
}

static transition on_signal(lifecycle state, const lifecycle_event *event) {
    if (!state.signal)
        return interrupt(state, event->number, event->now);
    if (event->number != SIGINT || event->now - state.since_ns <= SAME_KEYPRESS_NS)
        return stay(state);
    /* A second Ctrl-C does not wait, not even for a report. */
    return go(state, state.phase == PHASE_INTERRUPTING ? PHASE_STOPPING_RANKS : state.phase,
              DO_KILL_NOW);
}

static transition on_store_lost(lifecycle state, const lifecycle_event *event) {
    if (state.phase != PHASE_RUNNING)
        return stay(state);
    state.fault_code = EXIT_RETRY;
    return interrupt(state, SIGTERM, event->now);
}

static transition on_inner_verdict(lifecycle state, const lifecycle_event *event) {
    state.inner_code = event->number;
    state.inner_ns = event->now;
    return stay(state);
}

static transition after_ranks_stopped(lifecycle state, const job_facts *facts) {
    /* A mismatch that every rank came through gave wrong numbers, of which no launcher knows. */
    state.launcher_decides =
        facts->after_stop == AFTER_STOP_AWAIT_LAUNCHER && !state.signal && facts->has_failed_rank;
    if (facts->after_stop == AFTER_STOP_AWAIT_LAUNCHER && !state.signal)
        return go(state, PHASE_AWAITING_LAUNCHER, DO_NOTHING);
    if (facts->after_stop == AFTER_STOP_AWAIT_LAUNCHER && !facts->has_ended)
        return go(state, PHASE_STOPPING_LAUNCHER, DO_STOP_LAUNCHER);
    return go(state, PHASE_CONCLUDING, DO_NOTHING);
}

/* New ranks make up for a failure, but not for wrong results that their launcher never saw. */
static transition go_on_with_new_ranks(lifecycle state) {
    int code = state.is_unnoticed ? state.fault_code : state.unnoticed_code;
    return stay((lifecycle){.phase = PHASE_RUNNING, .unnoticed_code = code});
}

static transition await_launcher(lifecycle state, const job_facts *facts, int64_t now) {
    if (facts->has_new_ranks)
        return go_on_with_new_ranks(state);
    if (facts->has_ended)
        return go(state, PHASE_CONCLUDING, DO_NOTHING);
    state.busy_ns = facts->launcher_is_busy ? now : state.busy_ns;
    if (now - MAX(state.since_ns, state.busy_ns) <= LAUNCHER_NS || facts->launcher_restarts)
        return stay(state);
    state.launcher_decides = false;
    return go(state, PHASE_STOPPING_LAUNCHER, DO_STOP_STUCK_LAUNCHER);
}

static int exit_code_of(lifecycle state, const job_facts *facts, int64_t now) {
    if (state.launcher_decides && !state.signal && !facts->job_exit_code)
        return 0;
    if (state.fault_code || state.signal)
        return state.fault_code ? state.fault_code : 128 + state.signal;
    /* A script that fails just after the job that it started has most likely failed of that. */
    bool failed_of_inner_job = facts->job_exit_code && now - state.inner_ns < LAUNCHER_NS;
    return failed_of_inner_job && state.inner_code ? state.inner_code : facts->job_exit_code;
}

static transition conclude(lifecycle state, const job_facts *facts, int64_t now) {
    if (facts->after_stop == AFTER_STOP_KEEP_WATCHING && !facts->has_ended && !state.signal)
        return go(state, PHASE_RUNNING, DO_NOTHING);
    if (!facts->is_judged && !state.signal && !state.restarts)
        return stay(state);
    int code = exit_code_of(state, facts, now);
    state.exit_code = code ? code : state.unnoticed_code;
    /* Processes that a successful job leaves running are assumed to be deliberate, and are kept. */
    return state.exit_code ? go(state, PHASE_SWEEPING, DO_SWEEP)
                           : go(state, PHASE_DONE, DO_NOTHING);
}

static transition await_restart(lifecycle state, const job_facts *facts) {
    if (facts->next_attempt == NEXT_ATTEMPT_READY)
        return go((lifecycle){0}, PHASE_RUNNING, DO_RESTART);
    return facts->next_attempt == NEXT_ATTEMPT_LOST ? go(state, PHASE_DONE, DO_NOTHING)
                                                    : stay(state);
}

static transition on_tick(lifecycle state, const job_facts *facts, int64_t now) {
    /* Noted on every tick, since an attempt's ranks are forgotten once new ones replace them. */
    state.is_unnoticed &= !facts->has_failed_rank;
    if (facts->is_reporting)
        return stay(state);
    if (state.phase == PHASE_INTERRUPTING)
        return go(state, PHASE_STOPPING_RANKS, DO_PASS_ON_SIGNAL);
    if (facts->is_stopping)
        return stay(state);
    switch (state.phase) {
    case PHASE_RUNNING:
    case PHASE_HOLDING:
        return facts->has_ended ? go(state, PHASE_CONCLUDING, DO_NOTHING) : stay(state);
    case PHASE_STOPPING_RANKS: return after_ranks_stopped(state, facts);
    case PHASE_AWAITING_LAUNCHER: return await_launcher(state, facts, now);
    case PHASE_STOPPING_LAUNCHER: return go(state, PHASE_CONCLUDING, DO_NOTHING);
    case PHASE_CONCLUDING: return conclude(state, facts, now);
    case PHASE_SWEEPING:
        return go(state, state.restarts ? PHASE_AWAITING_RESTART : PHASE_DONE, DO_NOTHING);
    case PHASE_AWAITING_RESTART: return await_restart(state, facts);
    default: return stay(state);
    }
}

transition lifecycle_step(lifecycle state, lifecycle_event event) {
    if (state.phase == PHASE_DONE)
        return stay(state);
    switch (event.kind) {
    case ON_VERDICT:
    case ON_HELD_VERDICT: return on_verdict(state, &event);
    case ON_INNER_VERDICT: return on_inner_verdict(state, &event);
    case ON_SIGNAL: return on_signal(state, &event);
    case ON_STORE_LOST: return on_store_lost(state, &event);
    default: return on_tick(state, &event.facts, event.now);
    }
}
