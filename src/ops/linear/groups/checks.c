#include "gemm/lowbit/header.h"
#include "generated/groups.h"

opw_status ow_group_linear_check(const ow_call *call) {
    const ow_group_linear op = ow_group_linear_operands(call);
    return ow_lowbit_check(op.packed, op.k, "`x`", call->op->info.name, "packed");
}

opw_status ow_group_linear_grad_check(const ow_call *call) {
    const ow_group_linear_grad op = ow_group_linear_grad_operands(call);
    return ow_lowbit_check(op.packed, op.k, "`x`", call->op->info.name, "packed");
}

void ow_group_linear_describe(const ow_call *call, ow_text *text) {
    const ow_view *packed = ow_named_tensor(call, OW_GROUPS_packed);
    OW_ASSUME(packed);
    ow_lowbit_add_layout(text, call, packed);
}
