/* The vector layer without intrinsics: the compiler maps it to SSE2, NEON or scalars. */
#ifndef OW_SIMD_PORTABLE_H
#define OW_SIMD_PORTABLE_H

#include "simd/shuffle.h"

#define OW_SIMD_NAME(name) name##_portable
#define OW_SIMD_ISA OW_ISA_PORTABLE

enum { VF_LANES = 4, VF_REGISTERS = 16 };
typedef float vf __attribute__((vector_size(16)));
typedef int32_t vi __attribute__((vector_size(16)));
typedef uint32_t vu __attribute__((vector_size(16)));
typedef double vd __attribute__((vector_size(16)));
typedef vi vmask;

OW_INLINE vf vf_splat(float value) {
    return (vf){value, value, value, value};
}

OW_INLINE vi vi_splat(int32_t value) {
    return (vi){value, value, value, value};
}

OW_INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}

OW_INLINE vmask vf_greater(vf a, vf b) {
    return a > b;
}

OW_INLINE vmask vf_is_nan(vf value) {
    return value != value; // NOLINT(misc-redundant-expression)
}

OW_INLINE vf vf_select(vmask mask, vf if_set, vf if_clear) {
    return (vf)((mask & (vi)if_set) | (~mask & (vi)if_clear));
}

OW_INLINE vf vf_unify_nan(vf value) {
    return vf_select(vf_is_nan(value), (vf)vi_splat(OW_F32_NAN), value);
}

OW_INLINE vf vf_min(vf a, vf b) {
    return vf_select(a < b, a, b);
}

OW_INLINE vf vf_max(vf a, vf b) {
    return vf_select(a > b, a, b);
}

OW_INLINE vf vf_permute(vf value, vi from) {
    from &= VF_LANES - 1;
    return (vf){value[from[0]], value[from[1]], value[from[2]], value[from[3]]};
}

OW_INLINE vi vi_max(vi a, vi b) {
    return (vi)vf_select(a > b, (vf)a, (vf)b);
}

/* In [2^23, 2^24) the ULP is 1, so the addition rounds to an integer, which the low bits hold. */
OW_INLINE vi vf_round(vf value) {
    const vf shift = vf_splat(0x1.8p23f);
    return (vi)(value + shift) - (vi)shift;
}

OW_INLINE vf vf_load(const void *from, opw_dtype dtype) {
    vf value = {0};
    for (int lane = 0; lane < VF_LANES; lane++)
        value[lane] = ow_load_f32((const char *)from + lane * ow_dtype_size(dtype), dtype);
    return value;
}

OW_INLINE void vf_store(void *to, opw_dtype dtype, vf value) {
    for (int lane = 0; lane < VF_LANES; lane++)
        ow_store_f32((char *)to + lane * ow_dtype_size(dtype), dtype, value[lane]);
}

OW_INLINE void vi_store_int8(int8_t *to, vi value) {
    for (int lane = 0; lane < VF_LANES; lane++)
        to[lane] = (int8_t)value[lane];
}

OW_INLINE void vf_transpose(vf rows[VF_LANES]) {
    u8x16_transpose((u8x16 *)rows, VF_LANES, sizeof(float));
}

OW_INLINE vd vd_widen(vf value, int half) {
    return (vd){value[2 * half], value[2 * half + 1]};
}

OW_INLINE vmask vd_greater(vd a, vd b) {
    return (vmask)(a > b);
}

#endif
