#include <inttypes.h>

#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"

opw_status ow_moe_gate_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_gate op = ow_moe_gate_operands(call);
    const char *name = call->op->info.name;
    const int64_t group = op.E / op.num_groups;
    (void)shapes;
    if (op.E % op.num_groups)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`num_groups` must divide the %" PRId64 " experts, got %" PRId64, op.E,
                       op.num_groups);
    if (op.top_groups > op.num_groups)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`top_groups` must be at most num_groups = %" PRId64 ", got %" PRId64,
                       op.num_groups, op.top_groups);
    if (op.top_k > op.top_groups * group)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`top_k` must be at most the %" PRId64
                       " experts that a token can use, got %" PRId64,
                       op.top_groups * group, op.top_k);
    if (op.group_top_k > group)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`group_top_k` must be at most the %" PRId64
                       " experts of a group, got %" PRId64,
                       group, op.group_top_k);
    return OPW_OK;
}

opw_status ow_moe_gate_grad_check(const ow_call *call) {
    const ow_moe_gate_grad op = ow_moe_gate_grad_operands(call);
    return ow_ids_check(op.top_k_index, 0, op.E - 1, call->op->info.name, "top_k_index");
}

static opw_status check_counts(const ow_call *call, const ow_view *expert_count) {
    return ow_ids_check(expert_count, 0, INT64_MAX, call->op->info.name, "expert_count");
}

opw_status ow_moe_router_loss_check(const ow_call *call) {
    return check_counts(call, ow_moe_router_loss_operands(call).expert_count);
}

opw_status ow_moe_router_loss_grad_check(const ow_call *call) {
    return check_counts(call, ow_moe_router_loss_grad_operands(call).expert_count);
}
