#include "ops/linear/w8a8/dequantize.h"

#include "gemm/int8/tile.h"
#include "simd/simd.h"

static void dequantize_panel(float *to, int64_t stride, const char *panel, int width, int64_t depth,
                             const float *scale) {
    for (int64_t k = 0; k < depth; k += OW_I8_GROUP)
        for (int c = 0; c < width; c += VF_LANES) {
            const vu groups = (vu)vi_load(panel + k * width + c * OW_I8_GROUP) ^ OW_I8_TO_UNSIGNED;
            OW_UNROLL
            for (int i = 0; i < OW_I8_GROUP; i++) {
                const vi weights = (vi)(groups >> 8 * i & 0xff) - 128;
                vf_store(to + (k + i) * stride + c, OPW_FLOAT32,
                         vi_to_float(weights) * vf_load(scale + c, OPW_FLOAT32));
            }
        }
}

const ow_dequantizer OW_SIMD_NAME(ow_dequantize) = {dequantize_panel};
