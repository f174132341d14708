/* Bringing a row of A into the form that the micro-kernels read. */
#include "gemm/lowbit/lowbit.h"
#include "simd/shuffle.h"

typedef int16_t i16x8 __attribute__((vector_size(16)));
typedef uint16_t u16x8 __attribute__((vector_size(16)));

/* Of 16 codes, as int16. */
static i16x8 even_codes(const char *q) {
    return (i16x8)((u16x8)u8x16_load(q) << 8) >> 8;
}

static i16x8 odd_codes(const char *q) {
    return (i16x8)u8x16_load(q) >> 8;
}

/* The quantizer has left a scale for each scale block in the table of runs. It is read from its
 * end, since a block may have several runs. */
static void describe_runs(const ow_lowbit_product *product, char *a) {
    static_assert(sizeof(ow_lowbit_run) == sizeof(ow_i8_block_scale), "they share their table");
    const int64_t depth = product->matrix.depth, run = product->run;
    const int shift = __builtin_ctzll((uint64_t)(product->matrix.scale_block / run));
    char *table = a + product->runs_offset;
    for (int64_t i = ow_ceil_div(depth, run) - 1; i >= 0; i--) {
        i16x8 sums = {0};
        for (int64_t k = i * run; k < ow_min((i + 1) * run, depth); k += (int64_t)sizeof sums)
            sums -= even_codes(a + k) + odd_codes(a + k);
        sums += (i16x8)OW_SHUFFLE(u32x4, sums, sums, 2, 3, 0, 1);
        sums += (i16x8)OW_SHUFFLE(u32x4, sums, sums, 1, 0, 3, 2);
        ow_lowbit_run entry = {.sums = {sums[0], sums[1]}};
        memcpy(&entry.scale, table + (i >> shift) * (int64_t)sizeof entry, sizeof entry.scale);
        memcpy(table + i * (int64_t)sizeof entry, &entry, sizeof entry);
    }
}

/* Every four codes become the int16 0, 2, 1, 3. It works in place, so from the end. */
static void widen_codes(char *a, int64_t depth) {
    for (int64_t k = depth - 16; k >= 0; k -= 16) {
        u8x16 zipped[2];
        u8x16_zip(zipped, (u8x16)even_codes(a + k), (u8x16)odd_codes(a + k), 4);
        memcpy(a + 2 * k, zipped, sizeof zipped);
    }
}

static ow_span gathered(const ow_lowbit_product *product, ow_span x, char *to) {
    const ow_lowbit_matrix matrix = product->matrix;
    const int64_t size = ow_dtype_size(x.dtype);
    for (int64_t c = 0; c < matrix.header.k; c++) {
        const char *from = x.data + ow_lowbit_input_of(&matrix, product->packed, c) * x.stride;
        if (size == 2)
            memcpy(to + 2 * c, from, 2);
        else
            memcpy(to + 4 * c, from, 4);
    }
    return (ow_span){to, x.dtype, size};
}

void ow_lowbit_load_row(const ow_lowbit_product *product, char *a, ow_span x, char *scratch) {
    const ow_lowbit_matrix *matrix = &product->matrix;
    const int64_t k = matrix->header.k;
    if (matrix->header.has_order)
        x = gathered(product, x, scratch);
    if (product->is_float) {
        ow_widen(product->tiling->convert, (float *)a, x, k);
        memset((float *)a + k, 0, (size_t)(matrix->depth - k) * sizeof(float));
        return;
    }
    product->tiling->quantizer->blocks((int8_t *)a, (ow_i8_block_scale *)(a + product->runs_offset),
                                       x.data, x.stride, x.dtype, k, matrix->scale_block);
    memset(a + k, 0, (size_t)(matrix->depth - k));
    describe_runs(product, a);
    if (product->a_size == 2)
        widen_codes(a, matrix->depth);
}
