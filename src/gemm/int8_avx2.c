/* int8 tiles without VNNI. vpmaddubsw would saturate, so both sides are widened to int16 for
 * vpmaddwd, which is exact. A mask and a shift split B's bytes into the even and the odd k, and A
 * is prepared to match: each 32 k become the 16 even ones, then the 16 odd ones. */
#ifndef __AVX2__
#error "this file needs the flags of its tier"
#endif

enum { TILE_ROWS = 5, TILE_VECTORS = 2, DOT_ROWS = 2, DOT_COLUMNS = 4, CHUNK = 32 };

#include "gemm/int8_sums.h"

/* As assembly, because gcc otherwise hoists the products and spills the sums. */
OW_INLINE vi multiply_add(vi sum, __m256i a, __m256i b) {
    __m256i product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(a), "x"(b));
    return sum;
}

OW_INLINE __m256i unsigned_bytes_at(int parity, __m256i bytes) {
    return parity ? _mm256_srli_epi16(bytes, 8) : _mm256_and_si256(bytes, _mm256_set1_epi16(0xff));
}

static int32_t prepare_row(char *row, int64_t padded_depth) {
    vi sum = vi_splat(0);
    for (int64_t k = padded_depth - CHUNK; k >= 0; k -= CHUNK) {
        const __m256i bytes = (__m256i)vi_load(row + k);
        const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8);
        const __m256i odd = _mm256_srai_epi16(bytes, 8);
        vi_store(row + 2 * k, (vi)even);
        vi_store(row + 2 * k + CHUNK, (vi)odd);
        sum = multiply_add(sum, _mm256_add_epi16(even, odd), _mm256_set1_epi16(-OW_I8_OFFSET));
    }
    int32_t start = 0;
    OW_UNROLL
    for (int lane = 0; lane < VF_LANES; lane++)
        start += sum[lane];
    return start;
}

/* ---- Panel tiles ---- */

OW_INLINE void panel_tile_of(const ow_i8_tile *tile, int rows, int vectors) {
    vi sum[TILE_ROWS][TILE_VECTORS];
    begin_sums(sum, tile, rows, vectors);
    ow_i8_prefetch prefetch = tile->prefetch;
    const char *b = tile->b;
    for (int64_t k = 0; k < tile->depth; k += OW_I8_GROUP, b += GROUP_BYTES) {
        const char *a = tile->a + k + (k & -CHUNK);
        ow_i8_prefetch_step(&prefetch);
        OW_UNROLL
        for (int parity = 0; parity < 2; parity++) {
            __m256i weights[TILE_VECTORS];
            OW_UNROLL
            for (int v = 0; v < vectors; v++)
                weights[v] = unsigned_bytes_at(parity, (__m256i)vi_load(b + v * sizeof(vi)));
            OW_UNROLL
            for (int r = 0; r < rows; r++) {
                const vi pair =
                    vi_splat(*(const int32_t *)(a + r * tile->a_stride + parity * CHUNK));
                OW_UNROLL
                for (int v = 0; v < vectors; v++)
                    sum[r][v] = multiply_add(sum[r][v], (__m256i)pair, weights[v]);
            }
        }
    }
    end_sums(sum, tile, rows, vectors);
}

OW_INLINE void panel_tile_with_rows(const ow_i8_tile *tile, int rows) {
    if (tile->columns > VF_LANES)
        panel_tile_of(tile, rows, 2);
    else
        panel_tile_of(tile, rows, 1);
}

static void panel_tile(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: panel_tile_with_rows(tile, 1); break;
    case 2: panel_tile_with_rows(tile, 2); break;
    case 3: panel_tile_with_rows(tile, 3); break;
    case 4: panel_tile_with_rows(tile, 4); break;
    default: panel_tile_with_rows(tile, 5); break;
    }
}

/* ---- One row times several panels ---- */

static void stream_tile(const ow_i8_tile *tile) {
    enum { LEAD = 512 }; /* the hardware prefetches what lies further ahead */
    vi sum[OW_I8_STREAMS][TILE_VECTORS];
    const char *panel[OW_I8_STREAMS];
    OW_UNROLL
    for (int p = 0; p < OW_I8_STREAMS; p++) {
        panel[p] = tile->b + ow_min(p, tile->columns / PANEL_WIDTH - 1) * tile->b_stride;
        sum[p][0] = sum[p][1] = vi_splat(tile->row->start);
    }
    for (int64_t k = 0; k < tile->depth; k += OW_I8_GROUP) {
        const char *a = tile->a + k + (k & -CHUNK);
        const __m256i even = (__m256i)vi_splat(*(const int32_t *)a);
        const __m256i odd = (__m256i)vi_splat(*(const int32_t *)(a + CHUNK));
        OW_UNROLL
        for (int p = 0; p < OW_I8_STREAMS; p++) {
            const char *b = panel[p] + k * PANEL_WIDTH;
            ow_prefetch((uintptr_t)b + LEAD);
            OW_UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                const __m256i bytes = (__m256i)vi_load(b + v * sizeof(vi));
                sum[p][v] = multiply_add(sum[p][v], even, unsigned_bytes_at(0, bytes));
                sum[p][v] = multiply_add(sum[p][v], odd, unsigned_bytes_at(1, bytes));
            }
        }
    }
    park_sums(sum, tile->partial, OW_I8_STREAMS, TILE_VECTORS);
}

/* ---- Dot tiles ---- */

OW_INLINE void dot_step(vi sum[][DOT_COLUMNS], int rows, int c, const char *a, int64_t a_stride,
                        const char *b) {
    const __m256i bytes = (__m256i)vi_load(b) ^ _mm256_set1_epi8((char)OW_I8_OFFSET);
    OW_UNROLL
    for (int parity = 0; parity < 2; parity++) {
        const __m256i weights = unsigned_bytes_at(parity, bytes);
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            sum[r][c] = multiply_add(sum[r][c], (__m256i)vi_load(a + r * a_stride + parity * CHUNK),
                                     weights);
    }
}

OW_INLINE void dot_tile_of(const ow_i8_tile *tile, int rows) {
    vi sum[DOT_ROWS][DOT_COLUMNS] = {{{0}}};
    const char *column[DOT_COLUMNS];
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++)
        column[c] = tile->b + ow_min(c, tile->columns - 1) * tile->b_stride;
    ow_i8_prefetch prefetch = tile->prefetch;
    int64_t k = 0;
    for (; k + CHUNK <= tile->depth; k += CHUNK) {
        if (k % OW_CACHE_LINE == 0)
            ow_i8_prefetch_step(&prefetch);
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            dot_step(sum, rows, c, tile->a + 2 * k, tile->a_stride, column[c] + k);
    }
    if (k < tile->depth) {
        char tail[DOT_COLUMNS][CHUNK] = {{0}};
        for (int c = 0; c < DOT_COLUMNS; c++)
            memcpy(tail[c], column[c] + k, (size_t)(tile->depth - k));
        OW_UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            dot_step(sum, rows, c, tile->a + 2 * k, tile->a_stride, tail[c]);
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const __m256i all =
            _mm256_hadd_epi32(_mm256_hadd_epi32((__m256i)sum[r][0], (__m256i)sum[r][1]),
                              _mm256_hadd_epi32((__m256i)sum[r][2], (__m256i)sum[r][3]));
        const __m128i totals =
            _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
        _mm_storeu_si128((void *)(tile->partial + r * PANEL_WIDTH),
                         _mm_add_epi32(totals, _mm_set1_epi32(tile->row[r].start)));
    }
}

static void dot_tile(const ow_i8_tile *tile) {
    if (tile->rows == 1)
        dot_tile_of(tile, 1);
    else
        dot_tile_of(tile, 2);
}

const ow_i8_tier ow_i8_avx2 = {
    .isa = OW_ISA_AVX2,
    .panel_width = PANEL_WIDTH,
    .tile_rows = TILE_ROWS,
    .a_size = 2,
    .macs_per_cycle = 28,
    .prepare_row = prepare_row,
    .pack_row_major = ow_i8_pack_row_major,
    .pack_column_major = ow_i8_pack_column_major,
    .panel_tile = panel_tile,
    .stream_tile = stream_tile,
    .dot_tile = dot_tile,
    .dot_rows = DOT_ROWS,
    .dot_columns = DOT_COLUMNS,
};
