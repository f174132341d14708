/* One token on a state in memory, for a *.simd.c file.
 *
 * It is a chunk of one: o = (G q) S + (q . k) u. Memory bounds it, so each of the two sweeps over
 * the state prefetches half of the next one. */
#ifndef OW_OPS_DELTA_STEP_H
#define OW_OPS_DELTA_STEP_H

#include "ops/delta/chunk.h"

/* Rows that go through a sweep together. They lie a quarter of the state apart, as most cores read
 * several distant streams faster than one. */
enum { ROWS = 4 };

typedef struct step_sweep {
    ow_block from, to;
    int64_t rows, vectors;
    uintptr_t next;       /* where the prefetching has got to in the first quarter */
    int64_t next_quarter; /* in bytes */
} step_sweep;

OW_INLINE char *row_in(ow_block state, const step_sweep *sweep, int64_t first, int r) {
    return state.data + (first + r * (sweep->rows / ROWS)) * state.row_stride;
}

/* Once for each line of ROWS rows. The first sweep takes two of the quarters, the second the
 * others. */
OW_INLINE void prefetch_next(uintptr_t *next, int64_t quarter) {
    ow_prefetch(*next);
    ow_prefetch(*next + (uintptr_t)quarter);
    *next += OW_CACHE_LINE;
}

OW_INLINE vf load_vector(const char *row, int64_t c) {
    return vf_load(row + c * (int64_t)sizeof(vf), OPW_FLOAT32);
}

/* ---- S as [K, V]: the reads are sums of rows ---- */

static void read_rows(const ow_delta_task *task, step_sweep sweep) {
    vf *const reads[] = {vf_row(task->reads, OW_KEY), vf_row(task->reads, OW_QUERY)};
    vf_fill(reads[OW_KEY], 0, sweep.vectors);
    vf_fill(reads[OW_QUERY], 0, sweep.vectors);
    for (int64_t first = 0; first < sweep.rows / ROWS; first++) {
        const char *row[ROWS];
        vf reader[OW_PAIR][ROWS];
        OW_UNROLL
        for (int r = 0; r < ROWS; r++) {
            const int64_t c = first + r * (sweep.rows / ROWS);
            row[r] = row_in(sweep.from, &sweep, first, r);
            reader[OW_KEY][r] = vf_splat(ow_floats_row(task->readers, OW_KEY)[c]);
            reader[OW_QUERY][r] = vf_splat(ow_floats_row(task->readers, OW_QUERY)[c]);
        }
        for (int64_t line = 0; line < sweep.vectors; line += LINE_VECTORS) {
            prefetch_next(&sweep.next, sweep.next_quarter);
            OW_UNROLL
            for (int64_t d = 0; d < LINE_VECTORS; d++) {
                vf by_key = reads[OW_KEY][line + d], by_query = reads[OW_QUERY][line + d];
                OW_UNROLL
                for (int r = 0; r < ROWS; r++) {
                    const vf S = load_vector(row[r], line + d);
                    by_key = vf_fma(reader[OW_KEY][r], S, by_key);
                    by_query = vf_fma(reader[OW_QUERY][r], S, by_query);
                }
                reads[OW_KEY][line + d] = by_key;
                reads[OW_QUERY][line + d] = by_query;
            }
        }
    }
}

/* ---- S as [V, K]: the reads are dot products ---- */

static void read_columns(const ow_delta_task *task, step_sweep sweep) {
    const vf *key = vf_row(task->readers, OW_KEY), *query = vf_row(task->readers, OW_QUERY);
    for (int64_t first = 0; first < sweep.rows / ROWS; first++) {
        const char *row[ROWS];
        vf sums[OW_PAIR][ROWS];
        OW_UNROLL
        for (int r = 0; r < ROWS; r++) {
            row[r] = row_in(sweep.from, &sweep, first, r);
            sums[OW_KEY][r] = sums[OW_QUERY][r] = vf_splat(0);
        }
        for (int64_t line = 0; line < sweep.vectors; line += LINE_VECTORS) {
            prefetch_next(&sweep.next, sweep.next_quarter);
            OW_UNROLL
            for (int i = 0; i < LINE_VECTORS * ROWS; i++) {
                const int64_t c = line + i / ROWS, r = i % ROWS;
                const vf S = load_vector(row[r], c);
                sums[OW_KEY][r] = vf_accumulate(sums[OW_KEY][r], key[c], S);
                sums[OW_QUERY][r] = vf_accumulate(sums[OW_QUERY][r], query[c], S);
            }
        }
        OW_UNROLL
        for (int half = 0; half < OW_PAIR; half++) {
            const vf four = vf_reduce_four(sums[half]);
            OW_UNROLL
            for (int r = 0; r < ROWS; r++)
                ow_floats_row(task->reads, half)[first + r * (sweep.rows / ROWS)] = four[r];
        }
    }
}

/* ---- Either way ---- */

/* S = G S + k u. One of k and u runs along the rows, and the other down them. */
OW_INLINE void write_rows(const ow_delta_task *task, step_sweep sweep, bool is_v_first) {
    const float *k = task->writers.data, *u = task->reads.data, *decay = task->chunk_decay.data;
    const float *down = is_v_first ? u : k;
    const vf *along = (const vf *)(is_v_first ? k : u);
    for (int64_t first = 0; first < sweep.rows / ROWS; first++) {
        const char *from[ROWS];
        char *to[ROWS];
        vf factor[ROWS], row_decay[ROWS];
        OW_UNROLL
        for (int r = 0; r < ROWS; r++) {
            from[r] = row_in(sweep.from, &sweep, first, r);
            to[r] = row_in(sweep.to, &sweep, first, r);
            factor[r] = vf_splat(down[first + r * (sweep.rows / ROWS)]);
            row_decay[r] = vf_splat(is_v_first ? 0 : decay[first + r * (sweep.rows / ROWS)]);
        }
        for (int64_t line = 0; line < sweep.vectors; line += LINE_VECTORS) {
            prefetch_next(&sweep.next, sweep.next_quarter);
            OW_UNROLL
            for (int i = 0; i < ROWS * LINE_VECTORS; i++) {
                const int64_t r = i / LINE_VECTORS, c = line + i % LINE_VECTORS;
                const vf S =
                    load_vector(from[r], c) * (is_v_first ? ((const vf *)decay)[c] : row_decay[r]);
                vf_store(to[r] + c * (int64_t)sizeof(vf), OPW_FLOAT32,
                         vf_fma(factor[r], along[c], S));
            }
        }
    }
}

static void sweep_state(const ow_delta_task *task, uintptr_t next) {
    const ow_delta *op = task->op;
    const int64_t row = ow_state_row(op->state_rows, task->sequence);
    step_sweep sweep = {
        .from = ow_delta_stored_state(op->value.first_state, row, task->head),
        .to = ow_delta_stored_state(op->value.last_state, row, task->head),
        .rows = op->is_v_first ? op->V : op->K,
        .vectors = (op->is_v_first ? op->K : op->V) / VF_LANES,
        .next = next,
        .next_quarter = op->K * op->V * (int64_t)sizeof(float) / 4,
    };
    score(task);
    decay_readers(task);
    (op->is_v_first ? read_columns : read_rows)(task, sweep);
    solve(task, true);
    sweep.next += 2 * (uintptr_t)sweep.next_quarter;
    if (op->is_v_first)
        write_rows(task, sweep, true);
    else
        write_rows(task, sweep, false);
}

#endif
