#include "generated/moe.h"

opw_status ow_moe_sparsemixer_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_sparsemixer op = ow_moe_sparsemixer_operands(call);
    (void)shapes;
    return op.E >= 2 ? OPW_OK : ow_fail_on_shape(call, op.logits, "[T, E] with E >= 2");
}
