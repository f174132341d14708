#include "ops/quant/quantize.h"

#include "core/view.h"
#include "simd/simd.h"

/* Strided rows pass through the stack in pieces of this many elements. */
enum { PIECE = 512 };

/* Magnitudes order as their bits do, with NaN above infinity, so one integer max finds all. */
OW_INLINE vi largest_magnitude(vi largest, const char *x, opw_dtype dtype, int64_t count) {
    const int64_t size = ow_dtype_size(dtype);
    vi other = largest;
    int64_t i = 0;
    for (; i + 2 * VF_LANES <= count; i += 2 * VF_LANES) {
        largest = vi_max(largest, (vi)vf_load(x + i * size, dtype) & OW_F32_MAGNITUDE);
        other = vi_max(other, (vi)vf_load(x + (i + VF_LANES) * size, dtype) & OW_F32_MAGNITUDE);
    }
    for (; i < count; i += VF_LANES) {
        const vf tail = vf_load_part(x + i * size, dtype, ow_min(count - i, VF_LANES));
        largest = vi_max(largest, (vi)tail & OW_F32_MAGNITUDE);
    }
    return vi_max(largest, other);
}

/* `ahead` is the distance to what is likely read next; it is fetched while the vector units work.
 */
OW_INLINE void write_codes(int8_t *q, const char *x, opw_dtype dtype, int64_t count, float lift,
                           float factor, int64_t ahead) {
    const int64_t size = ow_dtype_size(dtype);
    int64_t i = 0;
    for (; i + VF_LANES <= count; i += VF_LANES) {
        ow_prefetch((uintptr_t)x + (uintptr_t)(i * size + ahead));
        vi_store_int8(q + i, vf_round(vf_load(x + i * size, dtype) * lift * factor));
    }
    if (i < count) {
        const vf tail = vf_load_part(x + i * size, dtype, count - i);
        vi_store_int8_part(q + i, vf_round(tail * lift * factor), count - i);
    }
}

OW_INLINE float quantize_as(opw_dtype dtype, int8_t *q, int64_t q_stride, const char *x,
                            int64_t x_stride, int64_t count, int64_t ahead) {
    const int64_t size = ow_dtype_size(dtype);
    const bool is_dense = q_stride == 1 && x_stride == size;
    char values[PIECE * sizeof(float)];
    int8_t codes[PIECE];

    vi largest = vi_splat(0);
    if (x_stride == size)
        largest = largest_magnitude(largest, x, dtype, count);
    else
        for (int64_t i = 0; i < count; i += PIECE) {
            const int64_t length = ow_min(PIECE, count - i);
            ow_copy_strided(values, size, x + i * x_stride, x_stride, length, size);
            largest = largest_magnitude(largest, values, dtype, length);
        }
    const int32_t bits = vi_reduce_max(largest);
    const float peak = ow_f32_from_bits((uint32_t)bits);
    if (bits == 0 || bits >= OW_F32_INFINITY) {
        for (int64_t i = 0; i < count; i++)
            q[i * q_stride] = 0;
        return ow_unify_nan(peak);
    }

    const float lift = peak < 0x1p-100f ? 0x1p64f : 1, factor = 127 / (peak * lift);
    if (is_dense)
        write_codes(q, x, dtype, count, lift, factor, ahead);
    else
        for (int64_t i = 0; i < count; i += PIECE) {
            const int64_t length = ow_min(PIECE, count - i);
            ow_copy_strided(values, size, x + i * x_stride, x_stride, length, size);
            write_codes(codes, values, dtype, length, lift, factor, 0);
            ow_copy_strided((char *)q + i * q_stride, q_stride, (const char *)codes, 1, length, 1);
        }
    return peak / 127;
}

static float quantize_row(int8_t *q, int64_t q_stride, const char *x, int64_t x_stride,
                          opw_dtype dtype, int64_t count) {
    const int64_t next_row = count * ow_dtype_size(dtype);
    switch (dtype) {
    case OPW_BFLOAT16: return quantize_as(OPW_BFLOAT16, q, q_stride, x, x_stride, count, next_row);
    case OPW_FLOAT16: return quantize_as(OPW_FLOAT16, q, q_stride, x, x_stride, count, next_row);
    default: return quantize_as(OPW_FLOAT32, q, q_stride, x, x_stride, count, next_row);
    }
}

OW_INLINE void quantize_blocks_as(opw_dtype dtype, int8_t *q, ow_i8_block_scale *blocks,
                                  const char *x, int64_t x_stride, int64_t count,
                                  int64_t block_size) {
    for (int64_t i = 0; i < count; i += block_size, blocks++)
        blocks->scale = quantize_as(dtype, q + i, 1, x + i * x_stride, x_stride,
                                    ow_min(block_size, count - i), count * ow_dtype_size(dtype));
}

static void quantize_blocks(int8_t *q, ow_i8_block_scale *blocks, const char *x, int64_t x_stride,
                            opw_dtype dtype, int64_t count, int64_t block_size) {
    if (dtype == OPW_BFLOAT16)
        quantize_blocks_as(OPW_BFLOAT16, q, blocks, x, x_stride, count, block_size);
    else if (dtype == OPW_FLOAT16)
        quantize_blocks_as(OPW_FLOAT16, q, blocks, x, x_stride, count, block_size);
    else
        quantize_blocks_as(OPW_FLOAT32, q, blocks, x, x_stride, count, block_size);
}

const ow_quantizer OW_SIMD_NAME(ow_quantize) = {quantize_row, quantize_blocks};
