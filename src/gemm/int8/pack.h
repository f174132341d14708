/* Moving int8 matrices between the caller's layouts and the engine's. */
#ifndef OW_GEMM_INT8_PACK_H
#define OW_GEMM_INT8_PACK_H

#include "base/view.h"
#include "gemm/int8/tile.h"

/* B [k, n]: plain with these strides, or packed as consecutive panels. */
typedef struct ow_i8_weights {
    char *data;
    bool is_packed;
    int64_t k_stride, n_stride;
} ow_i8_weights;

/* Bytes of one panel over `depth` k. */
static inline int64_t ow_i8_panel_bytes(const ow_i8_tier *tier, int64_t depth) {
    return ow_round_up(depth, OW_I8_GROUP) * tier->nr;
}

/* Where a column starts among packed panels of this depth. */
static inline int64_t ow_i8_column_offset(const ow_i8_tier *tier, int64_t depth, int64_t column) {
    return column / tier->nr * ow_i8_panel_bytes(tier, depth) + column % tier->nr * OW_I8_GROUP;
}

/* Copy b[k : k + depth, column : column + columns] to a panel, and back. Packing writes all of the
 * panel, its padding as the weight 0. */
void ow_i8_pack_panel(const ow_i8_tier *tier, char *panel, const ow_i8_weights *b, int64_t k,
                      int64_t depth, int64_t column, int columns);
void ow_i8_unpack_panel(const ow_i8_tier *tier, const char *panel, const ow_i8_weights *b,
                        int64_t depth, int64_t column, int columns);

/* Copies a matrix with any strides into dense rows that are `to_stride` apart. */
void ow_i8_copy_rows(char *to, int64_t to_stride, const char *from, int64_t row_stride,
                     int64_t column_stride, int64_t rows, int64_t columns);

#endif
