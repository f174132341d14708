#include "ops/moe/scores.h"

#include <math.h>

#include "simd/math.h"

static float softmax(float *logits, int64_t count) {
    vf_store(logits + count, OPW_FLOAT32, vf_splat(-INFINITY));
    vf largest = vf_splat(-INFINITY), sums = vf_splat(0);
    for (int64_t i = 0; i < count; i += VF_LANES) {
        const vf logit = vf_load(logits + i, OPW_FLOAT32);
        largest = vf_select(vf_greater(logit, largest), logit, largest);
    }
    float lanes[VF_LANES], peak = -INFINITY;
    vf_store(lanes, OPW_FLOAT32, largest);
    for (int lane = 0; lane < VF_LANES; lane++)
        peak = lanes[lane] > peak ? lanes[lane] : peak;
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

const ow_scorer OW_SIMD_NAME(ow_moe_scores) = {softmax, sigmoid};
