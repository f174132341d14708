/* prune_gate_by_capacity: the choice of a method. */
#include "ops/moe/capacity/cuda/prune.cuh"

extern "C" {
#include "generated/moe.h"
}

namespace {

/* With one axis where the strides allow it, so that finding an element takes no division. */
ow_view flattened(const ow_view *view) {
    int64_t stride;
    if (!ow_view_merge_axes(view, view->rank, &stride))
        return *view;
    return {view->data, view->dtype, 1, view->numel, {view->numel}, {stride}};
}

ow_prune_job job_of(const ow_call *call, const ow_verdict &verdict) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    return {.ids = flattened(op.gate_idx),
            .quotas = flattened(op.expert_count),
            .out = flattened(op.out_gate_idx),
            .routes = op.gate_idx->numel,
            .experts = op.expert_count->numel,
            .verdict = verdict};
}

const ow_prune_method &method_for(const ow_prune_job &job) {
    const auto suits = [&](const ow_prune_method &method) {
        return job.routes <= method.most_routes && job.experts <= method.most_experts;
    };
    return suits(ow_prune_in_one_block) ? ow_prune_in_one_block
           : suits(ow_prune_in_tiles)   ? ow_prune_in_tiles
                                        : ow_prune_by_digits;
}

} // namespace

opw_status ow_prune_gate_by_capacity_cuda_plan(opw_plan *plan) {
    const ow_prune_job job = job_of(&plan->call, {});
    plan->kernel = method_for(job).name;
    plan->checks_values = job.routes > 0;
    plan->shared.used = job.routes ? method_for(job).workspace_bytes(job) : 0;
    return OPW_OK;
}

opw_status ow_prune_gate_by_capacity_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                              const ow_queue *queue) {
    const ow_prune_job job = job_of(call, queue->verdict);
    return job.routes ? method_for(job).run(queue, job) : OPW_OK;
}
