/* What the compressor's task loop (plan.c) gives to its tasks (forward.c). */
#ifndef OW_OPS_COMPRESSOR_FORWARD_H
#define OW_OPS_COMPRESSOR_FORWARD_H

#include "ops/compressor/kernel.h"
#include "ops/compressor/tokens.h"
#include "simd/convert.h"

/* Of a task. A multiple of every tier's nr. */
enum { OW_MOST_CHANNELS = 64 };

typedef struct ow_compress_plan {
    ow_float_tiling tiling;
    const ow_converter *convert;
    const ow_pooling *kernels;
    int64_t channels, channel_blocks; /* of a task, and how many of those cover D */
    int64_t chunk;                    /* the tokens of a task */
    int64_t histories;                /* the most that a run copies */
} ow_compress_plan;

typedef struct ow_compress_job {
    ow_compressor op;
    ow_windowing windowing;
    ow_cache cache;
    ow_tokens tokens;
    const ow_compress_plan *plan;
    float **history; /* of each sequence: a dense copy of its cached rows, or NULL */
} ow_compress_job;

typedef struct ow_compress_scratch {
    char *gemm;
    float *gate, *value; /* [N, OW_MOST_CHANNELS]: Z and V of one window */
} ow_compress_scratch;

void ow_compress_task(const ow_compress_job *job, const ow_compress_scratch *scratch,
                      int64_t index);

#endif
