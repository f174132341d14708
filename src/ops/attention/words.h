/* Operands as the words that a multiplier takes. For a *.simd.c file. */
#ifndef OW_OPS_ATTENTION_WORDS_H
#define OW_OPS_ATTENTION_WORDS_H

#include "gemm/float/tile.h"
#include "ops/attention/product.h"
#include "simd/rows.h"

OW_INLINE bool has_pairs(const ow_attention_multiplier *multiplier) {
    return multiplier->word_depth == 2;
}

OW_INLINE int64_t words_of(const ow_attention_multiplier *multiplier, int64_t elements) {
    return has_pairs(multiplier) ? (elements + 1) / 2 : elements;
}

/* Two bf16 in a word. Ties round away from zero, which takes a single addition. */
OW_INLINE vf pair_of(vf first, vf second) {
    return (vf)(((vu)first + 0x8000) >> 16 | (((vu)second + 0x8000) & 0xffff0000));
}

OW_INLINE void copy_as_words(const ow_attention_multiplier *multiplier, ow_floats to, ow_block from,
                             int64_t rows, int64_t channels) {
    if (has_pairs(multiplier))
        OW_SIMD_NAME(ow_float_pack)
            .pack((char *)to.data, to.stride * OW_WORD, true, 2, from, rows, channels);
    else
        vf_load_block(to, from, rows, channels);
}

/* From words along the channels to words along the rows. */
OW_INLINE void pair_rows(ow_floats to, ow_floats from, int64_t rows, int64_t channels) {
    const ow_block by_channels = {(char *)from.data, OPW_BFLOAT16, 2, from.stride * OW_WORD};
    OW_SIMD_NAME(ow_float_pack)
        .pack((char *)to.data, to.stride * OW_WORD, false, 2, by_channels,
              ow_round_up(channels, VF_LANES), rows);
}

/* Weights [keys, rows] as words along the keys. They are made in `room` if need be. */
OW_INLINE ow_floats pair_keys(const ow_attention_multiplier *multiplier, ow_floats room,
                              ow_floats weights, int64_t keys, int64_t rows) {
    if (!has_pairs(multiplier))
        return weights;
    for (int64_t j = 0; j < words_of(multiplier, keys); j++) {
        const vf *first = vf_row(weights, 2 * j), *second = vf_row(weights, 2 * j + 1);
        for (int64_t v = 0; v < vf_count(rows); v++)
            vf_row(room, j)[v] = pair_of(first[v], second[v]);
    }
    return room;
}

/* sums [keys, channels] = weights [keys, rows] * by_rows, or += that. Spoils the weights. */
static inline void sum_over_rows(const ow_attention_multiplier *multiplier, ow_floats sums,
                                 ow_floats weights, ow_floats by_rows, int64_t keys, int64_t rows,
                                 int64_t channels, bool accumulates) {
    const int64_t vectors = vf_count(rows);
    for (int64_t j = 0; has_pairs(multiplier) && j < keys; j++) {
        vf *row = vf_row(weights, j);
        for (int64_t v = 0; v < vectors; v += 2) {
            const vf_pair lanes = vf_unzip(row[v], row[v + 1]);
            row[v / 2] = pair_of(lanes.x, lanes.y);
        }
    }
    multiplier->multiply(&(ow_attention_product){keys, channels, words_of(multiplier, rows),
                                                 weights, by_rows, sums,
                                                 .accumulates = accumulates});
}

#endif
