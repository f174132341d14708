#include "harness/differential.h"

#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

#include "core/plan.h"
#include "draws/guarded.h"
#include "harness/testing.h"
#include "problem/verify.h"

static char running[4096];

static void report_fault(int number) {
    const ssize_t written = write(STDERR_FILENO, running, strlen(running));
    _exit(written < 0 ? 1 : 128 + number);
}

static void backwards_in_turn(void *pool, int count, void (*body)(void *, int), void *context) {
    (void)pool;
    while (count--)
        body(context, count);
}

static void run_once(instance *made, const problem *drawn, const recipe *how, int threads,
                     const char *replay) {
    assert_ok(instance_create(made, drawn, how, false));
    made->args.threads = threads;
    opw_plan plan;
    assert_ok(ow_call_init(&plan.call, &made->args));
    assert_ok(ow_plan_choose(&plan, &made->args));

    ow_text text = ow_text_in(running, sizeof running);
    ow_text_add(&text, "%s\n", replay);
    ow_text_add_call(&text, &plan.call);
    ow_text_add(&text, " threads=%d # ", threads);
    ow_text_add_kernel(&text, &plan);
    ow_text_add(&text, "\n");

    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(&plan);
    exec.workspace = how->allocate(exec.workspace_size);
    memset(exec.workspace, 0xff, exec.workspace_size);
    exec.parallel_for = threads > 2 ? backwards_in_turn : NULL;
    assert_ok(ow_plan_run(&plan, &made->args, &exec));
    how->release(exec.workspace, exec.workspace_size);
}

static void check_on_this_tier(const problem *drawn, uint64_t seed, flavour values,
                               const char *replay) {
    static const int threads[PLACEMENTS] = {1, 2, 7};
    const ow_op *op = drawn->args.op;
    char *first[OW_MAX_TENSORS] = {NULL};
    for (int run = 0; run < PLACEMENTS; run++) {
        const recipe how =
            recipe_guarded(seed, (placement)((seed + (uint64_t)run) % PLACEMENTS), values);
        instance made;
        verdict result = {0};
        run_once(&made, drawn, &how, threads[run], replay);
        if (run == 0)
            assert_ok(verify(&result, &made, INFINITY));
        if (result.mismatches)
            fail_msg("%s%" PRId64 " mismatches; %s", running, result.mismatches, result.first);
        for (int i = 0; i < ow_tensor_count(op); i++) {
            const buffer *tensor = &made.tensor[i];
            if (tensor->bytes && run == 0)
                first[i] = memcpy(test_malloc(tensor->bytes), tensor->tensor.data, tensor->bytes);
            else if (first[i] && memcmp(first[i], tensor->tensor.data, tensor->bytes) != 0)
                fail_msg("%s`%s` differs from the run on one thread", running,
                         op->params[i].info.name);
        }
        instance_destroy(&made);
    }
    for (int i = 0; i < ow_tensor_count(op); i++)
        if (first[i])
            test_free(first[i]);
}

static bool repeats_the_tier_below(const ow_tier *tier, const problem *drawn) {
    for (int i = 0; i < ow_tensor_count(drawn->args.op); i++)
        if (drawn->tensor[i].is_present && has_own_kernels(tier, drawn->tensor[i].dtype))
            return false;
    return true;
}

void check_against_reference(const char *name, draw_sizes *draw, int cases) {
    signal(SIGSEGV, report_fault);
    const double usual_cycles = ow_cycles_per_thread;
    for (test_case it = first_case(name, cases); next_case(&it);) {
        const int number = it.number;
        /* Tiny caches cut small problems into many blocks. */
        const int64_t l1_bytes = (rng_bits(&it.source) % 2 ? (number % 4 < 2 ? 32 : 48) : 8) << 10;
        ow_cycles_per_thread = number % 2 ? 1 : usual_cycles;
        for (const ow_tier *tier = NULL; next_tier(&tier);) {
            ow_cpu_pretend(&(ow_cpu){tier->isa, l1_bytes, l1_bytes > 8 << 10 ? 1 << 20 : 32 << 10,
                                     .uarch = number / 4 % OW_UARCH_COUNT});
            problem drawn;
            assert_ok(draw_problem(&drawn, it.op, draw, number, it.source));
            if (!repeats_the_tier_below(tier, &drawn))
                check_on_this_tier(&drawn, it.data_seed, it.values, it.replay);
        }
    }
    ow_cycles_per_thread = usual_cycles;
    signal(SIGSEGV, SIG_DFL);
}
