#include "generated/quant.h"
#include "reference/int8.h"

typedef struct scale_job {
    int64_t n;
    bool has_bias;
    double *sums, *a_scale, *b_scale, *bias;
} scale_job;

static void scale_row(const void *job, int64_t i, double *scratch) {
    const scale_job *scales = job;
    double *row = scales->sums + i * scales->n;
    (void)scratch;
    for (int64_t j = 0; j < scales->n; j++) {
        const double scaled = ow_reference_f32(
            ow_reference_f32(ow_reference_f32(row[j]) * scales->b_scale[j]) * scales->a_scale[i]);
        row[j] = scales->has_bias ? ow_reference_f32(scaled + scales->bias[j]) : scaled;
    }
}

/* Without `a_scale`, `a` holds floats to be quantized. */
static opw_status multiply(const ow_call *call, const ow_quant_matmul *op) {
    const int64_t n = op->n, m = op->out->numel / n, k = op->k;
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const ow_reference_int8 product = ow_reference_int8_for(&dense, m, n, k, op->block_size);
    double *a = ow_dense_read(&dense, ow_dense_take(&dense, m, k), op->a, 0, m * k);
    scale_job scales = {n, op->bias != NULL, .sums = ow_dense_take(&dense, m, n)};
    scales.a_scale = ow_dense_read(&dense, product.a_scale, op->a_scale, 0, m);
    scales.b_scale = ow_dense_read(&dense, ow_dense_take(&dense, 1, n), op->b_scale, 0, n);
    scales.bias = ow_dense_read(&dense, ow_dense_take(&dense, 1, n), op->bias, 0, n);
    ow_dense_read(&dense, product.a_block_scale, op->a_block_scale, 0, m * product.blocks);
    if (!op->a_scale)
        ow_reference_quantize_rows(&product, a, m);
    ow_reference_sum_int8(&product, scales.sums, a, op->b, m);
    ow_dense_for(&dense, m, 0, scale_row, &scales);
    ow_dense_write(&dense, op->out, 0, m * n, scales.sums);
    return ow_dense_close(&dense);
}

opw_status ow_quant_matmul_reference(const ow_call *call) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    return multiply(call, &op);
}

opw_status ow_quant_linear_reference(const ow_call *call) {
    const ow_quant_linear op = ow_quant_linear_operands(call);
    return multiply(call, &(ow_quant_matmul){.a = op.x,
                                             .b = op.b,
                                             .b_scale = op.b_scale,
                                             .bias = op.bias,
                                             .out = op.out,
                                             .block_size = op.block_size,
                                             .n = op.n,
                                             .k = op.k});
}

opw_status ow_quant_linear_grad_reference(const ow_call *call) {
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(call);
    const int64_t m = op.n ? op.out_grad->numel / op.n : op.x->numel / op.k;
    const int64_t k = op.x_grad ? op.k : 0;
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    double *grad = ow_dense_read(&dense, ow_dense_take(&dense, m, op.n), op.out_grad, 0, m * op.n);
    double *x_grad = ow_dense_take(&dense, m, k), *bias_grad = ow_dense_take(&dense, 1, op.n);
    double *slab = ow_dense_take(&dense, k, ow_min(op.n, OW_REFERENCE_SLAB));
    for (int64_t i = 0; !dense.lacks_memory && i < m * op.n; i++) {
        bias_grad[i % op.n] += grad[i];
        grad[i] *= ow_get(op.b_scale, i % op.n);
    }
    ow_reference_add_product(&dense, x_grad, grad, op.b, true, slab, m, k, op.n, 0, op.n);
    ow_dense_write(&dense, op.x_grad, 0, m * k, x_grad);
    ow_dense_write(&dense, op.bias_grad, 0, op.n, bias_grad);
    return ow_dense_close(&dense);
}
