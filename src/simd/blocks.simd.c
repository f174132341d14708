#include "simd/blocks.h"

#include "simd/simd.h"

/* Below this many rows or columns, single elements beat a transposition. */
enum { MIN_TRANSPOSED_SIDE = 5 };

/* What a loop is specialised for: the block's dtype, and whether it is read or written. */
typedef struct move_mode {
    opw_dtype dtype;
    bool loads;
} move_mode;

OW_INLINE void move_rows(move_mode mode, ow_floats floats, ow_block block, int64_t rows,
                         int64_t columns) {
    const int64_t size = ow_dtype_size(mode.dtype), whole = columns - columns % VF_LANES;
    for (int64_t r = 0; r < rows; r++) {
        vf *row = (vf *)ow_floats_row(floats, r);
        char *at = block.data + r * block.row_stride;
        for (int64_t c = 0; c < whole; c += VF_LANES, row++, at += VF_LANES * size)
            if (mode.loads)
                *row = vf_load(at, mode.dtype);
            else
                vf_store(at, mode.dtype, *row);
        if (whole < columns && mode.loads)
            *row = vf_load_part(at, mode.dtype, columns - whole);
        else if (whole < columns)
            vf_store_part(at, mode.dtype, *row, columns - whole);
    }
}

/* Transposes up to VF_LANES rows and columns of a column-major block. */
OW_INLINE void move_square(move_mode mode, ow_floats floats, ow_block block, int64_t rows,
                           int64_t columns) {
    vf square[VF_LANES];
    char *column = block.data, *row = (char *)floats.data;
    const int64_t row_stride = floats.stride * (int64_t)sizeof(float);
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++)
        if (mode.loads) {
            square[i] = i < columns ? vf_load_upto(column, mode.dtype, rows) : vf_splat(0);
            column = ow_stride_on(column, block.column_stride);
        } else {
            square[i] = i < rows ? *(vf *)row : vf_splat(0);
            row = ow_stride_on(row, row_stride);
        }
    vf_transpose(square);
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i++)
        if (mode.loads && i < rows) {
            *(vf *)row = square[i];
            row = ow_stride_on(row, row_stride);
        } else if (!mode.loads && i < columns) {
            vf_store_upto(column, mode.dtype, square[i], rows);
            column = ow_stride_on(column, block.column_stride);
        }
}

OW_INLINE void move_squares(move_mode mode, ow_floats floats, ow_block block, int64_t rows,
                            int64_t columns) {
    for (int64_t c = 0; c < columns; c += VF_LANES)
        for (int64_t r = 0; r < rows; r += VF_LANES) {
            const ow_floats corner = {ow_floats_row(floats, r) + c, floats.stride};
            if (rows - r >= VF_LANES && columns - c >= VF_LANES)
                move_square(mode, corner, ow_block_from(block, r, c), VF_LANES, VF_LANES);
            else
                move_square(mode, corner, ow_block_from(block, r, c), rows - r, columns - c);
        }
}

/* Four rows whose columns follow each other in memory, like the taps of a short convolution.
 * Returns the columns done. */
OW_INLINE int64_t move_quads(move_mode mode, ow_floats floats, ow_block block, int64_t columns) {
    const int64_t vector_bytes = VF_LANES * ow_dtype_size(mode.dtype), vectors = columns / VF_LANES;
    vf *const row[] = {(vf *)ow_floats_row(floats, 0), (vf *)ow_floats_row(floats, 1),
                       (vf *)ow_floats_row(floats, 2), (vf *)ow_floats_row(floats, 3)};
    char *at = block.data;
    for (int64_t v = 0; v < vectors; v++, at += 4 * vector_bytes)
        if (mode.loads) {
            const vf_pair low =
                vf_unzip(vf_load(at, mode.dtype), vf_load(at + vector_bytes, mode.dtype));
            const vf_pair high = vf_unzip(vf_load(at + 2 * vector_bytes, mode.dtype),
                                          vf_load(at + 3 * vector_bytes, mode.dtype));
            const vf_pair even = vf_unzip(low.x, high.x), odd = vf_unzip(low.y, high.y);
            row[0][v] = even.x, row[1][v] = odd.x, row[2][v] = even.y, row[3][v] = odd.y;
        } else {
            const vf_pair even = vf_zip(row[0][v], row[2][v]), odd = vf_zip(row[1][v], row[3][v]);
            const vf_pair low = vf_zip(even.x, odd.x), high = vf_zip(even.y, odd.y);
            vf_store(at, mode.dtype, low.x);
            vf_store(at + vector_bytes, mode.dtype, low.y);
            vf_store(at + 2 * vector_bytes, mode.dtype, high.x);
            vf_store(at + 3 * vector_bytes, mode.dtype, high.y);
        }
    return vectors * VF_LANES;
}

OW_INLINE void load_repeated(opw_dtype dtype, ow_floats floats, ow_block block, int64_t rows,
                             int64_t columns) {
    for (int64_t r = 0; r < rows; r++) {
        const vf value = vf_splat(ow_load_f32(block.data + r * block.row_stride, dtype));
        vf *row = (vf *)ow_floats_row(floats, r);
        int64_t left = columns;
        for (; left > VF_LANES; left -= VF_LANES)
            *row++ = value;
        *row = vf_select(vmask_below(left), value, vf_splat(0));
    }
}

OW_INLINE void move_elements(move_mode mode, ow_floats floats, ow_block block, int64_t rows,
                             int64_t columns) {
    for (int64_t r = 0; r < rows; r++) {
        float *row = ow_floats_row(floats, r);
        char *at = block.data + r * block.row_stride;
        if (mode.loads)
            ((vf *)row)[(columns - 1) / VF_LANES] = vf_splat(0);
        for (int64_t c = 0; c < columns; c++, at += block.column_stride)
            if (mode.loads)
                row[c] = ow_load_f32(at, mode.dtype);
            else
                ow_store_f32(at, mode.dtype, row[c]);
    }
}

OW_INLINE void move_as(move_mode mode, ow_floats floats, ow_block block, int64_t rows,
                       int64_t columns) {
    const int64_t size = ow_dtype_size(mode.dtype);
    if (block.column_stride == size)
        move_rows(mode, floats, block, rows, columns);
    else if (block.column_stride == 0 && mode.loads)
        load_repeated(mode.dtype, floats, block, rows, columns);
    else if (block.row_stride == size && ow_min(rows, columns) >= MIN_TRANSPOSED_SIDE)
        move_squares(mode, floats, block, rows, columns);
    else {
        const bool has_quads =
            rows == 4 && block.row_stride == size && block.column_stride == 4 * size;
        const int64_t done = has_quads ? move_quads(mode, floats, block, columns) : 0;
        if (done < columns)
            move_elements(mode, (ow_floats){floats.data + done, floats.stride},
                          ow_block_from(block, 0, done), rows, columns - done);
    }
}

OW_INLINE void move_block(bool loads, ow_floats floats, ow_block block, int64_t rows,
                          int64_t columns) {
    if (columns == 0)
        return;
    if (block.dtype == OPW_BFLOAT16)
        move_as((move_mode){OPW_BFLOAT16, loads}, floats, block, rows, columns);
    else if (block.dtype == OPW_FLOAT16)
        move_as((move_mode){OPW_FLOAT16, loads}, floats, block, rows, columns);
    else
        move_as((move_mode){OPW_FLOAT32, loads}, floats, block, rows, columns);
}

static void load(ow_floats to, ow_block from, int64_t rows, int64_t columns) {
    move_block(true, to, from, rows, columns);
}

static void store(ow_block to, ow_floats from, int64_t rows, int64_t columns) {
    move_block(false, from, to, rows, columns);
}

const ow_block_mover OW_SIMD_NAME(ow_blocks) = {load, store};
