/* From the tensors to a task's chunk, for a *.simd.c file. */
#ifndef OW_OPS_DELTA_INPUTS_H
#define OW_OPS_DELTA_INPUTS_H

#include "gemm/float/small.h"
#include "ops/delta/kernel.h"
#include "simd/convert.h"
#include "simd/rows.h"

enum { LINE_VECTORS = OW_LINE_FLOATS / VF_LANES };

/* The rows of a matrix of pairs that belong to the keys, or to the queries. */
OW_INLINE ow_floats half_of(ow_floats pairs, int half) {
    return (ow_floats){ow_floats_row(pairs, half), OW_PAIR * pairs.stride};
}

OW_INLINE vf gate_at(ow_delta_gate gate, int64_t token, int64_t vector) {
    return vf_row(gate.rows, token)[vector * gate.step];
}

/* sums[r] = a[r] . b[r]. It fills up with zeros to a multiple of four rows. */
static void dot_rows(float *sums, ow_floats a, ow_floats b, int64_t rows, int64_t columns) {
    for (int64_t first = 0; first < rows; first += 4) {
        const vf *left[4], *right[4];
        vf sum[4];
        OW_UNROLL
        for (int r = 0; r < 4; r++) {
            left[r] = vf_row(a, ow_min(first + r, rows - 1));
            right[r] = vf_row(b, ow_min(first + r, rows - 1));
            sum[r] = vf_splat(0);
        }
        for (int64_t c = 0; c < vf_count(columns); c++) {
            OW_UNROLL
            for (int r = 0; r < 4; r++)
                sum[r] = vf_accumulate(sum[r], left[r][c], right[r][c]);
        }
        const vf four = vf_select(vmask_below(rows - first), vf_reduce_four(sum), vf_splat(0));
        memcpy(sums + first, &four, 4 * sizeof(float));
    }
}

/* By whole cache lines, which halves the loop's own instructions on AVX2. */
OW_INLINE void scale_row(vf *row, int64_t columns, float factor) {
    for (; columns > 0; columns -= OW_LINE_FLOATS, row += LINE_VECTORS) {
        OW_UNROLL
        for (int c = 0; c < LINE_VECTORS; c++)
            row[c] *= factor;
    }
}

/* ---- Where things lie ---- */

/* The task's sequence, within its row of the batch. */
typedef struct token_range {
    int64_t first, end;
} token_range;

static inline token_range tokens_of(const ow_delta_task *task) {
    const ow_sequences *all = &task->op->sequences;
    const int64_t first = all->cu_seqlens ? ow_sequence_start(all, task->sequence) : 0;
    return (token_range){first, first + ow_sequence_length(all, task->sequence)};
}

/* A row for each token from `token` on. A tensor with fewer heads than v is shared by a group. */
static inline ow_block block_at(const ow_delta_task *task, const ow_view *view, int64_t token) {
    const ow_delta *op = task->op;
    const int64_t row = op->sequences.cu_seqlens ? 0 : task->sequence;
    const int64_t head = view->shape[2] == op->HV ? task->head : task->head / (op->HV / op->H);
    return (ow_block){view->data + row * view->stride[0] + token * view->stride[1] +
                          head * view->stride[2],
                      view->dtype, view->stride[1], view->rank == 4 ? view->stride[3] : 0};
}

/* The chunk of a tensor like v. */
static inline ow_block columns_of(const ow_delta_task *task, const ow_view *view) {
    return ow_block_from(block_at(task, view, task->token), 0, task->column);
}

static inline ow_block state_of(const ow_delta_task *task, const ow_view *states) {
    const ow_block stored = ow_delta_stored_state(
        states, ow_state_row(task->op->state_rows, task->sequence), task->head);
    return ow_block_from(task->op->is_v_first ? ow_block_transposed(stored) : stored, 0,
                         task->column);
}

/* An absent state is zero. */
static inline void load_state(const ow_delta_task *task, ow_floats to, const ow_view *states) {
    if (states)
        vf_load_block(to, state_of(task, states), task->op->K, task->columns);
    for (int64_t c = 0; !states && c < task->op->K; c++)
        vf_fill(vf_row(to, c), 0, vf_count(task->columns));
}

/* ---- Gates ---- */

/* The chunk of g or beta. With a value for each head it is one row, with the tokens along it. */
typedef struct gate_block {
    ow_block block;
    int64_t rows, columns;
} gate_block;

static inline gate_block gate_block_of(const ow_delta_task *task, const ow_view *gate,
                                       int64_t column, int64_t columns) {
    const ow_block block = block_at(task, gate, task->token);
    return ow_delta_has_channels(gate)
               ? (gate_block){ow_block_from(block, 0, column), task->tokens, columns}
               : (gate_block){ow_block_transposed(block), 1, task->tokens};
}

static inline gate_block load_gate(const ow_delta_task *task, ow_floats to, const ow_view *gate,
                                   int64_t column, int64_t columns) {
    const gate_block from = gate_block_of(task, gate, column, columns);
    vf_load_block(to, from.block, from.rows, from.columns);
    return from;
}

/* Once for each task. */
static inline void load_gate_parameters(ow_delta_task *task) {
    const ow_delta *op = task->op;
    const ow_view *bias = op->value.dt_bias;
    if (!op->fuses_gate)
        return;
    task->rate = expf(ow_element_f32(op->value.A_log, task->head));
    if (bias && ow_delta_has_channels(op->value.g) && op->K > 0)
        vf_load_block(task->bias,
                      (ow_block){ow_view_element(bias, task->head * op->K), bias->dtype, 0,
                                 ow_view_column_stride(bias)},
                      1, op->K);
    else
        vf_fill(vf_row(task->bias, 0), bias && bias->numel ? ow_element_f32(bias, task->head) : 0,
                vf_count(ow_max(op->K, OW_DELTA_CHUNK)));
}

/* The logarithm of a decay, from x = g + dt_bias. */
OW_INLINE vf fused_gate(const ow_delta_task *task, vf x) {
    const float bound = (float)task->op->lower_bound;
    return bound != 0 ? bound * vf_sigmoid(task->rate * x) : -task->rate * vf_softplus(x);
}

OW_INLINE void exponentiate(vf *row, int64_t vectors) {
    int64_t c = 0;
    for (; c + VF_CHAINS <= vectors; c += VF_CHAINS) {
        vf some[VF_CHAINS];
        memcpy(some, row + c, sizeof some);
        vf_exp_each(some, VF_CHAINS);
        memcpy(row + c, some, sizeof some);
    }
    for (; c < vectors; c++)
        row[c] = vf_exp(row[c]);
}

/* Loads the logarithms of decays. */
static inline gate_block load_logs(const ow_delta_task *task, ow_floats to, const ow_view *g) {
    const gate_block logs = load_gate(task, to, g, 0, task->op->K);
    const vf *bias = vf_row(task->bias, 0);
    for (int64_t i = 0; task->op->fuses_gate && g == task->op->value.g && i < logs.rows; i++)
        for (int64_t c = 0; c < vf_count(logs.columns); c++)
            vf_row(to, i)[c] = fused_gate(task, vf_row(to, i)[c] + bias[c]);
    return logs;
}

/* G[l] multiplies the state again and again, so it is one exponential of a sum: the roundings of
 * a product would add up over a long memory. */
static void load_decays(const ow_delta_task *task) {
    const ow_delta *op = task->op;
    const bool is_per_key = ow_delta_has_channels(op->value.g);
    const ow_view *per_key = is_per_key ? op->value.g : op->gk;
    const ow_view *per_head = is_per_key ? NULL : op->value.g;
    const int64_t vectors = vf_count(op->K);
    vf *const total = vf_row(task->chunk_decay, 0);
    float *const scalars = task->given.data, sum = 0;
    if (per_head)
        load_logs(task, task->given, per_head);
    else
        vf_fill((vf *)scalars, 0, vf_count(task->tokens));
    for (int64_t i = 0; i < task->tokens; i++)
        sum += scalars[i];
    if (!per_key) {
        exponentiate((vf *)scalars, vf_count(task->tokens));
        for (int64_t i = 0; i < task->tokens; i++)
            *vf_row(task->decays.rows, i) = vf_splat(scalars[i]);
        vf_fill(total, vf_exp(vf_splat(sum))[0], vectors);
        return;
    }
    load_logs(task, task->decays.rows, per_key);
    vf_fill(total, sum, vectors);
    for (int64_t i = 0; i < task->tokens; i++) {
        vf *row = vf_row(task->decays.rows, i);
        const float scalar = scalars[i];
        for (int64_t c = 0; c < vectors; c++) {
            total[c] += row[c];
            row[c] += scalar;
        }
        exponentiate(row, vectors);
    }
    exponentiate(total, vectors);
}

static void load_beta(const ow_delta_task *task) {
    const ow_view *beta = task->op->value.beta;
    const bool is_per_value = ow_delta_has_channels(beta);
    const ow_floats to = is_per_value ? task->beta.rows : task->given;
    gate_block given = {.rows = 1, .columns = task->tokens};
    if (beta)
        given = load_gate(task, to, beta, task->column, task->columns);
    else
        vf_fill(vf_row(to, 0), 1, vf_count(task->tokens));
    const float range = (float)task->op->beta_range;
    for (int64_t i = 0; range != 0 && i < given.rows; i++)
        for (int64_t c = 0; c < vf_count(given.columns); c++)
            vf_row(to, i)[c] = range * vf_sigmoid(vf_row(to, i)[c]);
    for (int64_t i = 0; !is_per_value && i < task->tokens; i++)
        *vf_row(task->beta.rows, i) = vf_splat(to.data[i]);
}

/* ---- Keys and queries ---- */

/* In float64, for a row whose squares overflow float32. */
static float factor_of_large_row(const float *row, int64_t count) {
    double squares = 0;
    for (int64_t c = 0; c < count; c++)
        squares += (double)row[c] * (double)row[c];
    return (float)(1 / sqrt(squares));
}

static void load_keys(const ow_delta_task *task) {
    const ow_delta *op = task->op;
    const int64_t rows = OW_PAIR * task->tokens;
    vf_load_block(half_of(task->keys, OW_KEY), block_at(task, op->value.k, task->token),
                  task->tokens, op->K);
    vf_load_block(half_of(task->keys, OW_QUERY), block_at(task, op->value.q, task->token),
                  task->tokens, op->K);
    if (!op->normalises)
        return;
    float *const factors = task->norm_factors;
    dot_rows(factors, task->keys, task->keys, rows, op->K);
    for (int64_t r = 0; r < rows; r++)
        factors[r] = isinf(factors[r]) ? factor_of_large_row(ow_floats_row(task->keys, r), op->K)
                                       : 1 / sqrtf(factors[r] + (float)OW_DELTA_NORM_EPS);
    for (int64_t r = 0; r < rows; r++)
        scale_row(vf_row(task->keys, r), op->K, factors[r]);
}

static inline void load_values(const ow_delta_task *task) {
    vf_load_block(task->values, columns_of(task, task->op->value.v), task->tokens, task->columns);
}

/* All but the values. */
static inline void load_chunk(const ow_delta_task *task) {
    load_keys(task);
    load_decays(task);
    load_beta(task);
}

/* ---- Prefetching. A head's rows are short and far apart, so the hardware does not. ---- */

/* For a chunk with so many products of its tokens and the state. Each tile issues at least once.
 * With vectors under 16 lanes, a tile whose depth is the tokens is so small that a chunk issues up
 * to twice as often. */
static inline void start_queue(const ow_delta_task *task, ow_prefetch_queue *queue, int products) {
    const int64_t macs = products * task->tokens * task->op->K * task->columns;
    ow_prefetch_queue_init(queue, (VF_LANES < 16 ? 2 : 1) * macs / OW_SMALL_MACS_PER_ISSUE);
}

static inline void queue_values(const ow_delta_task *task, ow_prefetch_queue *queue,
                                const ow_view *view, token_range tokens) {
    if (view && tokens.first < tokens.end)
        ow_prefetch_queue_add(queue,
                              ow_block_from(block_at(task, view, tokens.first), 0, task->column),
                              tokens.end - tokens.first, task->columns);
}

/* Also g and beta, whatever their shape. */
static inline void queue_keys(const ow_delta_task *task, ow_prefetch_queue *queue,
                              const ow_view *view, token_range tokens) {
    if (!view || tokens.first >= tokens.end)
        return;
    ow_block block = block_at(task, view, tokens.first);
    if (view->rank == 3)
        block.column_stride = ow_dtype_size(view->dtype);
    ow_prefetch_queue_add(queue, block, tokens.end - tokens.first,
                          view->rank == 3 ? 1 : view->shape[3]);
}

/* What load_chunk reads. */
static inline void queue_chunk(const ow_delta_task *task, ow_prefetch_queue *queue,
                               token_range tokens) {
    const ow_delta_tensors *in = &task->op->value;
    const ow_view *const views[] = {in->beta, in->g, in->q, in->k};
    for (int i = 0; i < OW_COUNT(views); i++)
        queue_keys(task, queue, views[i], tokens);
}

#endif
