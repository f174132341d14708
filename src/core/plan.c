#include "core/plan.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/fp_mode.h"
#include "core/os.h"
#include "core/overlap.h"
#include "core/status.h"
#include "core/trace.h"

/* ---- Planning ---- */

/* Empty tensors may have axes of any size, which no op should have to count through. */
static bool writes_anything(const ow_call *call) {
    for (int i = 0; i < ow_tensor_count(call->op); i++)
        if (ow_call_tensor(call, i) && call->tensor[i].numel > 0 &&
            ow_param_is(&call->op->params[i], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE))
            return true;
    return false;
}

static void choose_for(opw_plan *plan, int threads) {
    plan->pool_size = plan->threads = threads;
    plan->isa = OW_ISA_PORTABLE;
    plan->shared_bytes = plan->scratch_bytes = 0;
    plan->describe = NULL;
    const ow_fp_mode callers_mode = ow_fp_mode_set(OW_FP_DEFAULT);
    plan->call.op->plan(plan);
    ow_fp_mode_set(callers_mode);
    if (!writes_anything(&plan->call))
        plan->shared_bytes = plan->scratch_bytes = 0;
    plan->shared_bytes = ow_round_up(plan->shared_bytes, OW_CACHE_LINE);
    plan->scratch_bytes = ow_round_up(plan->scratch_bytes, OW_CACHE_LINE);
}

static opw_status choose_for_gpu(opw_plan *plan) {
    plan->pool_size = plan->threads = 0;
    plan->shared_bytes = plan->scratch_bytes = 0;
    plan->describe = NULL;
    plan->checks_values = false;
    plan->kernel = "nothing";
    OW_TRY(ow_gpu_get(&plan->gpu, plan->call.device.device_id, plan->call.op->info.name));
    return writes_anything(&plan->call) ? ow_gpu_plan(plan) : OPW_OK;
}

opw_status ow_plan_choose(opw_plan *plan, const ow_args *args) {
    if (ow_call_is_cuda(&plan->call))
        return choose_for_gpu(plan);
    OW_TRY(ow_cpu_get(&plan->cpu, args->op->info.name));
    choose_for(plan, ow_thread_count(args->threads, args->host_threads));
    return OPW_OK;
}

size_t opw_plan_workspace_size(const opw_plan *plan) {
    const int64_t bytes = plan ? plan->shared_bytes + plan->threads * plan->scratch_bytes : 0;
    if (!bytes)
        return 0;
    return (size_t)bytes + (ow_call_is_cuda(&plan->call) ? OW_GPU_ALIGNMENT : OW_CACHE_LINE) - 1;
}

void ow_text_add_kernel(ow_text *text, const opw_plan *plan) {
    ow_text_add(text, "%s_%s", plan->kernel,
                ow_call_is_cuda(&plan->call) ? "cuda" : ow_isa_name(plan->isa));
}

void ow_text_add_tiling(ow_text *text, const opw_plan *plan) {
    if (plan->describe) {
        plan->describe(plan, text);
        ow_text_add(text, ", ");
    }
    if (ow_call_is_cuda(&plan->call))
        ow_text_add_device(text, plan->call.device);
    else
        ow_text_add(text, "%d thread%s", plan->threads, plan->threads == 1 ? "" : "s");
}

const char *opw_plan_kernel(const opw_plan *plan) {
    return plan ? plan->kernel_name : "";
}

size_t opw_plan_tiling(const opw_plan *plan, char *buffer, size_t size) {
    ow_text text = ow_text_in(buffer, buffer ? size : 0);
    if (plan)
        ow_text_add_tiling(&text, plan);
    return text.length;
}

void opw_plan_destroy(opw_plan *plan) {
    free(plan);
}

/* ---- Running ---- */

static void launch(const opw_plan *plan, const ow_call *call, const opw_exec *exec, int threads) {
    char *memory = opw_plan_workspace_size(plan) ? exec->workspace : NULL;
    if (memory)
        memory += -(uintptr_t)memory % OW_CACHE_LINE;
    const ow_team team = {
        .threads = (int)ow_min(plan->threads, threads),
        .pool_size = threads,
        .parallel_for = exec->parallel_for,
        .pool = exec->pool,
        .shared = memory,
        .scratch = memory ? memory + plan->shared_bytes : NULL,
        .scratch_stride = plan->scratch_bytes,
    };
    const bool is_traced = ow_trace_is_on();
    const ow_fp_mode callers_mode = ow_fp_mode_set(OW_FP_DEFAULT);
    const double start = is_traced ? ow_now() : 0;
    if (writes_anything(call))
        call->op->run(plan, call, &team);
    if (is_traced)
        ow_trace(plan, call, ow_now() - start);
    ow_fp_mode_set(callers_mode);
}

/* The time in its trace is that of queueing the kernels. */
static opw_status enqueue(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                          bool marks_refusal) {
    const bool is_traced = ow_trace_is_on();
    const double start = is_traced ? ow_now() : 0;
    if (writes_anything(call))
        OW_TRY(ow_gpu_enqueue(plan, call, exec, marks_refusal));
    if (is_traced)
        ow_trace(plan, call, ow_now() - start);
    return OPW_OK;
}

opw_status ow_plan_enqueue(const opw_plan *plan, const ow_args *args, const opw_exec *exec) {
    OW_TRY(ow_call_check_data(&plan->call));
    return enqueue(plan, &plan->call, exec, args->marks_refusal);
}

/* A one-step call names no stream and expects a final status: it waits on the default stream. */
static opw_status execute_on_gpu(const opw_plan *plan) {
    const ow_call *call = &plan->call;
    opw_exec exec = opw_exec_defaults();
    OW_TRY(ow_gpu_check_pointers(call, &exec));
    exec.workspace_size = opw_plan_workspace_size(plan);
    OW_TRY(ow_gpu_allocate(call, exec.workspace_size, &exec.workspace));
    const opw_status queued = enqueue(plan, call, &exec, false);
    const opw_status freed = ow_gpu_free(call, exec.workspace);
    return queued ? queued : freed ? freed : opw_synchronize(call->device, NULL);
}

opw_status ow_plan_execute(opw_plan *plan, const ow_args *args) {
    enum { FRESH_BYTES = 16 << 20 }; /* malloc keeps smaller blocks for the next call */
    OW_TRY(ow_plan_choose(plan, args));
    OW_TRY(ow_call_check_data(&plan->call));
    if (ow_call_is_cuda(&plan->call))
        return execute_on_gpu(plan);
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(plan);
    if (exec.workspace_size) {
        exec.workspace = malloc(exec.workspace_size);
        if (!exec.workspace)
            return ow_fail(OPW_ERROR_OUT_OF_MEMORY, args->op->info.name,
                           "no memory for a workspace of %zu bytes", exec.workspace_size);
        if (exec.workspace_size > FRESH_BYTES)
            ow_advise_huge_pages(exec.workspace, (int64_t)exec.workspace_size);
    }
    launch(plan, &plan->call, &exec, plan->pool_size);
    free(exec.workspace);
    return OPW_OK;
}

opw_status ow_call_reference(ow_call *call, const ow_args *args) {
    if (ow_call_is_cuda(call))
        return ow_fail(OPW_ERROR_DEVICE, call->op->info.name,
                       "the reference runs on the CPU, but the tensors are on cuda:%" PRId32,
                       call->device.device_id);
    OW_TRY(ow_call_check_data(call));
    call->threads = ow_thread_count(args->threads, args->host_threads);
    call->progress = args->progress;
    const ow_fp_mode callers_mode = ow_fp_mode_set(OW_FP_DEFAULT);
    const opw_status status = writes_anything(call) ? call->op->reference(call) : OPW_OK;
    ow_fp_mode_set(callers_mode);
    return status;
}

static void add_view_or_absent(ow_text *text, const ow_view *view) {
    if (view)
        ow_text_add_view(text, view);
    else
        ow_text_add(text, "absent");
}

static opw_status check_as_planned(const ow_call *planned, const ow_call *call) {
    const ow_op *op = call->op;
    if (!ow_same_device(planned->device, call->device)) {
        ow_text text = ow_error_begin(op->info.name);
        ow_text_add(&text, "`plan` was made for ");
        ow_text_add_device(&text, planned->device);
        ow_text_add(&text, ", but the tensors are on ");
        ow_text_add_device(&text, call->device);
        return OPW_ERROR_DEVICE;
    }
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const ow_view *was = ow_call_tensor(planned, i), *is = ow_call_tensor(call, i);
        if (was && is ? ow_view_same_layout(was, is) : was == is)
            continue;
        ow_text text = ow_error_begin(op->info.name);
        ow_text_add(&text, "`%s` was planned as ", op->params[i].info.name);
        add_view_or_absent(&text, was);
        ow_text_add(&text, " but is ");
        add_view_or_absent(&text, is);
        return OPW_ERROR_ARGUMENT;
    }
    for (int i = 0; i < op->info.attr_count; i++)
        if (planned->attr[i].integer != call->attr[i].integer)
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`%s` is not what was planned",
                           op->params[ow_tensor_count(op) + i].info.name);
    return OPW_OK;
}

static opw_status take_exec(opw_exec *exec, const opw_exec *given, const ow_call *planned) {
    const char *op = planned->op->info.name;
    *exec = opw_exec_defaults();
    if (!given)
        return OPW_OK;
    OW_TRY(ow_check_struct_size(given, sizeof given->size, sizeof *exec, op, "exec"));
    memcpy(exec, given, given->size < sizeof *exec ? given->size / 8 * 8 : sizeof *exec);
    if (exec->threads < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`exec.threads` must be at least 0, got %" PRId64,
                       exec->threads);
    if (exec->stream && !ow_call_is_cuda(planned))
        return ow_fail(OPW_ERROR_DEVICE, op, "`exec.stream` must be NULL on the CPU");
    if (!exec->workspace)
        exec->workspace_size = 0;
    return OPW_OK;
}

static opw_status check_workspace(const opw_plan *plan, const ow_call *call, const opw_exec *exec) {
    const ow_op *op = call->op;
    const int64_t needed = (int64_t)opw_plan_workspace_size(plan);
    if (exec->workspace_size < (size_t)needed)
        return ow_fail(OPW_ERROR_ARGUMENT, op->info.name,
                       "`exec.workspace` must have %" PRId64 " bytes, got %zu", needed,
                       exec->workspace_size);
    const ow_view workspace = {exec->workspace, OPW_UINT8, 1, needed, {needed}, {1}};
    for (int i = 0; i < ow_tensor_count(op); i++)
        if (ow_call_tensor(call, i) && !ow_param_is(&op->params[i], OPW_PARAM_SHAPE_ONLY) &&
            ow_views_overlap(&workspace, &call->tensor[i]))
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`exec.workspace` overlaps `%s`",
                           op->params[i].info.name);
    return OPW_OK;
}

opw_status ow_plan_run(const opw_plan *plan, const ow_args *args, const opw_exec *given) {
    const char *op = args->op->info.name;
    if (!plan)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`plan` is NULL");
    if (plan->call.op != args->op)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`plan` was made for %s", plan->call.op->info.name);
    opw_exec exec;
    opw_plan again;
    OW_TRY(take_exec(&exec, given, &plan->call));
    OW_TRY(ow_call_init(&again.call, args));
    OW_TRY(check_as_planned(&plan->call, &again.call));
    OW_TRY(ow_call_check_data(&again.call));
    if (ow_call_is_cuda(&plan->call)) {
        OW_TRY(check_workspace(plan, &again.call, &exec));
        OW_TRY(ow_gpu_check_pointers(&again.call, &exec));
        return enqueue(plan, &again.call, &exec, args->marks_refusal);
    }

    /* Another thread count wants another tiling, if that fits the workspace. */
    const int64_t wish = exec.threads ? exec.threads : args->threads;
    const int threads = wish ? ow_thread_count(wish, 0) : plan->pool_size;
    if (threads != plan->pool_size) {
        again.cpu = plan->cpu;
        choose_for(&again, threads);
        if (opw_plan_workspace_size(&again) <= exec.workspace_size)
            plan = &again;
    }
    OW_TRY(check_workspace(plan, &again.call, &exec));
    launch(plan, &again.call, &exec, threads);
    return OPW_OK;
}
