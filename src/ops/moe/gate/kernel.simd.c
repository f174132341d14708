#include "ops/moe/gate/kernel.h"

#include <math.h>

#include "simd/math.h"

static float softmax(float *logits, int64_t count) {
    vf_store(logits + count, OPW_FLOAT32, vf_splat(-INFINITY));
    vf largest = vf_splat(-INFINITY), sums = vf_splat(0);
    for (int64_t i = 0; i < count; i += VF_LANES) {
        const vf logit = vf_load(logits + i, OPW_FLOAT32);
        largest = vf_select(vf_greater(logit, largest), logit, largest);
    }
    OW_UNROLL
    for (int half = VF_LANES / 2; half > 0; half /= 2)
        largest = vf_max(largest, vf_permute(largest, vi_lanes() ^ half));
    const float peak = largest[0];
    for (int64_t i = 0; i < count; i += VF_LANES) {
        const vf power = vf_exp(vf_load(logits + i, OPW_FLOAT32) - peak);
        vf_store(logits + i, OPW_FLOAT32, power);
        sums += power;
    }
    const float total = vf_reduce_add(sums);
    for (int64_t i = 0; i < count; i += VF_LANES)
        vf_store(logits + i, OPW_FLOAT32, vf_load(logits + i, OPW_FLOAT32) / total);
    return peak + logf(total);
}

static void sigmoid(float *logits, int64_t count) {
    vf_store(logits + count, OPW_FLOAT32, vf_splat(0));
    for (int64_t i = 0; i < count; i += VF_LANES)
        vf_store(logits + i, OPW_FLOAT32, vf_sigmoid(vf_load(logits + i, OPW_FLOAT32)));
}

/* Below z = -20 it is e^(z/2) to float32's precision, which lasts where softplus underflows. Such
 * scores still count beside the 1e-20 in their sum. */
static void sqrt_softplus(float *logits, int64_t count) {
    vf_store(logits + count, OPW_FLOAT32, vf_splat(0));
    for (int64_t i = 0; i < count; i += VF_LANES) {
        const vf z = vf_load(logits + i, OPW_FLOAT32);
        vf root = vf_softplus(z);
        OW_UNROLL
        for (int lane = 0; lane < VF_LANES; lane++)
            root[lane] = __builtin_sqrtf(root[lane]);
        vf_store(logits + i, OPW_FLOAT32,
                 vf_select(vf_greater(vf_splat(-20), z), vf_exp(z * 0.5f), root));
    }
}

/* The k-th largest of the lanes' maxima, or -infinity if there are fewer than k lanes. */
static float threshold(const float *values, int64_t count, int64_t k) {
    const vf infinity = vf_splat(INFINITY);
    vf largest = -infinity;
    for (int64_t i = 0; k <= VF_LANES && i + VF_LANES <= count; i += VF_LANES)
        largest = vf_max(largest, vf_min(vf_load(values + i, OPW_FLOAT32), infinity));
    vi above = vi_splat(0);
    OW_UNROLL
    for (int by = 1; by < VF_LANES; by++)
        above -= vf_permute(largest, vi_lanes() ^ by) > largest;
    vf least = vf_select(vf_greater(vf_splat((float)k), vi_to_float(above)), largest, infinity);
    OW_UNROLL
    for (int half = VF_LANES / 2; half > 0; half /= 2)
        least = vf_min(least, vf_permute(least, vi_lanes() ^ half));
    return least[0];
}

const ow_scorer OW_SIMD_NAME(ow_moe_scores) = {softmax, sigmoid, sqrt_softplus, threshold};
