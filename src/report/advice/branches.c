/* Advises on the tests, loops and early exits that sent the ranks different ways. */
#include "report/advice/rules.h"

static void say_turn(text *out, const turn *taken) {
    say_exit(out, taken->exit ? taken->test : NULL, taken->exit ? taken->exit : taken->test);
}

static int64_t unused_forwards(const call *made) {
    return (int64_t)made->forwards - made->backwards;
}

/* Returns the call at which the other rank ran the backward pass that the odd one left out. */
static const call *skipped_backward(const report_context *at) {
    const desync *skew = &at->found->desync;
    if (skew->kind)
        return skew->kind == DESYNC_IN_COUNTERS && skew->rank == at->odd.rank &&
                       skew->forwards > skew->backwards && skew->backwards >= 0
                   ? skew->others
                   : NULL;
    const call *odd = at->odd.call, *other = at->other.call;
    /* DDP's next forward pass may communicate, and then the skip shows at once. */
    bool has_gone_on = odd && other && (other->flags & CALL_GRADIENTS) &&
                       is_routine(at, &at->odd) &&
                       stack_find_below_user(at->odd.stack, FRAME_DDP_FORWARD).at;
    return has_gone_on && unused_forwards(odd) > unused_forwards(other) ? other : NULL;
}

void on_skipped_batch(text *out, report_context *at) {
    const call *missed = skipped_backward(at);
    if (!missed)
        return;
    const block *loop = loop_around(&at->sources, missed->site.stack);
    loop_exit handler = find_loop_exit(&at->sources, loop, BLOCK_EXCEPT);
    loop_exit skip = find_loop_exit(&at->sources, loop, BLOCK_CONTINUE);
    text_printf(out, "Rank %d ran a forward pass without its backward pass. ", at->odd.rank);
    if (skip.test) {
        text_add(out, "The loop can skip one at ");
        say_exit(out, skip.test, skip.statement);
        text_add(out, ". ");
    }
    if (handler.statement) {
        text_add(out, "An exception in the loop would be swallowed by ");
        say_block(out, handler.statement);
        text_add(out, ". ");
    }
    text_add(out,
             "Skip a batch on all ranks or on none: `if instep.data.any_rank(bad): continue`.");
}

/* Whether the rank has made a call from where this turn leads, which shows that it can get there.
 */
static bool has_taken(const ledger_view *view, const turn *taken, const call_stack *like) {
    for (size_t i = 0; i < view->call_count; i++) {
        const call_stack *earlier = view->calls[i].site.stack;
        if (taken->exit ? earlier->path == like->path : stack_is_in(earlier, taken->test))
            return true;
    }
    return false;
}

/* A rank that is stuck may only be late for the call, unless it is beyond it already. */
static bool may_still_come(const report_context *at, const side *in, const side *outside) {
    if (outside->call || at->found->kind != FINDING_STALL ||
        state_of(at, outside)->view->finishing_ns)
        return false;
    return !in->way.at || !outside->way.at || outside->way.at->line <= in->way.at->line;
}

static const turn *rank_guard_of(const report_context *at, const side *in, const side *outside) {
    if (!in->call || !operation_is_collective(in->call->op) || outside->rank < 0 ||
        may_still_come(at, in, outside))
        return NULL;
    for (const turn *taken = in->way.turns; taken < in->way.turns + in->way.turn_count; taken++)
        if (taken->test->tests_rank && !has_taken(state_of(at, outside)->view, taken, in->stack))
            return taken;
    return NULL;
}

void on_rank_guard(text *out, report_context *at) {
    const side *in = rank_guard_of(at, &at->odd, &at->other) ? &at->odd : &at->other;
    const turn *guard = rank_guard_of(at, in, in == &at->odd ? &at->other : &at->odd);
    if (!guard || are_in_opposite_branches(at))
        return;
    text_printf(out, "Rank %d's call depends on ", in->rank);
    say_turn(out, guard);
    text_add(out, ". A collective needs every rank of its group: make the call on all of them, and "
                  "keep only such work as printing or saving to one.");
}

/* Whether the rank has made calls from the loop, and has come to a place that it cannot skip. */
static bool has_left(const report_context *at, const side *gone, const side *looping) {
    const rank_state *rank = state_of(at, gone);
    bool has_ended = !gone->call && (rank->presence == RANK_ENDED || rank->view->finishing_ns);
    if (!looping->way.loop || !(has_ended || (gone->call && gone->way.at)))
        return false;
    /* One that has never been in the loop has left it only if it is further down. */
    bool is_beyond = has_ended || gone->way.at->line > looping->way.at->line;
    if (!is_routine(at, looping) && !(is_beyond && !looping->way.turn_count))
        return false;
    /* A call of its own between two runs of the loop explains the difference as well. */
    return has_ended || (!gone->way.turn_count && (is_beyond || is_routine(at, gone)));
}

/* The user can change only what the library is given. */
static void say_library_loop_cure(text *out, loop_exit stop) {
    text_add(out, " Give every rank the same number of batches and the same limits.");
    if (!stop.test)
        return;
    text_add(out, " The loop also ends at ");
    say_exit(out, stop.test, stop.statement);
    text_add(out, ": a callback that asks to stop must do so on all ranks, as with "
                  "instep.data.any_rank(stop).");
}

/* An exit under a test that the looping rank has passed too does not tell the ranks apart. */
static loop_exit find_own_exit(report_context *at, const side *looping, const block *loop) {
    loop_exit quit = find_loop_exit(&at->sources, loop, BLOCK_EXIT);
    bool is_possible = at->found->kind == FINDING_EXITED && quit.test &&
                       !stack_is_in(looping->way.stack, quit.test);
    return is_possible ? quit : (loop_exit){0};
}

static void say_loop_cure(text *out, report_context *at, const side *looping, const block *loop,
                          int gone) {
    loop_exit stop = find_loop_exit(&at->sources, loop, BLOCK_BREAK);
    stop = stop.statement ? stop : find_loop_exit(&at->sources, loop, BLOCK_RETURN);
    loop_exit skip = find_loop_exit(&at->sources, loop, BLOCK_CONTINUE);
    loop_exit handler = find_loop_exit(&at->sources, loop, BLOCK_EXCEPT);
    if (installed_path(loop->file)) {
        say_library_loop_cure(out, stop);
        return;
    }
    if (stop.statement) {
        text_printf(out, " If rank %d stopped early at ", gone);
        say_exit(out, stop.test, stop.statement);
        text_add(out, ", let all ranks decide together: `if instep.data.any_rank(stop): break`.");
    }
    loop_exit quit = find_own_exit(at, looping, loop);
    if (quit.statement) {
        text_printf(out, " If rank %d exited at ", gone);
        say_exit(out, quit.test, quit.statement);
        text_add(out, ", have all ranks exit together, by testing instep.data.any_rank(stop).");
    }
    if (skip.test) {
        text_printf(out, " If rank %d skipped a round at ", gone);
        say_exit(out, skip.test, skip.statement);
        text_add(out, ", skip on all ranks or on none.");
    } else if (handler.statement) {
        text_printf(out, " If rank %d lost a round to an exception swallowed by ", gone);
        say_block(out, handler.statement);
        text_add(out, ", let that end the job, or have all ranks skip the round with "
                      "instep.data.any_rank(failed).");
    }
    /* A fixed number of epochs may hold a loop over batches whose length differs. */
    bool is_fixed = loop->is_constant && loop == loop_around(&at->sources, looping->way.stack);
    if (loop->kind == BLOCK_WHILE && !loop->is_constant)
        text_add(out, " Let the ranks decide the loop's test together, with instep.data.any_rank.");
    else if (loop->kind == BLOCK_FOR && !is_fixed && !stop.statement)
        text_add(
            out,
            " If the ranks have different numbers of batches, loop over "
            "instep.data.lockstep(loader), which drops the extra ones, or pad the shorter ranks.");
}

/* Of two loops that the ranks are in, the one further up has been left. */
static const side *side_in_loop(const report_context *at) {
    bool odd_has_left = has_left(at, &at->odd, &at->other);
    bool other_has_left = has_left(at, &at->other, &at->odd);
    if (odd_has_left && other_has_left)
        return at->odd.way.at->line < at->other.way.at->line ? &at->odd : &at->other;
    return odd_has_left ? &at->other : other_has_left ? &at->odd : NULL;
}

void on_loop_length(text *out, report_context *at) {
    const side *looping = at->other.rank < 0 || at->sides_are_earlier ? NULL : side_in_loop(at);
    if (!looping)
        return;
    /* An exit leaves all loops at once, so it may stand in the innermost one. */
    const block *inner = loop_around(&at->sources, looping->way.stack);
    const block *loop = find_own_exit(at, looping, inner).statement ? inner : looping->way.loop;
    text_printf(out, "Rank %d is still in the loop ", looping->rank);
    say_block(out, loop);
    int gone = (looping == &at->odd ? &at->other : &at->odd)->rank;
    text_printf(out, ", which rank %d has left.", gone);
    say_loop_cure(out, at, looping, loop, gone);
}

void on_condition(text *out, report_context *at) {
    /* A rank that skips the user's call runs on through the library's tests, which are innocent. */
    const turn *skipped =
        at->other.call && !users_turn(&at->odd.way) ? users_turn(&at->other.way) : NULL;
    const side *in = at->odd.way.turn_count && at->odd.call && !skipped ? &at->odd : &at->other;
    /* Without a function in common, nothing shows that the other rank came to the same test. */
    if (!in->call || !in->way.turn_count || (at->odd.call && !in->way.at))
        return;
    if (are_in_opposite_branches(at)) {
        text_add(out, "The ranks are in different branches of ");
        say_block(out, in->way.turns->test);
        text_add(out, ". Take the same branch on all ranks, or make the same calls in both.");
        return;
    }
    /* A rank whose last call was under the same test has passed it too. */
    const call *before = call_before(at, in == &at->odd ? &at->other : &at->odd, in->call);
    const turn *taken = skipped ? skipped : in->way.turns;
    if (before && !taken->exit && installed_path(taken->test->file) &&
        stack_is_in(before->site.stack, taken->test))
        return;
    text_printf(out, "Rank %d's call depends on ", in->rank);
    say_turn(out, taken);
    text_add(out, ". That test must come out the same on every rank. ");
    const block *test = taken->test;
    if (installed_path(test->file))
        text_add(out,
                 "It is the library's, so check the arguments and callbacks that it depends on.");
    else if (test->is_periodic)
        text_add(out, "If it tests a counter, see where the ranks set that, as on resuming, and "
                      "where they advance it.");
    else
        text_add(out, "Compute it from values that all ranks share, or decide together with "
                      "instep.data.any_rank(test).");
}

void on_handler(text *out, report_context *at) {
    if (!at->other.way.handler || !at->other.way.at || !at->found->suspect_count ||
        !is_routine(at, &at->other))
        return;
    text_printf(out, "Rank %d left out a call that is in the `try` of ", at->odd.rank);
    say_block(out, at->other.way.handler);
    text_add(out,
             ". An exception there skips the call on one rank only. Log it, and let it end the "
             "job or have all ranks skip together.");
}
