/* The backward pass. A first sweep keeps each chunk's state, scores and residuals r = u / beta. The
 * second goes back with dS, and undoes the parts of a chunk (kernel.h) in reverse:
 *
 *     du[j] = (E[l] k)[j] dS + sum over i of (Aq[i,j] do[i] - Ak[i,j] dv[i])
 *     dv = beta du        dbeta = du . r        D = the pairs (-dv, do), the gradient of the reads
 *     d readers = D S^T        d writers = u dS^T        d scores = D u^T
 *     dG[l] = the rows of S dotted with those of dS        dS = G[l] dS + readers^T D
 *
 * and then the running products, which give dq, dk and dg. */
#include "ops/delta/chunk.h"
#include "ops/delta/inputs_grad.h"

/* du holds the first of its terms, and becomes whole. */
OW_INLINE void solve_back_strip(const ow_delta_grad_task *task, int64_t first, int width) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_floats D = task->reads_grad, scores = chunk->scores;
    for (int64_t j = chunk->tokens - 1; j >= 0; j--) {
        const vf beta = gate_at(chunk->beta, j, 0), *own = vf_row(D, 2 * j + OW_QUERY) + first;
        vf *du = vf_row(chunk->reads, 2 * j + OW_QUERY) + first, sum[OW_PAIR][STRIP];
        OW_UNROLL
        for (int s = 0; s < width; s++) {
            sum[OW_KEY][s] = du[s];
            sum[OW_QUERY][s] = ow_floats_row(scores, 2 * j + OW_QUERY)[j] * own[s];
        }
        for (int64_t i = chunk->tokens - 1; i > j; i--) {
            OW_UNROLL
            for (int half = 0; half < OW_PAIR; half++) {
                const vf weight = vf_splat(ow_floats_row(scores, 2 * i + half)[j]);
                const vf *later = vf_row(D, 2 * i + half) + first;
                OW_UNROLL
                for (int s = 0; s < width; s++)
                    sum[half][s] = vf_fma(weight, later[s], sum[half][s]);
            }
        }
        OW_UNROLL
        for (int s = 0; s < width; s++) {
            const vf whole = du[s] = sum[OW_KEY][s] + sum[OW_QUERY][s];
            vf_row(D, 2 * j + OW_KEY)[first + s] = -(beta * whole);
        }
    }
}

/* E[l] k, without the scores. */
static void decay_writers(const ow_delta_task *chunk) {
    const ow_delta_gate decays = chunk->decays;
    const ow_floats keys = chunk->keys, writers = chunk->writers;
    const int64_t tokens = chunk->tokens, vectors = vf_count(chunk->op->K);
    for (int64_t c = 0; c < vectors; c++) {
        vf E = vf_splat(1);
        for (int64_t j = tokens - 1; j >= 0; j--) {
            vf_row(writers, j)[c] = E * vf_row(keys, 2 * j + OW_KEY)[c];
            E *= gate_at(decays, j, c);
        }
    }
}

/* Gives D and u, and stores dv and dbeta. */
static void solve_back(const ow_delta_grad_task *task, ow_prefetch_queue *queue) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    const int64_t vectors = vf_count(op->V);
    const ow_floats o_grad = half_of(task->reads_grad, OW_QUERY);
    const ow_floats u = half_of(chunk->reads, OW_KEY), du = half_of(chunk->reads, OW_QUERY);
    vf_load_block(o_grad, columns_of(chunk, op->grad.o), chunk->tokens, op->V);
    for (int64_t i = 0; i < chunk->tokens; i++)
        scale_row(vf_row(o_grad, i), op->V, (float)op->scale);
    decay_writers(chunk);
    MULTIPLY(queue, .rows = chunk->tokens, .columns = op->V, .depth = op->K, .a = chunk->writers,
             .b = task->state_grad, .sums = du);
    int64_t first = 0;
    for (; first + STRIP <= vectors; first += STRIP)
        solve_back_strip(task, first, STRIP);
    for (; first < vectors; first++)
        solve_back_strip(task, first, 1);

    vf beta_grad[OW_DELTA_CHUNK / VF_LANES] = {0};
    dot_rows((float *)beta_grad, du, chunk->values, chunk->tokens, op->V);
    for (int64_t i = 0; i < chunk->tokens; i++) {
        const vf *residual = vf_row(chunk->values, i), beta = gate_at(chunk->beta, i, 0);
        vf *written = vf_row(u, i), *grad = vf_row(du, i);
        for (int64_t d = 0; d < vectors; d++) {
            written[d] = beta * residual[d];
            grad[d] *= beta;
        }
    }
    if (op->grad.v)
        vf_store_block(columns_of(chunk, op->grad.v), du, chunk->tokens, op->V);
    if (op->grad.beta)
        store_beta_grad(chunk, beta_grad);
}

/* to = rows S^T. The inner loop wants V down its second operand, so it makes S rows^T, which
 * transposes only the small matrices. It leaves rows^T in task->operand. */
static void multiply_by_transposed(const ow_delta_grad_task *task, ow_floats to, ow_floats rows,
                                   int64_t count, ow_floats S, ow_prefetch_queue *queue) {
    const ow_delta *op = task->chunk.op;
    vf_load_block(task->operand, ow_block_transposed(ow_block_of(rows)), op->V, count);
    MULTIPLY(queue, .rows = op->K, .columns = count, .depth = op->V, .a = S, .b = task->operand,
             .sums = task->product);
    vf_load_block(to, ow_block_transposed(ow_block_of(task->product)), count, op->K);
}

/* The running products for so many vectors of K, whose values then fit in L1. */
enum { RUNS = 2 };

/* W[i,j] = E[i,j] k[j] is W[i-1,j] exp(g[i]), and G[i] likewise. So dg[i] is the sum of each such
 * value times its gradient. No term cancels another, as they do in the shorter formula that sums
 * q dq - k dk from the end. */
OW_INLINE void undo_running_products(const ow_delta_grad_task *task, int64_t first, int width) {
    const ow_delta_task *chunk = &task->chunk;
    const int64_t tokens = chunk->tokens;
    /* Column 0 is G, and column 1 + j is W[.,j]. Row i of `value` is after token i - 1. */
    vf value[(OW_DELTA_CHUNK + 1) * (OW_DELTA_CHUNK + 2) / 2][RUNS], grad[OW_DELTA_CHUNK + 1][RUNS];
    vf read_grad[OW_DELTA_CHUNK][RUNS], (*before)[RUNS] = value;
    vf decay[RUNS], k[RUNS], q[RUNS], dk[RUNS], dq[RUNS], dg[RUNS];
    OW_UNROLL
    for (int s = 0; s < width; s++) {
        value[0][s] = vf_splat(1);
        grad[0][s] = vf_row(task->through_chunk, 0)[first + s];
    }
    for (int64_t i = 0; i < tokens; i++) {
        const float *dAk = ow_floats_row(task->scores_grad, 2 * i + OW_KEY);
        const float *dAq = ow_floats_row(task->scores_grad, 2 * i + OW_QUERY);
        vf *k_grad = vf_row(task->keys_grad, 2 * i + OW_KEY) + first;
        vf *q_grad = vf_row(task->keys_grad, 2 * i + OW_QUERY) + first;
        vf(*after)[RUNS] = before + i + 1;
        OW_UNROLL
        for (int s = 0; s < width; s++) {
            decay[s] = gate_at(chunk->decays, i, first + s);
            k[s] = after[1 + i][s] = vf_row(chunk->keys, 2 * i + OW_KEY)[first + s];
            q[s] = vf_row(chunk->keys, 2 * i + OW_QUERY)[first + s];
            grad[1 + i][s] = vf_row(task->gates_grad, i)[first + s];
            read_grad[i][s] = vf_fma(k[s], k_grad[s], q[s] * q_grad[s]);
            const vf G = after[0][s] = before[0][s] * decay[s];
            dk[s] = G * k_grad[s];
            dq[s] = vf_fma(G, q_grad[s], dAq[i] * k[s]);
        }
        for (int64_t j = 0; j < i; j++) {
            const vf by_key = vf_splat(dAk[j]), by_query = vf_splat(dAq[j]);
            OW_UNROLL
            for (int s = 0; s < width; s++) {
                const vf W = after[1 + j][s] = before[1 + j][s] * decay[s];
                dk[s] = vf_fma(by_key, W, dk[s]);
                dq[s] = vf_fma(by_query, W, dq[s]);
            }
        }
        OW_UNROLL
        for (int s = 0; s < width; s++)
            k_grad[s] = dk[s], q_grad[s] = dq[s];
        before = after;
    }
    for (int64_t i = tokens - 1; i >= 0; before -= i + 1, i--) {
        const float *dAk = ow_floats_row(task->scores_grad, 2 * i + OW_KEY);
        const float *dAq = ow_floats_row(task->scores_grad, 2 * i + OW_QUERY);
        OW_UNROLL
        for (int s = 0; s < width; s++) {
            decay[s] = gate_at(chunk->decays, i, first + s);
            k[s] = vf_row(chunk->keys, 2 * i + OW_KEY)[first + s];
            q[s] = vf_row(chunk->keys, 2 * i + OW_QUERY)[first + s];
            vf_row(task->keys_grad, 2 * i + OW_KEY)[first + s] +=
                vf_fma(vf_splat(dAq[i]), q[s], grad[1 + i][s]);
            const vf dG = grad[0][s] + read_grad[i][s];
            dg[s] = dG * before[0][s];
            grad[0][s] = dG * decay[s];
        }
        for (int64_t j = 0; j < i; j++) {
            const vf by_key = vf_splat(dAk[j]), by_query = vf_splat(dAq[j]);
            OW_UNROLL
            for (int s = 0; s < width; s++) {
                const vf dW = vf_fma(by_key, k[s], vf_fma(by_query, q[s], grad[1 + j][s]));
                dg[s] = vf_fma(dW, before[1 + j][s], dg[s]);
                grad[1 + j][s] = dW * decay[s];
            }
        }
        OW_UNROLL
        for (int s = 0; s < width; s++)
            vf_row(task->gates_grad, i)[first + s] = dg[s];
    }
}

static void chunk_back(const ow_delta_grad_task *task, ow_prefetch_queue *queue) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    const int64_t pairs = OW_PAIR * chunk->tokens, vectors = vf_count(op->K);
    load_chunk(chunk);
    solve_back(task, queue);
    multiply_by_transposed(task, task->gates_grad, half_of(chunk->reads, OW_KEY), chunk->tokens,
                           task->state_grad, queue);
    MULTIPLY(queue, .rows = pairs, .columns = chunk->tokens, .depth = op->V, .a = task->reads_grad,
             .b = task->operand, .sums = task->scores_grad);
    multiply_by_transposed(task, task->keys_grad, task->reads_grad, pairs, chunk->state, queue);
    vf_fill(vf_row(task->through_chunk, 0), 0, vectors);
    dot_rows(task->through_chunk.data, chunk->state, task->state_grad, op->K, op->V);
    decay_readers(chunk);
    MULTIPLY(queue, .rows = op->K, .columns = op->V, .depth = pairs, .a = chunk->readers,
             .a_is_transposed = true, .b = task->reads_grad, .sums = task->state_grad,
             .start = task->state_grad.data, .factors = chunk->chunk_decay.data);
    int64_t first = 0;
    for (; first + RUNS <= vectors; first += RUNS)
        undo_running_products(task, first, RUNS);
    for (; first < vectors; first++)
        undo_running_products(task, first, 1);
    store_key_grads(task);
    store_gate_grads(task);
}

/* ---- The sweeps ---- */

static token_range chunk_in(token_range all, int64_t index) {
    const int64_t first = all.first + index * OW_DELTA_CHUNK;
    return (token_range){first, index < 0 ? first : ow_min(first + OW_DELTA_CHUNK, all.end)};
}

static ow_floats kept_state(const ow_delta_grad_task *task, int64_t index) {
    return ow_floats_from(task->kept_states, index * task->chunk.op->K);
}

static void move_to_chunk(ow_delta_grad_task *task, token_range all, int64_t index) {
    ow_delta_task *chunk = &task->chunk;
    chunk->token = chunk_in(all, index).first;
    chunk->tokens = chunk_in(all, index).end - chunk->token;
    chunk->state = kept_state(task, index);
    chunk->values = ow_floats_from(task->kept_residuals, index * OW_DELTA_CHUNK);
    chunk->scores = ow_floats_from(task->kept_scores, index * OW_PAIR * OW_DELTA_CHUNK);
}

static void sweep_forward(ow_delta_grad_task *task, token_range all, int64_t chunks) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    load_state(chunk, kept_state(task, 0), op->value.first_state);
    for (int64_t index = 0; index < chunks; index++) {
        const bool is_last = index == chunks - 1;
        move_to_chunk(task, all, index);
        ow_prefetch_queue queue;
        start_queue(chunk, &queue, 2);
        queue_values(chunk, &queue, op->value.v, chunk_in(all, index + 1));
        queue_chunk(chunk, &queue, chunk_in(all, index + 1));
        if (!is_last)
            ow_prefetch_queue_add(&queue, ow_block_of(kept_state(task, index + 1)), op->K, op->V);

        load_chunk(chunk);
        read_and_solve(chunk, false, &queue);
        if (!is_last)
            update(chunk, kept_state(task, index + 1), &queue);
    }
}

static void sweep_back(ow_delta_grad_task *task, token_range all, int64_t chunks) {
    const ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    for (int64_t index = chunks - 1; index >= 0; index--) {
        const token_range own = chunk_in(all, index), next = chunk_in(all, index - 1);
        move_to_chunk(task, all, index);
        ow_prefetch_queue queue;
        start_queue(chunk, &queue, 6);
        queue_values(chunk, &queue, op->grad.v, next);
        queue_values(chunk, &queue, op->grad.o, next);
        queue_chunk(chunk, &queue, next);
        queue_keys(chunk, &queue, op->grad.g, own);
        queue_keys(chunk, &queue, task->key_grads[OW_QUERY], own);
        queue_keys(chunk, &queue, task->key_grads[OW_KEY], own);
        if (index > 0) {
            ow_prefetch_queue_add(&queue,
                                  ow_block_of(ow_floats_from(chunk->values, -OW_DELTA_CHUNK)),
                                  OW_DELTA_CHUNK, op->V);
            ow_prefetch_queue_add(&queue, ow_block_of(kept_state(task, index - 1)), op->K, op->V);
        }
        chunk_back(task, &queue);
    }
}

static void backward(ow_delta_grad_task *task) {
    ow_delta_task *chunk = &task->chunk;
    const ow_delta *op = chunk->op;
    const token_range all = tokens_of(chunk);
    const int64_t chunks = ow_ceil_div(all.end - all.first, OW_DELTA_CHUNK);
    load_gate_parameters(chunk);
    if (chunks > 0)
        sweep_forward(task, all, chunks);
    load_state(chunk, task->state_grad, op->grad.last_state);
    sweep_back(task, all, chunks);
    if (op->grad.first_state)
        vf_store_block(state_of(chunk, op->grad.first_state), task->state_grad, op->K, op->V);
}

const ow_delta_grad_kernels OW_SIMD_NAME(ow_delta_backward) = {backward};
