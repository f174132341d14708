/* The decays and products of a chunk that both passes need. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_CORE_H
#define OW_OPS_MAMBA_SCAN_CORE_H

#include "ops/mamba/decay/kernel.h"
#include "ops/mamba/scan/chunk.h"

static inline void multiply(ow_scan_work *work, ow_small_product product) {
    product.block = work->scan->R;
    OW_SIMD_NAME(ow_float_small).multiply(&product, &work->ahead);
}

/* ---- Prefetching ---- */

/* What follows a head's work on this chunk. */
typedef struct next_up {
    const ow_scan_head *head;
    int64_t first, tokens;
} next_up;

/* `step` is the way to the next chunk, in tokens. The fetching hides behind so many `products` of
 * the chunk with a state. */
static inline next_up look_ahead(ow_scan_work *work, const ow_scan_head *head, int64_t step,
                                 int products) {
    const int64_t product = work->rows * work->scan->P * work->scan->N;
    ow_prefetch_queue_init(&work->ahead, ow_ceil_div(products * product, OW_SMALL_MACS_PER_ISSUE));
    if (head + 1 < work->head + work->head_count)
        return (next_up){head + 1, work->first, work->tokens};
    const int64_t first = work->first + step;
    const int64_t tokens = ow_min(work->tiling->chunk, work->span.end - first);
    return (next_up){work->head, first, first < work->span.first ? 0 : tokens};
}

/* The field may be absent. Q and K are wanted only before the first head. */
static inline void aim(ow_scan_work *work, next_up next, const ow_field *fields, ow_role role) {
    const ow_scan *scan = work->scan;
    const bool is_key = role == OW_Q || role == OW_K;
    const int64_t columns = is_key ? scan->N : role == OW_ANGLES ? scan->pairs : scan->P;
    if (!fields[role].view || next.tokens <= 0 || (is_key && next.head != work->head))
        return;
    for (int64_t r = 0; r < (fields[role].r ? scan->R : 1); r++)
        ow_prefetch_queue_add(&work->ahead,
                              ow_field_tokens(&fields[role], work->span.b, next.first, r,
                                              is_key ? work->group : next.head->index),
                              next.tokens, columns);
}

/* ---- Numbers ---- */

/* Mamba-2's step before the clamp. */
OW_INLINE vf unclamped(const ow_scan *scan, vf raw_dt) {
    return scan->has_softplus ? vf_softplus(raw_dt) : raw_dt;
}

static inline void make_steps(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const ow_chunk_numbers *n = &work->number;
    load_numbers(work, n->raw_dt, OW_DT, head->index, work->tokens);
    for (int64_t i = 0; i < vf_count(work->tokens); i++) {
        vf *raw = (vf *)n->raw_dt + i;
        if (ow_scan_has(scan, OW_DT_BIAS))
            *raw += *vf_row(head->parameter[OW_DT_BIAS], 0);
        const vf dt =
            vf_min(vf_splat(scan->dt_max), vf_max(vf_splat(scan->dt_min), unclamped(scan, *raw)));
        ((vf *)n->factor)[i] = ((vf *)n->gamma)[i] = dt;
        ((vf *)n->a)[i] = dt * *vf_row(head->parameter[OW_RATE], 0);
    }
}

/* gamma = lambda * dt, and factor[t] = gamma[t] + (1 - lambda[t+1]) * dt[t+1] within the span. */
static inline void make_trapezoids(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_chunk_numbers *n = &work->number;
    const int64_t tokens = work->tokens, R = work->scan->R;
    const bool has_next = work->first + tokens < work->span.end;
    load_numbers(work, n->a, OW_ADT, head->index, tokens);
    load_numbers(work, n->dt, OW_DT, head->index, tokens + has_next);
    load_numbers(work, n->trap, OW_TRAP, head->index, tokens + has_next);
    if (!has_next)
        n->dt[tokens] = n->trap[tokens] = 0;
    for (int64_t i = 0, t = 0; t < tokens; i++, t += VF_LANES) {
        const vf gamma = ((vf *)n->gamma)[i] = vf_sigmoid(((vf *)n->trap)[i]) * ((vf *)n->dt)[i];
        ((vf *)n->factor)[i] = vf_fma(vf_sigmoid(-vf_load(n->trap + t + 1, OPW_FLOAT32)),
                                      vf_load(n->dt + t + 1, OPW_FLOAT32), gamma);
    }
    /* A token's decay belongs to its first row. */
    for (int64_t t = tokens - 1; R > 1 && t >= 0; t--)
        for (int64_t r = R - 1; r >= 0; r--) {
            n->a[t * R + r] = r ? 0 : n->a[t];
            n->factor[t * R + r] = n->factor[t];
            n->gamma[t * R + r] = n->gamma[t];
        }
}

static inline void make_numbers(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_chunk_numbers *n = &work->number;
    (work->scan->is_mamba3 ? make_trapezoids : make_steps)(work, head);
    OW_SIMD_NAME(ow_decay).sums(n->up_to, n->after, n->a, work->rows);
    for (int64_t i = 0; i < vf_count(work->rows); i++) {
        ((vf *)n->step)[i] = vf_exp(((vf *)n->a)[i]);
        ((vf *)n->from_start)[i] = vf_exp(((vf *)n->up_to)[i]);
        ((vf *)n->to_end)[i] = vf_exp(((vf *)n->after)[i]);
        ((vf *)n->carried)[i] = ((vf *)n->to_end)[i] * ((vf *)n->factor)[i];
    }
    vf_fill((vf *)n->decay, n->from_start[work->rows - 1],
            vf_count(ow_max(work->scan->N, work->scan->P)));
}

/* ---- Weights between the rows of a chunk ---- */

/* For one vector of key rows, as the query's token moves on. The decay is a running product: no
 * exponent is ever positive, and none comes from a difference of large sums. */
typedef struct weights {
    vf decay, weight;
    vmask is_earlier, is_seen;
} weights;

/* `row` is the first of the query's token. */
OW_INLINE weights weights_at(vf decay, float step, int64_t row, int64_t R, int64_t vector,
                             vf factor, vf gamma) {
    const vmask is_earlier = vmask_below(row - vector * VF_LANES);
    decay = vf_select(is_earlier, decay * step, vf_splat(1));
    return (weights){decay, vf_select(is_earlier, decay * factor, gamma), is_earlier,
                     vmask_below(row + R - vector * VF_LANES)};
}

/* scores = q k^T */
static inline void make_scores(ow_scan_work *work) {
    vf_transpose_block(work->transposed, work->k, work->rows, work->scan->N);
    multiply(work, (ow_small_product){work->rows, work->rows, work->scan->N, work->q,
                                      work->transposed, work->scores, .triangle = OW_LOWER_SUMS});
}

/* weighted = W * scores */
static inline void weigh_scores(const ow_scan_work *work) {
    const ow_floats scores = work->scores, weighted = work->weighted;
    const int64_t rows = work->rows, R = work->scan->R;
    const float *step = work->number.step;
    for (int64_t i = 0; i < vf_count(rows); i++) {
        const vf factor = ((vf *)work->number.factor)[i], gamma = ((vf *)work->number.gamma)[i];
        weights w = {.decay = vf_splat(1)};
        for (int64_t first = 0; first < rows; first += R) {
            w = weights_at(w.decay, step[first], first, R, i, factor, gamma);
            for (int64_t row = first; row < first + R; row++)
                vf_row(weighted, row)[i] =
                    vf_select(w.is_seen, w.weight * vf_row(scores, row)[i], vf_splat(0));
        }
    }
}

/* ---- Products ---- */

/* Mamba-2's heads share q, k and their scores. */
static inline void load_keys(ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    load_rows(work, work->Q, &scan->value[OW_Q], work->group, scan->R, scan->N);
    load_rows(work, work->K, &scan->value[OW_K], work->group, scan->R, scan->N);
    if (!scan->is_mamba3)
        make_scores(work);
}

/* All that a head's chunk needs but its state. */
static inline void prepare(ow_scan_work *work, const ow_scan_head *head, const vf *first_turns,
                           vf *last_turns) {
    make_numbers(work, head);
    load_values(work, head);
    if (work->scan->is_mamba3) {
        make_angles(work, head, first_turns, last_turns);
        turn_rows(work, work->q, work->Q, head->parameter[OW_Q_BIAS]);
        turn_rows(work, work->k, work->K, head->parameter[OW_K_BIAS]);
        make_scores(work);
    }
    weigh_scores(work);
}

/* y = diag(from_start) q M^T + weighted v, where M^T may be NULL for zeros. */
static inline void make_y(ow_scan_work *work, ow_floats state_transposed) {
    const int64_t rows = work->rows, P = work->scan->P;
    ow_small_product within = {
        rows, P, rows, work->weighted, work->v, work->y, .triangle = OW_LOWER_A};
    if (state_transposed.data) {
        multiply(work, (ow_small_product){rows, P, work->scan->N, work->q, state_transposed,
                                          .sums = work->y});
        within.start = work->y.data;
        within.factors = work->number.from_start;
    }
    multiply(work, within);
}

/* The tiles of make_y also multiply some zeros above the diagonal of `weighted`, and so carry a NaN
 * or an infinity in v to earlier tokens. If there is one, then the last row, which takes all of v,
 * has it too. */
static inline bool y_is_finite(const ow_scan_work *work) {
    const vf *last = vf_row(work->y, work->rows - 1);
    vf zeros = vf_splat(0);
    for (int64_t i = 0; i < vf_count(work->scan->P); i++)
        zeros = vf_fma(last[i], vf_splat(0), zeros);
    return vf_reduce_add(zeros) == 0;
}

/* The same y, with each row taking only the v of its own and earlier tokens. */
static inline void make_y_by_rows(ow_scan_work *work, ow_floats state_transposed) {
    const int64_t rows = work->rows, R = work->scan->R, vectors = vf_count(work->scan->P);
    if (state_transposed.data)
        multiply(work, (ow_small_product){rows, work->scan->P, work->scan->N, work->q,
                                          state_transposed, .sums = work->y});
    else
        vf_clear_rows(work->y, rows);
    for (int64_t row = 0; row < rows; row++) {
        vf *y = vf_row(work->y, row);
        const float *weight = ow_floats_row(work->weighted, row);
        if (state_transposed.data)
            vf_scale_row(y, y, work->number.from_start[row], vectors);
        for (int64_t key = 0; key < ow_round_up(row + 1, R); key++)
            vf_add_scaled(y, vf_row(work->v, key), weight[key], vectors);
    }
}

static inline void scale_rows(const ow_scan_work *work, ow_floats from, const float *factors) {
    const ow_floats to = work->scaled;
    const int64_t rows = work->rows, vectors = vf_count(work->scan->P);
    for (int64_t row = 0; row < rows; row++)
        vf_scale_row(vf_row(to, row), vf_row(from, row), factors[row], vectors);
}

/* to = decay * from + v^T diag(carried) k, or the transposes of these. */
static inline void advance(ow_scan_work *work, ow_floats to, const float *from,
                           bool is_transposed) {
    const int64_t P = work->scan->P, N = work->scan->N;
    scale_rows(work, work->v, work->number.carried);
    ow_small_product product =
        is_transposed ? (ow_small_product){N, P, work->rows, work->k, work->scaled, .sums = to}
                      : (ow_small_product){P, N, work->rows, work->scaled, work->k, .sums = to};
    product.a_is_transposed = true;
    product.start = from;
    product.factors = work->number.decay;
    multiply(work, product);
}

/* The initial k and v act as a chunk of one token without decay, whose factor is
 * (1 - lambda[0]) * dt[0]. Returns false if they add nothing. */
static inline bool prepare_token_before(ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const ow_chunk_numbers *n = &work->number;
    const ow_scan_span *span = &work->span;
    if (!ow_scan_has(scan, OW_FIRST_K) || !ow_scan_has(scan, OW_FIRST_V) ||
        span->first == span->end)
        return false;
    set_chunk(work, span->first, 1);
    load_numbers(work, n->dt, OW_DT, head->index, 1);
    load_numbers(work, n->trap, OW_TRAP, head->index, 1);
    vf_fill((vf *)n->carried, vf_sigmoid(-*(vf *)n->trap)[0] * n->dt[0], vf_count(scan->R));
    vf_fill((vf *)n->decay, 1, vf_count(ow_max(scan->N, scan->P)));
    load_small_state(work->k, &scan->value[OW_FIRST_K], span->sequence, head->index, scan->R,
                     scan->N);
    load_small_state(work->V, &scan->value[OW_FIRST_V], span->sequence, head->index, 1, scan->P);
    spread_values(work, head);
    return true;
}

/* Whether the span starts from a state that may not be zero. */
static inline bool starts_with_state(const ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    return work->span.is_first &&
           (ow_scan_has(scan, OW_FIRST_STATE) ||
            (ow_scan_has(scan, OW_FIRST_K) && ow_scan_has(scan, OW_FIRST_V)));
}

static inline ow_block state_of(const ow_field *field, int64_t sequence, const ow_scan_head *head) {
    return ow_field_tokens(field, sequence, 0, 0, head->index);
}

#endif
