#include "generated/quant.h"
#include "reference/int8.h"

static void quantize_token(const void *job, int64_t token, double *row) {
    const ow_quantize_per_token *op = job;
    for (int64_t k = 0; k < op->k; k++)
        row[k] = ow_get(op->x, token * op->k + k);
    ow_set(op->scale, token, ow_reference_quantize(row, op->k) / 127);
    for (int64_t k = 0; k < op->k; k++)
        ow_set(op->q, token * op->k + k, row[k]);
}

opw_status ow_quantize_per_token_reference(const ow_call *call) {
    const ow_quantize_per_token op = ow_quantize_per_token_operands(call);
    return ow_dense_each(call, op.scale->numel, op.k, quantize_token, &op);
}
