/* The compressor's arithmetic outside the matrix products, on dense rows at any alignment. */
#ifndef OW_OPS_COMPRESSOR_KERNEL_H
#define OW_OPS_COMPRESSOR_KERNEL_H

#include "simd/dispatch.h"

/* A sum over the slots adds partial sums of this many terms. A single float32 accumulator would
 * lose 0.4% at the longest window. */
enum { OW_SLOTS_IN_A_SUM = 1024 };

typedef struct ow_pooling {
    /* gate = softmax(gate), then pooled = sum(gate * value), both down the `slots` rows. Rows are
     * `stride` floats apart, and their `count` channels are padded to whole vectors. */
    void (*pool)(float *pooled, float *gate, const float *value, int64_t slots, int64_t stride,
                 int64_t count);

    /* pooled += score * value */
    void (*add_weighted)(float *pooled, const char *score, const char *value, int64_t count);

    /* dZ = grad * score * (value - pooled), or dV = grad * score if `value` is NULL. */
    void (*slot_gradient)(float *to, const float *grad, const char *score, const char *value,
                          const float *pooled, int64_t count);
} ow_pooling;

OW_SIMD_DECLARE(ow_pooling, ow_pooling_kernels);

#endif
