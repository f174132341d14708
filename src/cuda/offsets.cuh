/* The check of a tensor such as `cu_seqlens`, for any op that takes packed sequences. */
#ifndef OW_CUDA_OFFSETS_CUH
#define OW_CUDA_OFFSETS_CUH

#include "cuda/queue.cuh"

/* Queues a kernel that refuses the run unless the offsets go from 0 to `total` and never decrease.
 * `offsets` is one of the call's views, or NULL. */
opw_status ow_check_offsets(const ow_queue *queue, const ow_call *call, const ow_view *offsets,
                            int64_t total);

#endif
