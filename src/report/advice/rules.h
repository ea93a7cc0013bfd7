/* Declares the rules of advice. Each adds a sentence only if the evidence shows what it states. */
#ifndef REPORT_ADVICE_RULES_H
#define REPORT_ADVICE_RULES_H

#include "report/context.h"

typedef void advice_rule(text *out, report_context *at);

/* In calls.c: what the calls themselves show. */
advice_rule on_threads, on_arguments, on_exception, on_repeats, on_silent_pass,
    on_hidden_collective, on_gradients;
/* In branches.c: what the source shows of the ways that the ranks took. */
advice_rule on_skipped_batch, on_rank_guard, on_loop_length, on_condition, on_handler;
/* In cycles.c. */
advice_rule on_store, on_messages, on_creation, on_group_order;
/* In stalls.c: ranks that are stuck outside any call, and calls that do not finish. */
advice_rule on_stuck_rank, on_lost_steps, on_healthy_pause, on_absent, on_transport;
/* In ends.c. */
advice_rule on_second_init, on_exit_cause, on_unordered_ends, on_early_leave, on_leak;

/* In imports.c: a job that nobody watched. */
advice_rule on_logged_failure, on_recorded_roots, on_next_run;

#endif
