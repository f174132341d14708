/* The activation between an expert's two products, on dense rows of f32. */
#ifndef OW_OPS_MOE_EXPERTS_KERNEL_H
#define OW_OPS_MOE_EXPERTS_KERNEL_H

#include "base/gating.h"
#include "generated/moe.h"
#include "simd/dispatch.h"

typedef struct ow_activation {
    ow_gating gating;
    ow_moe_gate_layout layout;
    int64_t width; /* of `hidden` */
} ow_activation;

/* From the attributes of any of the three ops, for N channels. */
ow_activation ow_activation_of(const ow_call *call, int64_t channels);

typedef struct ow_activator {
    void (*forward)(const ow_activation *activation, float *hidden, const float *gate_up);
    /* Takes factor * hidden_grad as the gradient of `hidden`, and gives `hidden` too. */
    void (*backward)(const ow_activation *activation, float *hidden, float *gate_up_grad,
                     const float *gate_up, float factor, const float *hidden_grad);
} ow_activator;

OW_SIMD_DECLARE(ow_activator, ow_moe_activate);

/* A call of group_moe_experts_grad, as one that wants no gradients of the weights. */
static inline ow_moe_experts_grad ow_group_experts_grad_of(const ow_call *call) {
    const ow_group_moe_experts_grad op = ow_group_moe_experts_grad_operands(call);
    return (ow_moe_experts_grad){
        .x = op.x,
        .top_k_index = op.top_k_index,
        .top_k_weights = op.top_k_weights,
        .gate_up_proj = op.gate_up_proj,
        .down_proj = op.down_proj,
        .down_bias = op.down_bias,
        .gate_up = op.gate_up,
        .out_grad = op.out_grad,
        .x_grad = op.x_grad,
        .top_k_weights_grad = op.top_k_weights_grad,
        .gate_up_bias_grad = op.gate_up_bias_grad,
        .down_bias_grad = op.down_bias_grad,
        .T = op.T,
        .k = op.k,
        .E = op.E,
        .N = op.N,
        .H = op.H,
        .I = ow_activation_of(call, op.N).width,
    };
}

#endif
