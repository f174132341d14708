/* Vectors of elements that lie `step` bytes apart, some of which may be absent. Where the layout
 * and the address allow it, a vector takes wide accesses; elsewhere, one for each element. */
#ifndef OW_CUDA_STRIDED_CUH
#define OW_CUDA_STRIDED_CUH

#include <type_traits>

#include "cuda/elements.cuh"

/* Bit i is set if element i is present. */
using ow_element_mask = unsigned;

/* A loaded vector stays in whole registers until it is used: unpacking waits for the load. */
template <typename T, int N = ow_vector<T>::length> struct ow_loaded {
    ow_vector<uint32_t, N * sizeof(T) / 4> words;

    static __device__ ow_loaded from(const ow_vector<T, N> &vector) {
        ow_loaded packed;
        memcpy(&packed, &vector, sizeof packed);
        return packed;
    }

    __device__ ow_vector<T, N> unpack() const {
        ow_vector<T, N> vector;
        memcpy((void *)&vector, &words, sizeof vector);
        return vector;
    }
};

/* As ow_narrow for each, but it looks for NaN in pairs, and the rest converts in pairs too. */
template <typename T, int N>
__device__ ow_loaded<T, N> ow_narrow_all(const ow_vector<float, N> &values) {
    ow_vector<T, N> narrow;
    bool has_nan = false;
    OW_UNROLL
    for (int i = 0; i < N; i += 2)
        has_nan |= isnan(values.at[i]) || isnan(values.at[i + 1]);
    if (has_nan) {
        OW_UNROLL
        for (int i = 0; i < N; i++)
            narrow.at[i] = ow_narrow<T>(values.at[i]);
        return ow_loaded<T, N>::from(narrow);
    }
    OW_UNROLL
    for (int i = 0; i < N; i++)
        if constexpr (std::is_same_v<T, ow_bf16>)
            narrow.at[i] = __float2bfloat16_rn(values.at[i]);
        else if constexpr (std::is_same_v<T, ow_f16>)
            narrow.at[i] = __float2half_rn(values.at[i]);
        else
            narrow.at[i] = values.at[i];
    return ow_loaded<T, N>::from(narrow);
}

template <typename T, int N>
__device__ bool ow_is_wide(const char *at, int64_t step, ow_element_mask present) {
    return present == (1u << N) - 1 && step == sizeof(T) &&
           (uintptr_t)at % alignof(ow_vector<T, N>) == 0;
}

/* Absent elements are 0. */
template <typename T, int N = ow_vector<T>::length>
__device__ ow_loaded<T, N> ow_load_strided(const char *at, int64_t step, ow_element_mask present) {
    if (ow_is_wide<T, N>(at, step, present))
        return ow_at<ow_loaded<T, N>>(at);
    ow_vector<T, N> vector = {};
    OW_UNROLL
    for (int i = 0; i < N; i++, at += step)
        if (present >> i & 1)
            vector.at[i] = ow_at<T>(at);
    return ow_loaded<T, N>::from(vector);
}

template <typename T, int N>
__device__ void ow_store_strided(char *at, int64_t step, ow_element_mask present,
                                 const ow_vector<T, N> &vector) {
    if (ow_is_wide<T, N>(at, step, present)) {
        ow_at<ow_loaded<T, N>>(at) = ow_loaded<T, N>::from(vector);
        return;
    }
    OW_UNROLL
    for (int i = 0; i < N; i++, at += step)
        if (present >> i & 1)
            ow_at<T>(at) = vector.at[i];
}

#endif
