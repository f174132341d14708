/* The entry points: the loops over blocks, slices of k and fetches of B. */
#include "gemm/float/kernels.h"

static void load_a(ow_float_slice *slice) {
    const ow_float_tiling *tiling = slice->gemm->tiling;
    const ow_block a = ow_float_fetch_block(&slice->gemm->a, slice->block.row, slice->block.rows,
                                            slice->k, slice->depth, slice->scratch.a_buffer);
    slice->a = tiling->packs_a ? slice->scratch.packed_a : a.data;
    slice->a_stride = tiling->packs_a ? tiling->a_stride : a.row_stride;
    if (tiling->packs_a)
        tiling->packer->pack(slice->scratch.packed_a, tiling->a_stride, true,
                             tiling->tier->word_depth, a, slice->block.rows, slice->depth);
}

float *ow_float_block(const ow_float_gemm *gemm, ow_float_range block, int64_t depth,
                      char *scratch) {
    OW_ASSUME(scratch);
    const ow_float_tiling *tiling = gemm->tiling;
    const bool takes_all_columns = tiling->uses_axpy || (tiling->uses_dots && !gemm->b.fetch);
    const int64_t width = takes_all_columns ? block.columns : tiling->fetch_width;
    ow_float_slice slice = {gemm, block, ow_float_lay_out(&(ow_arena){scratch, 0}, tiling),
                            .k_end = depth};
    if (depth == 0)
        memset(slice.scratch.sums, 0, (size_t)(block.rows * tiling->sums_stride) * sizeof(float));
    for (; slice.k < depth && block.rows > 0; slice.k += slice.depth) {
        slice.depth = ow_min(tiling->kc, depth - slice.k);
        load_a(&slice);
        for (int64_t offset = 0; offset < block.columns; offset += width) {
            const int columns = (int)ow_min(width, block.columns - offset);
            const ow_block b = ow_float_fetch_block(&gemm->b, block.column + offset, columns,
                                                    slice.k, slice.depth, slice.scratch.b_buffer);
            tiling->kernel->multiply(&slice, &b, offset, columns);
        }
    }
    ow_arena_release(scratch, tiling->scratch_bytes);
    return slice.scratch.sums;
}

static void multiply(const void *job, ow_worker *worker) {
    const ow_float_gemm *gemm = job;
    const ow_float_tiling *tiling = gemm->tiling;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t row = task / tiling->column_blocks * tiling->mc;
        const int64_t column = task % tiling->column_blocks * tiling->nc;
        const ow_float_range block = {row, ow_min(tiling->mc, tiling->m - row), column,
                                      ow_min(tiling->nc, tiling->n - column)};
        float *sums = ow_float_block(gemm, block, tiling->k, worker->scratch);
        gemm->epilogue(gemm->sink, block, sums, tiling->sums_stride);
    }
}

void ow_float_run(const ow_float_gemm *gemm, const ow_team *team) {
    ow_parallel(team, gemm->tiling->row_blocks * gemm->tiling->column_blocks, multiply, gemm);
}
