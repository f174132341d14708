/* The recurrence token by token, and its adjoint. */
#include "generated/delta.h"
#include "ops/delta/call.h"
#include "reference/dense.h"
#include "reference/scalar.h"

/* One token of one value head. The first three are rows of tensors seen as matrices. */
typedef struct token {
    int64_t key_row, value_row, head;
    double *q, *k, *decay, *residual; /* after the norm; exp(g); v - k . S~ */
} token;

static int64_t token_doubles(const ow_delta *op) {
    return 3 * op->K + op->V;
}

static token token_at(const ow_delta *op, int64_t t, int64_t head, double *memory) {
    return (token){t * op->H + head / (op->HV / op->H),
                   t * op->HV + head,
                   head,
                   memory,
                   memory + op->K,
                   memory + 2 * op->K,
                   memory + 3 * op->K};
}

/* The index in g or beta, which may have a value for each channel or one for all. */
static int64_t gate_index(const ow_view *gate, const token *at, int64_t channel) {
    return ow_delta_has_channels(gate) ? at->value_row * gate->shape[3] + channel : at->value_row;
}

static int64_t bias_index(const ow_delta *op, const token *at, int64_t c) {
    return ow_delta_has_channels(op->value.g) ? at->head * op->K + c : at->head;
}

static int64_t state_index(const ow_delta *op, int64_t row, int64_t head, int64_t i) {
    return (row * op->HV + head) * op->K * op->V +
           (op->is_v_first ? i % op->V * op->K + i / op->V : i);
}

static double norm_factor(const ow_delta *op, const ow_view *x, const token *at) {
    double squares = OW_DELTA_NORM_EPS;
    for (int64_t c = 0; c < op->K; c++)
        squares += pow(ow_get(x, at->key_row * op->K + c), 2);
    return op->normalises ? 1 / sqrt(squares) : 1;
}

/* A logarithm of a decay, with its derivatives. */
typedef struct gate {
    double value, by_g, by_A_log;
} gate;

static gate gate_of(const ow_delta *op, const token *at, int64_t c) {
    const double g = op->value.g ? ow_get(op->value.g, gate_index(op->value.g, at, c)) : 0;
    if (!op->fuses_gate)
        return (gate){g, 1, 0};
    const double x = g + ow_get_or_zero(op->value.dt_bias, bias_index(op, at, c));
    const double rate = exp(ow_get(op->value.A_log, at->head));
    if (op->lower_bound == 0) {
        const double value = -rate * (fmax(x, 0) + log1p(exp(-fabs(x))));
        return (gate){value, -rate * ow_sigmoid(x), value};
    }
    const double value = op->lower_bound * ow_sigmoid(rate * x);
    const double slope = value * ow_sigmoid(-rate * x) * rate;
    return (gate){value, slope, slope * x};
}

static double beta_of(const ow_delta *op, const token *at, int64_t d) {
    const ow_view *beta = op->value.beta;
    const double given = beta ? ow_get(beta, gate_index(beta, at, d)) : 1;
    return op->beta_range != 0 ? op->beta_range * ow_sigmoid(given) : given;
}

/* Fills the token's arrays, and takes S past it. */
static void advance(const ow_delta *op, const token *at, double *S) {
    const int64_t K = op->K, V = op->V;
    const double q_factor = norm_factor(op, op->value.q, at);
    const double k_factor = norm_factor(op, op->value.k, at);
    for (int64_t c = 0; c < K; c++) {
        at->q[c] = q_factor * ow_get(op->value.q, at->key_row * K + c);
        at->k[c] = k_factor * ow_get(op->value.k, at->key_row * K + c);
        at->decay[c] =
            exp(gate_of(op, at, c).value + ow_get_or_zero(op->gk, at->value_row * K + c));
    }
    for (int64_t d = 0; d < V; d++) {
        const double column_decay = exp(ow_get_or_zero(op->gv, at->value_row * V + d));
        at->residual[d] = ow_get(op->value.v, at->value_row * V + d);
        for (int64_t c = 0; c < K; c++) {
            S[c * V + d] *= at->decay[c] * column_decay;
            at->residual[d] -= at->k[c] * S[c * V + d];
        }
        const double u = beta_of(op, at, d) * at->residual[d];
        for (int64_t c = 0; c < K; c++)
            S[c * V + d] += at->k[c] * u;
    }
}

static void read_state(const ow_delta *op, const ow_view *view, int64_t row, int64_t head,
                       double *S) {
    for (int64_t i = 0; i < op->K * op->V; i++)
        S[i] = ow_get_or_zero(view, state_index(op, row, head, i));
}

static void write_state(const ow_delta *op, const ow_view *view, int64_t row, int64_t head,
                        const double *S) {
    for (int64_t i = 0; view && i < op->K * op->V; i++)
        ow_set(view, state_index(op, row, head, i), S[i]);
}

static void run_head(const void *job, int64_t item, double *scratch) {
    const ow_delta *op = job;
    const int64_t sequence = item / op->HV, head = item % op->HV;
    const int64_t row = ow_state_row(op->state_rows, sequence);
    const int64_t end = ow_sequence_start(&op->sequences, sequence + 1);
    double *S = scratch + token_doubles(op);
    read_state(op, row < 0 ? NULL : op->value.first_state, row, head, S);
    for (int64_t t = ow_sequence_start(&op->sequences, sequence); t < end; t++) {
        const token at = token_at(op, t, head, scratch);
        advance(op, &at, S);
        for (int64_t d = 0; d < op->V; d++) {
            double sum = 0;
            for (int64_t c = 0; c < op->K; c++)
                sum += at.q[c] * S[c * op->V + d];
            ow_set(op->value.o, at.value_row * op->V + d, row < 0 ? 0 : op->scale * sum);
        }
    }
    write_state(op, row < 0 ? NULL : op->value.last_state, row, head, S);
}

opw_status ow_delta_reference(const ow_call *call) {
    const ow_delta op = ow_delta_of(call);
    return ow_dense_each(call, ow_delta_heads(&op), token_doubles(&op) + op.K * op.V, run_head,
                         &op);
}

/* ---- Backward ---- */

/* The state is kept once in so many tokens, and those between are recomputed. */
enum { SPAN = 64 };

/* Adds to the gradient of q or k, from that of its normalised form `unit`. */
static void add_through_norm(const ow_delta *op, const token *at, const ow_view *x,
                             const ow_view *x_grad, const double *unit, const double *unit_grad) {
    const double factor = norm_factor(op, x, at);
    double along = 0;
    for (int64_t c = 0; op->normalises && c < op->K; c++)
        along += unit[c] * unit_grad[c];
    for (int64_t c = 0; c < op->K; c++)
        ow_add(x_grad, at->key_row * op->K + c, factor * (unit_grad[c] - along * unit[c]));
}

static void add_through_gate(const ow_delta *op, const token *at, int64_t c, double log_grad) {
    const gate slopes = gate_of(op, at, c);
    ow_add(op->grad.g, gate_index(op->value.g, at, c), slopes.by_g * log_grad);
    if (op->fuses_gate) {
        ow_add(op->grad.dt_bias, bias_index(op, at, c), slopes.by_g * log_grad);
        ow_add(op->grad.A_log, at->head, slopes.by_A_log * log_grad);
    }
}

/* Takes dS from after the token to before it. S is the state before it. */
static void retreat(const ow_delta *op, const token *at, const double *S, double *dS,
                    double *scratch) {
    const int64_t K = op->K, V = op->V;
    const double beta = beta_of(op, at, 0);
    double *dq = scratch, *dk = dq + K, *dg = dk + K, beta_grad = 0;
    memset(scratch, 0, 3 * (size_t)K * sizeof *scratch);
    for (int64_t d = 0; d < V; d++) {
        const double o_grad = op->scale * ow_get(op->grad.o, at->value_row * V + d);
        const double u = beta * at->residual[d];
        double u_grad = 0;
        for (int64_t c = 0; c < K; c++) {
            dS[c * V + d] += at->q[c] * o_grad;
            u_grad += at->k[c] * dS[c * V + d];
        }
        const double v_grad = beta * u_grad;
        for (int64_t c = 0; c < K; c++) {
            const double decayed = at->decay[c] * S[c * V + d];
            const double decayed_grad = dS[c * V + d] - at->k[c] * v_grad;
            dq[c] += (decayed + at->k[c] * u) * o_grad;
            dk[c] += dS[c * V + d] * u - decayed * v_grad;
            dg[c] += decayed * decayed_grad;
            dS[c * V + d] = at->decay[c] * decayed_grad;
        }
        ow_add(op->grad.v, at->value_row * V + d, v_grad);
        beta_grad += u_grad * at->residual[d];
    }
    if (op->beta_range != 0)
        beta_grad *= beta * ow_sigmoid(-ow_get(op->value.beta, at->value_row));
    ow_add(op->grad.beta, at->value_row, beta_grad);
    add_through_norm(op, at, op->value.q, op->grad.q, at->q, dq);
    add_through_norm(op, at, op->value.k, op->grad.k, at->k, dk);
    for (int64_t c = 0; c < K; c++)
        add_through_gate(op, at, c, dg[c]);
}

/* A record is a state and then the arrays of the token that follows it. */
static int64_t record_doubles(const ow_delta *op) {
    return op->K * op->V + token_doubles(op);
}

static void differentiate_head(const ow_delta *op, int64_t sequence, int64_t head,
                               double *scratch) {
    const int64_t size = op->K * op->V, record = record_doubles(op);
    const int64_t start = ow_sequence_start(&op->sequences, sequence);
    const int64_t length = ow_sequence_length(&op->sequences, sequence);
    const size_t bytes = (size_t)size * sizeof *scratch;
    double *S = scratch, *dS = S + record, *records = dS + record, *kept = records + SPAN * record;
    read_state(op, op->value.first_state, sequence, head, S);
    for (int64_t i = 0; i < length; i++) {
        const token at = token_at(op, start + i, head, S + size);
        if (i % SPAN == 0)
            memcpy(kept + i / SPAN * size, S, bytes);
        advance(op, &at, S);
    }
    read_state(op, op->grad.last_state, sequence, head, dS);
    for (int64_t span = ow_ceil_div(length, SPAN) - 1; span >= 0; span--) {
        const int64_t first = start + span * SPAN, count = ow_min(SPAN, length - span * SPAN);
        memcpy(S, kept + span * size, bytes);
        for (int64_t i = 0; i < count; i++) {
            const token at = token_at(op, first + i, head, records + i * record + size);
            memcpy(records + i * record, S, bytes);
            advance(op, &at, S);
        }
        for (int64_t i = count - 1; i >= 0; i--) {
            const token at = token_at(op, first + i, head, records + i * record + size);
            retreat(op, &at, records + i * record, dS, dS + size);
        }
    }
    write_state(op, op->grad.first_state, sequence, head, dS);
}

/* No other key head adds to the same elements. */
static void differentiate_key_head(const void *job, int64_t key_head, double *scratch) {
    const ow_delta *op = job;
    const int64_t group = op->HV / op->H;
    for (int64_t sequence = 0; sequence < op->sequences.count; sequence++)
        for (int64_t head = key_head * group; head < (key_head + 1) * group; head++)
            differentiate_head(op, sequence, head, scratch);
}

static opw_status differentiate(const ow_call *call) {
    const ow_delta op = ow_delta_of(call);
    if (!ow_delta_heads(&op))
        return OPW_OK;
    const int64_t records = 2 + SPAN + ow_ceil_div(op.T, SPAN);
    return ow_dense_each(call, op.H, ow_capped_product(records, record_doubles(&op)),
                         differentiate_key_head, &op);
}

opw_status ow_delta_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, differentiate);
}
