/* The three ways to prune routes. Each sees all ids before it writes one, so a refused call changes
 * nothing, and the result may replace the ids.
 *
 * An expert's cutoff is the position of its first route beyond the quota. Once the cutoffs are
 * known, routes are independent: one stays if it lies before its expert's cutoff. */
#ifndef OW_OPS_MOE_CAPACITY_CUDA_PRUNE_CUH
#define OW_OPS_MOE_CAPACITY_CUDA_PRUNE_CUH

#include "cuda/elements.cuh"

struct ow_prune_job {
    ow_view ids, quotas, out;
    int64_t routes, experts;
    ow_verdict verdict;

    __device__ int64_t quota(int64_t expert) const {
        return ow_max(ow_read_index(quotas, expert), 0);
    }

    __device__ bool allows(int64_t id) const { return (uint64_t)id + 1 <= (uint64_t)experts; }

    __device__ void refuse(int64_t route) const {
        verdict.refuse("`gate_idx` must hold values in [-1, {}], got {} at index {}", experts - 1,
                       ow_read_index(ids, route), route);
    }

    __device__ void write(int64_t route, int64_t id) const {
        char *to = ow_view_element(&out, route);
        if (out.dtype == OPW_INT32)
            ow_at<int32_t>(to) = (int32_t)id;
        else
            ow_at<int64_t>(to) = id;
    }
};

struct ow_prune_method {
    const char *name;
    int64_t most_routes, most_experts;
    int64_t (*workspace_bytes)(const ow_prune_job &job);
    opw_status (*run)(const ow_queue *queue, const ow_prune_job &job);
};

extern const ow_prune_method ow_prune_in_one_block, ow_prune_in_tiles, ow_prune_by_digits;

#endif
