/* Runs of f32, bf16 or f16 to and from dense f32. Strides are in bytes. */
#ifndef OW_SIMD_CONVERT_H
#define OW_SIMD_CONVERT_H

#include "simd/dispatch.h"

typedef struct ow_converter {
    void (*widen)(float *to, const char *from, int64_t stride, opw_dtype dtype, int64_t count);
    void (*narrow)(char *to, int64_t stride, opw_dtype dtype, const float *from, int64_t count);
    void (*add_wide)(double *to, const float *from, int64_t count);
} ow_converter;

OW_SIMD_DECLARE(ow_converter, ow_convert);

#endif
