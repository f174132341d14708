/* Every op beside other callers, on a caller's threads, after a fork and in a caller's
 * floating-point mode. `make test-races` also runs this under ThreadSanitizer. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include <fenv.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/sample.h"
#include "harness/testing.h"
#include "machine/fp_mode.h"

TEST(a_callers_threads_give_the_same_bits) {
    int ops = 0, threaded = 0;
    FOR_EACH_OP (op) {
        sample it;
        int workers = 0;
        sample_open(&it, op);
        sample_set_threads(&it, 5);
        planned with = sample_plan(&it);
        with.exec.parallel_for = on_own_threads;
        with.exec.pool = &workers;
        assert_ok(sample_run(&it, &with));
        assert_int_equal(sample_digest(&it), digest_of_a_call(op, 1));
        planned_destroy(&with);
        sample_close(&it);
        ops++;
        threaded += workers > 0;
    }
    assert_true(2 * threaded > ops); /* the others make one task of so small a problem */
}

typedef struct caller {
    sample call;
    planned with; /* without a plan, it calls in one step */
    pthread_t thread;
    bool is_right;
} caller;

static void *call_and_fail(void *given) {
    caller *it = given;
    const opw_status status =
        it->with.plan ? sample_run(&it->call, &it->with) : sample_call(&it->call);
    it->is_right = status == OPW_OK && opw_call(it->call.name, NULL, 0) != OPW_OK &&
                   strstr(opw_last_error(), it->call.name) && opw_set_num_threads(0) == OPW_OK;
    return NULL;
}

/* They share their inputs, and two of them a plan. */
static void check_concurrent_callers(const ow_op *op) {
    caller callers[4] = {0};
    for (int i = 0; i < OW_COUNT(callers); i++) {
        sample_open(&callers[i].call, op);
        sample_set_threads(&callers[i].call, 2);
        for (int input = 0; input < op->info.input_count; input++)
            if (!sample_writes(&callers[i].call, input))
                callers[i].call.list[input] = callers[0].call.list[input];
    }
    planned second = sample_plan(&callers[1].call);
    callers[0].with = sample_plan(&callers[0].call);
    callers[1].with = (planned){callers[0].with.plan, second.exec};
    callers[1].with.exec.parallel_for = on_own_threads;
    for (int i = 0; i < OW_COUNT(callers); i++)
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call_and_fail, &callers[i]), 0);
    for (int i = 0; i < OW_COUNT(callers); i++)
        pthread_join(callers[i].thread, NULL);
    const uint64_t alone = digest_of_a_call(op, 1);
    for (int i = 0; i < OW_COUNT(callers); i++) {
        assert_true(callers[i].is_right);
        assert_int_equal(sample_digest(&callers[i].call), alone);
        sample_close(&callers[i].call);
    }
    planned_destroy(&callers[0].with);
    planned_destroy(&second);
}

TEST(concurrent_callers_keep_their_results_and_errors_apart) {
    assert_null(opw_op_find("mine"));
    FOR_EACH_OP (op)
        check_concurrent_callers(op);
    assert_non_null(strstr(opw_last_error(), "mine"));
}

TEST(a_child_that_is_forked_after_threaded_work_does_not_hang) {
    uint64_t all = 0;
    FOR_EACH_OP (op)
        all += digest_of_a_call(op, 3);
    const pid_t child = fork();
    if (child == 0) {
        alarm(600);
        FOR_EACH_OP (op)
            all -= digest_of_a_call(op, 3);
        _exit(all != 0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

/* Rounds upward, flushes subnormals and, where the CPU can, traps. Returns that mode. */
static ow_fp_mode enter_strange_mode(void) {
#ifdef __aarch64__
    ow_fp_mode_set(1 << 24);
#else
    ow_fp_mode_set(OW_FP_FLUSH);
#endif
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    return ow_fp_mode_get();
}

TEST(the_callers_floating_point_mode_is_ignored_and_kept) {
    FOR_EACH_OP (op) {
        sample it, judged;
        sample_open(&it, op);
        sample_open(&judged, op);
        sample_set_threads(&it, 2);
        const ow_fp_mode strange = enter_strange_mode();
        const bool ran = sample_call(&it) == OPW_OK &&
                         opw_call_reference(judged.name, judged.list, judged.count) == OPW_OK;
        const ow_fp_mode after = ow_fp_mode_get();
        fesetenv(FE_DFL_ENV);
        ow_fp_mode_set(OW_FP_DEFAULT);
        assert_true(ran);
        assert_int_equal(after, strange);
        assert_int_equal(sample_digest(&it), digest_of_a_call(op, 1));
        sample_close(&it);
        sample_close(&judged);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_callers_threads_give_the_same_bits),
        cmocka_unit_test(concurrent_callers_keep_their_results_and_errors_apart),
        cmocka_unit_test(a_child_that_is_forked_after_threaded_work_does_not_hang),
        cmocka_unit_test(the_callers_floating_point_mode_is_ignored_and_kept),
    };
    ow_cycles_per_thread = 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
