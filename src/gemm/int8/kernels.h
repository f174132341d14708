/* The ways to work through one task, shared by the planner and the driver. */
#ifndef OW_GEMM_INT8_KERNELS_H
#define OW_GEMM_INT8_KERNELS_H

#include "gemm/int8/int8.h"

typedef struct ow_i8_task {
    const ow_i8_gemm *gemm;
    char *scratch; /* holds the block of rows */
    int64_t rows;
    int64_t column, columns;
} ow_i8_task;

typedef struct ow_i8_kernel {
    const char *name;
    void (*multiply)(const ow_i8_task *task);
} ow_i8_kernel;

static inline int64_t ow_i8_task_count(const ow_i8_tiling *tiling) {
    return tiling->row_blocks * tiling->column_blocks;
}

/* Up to three tiles of rows wait for memory, which some CPUs read faster as several streams. Where
 * a wide panel gives only one and no spread tile cuts it up, the prefetches do so. */
static inline bool ow_i8_prefetches_streams(const ow_i8_tiling *tiling, int tiles) {
    return tiling->likes_streams && tiling->tier->nr == OW_I8_MAX_NR && tiles <= 3 &&
           (tiles > 1 || !tiling->tiles->spread);
}

/* Panel tiles on packed weights. */
void ow_i8_multiply_packed(const ow_i8_task *task);

/* Panel tiles on plain weights, which are packed a cache-sized piece at a time. */
void ow_i8_multiply_repacked(const ow_i8_task *task);

/* Dot tiles on column-major weights, and sweeps over row-major ones, where they lie. */
void ow_i8_multiply_dots(const ow_i8_task *task);
void ow_i8_multiply_sweeps(const ow_i8_task *task);

#endif
