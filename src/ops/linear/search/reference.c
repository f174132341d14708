/* Which of two close trials wins depends on roundings, so the definition is in float32. */
#include <float.h>
#include <math.h>

#include "base/element.h"
#include "generated/quant.h"
#include "ops/linear/search/trials.h"
#include "reference/dense.h"

typedef struct group {
    const double *weights, *importance;
    int64_t size;
    opw_dtype dtype;
    float top_code;
} group;

typedef struct grid {
    float scale, zero, error;
} grid;

static float as_stored(float scale, opw_dtype dtype) {
    return (float)ow_round_to(dtype, fmaxf(scale, ow_least_scale(dtype)));
}

static grid fit(const group *in, float step, float zero, float first_step) {
    const float inverse = 1 / step, ratio = step * (1 / first_step);
    float rr = 0, rq = 0, qq = 0;
    for (int64_t c = 0; c < in->size; c++) {
        const float exact = (float)in->weights[c] * inverse, h = (float)in->importance[c];
        const float q = fminf(fmaxf(rintf(exact), -zero), in->top_code - zero), r = exact - q;
        rr += h * r * r;
        rq += h * q * r;
        qq += h * q * q;
    }
    const float fitted = fabsf(step) * (1 + rq / fmaxf(qq, FLT_MIN));
    const float scale = copysignf(as_stored(fitted, in->dtype), step), d = (scale - step) * inverse;
    return (grid){scale, zero, (rr + d * (d * qq - 2 * rq)) * (ratio * ratio)};
}

static grid better(grid best, grid other) {
    return other.error < best.error ? other : best;
}

static grid search(const group *in, const ow_quantize_groups *op) {
    const float top = in->top_code, middle = (top + 1) / 2;
    grid best = {NAN, middle, INFINITY};
    float low = 0, high = 0, first_step = 0;
    for (int64_t c = 0; c < in->size; c++) {
        if (!isfinite(in->weights[c]))
            return best;
        low = in->weights[c] < low ? (float)in->weights[c] : low;
        high = in->weights[c] > high ? (float)in->weights[c] : high;
    }
    for (int trial = 0; trial < ow_trial_count(op->bits); trial++) {
        const float extra = ow_extra_steps[trial] / 2, reach = op->bits == 4 ? 8 : 127;
        const float even = op->symmetric ? fmaxf(-low, high) / (reach + extra)
                                         : (high / 2 - low / 2) / (top / 2 + extra);
        const float step = as_stored(even + ow_least_scale(in->dtype) / 2, in->dtype);
        first_step = trial ? first_step : step;
        if (op->symmetric) {
            const float sign = op->bits == 4 ? -low - high : 1;
            best = better(best, fit(in, copysignf(step, sign), middle, first_step));
        } else {
            const float centred = top / 2 - (high / 2 + low / 2) / step;
            const float zero = fminf(fmaxf(floorf(centred), 0), top - 1);
            best = better(best, fit(in, step, zero, first_step));
            best = better(best, fit(in, step, zero + 1, first_step));
        }
    }
    return best;
}

static int code_of(const group *in, grid best, float weight) {
    if (isnan(best.scale))
        return (int)best.zero;
    const float reach = floorf(ow_largest_weight(in->dtype) / fabsf(best.scale));
    const float level = fminf(fmaxf(rintf(weight / best.scale), -reach), reach);
    return (int)fminf(fmaxf(level + best.zero, 0), in->top_code);
}

static void quantize_group(const void *job, int64_t item, double *scratch) {
    const ow_quantize_groups *op = job;
    const int64_t row = item / op->groups, first = item % op->groups * op->group_size;
    const int64_t size = ow_min(op->group_size, op->k - first);
    double *weights = scratch, *importance = scratch + size, most = 0;
    for (int64_t c = 0; c < size; c++) {
        weights[c] = ow_get(op->weight, row * op->k + first + c);
        importance[c] = op->importance ? ow_get(op->importance, first + c) : 1;
        most = fmax(most, importance[c]);
    }
    for (int64_t c = 0; c < size; c++)
        importance[c] = most > 0 ? fmax(importance[c] / most, OW_LEAST_IMPORTANCE) : 1;

    const group in = {weights, importance, size, op->weight->dtype, op->bits == 4 ? 15 : 255};
    const grid best = search(&in, op);
    ow_set(op->scale, item, best.scale);
    ow_set(op->zero, item, best.zero);
    const int64_t per_byte = 8 / op->bits;
    for (int64_t c = 0; c < size; c += per_byte) {
        int byte = code_of(&in, best, (float)weights[c]);
        if (per_byte == 2 && c + 1 < size)
            byte += 16 * code_of(&in, best, (float)weights[c + 1]);
        ow_set(op->codes, row * op->code_bytes + (first + c) / per_byte, byte);
    }
}

opw_status ow_quantize_groups_reference(const ow_call *call) {
    const ow_quantize_groups op = ow_quantize_groups_operands(call);
    const int64_t size = op.n ? ow_min(op.group_size, op.k) : 0;
    return ow_dense_each(call, op.scale->numel, 2 * size, quantize_group, &op);
}
