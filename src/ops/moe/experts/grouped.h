/* Grouped products: each run of rows times a matrix of its own, on either matrix engine.
 *
 * The runs are cut into blocks of rows, by their lengths alone. A task is a block times some of the
 * columns, as many as keep it a small part of a thread's share, so one busy group spreads over all
 * threads. A block with few rows takes the weights as they stream by. */
#ifndef OW_OPS_MOE_EXPERTS_GROUPED_H
#define OW_OPS_MOE_EXPERTS_GROUPED_H

#include "core/plan.h"
#include "ops/moe/rows.h"

/* ---- Matrices ---- */

/* [groups, n, k]: floats, int8, or uint8 for what `pack` makes of each. Strides are in bytes. */
typedef struct ow_stack {
    char *data;
    opw_dtype dtype;
    int64_t groups, n, k;
    int64_t group_stride, n_stride, k_stride;
} ow_stack;

static inline ow_stack ow_stack_of(const ow_view *view) {
    return (ow_stack){view->data,     view->dtype,     view->shape[0],  view->shape[1],
                      view->shape[2], view->stride[0], view->stride[1], view->stride[2]};
}

static inline ow_stack ow_stack_transposed(ow_stack of) {
    return (ow_stack){of.data, of.dtype,        of.groups,   of.k,
                      of.n,    of.group_stride, of.k_stride, of.n_stride};
}

/* ---- Blocks ---- */

typedef struct ow_row_block {
    int64_t group, row, rows;
} ow_row_block;

typedef struct ow_row_blocks {
    const ow_row_block *block;
    int64_t count;
} ow_row_blocks;

/* The most rows in a block, when all groups together have up to `rows`. */
int64_t ow_rows_in_a_block(int64_t rows, const ow_cpu *cpu);
int64_t ow_row_blocks_bytes(int64_t rows, int64_t groups, const ow_cpu *cpu);

/* Group g has the rows from offsets[g] up to offsets[g + 1]. */
ow_row_blocks ow_row_blocks_cut(char *memory, const int64_t *offsets, int64_t groups,
                                int64_t block_rows);

/* ---- out[r] = weights[g] . in[r] + bias[g] ---- */

typedef struct ow_grouped {
    ow_stack weights;
    const ow_view *scale; /* [groups, n], for int8 */
    const ow_view *bias;  /* [groups, n], or NULL */
    ow_rows in, out;      /* a plan reads only the layout of `in` */
    int64_t most_rows;    /* of all groups together */
    int64_t block_size;   /* for int8: the elements of `in` that share a scale, or 0 for a row */
} ow_grouped;

/* The cycles of one thread, roughly. */
double ow_grouped_cycles(const ow_grouped *product);

/* Sets the plan's ISA and raises its scratch to what the product needs. */
void ow_grouped_plan(const ow_grouped *product, opw_plan *plan);

void ow_grouped_run(const ow_grouped *product, ow_row_blocks blocks, const ow_cpu *cpu,
                    const ow_team *team);

/* The columns of each task of one of the blocks. */
int64_t ow_grouped_task_columns(const ow_grouped *product, ow_row_blocks blocks, int64_t index,
                                const ow_cpu *cpu, int threads);

#endif
