#include "unit.h"

#include "sample_job.h"
#include "simulator.h"

#include <stdio.h>

static bool is_proved(const finding *found) {
    return found->verdict && found->basis >= BASIS_SETTLING;
}

TEST(ten_thousand_random_programs_get_the_right_verdict_and_no_false_one) {
    int outcomes[VERDICT_COUNT] = {0};
    for (uint64_t seed = 1; seed <= 10000; seed++) {
        simulation *run = simulation_new(seed);
        finding found;
        bool was_condemned = false, runs = true;
        for (int quiet_looks = 0; quiet_looks < 2; quiet_looks += !runs) {
            runs = simulation_step(run);
            snapshot job = simulation_observe(run);
            assert_int_equal(judge(&job, &found), INSTEP_OK);
            was_condemned |= is_proved(&found);
            if (quiet_looks == 0 || runs)
                finding_free(&found);
        }
        verdict truth = simulation_truth(run);
        if (found.verdict != truth || was_condemned != (truth != VERDICT_NONE) ||
            (truth && found.basis != BASIS_PROVED))
            print_error("seed %d: %s, but the truth is %s\n", (int)seed,
                        verdict_name(found.verdict), verdict_name(truth));
        assert_int_equal(found.verdict, truth);
        assert_int_equal(was_condemned, truth != VERDICT_NONE);
        assert_true(!truth || found.basis == BASIS_PROVED);
        outcomes[truth]++;
        finding_free(&found);
        simulation_free(run);
    }
    for (int kind = VERDICT_NONE; kind <= VERDICT_EXITED; kind++)
        assert_true(outcomes[kind] > 300);
}

static void expect(sample_fault fault, verdict kind, basis grounds, int suspect) {
    pool memory = {0};
    snapshot job = sample_job(&memory, 512, fault);
    finding found;
    assert_int_equal(judge(&job, &found), INSTEP_OK);
    assert_int_equal(found.verdict, kind);
    assert_int_equal(found.basis, grounds);
    assert_int_equal(found.suspect_count, suspect >= 0);
    assert_true(suspect < 0 || found.suspects[0] == suspect);
    finding_free(&found);
    pool_free(&memory);
}

TEST(a_chain_through_tensor_pipeline_and_data_groups_leads_to_its_root) {
    expect(SAMPLE_STALL, VERDICT_STALL, BASIS_TIMED, SAMPLE_CULPRIT);
    expect(SAMPLE_MISMATCH, VERDICT_MISMATCH, BASIS_PROVED, SAMPLE_CULPRIT);
    expect(SAMPLE_KILLED, VERDICT_EXITED, BASIS_PROVED, SAMPLE_CULPRIT);
}

TEST(a_rank_that_cannot_be_seen_is_never_blamed) {
    expect(SAMPLE_UNTAPPED, VERDICT_STALL, BASIS_TIMED, -1);
    expect(SAMPLE_CUT_OFF, VERDICT_TRANSPORT, BASIS_TIMED, -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ten_thousand_random_programs_get_the_right_verdict_and_no_false_one),
        cmocka_unit_test(a_chain_through_tensor_pipeline_and_data_groups_leads_to_its_root),
        cmocka_unit_test(a_rank_that_cannot_be_seen_is_never_blamed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
