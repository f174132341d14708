/* An ow_gating on one element, in doubles. */
#ifndef OW_REFERENCE_GATING_H
#define OW_REFERENCE_GATING_H

#include <math.h>

#include "base/gating.h"

/* Leaves the derivative in *slope. */
static inline double ow_activate(const ow_gating *gating, double z, double *slope) {
    const double root = sqrt(2 / M_PI), inner = root * (z + 0.044715 * z * z * z);
    const double sigmoid = 1 / (1 + exp(-gating->alpha * z)), phi = erfc(-z / M_SQRT2) / 2;
    const double half = 1 / (1 + exp(-2 * inner)); /* (1 + tanh(inner)) / 2 */
    switch (gating->function) {
    case OW_SILU:
        *slope = sigmoid + z * gating->alpha * sigmoid * (1 - sigmoid);
        return z * sigmoid;
    case OW_GELU: *slope = phi + z * root / 2 * exp(-z * z / 2); return z * phi;
    case OW_GELU_TANH:
        *slope = half + 2 * z * half * (1 - half) * root * (1 + 3 * 0.044715 * z * z);
        return z * half;
    case OW_RELU: *slope = z > 0; return z < 0 ? 0 : z;
    case OW_SIGMOID: *slope = sigmoid * (1 - sigmoid); return sigmoid;
    case OW_SIGMOID_SQRT: {
        const double size = sqrt(fmax(fabs(z), 1e-6));
        const double s = 1 / (1 + exp(z > 0 ? -size : z < 0 ? size : z));
        *slope = s * (1 - s) * (fabs(z) < 1e-6 ? 0 : 0.5 / size);
        return s;
    }
    default: *slope = z < 0 ? 0 : 2 * z; return z < 0 ? 0 : z * z;
    }
}

/* Returns the result, and replaces the inputs by their gradients, where its own is `grad`. `up` is
 * NULL if there is none. */
static inline double ow_gated(const ow_gating *gating, double *gate, double *up, double grad) {
    const double limit = gating->limit;
    const bool is_cut = !gating->limit_after_activation && *gate > limit;
    double slope, left = ow_activate(gating, is_cut ? limit : *gate, &slope), right = 1;
    if (is_cut || (gating->limit_after_activation && left > limit))
        slope = 0;
    if (gating->limit_after_activation && left > limit)
        left = limit;
    if (up) {
        right = (fabs(*up) > limit ? copysign(limit, *up) : *up) + gating->up_offset;
        *up = grad * left * !(fabs(*up) > limit);
    }
    *gate = grad * slope * right;
    return left * right;
}

#endif
