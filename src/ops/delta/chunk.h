/* The parts of a chunk as kernel.h gives them, for a *.simd.c file. */
#ifndef OW_OPS_DELTA_CHUNK_H
#define OW_OPS_DELTA_CHUNK_H

#include "ops/delta/inputs.h"

#define MULTIPLY(queue, ...)                                                                       \
    OW_SIMD_NAME(ow_float_small).multiply(&(ow_small_product){__VA_ARGS__}, queue)

/* A strip is so many vectors of columns, which go through a triangular loop together. */
enum { STRIP = 4 };

/* G k and G q. */
static void decay_readers(const ow_delta_task *task) {
    const ow_delta_gate decays = task->decays;
    const ow_floats keys = task->keys, readers = task->readers;
    const int64_t tokens = task->tokens, vectors = vf_count(task->op->K);
    for (int64_t c = 0; c < vectors; c++) {
        vf G = vf_splat(1);
        for (int64_t i = 0; i < tokens; i++) {
            G *= gate_at(decays, i, c);
            vf_row(readers, 2 * i + OW_KEY)[c] = G * vf_row(keys, 2 * i + OW_KEY)[c];
            vf_row(readers, 2 * i + OW_QUERY)[c] = G * vf_row(keys, 2 * i + OW_QUERY)[c];
        }
    }
}

/* The scores of token i for `count` tokens from j on, whose writers it takes from E[i-1,j] k[j] to
 * E[i,j] k[j]. Fewer than four are the last before i, and then i itself gets its score and writer.
 */
OW_INLINE void score_some(const ow_delta_task *task, int64_t i, int64_t j, int count) {
    const ow_delta_gate decays = task->decays;
    const vf *k = vf_row(task->keys, 2 * i + OW_KEY), *q = vf_row(task->keys, 2 * i + OW_QUERY);
    const int64_t vectors = vf_count(task->op->K);
    vf *writer[4], sums[OW_PAIR][4];
    OW_UNROLL
    for (int w = 0; w < 4; w++) {
        writer[w] = vf_row(task->writers, j + w);
        sums[OW_KEY][w] = sums[OW_QUERY][w] = vf_splat(0);
    }
    for (int64_t c = 0; c < vectors; c++) {
        const vf factor = gate_at(decays, i, c), key = k[c], query = q[c];
        OW_UNROLL
        for (int w = 0; w < count; w++) {
            const vf decayed = writer[w][c] *= factor;
            sums[OW_KEY][w] = vf_accumulate(sums[OW_KEY][w], key, decayed);
            sums[OW_QUERY][w] = vf_accumulate(sums[OW_QUERY][w], query, decayed);
        }
        if (count < 4) { /* the token itself is next */
            writer[count][c] = key;
            sums[OW_QUERY][count] = vf_accumulate(sums[OW_QUERY][count], query, key);
        }
    }
    OW_UNROLL
    for (int half = 0; half < OW_PAIR; half++) {
        const vf four = vf_reduce_four(sums[half]);
        memcpy(ow_floats_row(task->scores, 2 * i + half) + j, &four, 4 * sizeof(float));
    }
}

/* Ak and Aq, and with them the writers. */
static void score(const ow_delta_task *task) {
    for (int64_t i = 0; i < task->tokens; i++) {
        int64_t j = 0;
        for (; j + 4 <= i; j += 4)
            score_some(task, i, j, 4);
        switch (i - j) {
        case 0: score_some(task, i, j, 0); break;
        case 1: score_some(task, i, j, 1); break;
        case 2: score_some(task, i, j, 2); break;
        default: score_some(task, i, j, 3); break;
        }
    }
}

/* The reads become u and, `with_output`, o. Else the values become u / beta. */
OW_INLINE void solve_strip(const ow_delta_task *task, bool with_output, int64_t first, int width) {
    const ow_floats reads = task->reads;
    const ow_delta_gate beta = task->beta;
    const float scale = (float)task->op->scale;
    for (int64_t i = 0; i < task->tokens; i++) {
        const float *Ak = ow_floats_row(task->scores, 2 * i + OW_KEY);
        const float *Aq = ow_floats_row(task->scores, 2 * i + OW_QUERY);
        vf *v = vf_row(task->values, i) + first, *u = vf_row(reads, 2 * i + OW_KEY) + first,
           *o = vf_row(reads, 2 * i + OW_QUERY) + first, known[STRIP], sum[STRIP];
        OW_UNROLL
        for (int s = 0; s < width; s++) {
            known[s] = u[s];
            sum[s] = with_output ? o[s] : vf_splat(0);
        }
        for (int64_t j = 0; j < i; j++) {
            const vf *earlier = vf_row(reads, 2 * j + OW_KEY) + first;
            OW_UNROLL
            for (int s = 0; s < width; s++) {
                known[s] = vf_accumulate(known[s], vf_splat(Ak[j]), earlier[s]);
                if (with_output)
                    sum[s] = vf_accumulate(sum[s], vf_splat(Aq[j]), earlier[s]);
            }
        }
        OW_UNROLL
        for (int s = 0; s < width; s++) {
            const vf residual = v[s] - known[s],
                     written = u[s] = gate_at(beta, i, first + s) * residual;
            if (with_output)
                o[s] = scale * vf_fma(vf_splat(Aq[i]), written, sum[s]);
            else
                v[s] = residual;
        }
    }
}

OW_INLINE void solve(const ow_delta_task *task, bool with_output) {
    const int64_t vectors = vf_count(task->columns);
    int64_t first = 0;
    for (; first + STRIP <= vectors; first += STRIP)
        solve_strip(task, with_output, first, STRIP);
    for (; first < vectors; first++)
        solve_strip(task, with_output, first, 1);
}

OW_INLINE void read_and_solve(const ow_delta_task *task, bool with_output,
                              ow_prefetch_queue *queue) {
    score(task);
    decay_readers(task);
    MULTIPLY(queue, .rows = (with_output ? OW_PAIR : 1) * task->tokens, .columns = task->columns,
             .depth = task->op->K, .b = task->state,
             .a = with_output ? task->readers : half_of(task->readers, OW_KEY),
             .sums = with_output ? task->reads : half_of(task->reads, OW_KEY));
    load_values(task);
    solve(task, with_output);
}

/* The state after the chunk. It may be the task's own. */
static inline void update(const ow_delta_task *task, ow_floats after, ow_prefetch_queue *queue) {
    MULTIPLY(queue, .rows = task->op->K, .columns = task->columns, .depth = task->tokens,
             .a = task->writers, .a_is_transposed = true, .b = half_of(task->reads, OW_KEY),
             .sums = after, .start = task->state.data, .factors = task->chunk_decay.data);
}

#endif
