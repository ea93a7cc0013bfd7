/* Writes a report's evidence: what else the snapshot shows, and what remains uncertain. */
#include "report/context.h"

#include "report/chain.h"
#include "report/fields.h"
#include "report/imported.h"
#include "verdict/threads.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MAX_SUSPECTS_DESCRIBED = 2,
    MAX_HELPERS_DESCRIBED = 2,
    MAX_CALLEES = 4,
    MAX_MESSAGES_COUNTED = 3
};

static void end_sentence(json_t *sentences, text *words) {
    if (words->length)
        json_array_append_new(sentences, printable_json(text_string(words)));
    text_clear(words);
}

/* Adds words such as " 1 more forward pass and 1 fewer backward pass". */
static void say_extra_work(text *out, const desync *skew) {
    const struct {
        int count;
        const char *one, *several;
    } extras[] = {{skew->forwards, "forward pass", "forward passes"},
                  {skew->backwards, "backward pass", "backward passes"},
                  {skew->steps, "optimizer step", "optimizer steps"}};
    const char *joint = "";
    for (size_t i = 0; i < COUNT_OF(extras); i++) {
        long long count = llabs(extras[i].count);
        if (!count)
            continue;
        text_printf(out, "%s %lld %s %s", joint, count, extras[i].count > 0 ? "more" : "fewer",
                    count == 1 ? extras[i].one : extras[i].several);
        joint = " and";
    }
}

static void say_desync(text *out, const desync *skew) {
    text_printf(out, "Ranks %d and %d fell out of step earlier, at call %" PRIu64, skew->rank,
                skew->other, skew->own->position);
    if (skew->others->steps)
        text_printf(out, " (after optimizer step %u)", skew->others->steps);
    if (skew->kind == DESYNC_IN_COUNTERS) {
        text_printf(out, ": just before it, rank %d ran", skew->rank);
        say_extra_work(out, skew);
    } else {
        text_printf(out, ": rank %d made it at ", skew->rank);
        say_place(out, skew->own->site.stack);
        text_printf(out, " and rank %d at ", skew->other);
        say_place(out, skew->others->site.stack);
    }
    text_add(out, ". Unless that is meant, the calls since then combined unrelated values, and "
                  "their results are suspect.");
}

static bool has_hidden_calls(const snapshot *job) {
    for (int r = 0; r < job->size; r++)
        if (job->ranks[r].view->flags & RANK_HIDDEN_CALLS)
            return true;
    return false;
}

static const char *doubt_of(const snapshot *job, const finding *found) {
    switch (found->reason) {
    case REASON_SHORT_TIMEOUT:
        return "The cycle is not proved: one of its waits has a timeout of a minute or less, and "
               "the job may catch that error.";
    case REASON_ON_STORE:
        return "The cycle is not proved: something outside the job could still set the key.";
    case REASON_OTHER_THREADS:
        return "The cycle is not proved: one of its ranks has another thread that might act.";
    case REASON_QUEUED:
        return found->is_guess
                   ? "It is not known whether the GPUs have reached these calls, so --timeout does "
                     "not apply. The lines shown are where the calls were issued."
               : found->is_cycle && !finding_is_proved(found)
                   ? "The cycle is not proved: a rank could still make its call on another stream. "
                     "The lines shown are where the calls were issued."
                   : "The lines shown are where the calls were issued. A call on a GPU returns at "
                     "once, so its rank waits in some later sync.";
    case REASON_UNSEEN_PEER:
        if (found->kind == FINDING_EXITED)
            return "The peer may be on a host without a link, or run without instep's tap.";
        return has_hidden_calls(job)
                   ? "The job uses CUDA graphs or symmetric memory, whose calls cannot be seen. So "
                     "it is not known which rank the others wait for."
                   : "What the awaited ranks wait for cannot be observed: they are on a host "
                     "without a link, run without instep's tap, or have no record of finished GPU "
                     "calls.";
    case REASON_TIMED_OUT:
        return "The job's own timeout raised an error, and the job failed of it.";
    default: return "";
    }
}

static void describe_helpers(json_t *sentences, text *words, const rank_state *rank, int number) {
    size_t described = 0;
    const thread_state *root = follow_chain(rank).root; /* the summary has that one */
    for (size_t i = 0; !root && i < rank->thread_count && described < MAX_HELPERS_DESCRIBED; i++) {
        const thread_state *helper = &rank->threads[i];
        if (!is_busy_helper(rank, helper) ||
            (helper->process == rank->process && helper->python->user < 0))
            continue;
        text_printf(words, "Rank %d's ", number);
        say_helper(words, rank, helper);
        text_add(words, " is ");
        say_thread(words, helper);
        text_add(words, ".");
        end_sentence(sentences, words);
        described++;
    }
}

static void describe_death(text *out, const report_context *self, int rank) {
    const rank_state *state = &self->job->ranks[rank];
    const rank_event *death = last_thread_death(state->view);
    if (!death || (self->found->kind == FINDING_STALL && follow_chain(state).death))
        return;
    text_printf(out, "A thread of rank %d died of %s", rank, death->text);
    say_at(out, death->stack);
    text_add(out, ", ");
    text_add_duration(out, seconds_of(self->job->now_ns - death->time_ns));
    text_add(out, " ago.");
}

static void say_branch(text *out, sources *code, const side *of) {
    const frame *at = of->way.at;
    const char *line = source_at(code, at->file, at->line);
    text_printf(out, "rank %d is at line %d", of->rank, at->line);
    if (*line && at != &of->stack->frames[MAX(of->stack->user, 0)])
        text_printf(out, ", `%s`", line);
    /* The user's own functions are in the stack that is shown, but a library's are not. */
    for (int shown = 0; !of->way.at->is_user && at-- > of->stack->frames && shown < MAX_CALLEES;)
        if (!frame_has_role(at, FRAME_WRAPPER) && !frame_has_role(at, FRAME_TORCH_DISTRIBUTED) &&
            !is_standard_library(at->file) && strcmp(at->function, at[1].function) != 0)
            text_printf(out, "%s%s", shown++ ? " > " : ", in ", at->function);
}

static void say_fork(text *out, report_context *self) {
    const frame *at = self->odd.way.at;
    if (!at || !self->other.way.at ||
        (at->line == self->other.way.at->line && !frame_is_library(at)))
        return;
    text_add(out,
             self->sides_are_earlier ? "At that call, the stacks parted " : "The stacks part ");
    if (*at->function == '<')
        text_printf(out, "in %s: ", base_name(at->file));
    else
        text_printf(out, "in %s (%s): ", at->function,
                    installed_path(at->file) ? installed_path(at->file) : base_name(at->file));
    say_branch(out, &self->sources, &self->odd);
    text_add(out, "; ");
    say_branch(out, &self->sources, &self->other);
    text_add(out, ".");
}

static void say_turns(text *out, const side *of) {
    for (size_t i = 0; i < of->way.turn_count; i++) {
        const turn *taken = &of->way.turns[i];
        /* A comprehension has a frame of its own, under the same tests. */
        if (i && taken->test == taken[-1].test && taken->exit == taken[-1].exit)
            continue;
        if (i)
            text_add(out, ", then ");
        else
            text_printf(out, "Rank %d came ", of->rank);
        text_add(out, taken->exit                       ? "past "
                      : taken->test->kind == BLOCK_ELSE ? "through the else of "
                                                        : "through ");
        say_exit(out, taken->exit ? taken->test : NULL, taken->exit ? taken->exit : taken->test);
    }
    text_add(out, of->way.turn_count ? "." : "");
}

static void say_message_count(text *out, const snapshot *job, int rank, const role *part) {
    const call *made = part->call;
    if (!made || !part->wait || (made->op != OP_SEND && made->op != OP_RECV) ||
        part->awaited_count != 1)
        return;
    int peer = part->awaited[0];
    const sequence_view *theirs = view_sequence(job->ranks[peer].view, made->sequence);
    uint64_t count = theirs ? theirs->issued : 0;
    const sequence_view *own = view_sequence(job->ranks[rank].view, made->sequence);
    if (count < made->position && !(own && (own->flags & SEQUENCE_UNCOUNTED)))
        text_printf(out,
                    made->op == OP_RECV ? "Rank %d waits for message %" PRIu64
                                          " from rank %d, which has sent it %" PRIu64 "."
                                        : "Rank %d waits to send message %" PRIu64
                                          " to rank %d, which has asked for %" PRIu64 ".",
                    rank, made->position, peer, count);
}

static void say_threads(text *out, const report_context *self, const side *of) {
    const frame *entry = of->call ? stack_thread_entry(of->call->site.stack) : NULL;
    if (!of->call || self->found->reason != REASON_TWO_THREADS)
        return;
    text_printf(out, "%sRank %d made its call on ", out->length ? " " : "", of->rank);
    if (entry)
        text_printf(out, "a thread that runs %s (%s).", entry->function, base_name(entry->file));
    else
        text_add(out, "its main thread.");
}

static void say_rhythm(text *out, const finding *found) {
    if (found->reason == REASON_NO_PROGRESS && found->usual_pause_ns) {
        text_add(out, "Until now, the job's longest pause was ");
        text_add_duration(out, seconds_of(found->usual_pause_ns));
        text_add(out, ".");
    }
}

static void describe_suspect(json_t *sentences, text *words, const report_context *self,
                             int number) {
    const rank_state *rank = &self->job->ranks[number];
    if (rank->presence == RANK_ALIVE && rank->view->raised_ns && rank_has_free_thread(rank))
        text_printf(words, "Rank %d cannot exit, because a thread that is not a daemon still runs.",
                    number);
    end_sentence(sentences, words);
    describe_death(words, self, number);
    end_sentence(sentences, words);
    if (self->found->kind == FINDING_STALL)
        describe_helpers(sentences, words, rank, number);
}

/* Tests of the rank are how the two ends of a message are told apart. */
static bool is_usual_message(const report_context *self, const side *of) {
    return is_message(of->call) && is_routine(self, of);
}

static void describe_ways(json_t *sentences, text *words, report_context *self) {
    const finding *found = self->found;
    /* A stalled rank is merely behind, unless it has gone past the others' call. */
    if (found->kind != FINDING_STALL || found->is_cycle || self->odd.way.turn_count ||
        self->other.way.turn_count || (self->odd.way.at && !self->odd.way.at->is_user)) {
        say_fork(words, self);
        end_sentence(sentences, words);
    }
    /* The tests on the way to a usual call matter only if the other rank's way has none. */
    bool prefers_other = !users_turn(&self->odd.way) && users_turn(&self->other.way);
    if (!is_usual_message(self, &self->odd) && !prefers_other)
        say_turns(words, &self->odd);
    end_sentence(sentences, words);
    if (!is_usual_message(self, &self->other) &&
        (!self->odd.way.turn_count || prefers_other || are_in_opposite_branches(self)))
        say_turns(words, &self->other);
    end_sentence(sentences, words);
    say_threads(words, self, &self->odd);
    say_threads(words, self, &self->other);
    end_sentence(sentences, words);
    for (size_t i = 0; i < MIN(self->group_count, (size_t)MAX_MESSAGES_COUNTED); i++) {
        int rank = self->groups[i].ranks[0];
        say_message_count(words, self->job, rank, &found->roles[rank]);
        end_sentence(sentences, words);
    }
}

void list_evidence(json_t *sentences, report_context *self, const findings *all) {
    const finding *found = self->found;
    text words = {0};
    if (found->desync.kind)
        say_desync(&words, &found->desync);
    end_sentence(sentences, &words);
    describe_ways(sentences, &words, self);
    say_rhythm(&words, found);
    if (is_imported(self->job))
        say_doubt_of_import(&words, self);
    else
        text_add(&words, doubt_of(self->job, found));
    end_sentence(sentences, &words);
    bool is_symmetric = found->kind == FINDING_MISMATCH || found->is_cycle;
    if (is_symmetric && !found->suspect_count && found->reason != REASON_TWO_THREADS)
        text_add(&words, "The evidence does not settle which rank is wrong.");
    end_sentence(sentences, &words);
    for (size_t i = 0; i < MIN(found->suspect_count, (size_t)MAX_SUSPECTS_DESCRIBED); i++)
        describe_suspect(sentences, &words, self, found->suspects[i]);
    if (!found->suspect_count && nobody_waits(found))
        describe_suspect(sentences, &words, self, self->groups[0].ranks[0]);
    for (const finding *other = all->first; other; other = other->next) {
        if (other->kind == FINDING_GPU_MISUSE)
            say_gpu_misuse(&words, self->job, other, "Rank");
        end_sentence(sentences, &words);
    }
    text_free(&words);
}
