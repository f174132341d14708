/* Quantizing one row, for quantize_per_token and quant_linear. */
#ifndef OW_OPS_QUANT_QUANTIZE_H
#define OW_OPS_QUANT_QUANTIZE_H

#include "simd/dispatch.h"

typedef struct ow_quantizer {
    /* Writes the codes of `count` floats and returns their scale. Strides are in bytes. */
    float (*row)(int8_t *q, int64_t q_stride, const char *x, int64_t x_stride, opw_dtype dtype,
                 int64_t count);
} ow_quantizer;

OW_SIMD_DECLARE(ow_quantizer, ow_quantize);

#endif
