/* Scalar conversions between f32 and the 16-bit floats, as every ISA must reproduce them.
 *
 * Narrowing rounds to nearest even, keeps subnormals, overflows to infinity and turns every NaN
 * into the positive quiet one: CPUs disagree on the sign and payload of a computed NaN.
 * All are free of branches, so that compilers vectorise loops over them. */
#ifndef OW_BASE_HALF_H
#define OW_BASE_HALF_H

#include "base/base.h"

enum { OW_F32_NAN = 0x7fc00000, OW_F32_INFINITY = 0x7f800000, OW_F32_MAGNITUDE = 0x7fffffff };

static inline uint32_t ow_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float ow_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float ow_unify_nan(float value) {
    return value == value ? value : ow_f32_from_bits(OW_F32_NAN);
}

static inline float ow_bf16_to_f32(uint16_t half) {
    return ow_f32_from_bits((uint32_t)half << 16);
}

static inline uint16_t ow_f32_to_bf16(float value) {
    const uint32_t bits = ow_f32_bits(ow_unify_nan(value));
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float ow_f16_to_f32(uint16_t half) {
    const uint32_t magnitude = half & 0x7fffu, shifted = magnitude << 13;
    const uint32_t subnormal = ow_f32_bits((float)(int32_t)magnitude * 0x1p-24f);
    const uint32_t normal = shifted + ((127 - 15) << 23);
    const uint32_t special = shifted | (magnitude > 0x7c00 ? OW_F32_NAN : OW_F32_INFINITY);
    const uint32_t finite = magnitude < 0x400 ? subnormal : normal;
    return ow_f32_from_bits((half & 0x8000u) << 16 | (magnitude < 0x7c00 ? finite : special));
}

static inline uint16_t ow_f32_to_f16(float value) {
    const uint32_t bits = ow_f32_bits(value), magnitude = bits & OW_F32_MAGNITUDE;
    /* Below 2^-14 the step is 2^-24, which is the last place of a sum in [0.5, 1). */
    const uint32_t subnormal = ow_f32_bits(ow_f32_from_bits(magnitude) + 0.5f) - ow_f32_bits(0.5f);
    const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < ow_f32_bits(0x1p-14f) ? subnormal : normal;
    const uint32_t number = magnitude < ow_f32_bits(0x1p16f) ? finite : 0x7c00;
    return (uint16_t)(magnitude > OW_F32_INFINITY ? 0x7e00 : (bits >> 16 & 0x8000) | number);
}

/* One f32, bf16 or f16 at any address. */
OW_INLINE float ow_load_f32(const void *from, opw_dtype dtype) {
    if (dtype == OPW_FLOAT32) {
        float value;
        memcpy(&value, from, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, from, sizeof half);
    return dtype == OPW_BFLOAT16 ? ow_bf16_to_f32(half) : ow_f16_to_f32(half);
}

OW_INLINE void ow_store_f32(void *to, opw_dtype dtype, float value) {
    if (dtype == OPW_FLOAT32) {
        memcpy(to, &value, sizeof value);
        return;
    }
    const uint16_t half = dtype == OPW_BFLOAT16 ? ow_f32_to_bf16(value) : ow_f32_to_f16(value);
    memcpy(to, &half, sizeof half);
}

#endif
