/* The references of the ops around the scan: the state update, the convolution and the norm. */
#include <math.h>

#include "base/element.h"
#include "generated/mamba.h"
#include "ops/conv/kernel.h"
#include "ops/norm/gated/kernel.h"
#include "reference/dense.h"

static double silu(double x) {
    return x / (1 + exp(-x));
}

static double silu_slope(double x) {
    return (1 + x / (1 + exp(x))) / (1 + exp(-x));
}

static double get_or_zero(const ow_view *view, int64_t index) {
    return view ? ow_get(view, index) : 0;
}

static void update_channel(const void *job, int64_t i, double *scratch) {
    const ow_selective_state_update *op = job;
    const int64_t N = op->state->shape[op->state->rank - 1],
                  G = op->B->rank == 3 ? op->B->shape[1] : 1;
    const int64_t width = op->x->numel / op->x->shape[0], b = i / width, channel = i % width;
    const int64_t row = op->state_batch_indices ? ow_view_index(op->state_batch_indices, b) : b;
    const int64_t keys = (b * G + channel / (width / G)) * N;
    const double raw = ow_get(op->dt, i) + get_or_zero(op->dt_bias, channel), x = ow_get(op->x, i);
    const double dt = op->dt_softplus && raw <= 20 ? log1p(exp(raw)) : raw;
    double y = get_or_zero(op->D, channel) * x;
    (void)scratch;
    for (int64_t n = 0; row >= 0 && n < N; n++) {
        const int64_t at = (row * width + channel) * N + n;
        const double state = exp(dt * ow_get(op->A, channel * N + n)) * ow_get(op->state, at) +
                             dt * x * ow_get(op->B, keys + n);
        ow_set(op->state, at, state);
        y += state * ow_get(op->C, keys + n);
    }
    ow_set(op->out, i, row < 0 ? 0 : op->z ? y * silu(ow_get(op->z, i)) : y);
}

opw_status ow_selective_state_update_reference(const ow_call *call) {
    const ow_selective_state_update op = ow_selective_state_update_operands(call);
    return ow_dense_each(call, op.x->numel, 0, update_channel, &op);
}

/* ---- The convolution. A line is one channel of one row; tokens below 0 are its history. ---- */

static int64_t history_index(const ow_conv *op, int64_t line, int64_t t) {
    return line * op->kept + (ow_conv_oldest(op, line / op->dim) + op->kept + t) % op->kept;
}

static double signal(const ow_conv *op, int64_t line, int64_t t) {
    return t < 0 ? get_or_zero(op->history, history_index(op, line, t))
                 : ow_get(op->x, line * op->S + t);
}

static void add_signal_grad(const ow_conv *op, int64_t line, int64_t t, double term) {
    if (t < 0)
        ow_add(op->history_grad, history_index(op, line, t), term);
    else
        ow_add(op->x_grad, line * op->S + t, term);
}

static void convolve_token(const ow_conv *op, int64_t line, int64_t t) {
    const int64_t b = line / op->dim, d = line % op->dim, first = t - (op->w - 1);
    double sum = get_or_zero(op->bias, d);
    for (int64_t i = 0; i < op->w; i++)
        if (ow_sequence_id(op->seq_idx, b, first + i) == ow_sequence_id(op->seq_idx, b, t))
            sum += ow_get(op->weight, d * op->w + i) * signal(op, line, first + i);
    ow_add(op->out, line * op->S + t, op->has_silu ? silu(sum) : sum);
    if (!op->out_grad)
        return;
    const double grad =
        ow_get(op->out_grad, line * op->S + t) * (op->has_silu ? silu_slope(sum) : 1);
    ow_add(op->bias_grad, d, grad);
    for (int64_t i = 0; i < op->w; i++)
        if (ow_sequence_id(op->seq_idx, b, first + i) == ow_sequence_id(op->seq_idx, b, t)) {
            ow_add(op->weight_grad, d * op->w + i, grad * signal(op, line, first + i));
            add_signal_grad(op, line, first + i, grad * ow_get(op->weight, d * op->w + i));
        }
}

static void convolve_channel(const void *job, int64_t d, double *scratch) {
    const ow_conv *op = job;
    (void)scratch;
    for (int64_t b = 0, line = d; b < op->visited; b++, line += op->dim) {
        for (int64_t t = 0; t < op->S; t++)
            if (ow_sequence_id(op->seq_idx, b, t) >= 0)
                convolve_token(op, line, t);
        for (int64_t j = 0, t = op->S - op->kept; j < op->kept; j++, t++) {
            const bool stays =
                ow_sequence_id(op->seq_idx, b, t) == ow_sequence_id(op->seq_idx, b, op->S - 1);
            const int64_t column = op->counts ? (ow_conv_oldest(op, b) + op->S + j) % op->kept : j;
            if (op->final && stays)
                ow_set(op->final, line * op->kept + column, signal(op, line, t));
            if (op->final_grad && stays)
                add_signal_grad(op, line, t, ow_get(op->final_grad, line * op->kept + j));
        }
    }
}

static opw_status convolve(const ow_call *call) {
    const ow_conv op = ow_conv_of(call);
    return ow_dense_each(call, op.dim, 0, convolve_channel, &op);
}

opw_status ow_conv_reference(const ow_call *call) {
    return ow_dense_accumulate(call, convolve);
}

/* ---- The norm ---- */

static double gate(const ow_gated_norm *op, int64_t i, bool before_norm) {
    return op->z && op->gates_first == before_norm ? silu(ow_get(op->z, i)) : 1;
}

static void normalise_group(const void *job, int64_t group, double *scratch) {
    const ow_gated_norm *op = job;
    const int64_t first = group * op->group, end = first + op->group;
    double squares = 0, along = 0;
    (void)scratch;
    for (int64_t i = first; i < end; i++) {
        const double u = ow_get(op->x, i) * gate(op, i, true);
        squares += u * u;
        along +=
            get_or_zero(op->out_grad, i) * gate(op, i, false) * ow_get(op->weight, i % op->D) * u;
    }
    const double factor = 1 / sqrt(squares / (double)op->group + op->eps);
    for (int64_t i = first; i < end; i++) {
        const double x = ow_get(op->x, i), weight = ow_get(op->weight, i % op->D);
        const double normed = x * gate(op, i, true) * factor;
        const double result = normed * weight + get_or_zero(op->bias, i % op->D);
        const double grad = get_or_zero(op->out_grad, i), dresult = grad * gate(op, i, false);
        const double du = factor * (dresult * weight - normed * along * factor / (double)op->group);
        ow_add(op->out, i, result * gate(op, i, false));
        ow_add(op->weight_grad, i % op->D, dresult * normed);
        ow_add(op->bias_grad, i % op->D, dresult);
        ow_add(op->x_grad, i, du * gate(op, i, true));
        ow_add(op->z_grad, i,
               (op->gates_first ? du * x : grad * result) * silu_slope(get_or_zero(op->z, i)));
    }
}

static opw_status normalise(const ow_call *call) {
    const ow_gated_norm op = ow_gated_norm_of(call);
    const int64_t groups = op.group ? op.x->numel / op.group : 0;
    if (!op.weight_grad && !op.bias_grad)
        return ow_dense_each(call, groups, 0, normalise_group, &op);
    for (int64_t group = 0; group < groups; group++) /* all add to the same sums */
        normalise_group(&op, group, NULL);
    return OPW_OK;
}

opw_status ow_gated_norm_reference(const ow_call *call) {
    return ow_dense_accumulate(call, normalise);
}
