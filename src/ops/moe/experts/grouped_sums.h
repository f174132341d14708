/* Sums over each group's rows: the gradients of the weights and the bias of a grouped product.
 * Group g has the rows from offsets[g] up to offsets[g + 1]; without any it gets zeros. */
#ifndef OW_OPS_MOE_EXPERTS_GROUPED_SUMS_H
#define OW_OPS_MOE_EXPERTS_GROUPED_SUMS_H

#include "ops/moe/experts/grouped.h"

/* out[g, n, k] = sum over r of left[r, n] * right[r, k] */
typedef struct ow_outer_sums {
    ow_stack out;
    ow_rows left, right; /* a plan reads only their layouts */
    int64_t most_rows;
    const int64_t *offsets;
} ow_outer_sums;

/* Raises the plan's scratch to what they need. */
void ow_outer_sums_plan(const ow_outer_sums *sums, opw_plan *plan);
void ow_outer_sums_run(const ow_outer_sums *sums, const ow_cpu *cpu, const ow_team *team);

/* out[g, n] = sum over r of weight[route[r]] * rows[r, n] */
typedef struct ow_column_sums {
    const ow_view *out;
    ow_rows rows;
    const ow_view *weights; /* or NULL for ones */
    const int64_t *offsets;
} ow_column_sums;

void ow_column_sums_run(const ow_column_sums *sums, const ow_cpu *cpu, const ow_team *team);

#endif
