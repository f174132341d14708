/* From a chunk's gradients to those of the tensors: inputs.h in reverse. */
#ifndef OW_OPS_DELTA_INPUTS_GRAD_H
#define OW_OPS_DELTA_INPUTS_GRAD_H

#include "ops/delta/inputs.h"

/* The slope of the sigmoid, without the cancellation in 1 - sigmoid(x). */
OW_INLINE vf sigmoid_slope(vf x) {
    const vf small = vf_exp(-vf_abs(x));
    return small / ((1 + small) * (1 + small));
}

/* `grad` has a lane for each token. */
static void store_beta_grad(const ow_delta_task *chunk, vf *grad) {
    const ow_delta *op = chunk->op;
    if (op->beta_range != 0) {
        load_gate(chunk, chunk->given, op->value.beta, 0, 0);
        for (int64_t i = 0; i < vf_count(chunk->tokens); i++)
            grad[i] *= (float)op->beta_range * sigmoid_slope(vf_row(chunk->given, 0)[i]);
    }
    vf_store_block(gate_block_of(chunk, op->grad.beta, 0, 0).block, (ow_floats){(float *)grad, 0},
                   1, chunk->tokens);
}

/* With n = r x: dx = r (dn - n (n . dn)). */
static void store_key_grads(const ow_delta_grad_task *task) {
    const ow_delta_task *chunk = &task->chunk;
    const int64_t K = chunk->op->K, vectors = vf_count(K);
    const int64_t rows = chunk->op->normalises ? OW_PAIR * chunk->tokens : 0;
    float along[OW_PAIR * OW_DELTA_CHUNK];
    dot_rows(along, chunk->keys, task->keys_grad, rows, K);
    for (int64_t r = 0; r < rows; r++) {
        const vf *unit = vf_row(chunk->keys, r), away = vf_splat(-along[r]);
        const float factor = chunk->norm_factors[r];
        vf *grad = vf_row(task->keys_grad, r);
        for (int64_t c = 0; c < vectors; c++)
            grad[c] = factor * vf_fma(away, unit[c], grad[c]);
    }
    for (int half = 0; half < OW_PAIR; half++)
        if (task->key_grads[half])
            vf_store_block(block_at(chunk, task->key_grads[half], chunk->token),
                           half_of(task->keys_grad, half), chunk->tokens, K);
}

/* Takes `grads` from the logarithms of the decays to g, and adds to the parameters' sums. */
static void undo_fused_gate(const ow_delta_grad_task *task, ow_floats grads) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    const gate_block given = load_gate(chunk, chunk->given, op->value.g, 0, op->K);
    const float bound = (float)op->lower_bound, rate = chunk->rate;
    for (int64_t c = 0; c < vf_count(given.columns); c++) {
        vf rate_sum = vf_splat(0), bias_sum = rate_sum;
        for (int64_t i = 0; i < given.rows; i++) {
            const vf x = vf_row(chunk->given, i)[c] + vf_row(chunk->bias, 0)[c];
            const vf log_grad = vf_row(grads, i)[c];
            const vf slope =
                bound != 0 ? bound * rate * sigmoid_slope(rate * x) : -rate * vf_sigmoid(x);
            bias_sum += vf_row(grads, i)[c] = log_grad * slope;
            rate_sum += log_grad * (bound != 0 ? slope * x : fused_gate(chunk, x));
        }
        const int64_t lanes = ow_min(VF_LANES, given.columns - c * VF_LANES);
        for (int64_t lane = 0; task->rate_grad && lane < lanes; lane++) {
            *task->rate_grad += (double)rate_sum[lane];
            task->bias_grad[ow_delta_has_channels(op->value.g) ? c * VF_LANES + lane : 0] +=
                (double)bias_sum[lane];
        }
    }
}

static void store_gate_grads(const ow_delta_grad_task *task) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    ow_floats grads = task->gates_grad;
    vf sums[OW_DELTA_CHUNK / VF_LANES] = {0};
    if (!ow_delta_has_channels(op->value.g)) {
        for (int64_t i = 0; i < chunk->tokens; i++) {
            vf sum = vf_splat(0);
            for (int64_t c = 0; c < vf_count(op->K); c++)
                sum += vf_row(grads, i)[c];
            ((float *)sums)[i] = vf_reduce_add(sum);
        }
        grads = (ow_floats){(float *)sums, 0};
    }
    if (op->fuses_gate)
        undo_fused_gate(task, grads);
    if (op->grad.g) {
        const gate_block to = gate_block_of(chunk, op->grad.g, 0, op->K);
        vf_store_block(to.block, grads, to.rows, to.columns);
    }
}

#endif
