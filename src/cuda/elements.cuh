/* Elements in kernels: their types, wide accesses, and conversions with the CPU's bits. */
#ifndef OW_CUDA_ELEMENTS_CUH
#define OW_CUDA_ELEMENTS_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/queue.cuh"

using ow_bf16 = __nv_bfloat16;
using ow_f16 = __half;

/* Calls `body` with a value of the type that is float32, bfloat16 or float16. */
template <typename Body> opw_status ow_with_float_type(opw_dtype dtype, Body body) {
    switch (dtype) {
    case OPW_BFLOAT16: return body(ow_bf16{});
    case OPW_FLOAT16: return body(ow_f16{});
    default: return body(float{});
    }
}

/* ---- Conversions. As in base/half.h, narrowing rounds to nearest even and gives one NaN. ---- */

__device__ inline float ow_widen(float value) {
    return value;
}

__device__ inline float ow_widen(ow_bf16 value) {
    return __bfloat162float(value);
}

__device__ inline float ow_widen(ow_f16 value) {
    return __half2float(value);
}

template <typename T> __device__ T ow_narrow(float value);

template <> __device__ inline float ow_narrow(float value) {
    return value == value ? value : __uint_as_float(0x7fc00000);
}

template <> __device__ inline ow_bf16 ow_narrow(float value) {
    return value == value ? __float2bfloat16_rn(value) : __ushort_as_bfloat16(0x7fc0);
}

template <> __device__ inline ow_f16 ow_narrow(float value) {
    return value == value ? __float2half_rn(value) : __ushort_as_half(0x7e00);
}

/* ---- Accesses. An address must be a multiple of the size of what lies there. ---- */

template <typename T> __device__ inline T &ow_at(char *address) {
    return *reinterpret_cast<T *>(address);
}

template <typename T> __device__ inline const T &ow_at(const char *address) {
    return *reinterpret_cast<const T *>(address);
}

constexpr int OW_WIDEST_ACCESS = 16; /* bytes */

/* Elements that one instruction loads or stores; by default as many as it can. */
template <typename T, int N = OW_WIDEST_ACCESS / sizeof(T)>
struct alignas(N * sizeof(T) < OW_WIDEST_ACCESS ? N * sizeof(T) : OW_WIDEST_ACCESS) ow_vector {
    static constexpr int length = N;
    T at[N];
};

/* Whether the rows of a view are dense, and each starts at a multiple of `bytes`. A plan has no
 * addresses, so only a run can ask. */
inline bool ow_rows_are_aligned(const ow_view *view, int64_t bytes = OW_WIDEST_ACCESS) {
    uintptr_t bits = (uintptr_t)view->data;
    for (int axis = 0; axis + 1 < view->rank; axis++)
        bits |= view->shape[axis] > 1 ? (uintptr_t)view->stride[axis] : 0;
    return ow_view_rows_are_dense(view) && bits % (uintptr_t)bytes == 0;
}

/* For small tensors and odd layouts, whose dtype is not worth a kernel of its own. */
__device__ inline float ow_read_float(const char *from, opw_dtype dtype) {
    return dtype == OPW_FLOAT32    ? ow_at<float>(from)
           : dtype == OPW_BFLOAT16 ? ow_widen(ow_at<ow_bf16>(from))
                                   : ow_widen(ow_at<ow_f16>(from));
}

__device__ inline void ow_write_float(char *to, opw_dtype dtype, float value) {
    if (dtype == OPW_FLOAT32)
        ow_at<float>(to) = ow_narrow<float>(value);
    else if (dtype == OPW_BFLOAT16)
        ow_at<ow_bf16>(to) = ow_narrow<ow_bf16>(value);
    else
        ow_at<ow_f16>(to) = ow_narrow<ow_f16>(value);
}

__device__ inline int64_t ow_read_index(const char *from, opw_dtype dtype) {
    return dtype == OPW_INT32 ? ow_at<int32_t>(from) : ow_at<int64_t>(from);
}

/* Element `index`, in row-major order, of an int32 or int64 view. */
__device__ inline int64_t ow_read_index(const ow_view &view, int64_t index) {
    return ow_read_index(ow_view_element(&view, index), view.dtype);
}

#endif
