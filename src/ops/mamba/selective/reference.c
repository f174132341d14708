/* One channel of one row of the batch at a time, token by token. */
#include "generated/mamba.h"
#include "reference/dense.h"
#include "reference/scalar.h"
#include "sequence/packed.h"

typedef struct channel {
    ow_selective_scan_fn_grad op; /* of which the forward op has some */
    const ow_view *out, *last_state;
    const double *A, *B, *C;
    int64_t b, d;
    /* Backward, the channels are cut into parts. Each has its own gradients of B and C. */
    int64_t parts;
    double *dB, *dC;
} channel;

static const double *doubles_of(ow_dense *dense, const ow_view *view) {
    return ow_dense_read(dense, ow_dense_take(dense, 1, view->numel), view, 0, view->numel);
}

static void read_factors(channel *all, ow_dense *dense) {
    all->A = doubles_of(dense, all->op.A);
    all->B = doubles_of(dense, all->op.B);
    all->C = doubles_of(dense, all->op.C);
}

/* ---- Indices ---- */

static int64_t token_index(const channel *it, int64_t t) {
    return (it->b * it->op.dim + it->d) * it->op.L + t;
}

static int64_t state_index(const channel *it, int64_t n) {
    return (it->b * it->op.dim + it->d) * it->op.N + n;
}

/* Where a token's N keys or queries lie. */
typedef struct place {
    int64_t first, stride;
} place;

static place place_of(const channel *it, const ow_view *keys, int64_t t) {
    if (keys->rank == 2)
        return (place){it->d * it->op.N, 1};
    const int64_t G = keys->rank == 4 ? keys->shape[1] : 1, group = it->d / (it->op.dim / G);
    return (place){(it->b * G + group) * it->op.N * it->op.L + t, it->op.L};
}

static int64_t key_index(place keys, int64_t n) {
    return keys.first + n * keys.stride;
}

/* ---- Forward ---- */

static double rate(const channel *it, int64_t n) {
    return it->A[it->d * it->op.N + n];
}

static double raw_step(const channel *it, int64_t t) {
    return ow_get(it->op.delta, token_index(it, t)) + ow_get_or_zero(it->op.delta_bias, it->d);
}

static double step_size(const channel *it, int64_t t) {
    const double raw = raw_step(it, t);
    return it->op.delta_softplus && raw <= 20 ? log1p(exp(raw)) : raw;
}

static bool begins_sequence(const channel *it, int64_t t) {
    return ow_sequence_id(it->op.seq_idx, it->b, t) != ow_sequence_id(it->op.seq_idx, it->b, t - 1);
}

static void read_state(const channel *it, double *h, const ow_view *states) {
    for (int64_t n = 0; n < it->op.N; n++)
        h[n] = ow_get_or_zero(states, state_index(it, n));
}

static void write_state(const channel *it, const ow_view *states, const double *h) {
    for (int64_t n = 0; states && n < it->op.N; n++)
        ow_set(states, state_index(it, n), h[n]);
}

/* Makes the state after token t, and returns the token's result before the gate. */
static double advance(const channel *it, int64_t t, const double *before, double *after) {
    const double dt = step_size(it, t), u = ow_get(it->op.u, token_index(it, t));
    const place B = place_of(it, it->op.B, t), C = place_of(it, it->op.C, t);
    double y = ow_get_or_zero(it->op.D, it->d) * u;
    for (int64_t n = 0; n < it->op.N; n++) {
        const double kept = begins_sequence(it, t) ? 0 : exp(dt * rate(it, n)) * before[n];
        after[n] = kept + dt * u * it->B[key_index(B, n)];
        y += after[n] * it->C[key_index(C, n)];
    }
    return y;
}

static double gate(const channel *it, int64_t t) {
    return it->op.z ? ow_silu(ow_get(it->op.z, token_index(it, t))) : 1;
}

static void scan_channel(const void *job, int64_t item, double *h) {
    channel it = *(const channel *)job;
    it.b = item / it.op.dim;
    it.d = item % it.op.dim;
    read_state(&it, h, it.op.initial_state);
    for (int64_t t = 0; t < it.op.L; t++)
        ow_set(it.out, token_index(&it, t), advance(&it, t, h, h) * gate(&it, t));
    write_state(&it, it.last_state, h);
}

opw_status ow_selective_scan_fn_reference(const ow_call *call) {
    const ow_selective_scan_fn in = ow_selective_scan_fn_operands(call);
    channel all = {
        .op = {.u = in.u,
               .delta = in.delta,
               .A = in.A,
               .B = in.B,
               .C = in.C,
               .D = in.D,
               .z = in.z,
               .delta_bias = in.delta_bias,
               .initial_state = in.initial_state,
               .seq_idx = in.seq_idx,
               .delta_softplus = in.delta_softplus,
               .dim = in.dim,
               .L = in.L,
               .N = in.N},
        .out = in.out,
        .last_state = in.last_state,
    };
    ow_dense dense = ow_dense_open(call, in.N);
    read_factors(&all, &dense);
    ow_dense_for(&dense, in.L || in.N ? in.b * in.dim : 0, 1, scan_channel, &all);
    return ow_dense_close(&dense);
}

/* ---- Backward. dh is the gradient of the state. ---- */

static void back_through_token(const channel *it, int64_t t, const double *before,
                               const double *after, double y, double *dh) {
    const ow_selective_scan_fn_grad *op = &it->op;
    const int64_t at = token_index(it, t);
    const double dt = step_size(it, t), u = ow_get(op->u, at), dout = ow_get(op->out_grad, at);
    const double dy = dout * gate(it, t);
    const place B = place_of(it, op->B, t), C = place_of(it, op->C, t);
    double du = dy * ow_get_or_zero(op->D, it->d), ddt = 0;
    for (int64_t n = 0; n < op->N; n++) {
        dh[n] += dy * it->C[key_index(C, n)];
        it->dC[key_index(C, n)] += dy * after[n];
        it->dB[key_index(B, n)] += dh[n] * dt * u;
        du += dh[n] * dt * it->B[key_index(B, n)];
        ddt += dh[n] * u * it->B[key_index(B, n)];
        dh[n] = begins_sequence(it, t) ? 0 : dh[n] * exp(dt * rate(it, n));
        ddt += dh[n] * before[n] * rate(it, n);
        ow_add(op->A_grad, it->d * op->N + n, dh[n] * before[n] * dt);
    }
    const double draw = op->delta_softplus ? ddt / (1 + exp(-raw_step(it, t))) : ddt;
    ow_add(op->u_grad, at, du);
    ow_add(op->delta_grad, at, draw);
    ow_add(op->delta_bias_grad, it->d, draw);
    ow_add(op->D_grad, it->d, dy * u);
    ow_add(op->z_grad, at, op->z ? dout * y * ow_silu_slope(ow_get(op->z, at)) : 0);
}

/* The scratch holds dh, the L + 1 states and each y. */
static void differentiate_part(const void *job, int64_t part, double *dh) {
    channel it = *(const channel *)job;
    const int64_t L = it.op.L, N = it.op.N, end = ow_part_start(it.op.dim, it.parts, part + 1);
    double *h = dh + N, *y = h + (L + 1) * N;
    it.dB += part * it.op.B->numel;
    it.dC += part * it.op.C->numel;
    for (it.d = ow_part_start(it.op.dim, it.parts, part); it.d < end; it.d++)
        for (it.b = 0; it.b < it.op.b; it.b++) {
            read_state(&it, h, it.op.initial_state);
            for (int64_t t = 0; t < L; t++)
                y[t] = advance(&it, t, h + t * N, h + (t + 1) * N);
            read_state(&it, dh, it.op.last_state_grad);
            for (int64_t t = L - 1; t >= 0; t--)
                back_through_token(&it, t, h + t * N, h + (t + 1) * N, y[t], dh);
            write_state(&it, it.op.initial_state_grad, dh);
        }
}

static opw_status differentiate(const ow_call *call) {
    enum { MAX_PARTS = 32 };
    channel all = {.op = ow_selective_scan_fn_grad_operands(call)};
    const ow_selective_scan_fn_grad *op = &all.op;
    const bool has_work = op->u->numel || (op->initial_state_grad && op->initial_state_grad->numel);
    ow_dense dense = ow_dense_open(call, has_work ? ow_capped_product(op->L + 2, op->N + 1) : 0);
    read_factors(&all, &dense);
    all.parts = has_work ? ow_min(op->dim, MAX_PARTS) : 0;
    all.dB = ow_dense_take(&dense, all.parts, op->B->numel);
    all.dC = ow_dense_take(&dense, all.parts, op->C->numel);
    ow_dense_for(&dense, all.parts, 1, differentiate_part, &all);
    for (int64_t i = 0; !dense.lacks_memory && i < all.parts * op->B->numel; i++)
        ow_add(op->B_grad, i % op->B->numel, all.dB[i]);
    for (int64_t i = 0; !dense.lacks_memory && i < all.parts * op->C->numel; i++)
        ow_add(op->C_grad, i % op->C->numel, all.dC[i]);
    return ow_dense_close(&dense);
}

opw_status ow_selective_scan_fn_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, differentiate);
}
