#include "core/plan.h"

#include <stdlib.h>

#include "base/status.h"
#include "machine/fp_mode.h"

void ow_plan_for_threads(opw_plan *plan, int threads) {
    plan->pool_size = plan->threads = threads;
    plan->isa = OW_ISA_PORTABLE;
    plan->shared = plan->scratch = (ow_arena){0};
    plan->describe = NULL;
    plan->streamed = NULL;
    const ow_fp_mode callers_mode = ow_fp_mode_set(OW_FP_DEFAULT);
    plan->call.op->plan(plan);
    ow_fp_mode_set(callers_mode);
    if (!plan->footprint.written)
        plan->shared = plan->scratch = (ow_arena){0};
    plan->shared.used = ow_round_up(plan->shared.used, OW_CACHE_LINE);
    /* A core prefetches past the end of its scratch. Without a gap it would keep taking the first
     * lines of the next one from their owner, which cost rmsnorm_rope_grad up to a fifth. */
    enum { SCRATCH_GAP = 2048 };
    if (plan->scratch.used)
        plan->scratch.used =
            ow_round_up(plan->scratch.used, OW_CACHE_LINE) + (plan->threads > 1 ? SCRATCH_GAP : 0);
}

static opw_status choose_for_gpu(opw_plan *plan) {
    plan->pool_size = plan->threads = 0;
    plan->shared = plan->scratch = (ow_arena){0};
    plan->describe = NULL;
    plan->checks_values = false;
    plan->kernel = "nothing";
    OW_TRY(ow_gpu_get(&plan->gpu, plan->call.device.device_id, plan->call.op->info.name));
    return plan->footprint.written ? ow_gpu_plan(plan) : OPW_OK;
}

opw_status ow_plan_choose(opw_plan *plan, const ow_args *args) {
    OW_TRY(ow_footprint_measure(&plan->footprint, &plan->call));
    if (ow_call_is_cuda(&plan->call))
        return choose_for_gpu(plan);
    OW_TRY(ow_cpu_get(&plan->cpu, args->op->info.name));
    plan->cpu.has_crew = args->has_crew;
    ow_plan_for_threads(plan, ow_thread_count(args->threads, args->host_threads));
    return OPW_OK;
}

size_t opw_plan_workspace_size(const opw_plan *plan) {
    const int64_t bytes = plan ? ow_plan_bytes(plan) : 0;
    if (!bytes)
        return 0;
    return (size_t)bytes + (ow_call_is_cuda(&plan->call) ? OW_GPU_ALIGNMENT : OW_CACHE_LINE) - 1;
}

void ow_text_add_kernel(ow_text *text, const opw_plan *plan) {
    ow_text_add(text, "%s_%s", plan->kernel,
                ow_call_is_cuda(&plan->call) ? "cuda" : ow_isa_name(plan->isa));
}

void ow_plan_name_kernel(opw_plan *plan) {
    ow_text name = ow_text_in(plan->kernel_name, sizeof plan->kernel_name);
    ow_text_add_kernel(&name, plan);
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
