#include "gemm/quantize.h"

#include <float.h>

#include "base/view.h"
#include "simd/simd.h"

/* Strided rows are copied to the stack in spans of this many elements. */
enum { SPAN = 512 };

/* Below this peak, values are first lifted by 2^64, so that 127 / peak stays finite. */
static const float TINY = 0x1p-100f;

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

/* q = round(x * lift * factor). Prefetches `ahead` bytes past x, where the next row often is. */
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
                            int64_t x_stride, int64_t count) {
    const int64_t size = ow_dtype_size(dtype);
    const bool is_dense = q_stride == 1 && x_stride == size;
    char values[SPAN * sizeof(float)];
    int8_t codes[SPAN];

    vi largest = vi_splat(0);
    if (x_stride == size)
        largest = largest_magnitude(largest, x, dtype, count);
    else
        for (int64_t i = 0; i < count; i += SPAN) {
            const int64_t length = ow_min(SPAN, count - i);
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

    const float lift = peak < TINY ? 0x1p64f : 1, factor = 127 / (peak * lift);
    if (is_dense)
        write_codes(q, x, dtype, count, lift, factor, count * size);
    else
        for (int64_t i = 0; i < count; i += SPAN) {
            const int64_t length = ow_min(SPAN, count - i);
            ow_copy_strided(values, size, x + i * x_stride, x_stride, length, size);
            write_codes(codes, values, dtype, length, lift, factor, 0);
            ow_copy_strided((char *)q + i * q_stride, q_stride, (const char *)codes, 1, length, 1);
        }
    return peak / 127;
}

static float quantize_row(int8_t *q, int64_t q_stride, const char *x, int64_t x_stride,
                          opw_dtype dtype, int64_t count) {
    switch (dtype) {
    case OPW_BFLOAT16: return quantize_as(OPW_BFLOAT16, q, q_stride, x, x_stride, count);
    case OPW_FLOAT16: return quantize_as(OPW_FLOAT16, q, q_stride, x, x_stride, count);
    default: return quantize_as(OPW_FLOAT32, q, q_stride, x, x_stride, count);
    }
}

/* Lane i is the largest magnitude of block i, or 0 past the end. */
OW_INLINE vf peaks_of_blocks(opw_dtype dtype, const char *x, int64_t count, int64_t block_size) {
    vf largest[VF_LANES] = {0};
    for (int64_t i = 0, k = 0; k < count; i++, k += block_size)
        largest[i] = (vf)largest_magnitude(vi_splat(0), x + k * ow_dtype_size(dtype), dtype,
                                           ow_min(block_size, count - k));
    vf_transpose(largest);
    vi peaks = (vi)largest[0];
    OW_UNROLL
    for (int i = 1; i < VF_LANES; i++)
        peaks = vi_max(peaks, (vi)largest[i]);
    return (vf)peaks;
}

/* VF_LANES scale blocks share their reductions and divisions. One that is strided, tiny, zero or
 * not finite is left to quantize_row. */
OW_INLINE void quantize_blocks_as(opw_dtype dtype, int8_t *q, ow_i8_block_scale *blocks,
                                  const char *x, int64_t x_stride, int64_t count,
                                  int64_t block_size) {
    const int64_t size = ow_dtype_size(dtype);
    for (int64_t k = 0; k < count;) {
        const int64_t end = ow_min(k + VF_LANES * block_size, count);
        const vf peaks = x_stride == size
                             ? peaks_of_blocks(dtype, x + k * size, end - k, block_size)
                             : vf_splat(0);
        const vf factors = 127 / peaks, scales = peaks / 127;
        for (int i = 0; k < end; i++, k += block_size, blocks++) {
            const int64_t length = ow_min(block_size, count - k);
            if (peaks[i] >= TINY && peaks[i] <= FLT_MAX) {
                write_codes(q + k, x + k * size, dtype, length, 1, factors[i], count * size);
                blocks->scale = scales[i];
            } else {
                blocks->scale = quantize_row(q + k, 1, x + k * x_stride, x_stride, dtype, length);
            }
        }
    }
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

static void dequantize_panel(float *to, int64_t stride, const char *panel, int nr, int64_t depth,
                             const float *scale) {
    for (int64_t k = 0; k < depth; k += OW_I8_GROUP)
        for (int c = 0; c < nr; c += VF_LANES) {
            const vu groups = (vu)vi_load(panel + k * nr + c * OW_I8_GROUP) ^ OW_I8_TO_UNSIGNED;
            OW_UNROLL
            for (int i = 0; i < OW_I8_GROUP; i++) {
                const vi weights = (vi)(groups >> 8 * i & 0xff) - 128;
                vf_store(to + (k + i) * stride + c, OPW_FLOAT32,
                         vi_to_float(weights) * vf_load(scale + c, OPW_FLOAT32));
            }
        }
}

const ow_quantizer OW_SIMD_NAME(ow_quantize) = {quantize_row, quantize_blocks, dequantize_panel};
