/* The macro-kernels, each of which works through one task, and what they share with the planner. */
#ifndef OW_GEMM_INT8_KERNELS_H
#define OW_GEMM_INT8_KERNELS_H

#include "base/arena.h"
#include "gemm/int8/int8.h"

typedef struct ow_i8_scratch {
    char *a;     /* the prepared block of A */
    char *woven; /* its tiles, where they are woven instead */
    ow_i8_row *rows;
    int32_t *partial;    /* rows x nr accumulators for each panel of the task */
    char *panel;         /* kc x nr, if B is packed on the way */
    int32_t *block_sums; /* like `partial`, for the axpys over one scale block */
} ow_i8_scratch;

typedef struct ow_i8_task {
    const ow_i8_gemm *gemm;
    ow_i8_scratch scratch;
    int64_t rows;
    int64_t column, columns;
} ow_i8_task;

typedef void ow_i8_macro_kernel(const ow_i8_task *task);

typedef struct ow_i8_kernel {
    const char *name;
    ow_i8_macro_kernel *multiply;
    bool packs_b;
} ow_i8_kernel;

/* gemm.c: on packed weights, and on plain ones, which are packed kc x nr at a time. */
ow_i8_macro_kernel ow_i8_gemm_packed, ow_i8_gemm_repacked;

/* gemv.c: few rows times plain weights, in place. Column-major B is read a few neighbouring
 * columns at a time, or as distant streams; row-major B by axpys. */
ow_i8_macro_kernel ow_i8_gemv_dots, ow_i8_gemv_dot_streams, ow_i8_gemv_axpys;

/* Applies the epilogue to the accumulators that a GEMV has left in `partial` for one panel. */
void ow_i8_finish_panel(const ow_i8_task *task, int64_t column);

/* A single row goes to the GEMVs, which read no woven tiles. */
static inline bool ow_i8_weaves(const ow_i8_tiling *tiling, int64_t rows) {
    return tiling->woven_stride && rows > 1;
}

static inline ow_i8_scratch ow_i8_lay_out(ow_arena *arena, const ow_i8_tiling *tiling) {
    const bool packs_b = tiling->kernel->packs_b;
    const bool has_block_sums =
        !packs_b && tiling->problem.b_layout == OW_I8_ROW_MAJOR && tiling->problem.scale_block;
    const int64_t nr = tiling->tier->nr; /* a power of two, which spares each task a division */
    const int64_t accumulators = tiling->mc * ((tiling->nc + nr - 1) & -nr);
    const int64_t woven_tiles =
        ow_i8_weaves(tiling, tiling->mc) ? ow_ceil_div(tiling->mc, tiling->tier->mr) : 0;
    ow_i8_scratch scratch;
    scratch.a = ow_arena_take(arena, tiling->mc, tiling->a_stride);
    scratch.woven = ow_arena_take(arena, woven_tiles, tiling->woven_stride);
    scratch.rows = OW_ARENA_TAKE(arena, ow_i8_row, tiling->mc);
    scratch.partial = OW_ARENA_TAKE(arena, int32_t, accumulators);
    scratch.panel = ow_arena_take(arena, packs_b, ow_i8_panel_bytes(tiling->tier, tiling->kc));
    scratch.block_sums = OW_ARENA_TAKE(arena, int32_t, has_block_sums ? accumulators : 0);
    return scratch;
}

static inline int64_t ow_i8_task_count(const ow_i8_tiling *tiling) {
    return tiling->row_blocks * tiling->column_blocks;
}

/* Whether so many tiles of rows prefetch the four quarters of the next kc x nr of B side by side.
 * A single tile has no need to, if gemv_split_k reads the panel as streams for it. */
static inline bool ow_i8_prefetches_quarters(const ow_i8_tiling *tiling, int tiles) {
    return tiles <= tiling->max_quartering_tiles && (tiles > 1 || !tiling->micro.gemv_split_k);
}

/* The top tile of the panel that starts at `column`, over k in [k, k + depth). It sets
 * field by field, since gcc would clear a whole struct with `rep stos` and then copy it,
 * which costs a narrow GEMV 5%. */
static inline void ow_i8_top_tile(ow_i8_tile *tile, const ow_i8_task *task, int64_t column,
                                  int64_t k, int64_t depth) {
    const ow_i8_gemm *gemm = task->gemm;
    const ow_i8_tiling *tiling = gemm->tiling;
    const int64_t scale_block = tiling->problem.scale_block, a_offset = k * tiling->tier->a_size;
    const int64_t block = scale_block ? k >> __builtin_ctzll((uint64_t)scale_block) : 0;
    tile->rows = 0;
    tile->columns = (int)ow_min(tiling->tier->nr, task->column + task->columns - column);
    tile->k = k;
    tile->depth = depth;
    tile->a = task->scratch.a + a_offset;
    tile->a_stride = tiling->a_stride;
    tile->scale_block = scale_block;
    tile->scales_offset =
        tiling->scales_offset + block * (int64_t)sizeof(ow_i8_block_scale) - a_offset;
    tile->b = NULL;
    tile->b_stride = 0;
    tile->prefetch = (ow_i8_prefetch){0};
    tile->partial = task->scratch.partial + (column - task->column) * task->rows;
    tile->is_first = k == 0;
    tile->is_last = k + depth == tiling->problem.k;
    tile->row = task->scratch.rows;
    tile->scale = tile->bias = NULL;
    tile->out_offset = column * gemm->out_stride;
    tile->out_dtype = gemm->out_dtype;
}

static inline void ow_i8_move_down(ow_i8_tile *tile, int nr) {
    tile->a += tile->rows * tile->a_stride;
    tile->partial += tile->rows * nr;
    tile->row += tile->rows;
}

#endif
