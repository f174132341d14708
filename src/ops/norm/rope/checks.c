#include "base/status.h"
#include "generated/compressor.h"

static opw_status check_tables(const char *op, const ow_view *x, const ow_view *cos) {
    bool fits = cos->rank >= 1 && cos->rank <= x->rank &&
                cos->shape[cos->rank - 1] <= x->shape[x->rank - 1] / 2;
    for (int axis = 0; fits && axis < cos->rank - 1; axis++)
        fits = cos->shape[axis] == 1 || cos->shape[axis] == x->shape[axis + x->rank - cos->rank];
    if (fits)
        return OPW_OK;
    ow_text text = ow_error_begin(op);
    ow_text_add(&text,
                "`cos` must be [..., R / 2] with R <= D and leading axes that broadcast to `x` ");
    ow_text_add_dims(&text, x->rank, x->shape);
    ow_text_add(&text, ", got ");
    ow_text_add_dims(&text, cos->rank, cos->shape);
    return OPW_ERROR_ARGUMENT;
}

opw_status ow_rmsnorm_rope_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_rmsnorm_rope op = ow_rmsnorm_rope_operands(call);
    (void)shapes;
    return check_tables(call->op->info.name, op.x, op.cos);
}

opw_status ow_rmsnorm_rope_grad_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_rmsnorm_rope_grad op = ow_rmsnorm_rope_grad_operands(call);
    (void)shapes;
    return check_tables(call->op->info.name, op.x, op.cos);
}
