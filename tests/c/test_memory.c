/* What every op allocates. The linker sends the library's calls of the allocator through here. */
#include "harness/sample.h"
#include "harness/testing.h"

static _Atomic int requests, live;
static int failing = -1; /* the request that gets no memory */

static bool grants(void) {
    return requests++ != failing;
}

static void *counted(void *memory) {
    live += memory != NULL;
    return memory;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
typedef int comparison(const void *, const void *);
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t), *__wrap_calloc(size_t, size_t), *__wrap_aligned_alloc(size_t, size_t);
void *__real_realloc(void *, size_t), *__wrap_realloc(void *, size_t);
void __real_free(void *), __real_qsort(void *, size_t, size_t, comparison *);
void __wrap_free(void *), __wrap_qsort(void *, size_t, size_t, comparison *);

void *__wrap_malloc(size_t size) {
    return grants() ? counted(__real_malloc(size)) : NULL;
}

void *__wrap_calloc(size_t count, size_t size) {
    return grants() ? counted(__real_calloc(count, size)) : NULL;
}

void *__wrap_aligned_alloc(size_t alignment, size_t size) {
    return grants() ? counted(__real_aligned_alloc(alignment, size)) : NULL;
}

void *__wrap_realloc(void *memory, size_t size) {
    if (!grants())
        return NULL;
    live -= memory != NULL;
    return counted(__real_realloc(memory, size));
}

void __wrap_free(void *memory) {
    live -= memory != NULL;
    __real_free(memory);
}

/* It allocates behind our back, but copes without. */
void __wrap_qsort(void *items, size_t count, size_t size, comparison *compare) {
    requests += failing < 0;
    __real_qsort(items, count, size, compare);
}
// NOLINTEND(bugprone-reserved-identifier)

static opw_status plan_and_destroy(const char *name, const opw_arg *list, size_t count) {
    opw_plan *plan;
    const opw_status status = opw_call_plan(name, list, count, &plan);
    assert_true((status == OPW_OK) == (plan != NULL));
    opw_plan_destroy(plan);
    return status;
}

/* Returns how many allocations the call makes. */
static int fail_each_allocation(const ow_op *op,
                                opw_status (*verb)(const char *, const opw_arg *, size_t),
                                const char *words) {
    sample it;
    sample_open(&it, op);
    const uint64_t before = sample_digest(&it);
    for (int turn = 0;; turn++) {
        requests = live = 0;
        failing = turn;
        const opw_status status = verb(it.name, it.list, it.count);
        failing = -1;
        assert_int_equal(live, 0);
        if (requests <= turn) {
            assert_ok(status);
            sample_close(&it);
            return turn;
        }
        assert_refused(status, OPW_ERROR_OUT_OF_MEMORY, words);
        if (sample_digest(&it) != before)
            fail_msg("%s wrote before allocation %d failed", it.name, turn);
    }
}

TEST(each_allocation_may_fail_without_a_write_or_a_leak) {
    int workspaces = 0, by_references = 0;
    FOR_EACH_OP (op) {
        assert_int_equal(fail_each_allocation(op, plan_and_destroy, op->info.name), 1);
        workspaces += fail_each_allocation(op, opw_call, op->info.name);
        by_references += fail_each_allocation(op, opw_call_reference, op->info.name);
    }
    assert_true(workspaces > 0 && by_references > 0);
}

TEST(a_run_allocates_nothing) {
    FOR_EACH_OP (op)
        for (const ow_tier *tier = NULL; next_tier(&tier);) {
            sample it;
            sample_open(&it, op);
            sample_set_threads(&it, 3);
            planned with = sample_plan(&it);
            requests = 0;
            assert_ok(sample_run(&it, &with));
            assert_int_equal(requests, 0);
            planned_destroy(&with);
            sample_close(&it);
        }
}

/* Two calls, so that the program's arrays grow. */
static opw_status record_and_finish(opw_program **program, const char *name, const opw_arg *list,
                                    size_t count) {
    opw_tensor spare;
    opw_status status = opw_program_create(3, program);
    for (int i = 0; i < 2 && status == OPW_OK; i++)
        if ((status = opw_program_tensor(*program, OPW_INT8, 0, NULL, &spare)) == OPW_OK)
            status = opw_call_record(*program, name, list, count);
    return status == OPW_OK ? opw_program_finish(*program, &spare, 1) : status;
}

static opw_status record_and_destroy(const char *name, const opw_arg *list, size_t count) {
    opw_program *program;
    const opw_status status = record_and_finish(&program, name, list, count);
    opw_program_destroy(program);
    return status;
}

TEST(a_program_survives_each_failed_allocation_and_runs_without_any) {
    const ow_op *op = ow_op_find("attention");
    assert_true(fail_each_allocation(op, record_and_destroy, "no memory") > 5);

    sample it;
    opw_program *program;
    sample_open(&it, op);
    sample_set_threads(&it, 3);
    assert_ok(record_and_finish(&program, it.name, it.list, it.count));
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_program_workspace_size(program);
    exec.workspace = malloc(exec.workspace_size);
    const opw_tensor spare = opw_dense_tensor(&(char){0}, OPW_INT8, 0, NULL);
    assert_ok(opw_program_run(program, &spare, 1, &exec)); /* which may start the threads */
    requests = 0;
    assert_ok(opw_program_run(program, &spare, 1, &exec));
    assert_int_equal(requests, 0);
    free(exec.workspace);
    opw_program_destroy(program);
    sample_close(&it);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_may_fail_without_a_write_or_a_leak),
        cmocka_unit_test(a_run_allocates_nothing),
        cmocka_unit_test(a_program_survives_each_failed_allocation_and_runs_without_any),
    };
    ow_cycles_per_thread = 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
