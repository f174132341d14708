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

#endif
