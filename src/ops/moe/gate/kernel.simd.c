#include "ops/moe/gate/kernel.h"

#include <math.h>

#include "simd/rows.h"

/* In every lane. */
OW_INLINE vf largest_of(const vf *logits, int64_t vectors) {
    vf largest = vf_splat(-INFINITY);
    for (int64_t i = 0; i < vectors; i++)
        largest = vf_max(logits[i], largest);
    OW_UNROLL
    for (int half = VF_LANES / 2; half > 0; half /= 2)
        largest = vf_max(largest, vf_permute(largest, vi_lanes() ^ half));
    return largest;
}

OW_INLINE vf exponentiate_some(vf sum, vf *row, vf peak, int count) {
    vf power[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < count; i++)
        power[i] = row[i] - peak;
    vf_exp_each(power, count);
    OW_UNROLL
    for (int i = 0; i < count; i++)
        sum += row[i] = power[i];
    return sum;
}

/* row = e^(row - peak). Returns its sum. */
OW_INLINE float exponentiate(vf *row, vf peak, int64_t vectors) {
    vf sum = vf_splat(0);
    int64_t i = 0;
    for (; i + VF_CHAINS <= vectors; i += VF_CHAINS)
        sum = exponentiate_some(sum, row + i, peak, VF_CHAINS);
    for (; i < vectors; i++)
        sum = exponentiate_some(sum, row + i, peak, 1);
    return vf_reduce_add(sum);
}

/* ---- Scores ---- */

static void softmax(float *logits, int64_t count) {
    vf_store(logits + count, OPW_FLOAT32, vf_splat(-INFINITY));
    vf *row = (vf *)logits;
    const int64_t vectors = vf_count(count);
    const float total = exponentiate(row, largest_of(row, vectors), vectors);
    for (int64_t i = 0; i < vectors; i++)
        row[i] /= total;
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

/* ---- Losses ---- */

/* A token is one long chain of dependencies, so each stage goes through all of them. */
static void add_losses(ow_losses *sum, const ow_loss_batch *given) {
    const ow_loss_batch batch = *given;
    const int64_t vectors = vf_count(batch.experts);
    const vmask is_real = vmask_below(batch.experts - (vectors - 1) * VF_LANES);
    const vf *load = (const vf *)batch.load;
    float peak[OW_ROUTER_TASK_TOKENS] = {0}, total[OW_ROUTER_TASK_TOKENS] = {0};
    float balance[OW_ROUTER_TASK_TOKENS] = {0}, log_sum[OW_ROUTER_TASK_TOKENS] = {0};
    vf_load_block(batch.scratch, batch.logits, batch.tokens, batch.experts);
    for (int64_t t = 0; t < batch.tokens; t++) {
        vf *row = vf_row(batch.scratch, t);
        row[vectors - 1] = vf_select(is_real, row[vectors - 1], vf_splat(-INFINITY));
        peak[t] = largest_of(row, vectors)[0];
    }
    for (int64_t t = 0; t < batch.tokens; t++)
        total[t] = exponentiate(vf_row(batch.scratch, t), vf_splat(peak[t]), vectors);
    for (int64_t t = 0; t < batch.tokens; t++)
        balance[t] = vf_dot(vf_row(batch.scratch, t), load, vectors) / total[t];
    for (int64_t t = 0; t < batch.tokens; t++) {
        log_sum[t] = peak[t] + logf(total[t]);
        sum->balance += balance[t];
        sum->z += (double)log_sum[t] * log_sum[t];
    }
    if (!batch.logits_grad.data)
        return;
    for (int64_t t = 0; t < batch.tokens; t++) {
        vf *row = vf_row(batch.scratch, t);
        const float slope = (float)batch.grad.balance / total[t], own = balance[t];
        const float shift = (float)(2 * batch.grad.z * log_sum[t]) / total[t];
        for (int64_t i = 0; i < vectors; i++)
            row[i] *= slope * (load[i] - own) + shift;
    }
    vf_store_block(batch.logits_grad, batch.scratch, batch.tokens, batch.experts);
}

const ow_loss_kernel OW_SIMD_NAME(ow_moe_losses) = {add_losses};
