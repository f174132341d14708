/* gated_activation and its gradient, in one pass over a block of rows and columns. */
#ifndef OW_OPS_ACTIVATION_GATED_KERNEL_H
#define OW_OPS_ACTIVATION_GATED_KERNEL_H

#include "base/gating.h"
#include "core/call.h"
#include "simd/dispatch.h"

/* The operands of either op. Tensors that the call lacks are NULL. */
typedef struct ow_gating_call {
    const ow_view *gate, *up, *out, *out_grad, *gate_grad, *up_grad;
    ow_gating gating;
} ow_gating_call;

ow_gating_call ow_gating_call_of(const ow_call *call);

typedef struct ow_gating_task {
    const ow_gating_call *op;
    opw_dtype dense; /* see simd/spans.h */
    int64_t first_row, end_row, first_column, end_column;
} ow_gating_task;

typedef void ow_gating_kernel(const ow_gating_task *task);

/* Each is forward, then backward. The first three have no clamps. */
typedef struct ow_gating_kernels {
    ow_gating_kernel *silu[2], *gelu[2], *gelu_tanh[2], *any[2];
} ow_gating_kernels;

OW_SIMD_DECLARE(ow_gating_kernels, ow_gating_rows);

#endif
