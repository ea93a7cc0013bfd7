/* Tests the rules on simulated programs and on constructed snapshots. */
#include "unit.h"

#include "report/report.h"
#include "sample_job.h"
#include "simulator.h"

#include <stdio.h>

/*
 * Checks that the simulator agrees with each suspect. Returns whether the rank with the planted bug
 * is among them.
 */
static bool check_suspects(const simulation *run, const snapshot *job, const finding *found) {
    int culprit = simulation_culprit(run), callers = 0;
    bool names_culprit = false;
    for (int r = 0; r < job->size; r++)
        callers += found->roles[r].call && !found->roles[r].wait;
    for (size_t i = 0; i < found->suspect_count; i++) {
        int rank = found->suspects[i];
        names_culprit |= rank == culprit;
        if (found->kind == FINDING_MISMATCH)
            assert_non_null(found->roles[rank].call);
        if (found->kind == FINDING_DEADLOCK)
            assert_true(simulation_is_stuck(run, rank));
        if (found->kind == FINDING_EXITED)
            assert_true(simulation_left_too_early(run, rank));
    }
    if (found->kind == FINDING_EXITED)
        assert_int_equal(found->suspect_count, 1);
    if (found->kind == FINDING_MISMATCH && callers > 2) /* the others are a majority */
        assert_true(found->suspect_count == 1 && names_culprit);
    return names_culprit;
}

TEST(ten_thousand_random_programs_get_the_right_verdict_and_suspects_and_no_false_one) {
    int outcomes[VERDICT_KINDS] = {0}, blamed[VERDICT_KINDS] = {0}, rightly[VERDICT_KINDS] = {0};
    for (uint64_t seed = 1; seed <= 10000; seed++) {
        simulation *run = simulation_new(seed);
        findings found = {0};
        snapshot job = {0};
        bool was_condemned = false, runs = true;
        for (int quiet_looks = 0; quiet_looks < 2; quiet_looks += !runs) {
            findings_free(&found);
            runs = simulation_step(run);
            job = simulation_observe(run);
            assert_int_equal(judge(&job, &found), INSTEP_OK);
            was_condemned |= found.cause && finding_is_proved(found.cause);
        }
        finding_kind truth = simulation_truth(run),
                     kind = found.cause ? found.cause->kind : FINDING_NONE;
        if (kind != truth || was_condemned != (truth != FINDING_NONE))
            print_error("seed %d: %s, but the truth is %s\n", (int)seed, kind_name(kind),
                        kind_name(truth));
        assert_int_equal(kind, truth);
        assert_int_equal(was_condemned, truth != FINDING_NONE);
        if (found.cause) {
            assert_int_equal(found.cause->confidence, CONFIDENCE_PROVED);
            rightly[kind] += check_suspects(run, &job, found.cause);
            blamed[kind] += found.cause->suspect_count > 0;
        }
        outcomes[truth]++;
        findings_free(&found);
        simulation_free(run);
    }
    for (int kind = FINDING_NONE; kind <= FINDING_EXITED; kind++)
        assert_true(outcomes[kind] > 300);
    /*
     * The share is below 100% because these programs have no repeating pattern for the culprit to
     * break, and a moved call can leave another rank alone in a cycle.
     */
    const int least_percent[] = {
        [FINDING_MISMATCH] = 95, [FINDING_DEADLOCK] = 60, [FINDING_EXITED] = 95};
    for (int kind = FINDING_MISMATCH; kind <= FINDING_EXITED; kind++)
        assert_true(blamed[kind] > 300 &&
                    100 * rightly[kind] >= least_percent[kind] * blamed[kind]);
}

static void expect(sample_fault fault, finding_kind kind, confidence certainty, int suspect) {
    pool memory = {0};
    snapshot job = sample_job(&memory, 512, fault);
    findings found;
    assert_int_equal(judge(&job, &found), INSTEP_OK);
    assert_int_equal(found.cause->kind, kind);
    assert_int_equal(found.cause->confidence, certainty);
    assert_int_equal(found.cause->suspect_count, suspect >= 0);
    assert_true(suspect < 0 || found.cause->suspects[0] == suspect);
    findings_free(&found);
    pool_free(&memory);
}

TEST(a_chain_through_tensor_pipeline_and_data_groups_leads_to_its_root) {
    expect(SAMPLE_STALL, FINDING_STALL, CONFIDENCE_TIMED, SAMPLE_CULPRIT);
    expect(SAMPLE_MISMATCH, FINDING_MISMATCH, CONFIDENCE_PROVED, SAMPLE_CULPRIT);
    expect(SAMPLE_KILLED, FINDING_EXITED, CONFIDENCE_PROVED, SAMPLE_CULPRIT);
}

TEST(a_rank_that_cannot_be_seen_is_never_blamed) {
    expect(SAMPLE_UNTAPPED, FINDING_STALL, CONFIDENCE_TIMED, -1);
    expect(SAMPLE_CUT_OFF, FINDING_TRANSPORT, CONFIDENCE_TIMED, -1);
}

/* Ranks 0 and 1 made a pair and then a trio. Rank 2 made only the trio, in the pair's place. */
TEST(a_rank_that_gloo_let_out_of_the_wrong_group_is_still_a_mismatch) {
    enum { CREATIONS = 9, PAIR, TRIO, EARLY_TRIO };
    const member_list pair = {(int32_t[]){0, 1}, 2, 1}, trio = {(int32_t[]){0, 1, 2}, 3, 2};
    const uint64_t ids[] = {PAIR, TRIO, EARLY_TRIO};
    sequence_view groups[3];
    call made[3];
    for (int i = 0; i < 3; i++) {
        groups[i] = (sequence_view){.id = ids[i],
                                    .group = ids[i],
                                    .issued = 1,
                                    .name = "",
                                    .members = i ? &trio : &pair,
                                    .stack = &empty_stack,
                                    .kind = SEQUENCE_GROUP,
                                    .flags = ids[i] == TRIO ? 0 : SEQUENCE_MET};
        made[i] = (call){.op = OP_NEW_GROUP,
                         .sequence = CREATIONS,
                         .position = 2 + (ids[i] == TRIO),
                         .count = ids[i],
                         .site.stack = &empty_stack};
    }
    wait_view wait = {.call = made[1], .stack = &empty_stack, .detail = ""};
    wait.call.sequence = TRIO;
    wait.call.position = 1;
    ledger_view views[3];
    rank_state ranks[3];
    for (int r = 0; r < 3; r++) {
        views[r] = empty_view();
        views[r].rank = r;
        views[r].sequences = r < 2 ? groups : groups + 2;
        views[r].calls = r < 2 ? made : made + 2;
        views[r].sequence_count = views[r].call_count = r < 2 ? 2 : 1;
        views[r].waits = &wait;
        views[r].wait_count = r < 2;
        ranks[r] = (rank_state){
            .presence = r < 2 ? RANK_ALIVE : RANK_ENDED, .view = &views[r], .host = ""};
    }
    findings found;
    assert_int_equal(judge(&(snapshot){.now_ns = NS_PER_S, .ranks = ranks, .size = 3}, &found),
                     INSTEP_OK);
    assert_int_equal(found.cause->kind, FINDING_MISMATCH);
    assert_true(found.cause->suspect_count == 1 && found.cause->suspects[0] == 2);
    findings_free(&found);
}

/* Ranks 1 and 2 wait to make their pair. In its place rank 0 has made a pair with rank 1. */
static bool is_intruder_found(uint64_t gpu_identity) {
    enum { CREATIONS = 9, LOW_PAIR, HIGH_PAIR };
    const member_list members[] = {{(int32_t[]){0, 1}, 2, 1}, {(int32_t[]){1, 2}, 2, 2}};
    sequence_view groups[2];
    call made[2];
    for (int i = 0; i < 2; i++) {
        uint64_t id = i ? HIGH_PAIR : LOW_PAIR;
        groups[i] = (sequence_view){.id = id,
                                    .group = id,
                                    .issued = 1,
                                    .name = "",
                                    .members = &members[i],
                                    .stack = &empty_stack,
                                    .kind = SEQUENCE_GROUP,
                                    .flags = i ? 0 : SEQUENCE_MET};
        made[i] = (call){.op = OP_NEW_GROUP,
                         .sequence = CREATIONS,
                         .position = 2,
                         .count = id,
                         .site.stack = &empty_stack};
    }
    wait_view wait = {.call = made[1], .stack = &empty_stack, .detail = ""};
    wait.call.sequence = HIGH_PAIR;
    wait.call.position = 1;
    ledger_view views[3];
    rank_state ranks[3];
    for (int r = 0; r < 3; r++) {
        views[r] = empty_view();
        views[r].rank = r;
        views[r].gpu_identity = gpu_identity * ((uint64_t)r + 1);
        views[r].sequences = &groups[r > 0];
        views[r].calls = &made[r > 0];
        views[r].sequence_count = views[r].call_count = 1;
        views[r].waits = &wait;
        views[r].wait_count = r > 0;
        ranks[r] = (rank_state){.presence = RANK_ALIVE, .view = &views[r], .host = ""};
    }
    findings found;
    assert_int_equal(judge(&(snapshot){.now_ns = NS_PER_S, .ranks = ranks, .size = 3}, &found),
                     INSTEP_OK);
    bool is_found = found.cause && found.cause->kind == FINDING_MISMATCH;
    findings_free(&found);
    return is_found;
}

TEST(an_unused_group_under_a_shared_name_is_a_fault_only_off_the_gpu) {
    assert_true(is_intruder_found(0));
    assert_false(is_intruder_found(1));
}

/*
 * Rank 2 waits for a message that rank 1 sends after a broadcast from rank 0, to which the root has
 * come. No rank uses any CPU. Returns how sure the rules are of a cycle, or -1 if they see none.
 */
static int judge_late_root(int64_t root_came_ns, bool root_wants_a_core) {
    enum { GROUP = 1, COLLECTIVES };
    const int64_t now = 100 * NS_PER_S;
    const member_list all = {(int32_t[]){0, 1, 2}, 3, 2};
    const uint64_t channel = channel_id(GROUP, 1, 2, 0);
    sequence_view sequences[3][2];
    wait_view waits[3];
    thread_state threads[3];
    ledger_view views[3];
    rank_state ranks[3];
    for (int r = 0; r < 3; r++) {
        const sequence_view base = {.group = GROUP, .issued = 1, .name = "", .stack = &empty_stack};
        sequences[r][0] = sequences[r][1] = base;
        sequences[r][0].id = GROUP;
        sequences[r][0].kind = SEQUENCE_GROUP;
        sequences[r][0].flags = SEQUENCE_MET;
        sequences[r][0].members = &all;
        sequences[r][1].id = r < 2 ? COLLECTIVES : channel;
        sequences[r][1].kind = r < 2 ? SEQUENCE_COLLECTIVE : SEQUENCE_RECV;
        sequences[r][1].peer = 1;
        int64_t since = r ? NS_PER_S : now - root_came_ns;
        waits[r] = (wait_view){.call = {.op = r < 2 ? OP_BROADCAST : OP_RECV,
                                        .sequence = sequences[r][1].id,
                                        .position = 1,
                                        .peer = r == 2,
                                        .time_ns = since,
                                        .site.stack = &empty_stack},
                               .stack = &empty_stack,
                               .detail = "",
                               .since_ns = since,
                               .thread = r + 1};
        threads[r] = (thread_state){r + 1,
                                    r + 1,
                                    "",
                                    "",
                                    &empty_stack,
                                    &empty_stack,
                                    .is_running = !r && root_wants_a_core};
        views[r] = empty_view();
        views[r].rank = r;
        views[r].sequences = sequences[r];
        views[r].sequence_count = 2;
        views[r].calls = &waits[r].call;
        views[r].waits = &waits[r];
        views[r].call_count = views[r].wait_count = 1;
        ranks[r] = (rank_state){.presence = RANK_ALIVE,
                                .view = &views[r],
                                .host = "",
                                .process = r + 1,
                                .idle_since_ns = since,
                                .stacks_ns = now,
                                .threads = &threads[r],
                                .thread_count = 1};
    }
    findings found;
    assert_int_equal(judge(&(snapshot){.now_ns = now, .ranks = ranks, .size = 3}, &found),
                     INSTEP_OK);
    int sureness = found.cause && found.cause->is_cycle ? (int)found.cause->confidence : -1;
    assert_true(sureness >= 0 || !found.cause || found.cause->confidence == CONFIDENCE_TIMED);
    findings_free(&found);
    return sureness;
}

TEST(a_root_that_waits_for_a_core_is_not_deadlocked) {
    assert_int_equal(judge_late_root(100 * NS_PER_MS, false), -1);
    assert_int_equal(judge_late_root(NS_PER_S, false), -1);
    assert_int_equal(judge_late_root(10 * NS_PER_S, true), CONFIDENCE_TIMED);
    assert_int_equal(judge_late_root(10 * NS_PER_S, false), CONFIDENCE_PROVED);
}

TEST(warnings_are_listed_beside_the_cause) {
    pool memory = {0};
    snapshot job = sample_job(&memory, 80, SAMPLE_STALL);
    const member_list odd = {(int32_t[]){7}, 1, 1};
    const rank_event events[] = {
        {.kind = EVENT_MESSAGE, .text = "hello", .stack = &empty_stack},
        {.kind = EVENT_DIVERGED, .text = "bias", .ranks = &odd, .stack = &empty_stack}};
    for (int r = 3; r <= 4; r++) { /* they share a GPU, and record the same events */
        ledger_view *view = (ledger_view *)job.ranks[r].view;
        view->gpu_identity = 99;
        view->events = events;
        view->event_count = COUNT_OF(events);
    }
    findings found;
    assert_int_equal(judge(&job, &found), INSTEP_OK);
    const finding *diverged = found.first, *gpu = found.cause->next;
    assert_true(diverged->next == found.cause && found.cause->kind == FINDING_STALL);
    assert_true(gpu->kind == FINDING_GPU_MISUSE && gpu->is_warning &&
                gpu->reason == REASON_SHARED_GPU);
    assert_memory_equal(gpu->suspects, ((int[]){3, 4}), 2 * sizeof(int));
    assert_true(diverged->kind == FINDING_DIVERGED && diverged->suspects[0] == 7 && !gpu->next);
    text words = {0};
    text_add_warning(&words, &job, gpu);
    assert_contains(text_string(&words), "ranks 3 and 4 use the same GPU");
    text_free(&words);
    findings_free(&found);
    assert_int_equal(judge_warnings(&job, &found), INSTEP_OK);
    assert_true(!found.cause && found.first->next->kind == FINDING_GPU_MISUSE);
    findings_free(&found);
    pool_free(&memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            ten_thousand_random_programs_get_the_right_verdict_and_suspects_and_no_false_one),
        cmocka_unit_test(a_chain_through_tensor_pipeline_and_data_groups_leads_to_its_root),
        cmocka_unit_test(a_root_that_waits_for_a_core_is_not_deadlocked),
        cmocka_unit_test(warnings_are_listed_beside_the_cause),
        cmocka_unit_test(a_rank_that_cannot_be_seen_is_never_blamed),
        cmocka_unit_test(an_unused_group_under_a_shared_name_is_a_fault_only_off_the_gpu),
        cmocka_unit_test(a_rank_that_gloo_let_out_of_the_wrong_group_is_still_a_mismatch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
