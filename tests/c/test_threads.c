/* Thread counts, and how work is shared. */
#include <fenv.h>
#include <stdatomic.h>

#include "core/plan.h"
#include "harness/testing.h"
#include "problem/verify.h"

static void count_tasks(const void *job, ow_worker *worker) {
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        atomic_fetch_add((atomic_int *)job + task, 1);
}

TEST(each_task_runs_once) {
    for (int threads = 1; threads <= 5; threads++)
        for (int tasks = 0; tasks < 40; tasks += 3) {
            atomic_int runs[41] = {0};
            ow_parallel(&(ow_team){.threads = threads, .pool_size = 5}, tasks, count_tasks, runs);
            for (int task = 0; task < OW_COUNT(runs); task++)
                assert_int_equal(runs[task], task < tasks);
        }
}

TEST(the_count_is_the_calls_then_the_set_one_then_the_hosts) {
    const int by_default = opw_get_num_threads();
    assert_int_equal(ow_thread_count(0, 5), 5);
    assert_ok(opw_set_num_threads(3));
    assert_int_equal(opw_get_num_threads(), 3);
    assert_int_equal(ow_thread_count(0, 5), 3);
    assert_int_equal(ow_thread_count(7, 5), 7);
    assert_refused(opw_set_num_threads(-1), OPW_ERROR_ARGUMENT, "got -1");
    assert_ok(opw_set_num_threads(0));
    assert_int_equal(opw_get_num_threads(), by_default);
}

static void own_pool(void *pool, int count, void (*body)(void *, int), void *context) {
    *(int *)pool = count;
    fesetround(FE_DOWNWARD); /* a pool's threads have modes of their own */
    for (int i = 0; i < count; i++)
        body(context, i);
    assert_int_equal(fegetround(), FE_DOWNWARD);
    fesetround(FE_TONEAREST);
}

/* How many workers a caller's pool is asked for. */
static int workers_for(const char *line, int exec_threads, size_t workspace_factor) {
    const recipe how = recipe_default(1);
    problem parsed;
    instance made;
    opw_plan plan;
    verdict result;
    int workers = 0;
    assert_ok(problem_parse(&parsed, line));
    assert_ok(instance_create(&made, &parsed, &how, false));
    assert_ok(ow_call_init(&plan.call, &made.args));
    assert_ok(ow_plan_choose(&plan, &made.args));
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(&plan) * workspace_factor;
    exec.workspace = test_malloc(exec.workspace_size);
    exec.threads = exec_threads;
    exec.parallel_for = own_pool;
    exec.pool = &workers;
    assert_ok(ow_plan_run(&plan, &made.args, &exec));
    assert_ok(verify(&result, &made, INFINITY));
    assert_int_equal(result.mismatches, 0);
    test_free(exec.workspace);
    instance_destroy(&made);
    return workers;
}

TEST(a_callers_pool_gets_the_work_that_is_worth_it) {
    assert_int_equal(workers_for("quant_matmul 64 512 512 0 1 threads=4 out=float32", 0, 1), 4);
    assert_int_equal(workers_for("quant_matmul 64 512 512 0 1 threads=4", 2, 1), 2);
    assert_int_equal(workers_for("quant_matmul 64 512 512 0 1 threads=2", 8, 1), 2);
    assert_int_equal(workers_for("quant_matmul 64 512 512 0 1 threads=2", 8, 4), 8);
    assert_int_equal(workers_for("quant_matmul 4 64 64 0 1 threads=4", 0, 1), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        cmocka_unit_test(the_count_is_the_calls_then_the_set_one_then_the_hosts),
        cmocka_unit_test(a_callers_pool_gets_the_work_that_is_worth_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
