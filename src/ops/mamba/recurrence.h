/* The scans token by token in float64, for the references of the scans and of mamba3_step.
 *
 *     h[t] = exp(a) * (h[t-1] + before * X[t-1]) + own * X[t]
 *
 * Mamba-2 has before = 0. Outputs are doubles that start as zero, and an axis that a tensor lacks
 * has stride 0, so adding to them makes every sum over heads, ranks and tokens. */
#ifndef OW_OPS_MAMBA_RECURRENCE_H
#define OW_OPS_MAMBA_RECURRENCE_H

#include <math.h>

#include "base/element.h"
#include "ops/mamba/call.h"

/* The reference of a forward scan or a step. */
opw_status ow_recurrence_forward(const ow_call *call);

#define PI 3.14159265358979323846

typedef struct ref_head {
    const ow_scan *scan;
    ow_segment segment;
    int64_t index;
    double *memory; /* a ring of `kept` tokens: 2 forward, the segment and one before it backward */
    int64_t kept;
    double *key_grads; /* backward: [H, 2, b, S, R, N], each head's terms of dQ and dK */
} ref_head;

/* The arrays of one token; the one before a segment holds the initial states. */
typedef struct ref_token {
    double *theta, *q, *k, *V, *v, *h, *u;
    double *dtheta, *dq, *dk, *dV, *dv;
} ref_token;

typedef struct ref_scalars {
    double raw, unclamped, dt, lambda, a, own, before;
} ref_scalars;

static inline int64_t doubles_per_token(const ow_scan *s) {
    return 2 * (s->pairs + 2 * s->R * s->N + s->P + s->R * s->P) + s->P * s->N + s->P;
}

static inline ref_token token_at(const ref_head *head, int64_t t) {
    const ow_scan *s = head->scan;
    ref_token token;
    double *next = head->memory + (t + 1 - head->segment.first) % head->kept * doubles_per_token(s);
    double **arrays[] = {&token.theta, &token.dtheta, &token.q, &token.dq, &token.k, &token.dk,
                         &token.V,     &token.dV,     &token.v, &token.dv, &token.h, &token.u};
    const int64_t sizes[] = {s->pairs, s->R * s->N, s->R * s->N, s->P, s->R * s->P, s->P * s->N};
    for (int i = 0; i < OW_COUNT(arrays); next += sizes[i++ / 2])
        *arrays[i] = next;
    return token;
}

/* ---- Elements. The rows of a state count as tokens. ---- */

static inline char *locate(const ref_head *head, const ow_field *fields, ow_role role, int64_t t,
                           int64_t r, int64_t c) {
    const bool is_state = role >= OW_FIRST_ANGLE, is_key = role == OW_Q || role == OW_K;
    const bool applies =
        !is_state || (role < OW_LAST_ANGLE ? head->segment.is_first : head->segment.is_last);
    if (!fields[role].view || !applies)
        return NULL;
    return ow_field_at(&fields[role], is_state ? head->segment.sequence : head->segment.b, t, r,
                       is_key ? head->index / (head->scan->H / head->scan->G) : head->index) +
           c * fields[role].c;
}

static inline double get(const ref_head *head, const ow_field *fields, ow_role role, int64_t t,
                         int64_t r, int64_t c) {
    const char *place = locate(head, fields, role, t, r, c);
    return place ? ow_read(place, fields[role].view->dtype) : 0;
}

static inline void set(const ref_head *head, const ow_field *fields, ow_role role, int64_t t,
                       int64_t r, int64_t c, double number) {
    char *place = locate(head, fields, role, t, r, c);
    if (place)
        ow_write(place, fields[role].view->dtype, number);
}

static inline double value(const ref_head *head, ow_role role, int64_t t, int64_t r, int64_t c) {
    return get(head, head->scan->value, role, t, r, c);
}

static inline double factor(const ref_head *head, ow_role role, int64_t r, int64_t p) {
    const bool applies = ow_scan_has(head->scan, role) && (role != OW_GAIN || head->scan->has_norm);
    return applies ? value(head, role, 0, r, p) : 1;
}

/* Loads or stores the four states whose roles start at `first`: theta, h, k and V. */
static inline void move_states(const ref_head *head, const ow_field *fields, ow_role first,
                               bool stores, double *const arrays[4]) {
    const ow_scan *s = head->scan;
    const int64_t rows[] = {1, s->P, s->R, 1}, columns[] = {s->pairs, s->N, s->N, s->P};
    for (int i = 0; i < 4; i++)
        for (int64_t row = 0, e = 0; row < rows[i]; row++)
            for (int64_t c = 0; c < columns[i]; c++, e++)
                if (stores)
                    set(head, fields, first + i, row, row, c, arrays[i][e]);
                else
                    arrays[i][e] = get(head, fields, first + i, row, row, c);
}

/* ---- One token forward ---- */

static inline double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static inline void add_scaled(double *to, const double *from, double scale, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += scale * from[i];
}

static inline ref_scalars scalars_of(const ref_head *head, int64_t t) {
    const ow_scan *s = head->scan;
    ref_scalars n = {.raw = value(head, OW_DT, t, 0, 0) + value(head, OW_DT_BIAS, 0, 0, 0),
                     .lambda = 1};
    n.dt = n.unclamped = s->has_softplus && n.raw <= 20 ? log1p(exp(n.raw)) : n.raw;
    if (s->trap_is_lambda)
        n.lambda = value(head, OW_TRAP, t, 0, 0);
    else if (s->is_mamba3)
        n.lambda = sigmoid(value(head, OW_TRAP, t, 0, 0));
    else
        n.dt = n.dt < s->dt_min ? s->dt_min : n.dt > s->dt_max ? s->dt_max : n.dt;
    n.a = s->is_mamba3 ? value(head, OW_ADT, t, 0, 0) : n.dt * value(head, OW_RATE, 0, 0, 0);
    n.own = n.lambda * n.dt;
    n.before = (1 - n.lambda) * n.dt;
    return n;
}

static inline int64_t component(const ow_scan *s, int64_t pair, int which) {
    return s->is_mimo ? pair + which * (s->N / 2) : 2 * pair + which;
}

static inline void rotate(const ow_scan *s, double *rows, const double *theta, int direction) {
    for (double *row = rows; row < rows + s->R * s->N; row += s->N)
        for (int64_t n = 0; n < s->pairs; n++) {
            const double x = row[component(s, n, 0)], y = row[component(s, n, 1)];
            row[component(s, n, 0)] = x * cos(theta[n]) - y * direction * sin(theta[n]);
            row[component(s, n, 1)] = x * direction * sin(theta[n]) + y * cos(theta[n]);
        }
}

static inline void expand(const ref_head *head, ref_token token) {
    for (int64_t r = 0; r < head->scan->R; r++)
        for (int64_t p = 0; p < head->scan->P; p++)
            token.v[r * head->scan->P + p] = token.V[p] * factor(head, OW_MIMO_V, r, p);
}

static inline void advance(const ref_head *head, int64_t t) {
    const ow_scan *s = head->scan;
    const ref_token now = token_at(head, t), past = token_at(head, t - 1);
    const ref_scalars n = scalars_of(head, t);
    for (int64_t i = 0; i < s->pairs; i++)
        now.theta[i] = past.theta[i] + PI * tanh(value(head, OW_ANGLES, t, 0, i)) * n.dt;
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t c = 0; c < s->N; c++) {
            now.q[r * s->N + c] = value(head, OW_Q, t, r, c) + value(head, OW_Q_BIAS, 0, r, c);
            now.k[r * s->N + c] = value(head, OW_K, t, r, c) + value(head, OW_K_BIAS, 0, r, c);
        }
    rotate(s, now.q, now.theta, 1);
    rotate(s, now.k, now.theta, 1);
    for (int64_t p = 0; p < s->P; p++)
        now.V[p] = value(head, OW_V, t, 0, p);
    expand(head, now);
    const double decay = exp(n.a);
    for (int64_t i = 0; i < s->P * s->N; i++)
        now.h[i] = decay * past.h[i];
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t p = 0; p < s->P; p++) {
            double *h = now.h + p * s->N;
            if (s->is_mamba3)
                add_scaled(h, past.k + r * s->N, decay * n.before * past.v[r * s->P + p], s->N);
            add_scaled(h, now.k + r * s->N, n.own * now.v[r * s->P + p], s->N);
        }
}

/* u = h . q + D * v for one rank. Returns the norm's factor. */
static inline double make_u(const ref_head *head, ref_token token, int64_t r) {
    const ow_scan *s = head->scan;
    for (int64_t p = 0; p < s->P; p++)
        token.u[p] = dot(token.h + p * s->N, token.q + r * s->N, s->N) +
                     value(head, OW_SKIP, 0, 0, p) * token.v[r * s->P + p];
    return s->has_norm ? 1 / sqrt(dot(token.u, token.u, s->P) / (double)s->P + s->eps) : 1;
}

static inline double gate(const ref_head *head, int64_t t, int64_t r, int64_t p) {
    const double z = value(head, OW_Z, t, 0, p) * factor(head, OW_MIMO_Z, r, p);
    return ow_scan_has(head->scan, OW_Z) ? z * sigmoid(z) : 1;
}

/* Gives the token before the head's segment the initial states, and returns it. */
static inline ref_token begin_segment(const ref_head *head) {
    const ref_token first = token_at(head, head->segment.first - 1);
    memset(head->memory, 0, (size_t)(head->kept * doubles_per_token(head->scan)) * sizeof(double));
    move_states(head, head->scan->value, OW_FIRST_ANGLE, false,
                (double *[]){first.theta, first.h, first.k, first.V});
    expand(head, first);
    return first;
}

#endif
