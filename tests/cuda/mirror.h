/* A copy of an instance in the GPU's memory. */
#ifndef OW_TESTS_CUDA_MIRROR_H
#define OW_TESTS_CUDA_MIRROR_H

#include <cuda_runtime_api.h>

#include "core/launch.h"
#include "draws/guarded.h"

/* Some bytes within whole pages, the rest of which must not change. The pages are all of an
 * allocation, so the shim and compute-sanitizer see any access outside them. */
typedef struct device_bytes {
    char *pages, *data;
    size_t page_bytes, bytes;
} device_bytes;

/* It points into itself, so it must not move. */
typedef struct mirror {
    instance *host;
    ow_args args;
    opw_tensor tensor[OW_MAX_TENSORS];
    device_bytes memory[OW_MAX_TENSORS], workspace;
    opw_plan plan;
    opw_exec exec;
} mirror;

/* Not the default stream, and not ordered with it. */
cudaStream_t test_stream(void);

/* Copies the tensors. MISALIGNED puts each one element from the start of a page. */
void mirror_open(mirror *it, instance *host, placement where);

/* Plans `args`, and makes a workspace of junk. */
void mirror_plan(mirror *it);

/* Copies all tensors back, and frees them. */
void mirror_close(mirror *it);

#endif
