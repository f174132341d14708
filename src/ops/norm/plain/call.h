/* The operands of rmsnorm, layer_norm or their gradients. */
#ifndef OW_OPS_NORM_PLAIN_CALL_H
#define OW_OPS_NORM_PLAIN_CALL_H

#include "core/call.h"

/* Tensors that the call lacks are NULL. */
typedef struct ow_norm {
    const ow_view *input, *weight, *bias, *residual, *post_residual, *out, *sum;
    const ow_view *out_grad, *sum_grad;
    const ow_view *input_grad, *weight_grad, *bias_grad, *residual_grad, *post_residual_grad;
    int64_t D;
    double eps;
    float input_scale, weight_offset;
    bool centres; /* layer_norm does */
} ow_norm;

ow_norm ow_norm_of(const ow_call *call);

#endif
