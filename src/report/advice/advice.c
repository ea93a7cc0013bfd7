/* Chooses a report's advice: the first rule that fits, from the most specific down. */
#include "report/advice/rules.h"

#include "report/fields.h"

/* Adds the sentence of the first rule that has one. The list ends with NULL. */
static bool apply_first(json_t *sentences, report_context *at, advice_rule *const *rules) {
    text words = {0};
    for (; *rules && !words.length; rules++)
        (*rules)(&words, at);
    bool applies = words.length;
    if (applies)
        json_array_append_new(sentences, printable_json(text_string(&words)));
    text_free(&words);
    return applies;
}

#define FIRST_OF(...) apply_first(sentences, at, (advice_rule *const[]){__VA_ARGS__, NULL})

static bool advise_on_divergence(json_t *sentences, report_context *at) {
    if (FIRST_OF(on_threads, on_arguments, on_exception, on_skipped_batch, on_silent_pass,
                 on_repeats))
        return true;
    if (FIRST_OF(on_hidden_collective)) {
        FIRST_OF(on_rank_guard);
        return true;
    }
    return FIRST_OF(on_store, on_creation, on_messages, on_rank_guard, on_group_order,
                    on_loop_length, on_condition, on_handler, on_gradients);
}

/* The rules that are left out rely on times, or on ranks that an imported source may lack. */
static void advise_on_import(json_t *sentences, report_context *at) {
    const finding *found = at->found;
    if (found->kind == FINDING_MISMATCH || found->is_cycle)
        advise_on_divergence(sentences, at);
    else if (found->kind == FINDING_EXITED)
        FIRST_OF(on_logged_failure, on_exit_cause);
    else if (found->kind == FINDING_TRANSPORT)
        FIRST_OF(on_transport);
    else if (found->suspect_count && (at->job->origin & FROM_STACKS))
        FIRST_OF(on_stuck_rank);
    else if (found->suspect_count)
        FIRST_OF(on_recorded_roots);
    FIRST_OF(on_next_run);
}

void list_advice(json_t *sentences, report_context *at) {
    if (is_imported(at->job)) {
        advise_on_import(sentences, at);
        return;
    }
    switch (at->found->is_cycle ? FINDING_DEADLOCK : at->found->kind) {
    case FINDING_EXITED:
        if (!at->found->suspect_count)
            FIRST_OF(on_unordered_ends);
        else if (!FIRST_OF(on_second_init, on_exit_cause) && !advise_on_divergence(sentences, at))
            FIRST_OF(on_early_leave);
        break;
    case FINDING_STALL:
        FIRST_OF(on_lost_steps, on_stuck_rank);
        FIRST_OF(on_rank_guard, on_healthy_pause);
        break;
    case FINDING_ABSENT: FIRST_OF(on_absent); break;
    case FINDING_TRANSPORT: FIRST_OF(on_second_init, on_transport); break;
    case FINDING_LEAK: FIRST_OF(on_leak); break;
    default: advise_on_divergence(sentences, at); break;
    }
}
