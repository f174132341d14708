#include "ops/compressor/kernel.h"

#include "simd/math.h"

/* Up to a vector of floats from element i on. */
OW_INLINE vf load(const void *floats, int64_t i, int64_t count) {
    return vf_load_upto((const char *)floats + i * (int64_t)sizeof(float), OPW_FLOAT32, count - i);
}

/* The next two visit one vector of channels in each slot, at the offsets [first, end) in floats. */

/* Turns the gates into e^(gate - largest), and returns their sum. */
OW_INLINE vf exponentiate(float *gate, vf largest, int64_t first, int64_t end, int64_t stride) {
    vf total = vf_splat(0);
    for (int64_t at = first; at < end; at += stride) {
        const vf weight = vf_exp(vf_load(gate + at, OPW_FLOAT32) - largest);
        vf_store(gate + at, OPW_FLOAT32, weight);
        total += weight;
    }
    return total;
}

/* Scales those into the scores, and returns the sum of score * value. */
OW_INLINE vf weigh(float *gate, const float *value, vf inverse, int64_t first, int64_t end,
                   int64_t stride) {
    vf sum = vf_splat(0);
    for (int64_t at = first; at < end; at += stride) {
        const vf score = vf_load(gate + at, OPW_FLOAT32) * inverse;
        vf_store(gate + at, OPW_FLOAT32, score);
        sum = vf_fma(score, vf_load(value + at, OPW_FLOAT32), sum);
    }
    return sum;
}

static void pool(float *pooled, float *gate, const float *value, int64_t slots, int64_t stride,
                 int64_t count) {
    for (int64_t i = 0; i < count; i += VF_LANES) {
        const int64_t end = i + slots * stride, part = OW_SLOTS_IN_A_SUM * stride;
        vf largest = vf_load(gate + i, OPW_FLOAT32), total = vf_splat(0), sum = vf_splat(0);
        for (int64_t at = i + stride; at < end; at += stride) {
            const vf logit = vf_load(gate + at, OPW_FLOAT32);
            largest = vf_select(vf_greater(logit, largest), logit, largest);
        }
        for (int64_t at = i; at < end; at += part)
            total += exponentiate(gate, largest, at, ow_min(at + part, end), stride);
        for (int64_t at = i; at < end; at += part)
            sum += weigh(gate, value, 1 / total, at, ow_min(at + part, end), stride);
        vf_store(pooled + i, OPW_FLOAT32, sum);
    }
}

static void add_weighted(float *pooled, const char *score, const char *value, int64_t count) {
    for (int64_t i = 0; i < count; i += VF_LANES)
        vf_store_upto(pooled + i, OPW_FLOAT32,
                      vf_fma(load(score, i, count), load(value, i, count), load(pooled, i, count)),
                      count - i);
}

static void slot_gradient(float *to, const float *grad, const char *score, const char *value,
                          const float *pooled, int64_t count) {
    for (int64_t i = 0; i < count; i += VF_LANES) {
        vf result = load(grad, i, count) * load(score, i, count);
        if (value)
            result *= load(value, i, count) - load(pooled, i, count);
        vf_store_upto(to + i, OPW_FLOAT32, result, count - i);
    }
}

const ow_pooling OW_SIMD_NAME(ow_pooling_kernels) = {pool, add_weighted, slot_gradient};
