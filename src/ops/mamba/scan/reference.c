/* The scans token by token, and their gradients by going back through the same tokens.
 *
 *     h[t] = exp(a) * (h[t-1] + before * X[t-1]) + own * X[t]
 *
 * Mamba-2 has before = 0. Outputs are doubles that start as zero, and an axis that a tensor lacks
 * has stride 0, so adding to them makes every sum over heads, ranks and tokens. */
#include <math.h>

#include "base/element.h"
#include "generated/mamba.h"
#include "ops/mamba/scan/call.h"
#include "reference/dense.h"

#define PI 3.14159265358979323846

typedef struct head {
    const ow_scan *scan;
    ow_scan_span span;
    int64_t index;
    double *memory; /* for the tokens: all of the span's, or two in turn */
    int64_t kept;
    double *key_grads; /* [H, 2, b, S, R, N]: what each head adds to the gradients of Q and K */
} head;

/* The arrays of one token; the one before a span holds the initial states. */
typedef struct token {
    double *theta, *q, *k, *V, *v, *h, *u;
    double *dtheta, *dq, *dk, *dV, *dv;
} token;

typedef struct numbers {
    double raw, unclamped, dt, lambda, a, own, before;
} numbers;

static int64_t doubles_per_token(const ow_scan *s) {
    return 2 * (s->pairs + 2 * s->R * s->N + s->P + s->R * s->P) + s->P * s->N + s->P;
}

static token token_at(const head *at, int64_t t) {
    const ow_scan *s = at->scan;
    token it;
    double *next = at->memory + (t + 1 - at->span.first) % at->kept * doubles_per_token(s);
    double **arrays[] = {&it.theta, &it.dtheta, &it.q, &it.dq, &it.k, &it.dk,
                         &it.V,     &it.dV,     &it.v, &it.dv, &it.h, &it.u};
    const int64_t sizes[] = {s->pairs, s->R * s->N, s->R * s->N, s->P, s->R * s->P, s->P * s->N};
    for (int i = 0; i < OW_COUNT(arrays); next += sizes[i++ / 2])
        *arrays[i] = next;
    return it;
}

/* ---- Elements. The rows of a state count as tokens. ---- */

static char *locate(const head *at, const ow_field *fields, ow_role role, int64_t t, int64_t r,
                    int64_t c) {
    const bool is_state = role >= OW_FIRST_ANGLE, is_key = role == OW_Q || role == OW_K;
    const bool applies = !is_state || (role < OW_LAST_ANGLE ? at->span.is_first : at->span.is_last);
    if (!fields[role].view || !applies)
        return NULL;
    return ow_field_at(&fields[role], is_state ? at->span.sequence : at->span.b, t, r,
                       is_key ? at->index / (at->scan->H / at->scan->G) : at->index) +
           c * fields[role].c;
}

static double get(const head *at, const ow_field *fields, ow_role role, int64_t t, int64_t r,
                  int64_t c) {
    const char *place = locate(at, fields, role, t, r, c);
    return place ? ow_read(place, fields[role].view->dtype) : 0;
}

static void set(const head *at, const ow_field *fields, ow_role role, int64_t t, int64_t r,
                int64_t c, double number) {
    char *place = locate(at, fields, role, t, r, c);
    if (place)
        ow_write(place, fields[role].view->dtype, number);
}

static double value(const head *at, ow_role role, int64_t t, int64_t r, int64_t c) {
    return get(at, at->scan->value, role, t, r, c);
}

static double factor(const head *at, ow_role role, int64_t r, int64_t p) {
    const bool applies = ow_scan_has(at->scan, role) && (role != OW_GAIN || at->scan->has_norm);
    return applies ? value(at, role, 0, r, p) : 1;
}

static void add_grad(const head *at, ow_role role, int64_t t, int64_t r, int64_t c, double term) {
    set(at, at->scan->grad, role, t, r, c, get(at, at->scan->grad, role, t, r, c) + term);
}

/* Between the arrays and the four states that start at `first`. */
static void move_states(const head *at, const ow_field *fields, ow_role first, bool stores,
                        double *const arrays[4]) {
    const ow_scan *s = at->scan;
    const int64_t rows[] = {1, s->P, s->R, 1}, columns[] = {s->pairs, s->N, s->N, s->P};
    for (int i = 0; i < 4; i++)
        for (int64_t row = 0, e = 0; row < rows[i]; row++)
            for (int64_t c = 0; c < columns[i]; c++, e++)
                if (stores)
                    set(at, fields, first + i, row, row, c, arrays[i][e]);
                else
                    arrays[i][e] = get(at, fields, first + i, row, row, c);
}

/* ---- One token forward ---- */

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *to, const double *from, double scale, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += scale * from[i];
}

static numbers numbers_of(const head *at, int64_t t) {
    const ow_scan *s = at->scan;
    numbers n = {.raw = value(at, OW_DT, t, 0, 0) + value(at, OW_DT_BIAS, 0, 0, 0), .lambda = 1};
    n.dt = n.unclamped = s->has_softplus && n.raw <= 20 ? log1p(exp(n.raw)) : n.raw;
    if (s->is_mamba3)
        n.lambda = sigmoid(value(at, OW_TRAP, t, 0, 0));
    else
        n.dt = n.dt < s->dt_min ? s->dt_min : n.dt > s->dt_max ? s->dt_max : n.dt;
    n.a = s->is_mamba3 ? value(at, OW_ADT, t, 0, 0) : n.dt * value(at, OW_RATE, 0, 0, 0);
    n.own = n.lambda * n.dt;
    n.before = (1 - n.lambda) * n.dt;
    return n;
}

static int64_t component(const ow_scan *s, int64_t pair, int which) {
    return s->is_mimo ? pair + which * (s->N / 2) : 2 * pair + which;
}

static void rotate(const ow_scan *s, double *rows, const double *theta, int direction) {
    for (double *row = rows; row < rows + s->R * s->N; row += s->N)
        for (int64_t n = 0; n < s->pairs; n++) {
            const double x = row[component(s, n, 0)], y = row[component(s, n, 1)];
            row[component(s, n, 0)] = x * cos(theta[n]) - y * direction * sin(theta[n]);
            row[component(s, n, 1)] = x * direction * sin(theta[n]) + y * cos(theta[n]);
        }
}

static void spread(const head *at, token it) {
    for (int64_t r = 0; r < at->scan->R; r++)
        for (int64_t p = 0; p < at->scan->P; p++)
            it.v[r * at->scan->P + p] = it.V[p] * factor(at, OW_MIMO_V, r, p);
}

static void advance(const head *at, int64_t t) {
    const ow_scan *s = at->scan;
    const token now = token_at(at, t), past = token_at(at, t - 1);
    const numbers n = numbers_of(at, t);
    for (int64_t i = 0; i < s->pairs; i++)
        now.theta[i] = past.theta[i] + PI * tanh(value(at, OW_ANGLES, t, 0, i)) * n.dt;
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t c = 0; c < s->N; c++) {
            now.q[r * s->N + c] = value(at, OW_Q, t, r, c) + value(at, OW_Q_BIAS, 0, r, c);
            now.k[r * s->N + c] = value(at, OW_K, t, r, c) + value(at, OW_K_BIAS, 0, r, c);
        }
    rotate(s, now.q, now.theta, 1);
    rotate(s, now.k, now.theta, 1);
    for (int64_t p = 0; p < s->P; p++)
        now.V[p] = value(at, OW_V, t, 0, p);
    spread(at, now);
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
static double make_u(const head *at, token it, int64_t r) {
    const ow_scan *s = at->scan;
    for (int64_t p = 0; p < s->P; p++)
        it.u[p] = dot(it.h + p * s->N, it.q + r * s->N, s->N) +
                  value(at, OW_SKIP, 0, 0, p) * it.v[r * s->P + p];
    return s->has_norm ? 1 / sqrt(dot(it.u, it.u, s->P) / (double)s->P + s->eps) : 1;
}

static double gate(const head *at, int64_t t, int64_t r, int64_t p) {
    const double z = value(at, OW_Z, t, 0, p) * factor(at, OW_MIMO_Z, r, p);
    return ow_scan_has(at->scan, OW_Z) ? z * sigmoid(z) : 1;
}

static void give_outputs(const head *at, int64_t t) {
    const ow_scan *s = at->scan;
    const token now = token_at(at, t);
    for (int64_t r = 0; r < s->R; r++) {
        const double norm = make_u(at, now, r);
        for (int64_t p = 0; p < s->P; p++)
            set(at, s->value, OW_OUT, t, r, p,
                value(at, OW_OUT, t, r, p) + now.u[p] * norm * factor(at, OW_GAIN, 0, p) *
                                                 gate(at, t, r, p) * factor(at, OW_MIMO_OUT, r, p));
    }
    for (int64_t i = 0; ow_scan_edge(s, i) <= t; i++)
        if (ow_scan_edge(s, i + 1) == t + 1)
            for (int64_t e = 0; e < s->P * s->N; e++)
                ow_set(s->value[OW_EDGE_STATES].view,
                       ((at->span.b + i) * s->H + at->index) * s->P * s->N + e, now.h[e]);
}

/* ---- One token back. dh is the gradient of the state. ---- */

static void back_through_output(const head *at, int64_t t, int64_t r, double *dh, double *du) {
    const ow_scan *s = at->scan;
    const token now = token_at(at, t);
    const double norm = make_u(at, now, r);
    for (int64_t p = 0; p < s->P; p++) {
        const double grad = get(at, s->grad, OW_OUT, t, r, p), gain = factor(at, OW_GAIN, 0, p);
        const double normed = now.u[p] * norm, dgated = grad * factor(at, OW_MIMO_OUT, r, p);
        const double Z = value(at, OW_Z, t, 0, p), z = Z * factor(at, OW_MIMO_Z, r, p);
        const double dz = dgated * normed * gain * sigmoid(z) * (1 + z * (1 - sigmoid(z)));
        add_grad(at, OW_MIMO_OUT, 0, r, p, grad * normed * gain * gate(at, t, r, p));
        add_grad(at, OW_Z, t, 0, p, dz * factor(at, OW_MIMO_Z, r, p));
        add_grad(at, OW_MIMO_Z, 0, r, p, dz * Z);
        add_grad(at, OW_GAIN, 0, 0, p, s->has_norm ? dgated * gate(at, t, r, p) * normed : 0);
        du[p] = dgated * gate(at, t, r, p) * gain * norm;
    }
    if (s->has_norm)
        add_scaled(du, now.u, -dot(du, now.u, s->P) * norm * norm / (double)s->P, s->P);
    for (int64_t p = 0; p < s->P; p++) {
        add_grad(at, OW_SKIP, 0, 0, p, du[p] * now.v[r * s->P + p]);
        now.dv[r * s->P + p] += du[p] * value(at, OW_SKIP, 0, 0, p);
        add_scaled(now.dq + r * s->N, now.h + p * s->N, du[p], s->N);
        add_scaled(dh + p * s->N, now.q + r * s->N, du[p], s->N);
    }
}

/* Of h += weight * X. Returns the gradient of the weight. */
static double back_through_outer(const ow_scan *s, token it, double weight, const double *dh) {
    double dweight = 0;
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t p = 0; p < s->P; p++) {
            const double along = dot(dh + p * s->N, it.k + r * s->N, s->N);
            dweight += along * it.v[r * s->P + p];
            it.dv[r * s->P + p] += weight * along;
            add_scaled(it.dk + r * s->N, dh + p * s->N, weight * it.v[r * s->P + p], s->N);
        }
    return dweight;
}

static void back_through_spread(const head *at, token it) {
    for (int64_t r = 0; r < at->scan->R; r++)
        for (int64_t p = 0; p < at->scan->P; p++) {
            it.dV[p] += it.dv[r * at->scan->P + p] * factor(at, OW_MIMO_V, r, p);
            add_grad(at, OW_MIMO_V, 0, r, p, it.dv[r * at->scan->P + p] * it.V[p]);
        }
}

static double *key_grad(const head *at, ow_role role, int64_t t) {
    const ow_scan *s = at->scan;
    const int64_t row = (2 * at->index + (role == OW_K)) * s->b + at->span.b;
    return at->key_grads + (row * s->S + t) * s->R * s->N;
}

static void back_through_rotation(const head *at, int64_t t, ow_role role, const double *rows,
                                  double *grads) {
    const ow_scan *s = at->scan;
    const token now = token_at(at, t);
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t n = 0; n < s->pairs; n++) {
            const int64_t x = r * s->N + component(s, n, 0), y = r * s->N + component(s, n, 1);
            now.dtheta[n] += rows[x] * grads[y] - rows[y] * grads[x];
        }
    rotate(s, grads, now.theta, -1);
    for (int64_t r = 0; r < s->R; r++)
        for (int64_t c = 0; c < s->N; c++) {
            key_grad(at, role, t)[r * s->N + c] = grads[r * s->N + c];
            add_grad(at, role == OW_Q ? OW_Q_BIAS : OW_K_BIAS, 0, r, c, grads[r * s->N + c]);
        }
}

static void go_back(const head *at, int64_t t, double *dh, double *du) {
    const ow_scan *s = at->scan;
    const token now = token_at(at, t), past = token_at(at, t - 1);
    const numbers n = numbers_of(at, t);
    for (int64_t r = 0; r < s->R; r++)
        back_through_output(at, t, r, dh, du);
    const double down = back_through_outer(s, now, n.own, dh), decay = exp(n.a);
    for (int64_t i = 0; i < s->P * s->N; i++)
        dh[i] *= decay;
    const double dbefore = s->is_mamba3 ? back_through_outer(s, past, n.before, dh) : 0;
    const double da = dot(dh, past.h, s->P * s->N) + n.before * dbefore;
    back_through_spread(at, now);
    for (int64_t p = 0; p < s->P; p++)
        add_grad(at, OW_V, t, 0, p, now.dV[p]);
    back_through_rotation(at, t, OW_Q, now.q, now.dq);
    back_through_rotation(at, t, OW_K, now.k, now.dk);

    double ddt = n.lambda * down + (1 - n.lambda) * dbefore + value(at, OW_RATE, 0, 0, 0) * da;
    for (int64_t i = 0; i < s->pairs; i++) {
        const double rate = tanh(value(at, OW_ANGLES, t, 0, i));
        add_grad(at, OW_ANGLES, t, 0, i, PI * n.dt * (1 - rate * rate) * now.dtheta[i]);
        ddt += PI * rate * now.dtheta[i];
        past.dtheta[i] = now.dtheta[i];
    }
    ddt = n.dt != n.unclamped ? 0 : s->has_softplus ? ddt * sigmoid(n.raw) : ddt;
    add_grad(at, OW_DT, t, 0, 0, ddt);
    add_grad(at, OW_DT_BIAS, 0, 0, 0, ddt);
    add_grad(at, OW_ADT, t, 0, 0, da);
    add_grad(at, OW_RATE, 0, 0, 0, da * n.dt);
    add_grad(at, OW_TRAP, t, 0, 0, n.dt * (down - dbefore) * n.lambda * (1 - n.lambda));
}

/* ---- Spans ---- */

static void run_span(const head *at, double *dh) {
    const ow_scan *s = at->scan;
    const token first = token_at(at, at->span.first - 1), last = token_at(at, at->span.end - 1);
    memset(at->memory, 0, (size_t)(at->kept * doubles_per_token(s)) * sizeof(double));
    move_states(at, s->value, OW_FIRST_ANGLE, false,
                (double *[]){first.theta, first.h, first.k, first.V});
    spread(at, first);
    for (int64_t t = at->span.first; t < at->span.end; t++) {
        advance(at, t);
        if (ow_scan_has(s, OW_OUT))
            give_outputs(at, t);
    }
    if (ow_scan_has(s, OW_OUT)) {
        for (int64_t i = 0; i < s->pairs; i++)
            last.theta[i] -= 2 * PI * floor(last.theta[i] / (2 * PI));
        move_states(at, s->value, OW_LAST_ANGLE, true,
                    (double *[]){last.theta, last.h, last.k, last.V});
        return;
    }
    move_states(at, s->grad, OW_LAST_ANGLE, false, (double *[]){last.dtheta, dh, last.dk, last.dV});
    for (int64_t t = at->span.end - 1; t >= at->span.first; t--)
        go_back(at, t, dh, dh + s->P * s->N);
    back_through_spread(at, first);
    move_states(at, s->grad, OW_FIRST_ANGLE, true,
                (double *[]){first.dtheta, dh, first.dk, first.dV});
}

static int64_t tokens_in_memory(const ow_scan *s) {
    return ow_scan_has(s, OW_OUT) ? 2 : s->S + 1;
}

static void run_head(const void *job, int64_t index, double *scratch) {
    head at = *(const head *)job;
    const ow_scan *s = at.scan;
    at.index = index;
    at.memory = scratch;
    for (int64_t sequence = 0; sequence < s->visited; sequence++) {
        at.span = ow_scan_first_span(s, sequence);
        for (bool more = at.span.sequence >= 0; more; more = ow_scan_next_span(s, &at.span)) {
            at.kept = ow_scan_has(s, OW_OUT) ? 2 : at.span.end - at.span.first + 1;
            run_span(&at, scratch + tokens_in_memory(s) * doubles_per_token(s));
        }
    }
}

/* The heads of a group share their Q and K. */
static void sum_key_grads(const void *job, int64_t item, double *scratch) {
    head at = *(const head *)job;
    const ow_scan *s = at.scan;
    const int64_t t = item % s->S;
    (void)scratch;
    at.span.b = item / s->S;
    for (at.index = 0; at.index < s->H; at.index++)
        for (int64_t i = 0; i < s->R * s->N; i++) {
            add_grad(&at, OW_Q, t, i / s->N, i % s->N, key_grad(&at, OW_Q, t)[i]);
            add_grad(&at, OW_K, t, i / s->N, i % s->N, key_grad(&at, OW_K, t)[i]);
        }
}

static opw_status run(const ow_call *call) {
    ow_scan s;
    ow_scan_of(&s, call);
    const int64_t tokens = ow_scan_has(&s, OW_OUT) || !s.H || !s.N ? 0 : s.b * s.S;
    ow_dense dense =
        ow_dense_open(call, ow_capped_product(tokens_in_memory(&s) + 1, doubles_per_token(&s)));
    const head all = {&s, .key_grads = ow_dense_take(&dense, 2 * s.H * s.R * s.N, tokens)};
    ow_dense_for(&dense, s.H, 1, run_head, &all);
    ow_dense_for(&dense, tokens, 0, sum_key_grads, &all);
    return ow_dense_close(&dense);
}

opw_status ow_scan_reference(const ow_call *call) {
    return ow_dense_accumulate(call, run);
}

opw_status ow_scan_grad_reference(const ow_call *call) {
    return ow_dense_accumulate(call, run);
}

opw_status ow_mamba3_step_reference(const ow_call *call) {
    return ow_dense_accumulate(call, run);
}
