#include "generated/mamba.h"
#include "ops/mamba/recurrence.h"
#include "reference/dense.h"
#include "reference/scalar.h"

static void update_channel(const void *job, int64_t i, double *scratch) {
    const ow_selective_state_update *op = job;
    const int64_t N = op->state->shape[op->state->rank - 1],
                  G = op->B->rank == 3 ? op->B->shape[1] : 1;
    const int64_t width = op->x->numel / op->x->shape[0], b = i / width, channel = i % width;
    const int64_t row = op->state_batch_indices ? ow_view_index(op->state_batch_indices, b) : b;
    const int64_t keys = (b * G + channel / (width / G)) * N;
    const double raw = ow_get(op->dt, i) + ow_get_or_zero(op->dt_bias, channel),
                 x = ow_get(op->x, i);
    const double dt = op->dt_softplus && raw <= 20 ? log1p(exp(raw)) : raw;
    double y = ow_get_or_zero(op->D, channel) * x;
    (void)scratch;
    for (int64_t n = 0; row >= 0 && n < N; n++) {
        const int64_t at = (row * width + channel) * N + n;
        const double state = exp(dt * ow_get(op->A, channel * N + n)) * ow_get(op->state, at) +
                             dt * x * ow_get(op->B, keys + n);
        ow_set(op->state, at, state);
        y += state * ow_get(op->C, keys + n);
    }
    ow_set(op->out, i, row < 0 ? 0 : op->z ? y * ow_silu(ow_get(op->z, i)) : y);
}

opw_status ow_selective_state_update_reference(const ow_call *call) {
    const ow_selective_state_update op = ow_selective_state_update_operands(call);
    return ow_dense_each(call, op.x->numel, 0, update_channel, &op);
}

opw_status ow_mamba3_step_reference(const ow_call *call) {
    return ow_recurrence_forward(call);
}

static void rotate_row(const ow_mamba3_rotate *op, const ow_view *in, const ow_view *bias,
                       const ow_view *out, int64_t row, const double *theta, double *x) {
    const int64_t N = op->N;
    for (int64_t c = 0; c < N; c++)
        x[c] = ow_get(in, row * N + c) + ow_get_or_zero(bias, row % (op->R * op->H) * N + c);
    for (int64_t n = 0; n < op->Na; n++) {
        const int64_t i = op->rotate_pairwise ? 2 * n : n;
        const int64_t j = op->rotate_pairwise ? i + 1 : i + N / 2;
        const double angle = op->conjugate ? -theta[n] : theta[n], first = x[i], second = x[j];
        x[i] = first * cos(angle) - second * sin(angle);
        x[j] = first * sin(angle) + second * cos(angle);
    }
    for (int64_t c = 0; c < N; c++)
        ow_set(out, row * N + c, x[c]);
}

static void rotate_head(const void *job, int64_t i, double *scratch) {
    const ow_mamba3_rotate *op = job;
    double *theta = scratch, *x = scratch + op->Na;
    for (int64_t n = 0, at = i * op->Na; n < op->Na; n++, at++) {
        theta[n] =
            ow_get(op->angle_state, at) + PI * tanh(ow_get(op->angle_proj, at)) * ow_get(op->dt, i);
        ow_set(op->theta, at, theta[n]);
    }
    for (int64_t r = 0; r < op->R; r++) {
        const int64_t row = (i / op->H * op->R + r) * op->H + i % op->H;
        rotate_row(op, op->q, op->bias_q, op->q_out, row, theta, x);
        rotate_row(op, op->k, op->bias_k, op->k_out, row, theta, x);
    }
}

opw_status ow_mamba3_rotate_reference(const ow_call *call) {
    const ow_mamba3_rotate op = ow_mamba3_rotate_operands(call);
    return ow_dense_each(call, op.dt->numel, op.Na + op.N, rotate_head, &op);
}
