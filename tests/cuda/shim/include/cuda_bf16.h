/* CUDA's bf16, with its conversions alone. Narrowing gives CUDA's NaN, which is not the CPU's. */
#ifndef OW_SHIM_CUDA_BF16_H
#define OW_SHIM_CUDA_BF16_H

#include "base/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)

struct __nv_bfloat16 {
    uint16_t shim_bits;
};

inline __nv_bfloat16 __ushort_as_bfloat16(uint16_t bits) {
    return {bits};
}

inline float __bfloat162float(__nv_bfloat16 value) {
    return ow_bf16_to_f32(value.shim_bits);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
    return {value == value ? ow_f32_to_bf16(value) : uint16_t{0x7fff}};
}

// NOLINTEND(bugprone-reserved-identifier)

#endif
