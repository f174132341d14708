/* The quant ops, one element at a time. A double holds the product of two floats exactly, and
 * rounding a double's sum or quotient to f32 gives what f32 arithmetic would. */
#include "ops/quant/reference.h"

#include <math.h>
#include <stdlib.h>

#include "core/dense.h"
#include "core/element.h"
#include "core/status.h"
#include "gemm/int8.h"
#include "ops/quant/generated.h"
#include "ops/quant/packed.h"

static double f32(double value) {
    return ow_round_to(OPW_FLOAT32, value);
}

/* ---- Weights ---- */

/* The byte of a packed tensor that holds b[k, j] + 128. */
static uint8_t *packed_byte(const ow_view *packed, int64_t k, int64_t j) {
    ow_packed_header header;
    memcpy(&header, packed->data, sizeof header);
    const int64_t width = header.panel_width, groups = (header.k + 3) / 4;
    const int64_t group = j / width * groups + k / 4;
    return (uint8_t *)packed->data + sizeof header + (group * width + j % width) * 4 + k % 4;
}

int ow_reference_weight(const ow_view *b, int64_t k, int64_t j) {
    if (ow_is_packed(b))
        return *packed_byte(b, k, j) - 128;
    return (int8_t)b->data[k * b->stride[0] + j * b->stride[1]];
}

opw_status ow_pack_reference(const ow_call *call) {
    const ow_pack op = ow_pack_operands(call);
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, "pack"));
    const ow_packed_header header = ow_packed_header_for(ow_i8_tier_for(&cpu), op.k, op.n);
    memset(op.packed->data, 128, (size_t)op.packed_size);
    memcpy(op.packed->data, &header, sizeof header);
    for (int64_t j = 0; op.k && j < op.n; j++)
        for (int64_t k = 0; k < op.k; k++)
            *packed_byte(op.packed, k, j) = (uint8_t)(ow_reference_weight(op.b, k, j) + 128);
    return OPW_OK;
}

opw_status ow_unpack_reference(const ow_call *call) {
    const ow_unpack op = ow_unpack_operands(call);
    for (int64_t i = 0; i < op.b->numel; i++)
        ow_set(op.b, i, ow_reference_weight(op.packed, i / op.n, i % op.n));
    return OPW_OK;
}

/* ---- Quantizing ---- */

/* max |x| over a row of `length` elements; NaN if it holds one. */
static double row_peak(const ow_view *x, int64_t row, int64_t length) {
    double peak = 0;
    for (int64_t k = 0; k < length; k++) {
        const double magnitude = fabs(ow_get(x, row * length + k));
        if (magnitude > peak || isnan(magnitude))
            peak = magnitude;
    }
    return peak;
}

double ow_reference_code(double x, double peak) {
    if (peak == 0 || !isfinite(peak))
        return 0;
    const double lift = isinf(f32(127 / peak)) ? 0x1p64 : 1;
    return nearbyint(f32(x * lift * f32(127 / (peak * lift))));
}

opw_status ow_quantize_per_token_reference(const ow_call *call) {
    const ow_quantize_per_token op = ow_quantize_per_token_operands(call);
    for (int64_t row = 0; row < op.scale->numel; row++) {
        const double peak = row_peak(op.x, row, op.k);
        for (int64_t i = row * op.k; i < (row + 1) * op.k; i++)
            ow_set(op.q, i, ow_reference_code(ow_get(op.x, i), peak));
        ow_set(op.scale, row, peak / 127);
    }
    return OPW_OK;
}

/* ---- Products ---- */

/* Row i of `out` from `depth` codes and their scale. */
static void multiply_row(const ow_view *out, int64_t i, const int8_t *codes, int64_t depth,
                         double scale, const ow_view *b, const ow_view *b_scale,
                         const ow_view *bias) {
    const int64_t n = b_scale->numel;
    for (int64_t j = 0; j < n; j++) {
        int64_t sum = 0;
        for (int64_t k = 0; k < depth; k++)
            sum += (int64_t)codes[k] * ow_reference_weight(b, k, j);
        const double scaled = f32(f32(f32((double)sum) * ow_get(b_scale, j)) * scale);
        ow_set(out, i * n + j, bias ? f32(scaled + ow_get(bias, j)) : scaled);
    }
}

opw_status ow_quant_matmul_reference(const ow_call *call) {
    const ow_quant_matmul op = ow_quant_matmul_operands(call);
    int8_t *codes = malloc((size_t)op.k + 1);
    if (!codes)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, "quant_matmul", "no memory for a row");
    for (int64_t i = 0; i * op.n < op.out->numel; i++) {
        for (int64_t k = 0; k < op.k; k++)
            codes[k] = (int8_t)ow_get(op.a, i * op.k + k);
        multiply_row(op.out, i, codes, op.k, ow_get(op.a_scale, i), op.b, op.b_scale, op.bias);
    }
    free(codes);
    return OPW_OK;
}

opw_status ow_quant_linear_reference(const ow_call *call) {
    const ow_quant_linear op = ow_quant_linear_operands(call);
    int8_t *codes = malloc((size_t)op.k + 1);
    if (!codes)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, "quant_linear", "no memory for a row");
    for (int64_t i = 0; i * op.n < op.out->numel; i++) {
        const double peak = row_peak(op.x, i, op.k);
        for (int64_t k = 0; k < op.k; k++)
            codes[k] = (int8_t)ow_reference_code(ow_get(op.x, i * op.k + k), peak);
        multiply_row(op.out, i, codes, op.k, f32(peak / 127), op.b, op.b_scale, op.bias);
    }
    free(codes);
    return OPW_OK;
}

opw_status ow_quant_linear_grad_reference(const ow_call *call) {
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(call);
    double *scaled = ow_dense_zeros(1, op.n);
    if (!scaled)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, "quant_linear_grad", "no memory for a row");
    for (int64_t i = 0; op.x_grad && i * op.k < op.x_grad->numel; i++) {
        for (int64_t j = 0; j < op.n; j++)
            scaled[j] = ow_get(op.out_grad, i * op.n + j) * ow_get(op.b_scale, j);
        for (int64_t k = 0; k < op.k; k++) {
            double sum = 0;
            for (int64_t j = 0; j < op.n; j++)
                sum += scaled[j] * ow_reference_weight(op.b, k, j);
            ow_set(op.x_grad, i * op.k + k, sum);
        }
    }
    for (int64_t j = 0; op.bias_grad && j < op.n; j++) {
        double sum = 0;
        for (int64_t at = j; at < op.out_grad->numel; at += op.n)
            sum += ow_get(op.out_grad, at);
        ow_set(op.bias_grad, j, sum);
    }
    free(scaled);
    return OPW_OK;
}
