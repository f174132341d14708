/* What an op's CUDA run works with: a stream to launch kernels on, a workspace, and a verdict. */
#ifndef OW_CUDA_QUEUE_CUH
#define OW_CUDA_QUEUE_CUH

#include <cuda_runtime.h>

extern "C" {
#include "base/status.h"
#include "core/plan.h"
}

#include "cuda/verdict.cuh"

struct ow_queue {
    const char *op; /* starts a message */
    int device_id;
    ow_gpu gpu;
    cudaStream_t stream;
    char *workspace; /* the bytes that plan->shared counted, of any content */
    ow_verdict verdict;
};

/* Sets the message "<subject>: <what> failed: <CUDA's reason>", unless `error` is success. */
opw_status ow_cuda_status(cudaError_t error, const char *subject, const char *what);

/* Passes the failure of a CUDA call on to the caller. */
#define OW_CUDA_TRY(subject, function, ...)                                                        \
    OW_TRY(ow_cuda_status(function(__VA_ARGS__), subject, #function))

/* ---- The workspace ---- */

/* One function lays out an op's arrays: in its plan without a base, to learn `bytes`, and in its
 * run on queue->workspace. */
struct ow_gpu_arena {
    char *base = nullptr;
    int64_t bytes = 0;

    template <typename T> T *take(int64_t count) {
        T *array = base ? reinterpret_cast<T *>(base + bytes) : nullptr;
        bytes += ow_round_up(ow_capped_product(count, sizeof(T)), OW_GPU_ALIGNMENT);
        return array;
    }
};

/* The choices that a plan leaves for its run. */
template <typename T> void ow_plan_keep(opw_plan *plan, const T &choices) {
    static_assert(sizeof(T) <= OW_PLAN_STATE_BYTES);
    static_assert(alignof(T) <= 16);
    memcpy(plan->state, &choices, sizeof choices);
}

template <typename T> const T &ow_plan_kept(const opw_plan *plan) {
    return *reinterpret_cast<const T *>(plan->state);
}

/* ---- Launching ---- */

/* Whether the device runs sm_90a's code, which no other does, and which a build may lack. */
inline bool ow_runs_sm90a(const ow_gpu &gpu) {
    return OW_BUILT_FOR_SM90A && gpu.capability == 90;
}

/* Grids have one axis, since the others end at 65,535. */
struct ow_grid {
    int64_t blocks;
    int threads;
    int64_t shared_bytes = 0;
    bool starts_early = false; /* the kernel calls ow_await_earlier_kernels (ptx.cuh) */
};

/* No blocks is no error. A kernel's arguments must not point to the host's memory, as the operands
 * of a call do: pass an ow_view by value. */
template <typename... Params, typename... Args>
opw_status ow_launch(const ow_queue *queue, ow_grid grid, void (*kernel)(Params...),
                     const Args &...args) {
    constexpr int64_t SHARED_BYTES_WITHOUT_ASKING = 48 << 10;
    if (grid.blocks == 0)
        return OPW_OK;
    if (grid.blocks > INT32_MAX)
        return ow_fail(OPW_ERROR_ARGUMENT, queue->op, "the call needs over 2^31 CUDA blocks");
    /* Always the device's limit, so that threads which launch one kernel at once agree. */
    if (grid.shared_bytes > SHARED_BYTES_WITHOUT_ASKING)
        OW_CUDA_TRY(queue->op, cudaFuncSetAttribute, kernel,
                    cudaFuncAttributeMaxDynamicSharedMemorySize, queue->gpu.shared_bytes);
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)grid.blocks);
    config.blockDim = dim3((unsigned)grid.threads);
    config.dynamicSmemBytes = (size_t)grid.shared_bytes;
    config.stream = queue->stream;
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &early;
    config.numAttrs = grid.starts_early && ow_runs_sm90a(queue->gpu);
    OW_CUDA_TRY(queue->op, cudaLaunchKernelEx, &config, kernel, args...);
    return OPW_OK;
}

/* For a kernel that strides over its tasks: a block for each, up to a few waves of the device. */
inline int64_t ow_blocks_for(const ow_gpu &gpu, int64_t tasks) {
    constexpr int BLOCKS_PER_MULTIPROCESSOR = 32;
    return ow_min(tasks, (int64_t)gpu.multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
}

/* ---- Inside a kernel ---- */

/* All shared memory is dynamic, so that the host's test shim can poison and guard it. */
extern __shared__ __align__(1024) char ow_shared_memory[];

/* The block's shared memory. The launch gives its size. */
template <typename T> __device__ inline T &ow_shared() {
    return *reinterpret_cast<T *>(ow_shared_memory);
}

__device__ inline int64_t ow_thread_in_grid() {
    return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

__device__ inline int64_t ow_threads_in_grid() {
    return (int64_t)gridDim.x * blockDim.x;
}

#endif
