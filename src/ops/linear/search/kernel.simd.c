#include "ops/linear/search/kernel.h"

#include <float.h>
#include <math.h>

#include "ops/linear/search/trials.h"
#include "simd/convert.h"
#include "simd/simd.h"

/* The same group of VF_LANES rows. */
typedef struct group {
    const vf *weights;
    const float *importance;
    int64_t size;
    opw_dtype dtype;
    float top_code;
} group;

typedef struct grid {
    vf scale, zero;
    vf error; /* the sum of importance * error^2, in units of the first trial's step squared */
} grid;

OW_INLINE vf clamp(vf value, vf low, vf high) {
    return vf_min(vf_max(value, low), high);
}

/* For |value| < 2^22. In [2^23, 2^24) the last place is 1, so the addition rounds. */
OW_INLINE vf nearest(vf value) {
    return value + 0x1.8p23f - 0x1.8p23f;
}

/* For 0 <= value < 2^31. */
OW_INLINE vf whole_part(vf value) {
    return vi_to_float(__builtin_convertvector(value, vi));
}

OW_INLINE vf magnitude(vf value) {
    return (vf)((vi)value & OW_F32_MAGNITUDE);
}

OW_INLINE vf with_sign_of(vf value, vf other) {
    return (vf)((vi)value | ((vi)other & ~OW_F32_MAGNITUDE));
}

/* A positive scale as the dtype holds it. */
OW_INLINE vf as_stored(vf scale, opw_dtype dtype) {
    char stored[sizeof(vf)];
    vf_store(stored, dtype, vf_max(scale, vf_splat(ow_least_scale(dtype))));
    return vf_load(stored, dtype);
}

/* Rounds to the levels q of this step and zero, which leaves the residuals r = w / step - q. The
 * scale step * (1 + d) then has the error step^2 * sum h (r - d q)^2, which is least for
 * d = sum h r q / sum h q q. Sums of residuals, unlike sums of weights, do not cancel. */
OW_INLINE void try_grid(const group *in, vf step, vf zero, vf unit, grid *best) {
    const vf inverse = 1 / step, lowest = -zero, highest = in->top_code - zero;
    vf rr = {0}, rq = {0}, qq = {0};
    for (int64_t c = 0; c < in->size; c++) {
        const vf exact = in->weights[c] * inverse;
        const vf q = nearest(clamp(exact, lowest, highest)), r = exact - q;
        const vf hq = in->importance[c] * q;
        rr += in->importance[c] * r * r;
        rq += hq * r;
        qq += hq * q;
    }
    const vf fitted = magnitude(step) * (1 + rq / vf_max(qq, vf_splat(FLT_MIN)));
    const vf scale = with_sign_of(as_stored(fitted, in->dtype), step);
    const vf d = (scale - step) * inverse, ratio = step * unit;
    const vf error = (rr + d * (d * qq - 2 * rq)) * (ratio * ratio);
    const vmask is_better = vf_greater(best->error, error);
    best->scale = vf_select(is_better, scale, best->scale);
    best->zero = vf_select(is_better, zero, best->zero);
    best->error = vf_select(is_better, error, best->error);
}

/* A group with NaN or infinity has no finite error, so it keeps the scale that it starts with. */
static grid search(const group *in, const ow_quantize_groups *op) {
    const float top = in->top_code, middle = (top + 1) / 2, least = ow_least_scale(in->dtype);
    vf low = {0}, high = {0};
    for (int64_t c = 0; c < in->size; c++) {
        low = vf_min(in->weights[c], low);
        high = vf_max(in->weights[c], high);
    }
    /* Halves, since a range may overflow. A symmetric grid spans from 0 to the extreme. */
    const bool is_signed = op->symmetric && op->bits == 4;
    const vf half_range = op->symmetric ? vf_max(-low, high) : high / 2 - low / 2;
    const vf sign = is_signed ? -low - high : vf_splat(1);
    const float steps = !op->symmetric ? top : is_signed ? top + 1 : top - 1;

    grid best = {vf_splat(NAN), vf_splat(middle), vf_splat(INFINITY)};
    vf unit = {0};
    for (int trial = 0; trial < ow_trial_count(op->bits); trial++) {
        /* Near the least scale the dtype is coarse, and rounding down would clip too much. */
        const float extra = ow_extra_steps[trial];
        const vf step = as_stored(half_range / ((steps + extra) / 2) + least / 2, in->dtype);
        unit = trial ? unit : 1 / step;
        if (op->symmetric) {
            try_grid(in, with_sign_of(step, sign), vf_splat(middle), unit, &best);
            continue;
        }
        /* The two zeros that come nearest to centring the codes on the range. */
        const vf centred = top / 2 - (high / 2 + low / 2) / step;
        const vf zero = whole_part(clamp(centred, vf_splat(0), vf_splat(top - 1)));
        try_grid(in, step, zero, unit, &best);
        try_grid(in, step, zero + 1, unit, &best);
    }
    return best;
}

static void load_importance(float *to, const ow_view *importance, int64_t first, int64_t size) {
    float most = 0;
    for (int64_t c = 0; c < size; c++) {
        to[c] = importance ? ow_element_f32(importance, first + c) : 1;
        most = to[c] > most ? to[c] : most;
    }
    for (int64_t c = 0; c < size; c++) {
        const float share = most > 0 ? to[c] / most : 1;
        to[c] = share > OW_LEAST_IMPORTANCE ? share : OW_LEAST_IMPORTANCE;
    }
}

/* Spare lanes repeat the last row. */
OW_INLINE void load_weights(float *to, const ow_view *weight, opw_dtype dtype, int64_t row,
                            int64_t rows, int64_t first, int64_t size) {
    const int64_t stride = weight->stride[1];
    for (int lane = 0; lane < VF_LANES; lane++) {
        const char *from = ow_view_row(weight, row + ow_min(lane, rows - 1)) + first * stride;
        for (int64_t c = 0; c < size; c++)
            to[c * VF_LANES + lane] = ow_load_f32(from + c * stride, dtype);
    }
}

static void store_codes(const ow_quantize_groups *op, const group *in, const grid *best,
                        int64_t row, int64_t rows, int64_t first) {
    /* A NaN scale gives a reach of 0, and so the code of 0. */
    const vf largest = ow_largest_weight(in->dtype) / magnitude(best->scale);
    const vf reach = whole_part(clamp(largest, vf_splat(0), vf_splat(in->top_code)));
    const vf lowest = vf_max(-best->zero, -reach);
    const vf highest = vf_min(in->top_code - best->zero, reach);
    const int64_t per_byte = 8 / op->bits, row_stride = op->codes->stride[0];
    char *to = ow_view_row(op->codes, row) + first / per_byte * op->codes->stride[1];
    for (int64_t c = 0; c < in->size; c += per_byte, to += op->codes->stride[1]) {
        vi bytes = {0};
        for (int i = 0; i < ow_min(per_byte, in->size - c); i++) {
            const vf level = clamp(in->weights[c + i] / best->scale, lowest, highest);
            bytes |= vf_round(nearest(level) + best->zero) << 4 * i;
        }
        for (int lane = 0; lane < rows; lane++)
            to[lane * row_stride] = (char)bytes[lane];
    }
}

static void quantize_group(const ow_search_task *task, int64_t row, int64_t rows, int64_t index) {
    const ow_quantize_groups *op = task->op;
    const int64_t first = index * op->group_size, size = ow_min(op->group_size, op->k - first);
    const opw_dtype dtype = op->weight->dtype;
    load_importance(task->importance, op->importance, first, size);
    if (dtype == OPW_BFLOAT16)
        load_weights(task->weights, op->weight, OPW_BFLOAT16, row, rows, first, size);
    else
        load_weights(task->weights, op->weight, dtype, row, rows, first, size);

    const group in = {(const vf *)task->weights, task->importance, size, dtype,
                      (float)((1 << op->bits) - 1)};
    const grid best = search(&in, op);
    store_codes(op, &in, &best, row, rows, first);
    for (int lane = 0; lane < rows; lane++) {
        char *scale = ow_view_row(op->scale, row + lane) + index * op->scale->stride[1];
        char *zero = ow_view_row(op->zero, row + lane) + index * op->zero->stride[1];
        ow_store_f32(scale, dtype, best.scale[lane]);
        *zero = (char)(int)best.zero[lane];
    }
}

static void quantize(const ow_search_task *task, int64_t first_row, int64_t end) {
    for (int64_t row = first_row; row < end; row += VF_LANES)
        for (int64_t index = 0; index < task->op->groups; index++)
            quantize_group(task, row, ow_min(end - row, VF_LANES), index);
}

const ow_search_kernels OW_SIMD_NAME(ow_search_rows) = {quantize};
