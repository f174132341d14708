/* The common checks of index tensors. An op lists its rules, and one kernel checks them all. */
#ifndef OW_CUDA_RULES_CUH
#define OW_CUDA_RULES_CUH

#include <initializer_list>

#include "cuda/queue.cuh"

struct ow_rule {
    enum kind_of_rule {
        WITHIN, /* each value is in [low, high] */
        OFFSETS /* they run from low to high and never decrease, as `cu_seqlens` does */
    } kind;
    const ow_view *view; /* one of the call's; the rule holds if it is NULL */
    int64_t low, high;
};

constexpr int OW_MAX_RULES = 4;

/* Queues the check, which refuses the run through queue->verdict. */
opw_status ow_check_rules(const ow_queue *queue, const ow_call *call,
                          std::initializer_list<ow_rule> rules);

#endif
