/* A block of c, from pieces of a and b that are packed into L2. Multiplies and adds are not fused,
 * so that every ISA gives the same bits. */
#include "reference/product.h"

#include "simd/simd.h"

enum { DEPTH = 128, ROWS = 6, VECTORS = VF_REGISTERS / 8, COLUMNS = VECTORS * VD_LANES };

_Static_assert(DEPTH *(OW_PRODUCT_ROWS + OW_PRODUCT_COLUMNS) <= OW_DENSE_PRODUCTS, "scratch");

/* Panels of `width` lines each; line i of `count` has its terms at from + i * across. */
OW_INLINE void pack(double *to, const double *from, int64_t across, int64_t along, int64_t count,
                    int64_t depth, int width) {
    for (int64_t first = 0; first < count; first += width)
        for (int64_t at = 0; at < depth; at++, to += width) {
            const double *terms = from + first * across + at * along;
            if (first + width <= count) {
                OW_UNROLL
                for (int i = 0; i < width; i++)
                    to[i] = terms[i * across];
            } else {
                for (int i = 0; i < width; i++)
                    to[i] = first + i < count ? terms[i * across] : 0;
            }
        }
}

static void add_tile(double *c, int64_t stride, const double *a, const vd *b, int64_t depth) {
    vd sums[ROWS][VECTORS];
    OW_UNROLL
    for (int i = 0; i < ROWS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] =
            (vd)vi_load(c + i / VECTORS * stride + i % VECTORS * VD_LANES);
    for (int64_t at = 0; at < depth; at++, a += ROWS, b += VECTORS) {
        OW_UNROLL
        for (int i = 0; i < ROWS * VECTORS; i++)
            sums[i / VECTORS][i % VECTORS] += vd_splat(a[i / VECTORS]) * b[i % VECTORS];
    }
    OW_UNROLL
    for (int i = 0; i < ROWS * VECTORS; i++)
        vi_store(c + i / VECTORS * stride + i % VECTORS * VD_LANES,
                 (vi)sums[i / VECTORS][i % VECTORS]);
}

static void add_edge_tile(double *c, int64_t stride, const double *a, const vd *b, int64_t depth,
                          int64_t rows, int64_t columns) {
    double whole[ROWS][COLUMNS] = {{0}};
    for (int64_t i = 0; i < rows; i++)
        memcpy(whole[i], c + i * stride, (size_t)columns * sizeof *c);
    add_tile((double *)whole, COLUMNS, a, b, depth);
    for (int64_t i = 0; i < rows; i++)
        memcpy(c + i * stride, whole[i], (size_t)columns * sizeof *c);
}

static void add_block(const void *job, int64_t block, double *scratch) {
    const ow_product *of = job;
    const int64_t across = ow_ceil_div(of->n, OW_PRODUCT_COLUMNS);
    const int64_t row = block / across * OW_PRODUCT_ROWS,
                  column = block % across * OW_PRODUCT_COLUMNS;
    const int64_t rows = ow_min(of->m - row, OW_PRODUCT_ROWS);
    const int64_t columns = ow_min(of->n - column, OW_PRODUCT_COLUMNS);
    double *a = scratch, *b = scratch + DEPTH * OW_PRODUCT_ROWS;
    for (int64_t at = 0; at < of->k; at += DEPTH) {
        const int64_t depth = ow_min(of->k - at, DEPTH);
        pack(a, of->a.data + row * of->a.row_stride + at * of->a.column_stride, of->a.row_stride,
             of->a.column_stride, rows, depth, ROWS);
        pack(b, of->b.data + column * of->b.column_stride + at * of->b.row_stride,
             of->b.column_stride, of->b.row_stride, columns, depth, COLUMNS);
        for (int64_t i = 0; i < rows; i += ROWS)
            for (int64_t j = 0; j < columns; j += COLUMNS) {
                double *c = of->c + (row + i) * of->n + column + j;
                if (i + ROWS <= rows && j + COLUMNS <= columns)
                    add_tile(c, of->n, a + i * depth, (const vd *)(b + j * depth), depth);
                else
                    add_edge_tile(c, of->n, a + i * depth, (const vd *)(b + j * depth), depth,
                                  ow_min(rows - i, ROWS), ow_min(columns - j, COLUMNS));
            }
    }
}

const ow_product_body OW_SIMD_NAME(ow_product_block) = {add_block};
