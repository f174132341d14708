#include "ops/mamba/step/kernel.h"

#include "ops/mamba/scan/chunk.h"

/* ---- The rows of a state ---- */

/* state[p] = decays[p] * state[p] + the sum over j of weights[j, p] * keys[j]
 * y[r, p] = state[p] . queries[r], before the state is rounded */
typedef struct state_rows {
    ow_block state;
    int64_t rows, N, terms, ranks;
    ow_floats decays; /* a row for each of the state's, or with stride 1 a number */
    ow_floats weights, keys, queries, y, stage;
} state_rows;

/* What a kernel is specialised for. Only `terms` = 0, for any number, has further ranks. */
typedef struct form {
    opw_dtype dtype;
    int terms;
    bool decays_vary;
} form;

typedef struct row_sums {
    vf decay, weights[2], y;
} row_sums;

OW_INLINE void update_vector(form f, const state_rows *s, row_sums *row, char *state, int64_t p,
                             int64_t v, int64_t count) {
    char *at = state + v * VF_LANES * ow_dtype_size(f.dtype);
    vf value =
        vf_load_upto(at, f.dtype, count) * (f.decays_vary ? vf_row(s->decays, p)[v] : row->decay);
    for (int64_t j = 0; j < (f.terms ? f.terms : s->terms); j++)
        value = vf_fma(f.terms ? row->weights[j] : vf_splat(ow_floats_row(s->weights, j)[p]),
                       vf_row(s->keys, j)[v], value);
    vf_store_upto(at, f.dtype, value, count);
    if (!f.terms)
        vf_row(s->stage, 0)[v] = value;
    else
        row->y = vf_fma(value, vf_row(s->queries, 0)[v], row->y);
}

OW_INLINE void update_row(form f, const state_rows *s, char *state, int64_t p) {
    const int64_t size = ow_dtype_size(f.dtype), whole = s->N / VF_LANES;
    row_sums row = {.decay = vf_splat(*ow_floats_row(s->decays, p)), .y = vf_splat(0)};
    for (int j = 0; j < f.terms; j++)
        row.weights[j] = vf_splat(ow_floats_row(s->weights, j)[p]);
    ow_prefetch_run((uintptr_t)state + OW_FAR_LEAD, s->N * size);
    for (int64_t v = 0; v < whole; v++)
        update_vector(f, s, &row, state, p, v, VF_LANES);
    if (s->N % VF_LANES)
        update_vector(f, s, &row, state, p, whole, s->N % VF_LANES);
    if (f.terms)
        s->y.data[p] = vf_reduce_add(row.y);
    for (int64_t r = 0; !f.terms && r < s->ranks; r++)
        ow_floats_row(s->y, r)[p] =
            vf_dot(vf_row(s->stage, 0), vf_row(s->queries, r), vf_count(s->N));
}

OW_INLINE void update_rows_as(form f, const state_rows *given) {
    const state_rows s = *given;
    for (int64_t p = 0; p < s.rows; p++)
        update_row(f, &s, s.state.data + p * s.state.row_stride, p);
}

OW_INLINE void update_rows_of(int terms, bool decays_vary, const state_rows *s) {
    if (s->state.column_stride != ow_dtype_size(s->state.dtype))
        for (int64_t p = 0; p < s->rows; p++) {
            vf_load_block(s->stage, ow_block_from(s->state, p, 0), 1, s->N);
            update_row((form){OPW_FLOAT32, terms, decays_vary}, s, (char *)s->stage.data, p);
            vf_store_block(ow_block_from(s->state, p, 0), s->stage, 1, s->N);
        }
    else if (s->state.dtype == OPW_BFLOAT16)
        update_rows_as((form){OPW_BFLOAT16, terms, decays_vary}, s);
    else if (s->state.dtype == OPW_FLOAT16)
        update_rows_as((form){OPW_FLOAT16, terms, decays_vary}, s);
    else
        update_rows_as((form){OPW_FLOAT32, terms, decays_vary}, s);
}

/* ---- selective_state_update ---- */

static ow_block numbers_of(const ow_update_work *work, const ow_field *field) {
    return ow_block_from(ow_field_ranks(field, work->b, work->head), 0, work->first);
}

static vf *load_per_row(const ow_update_work *work, ow_floats to, const ow_field *field) {
    vf_load_block(to, numbers_of(work, field), 1, work->rows);
    return vf_row(to, 0);
}

/* Leaves Delta * x in `dt`. */
static ow_floats make_decays(const ow_update_work *work, const vf *x) {
    const ow_update *op = work->op;
    const int64_t vectors = vf_count(work->rows);
    const ow_block A = ow_field_tokens(&op->A, 0, work->first, 0, work->head);
    vf *dt = load_per_row(work, work->dt, &op->dt);
    if (op->dt_bias.view)
        vf_add_row(dt, load_per_row(work, work->other, &op->dt_bias), vectors);
    for (int64_t v = 0; op->has_softplus && v < vectors; v++)
        dt[v] = vf_softplus(dt[v]);
    if (ow_update_decays_vary(op)) {
        vf_load_block(work->decays, A, work->rows, op->N);
        for (int64_t p = 0; p < work->rows; p++)
            for (int64_t v = 0; v < vf_count(op->N); v++)
                vf_row(work->decays, p)[v] = vf_exp(vf_row(work->decays, p)[v] * work->dt.data[p]);
    } else if (op->N) {
        vf_load_block(work->decays, ow_block_transposed(A), 1, work->rows);
        for (int64_t v = 0; v < vectors; v++)
            vf_row(work->decays, 0)[v] = vf_exp(vf_row(work->decays, 0)[v] * dt[v]);
    }
    vf_multiply_rows(dt, dt, x, vectors);
    return (ow_floats){work->decays.data, ow_update_decays_vary(op) ? work->decays.stride : 1};
}

static void update(const ow_update_work *work) {
    const ow_update *op = work->op;
    const int64_t row = op->state_rows ? ow_view_index(op->state_rows, work->b) : work->b;
    const int64_t group = work->head / (op->H / op->G), vectors = vf_count(work->rows);
    vf *y = vf_row(work->y, 0);
    vf_fill(y, 0, vectors);
    if (row >= 0) {
        const vf *x = load_per_row(work, work->x, &op->x);
        vf_load_block(work->B, ow_field_ranks(&op->B, work->b, group), 1, op->N);
        vf_load_block(work->C, ow_field_ranks(&op->C, work->b, group), 1, op->N);
        const state_rows rows = {
            .state = ow_field_tokens(&op->state, row, work->first, 0, work->head),
            .rows = work->rows,
            .N = op->N,
            .terms = 1,
            .ranks = 1,
            .decays = make_decays(work, x),
            .weights = work->dt,
            .keys = work->B,
            .queries = work->C,
            .y = work->y,
            .stage = work->stage,
        };
        if (op->N && ow_update_decays_vary(op))
            update_rows_of(1, true, &rows);
        else if (op->N)
            update_rows_of(1, false, &rows);
        if (op->D.view)
            vf_add_product(y, load_per_row(work, work->other, &op->D), x, vectors);
        const vf *z = op->z.view ? load_per_row(work, work->other, &op->z) : NULL;
        for (int64_t v = 0; z && v < vectors; v++)
            y[v] *= vf_silu(z[v]);
    }
    vf_store_block(numbers_of(work, &op->out), work->y, 1, work->rows);
}

/* ---- mamba3_step. The terms are the R ranks of this token, then those of the one before. ---- */

static void weigh_values(const ow_scan_work *work, int64_t first_term, float weight) {
    spread_values(work, work->head);
    for (int64_t r = 0; r < work->scan->R; r++)
        vf_scale_row(vf_row(work->scaled, first_term + r), vf_row(work->v, r), weight,
                     vf_count(work->scan->P));
}

static void make_terms(ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    const ow_scan_head *head = work->head;
    const ow_chunk_numbers *n = &work->number;
    const int64_t row = work->span.sequence;
    load_numbers(work, n->a, OW_ADT, head->index, 1);
    load_numbers(work, n->dt, OW_DT, head->index, 1);
    load_numbers(work, n->trap, OW_TRAP, head->index, 1);
    n->decay[0] = vf_exp(*(vf *)n->a)[0];
    load_small_state(work->V, &scan->value[OW_FIRST_V], row, head->index, 1, scan->P);
    weigh_values(work, scan->R, n->decay[0] * vf_sigmoid(-*(vf *)n->trap)[0] * n->dt[0]);
    load_rows(work, work->V, &scan->value[OW_V], head->index, 1, scan->P);
    weigh_values(work, 0, vf_sigmoid(*(vf *)n->trap)[0] * n->dt[0]);

    load_small_state(ow_floats_from(work->k, scan->R), &scan->value[OW_FIRST_K], row, head->index,
                     scan->R, scan->N);
    load_rows(work, work->Q, &scan->value[OW_Q], work->group, scan->R, scan->N);
    load_rows(work, work->K, &scan->value[OW_K], work->group, scan->R, scan->N);
    load_turns(scan, head, row);
    make_angles(work, head, vf_row(head->turns, 0), vf_row(head->turns, 0));
    turn_rows(work, work->q, work->Q, head->parameter[OW_Q_BIAS]);
    turn_rows(work, work->k, work->K, head->parameter[OW_K_BIAS]);
}

static void mamba3(ow_scan_work *work) {
    const ow_scan *scan = work->scan;
    ow_scan_head *head = work->head;
    const int64_t row = work->span.sequence;
    set_chunk(work, 0, 1);
    vf_clear_rows(work->y, scan->R);
    if (row < 0) {
        store_rows(work, &scan->value[OW_OUT], work->y, head->index,
                   ow_scan_has(scan, OW_MIMO_OUT) ? 1 : scan->R, scan->P);
        return;
    }
    load_parameters(scan, head);
    make_terms(work);
    const state_rows rows = {
        .state = ow_field_tokens(&scan->value[OW_FIRST_STATE], row, 0, 0, head->index),
        .rows = scan->P,
        .N = scan->N,
        .terms = 2 * scan->R,
        .ranks = scan->R,
        .decays = as_row(work->number.decay),
        .weights = work->scaled,
        .keys = work->k,
        .queries = work->q,
        .y = work->y,
        .stage = work->Q, /* done with */
    };
    if (scan->R == 1)
        update_rows_of(2, false, &rows);
    else
        update_rows_of(0, false, &rows);
    store_output(work, head);
    store_turns(scan, &scan->value[OW_LAST_ANGLE], head, row);
    store_small_state(&scan->value[OW_LAST_K], work->k, row, head->index, scan->R, scan->N);
    store_small_state(&scan->value[OW_LAST_V], work->V, row, head->index, 1, scan->P);
}

const ow_step_kernels OW_SIMD_NAME(ow_step) = {update, mamba3};
