#include "ops/mamba/step/kernel.h"

#include <math.h>

#include "base/half.h"
#include "ops/mamba/chunk_io.h"
#include "ops/mamba/discretize.h"
#include "sequence/state_rows.h"

/* ---- The rows of a state ---- */

/* state[p] = decays[p] * state[p] + the sum over j of weights[j, p] * keys[j]
 * y[r, p] = state[p] . queries[r], before the state is rounded */
typedef struct state_rows {
    ow_block state;
    int64_t rows, N, terms, ranks;
    ow_floats decays; /* one for each row, or with stride 0 for all */
    ow_floats weights, keys, queries, y, stage;
} state_rows;

/* The constants that specialise the loop. With 1 or 2 `terms` there is one rank, and the weights
 * and y stay in registers. 0 stands for any number of terms and ranks. */
typedef struct variant {
    opw_dtype dtype;
    int terms;
} variant;

typedef struct row_registers {
    vf decay, weights[2], y;
} row_registers;

OW_INLINE void update_vector(variant kind, const state_rows *s, row_registers *row, char *state,
                             int64_t p, int64_t v, int64_t count) {
    char *at = state + v * VF_LANES * ow_dtype_size(kind.dtype);
    vf value = vf_load_upto(at, kind.dtype, count) * row->decay;
    for (int64_t j = 0; j < (kind.terms ? kind.terms : s->terms); j++)
        value = vf_fma(kind.terms ? row->weights[j] : vf_splat(ow_floats_row(s->weights, j)[p]),
                       vf_row(s->keys, j)[v], value);
    vf_store_upto(at, kind.dtype, value, count);
    if (!kind.terms)
        vf_row(s->stage, 0)[v] = value;
    else
        row->y = vf_fma(value, vf_row(s->queries, 0)[v], row->y);
}

OW_INLINE void update_row(variant kind, const state_rows *s, char *state, int64_t p) {
    const int64_t size = ow_dtype_size(kind.dtype), whole = s->N / VF_LANES;
    row_registers row = {.decay = vf_splat(*ow_floats_row(s->decays, p)), .y = vf_splat(0)};
    for (int j = 0; j < kind.terms; j++)
        row.weights[j] = vf_splat(ow_floats_row(s->weights, j)[p]);
    ow_prefetch_span((uintptr_t)state + OW_FAR_LEAD, s->N * size);
    for (int64_t v = 0; v < whole; v++)
        update_vector(kind, s, &row, state, p, v, VF_LANES);
    if (s->N % VF_LANES)
        update_vector(kind, s, &row, state, p, whole, s->N % VF_LANES);
    if (kind.terms)
        s->y.data[p] = vf_reduce_add(row.y);
    for (int64_t r = 0; !kind.terms && r < s->ranks; r++)
        ow_floats_row(s->y, r)[p] =
            vf_dot(vf_row(s->stage, 0), vf_row(s->queries, r), vf_count(s->N));
}

OW_INLINE void update_rows_as(variant kind, const state_rows *given) {
    const state_rows s = *given;
    for (int64_t p = 0; p < s.rows; p++)
        update_row(kind, &s, s.state.data + p * s.state.row_stride, p);
}

OW_INLINE void update_rows_of(int terms, const state_rows *s) {
    if (s->state.column_stride != ow_dtype_size(s->state.dtype))
        for (int64_t p = 0; p < s->rows; p++) {
            vf_load_block(s->stage, ow_block_from(s->state, p, 0), 1, s->N);
            update_row((variant){OPW_FLOAT32, terms}, s, (char *)s->stage.data, p);
            vf_store_block(ow_block_from(s->state, p, 0), s->stage, 1, s->N);
        }
    else if (s->state.dtype == OPW_BFLOAT16)
        update_rows_as((variant){OPW_BFLOAT16, terms}, s);
    else if (s->state.dtype == OPW_FLOAT16)
        update_rows_as((variant){OPW_FLOAT16, terms}, s);
    else
        update_rows_as((variant){OPW_FLOAT32, terms}, s);
}

/* ---- selective_state_update ---- */

static ow_block per_row_block(const ow_update_task *task, const ow_field *field) {
    return ow_block_from(ow_field_ranks(field, task->b, task->head), 0, task->first);
}

static vf *load_per_row(const ow_update_task *task, ow_floats to, const ow_field *field) {
    vf_load_block(to, per_row_block(task, field), 1, task->rows);
    return vf_row(to, 0);
}

static void make_step_sizes(const ow_update_task *task) {
    const ow_update *op = task->op;
    const int64_t vectors = vf_count(task->rows);
    vf *dt = load_per_row(task, task->dt, &op->dt);
    if (op->dt_bias.view)
        vf_add_row(dt, load_per_row(task, task->other, &op->dt_bias), vectors);
    if (op->has_softplus)
        vf_softplus_row(dt, dt, vectors);
    vf_multiply_rows(vf_row(task->weights, 0), dt, vf_row(task->x, 0), vectors);
}

/* Mamba-2: one decay for each row. */
static void update_with_row_decays(const ow_update_task *task, ow_block state, ow_block A) {
    vf *decays = vf_row(task->A, 0);
    vf_load_block(task->A, ow_block_transposed(A), 1, task->rows);
    for (int64_t v = 0; v < vf_count(task->rows); v++)
        decays[v] = vf_exp(decays[v] * vf_row(task->dt, 0)[v]);
    const state_rows rows = {
        .state = state,
        .rows = task->rows,
        .N = task->op->N,
        .terms = 1,
        .ranks = 1,
        .decays = {task->A.data, 1},
        .weights = task->weights,
        .keys = task->B,
        .queries = task->C,
        .y = task->y,
        .stage = task->stage,
    };
    update_rows_of(1, &rows);
}

/* The block itself if it is fours of rows of whole f32 vectors, or else such a copy of it. */
static ow_block in_whole_vectors(const ow_update_task *task, ow_block block, ow_floats copy) {
    const int64_t N = task->op->N, spare = ow_round_up(task->rows, 4) - task->rows;
    if (block.dtype == OPW_FLOAT32 && block.column_stride == sizeof(float) && N % VF_LANES == 0 &&
        spare == 0)
        return block;
    vf_load_block(copy, block, task->rows, N);
    vf_clear_rows(ow_floats_from(copy, task->rows), spare);
    return ow_block_of(copy);
}

/* Mamba-1: a decay for each element. Four rows at a time interleave their exponentials, and share
 * the shuffles of their sums. */
static void update_with_own_decays(const ow_update_task *task, ow_block given, ow_block rates) {
    const ow_block state = in_whole_vectors(task, given, task->stage);
    const ow_block A = in_whole_vectors(task, rates, task->A);
    const int64_t rows = task->rows, vectors = vf_count(task->op->N);
    const vf *B = vf_row(task->B, 0), *C = vf_row(task->C, 0);
    const float *weights = task->weights.data, *dt = task->dt.data;
    float *out = task->y.data;
    vf_scale_row(vf_row(task->dt, 0), vf_row(task->dt, 0), OW_LOG2_E, vf_count(rows));
    for (int64_t p = 0; p < rows; p += 4) {
        vf y[4] = {0};
        for (int64_t v = 0; v < vectors; v++) {
            vf decays[4];
            OW_UNROLL
            for (int i = 0; i < 4; i++)
                decays[i] =
                    vf_load(ow_block_from(A, p + i, v * VF_LANES).data, OPW_FLOAT32) * dt[p + i];
            vf_exp2_each(decays, 4);
            OW_UNROLL
            for (int i = 0; i < 4; i++) {
                char *at = ow_block_from(state, p + i, v * VF_LANES).data;
                const vf h = vf_fma(decays[i], vf_load(at, OPW_FLOAT32), B[v] * weights[p + i]);
                vf_store(at, OPW_FLOAT32, h);
                y[i] = vf_fma(h, C[v], y[i]);
            }
        }
        const vf sums = vf_reduce_four(y);
        memcpy(out + p, &sums, 4 * sizeof(float));
    }
    if (state.data != given.data)
        vf_store_block(given, task->stage, rows, task->op->N);
}

static void update(const ow_update_task *task) {
    const ow_update *op = task->op;
    const int64_t row = ow_state_row(op->state_rows, task->b);
    const int64_t group = task->head / (op->H / op->G), vectors = vf_count(task->rows);
    vf *y = vf_row(task->y, 0);
    vf_fill(y, 0, vectors);
    if (row >= 0) {
        const ow_block state = ow_field_tokens(&op->state, row, task->first, 0, task->head);
        const ow_block A = ow_field_tokens(&op->A, 0, task->first, 0, task->head);
        const vf *x = load_per_row(task, task->x, &op->x);
        vf_load_block(task->B, ow_field_ranks(&op->B, task->b, group), 1, op->N);
        vf_load_block(task->C, ow_field_ranks(&op->C, task->b, group), 1, op->N);
        make_step_sizes(task);
        if (op->N && ow_update_decays_vary(op))
            update_with_own_decays(task, state, A);
        else if (op->N)
            update_with_row_decays(task, state, A);
        if (op->D.view)
            vf_add_product(y, load_per_row(task, task->other, &op->D), x, vectors);
        if (op->z.view) {
            vf *z = load_per_row(task, task->other, &op->z);
            vf_silu_row(z, z, vectors);
            vf_multiply_rows(y, y, z, vectors);
        }
    }
    vf_store_block(per_row_block(task, &op->out), task->y, 1, task->rows);
}

/* ---- mamba3_step. The terms are the R ranks of this token, then those of the one before. ---- */

static void weigh_values(const ow_chunk *chunk, int64_t first_term, float weight) {
    expand_values(chunk, chunk->heads);
    for (int64_t r = 0; r < chunk->scan->R; r++)
        vf_scale_row(vf_row(chunk->scaled, first_term + r), vf_row(chunk->v, r), weight,
                     vf_count(chunk->scan->P));
}

static void make_terms(ow_chunk *chunk) {
    const ow_scan *scan = chunk->scan;
    const ow_head *head = chunk->heads;
    const ow_chunk_scalars *s = &chunk->scalar;
    const int64_t row = chunk->segment.sequence;
    load_scalars(chunk, s->a, OW_ADT, head->index, 1);
    load_scalars(chunk, s->dt, OW_DT, head->index, 1);
    load_scalars(chunk, s->trap, OW_TRAP, head->index, 1);
    s->decay[0] = vf_exp(*(vf *)s->a)[0];
    const float lambda = scan->trap_is_lambda ? s->trap[0] : vf_sigmoid(*(vf *)s->trap)[0];
    const float rest = scan->trap_is_lambda ? 1 - lambda : vf_sigmoid(-*(vf *)s->trap)[0];
    load_small_state(chunk->V, &scan->value[OW_FIRST_V], row, head->index, 1, scan->P);
    weigh_values(chunk, scan->R, s->decay[0] * rest * s->dt[0]);
    load_rows(chunk, chunk->V, &scan->value[OW_V], head->index, 1, scan->P);
    weigh_values(chunk, 0, lambda * s->dt[0]);

    load_small_state(ow_floats_from(chunk->k, scan->R), &scan->value[OW_FIRST_K], row, head->index,
                     scan->R, scan->N);
    load_rows(chunk, chunk->Q, &scan->value[OW_Q], chunk->group, scan->R, scan->N);
    load_rows(chunk, chunk->K, &scan->value[OW_K], chunk->group, scan->R, scan->N);
    load_turns(scan, head, row);
    make_angles(chunk, head, vf_row(head->turns, 0), vf_row(head->turns, 0));
    rotate_rows(chunk, chunk->q, chunk->Q, head->parameter[OW_Q_BIAS]);
    rotate_rows(chunk, chunk->k, chunk->K, head->parameter[OW_K_BIAS]);
}

static void mamba3(ow_chunk *chunk) {
    const ow_scan *scan = chunk->scan;
    ow_head *head = chunk->heads;
    const int64_t row = chunk->segment.sequence;
    set_chunk(chunk, 0, 1);
    vf_clear_rows(chunk->y, scan->R);
    if (row < 0) {
        store_rows(chunk, &scan->value[OW_OUT], chunk->y, head->index,
                   ow_scan_has(scan, OW_MIMO_OUT) ? 1 : scan->R, scan->P);
        return;
    }
    load_parameters(scan, head);
    make_terms(chunk);
    const state_rows rows = {
        .state = ow_field_tokens(&scan->value[OW_FIRST_STATE], row, 0, 0, head->index),
        .rows = scan->P,
        .N = scan->N,
        .terms = 2 * scan->R,
        .ranks = scan->R,
        .decays = as_row(chunk->scalar.decay),
        .weights = chunk->scaled,
        .keys = chunk->k,
        .queries = chunk->q,
        .y = chunk->y,
        .stage = chunk->Q, /* no longer needed */
    };
    if (scan->R == 1)
        update_rows_of(2, &rows);
    else
        update_rows_of(0, &rows);
    store_output(chunk, head);
    store_turns(scan, &scan->value[OW_LAST_ANGLE], head, row);
    store_small_state(&scan->value[OW_LAST_K], chunk->k, row, head->index, scan->R, scan->N);
    store_small_state(&scan->value[OW_LAST_V], chunk->V, row, head->index, 1, scan->P);
}

/* ---- mamba3_rotate ---- */

static void advance_angles(const ow_rotate_task *task) {
    const ow_rotate *op = task->op;
    const int64_t b = task->b, head = task->head;
    vf *theta = vf_row(task->theta, 0), *cos = vf_row(task->cos, 0), *sin = vf_row(task->sin, 0);
    const float dt = ow_load_f32(ow_field_at(&op->dt, b, 0, 0, head), op->dt.view->dtype);
    const vf *rates = cos;
    vf_load_block(task->cos, ow_field_ranks(&op->rates, b, head), 1, op->pairs);
    vf_load_block(task->theta, ow_field_ranks(&op->last_theta, b, head), 1, op->pairs);
    for (int64_t i = 0; i < vf_count(op->pairs); i++)
        theta[i] = vf_fma(vf_tanh(rates[i]), vf_splat(dt * (float)OW_PI), theta[i]);
    vf_store_block(ow_field_ranks(&op->theta, b, head), task->theta, 1, op->pairs);
    /* theta grows without bound, so it is reduced to a turn in double. */
    for (int64_t n = 0; n < op->pairs; n++) {
        const double turns = task->theta.data[n] * (1 / (2 * OW_PI));
        task->theta.data[n] = (float)(turns - rint(turns));
    }
    for (int64_t i = 0; i < vf_count(op->pairs); i++) {
        const vf_angle angle = vf_angle_of(theta[i]);
        cos[i] = angle.cos;
        sin[i] = op->is_conjugate ? -angle.sin : angle.sin;
    }
}

static void rotate_ranks(const ow_rotate_task *task, const ow_rotated *x) {
    const ow_rotate *op = task->op;
    const pairing pairs = {op->pairs, op->is_pairwise ? 0 : op->N / 2};
    const vf *cos = vf_row(task->cos, 0), *sin = vf_row(task->sin, 0);
    float *row = task->row.data;
    for (int64_t r = 0; r < op->R; r++) {
        vf_load_block(task->row, ow_field_tokens(&x->in, task->b, 0, r, task->head), 1, op->N);
        if (x->bias.view) {
            vf_load_block(task->bias, ow_field_tokens(&x->bias, 0, 0, r, task->head), 1, op->N);
            vf_add_row((vf *)row, vf_row(task->bias, 0), vf_count(op->N));
        }
        for (int64_t n = 0, i = 0; n < pairs.count; n += VF_LANES, i++)
            store_pairs(pairs, row, n, rotated(load_pairs(pairs, row, n), cos[i], sin[i]));
        vf_store_block(ow_field_tokens(&x->out, task->b, 0, r, task->head), task->row, 1, op->N);
    }
}

static void rotate(const ow_rotate_task *task) {
    advance_angles(task);
    rotate_ranks(task, &task->op->q);
    rotate_ranks(task, &task->op->k);
}

const ow_step_kernels OW_SIMD_NAME(ow_step) = {update, mamba3, rotate};
