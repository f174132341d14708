/* Quantizing one row, for quantize_per_token and for the int8 products. */
#ifndef OW_OPS_LINEAR_W8A8_QUANTIZE_H
#define OW_OPS_LINEAR_W8A8_QUANTIZE_H

#include "base/status.h"
#include "gemm/int8/int8.h"
#include "simd/dispatch.h"

/* Strides are in bytes. */
typedef struct ow_quantizer {
    /* Writes the codes of `count` floats and returns their scale. */
    float (*row)(int8_t *q, int64_t q_stride, const char *x, int64_t x_stride, opw_dtype dtype,
                 int64_t count);
    /* The same for each block of `block_size` floats, into dense codes and `blocks`. */
    void (*blocks)(int8_t *q, ow_i8_block_scale *blocks, const char *x, int64_t x_stride,
                   opw_dtype dtype, int64_t count, int64_t block_size);
} ow_quantizer;

OW_SIMD_DECLARE(ow_quantizer, ow_quantize);

/* Makes the row of the int8 engine at `a`, and returns the scale of the whole row. */
static inline float ow_quantize_into(char *a, const ow_i8_tiling *tiling,
                                     const ow_quantizer *quantizer, const char *x, int64_t x_stride,
                                     opw_dtype dtype) {
    const ow_i8_problem *problem = &tiling->problem;
    if (problem->k == 0)
        return 0;
    if (!problem->scale_block)
        return quantizer->row((int8_t *)a, 1, x, x_stride, dtype, problem->k);
    quantizer->blocks((int8_t *)a, ow_i8_blocks_of(tiling, a), x, x_stride, dtype, problem->k,
                      problem->scale_block);
    return 1;
}

static inline opw_status ow_check_block_size(const char *op, int64_t block_size) {
    if (block_size == 0 || block_size == 64 || block_size == 128)
        return OPW_OK;
    return ow_fail(OPW_ERROR_ARGUMENT, op, "`block_size` must be 64 or 128, got %lld",
                   (long long)block_size);
}

#endif
