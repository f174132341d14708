/* The operands of rmsnorm_gated or its gradient. */
#ifndef OW_OPS_NORM_GATED_CALL_H
#define OW_OPS_NORM_GATED_CALL_H

#include "core/call.h"

/* Tensors that the call lacks are NULL. */
typedef struct ow_gated_norm {
    const ow_view *x, *weight, *bias, *z, *out;
    const ow_view *out_grad, *x_grad, *weight_grad, *bias_grad, *z_grad;
    int64_t rows, D, group_size, groups;
    double eps;
    bool gates_first, is_sigmoid; /* otherwise the activation is silu */
} ow_gated_norm;

ow_gated_norm ow_gated_norm_of(const ow_call *call);

#endif
