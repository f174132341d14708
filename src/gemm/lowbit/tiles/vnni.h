/* Low-bit products on vpdpbusd, which takes narrow and wide weights alike. */
#ifndef OW_GEMM_LOWBIT_TILES_VNNI_H
#define OW_GEMM_LOWBIT_TILES_VNNI_H

#include "gemm/lowbit/tiles/x86.h"
#include "simd/vnni.h"

enum { OFFSET = 128, NARROW_RUN = OW_LOWBIT_MAX_BLOCK, WIDE_SIZE = 1 };

OW_INLINE vi begin_run(vi zeros, const ow_lowbit_run *run, bool is_narrow) {
    (void)is_narrow;
    return pair_products(zeros, load_sums(run));
}

OW_INLINE vi weights_of(vi bytes, int part, bool is_narrow) {
    (void)part, (void)is_narrow;
    return bytes;
}

OW_INLINE vi multiply_add(vi acc, vi weights, vi a, bool is_narrow) {
    (void)is_narrow;
    return vi_add_byte_products(acc, weights, a);
}

OW_INLINE vi end_run(vi acc, bool is_narrow) {
    (void)is_narrow;
    return acc;
}

#include "gemm/lowbit/tiles/body.h"

#endif
