/* Tests the lifecycle's transitions, from a job's start to the supervisor's exit code. */
#include "unit.h"

#include "supervisor/lifecycle.h"

#include <signal.h>

static lifecycle job;
static job_facts facts;
static int64_t now;

static void begin(after_stop launcher) {
    job = (lifecycle){0};
    facts = (job_facts){.after_stop = launcher, .is_judged = true};
    now = NS_PER_S;
}

static lifecycle_action step(lifecycle_event event) {
    event.now = now;
    event.facts = facts;
    transition made = lifecycle_step(job, event);
    job = made.next;
    return made.action;
}

static lifecycle_action verdict(int code, bool restarts) {
    return step((lifecycle_event){.kind = ON_VERDICT, .number = code, .restarts = restarts});
}

static lifecycle_action send_signal(int number) {
    return step((lifecycle_event){.kind = ON_SIGNAL, .number = number});
}

/* Ticks until there is an action or the phase stays as it is. */
static lifecycle_action settle(void) {
    for (;;) {
        phase before = job.phase;
        lifecycle_action action = step((lifecycle_event){.kind = ON_TICK});
        if (action || job.phase == before)
            return action;
    }
}

#define assert_settles(action, in_phase)                                                           \
    do {                                                                                           \
        assert_int_equal(settle(), action);                                                        \
        assert_int_equal(job.phase, in_phase);                                                     \
    } while (0)

static void assert_fails_with(int code) {
    assert_settles(DO_SWEEP, PHASE_SWEEPING);
    assert_settles(DO_NOTHING, PHASE_DONE);
    assert_int_equal(job.exit_code, code);
}

TEST(a_job_that_succeeds_is_judged_once_more_and_keeps_what_it_left_running) {
    begin(AFTER_STOP_END);
    assert_settles(DO_NOTHING, PHASE_RUNNING);
    facts.has_ended = true;
    facts.is_judged = false;
    assert_settles(DO_NOTHING, PHASE_CONCLUDING);
    facts.is_judged = true;
    assert_settles(DO_NOTHING, PHASE_DONE);
    assert_int_equal(job.exit_code, 0);
}

TEST(a_verdict_stops_the_ranks_and_gives_the_exit_code_even_if_one_cannot_be_killed) {
    begin(AFTER_STOP_END);
    assert_int_equal(verdict(70, false), DO_STOP_RANKS);
    facts.is_stopping = true;
    assert_settles(DO_NOTHING, PHASE_STOPPING_RANKS);
    facts.is_stopping = false;
    assert_fails_with(70);
}

TEST(a_verdict_from_the_last_round_still_counts) {
    begin(AFTER_STOP_END);
    facts.has_ended = true;
    facts.is_judged = false;
    settle();
    assert_int_equal(verdict(70, false), DO_STOP_RANKS);
    facts.is_judged = true;
    assert_fails_with(70);
}

TEST(a_restart_waits_for_the_host_with_the_store) {
    for (int is_lost = 0; is_lost < 2; is_lost++) {
        begin(AFTER_STOP_END);
        facts.next_attempt = NEXT_ATTEMPT_PENDING;
        verdict(75, true);
        assert_settles(DO_SWEEP, PHASE_SWEEPING);
        assert_settles(DO_NOTHING, PHASE_AWAITING_RESTART);
        facts.next_attempt = is_lost ? NEXT_ATTEMPT_LOST : NEXT_ATTEMPT_READY;
        assert_settles(is_lost ? DO_NOTHING : DO_RESTART, is_lost ? PHASE_DONE : PHASE_RUNNING);
        assert_int_equal(job.exit_code, is_lost ? 75 : 0);
    }
}

TEST(a_launcher_that_restarts_its_workers_and_succeeds_has_the_last_word) {
    begin(AFTER_STOP_AWAIT_LAUNCHER);
    verdict(1, false);
    assert_settles(DO_NOTHING, PHASE_AWAITING_LAUNCHER);
    facts.has_new_ranks = facts.has_ended = true;
    assert_settles(DO_NOTHING, PHASE_DONE);
    assert_int_equal(job.exit_code, 0);
}

TEST(a_launcher_that_does_nothing_for_a_minute_is_ended_unless_it_may_restart) {
    begin(AFTER_STOP_AWAIT_LAUNCHER);
    verdict(75, false);
    now += 59 * NS_PER_S;
    assert_settles(DO_NOTHING, PHASE_AWAITING_LAUNCHER);
    now += 2 * NS_PER_S;
    facts.launcher_restarts = true;
    assert_settles(DO_NOTHING, PHASE_AWAITING_LAUNCHER);
    facts.launcher_restarts = false;
    assert_settles(DO_STOP_STUCK_LAUNCHER, PHASE_STOPPING_LAUNCHER);
    assert_fails_with(75);
}

TEST(a_launcher_that_saw_its_ranks_fail_decides_and_is_not_ended_while_it_works) {
    for (int code = 0; code < 2; code++) {
        begin(AFTER_STOP_AWAIT_LAUNCHER);
        facts.has_failed_rank = facts.launcher_is_busy = true;
        verdict(70, false);
        now += 3600 * NS_PER_S;
        assert_settles(DO_NOTHING, PHASE_AWAITING_LAUNCHER);
        facts.has_ended = true;
        facts.job_exit_code = code;
        settle();
        assert_int_equal(job.exit_code, code ? 70 : 0);
    }
}

TEST(a_mismatch_that_no_rank_failed_of_counts_although_the_launcher_succeeds) {
    begin(AFTER_STOP_AWAIT_LAUNCHER);
    verdict(70, false);
    facts.has_ended = true;
    assert_fails_with(70);
}

TEST(later_jobs_make_up_for_a_mismatch_only_if_a_rank_failed_of_it) {
    for (int has_failed = 0; has_failed < 2; has_failed++) {
        begin(AFTER_STOP_AWAIT_LAUNCHER);
        step((lifecycle_event){.kind = ON_VERDICT, .number = 70, .has_wrong_results = true});
        facts.has_failed_rank = has_failed;
        facts.is_reporting = true;
        assert_settles(DO_NOTHING, PHASE_STOPPING_RANKS);
        facts.has_failed_rank = facts.is_reporting = false;
        facts.has_new_ranks = true;
        assert_settles(DO_NOTHING, PHASE_RUNNING);
        verdict(75, false); /* The second job fails, and is restarted. */
        facts.has_failed_rank = true;
        assert_settles(DO_NOTHING, PHASE_RUNNING);
        facts.has_ended = true;
        settle();
        assert_int_equal(job.exit_code, has_failed ? 0 : 70);
    }
}

TEST(a_signal_reaches_the_ranks_after_the_report_and_the_launcher_after_the_ranks) {
    begin(AFTER_STOP_AWAIT_LAUNCHER);
    assert_int_equal(send_signal(SIGTERM), DO_REPORT_INTERRUPT);
    facts.is_reporting = true;
    assert_settles(DO_NOTHING, PHASE_INTERRUPTING);
    facts.is_reporting = facts.is_judged = false;
    assert_settles(DO_PASS_ON_SIGNAL, PHASE_STOPPING_RANKS);
    assert_settles(DO_STOP_LAUNCHER, PHASE_STOPPING_LAUNCHER);
    assert_fails_with(128 + SIGTERM);
}

TEST(a_second_ctrl_c_does_not_wait_but_an_echo_of_the_first_does) {
    begin(AFTER_STOP_END);
    send_signal(SIGINT);
    assert_int_equal(send_signal(SIGINT), DO_NOTHING);
    now += NS_PER_S;
    assert_int_equal(send_signal(SIGTERM), DO_NOTHING);
    assert_int_equal(send_signal(SIGINT), DO_KILL_NOW);
    assert_fails_with(128 + SIGINT);
}

TEST(a_signal_cancels_a_restart_and_the_verdict_keeps_its_code) {
    begin(AFTER_STOP_END);
    verdict(75, true);
    send_signal(SIGTERM);
    assert_settles(DO_PASS_ON_SIGNAL, PHASE_STOPPING_RANKS);
    assert_fails_with(75);
}

TEST(a_held_job_runs_until_it_is_interrupted) {
    begin(AFTER_STOP_END);
    assert_int_equal(step((lifecycle_event){.kind = ON_HELD_VERDICT, .number = 70}), DO_NOTHING);
    now += 3600 * NS_PER_S;
    assert_settles(DO_NOTHING, PHASE_HOLDING);
    send_signal(SIGINT);
    assert_settles(DO_PASS_ON_SIGNAL, PHASE_STOPPING_RANKS);
    assert_fails_with(70);
}

TEST(a_lost_store_ends_the_job_with_the_code_for_a_retry) {
    begin(AFTER_STOP_END);
    step((lifecycle_event){.kind = ON_STORE_LOST});
    assert_settles(DO_PASS_ON_SIGNAL, PHASE_STOPPING_RANKS);
    assert_fails_with(EXIT_RETRY);
}

TEST(a_notebook_kernel_is_still_watched_after_a_verdict) {
    begin(AFTER_STOP_KEEP_WATCHING);
    verdict(70, false);
    assert_settles(DO_NOTHING, PHASE_RUNNING);
    assert_int_equal(verdict(75, false), DO_STOP_RANKS);
}

TEST(from_any_history_the_supervisor_exits_once_the_job_is_gone) {
    for (uint64_t trial = 1; trial <= 20000; trial++) {
        uint64_t seed = trial;
        begin((after_stop)pick(&seed, 3));
        for (uint32_t events = pick(&seed, 12); events--; now += pick(&seed, 40) * NS_PER_S) {
            facts.is_reporting = !pick(&seed, 4);
            facts.is_stopping = !pick(&seed, 4);
            facts.has_ended = !pick(&seed, 3);
            facts.has_new_ranks = !pick(&seed, 4);
            facts.is_judged = pick(&seed, 2);
            facts.next_attempt = (next_attempt)pick(&seed, 3);
            lifecycle_action action = step(
                (lifecycle_event){.kind = pick(&seed, 2) ? ON_TICK : pick(&seed, ON_STORE_LOST + 1),
                                  .number = SIGINT,
                                  .restarts = pick(&seed, 2)});
            if (action == DO_STOP_LAUNCHER || action == DO_STOP_STUCK_LAUNCHER)
                assert_int_equal(facts.after_stop, AFTER_STOP_AWAIT_LAUNCHER);
        }
        bool was_interrupted = job.signal;
        facts = (job_facts){.after_stop = facts.after_stop, .has_ended = true, .is_judged = true};
        for (int actions = 0; actions < 4; actions++)
            assert_false(settle() == DO_RESTART && was_interrupted);
        assert_int_equal(job.phase, PHASE_DONE);
        assert_true(job.exit_code || !was_interrupted);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_that_succeeds_is_judged_once_more_and_keeps_what_it_left_running),
        cmocka_unit_test(
            a_verdict_stops_the_ranks_and_gives_the_exit_code_even_if_one_cannot_be_killed),
        cmocka_unit_test(a_verdict_from_the_last_round_still_counts),
        cmocka_unit_test(a_restart_waits_for_the_host_with_the_store),
        cmocka_unit_test(a_launcher_that_restarts_its_workers_and_succeeds_has_the_last_word),
        cmocka_unit_test(a_launcher_that_does_nothing_for_a_minute_is_ended_unless_it_may_restart),
        cmocka_unit_test(
            a_signal_reaches_the_ranks_after_the_report_and_the_launcher_after_the_ranks),
        cmocka_unit_test(
            a_launcher_that_saw_its_ranks_fail_decides_and_is_not_ended_while_it_works),
        cmocka_unit_test(a_mismatch_that_no_rank_failed_of_counts_although_the_launcher_succeeds),
        cmocka_unit_test(later_jobs_make_up_for_a_mismatch_only_if_a_rank_failed_of_it),
        cmocka_unit_test(a_second_ctrl_c_does_not_wait_but_an_echo_of_the_first_does),
        cmocka_unit_test(a_signal_cancels_a_restart_and_the_verdict_keeps_its_code),
        cmocka_unit_test(a_held_job_runs_until_it_is_interrupted),
        cmocka_unit_test(a_lost_store_ends_the_job_with_the_code_for_a_retry),
        cmocka_unit_test(a_notebook_kernel_is_still_watched_after_a_verdict),
        cmocka_unit_test(from_any_history_the_supervisor_exits_once_the_job_is_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
