/* The entry points: loading a block of A, and multiplying it by a block of B. */
#include "gemm/int8/kernels.h"

void ow_i8_load_block(const ow_i8_gemm *gemm, char *scratch, int64_t first, int64_t rows) {
    OW_ASSUME(scratch);
    const ow_i8_tiling *tiling = gemm->tiling;
    const int64_t k = tiling->problem.k, padded = ow_round_up(k, OW_I8_ROW_PADDING);
    const int64_t scale_block = tiling->problem.scale_block;
    const ow_i8_scratch block = ow_i8_lay_out(&(ow_arena){scratch, 0}, tiling);
    gemm->load_rows(gemm->source, tiling, first, rows, block.a, block.rows);
    for (int64_t r = 0; r < rows; r++) {
        char *row = block.a + r * tiling->a_stride;
        memset(row + k, 0, (size_t)(padded - k));
        block.rows[r].compensation = scale_block ? 0 : tiling->tier->prepare_row(row, padded);
        if (scale_block)
            tiling->tier->prepare_blocks(row, padded, scale_block, ow_i8_blocks_of(tiling, row));
    }
    ow_arena_release(scratch, tiling->scratch_bytes);
}

/* The epilogue would otherwise wait for memory at each panel. */
static void prefetch_channels(const ow_view *channels, int64_t column, int64_t columns) {
    if (channels && ow_view_rows_are_dense(channels))
        ow_prefetch_span((uintptr_t)(channels->data + column * channels->stride[0]),
                         columns * channels->stride[0] + OW_CACHE_LINE - 1);
}

void ow_i8_block(const ow_i8_gemm *gemm, char *scratch, int64_t rows, int64_t column,
                 int64_t columns) {
    const ow_i8_tiling *tiling = gemm->tiling;
    const ow_i8_task task = {gemm, ow_i8_lay_out(&(ow_arena){scratch, 0}, tiling), rows, column,
                             columns};
    prefetch_channels(gemm->scale, column, columns);
    prefetch_channels(gemm->bias, column, columns);
    tiling->kernel->multiply(&task);
    ow_arena_release(scratch, tiling->scratch_bytes);
}
