#include "generated/activation.h"
#include "ops/activation/gated/kernel.h"
#include "reference/dense.h"
#include "reference/gating.h"
#include "reference/scalar.h"

static void activate_row(const void *job, int64_t row, double *scratch) {
    const ow_gating_call *op = job;
    const int64_t columns = op->gate->shape[op->gate->rank - 1];
    (void)scratch;
    for (int64_t i = row * columns; i < (row + 1) * columns; i++) {
        double gate = ow_get(op->gate, i), up = ow_get_or_zero(op->up, i);
        const double out =
            ow_gated(&op->gating, &gate, op->up ? &up : NULL, ow_get_or_zero(op->out_grad, i));
        if (op->out)
            ow_set(op->out, i, out);
        if (op->gate_grad)
            ow_set(op->gate_grad, i, gate);
        if (op->up_grad)
            ow_set(op->up_grad, i, up);
    }
}

opw_status ow_gating_reference(const ow_call *call) {
    const ow_gating_call op = ow_gating_call_of(call);
    const int64_t columns = op.gate->shape[op.gate->rank - 1];
    return ow_dense_each(call, columns ? op.gate->numel / columns : 0, 0, activate_row, &op);
}
