/* The vector layer on AArch64's NEON. */
#ifndef OW_SIMD_NEON_H
#define OW_SIMD_NEON_H

#include <arm_neon.h>

#include "simd/shuffle.h"

#define OW_SIMD_NAME(name) name##_neon
#define OW_SIMD_ISA OW_ISA_NEON

enum { VF_LANES = 4, VF_REGISTERS = 32 };
typedef float vf __attribute__((vector_size(16)));
typedef int32_t vi __attribute__((vector_size(16)));
typedef uint32_t vu __attribute__((vector_size(16)));
typedef double vd __attribute__((vector_size(16)));
typedef vu vmask;

OW_INLINE vf vf_splat(float value) {
    return vdupq_n_f32(value);
}

OW_INLINE vi vi_splat(int32_t value) {
    return vdupq_n_s32(value);
}

OW_INLINE vf vf_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}

OW_INLINE vmask vf_greater(vf a, vf b) {
    return vcgtq_f32(a, b);
}

OW_INLINE vmask vf_is_nan(vf value) {
    return vmvnq_u32(vceqq_f32(value, value));
}

OW_INLINE vf vf_select(vmask mask, vf if_set, vf if_clear) {
    return vbslq_f32(mask, if_set, if_clear);
}

OW_INLINE vf vf_unify_nan(vf value) {
    return vf_select(vf_is_nan(value), (vf)vi_splat(OW_F32_NAN), value);
}

/* Not fmin and fmax, which treat NaN alike in both arguments. */
OW_INLINE vf vf_min(vf a, vf b) {
    return vf_select(vf_greater(b, a), a, b);
}

OW_INLINE vf vf_max(vf a, vf b) {
    return vf_select(vf_greater(a, b), a, b);
}

OW_INLINE vf vf_permute(vf value, vi from) {
    const vu bytes = ((vu)from & (VF_LANES - 1)) * 0x04040404 + 0x03020100;
    return (vf)vqtbl1q_u8((uint8x16_t)value, (uint8x16_t)bytes);
}

OW_INLINE vi vi_max(vi a, vi b) {
    return vmaxq_s32(a, b);
}

OW_INLINE vi vf_round(vf value) {
    return vcvtnq_s32_f32(value);
}

OW_INLINE vf vf_load(const void *from, opw_dtype dtype) {
    if (dtype == OPW_FLOAT32)
        return (vf)vld1q_u8(from);
    const uint8x8_t halves = vld1_u8(from);
    return dtype == OPW_FLOAT16 ? (vf)vcvt_f32_f16(vreinterpret_f16_u8(halves))
                                : (vf)vshll_n_u16((uint16x4_t)halves, 16);
}

OW_INLINE void vf_store(void *to, opw_dtype dtype, vf value) {
    const vu bits = (vu)vf_unify_nan(value);
    if (dtype == OPW_FLOAT32)
        vst1q_u8(to, (uint8x16_t)value);
    else if (dtype == OPW_FLOAT16)
        vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((vf)bits)));
    else
        vst1_u8(to, (uint8x8_t)vaddhn_u32(bits, 0x7fff + (bits >> 16 & 1)));
}

OW_INLINE void vi_store_int8(int8_t *to, vi value) {
    const int16x4_t words = vmovn_s32(value);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    memcpy(to, &bytes, VF_LANES);
}

OW_INLINE void vf_transpose(vf rows[VF_LANES]) {
    u8x16_transpose((u8x16 *)rows, VF_LANES, sizeof(float));
}

OW_INLINE vd vd_widen(vf value, int half) {
    return half ? vcvt_high_f64_f32(value) : vcvt_f64_f32(vget_low_f32(value));
}

OW_INLINE vmask vd_greater(vd a, vd b) {
    return (vmask)vcgtq_f64(a, b);
}

#endif
