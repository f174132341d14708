/* The quant ops, one element at a time. A double holds the product of two floats exactly, and
 * rounding a double's sum or quotient to f32 gives what f32 arithmetic would. */
#include "ops/linear/w8a8/reference.h"

#include <math.h>

#include "base/element.h"
#include "base/status.h"
#include "gemm/int8/int8.h"
#include "generated/quant.h"
#include "ops/linear/w8a8/packed.h"

static double f32(double value) {
    return ow_round_to(OPW_FLOAT32, value);
}

/* ---- Weights ---- */

/* The byte of a packed tensor that holds b[k, j] + OW_I8_OFFSET. */
static uint8_t *packed_byte(const ow_view *packed, int64_t k, int64_t j) {
    ow_packed_header header;
    memcpy(&header, packed->data, sizeof header);
    const int64_t width = header.panel_width, groups = (header.k + 3) / 4;
    const int64_t group = j / width * groups + k / 4;
    return (uint8_t *)packed->data + sizeof header + (group * width + j % width) * 4 + k % 4;
}

static int weight(const ow_view *b, int64_t k, int64_t j) {
    if (ow_is_packed(b))
        return (int8_t)(*packed_byte(b, k, j) - OW_I8_OFFSET);
    return (int8_t)b->data[k * b->stride[0] + j * b->stride[1]];
}

opw_status ow_pack_reference(const ow_call *call) {
    const ow_pack op = ow_pack_operands(call);
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, "pack"));
    const ow_packed_header header = ow_packed_header_for(ow_i8_tier_for(&cpu), op.k, op.n);
    memset(op.packed->data, OW_I8_OFFSET, (size_t)op.packed_size);
    memcpy(op.packed->data, &header, sizeof header);
    for (int64_t j = 0; op.k && j < op.n; j++)
        for (int64_t k = 0; k < op.k; k++)
            *packed_byte(op.packed, k, j) = (uint8_t)(weight(op.b, k, j) + OW_I8_OFFSET);
    return OPW_OK;
}

opw_status ow_unpack_reference(const ow_call *call) {
    const ow_unpack op = ow_unpack_operands(call);
    for (int64_t i = 0; i < op.b->numel; i++)
        ow_set(op.b, i, weight(op.packed, i / op.n, i % op.n));
    return OPW_OK;
}

typedef struct slab_of_weights {
    const ow_view *b;
    bool transposes;
    int64_t first, depth;
    double *values; /* [n, depth] */
} slab_of_weights;

static void read_column(const void *job, int64_t j, double *scratch) {
    const slab_of_weights *it = job;
    (void)scratch;
    for (int64_t i = 0, k = it->first; i < it->depth; i++, k++)
        it->values[j * it->depth + i] = it->transposes ? weight(it->b, j, k) : weight(it->b, k, j);
}

/* Weights become doubles this many rows at a time. */
enum { SLAB = 512 };

/* c [m, n] += a [m, k] . b over k in [first, end), for weights b [k, n], or with `transposes`
 * [n, k]. `slab` has n x SLAB doubles. Sums of codes are exact. */
static void add_product(const ow_dense *dense, double *c, const double *a, const ow_view *b,
                        bool transposes, double *slab, int64_t m, int64_t n, int64_t k,
                        int64_t first, int64_t end) {
    for (; m && !dense->lacks_memory && first < end; first += SLAB) {
        const int64_t depth = ow_min(end - first, SLAB);
        ow_dense_for(dense, n, 0, read_column,
                     &(slab_of_weights){b, transposes, first, depth, slab});
        ow_dense_multiply(dense, c, ow_as_is(a + first, k), ow_transposed(slab, depth), m, n,
                          depth);
    }
}

/* ---- Quantizing ---- */

/* Replaces the values of a row by their codes. Returns their largest magnitude, or NaN. */
static double quantize(double *row, int64_t length) {
    double peak = 0;
    for (int64_t k = 0; k < length; k++)
        peak = fabs(row[k]) > peak || isnan(row[k]) ? fabs(row[k]) : peak;
    const double lift = isinf(f32(127 / peak)) ? 0x1p64 : 1, factor = f32(127 / (peak * lift));
    for (int64_t k = 0; k < length; k++)
        row[k] = peak == 0 || !isfinite(peak) ? 0 : nearbyint(f32(row[k] * lift * factor));
    return peak;
}

static void quantize_token(const void *job, int64_t token, double *row) {
    const ow_quantize_per_token *op = job;
    for (int64_t k = 0; k < op->k; k++)
        row[k] = ow_get(op->x, token * op->k + k);
    ow_set(op->scale, token, quantize(row, op->k) / 127);
    for (int64_t k = 0; k < op->k; k++)
        ow_set(op->q, token * op->k + k, row[k]);
}

opw_status ow_quantize_per_token_reference(const ow_call *call) {
    const ow_quantize_per_token op = ow_quantize_per_token_operands(call);
    return ow_dense_each(call, op.scale->numel, op.k, quantize_token, &op);
}

/* ---- Products ---- */

ow_reference_int8 ow_reference_int8_for(ow_dense *dense, int64_t most_rows, int64_t n, int64_t k,
                                        int64_t block_size) {
    ow_reference_int8 it = {dense, n, k, block_size,
                            .blocks = block_size ? ow_ceil_div(k, block_size) : 0};
    it.a_scale = ow_dense_take(dense, most_rows, 1);
    it.a_block_scale = ow_dense_take(dense, most_rows, it.blocks);
    it.block_sums = ow_dense_take(dense, it.blocks ? most_rows : 0, n);
    it.slab = ow_dense_take(dense, n, ow_min(k, SLAB));
    return it;
}

typedef struct rows_of_product {
    const ow_reference_int8 *product;
    double *rows;
    int64_t block;
} rows_of_product;

static void quantize_row(const void *job, int64_t i, double *scratch) {
    const ow_reference_int8 *it = ((const rows_of_product *)job)->product;
    double *row = ((const rows_of_product *)job)->rows + i * it->k;
    (void)scratch;
    it->a_scale[i] = it->block_size ? 1 : f32(quantize(row, it->k) / 127);
    for (int64_t t = 0, k = 0; t < it->blocks; t++, k += it->block_size)
        it->a_block_scale[i * it->blocks + t] =
            f32(quantize(row + k, ow_min(it->block_size, it->k - k)) / 127);
}

void ow_reference_quantize_rows(const ow_reference_int8 *product, double *a, int64_t m) {
    ow_dense_for(product->dense, m, 0, quantize_row, &(rows_of_product){product, .rows = a});
}

/* Leaves the block's sums zero again. */
static void add_block_to_row(const void *job, int64_t i, double *scratch) {
    const rows_of_product *totals = job;
    const ow_reference_int8 *it = totals->product;
    const float scale = (float)it->a_block_scale[i * it->blocks + totals->block];
    (void)scratch;
    for (int64_t at = i * it->n; at < (i + 1) * it->n; at++) {
        totals->rows[at] = fmaf((float)it->block_sums[at], scale, (float)totals->rows[at]);
        it->block_sums[at] = 0;
    }
}

void ow_reference_sum_int8(const ow_reference_int8 *product, double *out, const double *a,
                           const ow_view *b, int64_t m) {
    const ow_dense *dense = product->dense;
    const int64_t n = product->n, k = product->k, size = product->block_size;
    ow_dense_read(dense, out, NULL, 0, m * n);
    if (!size)
        add_product(dense, out, a, b, false, product->slab, m, n, k, 0, k);
    for (int64_t t = 0; t < product->blocks; t++) {
        add_product(dense, product->block_sums, a, b, false, product->slab, m, n, k, t * size,
                    ow_min((t + 1) * size, k));
        ow_dense_for(dense, m, 0, add_block_to_row, &(rows_of_product){product, out, t});
    }
}

typedef struct scaling {
    int64_t n;
    bool has_bias;
    double *sums, *a_scale, *b_scale, *bias;
} scaling;

static void scale_row(const void *job, int64_t i, double *scratch) {
    const scaling *it = job;
    double *row = it->sums + i * it->n;
    (void)scratch;
    for (int64_t j = 0; j < it->n; j++) {
        const double scaled = f32(f32(f32(row[j]) * it->b_scale[j]) * it->a_scale[i]);
        row[j] = it->has_bias ? f32(scaled + it->bias[j]) : scaled;
    }
}

/* Without `a_scale`, `a` holds floats to be quantized. */
static opw_status multiply(const ow_call *call, const ow_quant_matmul *op) {
    const int64_t n = op->n, m = op->out->numel / n, k = op->k;
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const ow_reference_int8 product = ow_reference_int8_for(&dense, m, n, k, op->block_size);
    double *a = ow_dense_read(&dense, ow_dense_take(&dense, m, k), op->a, 0, m * k);
    scaling it = {n, op->bias != NULL, .sums = ow_dense_take(&dense, m, n)};
    it.a_scale = ow_dense_read(&dense, product.a_scale, op->a_scale, 0, m);
    it.b_scale = ow_dense_read(&dense, ow_dense_take(&dense, 1, n), op->b_scale, 0, n);
    it.bias = ow_dense_read(&dense, ow_dense_take(&dense, 1, n), op->bias, 0, n);
    ow_dense_read(&dense, product.a_block_scale, op->a_block_scale, 0, m * product.blocks);
    if (!op->a_scale)
        ow_reference_quantize_rows(&product, a, m);
    ow_reference_sum_int8(&product, it.sums, a, op->b, m);
    ow_dense_for(&dense, m, 0, scale_row, &it);
    ow_dense_write(&dense, op->out, 0, m * n, it.sums);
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
    double *slab = ow_dense_take(&dense, k, ow_min(op.n, SLAB));
    for (int64_t i = 0; !dense.lacks_memory && i < m * op.n; i++) {
        bias_grad[i % op.n] += grad[i];
        grad[i] *= ow_get(op.b_scale, i % op.n);
    }
    add_product(&dense, x_grad, grad, op.b, true, slab, m, k, op.n, 0, op.n);
    ow_dense_write(&dense, op.x_grad, 0, m * k, x_grad);
    ow_dense_write(&dense, op.bias_grad, 0, op.n, bias_grad);
    return ow_dense_close(&dense);
}
