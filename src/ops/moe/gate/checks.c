#include <inttypes.h>

#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"

static opw_status check_given_choices(const ow_moe_gate *op, const char *name) {
    if (!op->expert_ids)
        return ow_fail(OPW_ERROR_TYPE, name, "`token_ids` needs `expert_ids`");
    if (op->bias || op->num_groups > 1)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`%s` steers a choice, which `expert_ids` has made already",
                       op->bias ? "bias" : "num_groups");
    if (!op->token_ids && op->V != op->T)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "without `token_ids`, `expert_ids` must have T = %" PRId64
                       " rows, got %" PRId64,
                       op->T, op->V);
    return OPW_OK;
}

opw_status ow_moe_gate_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_gate op = ow_moe_gate_operands(call);
    const char *name = call->op->info.name;
    const int64_t group = op.E / op.num_groups;
    (void)shapes;
    if (op.expert_ids || op.token_ids)
        return check_given_choices(&op, name);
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

/* A table has a row for each token of a vocabulary, so a step must not read all of it. */
opw_status ow_moe_gate_check(const ow_call *call) {
    const ow_moe_gate op = ow_moe_gate_operands(call);
    const char *name = call->op->info.name;
    if (op.token_ids)
        OW_TRY(ow_ids_check(op.token_ids, 0, op.V - 1, name, "token_ids"));
    for (int64_t t = 0; op.expert_ids && t < op.T; t++) {
        const int64_t row = op.token_ids ? ow_view_index(op.token_ids, t) : t;
        for (int64_t j = 0; j < op.top_k; j++) {
            const int64_t id = ow_route_id(op.expert_ids, row, j);
            if (!ow_is_expert(id, op.E))
                return ow_fail(OPW_ERROR_ARGUMENT, name,
                               "`expert_ids`[%" PRId64 ", %" PRId64
                               "] must name one of the %" PRId64 " experts, got %" PRId64,
                               row, j, op.E, id);
        }
    }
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
