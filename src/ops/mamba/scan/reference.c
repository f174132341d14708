/* The gradients keep every token of the recurrence, and go back through them one by one. */
#include "generated/mamba.h"
#include "ops/mamba/recurrence.h"
#include "reference/dense.h"

opw_status ow_scan_reference(const ow_call *call) {
    return ow_recurrence_forward(call);
}

/* ---- One token back. dh is the gradient of the state. ---- */

static void add_grad(const ref_head *head, ow_role role, int64_t t, int64_t r, int64_t c,
                     double term) {
    set(head, head->scan->grad, role, t, r, c, get(head, head->scan->grad, role, t, r, c) + term);
}

static void back_through_output(const ref_head *head, int64_t t, int64_t r, double *dh,
                                double *du) {
    const ow_scan *s = head->scan;
    const ref_token now = token_at(head, t);
    const double norm = make_u(head, now, r);
    for (int64_t p = 0; p < s->P; p++) {
        const double grad = get(head, s->grad, OW_OUT, t, r, p), gain = factor(head, OW_GAIN, 0, p);
        const double normed = now.u[p] * norm, dgated = grad * factor(head, OW_MIMO_OUT, r, p);
        const double Z = value(head, OW_Z, t, 0, p), z = Z * factor(head, OW_MIMO_Z, r, p);
        const double dz = dgated * normed * gain * sigmoid(z) * (1 + z * (1 - sigmoid(z)));
        add_grad(head, OW_MIMO_OUT, 0, r, p, grad * normed * gain * gate(head, t, r, p));
        add_grad(head, OW_Z, t, 0, p, dz * factor(head, OW_MIMO_Z, r, p));
        add_grad(head, OW_MIMO_Z, 0, r, p, dz * Z);
        add_grad(head, OW_GAIN, 0, 0, p, s->has_norm ? dgated * gate(head, t, r, p) * normed : 0);
        du[p] = dgated * gate(head, t, r, p) * gain * norm;
    }
    if (s->has_norm)
        add_scaled(du, now.u, -dot(du, now.u, s->P) * norm * norm / (double)s->P, s->P);
    for (int64_t p = 0; p < s->P; p++) {
        add_grad(head, OW_SKIP, 0, 0, p, du[p] * now.v[r * s->P + p]);
        now.dv[r * s->P + p] += du[p] * value(head, OW_SKIP, 0, 0, p);
        add_scaled(now.dq + r * s->N, now.h + p * s->N, du[p], s->N);
        add_scaled(dh + p * s->N, now.q + r * s->N, du[p], s->N);
    }
}

/* Of h += weight * X. Returns the gradient of the weight. */
static double back_through_outer(const ow_scan *s, ref_token token, double weight,
                                 const double *dh) {
    double dweight = 0;
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t p = 0; p < s->P; p++) {
            const double along = dot(dh + p * s->N, token.k + r * s->N, s->N);
            dweight += along * token.v[r * s->P + p];
            token.dv[r * s->P + p] += weight * along;
            add_scaled(token.dk + r * s->N, dh + p * s->N, weight * token.v[r * s->P + p], s->N);
        }
    return dweight;
}

static void back_through_expand(const ref_head *head, ref_token token) {
    for (int64_t r = 0; r < head->scan->R; r++)
        for (int64_t p = 0; p < head->scan->P; p++) {
            token.dV[p] += token.dv[r * head->scan->P + p] * factor(head, OW_MIMO_V, r, p);
            add_grad(head, OW_MIMO_V, 0, r, p, token.dv[r * head->scan->P + p] * token.V[p]);
        }
}

static double *key_grad(const ref_head *head, ow_role role, int64_t t) {
    const ow_scan *s = head->scan;
    const int64_t row = (2 * head->index + (role == OW_K)) * s->b + head->segment.b;
    return head->key_grads + (row * s->S + t) * s->R * s->N;
}

static void back_through_rotation(const ref_head *head, int64_t t, ow_role role, const double *rows,
                                  double *grads) {
    const ow_scan *s = head->scan;
    const ref_token now = token_at(head, t);
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t n = 0; n < s->pairs; n++) {
            const int64_t x = r * s->N + component(s, n, 0), y = r * s->N + component(s, n, 1);
            now.dtheta[n] += rows[x] * grads[y] - rows[y] * grads[x];
        }
    rotate(s, grads, now.theta, -1);
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t c = 0; c < s->N; c++) {
            key_grad(head, role, t)[r * s->N + c] = grads[r * s->N + c];
            add_grad(head, role == OW_Q ? OW_Q_BIAS : OW_K_BIAS, 0, r, c, grads[r * s->N + c]);
        }
}

static void go_back(const ref_head *head, int64_t t, double *dh, double *du) {
    const ow_scan *s = head->scan;
    const ref_token now = token_at(head, t), past = token_at(head, t - 1);
    const ref_scalars n = scalars_of(head, t);
    for (int64_t r = 0; r < s->R; r++)
        back_through_output(head, t, r, dh, du);
    const double d_own = back_through_outer(s, now, n.own, dh), decay = exp(n.a);
    for (int64_t i = 0; i < s->P * s->N; i++)
        dh[i] *= decay;
    const double d_before = s->is_mamba3 ? back_through_outer(s, past, n.before, dh) : 0;
    const double da = dot(dh, past.h, s->P * s->N) + n.before * d_before;
    back_through_expand(head, now);
    for (int64_t p = 0; p < s->P; p++)
        add_grad(head, OW_V, t, 0, p, now.dV[p]);
    back_through_rotation(head, t, OW_Q, now.q, now.dq);
    back_through_rotation(head, t, OW_K, now.k, now.dk);

    double ddt = n.lambda * d_own + (1 - n.lambda) * d_before + value(head, OW_RATE, 0, 0, 0) * da;
    for (int64_t i = 0; i < s->pairs; i++) {
        const double rate = tanh(value(head, OW_ANGLES, t, 0, i));
        add_grad(head, OW_ANGLES, t, 0, i, PI * n.dt * (1 - rate * rate) * now.dtheta[i]);
        ddt += PI * rate * now.dtheta[i];
        past.dtheta[i] = now.dtheta[i];
    }
    ddt = n.dt != n.unclamped ? 0 : s->has_softplus ? ddt * sigmoid(n.raw) : ddt;
    add_grad(head, OW_DT, t, 0, 0, ddt);
    add_grad(head, OW_DT_BIAS, 0, 0, 0, ddt);
    add_grad(head, OW_ADT, t, 0, 0, da);
    add_grad(head, OW_RATE, 0, 0, 0, da * n.dt);
    add_grad(head, OW_TRAP, t, 0, 0, n.dt * (d_own - d_before) * n.lambda * (1 - n.lambda));
}

/* ---- Segments ---- */

/* `dh` has room for P more doubles. */
static void differentiate_segment(const ref_head *head, double *dh) {
    const ow_scan *s = head->scan;
    const ref_token first = begin_segment(head), last = token_at(head, head->segment.end - 1);
    for (int64_t t = head->segment.first; t < head->segment.end; t++)
        advance(head, t);
    move_states(head, s->grad, OW_LAST_ANGLE, false,
                (double *[]){last.dtheta, dh, last.dk, last.dV});
    for (int64_t t = head->segment.end - 1; t >= head->segment.first; t--)
        go_back(head, t, dh, dh + s->P * s->N);
    back_through_expand(head, first);
    move_states(head, s->grad, OW_FIRST_ANGLE, true,
                (double *[]){first.dtheta, dh, first.dk, first.dV});
}

static void differentiate_head(const void *job, int64_t index, double *scratch) {
    ref_head head = *(const ref_head *)job;
    const ow_scan *s = head.scan;
    head.index = index;
    head.memory = scratch;
    for (int64_t sequence = 0; sequence < s->active; sequence++) {
        head.segment = ow_scan_first_segment(s, sequence);
        do {
            head.kept = head.segment.end - head.segment.first + 1;
            differentiate_segment(&head, scratch + (s->S + 1) * doubles_per_token(s));
        } while (ow_scan_next_segment(s, &head.segment));
    }
}

/* The heads of a group share their Q and K. */
static void sum_key_grads(const void *job, int64_t item, double *scratch) {
    ref_head head = *(const ref_head *)job;
    const ow_scan *s = head.scan;
    const int64_t t = item % s->S;
    (void)scratch;
    head.segment.b = item / s->S;
    for (head.index = 0; head.index < s->H; head.index++)
        for (int64_t i = 0; i < s->R * s->N; i++) {
            add_grad(&head, OW_Q, t, i / s->N, i % s->N, key_grad(&head, OW_Q, t)[i]);
            add_grad(&head, OW_K, t, i / s->N, i % s->N, key_grad(&head, OW_K, t)[i]);
        }
}

static opw_status differentiate(const ow_call *call) {
    ow_scan s;
    ow_scan_of(&s, call);
    const int64_t tokens = s.H && s.N ? s.b * s.S : 0;
    ow_dense dense = ow_dense_open(call, ow_capped_product(s.S + 2, doubles_per_token(&s)));
    const ref_head all = {&s, .key_grads = ow_dense_take(&dense, 2 * s.H * s.R * s.N, tokens)};
    ow_dense_for(&dense, s.H, 1, differentiate_head, &all);
    ow_dense_for(&dense, tokens, 0, sum_key_grads, &all);
    return ow_dense_close(&dense);
}

opw_status ow_scan_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, differentiate);
}
