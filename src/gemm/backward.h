/* The gradients of a product (gemm.h) with float weights. That of its input is one more product,
 * with the weights transposed. The others are sums over each group's rows, and zero without any. */
#ifndef OW_GEMM_BACKWARD_H
#define OW_GEMM_BACKWARD_H

#include "gemm/gemm.h"

/* ---- out[g, i, j] = sum over r of left[r, i] * right[r, j] ---- */

typedef struct ow_weight_grad {
    ow_weights out;
    ow_rows left, right; /* a plan reads only their layouts */
    int64_t m;           /* the rows of all groups together, at most */
} ow_weight_grad;

typedef struct ow_weight_grad_plan {
    ow_float_tiling tiling;
    bool transposes; /* so that the epilogue stores along the denser axis of `out` */
    const ow_converter *convert;
} ow_weight_grad_plan;

/* The cycles that storing so many gradients adds to those of the input's gradient. */
static inline double ow_weight_grad_store_cycles(int64_t elements) {
    enum { ELEMENTS_PER_CYCLE = 4 };
    return (double)elements / ELEMENTS_PER_CYCLE;
}

/* Raises the op's scratch to what it needs. */
void ow_weight_grad_choose(ow_weight_grad_plan *plan, ow_weight_grad grad, opw_plan *op_plan);
void ow_weight_grad_run(const ow_weight_grad_plan *plan, ow_weight_grad grad,
                        const int64_t *offsets, const ow_team *team);

/* ---- out[g, j] = sum over r of factors[rows.index[r]] * rows[r, j] ---- */

typedef struct ow_bias_grad {
    const ow_view *out; /* [groups, n] or [n] */
    ow_rows rows;
    const ow_view *factors; /* or NULL for ones */
} ow_bias_grad;

void ow_bias_grad_run(const ow_converter *convert, const ow_bias_grad *grad, const int64_t *offsets,
                      const ow_team *team);

/* ---- All three, as the whole of an op ---- */

typedef struct ow_layer_grad {
    const ow_view *x, *weight, *out_grad;
    const ow_view *x_grad, *weight_grad, *bias_grad; /* each may be NULL */
    int64_t m;
} ow_layer_grad;

/* Leaves only the kernel's name and the shared workspace to the op. */
void ow_layer_grad_plan(opw_plan *op_plan, const ow_layer_grad *layer);
void ow_layer_grad_run(const opw_plan *op_plan, const ow_layer_grad *layer, const int64_t *offsets,
                       const ow_team *team);

#endif
