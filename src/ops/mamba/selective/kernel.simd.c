#include "ops/mamba/selective/tile.h"

/* ---- Forward ---- */

static void begin_block(const ow_selective_task *task) {
    for (int64_t s = 0; s < task->strips; s++) {
        load_constants(task, strip_at(task, s));
        load_state(task, strip_at(task, s), &task->job->op.first_state.value);
    }
}

static void forward_tile(const tile *it) {
    const ow_selective_task *task = it->task;
    const ow_selective *op = &task->job->op;
    const int64_t vectors = it->chunk.tokens * WIDE;
    queue_next(
        it,
        (const ow_field *[]){&op->out.value, &op->z.value, &op->u.value, &op->delta.value, NULL},
        1);
    load_steps(it, NULL);
    skip(it, task->y, task->u);
    advance(it, true);
    if (op->z.value.view) {
        vf *z = load_tile(it, task->z, &op->z.value), *y = vf_row(task->y, 0);
        vf_silu_row(z, z, vectors);
        vf_multiply_rows(y, y, z, vectors);
    }
    store_tile(it, &op->out.value, task->y);
}

static void forward(const ow_selective_task *task) {
    ow_prefetch_queue next;
    begin_block(task);
    for (int64_t index = 0; index < task->job->tiling.chunks; index++) {
        const chunk c = load_chunk(task, index);
        for (int64_t s = 0; s < task->strips; s++)
            forward_tile(&(tile){task, strip_at(task, s), c, &next});
    }
    for (int64_t s = 0; s < task->strips; s++)
        store_state(task, strip_at(task, s), &task->job->op.last_state.value);
}

/* ---- Back through rows [n, n + DEEP) of the state. With a the decay and x = Delta * u:
 *
 *   dh[t] = a[t+1] * dh[t+1] + dy[t] * C[t]       e = dh[t] * a[t] * h[t-1], for log a
 *   dx = dh . B     dB = dh * x     dC = h * dy   dA = e * Delta     dDelta = e . A + dx * u ----
 */

static ow_floats share_of(const ow_selective_task *task, int64_t b, strip s, ow_constant which) {
    const ow_selective_tiling *tiling = &task->job->tiling;
    const int64_t index = b * tiling->bands * tiling->band_strips + task->first_strip + s.index;
    return ow_floats_from(task->job->constant_shares,
                          index * tiling->constant_row[OW_CONSTANTS] + tiling->constant_row[which]);
}

/* Where the gradient of B or C goes: summed over the tokens for constant ones, else over the
 * block's channels but for the lanes. */
typedef struct key_sums {
    vf *constants;
    ow_floats lanes;
} key_sums;

OW_INLINE key_sums key_sums_of(keys k, const tile *it, ow_constant which, int64_t n) {
    const ow_selective_task *task = it->task;
    return (key_sums){k.constants ? vf_row(share_of(task, task->b, it->strip, which), n) : NULL,
                      ow_floats_from(task->lane_sums[which], n)};
}

/* Adds rows * factors[t]. */
OW_INLINE void add_to_keys(key_sums sums, const vf *rows, const vf *factors, int64_t t) {
    OW_UNROLL
    for (int row = 0; row < DEEP; row++) {
        vf *lanes = vf_row(sums.lanes, row) + t, sum = *lanes;
        OW_UNROLL
        for (int v = 0; v < WIDE; v++) {
            const int i = row * WIDE + v;
            if (sums.constants)
                sums.constants[i] = vf_fma(rows[i], factors[t * WIDE + v], sums.constants[i]);
            else
                sum = vf_fma(rows[i], factors[t * WIDE + v], sum);
        }
        *lanes = sum;
    }
}

static ow_floats checkpoint_of(const ow_selective_task *task, int64_t chunk_index, int64_t s) {
    return ow_floats_from(task->checkpoints,
                          (chunk_index * task->strips + s) * task->job->tiling.state_rows);
}

/* Repeats the recurrence for its history, y and dC. */
OW_INLINE void repeat_rows(bool may_be_constant, const tile *it, int64_t n) {
    const ow_selective_task *task = it->task;
    const keys B = keys_of(may_be_constant, it, OW_CONSTANT_B, n);
    const keys C = keys_of(may_be_constant, it, OW_CONSTANT_C, n);
    const key_sums dC = key_sums_of(C, it, OW_CONSTANT_C, n);
    const vf *decays = vf_row(task->decays, 0), *x = vf_row(task->x, 0), *dy = vf_row(task->dy, 0);
    const chunk c = it->chunk;
    vf *history = vf_row(task->history, 0), *y = vf_row(task->y, 0), h[VF_CHAINS];
    OW_ASSUME(history);
    copy_chains(h, vf_row(checkpoint_of(task, c.index, it->strip.index), n));
    for (int64_t t = 0; t < c.tokens; t++) {
        step(h, history, c.starts, decays, B, x, t);
        add_keyed(y, h, C, t);
        add_to_keys(dC, h, dy, t);
    }
}

OW_INLINE void reverse_rows(bool may_be_constant, const tile *it, int64_t n) {
    const ow_selective_task *task = it->task;
    const keys B = keys_of(may_be_constant, it, OW_CONSTANT_B, n);
    const keys C = keys_of(may_be_constant, it, OW_CONSTANT_C, n);
    const key_sums dB = key_sums_of(B, it, OW_CONSTANT_B, n);
    const vf *decays = vf_row(task->decays, 0), *history = vf_row(task->history, 0);
    const vf *x = vf_row(task->x, 0), *dt = vf_row(task->dt, 0), *dy = vf_row(task->dy, 0);
    const vf *A = vf_row(constant_of(task, it->strip, OW_CONSTANT_A), n);
    const chunk c = it->chunk;
    vf *dx = vf_row(task->dx, 0), *ddt = vf_row(task->ddt, 0);
    vf *state = vf_row(state_of(task, it->strip), n), dh[VF_CHAINS], dA[VF_CHAINS] = {0};
    copy_chains(dh, state);
    for (int64_t t = c.tokens - 1; t >= 0; t--) {
        vf e[VF_CHAINS];
        OW_UNROLL
        for (int i = 0; i < VF_CHAINS; i++)
            dh[i] = vf_fma(key_at(C, t, i), dy[t * WIDE + i % WIDE], dh[i]);
        add_keyed(dx, dh, B, t);
        add_to_keys(dB, dh, x, t);
        if (__builtin_expect((c.starts >> t & 1) != 0, 0)) {
            copy_chains(dh, (vf[VF_CHAINS]){0});
            continue;
        }
        OW_UNROLL
        for (int i = 0; i < VF_CHAINS; i++) {
            dh[i] *= decays[t * VF_CHAINS + i];
            e[i] = dh[i] * history[t * VF_CHAINS + i];
            dA[i] = vf_fma(e[i], dt[t * WIDE + i % WIDE], dA[i]);
        }
        add_over_rows(ddt + t * WIDE, e, A);
    }
    copy_chains(state, dh);
    vf *share = vf_row(share_of(task, task->b, it->strip, OW_CONSTANT_A), n);
    OW_UNROLL
    for (int i = 0; i < VF_CHAINS; i++)
        share[i] += dA[i];
}

/* ---- Back through a tile ---- */

/* Makes dy, and leaves in z the factor that turns y into its gradient. */
static void back_through_gate(const tile *it) {
    const ow_selective_task *task = it->task;
    const ow_selective *op = &task->job->op;
    const int64_t vectors = it->chunk.tokens * WIDE;
    vf *dy = load_tile(it, task->dy, &op->out.grad), *sigmoids = vf_row(task->y, 0);
    if (!op->z.value.view)
        return;
    vf *z = load_tile(it, task->z, &op->z.value);
    vf_sigmoid_row(sigmoids, z, vectors);
    for (int64_t i = 0; i < vectors; i++) {
        const vf dout = dy[i];
        dy[i] = dout * (z[i] * sigmoids[i]);
        z[i] = dout * vf_silu_slope(z[i], sigmoids[i]);
    }
}

/* Turns dx into the gradient of u, and ddt from e . A in base 2 into that of delta. */
static void back_through_steps(const tile *it) {
    const ow_selective_task *task = it->task;
    const vf *u = vf_row(task->u, 0), *dt = vf_row(task->dt, 0), *dy = vf_row(task->dy, 0);
    const vf *D = vf_row(constant_of(task, it->strip, OW_CONSTANT_D), 0);
    const vf *slopes = task->job->op.has_softplus ? vf_row(task->slopes, 0) : NULL;
    vf *dx = vf_row(task->dx, 0), *ddt = vf_row(task->ddt, 0);
    for (int v = 0; v < WIDE; v++) {
        vf dD = vf_splat(0), dbias = dD;
        for (int64_t i = v; i < it->chunk.tokens * WIDE; i += WIDE) {
            const vf dDelta = vf_fma(dx[i], u[i], ddt[i] * (1 / OW_LOG2_E));
            dbias += ddt[i] = slopes ? dDelta * slopes[i] : dDelta;
            dx[i] = vf_fma(dx[i], dt[i], dy[i] * D[v]);
            dD = vf_fma(dy[i], u[i], dD);
        }
        vf_row(share_of(task, task->b, it->strip, OW_CONSTANT_D), 0)[v] += dD;
        vf_row(share_of(task, task->b, it->strip, OW_CONSTANT_BIAS), 0)[v] += dbias;
    }
}

static void backward_tile(const tile *it) {
    const ow_selective_task *task = it->task;
    const ow_selective *op = &task->job->op;
    queue_next(it,
               (const ow_field *[]){&op->delta.grad, &op->u.grad, &op->z.grad, &op->z.value,
                                    &op->out.grad, &op->u.value, &op->delta.value, NULL},
               -1);
    load_steps(it, vf_row(task->slopes, 0));
    back_through_gate(it);
    skip(it, task->y, task->u);
    vf_clear_rows(task->dx, it->chunk.tokens);
    vf_clear_rows(task->ddt, it->chunk.tokens);
    for (int64_t n = 0; n < op->N; n += DEEP) {
        make_decays(it, n);
        if (has_constant_keys(it)) {
            repeat_rows(true, it, n);
            reverse_rows(true, it, n);
        } else {
            repeat_rows(false, it, n);
            reverse_rows(false, it, n);
        }
    }
    back_through_steps(it);
    if (op->z.value.view)
        vf_multiply_rows(vf_row(task->z, 0), vf_row(task->z, 0), vf_row(task->y, 0),
                         it->chunk.tokens * WIDE);
    else if (op->z.grad.view)
        vf_clear_rows(task->z, it->chunk.tokens);
    store_tile(it, &op->z.grad, task->z);
    store_tile(it, &op->u.grad, task->dx);
    store_tile(it, &op->delta.grad, task->ddt);
}

/* ---- Back through a block ---- */

static void keep_checkpoints(const ow_selective_task *task, ow_prefetch_queue *next) {
    const ow_selective *op = &task->job->op;
    const int64_t chunks = task->job->tiling.chunks;
    const int64_t floats = task->strips * task->job->tiling.state_rows * OW_SELECTIVE_STRIP;
    for (int64_t index = 0; index < chunks; index++) {
        memcpy(checkpoint_of(task, index, 0).data, task->states.data,
               (size_t)floats * sizeof(float));
        if (index + 1 == chunks)
            return;
        const chunk c = load_chunk(task, index);
        for (int64_t s = 0; s < task->strips; s++) {
            const tile it = {task, strip_at(task, s), c, next};
            queue_next(&it, (const ow_field *[]){&op->u.value, &op->delta.value, NULL}, 1);
            load_steps(&it, NULL);
            advance(&it, false);
        }
    }
}

static ow_floats key_share_of(const ow_selective_task *task, int which, int64_t block, chunk c) {
    const ow_selective_job *job = task->job;
    const int64_t blocks = job->tiling.bands * job->tiling.band_blocks;
    return ow_floats_from(job->key_shares[which], (task->b * blocks + block) * job->op.L + c.first);
}

static void sum_lanes(const ow_selective_task *task, int which, chunk c) {
    const ow_floats share = key_share_of(task, which, task->block, c);
    const ow_floats lanes = task->lane_sums[which];
    static_assert(OW_SELECTIVE_ROWS == 4, "the rows are reduced in fours");
    vf_clear_rows(share, c.tokens);
    for (int64_t n = 0; n < task->job->op.N; n += 4)
        for (int64_t t = 0; t < c.tokens; t++) {
            const vf sums =
                vf_reduce_four((vf[]){vf_row(lanes, n)[t], vf_row(lanes, n + 1)[t],
                                      vf_row(lanes, n + 2)[t], vf_row(lanes, n + 3)[t]});
            memcpy(ow_floats_row(share, t) + n, &sums, 4 * sizeof(float));
        }
}

static void backward(const ow_selective_task *task) {
    const ow_selective *op = &task->job->op;
    const ow_selective_tiling *tiling = &task->job->tiling;
    ow_prefetch_queue next;
    begin_block(task);
    keep_checkpoints(task, &next);
    for (int64_t s = 0; s < task->strips; s++)
        load_state(task, strip_at(task, s), &op->last_state.grad);
    if (op->L)
        vf_clear_rows(share_of(task, task->b, strip_at(task, 0), 0),
                      task->strips * tiling->constant_row[OW_CONSTANTS]);
    for (int64_t index = tiling->chunks - 1; index >= 0; index--) {
        const chunk c = load_chunk(task, index);
        for (int which = 0; which < OW_KEYS; which++)
            for (int64_t n = 0; n < tiling->state_rows; n++)
                vf_fill(vf_row(task->lane_sums[which], n), 0, c.tokens);
        for (int64_t s = 0; s < task->strips; s++)
            backward_tile(&(tile){task, strip_at(task, s), c, &next});
        for (int which = 0; which < OW_KEYS; which++)
            if (op->keys[which].grad.view)
                sum_lanes(task, which, c);
    }
    for (int64_t s = 0; s < task->strips; s++)
        store_state(task, strip_at(task, s), &op->first_state.grad);
}

/* ---- Adding the shares ---- */

static void finish_constants(const ow_selective_task *task) {
    const ow_selective *op = &task->job->op;
    const int64_t rows = task->job->tiling.constant_row[OW_CONSTANTS];
    const strip s = strip_at(task, 0);
    vf_clear_rows(task->constants, rows);
    for (int64_t b = 0; op->L && b < op->b; b++)
        vf_add_row(vf_row(task->constants, 0), vf_row(share_of(task, b, s, 0), 0), rows * WIDE);
    for (ow_constant which = 0; which < OW_CONSTANTS; which++)
        if (op->constant[which].grad.view)
            vf_store_block(block_of(task, &op->constant[which].grad, s, 0),
                           constant_of(task, s, which), rows_of_constant(op, which), s.channels);
}

static void finish_keys(const ow_selective_task *task, int which, int64_t group, int64_t index) {
    const ow_selective *op = &task->job->op;
    const ow_selective_tiling *tiling = &task->job->tiling;
    const int64_t blocks = tiling->bands / op->groups[which] * tiling->band_blocks;
    const chunk c = chunk_at(task, index);
    const ow_floats total = task->keys[which];
    vf_clear_rows(total, c.tokens);
    for (int64_t block = group * blocks; block < (group + 1) * blocks; block++)
        for (int64_t t = 0; t < c.tokens; t++)
            vf_add_row(vf_row(total, t), vf_row(key_share_of(task, which, block, c), t),
                       vf_count(op->N));
    vf_store_block(ow_field_tokens(&op->keys[which].grad, task->b, c.first, 0, group), total,
                   c.tokens, op->N);
}

const ow_selective_kernels OW_SIMD_NAME(ow_selective) = {forward, backward, finish_constants,
                                                         finish_keys};
