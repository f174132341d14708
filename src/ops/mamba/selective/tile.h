/* What both directions of the Mamba-1 scan do with a tile: load it, and run its recurrence. */
#ifndef OW_OPS_MAMBA_SELECTIVE_TILE_H
#define OW_OPS_MAMBA_SELECTIVE_TILE_H

#include "gemm/prefetch.h"
#include "ops/mamba/discretize.h"
#include "ops/mamba/selective/kernel.h"
#include "sequence/packed.h"

/* A strip is WIDE vectors. The inner loops keep DEEP rows of its state, which are VF_CHAINS
 * consecutive vectors, in registers. */
enum { WIDE = OW_SELECTIVE_STRIP / VF_LANES, DEEP = VF_CHAINS / WIDE };
static_assert(DEEP * WIDE == VF_CHAINS && OW_SELECTIVE_ROWS % DEEP == 0, "rows must fill chains");

typedef struct strip {
    int64_t index; /* in its block */
    int64_t first, channels;
} strip;

typedef struct chunk {
    int64_t index, first, tokens;
    uint64_t starts; /* a bit for each token that begins a sequence */
} chunk;

typedef struct tile {
    const ow_selective_task *task;
    strip strip;
    chunk chunk;
    ow_prefetch_queue *next; /* the tensors of the next tile */
} tile;

/* ---- Places ---- */

static strip strip_at(const ow_selective_task *task, int64_t index) {
    const ow_selective_tiling *tiling = &task->job->tiling;
    const int64_t band = (task->first_strip + index) / tiling->band_strips;
    const int64_t first = (task->first_strip + index) % tiling->band_strips * OW_SELECTIVE_STRIP;
    return (strip){index, band * tiling->band_channels + first,
                   ow_min(OW_SELECTIVE_STRIP, tiling->band_channels - first)};
}

static chunk chunk_at(const ow_selective_task *task, int64_t index) {
    const int64_t first = index * OW_SELECTIVE_CHUNK;
    return (chunk){index, first, ow_min(OW_SELECTIVE_CHUNK, task->job->op.L - first), 0};
}

static ow_floats constant_of(const ow_selective_task *task, strip s, ow_constant which) {
    const int64_t *rows = task->job->tiling.constant_row;
    return ow_floats_from(task->constants, s.index * rows[OW_CONSTANTS] + rows[which]);
}

static ow_floats state_of(const ow_selective_task *task, strip s) {
    return ow_floats_from(task->states, s.index * task->job->tiling.state_rows);
}

static ow_block block_of(const ow_selective_task *task, const ow_field *field, strip s,
                         int64_t first_row) {
    return ow_block_from(ow_field_tokens(field, task->b, first_row, 0, 0), 0, s.first);
}

/* ---- Loads and stores. A strip's missing channels, and an absent tensor, are zeros. ---- */

static vf *load_tile(const tile *it, ow_floats to, const ow_field *field) {
    if (it->strip.channels < OW_SELECTIVE_STRIP)
        vf_clear_rows(to, it->chunk.tokens);
    vf_load_block(to, block_of(it->task, field, it->strip, it->chunk.first), it->chunk.tokens,
                  it->strip.channels);
    return vf_row(to, 0);
}

static void store_tile(const tile *it, const ow_field *field, ow_floats from) {
    if (field->view)
        vf_store_block(block_of(it->task, field, it->strip, it->chunk.first), from,
                       it->chunk.tokens, it->strip.channels);
}

static void load_state(const ow_selective_task *task, strip s, const ow_field *field) {
    vf_clear_rows(state_of(task, s), task->job->tiling.state_rows);
    if (field->view)
        vf_load_block(state_of(task, s), block_of(task, field, s, 0), task->job->op.N, s.channels);
}

static void store_state(const ow_selective_task *task, strip s, const ow_field *field) {
    if (field->view)
        vf_store_block(block_of(task, field, s, 0), state_of(task, s), task->job->op.N, s.channels);
}

static int64_t rows_of_constant(const ow_selective *op, ow_constant which) {
    return which >= OW_CONSTANT_D ? 1 : op->N;
}

static void load_constants(const ow_selective_task *task, strip s) {
    const ow_selective *op = &task->job->op;
    vf_clear_rows(constant_of(task, s, 0), task->job->tiling.constant_row[OW_CONSTANTS]);
    for (ow_constant which = 0; which < OW_CONSTANTS; which++)
        if (op->constant[which].value.view)
            vf_load_block(constant_of(task, s, which),
                          block_of(task, &op->constant[which].value, s, 0),
                          rows_of_constant(op, which), s.channels);
    vf *A = vf_row(constant_of(task, s, OW_CONSTANT_A), 0);
    vf_scale_row(A, A, OW_LOG2_E, op->N * WIDE);
}

/* Loads the B and C that the block's channels share, and finds where sequences begin. */
static chunk load_chunk(const ow_selective_task *task, int64_t index) {
    const ow_selective *op = &task->job->op;
    chunk c = chunk_at(task, index);
    for (int which = 0; which < OW_KEYS; which++) {
        const ow_field *keys = &op->keys[which].value;
        const int64_t group = strip_at(task, 0).first / (op->dim / op->groups[which]);
        if (keys->view)
            vf_load_block(task->keys[which], ow_field_tokens(keys, task->b, c.first, 0, group),
                          c.tokens, op->N);
    }
    for (int64_t t = 0; op->seq_idx && t < c.tokens; t++)
        c.starts |= (uint64_t)(ow_sequence_id(op->seq_idx, task->b, c.first + t) !=
                               ow_sequence_id(op->seq_idx, task->b, c.first + t - 1))
                    << t;
    return c;
}

/* Makes Delta and Delta * u, and softplus's slope if `slopes` is given. */
static void load_steps(const tile *it, vf *slopes) {
    const ow_selective_task *task = it->task;
    const ow_selective *op = &task->job->op;
    const int64_t vectors = it->chunk.tokens * WIDE;
    const vf *bias = vf_row(constant_of(task, it->strip, OW_CONSTANT_BIAS), 0);
    vf *dt = load_tile(it, task->dt, &op->delta.value);
    for (int64_t t = 0; t < it->chunk.tokens; t++)
        vf_add_row(dt + t * WIDE, bias, WIDE);
    if (op->has_softplus && slopes)
        vf_sigmoid_row(slopes, dt, vectors);
    if (op->has_softplus)
        vf_softplus_row(dt, dt, vectors);
    vf_multiply_rows(vf_row(task->x, 0), dt, load_tile(it, task->u, &op->u.value), vectors);
}

/* to = D * from, or zero without D. */
static void skip(const tile *it, ow_floats to, ow_floats from) {
    const vf *D = vf_row(constant_of(it->task, it->strip, OW_CONSTANT_D), 0);
    for (int64_t t = 0; t < it->chunk.tokens; t++)
        vf_multiply_rows(vf_row(to, t), vf_row(from, t), D, WIDE);
}

/* Has the tile's decays prefetch `fields`, which end in NULL, for the tile that follows it when the
 * chunks go in `direction`. */
static void queue_next(const tile *it, const ow_field *const *fields, int direction) {
    const ow_selective_task *task = it->task;
    const bool is_last = it->strip.index + 1 == task->strips;
    const int64_t index = it->chunk.index + (is_last ? direction : 0);
    ow_prefetch_queue_init(it->next, it->chunk.tokens * ow_ceil_div(task->job->op.N, DEEP));
    if (index < 0 || index == task->job->tiling.chunks)
        return;
    const strip s = strip_at(task, is_last ? 0 : it->strip.index + 1);
    const chunk c = chunk_at(task, index);
    for (; *fields; fields++)
        if ((*fields)->view)
            ow_prefetch_queue_add(it->next, block_of(task, *fields, s, c.first), c.tokens,
                                  s.channels);
}

/* ---- The recurrence of rows [n, n + DEEP) of the state ---- */

/* The B or C of those rows. */
typedef struct keys {
    const vf *constants; /* for each chain; NULL if they vary with the token */
    ow_floats tokens;
} keys;

/* The inner loops have a build without the branches for constant keys. */
static bool has_constant_keys(const tile *it) {
    const ow_operand *constant = it->task->job->op.constant;
    return constant[OW_CONSTANT_B].value.view || constant[OW_CONSTANT_C].value.view;
}

OW_INLINE keys keys_of(bool may_be_constant, const tile *it, ow_constant which, int64_t n) {
    const ow_floats tokens = it->task->keys[which];
    const bool is_constant = may_be_constant && it->task->job->op.constant[which].value.view;
    return (keys){is_constant ? vf_row(constant_of(it->task, it->strip, which), n) : NULL,
                  {tokens.data + n, tokens.stride}};
}

OW_INLINE vf key_at(keys k, int64_t t, int chain) {
    return k.constants ? k.constants[chain] : vf_splat(ow_floats_row(k.tokens, t)[chain / WIDE]);
}

static void make_decays(const tile *it, int64_t n) {
    const vf *A = vf_row(constant_of(it->task, it->strip, OW_CONSTANT_A), n);
    const vf *dt = vf_row(it->task->dt, 0);
    vf *decays = vf_row(it->task->decays, 0);
    ow_prefetch_queue *next = it->next;
    for (int64_t left = it->chunk.tokens; left > 0; left--, dt += WIDE, decays += VF_CHAINS) {
        vf powers[VF_CHAINS];
        ow_prefetch_queue_issue(next);
        OW_UNROLL
        for (int i = 0; i < VF_CHAINS; i++)
            powers[i] = A[i] * dt[i % WIDE];
        vf_exp2_each(powers, VF_CHAINS);
        OW_UNROLL
        for (int i = 0; i < VF_CHAINS; i++)
            decays[i] = powers[i];
    }
}

/* Takes h, which is VF_CHAINS vectors, through token t. Leaves the one before in `history`, if that
 * is given. */
OW_INLINE void step(vf *h, vf *history, uint64_t starts, const vf *decays, keys B, const vf *x,
                    int64_t t) {
    if (__builtin_expect((starts >> t & 1) != 0, 0)) {
        OW_UNROLL
        for (int i = 0; i < VF_CHAINS; i++)
            h[i] = vf_splat(0);
    }
    OW_UNROLL
    for (int i = 0; i < VF_CHAINS; i++) {
        if (history)
            history[t * VF_CHAINS + i] = h[i];
        h[i] = vf_fma(decays[t * VF_CHAINS + i], h[i], key_at(B, t, i) * x[t * WIDE + i % WIDE]);
    }
}

/* to[0, WIDE) += the sum over the rows of a * b */
OW_INLINE void add_over_rows(vf *to, const vf *a, const vf *b) {
    OW_UNROLL
    for (int v = 0; v < WIDE; v++) {
        vf sum = to[v];
        OW_UNROLL
        for (int i = v; i < VF_CHAINS; i += WIDE)
            sum = vf_fma(a[i], b[i], sum);
        to[v] = sum;
    }
}

OW_INLINE void add_keyed(vf *to, const vf *h, keys k, int64_t t) {
    vf factors[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < VF_CHAINS; i++)
        factors[i] = key_at(k, t, i);
    add_over_rows(to + t * WIDE, h, factors);
}

OW_INLINE void copy_chains(vf *to, const vf *from) {
    OW_UNROLL
    for (int i = 0; i < VF_CHAINS; i++)
        to[i] = from[i];
}

OW_INLINE void advance_rows(bool may_be_constant, bool makes_y, const tile *it, int64_t n) {
    const ow_selective_task *task = it->task;
    const keys B = keys_of(may_be_constant, it, OW_CONSTANT_B, n);
    const keys C = keys_of(may_be_constant, it, OW_CONSTANT_C, n);
    const vf *decays = vf_row(task->decays, 0), *x = vf_row(task->x, 0);
    const chunk c = it->chunk;
    vf *state = vf_row(state_of(task, it->strip), n), *y = vf_row(task->y, 0), h[VF_CHAINS];
    copy_chains(h, state);
    for (int64_t t = 0; t < c.tokens; t++) {
        step(h, NULL, c.starts, decays, B, x, t);
        if (makes_y)
            add_keyed(y, h, C, t);
    }
    copy_chains(state, h);
}

/* Takes the strip's state through the tile, and with `makes_y` adds h . C to y. */
static void advance(const tile *it, bool makes_y) {
    for (int64_t n = 0; n < it->task->job->op.N; n += DEEP) {
        make_decays(it, n);
        if (has_constant_keys(it))
            advance_rows(true, makes_y, it, n);
        else if (makes_y)
            advance_rows(false, true, it, n);
        else
            advance_rows(false, false, it, n);
    }
}

#endif
