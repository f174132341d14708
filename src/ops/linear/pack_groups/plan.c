#include "core/plan.h"
#include "gemm/lowbit/pack.h"
#include "machine/os.h"
#include "ops/linear/pack_groups/arguments.h"

static void plan_copy(opw_plan *plan, const ow_view *packed, const char *kernel) {
    enum { BYTES_PER_CYCLE = 2 };
    plan->kernel = kernel;
    plan->threads = ow_threads_worth(plan->threads, (double)packed->numel / BYTES_PER_CYCLE);
}

void ow_pack_groups_plan(opw_plan *plan) {
    plan_copy(plan, ow_pack_groups_operands(&plan->call).packed, "pack_groups");
}

void ow_pack_groups_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_pack_groups op = ow_pack_groups_operands(call);
    const ow_lowbit_tensors from = {op.codes, op.scale,         op.zero,
                                    op.table, op.channel_scale, op.order};
    (void)plan;
    ow_advise_huge_pages(op.packed->data, op.packed->numel);
    ow_lowbit_pack(op.packed, ow_pack_groups_header(&op), &from, team);
}

void ow_unpack_group_tensors_plan(opw_plan *plan) {
    plan_copy(plan, ow_unpack_group_tensors_operands(&plan->call).packed, "unpack_groups");
}

void ow_unpack_group_tensors_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_unpack_group_tensors op = ow_unpack_group_tensors_operands(call);
    const ow_lowbit_tensors to = {op.codes, op.scale,         op.zero,
                                  op.table, op.channel_scale, op.order};
    const ow_lowbit_header bare = ow_lowbit_header_for((ow_lowbit_kind)op.kind, 0, op.in_features,
                                                       op.group_size, op.scale_dtype);
    (void)plan;
    ow_lowbit_unpack(&to, op.n ? op.packed->data : (const char *)&bare, team);
}
