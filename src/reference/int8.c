#include "reference/int8.h"

#include <math.h>

/* ---- Weights ---- */

/* The packed layout, stated apart from the kernels' code: this header, then for each nr columns
 * and each 4 k, the 4 bytes of one column after another. */
typedef struct packed_header {
    char magic[8];
    uint32_t isa, nr;
    int64_t k, n;
    char unused[32];
} packed_header;

uint8_t *ow_reference_packed_byte(const ow_view *packed, int64_t k, int64_t j) {
    packed_header header;
    memcpy(&header, packed->data, sizeof header);
    const int64_t width = header.nr, groups = (header.k + 3) / 4;
    const int64_t group = j / width * groups + k / 4;
    return (uint8_t *)packed->data + sizeof header + (group * width + j % width) * 4 + k % 4;
}

int ow_reference_weight(const ow_view *b, int64_t k, int64_t j) {
    if (ow_is_packed(b))
        return (int8_t)(*ow_reference_packed_byte(b, k, j) - OW_REFERENCE_PACKED_OFFSET);
    return (int8_t)b->data[k * b->stride[0] + j * b->stride[1]];
}

typedef struct slab_of_weights {
    const ow_view *b;
    bool transposes;
    int64_t first, depth;
    double *values; /* [n, depth] */
} slab_of_weights;

static void read_column(const void *job, int64_t j, double *scratch) {
    const slab_of_weights *slab = job;
    (void)scratch;
    for (int64_t i = 0, k = slab->first; i < slab->depth; i++, k++)
        slab->values[j * slab->depth + i] = slab->transposes ? ow_reference_weight(slab->b, j, k)
                                                             : ow_reference_weight(slab->b, k, j);
}

void ow_reference_add_product(const ow_dense *dense, double *c, const double *a, const ow_view *b,
                              bool transposes, double *slab, int64_t m, int64_t n, int64_t k,
                              int64_t first, int64_t end) {
    for (; m && !dense->lacks_memory && first < end; first += OW_REFERENCE_SLAB) {
        const int64_t depth = ow_min(end - first, OW_REFERENCE_SLAB);
        ow_dense_for(dense, n, 0, read_column,
                     &(slab_of_weights){b, transposes, first, depth, slab});
        ow_dense_multiply(dense, c, ow_as_is(a + first, k), ow_transposed(slab, depth), m, n,
                          depth);
    }
}

/* ---- Quantizing ---- */

double ow_reference_quantize(double *row, int64_t length) {
    double peak = 0;
    for (int64_t k = 0; k < length; k++)
        peak = fabs(row[k]) > peak || isnan(row[k]) ? fabs(row[k]) : peak;
    const double lift = isinf(ow_reference_f32(127 / peak)) ? 0x1p64 : 1,
                 factor = ow_reference_f32(127 / (peak * lift));
    for (int64_t k = 0; k < length; k++)
        row[k] =
            peak == 0 || !isfinite(peak) ? 0 : nearbyint(ow_reference_f32(row[k] * lift * factor));
    return peak;
}

/* ---- Products ---- */

ow_reference_int8 ow_reference_int8_for(ow_dense *dense, int64_t most_rows, int64_t n, int64_t k,
                                        int64_t block_size) {
    ow_reference_int8 product = {dense, n, k, block_size,
                                 .blocks = block_size ? ow_ceil_div(k, block_size) : 0};
    product.a_scale = ow_dense_take(dense, most_rows, 1);
    product.a_block_scale = ow_dense_take(dense, most_rows, product.blocks);
    product.block_sums = ow_dense_take(dense, product.blocks ? most_rows : 0, n);
    product.slab = ow_dense_take(dense, n, ow_min(k, OW_REFERENCE_SLAB));
    return product;
}

typedef struct rows_of_product {
    const ow_reference_int8 *product;
    double *rows;
    int64_t block;
} rows_of_product;

static void quantize_row(const void *job, int64_t i, double *scratch) {
    const ow_reference_int8 *product = ((const rows_of_product *)job)->product;
    double *row = ((const rows_of_product *)job)->rows + i * product->k;
    (void)scratch;
    product->a_scale[i] =
        product->block_size ? 1 : ow_reference_f32(ow_reference_quantize(row, product->k) / 127);
    for (int64_t t = 0, k = 0; t < product->blocks; t++, k += product->block_size)
        product->a_block_scale[i * product->blocks + t] = ow_reference_f32(
            ow_reference_quantize(row + k, ow_min(product->block_size, product->k - k)) / 127);
}

void ow_reference_quantize_rows(const ow_reference_int8 *product, double *a, int64_t m) {
    ow_dense_for(product->dense, m, 0, quantize_row, &(rows_of_product){product, .rows = a});
}

/* Leaves the block's sums zero again. */
static void add_block_to_row(const void *job, int64_t i, double *scratch) {
    const rows_of_product *totals = job;
    const ow_reference_int8 *product = totals->product;
    const float scale = (float)product->a_block_scale[i * product->blocks + totals->block];
    (void)scratch;
    for (int64_t at = i * product->n; at < (i + 1) * product->n; at++) {
        totals->rows[at] = fmaf((float)product->block_sums[at], scale, (float)totals->rows[at]);
        product->block_sums[at] = 0;
    }
}

void ow_reference_sum_int8(const ow_reference_int8 *product, double *out, const double *a,
                           const ow_view *b, int64_t m) {
    const ow_dense *dense = product->dense;
    const int64_t n = product->n, k = product->k, size = product->block_size;
    ow_dense_read(dense, out, NULL, 0, m * n);
    if (!size)
        ow_reference_add_product(dense, out, a, b, false, product->slab, m, n, k, 0, k);
    for (int64_t t = 0; t < product->blocks; t++) {
        ow_reference_add_product(dense, product->block_sums, a, b, false, product->slab, m, n, k,
                                 t * size, ow_min((t + 1) * size, k));
        ow_dense_for(dense, m, 0, add_block_to_row, &(rows_of_product){product, out, t});
    }
}
