/* Bringing rows of A into the form that the micro-kernels read. */
#include "gemm/lowbit/lowbit.h"
#include "gemm/split.h"
#include "simd/shuffle.h"

typedef int16_t i16x8 __attribute__((vector_size(16)));
typedef uint16_t u16x8 __attribute__((vector_size(16)));

enum { STEP = OW_LOWBIT_MIN_BLOCK };

static ow_span gathered(const ow_lowbit_product *product, ow_span x, char *to) {
    const ow_lowbit_matrix matrix = product->matrix;
    const int64_t size = ow_dtype_size(x.dtype);
    if (!matrix.header.has_order)
        return x;
    for (int64_t c = 0; c < matrix.header.k; c++) {
        const char *from = x.data + ow_lowbit_input_of(&matrix, product->packed, c) * x.stride;
        if (size == 2)
            memcpy(to + 2 * c, from, 2);
        else
            memcpy(to + 4 * c, from, 4);
    }
    return (ow_span){to, x.dtype, size};
}

/* Weaves a quantized row into the stream of its tile, as row r of `rows`. */
OW_INLINE void weave(char *tile, int r, int rows, const ow_lowbit_product *product,
                     const ow_lowbit_row_scratch *row, int64_t a_size) {
    const int64_t depth = product->matrix.depth, run = product->run;
    const int block_shift = __builtin_ctzll((uint64_t)product->matrix.scale_block);
    const int8_t *codes = row->codes;
    for (int64_t k = 0; k < depth;) {
        ow_lowbit_run *entry = (ow_lowbit_run *)tile + r;
        entry->scale = row->blocks[k >> block_shift].scale;
        tile += rows * sizeof *entry;
        i16x8 sums = {0};
        for (const int64_t end = ow_min(k + run, depth); k < end; k += STEP) {
            const u8x16 bytes = u8x16_load(codes + k);
            const i16x8 even = (i16x8)((u16x8)bytes << 8) >> 8, odd = (i16x8)bytes >> 8;
            u8x16 stored[2] = {bytes};
            if (a_size == 2)
                u8x16_zip(stored, (u8x16)even, (u8x16)odd, 4);
            memcpy(tile + r * STEP * a_size, stored, (size_t)(STEP * a_size));
            tile += rows * STEP * a_size;
            sums -= even + odd;
        }
        sums += (i16x8)OW_SHUFFLE(u32x4, sums, sums, 2, 3, 0, 1);
        sums += (i16x8)OW_SHUFFLE(u32x4, sums, sums, 1, 0, 3, 2);
        memcpy(entry->sums, &sums, sizeof entry->sums);
    }
}

static void load_row(char *tile, int r, int rows, const ow_lowbit_product *product, ow_span x,
                     const ow_lowbit_row_scratch *row) {
    const ow_lowbit_matrix *matrix = &product->matrix;
    const int64_t k = matrix->header.k;
    x = gathered(product, x, row->gathered);
    if (product->is_float) {
        float *floats = (float *)(tile + r * product->row_bytes);
        ow_widen(product->tiling->convert, floats, x, k);
        memset(floats + k, 0, (size_t)(matrix->depth - k) * sizeof(float));
        return;
    }
    product->tiling->quantizer->blocks(row->codes, row->blocks, x.data, x.stride, x.dtype, k,
                                       matrix->scale_block);
    memset(row->codes + k, 0, (size_t)(matrix->depth - k));
    if (product->a_size == 2)
        weave(tile, r, rows, product, row, 2);
    else
        weave(tile, r, rows, product, row, 1);
}

void ow_lowbit_load_rows(const ow_lowbit_product *product, char *a, const ow_rows *in,
                         int64_t first, int64_t count, char *scratch) {
    OW_ASSUME(scratch);
    const ow_lowbit_row_scratch row =
        ow_lowbit_lay_out_row(&(ow_arena){scratch, 0}, product->matrix.depth);
    const row_split split = split_rows(count, product->tiling->tier->mr);
    for (int i = 0; i < split.count; i++) {
        const int rows = height_of(split, i);
        for (int r = 0; r < rows; r++)
            load_row(a, r, rows, product, ow_row(in, first++), &row);
        a += rows * product->row_bytes;
    }
    ow_arena_release(scratch, product->tiling->scratch_bytes);
}
