#include "core/launch.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/status.h"
#include "core/bind.h"
#include "core/trace.h"
#include "machine/fp_mode.h"
#include "machine/os.h"

/* On CUDA the values are left to the op's kernels. */
static opw_status check_data(const ow_footprint *footprint, const ow_call *call) {
    OW_TRY(ow_footprint_check(footprint, call));
    return call->op->check && !ow_call_is_cuda(call) ? call->op->check(call) : OPW_OK;
}

/* ---- The two devices ----
 *
 * A call that writes no element does not run: its empty tensors may have axes of any size, which no
 * op should have to count through. */

static ow_fp_mode fp_mode_of(const ow_op *op) {
    return op->flushes == OW_FLUSHES_ALL       ? OW_FP_FLUSH
           : op->flushes == OW_FLUSHES_RESULTS ? OW_FP_FLUSH_RESULTS
                                               : OW_FP_DEFAULT;
}

void ow_plan_launch_on_cpu(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                           int threads) {
    char *memory = plan->shared.used || plan->scratch.used ? exec->workspace : NULL;
    if (memory)
        memory += -(uintptr_t)memory % OW_CACHE_LINE;
    const ow_team team = {
        .threads = (int)ow_min(plan->threads, threads),
        .pool_size = threads,
        .parallel_for = exec->parallel_for,
        .pool = exec->pool,
        .shared = memory,
        .scratch = memory ? memory + plan->shared.used : NULL,
        .scratch_stride = plan->scratch.used,
    };
    const bool is_traced = ow_trace_is_on();
    const ow_fp_mode callers_mode = ow_fp_mode_set(fp_mode_of(call->op));
    const double start = is_traced ? ow_now() : 0;
    if (plan->footprint.written)
        call->op->run(plan, call, &team);
    if (is_traced)
        ow_trace(plan, call, ow_now() - start);
    ow_arena_release(memory, ow_plan_bytes(plan));
    ow_fp_mode_set(callers_mode);
}

/* The time in its trace is that of queueing the kernels. */
static opw_status enqueue(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                          bool marks_refusal) {
    const bool is_traced = ow_trace_is_on();
    const double start = is_traced ? ow_now() : 0;
    if (plan->footprint.written)
        OW_TRY(ow_gpu_enqueue(plan, call, exec, marks_refusal));
    if (is_traced)
        ow_trace(plan, call, ow_now() - start);
    return OPW_OK;
}

/* ---- Calls on the tensors that were checked ---- */

opw_status ow_plan_enqueue(const opw_plan *plan, const ow_args *args, const opw_exec *exec) {
    OW_TRY(check_data(&plan->footprint, &plan->call));
    return enqueue(plan, &plan->call, exec, args->marks_refusal);
}

/* A one-step call names no stream and expects a final status: it waits on the default stream. */
static opw_status execute_on_gpu(const opw_plan *plan) {
    const ow_call *call = &plan->call;
    opw_exec exec = opw_exec_defaults();
    OW_TRY(check_data(&plan->footprint, call));
    OW_TRY(ow_gpu_check_pointers(call, &exec));
    exec.workspace_size = opw_plan_workspace_size(plan);
    OW_TRY(ow_gpu_allocate(call, exec.workspace_size, &exec.workspace));
    const opw_status queued = enqueue(plan, call, &exec, false);
    const opw_status freed = ow_gpu_free(call, exec.workspace);
    return queued ? queued : freed ? freed : opw_synchronize(call->device, NULL);
}

opw_status ow_plan_execute_on_cpu(const opw_plan *plan, const ow_call *call) {
    enum { FRESH_BYTES = 16 << 20 }; /* malloc keeps smaller blocks for the next call */
    OW_TRY(check_data(&plan->footprint, call));
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(plan);
    if (exec.workspace_size) {
        exec.workspace = malloc(exec.workspace_size);
        if (!exec.workspace)
            return ow_fail(OPW_ERROR_OUT_OF_MEMORY, call->op->info.name,
                           "no memory for a workspace of %zu bytes", exec.workspace_size);
        if (exec.workspace_size > FRESH_BYTES)
            ow_advise_huge_pages(exec.workspace, (int64_t)exec.workspace_size);
    }
    ow_plan_launch_on_cpu(plan, call, &exec, plan->pool_size);
    free(exec.workspace);
    return OPW_OK;
}

opw_status ow_plan_execute(opw_plan *plan, const ow_args *args) {
    OW_TRY(ow_plan_choose(plan, args));
    return ow_call_is_cuda(&plan->call) ? execute_on_gpu(plan)
                                        : ow_plan_execute_on_cpu(plan, &plan->call);
}

opw_status ow_call_reference(ow_call *call, const ow_args *args) {
    if (ow_call_is_cuda(call))
        return ow_fail(OPW_ERROR_DEVICE, call->op->info.name,
                       "the reference runs on the CPU, but the tensors are on cuda:%" PRId32,
                       call->device.device_id);
    ow_footprint footprint;
    OW_TRY(ow_footprint_measure(&footprint, call));
    OW_TRY(check_data(&footprint, call));
    call->threads = ow_thread_count(args->threads, args->host_threads);
    call->progress = args->progress;
    const ow_fp_mode callers_mode = ow_fp_mode_set(OW_FP_DEFAULT);
    const opw_status status = footprint.written ? call->op->reference(call) : OPW_OK;
    ow_fp_mode_set(callers_mode);
    return status;
}

/* ---- A planned call ---- */

opw_status ow_take_exec(opw_exec *exec, const opw_exec *given, int device_type, const char *op) {
    *exec = opw_exec_defaults();
    if (!given)
        return OPW_OK;
    OW_TRY(ow_check_struct_size(given, sizeof given->size, sizeof *exec, op, "exec"));
    if (given->size < sizeof *exec)
        memcpy(exec, given, given->size / 8 * 8);
    else
        *exec = *given;
    if (exec->threads < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`exec.threads` must be at least 0, got %" PRId64,
                       exec->threads);
    if (exec->stream && device_type != OPW_DEVICE_CUDA)
        return ow_fail(OPW_ERROR_DEVICE, op, "`exec.stream` must be NULL on the CPU");
    if (!exec->workspace)
        exec->workspace_size = 0;
    return OPW_OK;
}

static opw_status check_workspace(const opw_plan *plan, const ow_call *call, const opw_exec *exec) {
    const size_t needed = opw_plan_workspace_size(plan);
    if (exec->workspace_size < needed)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`exec.workspace` must have %zu bytes, got %zu", needed,
                       exec->workspace_size);
    return needed ? ow_footprint_check_workspace(&plan->footprint, call, exec->workspace,
                                                 (int64_t)needed)
                  : OPW_OK;
}

opw_status ow_plan_run(const opw_plan *plan, const ow_args *args, const opw_exec *given) {
    const char *op = args->op->info.name;
    if (!plan)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`plan` is NULL");
    if (plan->call.op != args->op)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`plan` was made for %s", plan->call.op->info.name);
    opw_exec exec;
    opw_plan again;
    ow_call *call = &again.call;
    OW_TRY(ow_take_exec(&exec, given, plan->call.device.device_type, op));
    OW_TRY(ow_bind(call, plan, args));
    OW_TRY(check_data(&plan->footprint, call));
    if (ow_call_is_cuda(call)) {
        OW_TRY(check_workspace(plan, call, &exec));
        OW_TRY(ow_gpu_check_pointers(call, &exec));
        return enqueue(plan, call, &exec, args->marks_refusal);
    }

    /* Another thread count wants another tiling, if that fits the workspace. */
    const int64_t wish = exec.threads ? exec.threads : args->threads;
    const int threads = wish ? ow_thread_count(wish, 0) : plan->pool_size;
    if (threads != plan->pool_size) {
        again.cpu = plan->cpu;
        again.footprint = plan->footprint;
        ow_plan_for_threads(&again, threads);
        if (opw_plan_workspace_size(&again) <= exec.workspace_size)
            plan = &again;
    }
    OW_TRY(check_workspace(plan, call, &exec));
    ow_plan_launch_on_cpu(plan, call, &exec, threads);
    return OPW_OK;
}
