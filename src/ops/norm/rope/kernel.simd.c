#include "ops/norm/rope/kernel.h"

#include "simd/convert.h"
#include "simd/norm.h"
#include "simd/simd.h"

static float dot(float *a, float *b, int64_t count) {
    return ow_dot(&OW_SIMD_NAME(ow_convert), ow_f32_span(a), ow_f32_span(b), count);
}

static double inverse_rms(const ow_rope_row *row) {
    return ow_inverse_rms(row->x, row->width, dot(row->x, row->x, row->width), row->eps);
}

static void rotate(float *restrict pair, const float *restrict cos, const float *restrict sin,
                   int64_t pairs, float sign) {
    for (int64_t i = 0; i < pairs; i++) {
        const float a = pair[2 * i], b = pair[2 * i + 1];
        pair[2 * i] = a * cos[i] - b * (sign * sin[i]);
        pair[2 * i + 1] = a * (sign * sin[i]) + b * cos[i];
    }
}

OW_INLINE void round_as(opw_dtype dtype, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += VF_LANES) {
        char halves[sizeof(vf)];
        vf_store(halves, dtype, vf_load_upto(values + i, OPW_FLOAT32, count - i));
        vf_store_upto(values + i, OPW_FLOAT32, vf_load(halves, dtype), count - i);
    }
}

static void forward(const ow_rope_row *given) {
    const ow_rope_row row = *given;
    const float scale = ow_factor_left(row.x, row.width, inverse_rms(&row));
    for (int64_t d = 0; d < row.width; d++)
        row.x[d] = row.x[d] * scale * row.weight[d];
    float *rotated = row.x + row.width - 2 * row.pairs;
    if (row.dtype == OPW_BFLOAT16)
        round_as(OPW_BFLOAT16, rotated, 2 * row.pairs);
    else if (row.dtype == OPW_FLOAT16)
        round_as(OPW_FLOAT16, rotated, 2 * row.pairs);
    rotate(rotated, row.cos, row.sin, row.pairs, 1);
}

/* With du the gradient rotated back, n = x * factor and dn = du * weight:
 * dx = factor * (dn - n * mean(dn * n)), and the weight gets du * n. */
static void backward(const ow_rope_row *given, double *sums) {
    const ow_rope_row row = *given;
    const double factor = inverse_rms(&row);
    const float x_scale = ow_factor_left(row.x, row.width, factor);
    for (int64_t d = 0; d < row.width; d++)
        row.x[d] *= x_scale;
    rotate(row.grad + row.width - 2 * row.pairs, row.cos, row.sin, row.pairs, -1);
    for (int64_t d = 0; sums && d < row.width; d++)
        sums[d] += (double)row.grad[d] * row.x[d];
    for (int64_t d = 0; d < row.width; d++)
        row.grad[d] *= row.weight[d];
    const float mean = dot(row.grad, row.x, row.width) / (float)row.width;
    for (int64_t d = 0; d < row.width; d++)
        row.grad[d] -= row.x[d] * mean;
    const float grad_scale = ow_factor_left(row.grad, row.width, factor);
    for (int64_t d = 0; d < row.width; d++)
        row.grad[d] *= grad_scale;
}

const ow_rope_kernels OW_SIMD_NAME(ow_rope_rows) = {forward, backward};
