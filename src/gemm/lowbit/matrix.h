/* A packed low-bit matrix [n, k]. Each *scale group* of consecutive k has a scale and a zero:
 *
 *     w[j, order[c]] = (value(code[j, c]) - zero[j, c / G]) * scale[j, c / G] * channel_scale[j]
 *
 * Its bytes are the same on every CPU, and may lie at any address:
 *
 *     the header
 *     channel_scale     float32 for each column of each panel, if there is one
 *     order             int32 [k], padded to 16 k, if there is one
 *     for each panel of 16 channels, the *columns* of the product
 *         for each scale group
 *             16 scales, then 16 zeros if there are any
 *             lines of 64 bytes of codes
 *
 * So a product reads a panel as one stream, and a vector lane is a column. A line holds:
 *
 *     u4      8 k. A column has 4 bytes: k to k + 3 in the low nibbles, the next four in the high.
 *     u8      4 k. A column has 4 bytes.
 *     e4m3    4 k, each a row of 16 bytes.
 *
 * The last scale group ends at the next multiple of 16 k. All padding is bytes of 0. */
#ifndef OW_GEMM_LOWBIT_MATRIX_H
#define OW_GEMM_LOWBIT_MATRIX_H

#include "base/base.h"

enum {
    OW_LOWBIT_COLUMNS = 16,   /* of a panel */
    OW_LOWBIT_LINE = 64,      /* bytes */
    OW_LOWBIT_MIN_BLOCK = 16, /* k is padded to this, and scale groups are multiples of it */
    OW_LOWBIT_MAX_BLOCK = 128
};

typedef enum ow_lowbit_kind { OW_LOWBIT_U4, OW_LOWBIT_U8, OW_LOWBIT_E4M3 } ow_lowbit_kind;

typedef enum ow_lowbit_scale_type {
    OW_LOWBIT_SCALE_F32,
    OW_LOWBIT_SCALE_BF16,
    OW_LOWBIT_SCALE_F16,
    OW_LOWBIT_SCALE_E4M3
} ow_lowbit_scale_type;

typedef struct ow_lowbit_header {
    char magic[8];
    int64_t n, k, group_size; /* G is a multiple of 16, or k */
    int8_t table[16];         /* the value of each u4 code, if has_table */
    uint8_t kind, scale_type;
    uint8_t has_zero; /* else the zero is 8 for u4 and 128 for u8; a table and e4m3 have none */
    uint8_t has_table, has_channel_scale, has_order;
    char unused[10];
} ow_lowbit_header;

/* What follows from a header. */
typedef struct ow_lowbit_matrix {
    ow_lowbit_header header;
    int64_t depth, group_depth; /* k and G, padded */
    int64_t scale_block;        /* the k that share a scale of the activations */
    int64_t scale_bytes;        /* of a panel's scale group: its scales, */
    int64_t prefix_bytes;       /* those and its zeros, */
    int64_t group_bytes;        /* and all of it, unless it is short */
    int64_t bytes_per_k;        /* of a panel's codes */
    int64_t panel_bytes;
    int64_t channel_scale_at, order_at, panels_at, bytes; /* from the start of the header */
} ow_lowbit_matrix;

/* The header's fields must be in their ranges. */
static inline ow_lowbit_matrix ow_lowbit_matrix_of(const ow_lowbit_header *header) {
    static const uint8_t scale_sizes[] = {4, 2, 2, 1};
    const int64_t k = header->k, group_size = ow_max(header->group_size, 1);
    const int64_t panels = ow_ceil_div(header->n, OW_LOWBIT_COLUMNS);
    ow_lowbit_matrix matrix;
    matrix.header = *header;
    matrix.depth = ow_round_up(k, OW_LOWBIT_MIN_BLOCK);
    matrix.group_depth = ow_round_up(group_size, OW_LOWBIT_MIN_BLOCK);
    matrix.scale_block = header->group_size == k || group_size % OW_LOWBIT_MAX_BLOCK == 0
                             ? OW_LOWBIT_MAX_BLOCK
                             : group_size & -group_size;
    matrix.scale_bytes = (int64_t)OW_LOWBIT_COLUMNS * scale_sizes[header->scale_type];
    matrix.prefix_bytes = matrix.scale_bytes + (header->has_zero ? OW_LOWBIT_COLUMNS : 0);
    matrix.bytes_per_k = header->kind == OW_LOWBIT_U4 ? OW_LOWBIT_COLUMNS / 2 : OW_LOWBIT_COLUMNS;
    matrix.group_bytes = matrix.prefix_bytes + matrix.group_depth * matrix.bytes_per_k;
    matrix.panel_bytes =
        ow_ceil_div(k, group_size) * matrix.prefix_bytes + matrix.depth * matrix.bytes_per_k;
    matrix.channel_scale_at = sizeof *header;
    matrix.order_at =
        matrix.channel_scale_at + (header->has_channel_scale ? panels * OW_LOWBIT_LINE : 0);
    matrix.panels_at =
        matrix.order_at + (header->has_order ? matrix.depth * (int64_t)sizeof(int32_t) : 0);
    matrix.bytes = matrix.panels_at + panels * matrix.panel_bytes;
    return matrix;
}

/* For packed bytes whose header has been checked. */
static inline ow_lowbit_matrix ow_lowbit_matrix_at(const char *packed) {
    ow_lowbit_header header;
    memcpy(&header, packed, sizeof header);
    return ow_lowbit_matrix_of(&header);
}

/* A place along k in a panel. */
typedef struct ow_lowbit_cursor {
    const char *prefix, *codes;
    int64_t left; /* the k that remain of the scale group */
} ow_lowbit_cursor;

/* For k a multiple of 16. */
static inline ow_lowbit_cursor ow_lowbit_cursor_at(const ow_lowbit_matrix *matrix,
                                                   const char *panel, int64_t k) {
    const int64_t group = k ? k / matrix->group_depth : 0, within = k - group * matrix->group_depth;
    const char *prefix = panel + group * matrix->group_bytes;
    return (ow_lowbit_cursor){prefix, prefix + matrix->prefix_bytes + within * matrix->bytes_per_k,
                              matrix->group_depth - within};
}

/* Before the codes of `depth` more k are read, which must lie in one scale group. */
OW_INLINE void ow_lowbit_cursor_enter(ow_lowbit_cursor *at, int64_t prefix_bytes,
                                      int64_t group_depth, int64_t depth) {
    if (at->left == 0)
        *at = (ow_lowbit_cursor){at->codes, at->codes + prefix_bytes, group_depth};
    at->left -= depth;
}

/* The input that goes with the codes' column c. Calls check the header alone, so the bound keeps a
 * damaged order from leading outside a row. */
static inline int64_t ow_lowbit_input_of(const ow_lowbit_matrix *matrix, const char *packed,
                                         int64_t c) {
    uint32_t input = (uint32_t)c;
    if (matrix->header.has_order)
        memcpy(&input, packed + matrix->order_at + c * (int64_t)sizeof input, sizeof input);
    return ow_min(input, matrix->header.k - 1);
}

#endif
