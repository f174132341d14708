/* Reductions in a fixed order, so that every run gives the same bits. */
#ifndef OW_CUDA_WARP_CUH
#define OW_CUDA_WARP_CUH

#include "cuda/queue.cuh"

constexpr int OW_WARP = 32;
constexpr unsigned OW_ALL_LANES = 0xffffffff;

__device__ inline int ow_lane() {
    return (int)threadIdx.x % OW_WARP;
}

__device__ inline int ow_warp() {
    return (int)threadIdx.x / OW_WARP;
}

struct ow_plus {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};

/* Over each group of `width` neighbouring lanes, a power of two. The whole warp calls it, and each
 * lane gets its group's result. */
template <typename T, typename Combine>
__device__ inline T ow_warp_reduce(T value, Combine combine, int width = OW_WARP) {
    OW_UNROLL
    for (int distance = OW_WARP / 2; distance > 0; distance /= 2)
        if (distance < width)
            value = combine(value, __shfl_xor_sync(OW_ALL_LANES, value, distance));
    return value;
}

/* The sum of the values of this lane and all lower ones. The whole warp calls it. */
template <typename T> __device__ inline T ow_warp_prefix_sum(T value) {
    OW_UNROLL
    for (int distance = 1; distance < OW_WARP; distance *= 2) {
        const T lower = __shfl_up_sync(OW_ALL_LANES, value, distance);
        value += ow_lane() >= distance ? lower : 0;
    }
    return value;
}

/* Over a block of whole warps; each thread gets the result. `per_warp` is shared memory, which may
 * be written again only after another barrier. */
template <typename T, typename Combine>
__device__ inline T ow_block_reduce(T value, Combine combine, T *per_warp) {
    value = ow_warp_reduce(value, combine);
    if (ow_lane() == 0)
        per_warp[ow_warp()] = value;
    __syncthreads();
    value = per_warp[0];
    for (int warp = 1; warp < (int)blockDim.x / OW_WARP; warp++)
        value = combine(value, per_warp[warp]);
    return value;
}

#endif
