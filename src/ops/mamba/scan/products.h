/* The scalars and matrix products of a chunk that both passes need. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_PRODUCTS_H
#define OW_OPS_MAMBA_SCAN_PRODUCTS_H

#include "ops/mamba/chunk_io.h"
#include "ops/mamba/log_decay.h"
#include "ops/mamba/scan/kernel.h"

static inline void multiply(ow_chunk *chunk, ow_small_product product) {
    product.block = chunk->scan->R;
    OW_SIMD_NAME(ow_float_small).multiply(&product, &chunk->ahead);
}

/* ---- Prefetching ---- */

/* The head and the tokens that the worker takes next. */
typedef struct next_item {
    const ow_head *head;
    int64_t first, tokens;
} next_item;

/* Empties the prefetch queue, which the head's next `products` with M will issue. The next chunk
 * starts `jump` tokens from this one. */
static inline next_item begin_prefetching(ow_chunk *chunk, const ow_head *head, int64_t jump,
                                          int products) {
    const int64_t product = chunk->rows * chunk->scan->P * chunk->scan->N;
    ow_prefetch_queue_init(&chunk->ahead, ow_ceil_div(products * product, OW_SMALL_MACS_PER_ISSUE));
    if (head + 1 < chunk->heads_end)
        return (next_item){head + 1, chunk->first, chunk->tokens};
    const int64_t first = chunk->first + jump;
    const int64_t tokens = ow_min(chunk->max_tokens, chunk->segment.end - first);
    return (next_item){chunk->heads, first, first < chunk->segment.first ? 0 : tokens};
}

/* The field may be absent. Q and K belong to the group, and are loaded before a block's first head.
 */
static inline void prefetch_field(ow_chunk *chunk, next_item next, const ow_field *fields,
                                  ow_role role) {
    const ow_scan *scan = chunk->scan;
    const bool is_key = role == OW_Q || role == OW_K;
    const int64_t columns = is_key ? scan->N : role == OW_ANGLES ? scan->pairs : scan->P;
    if (!fields[role].view || next.tokens <= 0 || (is_key && next.head != chunk->heads))
        return;
    for (int64_t r = 0; r < (fields[role].r ? scan->R : 1); r++)
        ow_prefetch_queue_add(&chunk->ahead,
                              ow_field_tokens(&fields[role], chunk->segment.b, next.first, r,
                                              is_key ? chunk->group : next.head->index),
                              next.tokens, columns);
}

/* ---- Scalars ---- */

/* Mamba-2's Delta before the clamp. */
OW_INLINE vf unclamped(const ow_scan *scan, vf raw_dt) {
    return scan->has_softplus ? vf_softplus(raw_dt) : raw_dt;
}

/* Mamba-2: factor = gamma = Delta, and a = Delta * A. */
static inline void make_deltas(const ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const ow_chunk_scalars *s = &chunk->scalar;
    load_scalars(chunk, s->raw_dt, OW_DT, head->index, chunk->tokens);
    for (int64_t i = 0; i < vf_count(chunk->tokens); i++) {
        vf *raw = (vf *)s->raw_dt + i;
        if (ow_scan_has(scan, OW_DT_BIAS))
            *raw += *vf_row(head->parameter[OW_DT_BIAS], 0);
        const vf dt =
            vf_min(vf_splat(scan->dt_max), vf_max(vf_splat(scan->dt_min), unclamped(scan, *raw)));
        ((vf *)s->factor)[i] = ((vf *)s->gamma)[i] = dt;
        ((vf *)s->a)[i] = dt * *vf_row(head->parameter[OW_RATE], 0);
    }
}

/* Mamba-3, with lambda = sigmoid(trap): gamma = lambda * dt, and
 * factor[t] = gamma[t] + (1 - lambda[t+1]) * dt[t+1] if the segment has a token t + 1. */
static inline void make_trapezoids(const ow_chunk *chunk, const ow_head *head) {
    const ow_chunk_scalars *s = &chunk->scalar;
    const int64_t tokens = chunk->tokens, R = chunk->scan->R;
    const bool has_next = chunk->first + tokens < chunk->segment.end;
    load_scalars(chunk, s->a, OW_ADT, head->index, tokens);
    load_scalars(chunk, s->dt, OW_DT, head->index, tokens + has_next);
    load_scalars(chunk, s->trap, OW_TRAP, head->index, tokens + has_next);
    if (!has_next)
        s->dt[tokens] = s->trap[tokens] = 0;
    for (int64_t i = 0, t = 0; t < tokens; i++, t += VF_LANES) {
        const vf gamma = ((vf *)s->gamma)[i] = vf_sigmoid(((vf *)s->trap)[i]) * ((vf *)s->dt)[i];
        ((vf *)s->factor)[i] = vf_fma(vf_sigmoid(-vf_load(s->trap + t + 1, OPW_FLOAT32)),
                                      vf_load(s->dt + t + 1, OPW_FLOAT32), gamma);
    }
    /* A token's decay belongs to its first row. */
    for (int64_t t = tokens - 1; R > 1 && t >= 0; t--)
        for (int64_t r = R - 1; r >= 0; r--) {
            s->a[t * R + r] = r ? 0 : s->a[t];
            s->factor[t * R + r] = s->factor[t];
            s->gamma[t * R + r] = s->gamma[t];
        }
}

static inline void make_scalars(const ow_chunk *chunk, const ow_head *head) {
    const ow_chunk_scalars *s = &chunk->scalar;
    (chunk->scan->is_mamba3 ? make_trapezoids : make_deltas)(chunk, head);
    OW_SIMD_NAME(ow_decay).sums(s->up_to, s->after, s->a, chunk->rows);
    for (int64_t i = 0; i < vf_count(chunk->rows); i++) {
        ((vf *)s->row_decay)[i] = vf_exp(((vf *)s->a)[i]);
        ((vf *)s->from_start)[i] = vf_exp(((vf *)s->up_to)[i]);
        ((vf *)s->to_end)[i] = vf_exp(((vf *)s->after)[i]);
        ((vf *)s->state_weight)[i] = ((vf *)s->to_end)[i] * ((vf *)s->factor)[i];
    }
    vf_fill((vf *)s->decay, s->from_start[chunk->rows - 1],
            vf_count(ow_max(chunk->scan->N, chunk->scan->P)));
}

/* ---- W ---- */

/* One vector of columns j of W, at the row i that a walk down the rows has reached. The decay
 * exp(c[i] - c[j]) is a running product, so no exponent is positive, and none is a difference of
 * large sums. */
typedef struct weights {
    vf decay, weight;
    vmask is_earlier, is_seen; /* j's token is before i's; is not after it */
} weights;

/* Moves on to the token whose first row is `row`. */
OW_INLINE weights weights_at(vf decay, float row_decay, int64_t row, int64_t R, int64_t vector,
                             vf factor, vf gamma) {
    const vmask is_earlier = vmask_below(row - vector * VF_LANES);
    decay = vf_select(is_earlier, decay * row_decay, vf_splat(1));
    return (weights){decay, vf_select(is_earlier, decay * factor, gamma), is_earlier,
                     vmask_below(row + R - vector * VF_LANES)};
}

/* scores = q k^T */
static inline void make_scores(ow_chunk *chunk) {
    vf_transpose_block(chunk->transposed, chunk->k, chunk->rows, chunk->scan->N);
    multiply(chunk,
             (ow_small_product){chunk->rows, chunk->rows, chunk->scan->N, chunk->q,
                                chunk->transposed, chunk->scores, .triangle = OW_LOWER_SUMS});
}

/* weighted = W * scores */
static inline void weigh_scores(const ow_chunk *chunk) {
    const ow_floats scores = chunk->scores, weighted = chunk->weighted;
    const int64_t rows = chunk->rows, R = chunk->scan->R;
    const float *row_decay = chunk->scalar.row_decay;
    for (int64_t i = 0; i < vf_count(rows); i++) {
        const vf factor = ((vf *)chunk->scalar.factor)[i], gamma = ((vf *)chunk->scalar.gamma)[i];
        weights w = {.decay = vf_splat(1)};
        for (int64_t first = 0; first < rows; first += R) {
            w = weights_at(w.decay, row_decay[first], first, R, i, factor, gamma);
            for (int64_t row = first; row < first + R; row++)
                vf_row(weighted, row)[i] =
                    vf_select(w.is_seen, w.weight * vf_row(scores, row)[i], vf_splat(0));
        }
    }
}

/* ---- Products ---- */

/* Mamba-2's heads share q, k and their scores. */
static inline void load_keys(ow_chunk *chunk) {
    const ow_scan *scan = chunk->scan;
    load_rows(chunk, chunk->Q, &scan->value[OW_Q], chunk->group, scan->R, scan->N);
    load_rows(chunk, chunk->K, &scan->value[OW_K], chunk->group, scan->R, scan->N);
    if (!scan->is_mamba3)
        make_scores(chunk);
}

/* All that a head needs of the chunk before the products with M: scalars, q, k, v and `weighted`.
 */
static inline void prepare(ow_chunk *chunk, const ow_head *head, const vf *first_turns,
                           vf *last_turns) {
    make_scalars(chunk, head);
    load_values(chunk, head);
    if (chunk->scan->is_mamba3) {
        make_angles(chunk, head, first_turns, last_turns);
        rotate_rows(chunk, chunk->q, chunk->Q, head->parameter[OW_Q_BIAS]);
        rotate_rows(chunk, chunk->k, chunk->K, head->parameter[OW_K_BIAS]);
        make_scores(chunk);
    }
    weigh_scores(chunk);
}

/* y = diag(from_start) q M^T + weighted v, where M^T may be NULL for zeros. */
static inline void make_y(ow_chunk *chunk, ow_floats state_transposed) {
    const int64_t rows = chunk->rows, P = chunk->scan->P;
    ow_small_product within = {
        rows, P, rows, chunk->weighted, chunk->v, chunk->y, .triangle = OW_LOWER_A};
    if (state_transposed.data) {
        multiply(chunk, (ow_small_product){rows, P, chunk->scan->N, chunk->q, state_transposed,
                                           .sums = chunk->y});
        within.start = chunk->y.data;
        within.factors = chunk->scalar.from_start;
    }
    multiply(chunk, within);
}

/* The micro-kernel's tiles also multiply some zeros above the diagonal of `weighted`, and 0 * inf
 * would carry a NaN from v to earlier tokens. The last row of y takes all of v, so it shows any. */
static inline bool y_is_finite(const ow_chunk *chunk) {
    const vf *last = vf_row(chunk->y, chunk->rows - 1);
    vf zeros = vf_splat(0);
    for (int64_t i = 0; i < vf_count(chunk->scan->P); i++)
        zeros = vf_fma(last[i], vf_splat(0), zeros);
    return vf_reduce_add(zeros) == 0;
}

/* The same y, with each row taking only the v of its own and earlier tokens. */
static inline void make_y_by_rows(ow_chunk *chunk, ow_floats state_transposed) {
    const int64_t rows = chunk->rows, R = chunk->scan->R, vectors = vf_count(chunk->scan->P);
    if (state_transposed.data)
        multiply(chunk, (ow_small_product){rows, chunk->scan->P, chunk->scan->N, chunk->q,
                                           state_transposed, .sums = chunk->y});
    else
        vf_clear_rows(chunk->y, rows);
    for (int64_t row = 0; row < rows; row++) {
        vf *y = vf_row(chunk->y, row);
        const float *weight = ow_floats_row(chunk->weighted, row);
        if (state_transposed.data)
            vf_scale_row(y, y, chunk->scalar.from_start[row], vectors);
        for (int64_t key = 0; key < ow_round_up(row + 1, R); key++)
            vf_add_scaled(y, vf_row(chunk->v, key), weight[key], vectors);
    }
}

static inline void scale_rows(const ow_chunk *chunk, ow_floats from, const float *factors) {
    const ow_floats to = chunk->scaled;
    const int64_t rows = chunk->rows, vectors = vf_count(chunk->scan->P);
    for (int64_t row = 0; row < rows; row++)
        vf_scale_row(vf_row(to, row), vf_row(from, row), factors[row], vectors);
}

/* M' from M, which may be in the same place. Either both are transposed, or neither. */
static inline void advance(ow_chunk *chunk, ow_floats to, const float *from, bool is_transposed) {
    const int64_t P = chunk->scan->P, N = chunk->scan->N;
    scale_rows(chunk, chunk->v, chunk->scalar.state_weight);
    ow_small_product product =
        is_transposed ? (ow_small_product){N, P, chunk->rows, chunk->k, chunk->scaled, .sums = to}
                      : (ow_small_product){P, N, chunk->rows, chunk->scaled, chunk->k, .sums = to};
    product.a_is_transposed = true;
    product.start = from;
    product.factors = chunk->scalar.decay;
    multiply(chunk, product);
}

/* The initial k and V act as a chunk of one token without decay, whose factor is
 * (1 - lambda[0]) * dt[0]. Prepares that for `advance`, or returns false if they add nothing. */
static inline bool prepare_token_before(ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const ow_chunk_scalars *s = &chunk->scalar;
    const ow_segment *segment = &chunk->segment;
    if (!ow_scan_has(scan, OW_FIRST_K) || !ow_scan_has(scan, OW_FIRST_V) ||
        segment->first == segment->end)
        return false;
    set_chunk(chunk, segment->first, 1);
    load_scalars(chunk, s->dt, OW_DT, head->index, 1);
    load_scalars(chunk, s->trap, OW_TRAP, head->index, 1);
    vf_fill((vf *)s->state_weight, vf_sigmoid(-*(vf *)s->trap)[0] * s->dt[0], vf_count(scan->R));
    vf_fill((vf *)s->decay, 1, vf_count(ow_max(scan->N, scan->P)));
    load_small_state(chunk->k, &scan->value[OW_FIRST_K], segment->sequence, head->index, scan->R,
                     scan->N);
    load_small_state(chunk->V, &scan->value[OW_FIRST_V], segment->sequence, head->index, 1,
                     scan->P);
    expand_values(chunk, head);
    return true;
}

/* Whether the segment starts from a state that may not be zero. */
static inline bool starts_with_state(const ow_chunk *chunk) {
    const ow_scan *scan = chunk->scan;
    return chunk->segment.is_first &&
           (ow_scan_has(scan, OW_FIRST_STATE) ||
            (ow_scan_has(scan, OW_FIRST_K) && ow_scan_has(scan, OW_FIRST_V)));
}

/* The same for the chunk. */
static inline bool has_state(const ow_chunk *chunk) {
    return chunk->first > chunk->segment.first || starts_with_state(chunk);
}

static inline bool ends_segment(const ow_chunk *chunk) {
    return chunk->first + chunk->tokens == chunk->segment.end;
}

static inline ow_block state_of(const ow_field *field, int64_t sequence, const ow_head *head) {
    return ow_field_tokens(field, sequence, 0, 0, head->index);
}

#endif
