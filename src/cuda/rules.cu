#include "cuda/rules.cuh"

#include <cstdio>

#include "cuda/elements.cuh"

namespace {

constexpr int THREADS = 256;

/* A rule as the device needs it. */
struct check {
    ow_view view;
    int64_t low, high;
    bool ascends;
    ow_message message;
};

struct checks {
    check of[OW_MAX_RULES];
    int count;
};

__device__ void check_value(const check &rule, int64_t i, const ow_verdict &verdict) {
    const int64_t value = ow_read_index(rule.view, i);
    int64_t least = rule.low, most = rule.high;
    if (rule.ascends) {
        least = i + 1 == rule.view.numel ? rule.high : i ? ow_read_index(rule.view, i - 1) : least;
        most = i ? most : rule.low;
    }
    if (value < least || value > most)
        verdict.refuse(rule.message.text, rule.low, rule.high, value, i);
}

__global__ void check_rules(const __grid_constant__ checks all, ow_verdict verdict) {
    for (int r = 0; r < all.count; r++)
        for (int64_t i = ow_thread_in_grid(); i < all.of[r].view.numel; i += ow_threads_in_grid())
            check_value(all.of[r], i, verdict);
}

} // namespace

opw_status ow_check_rules(const ow_queue *queue, const ow_call *call,
                          std::initializer_list<ow_rule> rules) {
    checks all = {};
    int64_t longest = 0;
    for (const ow_rule &rule : rules) {
        if (!rule.view)
            continue;
        OW_ASSUME(all.count < OW_MAX_RULES);
        check &next = all.of[all.count++];
        next = {*rule.view, rule.low, rule.high, rule.kind == ow_rule::OFFSETS, {}};
        snprintf(next.message.text, sizeof next.message.text, "`%s` must %s, got {} at index {}",
                 ow_call_name_of(call, rule.view),
                 next.ascends ? "run from {} to {} and never decrease" : "hold values in [{}, {}]");
        longest = ow_max(longest, rule.view->numel);
    }
    const int64_t blocks = ow_blocks_for(queue->gpu, ow_ceil_div(longest, THREADS));
    return ow_launch(queue, {blocks, THREADS}, check_rules, all, queue->verdict);
}
