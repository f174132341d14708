#include "bench/measure.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "bench/ceiling.h"
#include "bench/median.h"
#include "core/launch.h"
#include "machine/os.h"

enum {
    FEWEST_ROUNDS = 3,
    MOST_ROUNDS = 11,
    /* Below this many operations a byte, time depends on where the bytes are. In a model they are
     * in memory, as each layer evicts the last. */
    COLD_INTENSITY = 128,
    MOST_COPIES = 4096
};
static const double ROUND_SECONDS = 0.02, TOTAL_SECONDS = 0.6, REFERENCE_OPERATIONS = 5e8;

typedef struct trial {
    instance data;
    opw_plan plan;
    opw_exec exec;
    double read_bytes, written_bytes, updated_bytes; /* the last are among both others */
    /* The large tensors rotate through copies of themselves. */
    int64_t copies, next_copy;
    char *pool[OW_MAX_TENSORS];
    char *arena; /* holds the pools */
    int64_t arena_bytes;
} trial;

static int64_t pool_stride(const buffer *tensor) {
    return ow_round_up((int64_t)tensor->bytes, OW_CACHE_LINE);
}

static double count_rows(const ow_view *view) {
    return view->numel ? (double)view->numel / (double)view->shape[view->rank - 1] : 0;
}

/* Of a table or a cache, a call may touch only a few rows. */
static double share_used(const ow_call *call, int index) {
    const char *name = tensor_test_data_of(&call->op->params[index])->rows_used;
    for (int i = 0; name && i < ow_tensor_count(call->op); i++) {
        const ow_view *by = ow_call_tensor(call, i);
        if (!by || strcmp(call->op->params[i].info.name, name) != 0)
            continue;
        const double rows = ow_dtype_is_float(by->dtype) ? count_rows(by) : (double)by->numel;
        return fmin(rows / fmax(count_rows(&call->tensor[index]), 1), 1);
    }
    return 1;
}

static void count_bytes(trial *run) {
    const ow_call *call = &run->plan.call;
    for (int i = 0; i < ow_tensor_count(call->op); i++) {
        const ow_param *param = &call->op->params[i];
        if (!ow_call_tensor(call, i) || ow_param_is(param, OPW_PARAM_SHAPE_ONLY))
            continue;
        const double bytes = share_used(call, i) * fmin((double)ow_view_bytes(&call->tensor[i]),
                                                        (double)run->data.tensor[i].bytes);
        run->read_bytes += ow_param_is(param, OPW_PARAM_OUTPUT) ? 0 : bytes;
        run->written_bytes += ow_param_is(param, OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE) ? bytes : 0;
        run->updated_bytes += ow_param_is(param, OPW_PARAM_IN_PLACE) ? bytes : 0;
    }
}

static opw_status make_copies(trial *run) {
    const ow_op *op = run->data.args.op;
    const buffer *tensors = run->data.tensor;
    size_t all = 0;
    int64_t large = 0;
    for (int i = 0; i < ow_tensor_count(op); i++)
        all += tensors[i].bytes;
    for (int i = 0; i < ow_tensor_count(op); i++)
        large += tensors[i].bytes > all / 8 ? pool_stride(&tensors[i]) : 0;
    if (large == 0 || large >= COLD_BYTES)
        return OPW_OK;
    run->copies = ow_min(ow_ceil_div(COLD_BYTES, large), MOST_COPIES);
    run->arena_bytes = run->copies * large;
    char *next = run->arena = run->data.made_with.allocate((size_t)run->arena_bytes);
    if (!next)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, op->info.name, "no memory for cold copies");
    for (int i = 0; i < ow_tensor_count(op); i++) {
        run->pool[i] = tensors[i].bytes > all / 8 ? next : NULL;
        for (int64_t copy = 0; run->pool[i] && copy < run->copies;
             copy++, next += pool_stride(&tensors[i]))
            memcpy(next, tensors[i].tensor.data, tensors[i].bytes);
    }
    return OPW_OK;
}

/* The mean time of as many calls as fill a round. */
static opw_status time_round(trial *run, double *seconds) {
    ow_args args = run->data.args;
    opw_tensor tensors[OW_MAX_TENSORS];
    const double start = ow_now();
    int calls = 0;
    do {
        run->next_copy = (run->next_copy + 1) % run->copies;
        for (int i = 0; i < ow_tensor_count(args.op); i++)
            if (run->pool[i]) {
                tensors[i] = run->data.tensor[i].tensor;
                tensors[i].data = run->pool[i] + run->next_copy * pool_stride(&run->data.tensor[i]);
                args.value[i].tensor = &tensors[i];
            }
        OW_TRY(ow_plan_run(&run->plan, &args, &run->exec));
        *seconds = (ow_now() - start) / ++calls;
    } while (*seconds * calls < ROUND_SECONDS);
    return OPW_OK;
}

static double memory_seconds(const trial *run, int threads) {
    const double read = ceiling_read(run->arena_bytes >= COLD_BYTES ? run->arena : NULL, threads);
    if (read == 0)
        return 0;
    if (run->written_bytes <= run->read_bytes / 8)
        return run->read_bytes / read;
    const double both = run->updated_bytes > run->written_bytes / 2
                            ? ceiling_update(threads)
                            : ceiling_copy((int64_t)run->written_bytes, threads);
    return fmax(run->read_bytes / read, (run->read_bytes + run->written_bytes) / fmax(both, read));
}

/* The op and the ceiling take turns, so that both see the same machine. */
static opw_status time_rounds(measurement *result, trial *run) {
    const arithmetic_unit unit = test_data_of(run->data.args.op)->unit;
    double ours[MOST_ROUNDS], share[MOST_ROUNDS], warm_up, memory = 0;
    int rounds = 0, memory_bound = 0;
    OW_TRY(time_round(run, &warm_up));
    for (const double start = ow_now();
         rounds < FEWEST_ROUNDS || (rounds < MOST_ROUNDS && ow_now() - start < TOTAL_SECONDS);
         rounds++) {
        if (rounds == 0 || result->is_cold)
            memory = memory_seconds(run, result->threads);
        const double arithmetic =
            unit == UNIT_NONE ? 0
                              : result->operations /
                                    ceiling_arithmetic(unit, run->plan.call.dtype, result->threads);
        OW_TRY(time_round(run, &ours[rounds]));
        share[rounds] = fmax(memory, arithmetic) / ours[rounds];
        memory_bound += memory >= arithmetic;
    }
    result->seconds = median(ours, rounds);
    result->share = median(share, rounds);
    result->is_memory_bound = 2 * memory_bound > rounds;
    return OPW_OK;
}

static void describe(measurement *result, const opw_plan *plan) {
    ow_text call = ow_text_in(result->call, sizeof result->call);
    ow_text kernel = ow_text_in(result->kernel, sizeof result->kernel);
    ow_text_add_call(&call, &plan->call);
    ow_text_add_kernel(&kernel, plan);
    opw_plan_tiling(plan, result->tiling, sizeof result->tiling);
    result->threads = plan->pool_size;
    result->workspace = opw_plan_workspace_size(plan);
    if (plan->call.op->operations)
        result->operations = plan->call.op->operations(&plan->call);
}

static opw_status check_and_time(measurement *result, trial *run) {
    const ow_args *args = &run->data.args;
    OW_TRY(ow_call_init(&run->plan.call, args));
    OW_TRY(ow_plan_choose(&run->plan, args));
    describe(result, &run->plan);
    run->exec.workspace_size = result->workspace;
    run->exec.workspace = run->data.made_with.allocate(result->workspace);
    if (!run->exec.workspace)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, args->op->info.name, "no memory for the workspace");

    OW_TRY(ow_plan_run(&run->plan, args, &run->exec));
    OW_TRY(verify(&result->check, &run->data, REFERENCE_OPERATIONS));

    count_bytes(run);
    result->bytes = run->read_bytes + run->written_bytes;
    result->is_cold = result->operations < COLD_INTENSITY * result->bytes;
    if (result->is_cold)
        OW_TRY(make_copies(run));
    return time_rounds(result, run);
}

opw_status measure(measurement *result, const problem *source, uint64_t seed) {
    const recipe how = recipe_default(seed);
    trial run = {.exec = opw_exec_defaults(), .copies = 1};
    *result = (measurement){0};
    opw_status status = instance_create(&run.data, source, &how, false);
    if (status == OPW_OK)
        status = check_and_time(result, &run);
    how.release(run.arena, 0);
    how.release(run.exec.workspace, 0);
    instance_destroy(&run.data);
    return status;
}
