/* Groups ranks that are doing the same thing, so that a report describes them together. */
#include "report/context.h"

#include "verdict/graph.h"
#include "verdict/queues.h"
#include "verdict/threads.h"

#include <stdlib.h>

enum { MAX_EXACT_GROUPS = 48, MAX_GROUPS = 96 };

const call_stack *stack_to_show(const report_context *self, int rank) {
    const rank_state *state = &self->job->ranks[rank];
    const ledger_view *view = state->view;
    const role *part = &self->found->roles[rank];
    const thread_state *main_thread = rank_main_thread(state);
    if ((part->call || part->print || part->event) && part->stack->depth)
        return part->stack;
    if (view->raised_stack->depth)
        return view->raised_stack;
    const call *unreached = call_held_up_by_gpu(self->job, state);
    if (unreached && unreached->site.stack->depth)
        return unreached->site.stack;
    if (main_thread && main_thread->python->depth)
        return main_thread->python;
    const call *last = view->call_count ? &view->calls[view->call_count - 1] : NULL;
    /* Where instep made the group for a test, the line in torch would tell the user nothing. */
    return last && (last->op != OP_INIT || last->site.stack->user >= 0) ? last->site.stack
                                                                        : &empty_stack;
}

const rank_group *first_group_in_call(const report_context *self, bool is_suspect) {
    for (size_t i = 0; i < self->group_count; i++)
        if (self->groups[i].is_suspect == is_suspect &&
            self->found->roles[self->groups[i].ranks[0]].call)
            return &self->groups[i];
    return NULL;
}

const char *activity_of(const call_stack *stack) {
    frame_match known = stack_find_below_user(stack, FRAME_ACTIVITY);
    return known.at ? known.words : "";
}

static bool is_suspect(const finding *found, int rank) {
    return found->suspect_count &&
           bsearch(&rank, found->suspects, found->suspect_count, sizeof rank, compare_ranks);
}

static uint64_t likeness_key(const report_context *self, int rank, bool exact) {
    const rank_state *state = &self->job->ranks[rank];
    const call *made = self->found->roles[rank].call;
    uint64_t key = hash_mix(stack_to_show(self, rank)->path, is_suspect(self->found, rank));
    if (!made) {
        key = hash_mix(hash_mix(key, state->presence),
                       (uint64_t)state->exit_code * 2 + state->stopped);
        const call *held = state->account ? call_held_up_by_gpu(self->job, state) : NULL;
        key = hash_mix(hash_string(key, state->account ? state->account : ""),
                       held && exact ? hash_mix(held->sequence, held->position) : 0);
        return hash_string(key, state->view->raised_text);
    }
    key = hash_mix(key, made->op);
    if (exact && self->found->reason == REASON_OTHER_PORTS)
        key = hash_string(key, state->view->master);
    if (!exact)
        return key;
    const wait_view *wait = self->found->roles[rank].wait;
    key = hash_mix(hash_mix(hash_mix(key, made->sequence), made->position), call_signature(made));
    return made->op == OP_STORE && wait ? hash_string(key, wait->detail)
                                        : hash_mix(key, made->count);
}

/*
 * Finds or adds the group for a rank. To bound the number of groups, ranks past MAX_EXACT_GROUPS
 * are grouped only by source line and operation, and past MAX_GROUPS only by whether they are
 * suspects.
 */
static size_t group_for(report_context *self, map *known, int rank) {
    for (int likeness = ALIKE_EXACTLY;; likeness++) {
        uint64_t key = likeness == ALIKE_IN_NOTHING
                           ? hash_mix(0, is_suspect(self->found, rank))
                           : likeness_key(self, rank, likeness == ALIKE_EXACTLY);
        key = hash_mix(key, (uint64_t)likeness);
        const map_value *found = map_find(known, key);
        if (found)
            return found->number;
        if (likeness != ALIKE_IN_NOTHING &&
            self->group_count >= (likeness == ALIKE_EXACTLY ? MAX_EXACT_GROUPS : MAX_GROUPS))
            continue;
        map_value *added = map_slot(known, key);
        if (!added) {
            self->memory.failed = true;
            return 0;
        }
        self->groups[self->group_count] =
            (rank_group){.is_suspect = is_suspect(self->found, rank), .likeness = likeness};
        added->number = self->group_count++;
        return added->number;
    }
}

/* Orders ranks: suspects, then ranks that wait for one, then others in a call, then the rest. */
static int precedence(const report_context *self, int rank) {
    const role *part = &self->found->roles[rank];
    if (is_suspect(self->found, rank))
        return 0;
    if (!part->call)
        return part->print || part->event ? 1 : 3;
    bool is_close =
        !part->wait || (part->awaited_count && is_suspect(self->found, part->awaited[0]));
    return is_close ? 1 : 2;
}

bool report_context_init(report_context *out, const snapshot *job, const finding *found) {
    *out = (report_context){.job = job, .found = found, .sources.only_python = is_imported(job)};
    out->groups = POOL_NEW(&out->memory, rank_group, MAX_GROUPS + 2);
    size_t *group_of = POOL_NEW(&out->memory, size_t, (size_t)job->size);
    if (!out->groups || !group_of)
        return false;
    map known = {0};
    for (int level = 0; level <= 3; level++)
        for (int r = 0; r < job->size; r++)
            if (precedence(out, r) == level) {
                group_of[r] = group_for(out, &known, r);
                out->groups[group_of[r]].count++;
            }
    map_free(&known);
    for (size_t i = 0; i < out->group_count; i++) {
        out->groups[i].ranks = POOL_NEW(&out->memory, int, out->groups[i].count);
        out->groups[i].count = 0;
    }
    for (int r = 0; !out->memory.failed && r < job->size; r++)
        out->groups[group_of[r]].ranks[out->groups[group_of[r]].count++] = r;
    return !out->memory.failed;
}

void report_context_free(report_context *self) {
    sources_free(&self->sources);
    pool_free(&self->memory);
}

static size_t feature(int *ranks, size_t count, size_t most, int rank) {
    for (size_t i = 0; i < count; i++)
        if (ranks[i] == rank)
            return count;
    if (count < most)
        ranks[count++] = rank;
    return count;
}

size_t report_featured_ranks(const snapshot *job, const finding *found, int *ranks, size_t most) {
    report_context groups;
    size_t count = 0;
    for (size_t i = 0; i < found->suspect_count && count < most / 2; i++)
        count = feature(ranks, count, most, found->suspects[i]);
    if (report_context_init(&groups, job, found))
        for (size_t i = 0; i < groups.group_count; i++)
            count = feature(ranks, count, most, groups.groups[i].ranks[0]);
    report_context_free(&groups);
    for (int r = 0; r < job->size && count < most; r++)
        count = feature(ranks, count, most, r);
    return count;
}
