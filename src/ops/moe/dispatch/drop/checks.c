#include "generated/moe.h"
#include "ops/moe/ids.h"

opw_status ow_moe_drop_routes_check(const ow_call *call) {
    const ow_moe_drop_routes op = ow_moe_drop_routes_operands(call);
    return ow_ids_check(op.top_k_index, -1, op.num_experts, call->op->info.name, "top_k_index");
}
