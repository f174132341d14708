/* Low-bit products on 16-byte vectors that multiply signed bytes. Narrow weights are such bytes as
 * they stand; others, and their zeros, are lowered by 128. The including file defines MR and
 * add_byte_products(acc, w, a). */
#ifndef OW_GEMM_LOWBIT_TILES_SIGNED_H
#define OW_GEMM_LOWBIT_TILES_SIGNED_H

#include "gemm/lowbit/tiles/decode.h"

enum { OFFSET = OW_LOWBIT_NARROW, NARROW_RUN = OW_LOWBIT_MAX_BLOCK, WIDE_SIZE = 1 };

#define splat_zero vi_splat
#define load_zeros vi_load_uint8

OW_INLINE vi begin_run(vi zeros, const ow_lowbit_run *run, bool is_narrow) {
    return (is_narrow ? zeros : zeros - 128) * (run->sums[0] + run->sums[1]);
}

OW_INLINE vi weights_of(vi bytes, int part, bool is_narrow) {
    (void)part;
    return is_narrow ? bytes : (vi)((vu)bytes ^ 0x80808080);
}

OW_INLINE vi multiply_add(vi acc, vi weights, vi a, bool is_narrow) {
    (void)is_narrow;
    return add_byte_products(acc, weights, a);
}

OW_INLINE vi end_run(vi acc, bool is_narrow) {
    (void)is_narrow;
    return acc;
}

#include "gemm/lowbit/tiles/body.h"

#endif
