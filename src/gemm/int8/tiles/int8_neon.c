/* int8 micro-kernels on smull and sadalp. Two products can overflow an int16, so each is added on
 * its own. Operands have the first two k of each lane in their low half, and the other two in the
 * high one.
 */
#ifndef OW_TIER_NEON
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8/tiles/arm.h"

OW_INLINE vi weights_of(vi bytes, int part) {
    typedef uint16_t pairs __attribute__((vector_size(16)));
    (void)part;
    return (vi)OW_SHUFFLE(pairs, bytes, bytes, 0, 2, 4, 6, 1, 3, 5, 7);
}

OW_INLINE vi load_row(const char *a) {
    return weights_of(vi_load(a), 0);
}

OW_INLINE vi load_group(const char *a) {
    return weights_of(vi_splat(*(const int32_t *)a), 0);
}

OW_INLINE vi multiply_add(vi acc, vi weights, vi a) {
    const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)a;
    return vpadalq_s16(vpadalq_s16(acc, vmull_s8(vget_low_s8(w), vget_low_s8(x))),
                       vmull_high_s8(w, x));
}

#define multiply_group multiply_add

#include "gemm/int8/tiles/body.h"

const ow_i8_tier ow_i8_neon = {.isa = OW_ISA_NEON, .macs_per_cycle = 8, OW_I8_BODY};
