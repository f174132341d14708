/* Packing panels of 64 columns, a cache line at a time. */
#ifndef __AVX512BW__
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8/tile.h"
#include "gemm/int8/tiles/x86.h"

enum { NR = sizeof(vi) };

OW_INLINE vi load_stored(const char *from, int64_t count) {
    return (vi)((vu)vi_load_bytes(from, count) ^ OW_I8_OFFSETS);
}

/* One group, of which `depth` k exist. */
OW_INLINE void pack_group(char *to, const char *b, int64_t stride, int64_t depth, int columns) {
    vi group[OW_I8_GROUP];
    OW_UNROLL
    for (int i = 0; i < OW_I8_GROUP; i++)
        group[i] = i < depth ? load_stored(b + i * stride, columns) : load_stored(b, 0);
    interleave(group);
    OW_UNROLL
    for (int v = 0; v < OW_I8_GROUP; v++)
        vi_store(to + v * sizeof(vi), group[v]);
}

void ow_i8_pack_row_major_avx512(char *panel, const char *b, int64_t stride, int64_t depth,
                                 int columns, int nr) {
    (void)nr;
    int64_t k = 0;
    for (; k + OW_I8_GROUP <= depth; k += OW_I8_GROUP)
        pack_group(panel + k * NR, b + k * stride, stride, OW_I8_GROUP, columns);
    if (k < depth)
        pack_group(panel + k * NR, b + k * stride, stride, depth - k, columns);
}

/* Up to 64 k of up to 16 columns: a 16 x 16 transpose of groups. */
OW_INLINE void pack_square(char *panel, const char *b, int64_t stride, int64_t depth, int columns) {
    vf v[VF_LANES];
    OW_UNROLL
    for (int c = 0; c < VF_LANES; c++, b = ow_stride_on(b, stride))
        v[c] = (vf)load_stored(b, c < columns ? depth : 0);
    vf_transpose(v);
    OW_UNROLL
    for (int group = 0; group < VF_LANES; group++)
        if (group * OW_I8_GROUP < depth)
            vi_store(panel + group * OW_I8_GROUP * NR, (vi)v[group]);
}

void ow_i8_pack_column_major_avx512(char *panel, const char *b, int64_t stride, int64_t depth,
                                    int columns, int nr) {
    (void)nr;
    for (int c = 0; c < NR; c += 16) {
        const char *from = c < columns ? b + c * stride : b;
        char *to = panel + c * OW_I8_GROUP;
        int64_t k = 0;
        for (; k + 64 <= depth && c + 16 <= columns; k += 64)
            pack_square(to + k * NR, from + k, stride, 64, 16);
        for (; k < depth; k += 64)
            pack_square(to + k * NR, from + k, stride, depth - k, columns - c);
    }
}
