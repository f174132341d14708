#include "generated/moe.h"
#include "ops/moe/ids.h"

opw_status ow_moe_permute_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_permute op = ow_moe_permute_operands(call);
    ow_shapes_bind(shapes, OW_MOE_routes,
                   ow_dim_apply(shapes, ow_dim_of(call, op.top_k_index, 0), OW_MULTIPLY,
                                ow_dim_of(call, op.top_k_index, 1)));
    ow_shapes_bind(shapes, OW_MOE_edges, ow_dim_constant(op.num_experts + 1));
    return OPW_OK;
}

opw_status ow_moe_permute_check(const ow_call *call) {
    const ow_moe_permute op = ow_moe_permute_operands(call);
    return ow_ids_check(op.top_k_index, -1, op.num_experts, call->op->info.name, "top_k_index");
}

opw_status ow_moe_permute_grad_check(const ow_call *call) {
    const ow_moe_permute_grad op = ow_moe_permute_grad_operands(call);
    return ow_ids_check(op.row_of_route, -1, op.routes - 1, call->op->info.name, "row_of_route");
}

opw_status ow_moe_unpermute_check(const ow_call *call) {
    const ow_moe_unpermute op = ow_moe_unpermute_operands(call);
    return ow_ids_check(op.row_of_route, -1, op.M - 1, call->op->info.name, "row_of_route");
}

opw_status ow_moe_unpermute_grad_check(const ow_call *call) {
    const ow_moe_unpermute_grad op = ow_moe_unpermute_grad_operands(call);
    return ow_ids_check(op.row_of_route, -1, op.M - 1, call->op->info.name, "row_of_route");
}
