/* Between floats and symmetric int8 codes. */
#ifndef OW_GEMM_QUANTIZE_H
#define OW_GEMM_QUANTIZE_H

#include "base/status.h"
#include "gemm/int8/tile.h"
#include "simd/dispatch.h"

typedef struct ow_quantizer {
    /* Writes the codes of `count` floats and returns their scale. Strides are in bytes. */
    float (*row)(int8_t *q, int64_t q_stride, const char *x, int64_t x_stride, opw_dtype dtype,
                 int64_t count);

    /* The same for each scale block of `block_size` floats, into dense codes and `blocks`. */
    void (*blocks)(int8_t *q, ow_i8_block_scale *blocks, const char *x, int64_t x_stride,
                   opw_dtype dtype, int64_t count, int64_t block_size);

    /* to[i * stride + c] = b[i, c] * scale[c], for `depth` k and all nr columns of a panel. */
    void (*dequantize_panel)(float *to, int64_t stride, const char *panel, int nr, int64_t depth,
                             const float *scale);
} ow_quantizer;

OW_SIMD_DECLARE(ow_quantizer, ow_quantize);

/* For an op's attribute `block_size`, which becomes the scale block of its products. */
static inline opw_status ow_check_block_size(const char *op, int64_t block_size) {
    if (block_size == 0 || block_size == 64 || block_size == 128)
        return OPW_OK;
    return ow_fail(OPW_ERROR_ARGUMENT, op, "`block_size` must be 64 or 128, got %lld",
                   (long long)block_size);
}

#endif
