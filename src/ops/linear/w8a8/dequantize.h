/* int8 weights as floats, for the gradient of quant_linear. */
#ifndef OW_OPS_LINEAR_W8A8_DEQUANTIZE_H
#define OW_OPS_LINEAR_W8A8_DEQUANTIZE_H

#include "simd/dispatch.h"

typedef struct ow_dequantizer {
    /* to[i, c] = b[i, c] * scale[c] for the `depth` k and all `width` columns of a panel. */
    void (*panel)(float *to, int64_t stride, const char *panel, int width, int64_t depth,
                  const float *scale);
} ow_dequantizer;

OW_SIMD_DECLARE(ow_dequantizer, ow_dequantize);

#endif
