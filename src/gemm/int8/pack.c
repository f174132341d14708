#include "gemm/int8/pack.h"

#include "simd/shuffle.h"

/* The offset of b[k, column] in a panel. */
static int64_t panel_offset(int64_t k, int column, int nr) {
    return k / OW_I8_GROUP * OW_I8_GROUP * nr + column * OW_I8_GROUP + k % OW_I8_GROUP;
}

/* Packs k in [first, depth) and the padding after it, byte by byte. */
static void pack_bytes(char *panel, const char *b, int64_t k_stride, int64_t n_stride,
                       int64_t first, int64_t depth, int columns, int nr) {
    const int64_t end = ow_round_up(depth, OW_I8_GROUP);
    memset(panel + first * nr, OW_I8_OFFSET, (size_t)((end - first) * nr));
    for (int64_t k = first; k < depth; k++)
        for (int c = 0; c < columns; c++)
            panel[panel_offset(k, c, nr)] = (char)(b[k * k_stride + c * n_stride] ^ OW_I8_OFFSET);
}

void ow_i8_pack_row_major(char *panel, const char *b, int64_t stride, int64_t depth, int columns,
                          int nr) {
    int64_t k = 0;
    for (; columns == nr && k + OW_I8_GROUP <= depth; k += OW_I8_GROUP)
        for (int c = 0; c < columns; c += 16) {
            u8x16 v[OW_I8_GROUP];
            for (int i = 0; i < OW_I8_GROUP; i++)
                v[i] = u8x16_load(b + (k + i) * stride + c) ^ OW_I8_OFFSET;
            u8x16_transpose(v, OW_I8_GROUP, 1);
            for (int i = 0; i < OW_I8_GROUP; i++)
                u8x16_store(panel + k * nr + (c + 4 * i) * OW_I8_GROUP, v[i]);
        }
    pack_bytes(panel, b, stride, 1, k, depth, columns, nr);
}

void ow_i8_pack_column_major(char *panel, const char *b, int64_t stride, int64_t depth, int columns,
                             int nr) {
    const int64_t whole = columns == nr ? depth / 16 * 16 : 0;
    for (int c = 0; c < columns; c += 4)
        for (int64_t k = 0; k < whole; k += 16) {
            u8x16 v[4];
            for (int i = 0; i < 4; i++)
                v[i] = u8x16_load(b + (c + i) * stride + k) ^ OW_I8_OFFSET;
            u8x16_transpose(v, 4, OW_I8_GROUP);
            for (int i = 0; i < 4; i++)
                u8x16_store(panel + (k + i * OW_I8_GROUP) * nr + c * OW_I8_GROUP, v[i]);
        }
    pack_bytes(panel, b, 1, stride, whole, depth, columns, nr);
}

void ow_i8_pack_panel(const ow_i8_tier *tier, char *panel, const ow_i8_weights *b, int64_t k,
                      int64_t depth, int64_t column, int columns) {
    if (depth == 0)
        return;
    const char *from = b->data + k * b->k_stride + column * b->n_stride;
    if (b->k_stride == 1)
        tier->pack_column_major(panel, from, b->n_stride, depth, columns, tier->nr);
    else if (b->n_stride == 1)
        tier->pack_row_major(panel, from, b->k_stride, depth, columns, tier->nr);
    else
        pack_bytes(panel, from, b->k_stride, b->n_stride, 0, depth, columns, tier->nr);
}

/* These two take a whole panel, and return how many k they have done. */
static int64_t unpack_row_major(char *b, int64_t stride, const char *panel, int64_t depth, int nr) {
    int64_t k = 0;
    for (; k + OW_I8_GROUP <= depth; k += OW_I8_GROUP)
        for (int c = 0; c < nr; c += 16) {
            u8x16 v[OW_I8_GROUP];
            for (int i = 0; i < OW_I8_GROUP; i++)
                v[i] = u8x16_load(panel + k * nr + (c + 4 * i) * OW_I8_GROUP);
            /* Transposing 4 x 16 bytes rotates their 6-bit index by 2. The packer has done it once,
             * so twice more restores the order. */
            u8x16_transpose(v, OW_I8_GROUP, 1);
            u8x16_transpose(v, OW_I8_GROUP, 1);
            for (int i = 0; i < OW_I8_GROUP; i++)
                u8x16_store(b + (k + i) * stride + c, v[i] ^ OW_I8_OFFSET);
        }
    return k;
}

static int64_t unpack_column_major(char *b, int64_t stride, const char *panel, int64_t depth,
                                   int nr) {
    const int64_t whole = depth / 16 * 16;
    for (int c = 0; c < nr; c += 4)
        for (int64_t k = 0; k < whole; k += 16) {
            u8x16 v[4];
            for (int i = 0; i < 4; i++)
                v[i] = u8x16_load(panel + (k + i * OW_I8_GROUP) * nr + c * OW_I8_GROUP);
            u8x16_transpose(v, 4, OW_I8_GROUP);
            for (int i = 0; i < 4; i++)
                u8x16_store(b + (c + i) * stride + k, v[i] ^ OW_I8_OFFSET);
        }
    return whole;
}

void ow_i8_unpack_panel(const ow_i8_tier *tier, const char *panel, const ow_i8_weights *b,
                        int64_t depth, int64_t column, int columns) {
    const int64_t k_stride = b->k_stride, n_stride = b->n_stride;
    const int nr = tier->nr;
    char *to = b->data + column * n_stride;
    int64_t k = 0;
    if (columns == nr && k_stride == 1)
        k = unpack_column_major(to, n_stride, panel, depth, nr);
    else if (columns == nr && n_stride == 1)
        k = unpack_row_major(to, k_stride, panel, depth, nr);
    for (; k < depth; k++)
        for (int c = 0; c < columns; c++)
            to[k * k_stride + c * n_stride] = (char)(panel[panel_offset(k, c, nr)] ^ OW_I8_OFFSET);
}

/* 16 rows and columns of a column-major matrix. */
static void transpose_square(char *to, int64_t to_stride, const char *from, int64_t from_stride) {
    u8x16 v[16];
    OW_UNROLL
    for (int i = 0; i < 16; i++)
        v[i] = u8x16_load(from + i * from_stride);
    u8x16_transpose(v, 16, 1);
    OW_UNROLL
    for (int i = 0; i < 16; i++)
        u8x16_store(to + i * to_stride, v[i]);
}

void ow_i8_copy_rows(char *to, int64_t to_stride, const char *from, int64_t row_stride,
                     int64_t column_stride, int64_t rows, int64_t columns) {
    if (row_stride != 1 || column_stride == 1 || rows < 16 || columns < 16) {
        for (int64_t r = 0; r < rows; r++)
            ow_copy_strided(to + r * to_stride, 1, from + r * row_stride, column_stride, columns,
                            1);
        return;
    }
    /* The last square in each direction moves back to overlap its neighbour. */
    for (int64_t c = 0; c < columns; c += 16)
        for (int64_t r = 0; r < rows; r += 16) {
            const int64_t row = ow_min(r, rows - 16), column = ow_min(c, columns - 16);
            transpose_square(to + row * to_stride + column, to_stride,
                             from + column * column_stride + row, column_stride);
        }
}
