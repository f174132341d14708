/* The GEMV micro-kernels on a row-major B: fused axpys, which add a few rows of B at a time to
 * accumulators in L1. See body.h. */
#ifndef OW_GEMM_INT8_TILES_AXPY_H
#define OW_GEMM_INT8_TILES_AXPY_H

#include "gemm/int8/tiles/prepare.h"

enum { AXPY_ROWS = 4 };

/* A vector of columns, of which `columns` exist, over `depth` k. */
OW_INLINE void axpy_vector(const ow_i8_tile *tile, int rows, int column, int columns,
                           int64_t depth) {
    const char *a = tile->a - PARTS * tile->k;
    vi acc[AXPY_ROWS][OW_I8_GROUP];
    int32_t *partial[OW_I8_GROUP];
    OW_UNROLL
    for (int v = 0; v < OW_I8_GROUP; v++) {
        const int first = v * VF_LANES < columns ? v * VF_LANES : 0;
        partial[v] = tile->partial + (column + first - first % NR) * rows + first % NR;
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            acc[r][v] =
                tile->is_first ? vi_splat(tile->row[r].compensation) : vi_load(partial[v] + r * NR);
    }
    for (int64_t k = 0; k < depth; k += OW_I8_GROUP) {
        vi groups[OW_I8_GROUP];
        OW_UNROLL
        for (int i = 0; i < OW_I8_GROUP; i++) {
            const char *b = tile->b + ow_min(k + i, depth - 1) * tile->b_stride + column;
            if (!IS_WIDE && column % OW_CACHE_LINE == 0)
                ow_prefetch((uintptr_t)b + (uintptr_t)(depth * tile->b_stride));
            groups[i] = stored(vi_load_bytes(b, columns));
        }
        interleave(groups);
        OW_UNROLL
        for (int i = 0; i < PARTS * rows; i++) {
            const vi group =
                load_group(a + i / PARTS * tile->a_stride + row_offset(tile->k + k, i % PARTS));
            OW_UNROLL
            for (int v = 0; v < OW_I8_GROUP; v++)
                acc[i / PARTS][v] =
                    multiply_group(acc[i / PARTS][v], weights_of(groups[v], i % PARTS), group);
        }
    }
    OW_UNROLL
    for (int v = 0; v < OW_I8_GROUP; v++) {
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            if (v * VF_LANES < columns)
                vi_store(partial[v] + r * NR, acc[r][v]);
    }
}

/* Each row of B is a stream, which goes on OW_I8_AXPY_DEPTH rows below in the next call. */
OW_INLINE void prefetch_streams(const ow_i8_tile *tile, int column) {
    const int64_t ahead = column + ow_min(OW_STREAM_LEAD, tile->columns);
    const int64_t wrap = ahead < tile->columns ? 0 : tile->depth * tile->b_stride - tile->columns;
    OW_UNROLL
    for (int i = 0; i < OW_I8_AXPY_DEPTH; i++)
        ow_prefetch_near((uintptr_t)tile->b + (uintptr_t)(ahead + wrap + i * tile->b_stride));
}

/* The next call's rows of B, one after the other: as many lines as axpy_vector reads. */
OW_INLINE void prefetch_one_stream(const ow_i8_tile *tile, uintptr_t *row, int *column) {
    OW_UNROLL
    for (int i = 0; i < OW_I8_AXPY_DEPTH; i++) {
        ow_prefetch(*row + (uintptr_t)*column);
        *column += OW_CACHE_LINE;
        if (*column >= tile->columns) {
            *column = 0;
            *row += (uintptr_t)tile->b_stride;
        }
    }
}

OW_INLINE void axpy_tile(const ow_i8_tile *given, bool is_one_stream, int rows) {
    const ow_i8_tile tile = *given;
    int column = 0;
    uintptr_t next_row = (uintptr_t)tile.b + (uintptr_t)(tile.depth * tile.b_stride);
    for (int ahead = 0; tile.depth == OW_I8_AXPY_DEPTH && column + VECTOR_BYTES <= tile.columns;
         column += VECTOR_BYTES) {
        if (is_one_stream)
            prefetch_one_stream(&tile, &next_row, &ahead);
        else if (IS_WIDE) /* else axpy_vector prefetches */
            prefetch_streams(&tile, column);
        axpy_vector(&tile, rows, column, VECTOR_BYTES, OW_I8_AXPY_DEPTH);
    }
    for (; column < tile.columns; column += VECTOR_BYTES)
        axpy_vector(&tile, rows, column, (int)ow_min(tile.columns - column, VECTOR_BYTES),
                    tile.depth);
}

OW_INLINE void axpy_with_order(const ow_i8_tile *tile, bool is_one_stream) {
    switch (tile->rows) {
    case 1: axpy_tile(tile, is_one_stream, 1); break;
    case 2: axpy_tile(tile, is_one_stream, 2); break;
    case 3: axpy_tile(tile, is_one_stream, 3); break;
    default: axpy_tile(tile, is_one_stream, 4); break;
    }
}

static void axpy(const ow_i8_tile *tile) {
    axpy_with_order(tile, false);
}

static void axpy_one_stream(const ow_i8_tile *tile) {
    axpy_with_order(tile, true);
}

static void add_scale_block(const ow_i8_tile *given, const int32_t *sums) {
    const ow_i8_tile tile = *given;
    for (int r = 0; r < tile.rows; r++) {
        const ow_i8_block_scale block = block_of_row(tile.a + tile.scales_offset, tile.a_stride, r);
        for (int c = 0; c < tile.columns; c += VF_LANES) {
            const int64_t offset = (c - c % NR) * tile.rows + r * NR + c % NR;
            const vf total = tile.is_first ? vf_splat(0) : (vf)vi_load(tile.partial + offset);
            const vf sum = vi_to_float(vi_load(sums + offset) + block.compensation);
            vi_store(tile.partial + offset, (vi)vf_fused(sum, vf_splat(block.scale), total));
        }
    }
}

#endif
