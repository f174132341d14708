/* Packing any float matrix into words, a square of VF_LANES x VF_LANES words at a time. */
#include "base/view.h"
#include "gemm/float/tile.h"
#include "simd/simd.h"

/* What a packing loop is specialised for. */
typedef struct source_format {
    opw_dtype dtype;
    int word_depth;
    bool along_depth; /* a loaded vector goes along k, or else along m or n */
} source_format;

/* Vector `index` of the square at `from`, where `outer` x `depth` elements are left. */
OW_INLINE vf read_vector(source_format source, ow_block from, int index, int64_t outer,
                         int64_t depth, bool is_whole) {
    const int64_t size = ow_dtype_size(source.dtype);
    char first[sizeof(vf)] = {0}, second[sizeof(vf)] = {0};
    if (source.along_depth) {
        const char *span = is_whole ? from.data + index * from.row_stride : first;
        if (!is_whole && index < outer)
            ow_copy_strided(first, size, from.data + index * from.row_stride, from.column_stride,
                            ow_min(depth, VF_LANES * source.word_depth), size);
        return vf_load(span, source.word_depth == 2 ? OPW_FLOAT32 : source.dtype);
    }
    const int64_t k = index * source.word_depth;
    const char *even = is_whole ? from.data + k * from.column_stride : first;
    const char *odd = is_whole && source.word_depth == 2 ? even + from.column_stride : second;
    for (int i = 0; !is_whole && i < source.word_depth && k + i < depth; i++)
        ow_copy_strided(i ? second : first, size, from.data + (k + i) * from.column_stride,
                        from.row_stride, ow_min(outer, VF_LANES), size);
    if (source.word_depth == 1)
        return vf_load(even, source.dtype);
    return (vf)((vu)vf_load(even, OPW_BFLOAT16) >> 16 | (vu)vf_load(odd, OPW_BFLOAT16));
}

/* Stores `count` vectors of one square. */
OW_INLINE void pack_square(char *to, int64_t stride, int64_t count, bool as_rows,
                           source_format source, ow_block from, int64_t outer, int64_t depth,
                           bool is_whole) {
    vf square[VF_LANES];
    if (is_whole) {
        OW_UNROLL
        for (int i = 0; i < VF_LANES; i++)
            square[i] = read_vector(source, from, i, outer, depth, true);
    } else {
        for (int i = 0; i < VF_LANES; i++)
            square[i] = read_vector(source, from, i, outer, depth, false);
    }
    if (as_rows != source.along_depth)
        vf_transpose(square);
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++)
        if (is_whole || i < count)
            vf_store(to + i * stride, OPW_FLOAT32, square[i]);
}

static void pack_edge(char *to, int64_t stride, bool as_rows, source_format source, ow_block from,
                      int64_t outer, int64_t depth) {
    const int64_t count = as_rows ? outer : ow_ceil_div(depth, source.word_depth);
    pack_square(to, stride, count, as_rows, source, from, outer, depth, false);
}

/* Dense rows into rows of words: no squares are needed. */
OW_INLINE void copy_rows(source_format source, char *words, int64_t stride, ow_block from,
                         int64_t outer, int64_t depth) {
    const int64_t vector_depth = VF_LANES * source.word_depth;
    for (int64_t o = 0; o < outer; o++) {
        char *to = words + o * stride;
        int64_t k = 0;
        for (; k + vector_depth <= depth; k += vector_depth, to += sizeof(vf))
            vf_store(to, OPW_FLOAT32,
                     read_vector(source, ow_block_from(from, o, k), 0, 1, vector_depth, true));
        if (k < depth)
            pack_edge(to, stride, true, source, ow_block_from(from, o, k), 1, depth - k);
    }
}

/* A square of bf16 pairs from rows into twice as many k of an f32 panel. Transposing them as pairs
 * halves the shuffles; a shift and a mask then part them. */
OW_INLINE void pack_square_of_pairs(char *to, int64_t stride, const char *row, int64_t row_stride) {
    vf pairs[VF_LANES];
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++, row = ow_stride_on(row, row_stride))
        pairs[i] = vf_load(row, OPW_FLOAT32);
    vf_transpose(pairs);
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++, to = ow_stride_on(to, 2 * stride)) {
        vi_store(to, (vi)((vu)pairs[i] << 16));
        vi_store(to + stride, (vi)((vu)pairs[i] & 0xffff0000));
    }
}

/* A square of words from rows into a panel. */
OW_INLINE void pack_square_of_rows(source_format source, char *to, int64_t stride, const char *row,
                                   int64_t row_stride) {
    vf square[VF_LANES];
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++, row = ow_stride_on(row, row_stride))
        square[i] = vf_load(row, source.word_depth == 2 ? OPW_FLOAT32 : source.dtype);
    vf_transpose(square);
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++, to = ow_stride_on(to, stride))
        vf_store(to, OPW_FLOAT32, square[i]);
}

/* The fast paths from a dense matrix into a panel that is whole vectors wide. Returns the depth
 * that it has covered. */
OW_INLINE int64_t pack_whole_words(source_format source, char *words, int64_t stride, ow_block from,
                                   int64_t outer, int64_t depth) {
    if (!source.along_depth) { /* one k at a time, since rows of B often share sets of L1 */
        const int64_t whole_words = depth / source.word_depth;
        from.row_stride = ow_dtype_size(source.dtype);
        for (int64_t word = 0; word < whole_words; word++)
            for (int64_t o = 0; o < outer; o += VF_LANES)
                vf_store(words + word * stride + o * OW_WORD, OPW_FLOAT32,
                         read_vector(source, ow_block_from(from, o, word * source.word_depth), 0,
                                     VF_LANES, source.word_depth, true));
        return whole_words * source.word_depth;
    }
    const int64_t square = (source.dtype == OPW_BFLOAT16 ? 2 : 1) * VF_LANES;
    const int64_t whole = depth - depth % square;
    for (int64_t o = 0; o < outer; o += VF_LANES)
        for (int64_t k = 0; k < whole; k += square) {
            char *to = words + k / source.word_depth * stride + o * OW_WORD;
            const char *row = ow_block_from(from, o, k).data;
            if (source.dtype == OPW_BFLOAT16 && source.word_depth == 1)
                pack_square_of_pairs(to, stride, row, from.row_stride);
            else
                pack_square_of_rows(source, to, stride, row, from.row_stride);
        }
    return whole;
}

OW_INLINE void pack_with(source_format source, char *words, int64_t stride, bool as_rows,
                         ow_block from, int64_t outer, int64_t depth) {
    const int64_t square_depth = VF_LANES * source.word_depth;
    const bool is_dense =
        (source.along_depth ? from.column_stride : from.row_stride) == ow_dtype_size(source.dtype);
    if (as_rows && source.along_depth && is_dense) {
        copy_rows(source, words, stride, from, outer, depth);
        return;
    }
    if (!as_rows && is_dense && outer % VF_LANES == 0) {
        const int64_t done = pack_whole_words(source, words, stride, from, outer, depth);
        words += done / source.word_depth * stride;
        from = ow_block_from(from, 0, done);
        depth -= done;
    }
    /* The inner loop follows the source through memory. */
    const int64_t outers = ow_ceil_div(outer, VF_LANES), depths = ow_ceil_div(depth, square_depth);
    for (int64_t slow = 0; slow < (source.along_depth ? outers : depths); slow++)
        for (int64_t fast = 0; fast < (source.along_depth ? depths : outers); fast++) {
            const int64_t o = (source.along_depth ? slow : fast) * VF_LANES;
            const int64_t word = (source.along_depth ? fast : slow) * VF_LANES,
                          k = word * source.word_depth;
            char *to =
                words + (as_rows ? o * stride + word * OW_WORD : word * stride + o * OW_WORD);
            const ow_block square = ow_block_from(from, o, k);
            if (is_dense && o + VF_LANES <= outer && k + square_depth <= depth)
                pack_square(to, stride, VF_LANES, as_rows, source, square, VF_LANES, square_depth,
                            true);
            else
                pack_edge(to, stride, as_rows, source, square, outer - o, depth - k);
        }
}

OW_INLINE void pack_as(opw_dtype dtype, int word_depth, char *words, int64_t stride, bool as_rows,
                       ow_block from, int64_t outer, int64_t depth) {
    if (ow_abs(from.column_stride) <= ow_abs(from.row_stride) || outer == 1)
        pack_with((source_format){dtype, word_depth, true}, words, stride, as_rows, from, outer,
                  depth);
    else
        pack_with((source_format){dtype, word_depth, false}, words, stride, as_rows, from, outer,
                  depth);
}

static void pack(char *words, int64_t stride, bool as_rows, int word_depth, ow_block from,
                 int64_t outer, int64_t depth) {
    if (word_depth == 2)
        pack_as(OPW_BFLOAT16, 2, words, stride, as_rows, from, outer, depth);
    else if (from.dtype == OPW_BFLOAT16)
        pack_as(OPW_BFLOAT16, 1, words, stride, as_rows, from, outer, depth);
    else if (from.dtype == OPW_FLOAT16)
        pack_as(OPW_FLOAT16, 1, words, stride, as_rows, from, outer, depth);
    else
        pack_as(OPW_FLOAT32, 1, words, stride, as_rows, from, outer, depth);
}

const ow_float_packer OW_SIMD_NAME(ow_float_pack) = {pack};
