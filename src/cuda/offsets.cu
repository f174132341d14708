#include "cuda/offsets.cuh"

#include <cstdio>

#include "cuda/elements.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void check_offsets(const __grid_constant__ ow_view offsets, int64_t total,
                              const __grid_constant__ ow_message message, ow_verdict verdict) {
    for (int64_t i = ow_thread_in_grid(); i < offsets.numel; i += ow_threads_in_grid()) {
        const int64_t value = ow_read_index(offsets, i);
        const int64_t least = i + 1 == offsets.numel ? total
                              : i                    ? ow_read_index(offsets, i - 1)
                                                     : 0;
        if (value < least || value > (i ? total : 0))
            verdict.refuse(message.text, total, value, i);
    }
}

} // namespace

opw_status ow_check_offsets(const ow_queue *queue, const ow_call *call, const ow_view *offsets,
                            int64_t total) {
    if (!offsets)
        return OPW_OK;
    ow_message message;
    snprintf(message.text, sizeof message.text,
             "`%s` must run from 0 to {} and never decrease, got {} at index {}",
             ow_call_name_of(call, offsets));
    const int64_t blocks = ow_blocks_for(queue->gpu, ow_ceil_div(offsets->numel, THREADS));
    return ow_launch(queue, {blocks, THREADS}, check_offsets, *offsets, total, message,
                     queue->verdict);
}
