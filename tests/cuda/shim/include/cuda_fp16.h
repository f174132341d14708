/* CUDA's f16, with its conversions alone. Narrowing gives CUDA's NaN, which is not the CPU's. */
#ifndef OW_SHIM_CUDA_FP16_H
#define OW_SHIM_CUDA_FP16_H

#include "base/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)

struct __half {
    uint16_t shim_bits;
};

inline __half __ushort_as_half(uint16_t bits) {
    return {bits};
}

inline float __half2float(__half value) {
    return ow_f16_to_f32(value.shim_bits);
}

inline __half __float2half_rn(float value) {
    return {value == value ? ow_f32_to_f16(value) : uint16_t{0x7fff}};
}

// NOLINTEND(bugprone-reserved-identifier)

#endif
