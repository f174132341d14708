/* The activation between the two products of a feed-forward layer:
 *
 *     f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
 *
 * simd/gating.h computes it for kernels, and reference/gating.h for references. */
#ifndef OW_BASE_GATING_H
#define OW_BASE_GATING_H

#include <stdbool.h>

/* In the order of the choices of an op's `activation`. */
typedef enum ow_nonlinearity {
    OW_SILU,
    OW_GELU,
    OW_GELU_TANH,
    OW_RELU,
    OW_RELU2,
    OW_SIGMOID,
    OW_SIGMOID_SQRT
} ow_nonlinearity;

typedef struct ow_gating {
    ow_nonlinearity function;
    float alpha, limit, up_offset;
    bool limit_after_activation;
    bool has_up; /* else the second factor is 1 */
} ow_gating;

#endif
