/* A line is one channel of one row of the batch. Tokens below 0 are its history. */
#include "generated/mamba.h"
#include "ops/conv/call.h"
#include "reference/dense.h"
#include "reference/scalar.h"

/* Where a ring holds token t, which is at least -length. Without `counts`, the oldest is first. */
static int64_t ring_column(const ow_conv *op, int64_t b, int64_t t) {
    const int64_t taken = op->counts ? ow_view_index(op->counts, b) % op->length : 0;
    return (taken + op->length + t) % op->length;
}

static int64_t history_line(const ow_conv *op, int64_t line) {
    return ow_state_row(op->state_rows, line / op->dim) * op->dim + line % op->dim;
}

static int64_t history_index(const ow_conv *op, int64_t line, int64_t t) {
    return history_line(op, line) * op->length + ring_column(op, line / op->dim, t);
}

static double signal(const ow_conv *op, int64_t line, int64_t t) {
    return t < 0 ? ow_get_or_zero(op->history, history_index(op, line, t))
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
    double sum = ow_get_or_zero(op->bias, d);
    for (int64_t i = 0; i < op->w; i++)
        if (ow_sequence_id(op->seq_idx, b, first + i) == ow_sequence_id(op->seq_idx, b, t))
            sum += ow_get(op->weight, d * op->w + i) * signal(op, line, first + i);
    ow_add(op->out, line * op->S + t, op->has_silu ? ow_silu(sum) : sum);
    if (!op->out_grad)
        return;
    const double grad =
        ow_get(op->out_grad, line * op->S + t) * (op->has_silu ? ow_silu_slope(sum) : 1);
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
    for (int64_t b = 0, line = d; b < op->active; b++, line += op->dim) {
        if (ow_state_row(op->state_rows, b) < 0)
            continue;
        for (int64_t t = 0; t < op->S; t++)
            if (ow_sequence_id(op->seq_idx, b, t) >= 0)
                convolve_token(op, line, t);
        for (int64_t j = 0, t = op->S - op->length; j < op->length; j++, t++) {
            const bool stays =
                ow_sequence_id(op->seq_idx, b, t) == ow_sequence_id(op->seq_idx, b, op->S - 1);
            const int64_t column = op->counts ? ring_column(op, b, t) : j;
            if (op->final && stays)
                ow_set(op->final, history_line(op, line) * op->length + column,
                       signal(op, line, t));
            if (op->final_grad && stays)
                add_signal_grad(op, line, t, ow_get(op->final_grad, line * op->length + j));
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

opw_status ow_causal_conv1d_varlen_states_reference(const ow_call *call) {
    const ow_causal_conv1d_varlen_states op = ow_causal_conv1d_varlen_states_operands(call);
    for (int64_t i = 0; i < op.states->numel; i++) {
        const int64_t j = i % op.state_len, line = i / op.state_len, n = line / op.dim,
                      t = ow_view_index(op.cu_seqlens, n + 1) - op.state_len + j;
        const bool exists = t >= ow_view_index(op.cu_seqlens, n);
        ow_set(op.states, i, exists ? ow_get(op.x, t * op.dim + line % op.dim) : 0);
    }
    return OPW_OK;
}
