/* How the kernels that work on windows cut them up.
 *
 * A thread holds a few slots of L neighbouring channels in registers. L is 4 where every tensor
 * allows 16-byte accesses, and else 1. The bits of a thread's index are, from the lowest: its lane,
 * which picks the channels; its part, which picks the slots; and its layer, which picks the window.
 */
#ifndef OW_OPS_COMPRESSOR_CUDA_SLOTS_CUH
#define OW_OPS_COMPRESSOR_CUDA_SLOTS_CUH

#include <bit>
#include <initializer_list>

#include "cuda/warp.cuh"
#include "ops/compressor/cuda/batch.cuh"

namespace ow_compress {

constexpr int WIDE = 4;

template <int L> using floats = ow_vector<float, L>;

inline bool allow_wide_accesses(const batch &of, std::initializer_list<const ow_view *> views) {
    for (const ow_view *view : views)
        if (view->data && !ow_rows_are_aligned(view, WIDE * ow_dtype_size(view->dtype)))
            return false;
    return of.width % WIDE == 0;
}

/* The exponent of the least power of two that reaches `count`, but at most `most`. */
inline int bits_for(int64_t count, int most) {
    return (int)ow_min((int64_t)std::bit_width((uint64_t)ow_max(count, 1) - 1), most);
}

struct team {
    int lane_bits, part_bits, layer_bits;

    __host__ __device__ int lanes() const { return 1 << lane_bits; }
    __host__ __device__ int parts() const { return 1 << part_bits; }
    __host__ __device__ int layers() const { return 1 << layer_bits; }
    __host__ __device__ int threads() const { return 1 << (lane_bits + part_bits + layer_bits); }

    __device__ int lane() const { return (int)threadIdx.x & (lanes() - 1); }
    __device__ int part() const { return (int)threadIdx.x >> lane_bits & (parts() - 1); }
    __device__ int layer() const { return (int)threadIdx.x >> (lane_bits + part_bits); }

    /* The whole block calls these, with a vector of shared memory for each thread. */
    template <typename Vector, typename Combine>
    __device__ Vector across_parts(const Vector &value, Combine combine) const {
        return reduce(value, combine, lanes(), lanes() * parts());
    }

    template <typename Vector, typename Combine>
    __device__ Vector across_layers(const Vector &value, Combine combine) const {
        return reduce(value, combine, lanes() * parts(), threads());
    }

  private:
    /* Over the threads whose indices differ only in the bits worth [low, high). */
    template <typename Vector, typename Combine>
    __device__ static Vector reduce(Vector value, Combine combine, int low, int high) {
        for (; low < min(high, OW_WARP); low *= 2) {
            OW_UNROLL
            for (auto &it : value.at)
                it = combine(it, __shfl_xor_sync(OW_ALL_LANES, it, low));
        }
        if (low == high)
            return value;
        Vector *all = &ow_shared<Vector>();
        all[threadIdx.x] = value;
        __syncthreads();
        const Vector *group = all + (threadIdx.x & ~(high - low));
        value = group[0];
        for (int other = low; other < high; other += low) {
            const Vector next = group[other];
            OW_UNROLL
            for (int i = 0; i < Vector::length; i++)
                value.at[i] = combine(value.at[i], next.at[i]);
        }
        __syncthreads();
        return value;
    }
};

/* ---- Vectors ---- */

/* The vector of element(0), element(1) and so on. */
template <int L, typename Element> __device__ inline auto each(Element element) {
    ow_vector<decltype(element(0)), L> vector;
    OW_UNROLL
    for (int i = 0; i < L; i++)
        vector.at[i] = element(i);
    return vector;
}

template <int L> __device__ inline floats<L> splat(float value) {
    return each<L>([&](int) { return value; });
}

template <typename T, typename U, int L>
__device__ inline ow_vector<T, L> operator+(const ow_vector<T, L> &a, const ow_vector<U, L> &b) {
    return each<L>([&](int i) { return a.at[i] + b.at[i]; });
}

template <int L> __device__ inline floats<L> operator*(const floats<L> &a, const floats<L> &b) {
    return each<L>([&](int i) { return a.at[i] * b.at[i]; });
}

/* Where a row of a view has a column. Wide accesses know the stride. */
template <int L, typename T = float>
__device__ inline ow_vector<T, L> &in_row(const ow_view &view, char *row, int64_t column) {
    const int64_t stride = L > 1 ? (int64_t)sizeof(T) : ow_view_column_stride(&view);
    return ow_at<ow_vector<T, L>>(row + column * stride);
}

/* Calls `body` with a value of the type that is float32, bfloat16 or float16. */
template <typename Body> __device__ inline auto with_type(opw_dtype dtype, Body body) {
    return dtype == OPW_BFLOAT16  ? body(ow_bf16{})
           : dtype == OPW_FLOAT16 ? body(ow_f16{})
                                  : body(float{});
}

template <int L>
__device__ inline floats<L> widen_from(const ow_view &view, char *row, int64_t column) {
    return with_type(view.dtype, [&]<typename T>(T) {
        const ow_vector<T, L> read = in_row<L, T>(view, row, column);
        return each<L>([&](int i) { return ow_widen(read.at[i]); });
    });
}

template <int L>
__device__ inline void narrow_to(const ow_view &view, char *row, int64_t column,
                                 const floats<L> &value) {
    with_type(view.dtype, [&]<typename T>(T) {
        in_row<L, T>(view, row, column) = each<L>([&](int i) { return ow_narrow<T>(value.at[i]); });
    });
}

/* One window's channels in a tensor [rows..., N, D]. */
template <int L> struct saved_slots {
    char *first;
    int64_t stride;

    __device__ saved_slots(const batch &batch, const ow_view &saved, int64_t out_row,
                           int64_t channel)
        : first(reinterpret_cast<char *>(&in_row<L>(saved, batch.row_in(saved, out_row), channel))),
          stride(saved.stride[saved.rank - 2]) {}

    __device__ floats<L> &operator[](int slot) const {
        return ow_at<floats<L>>(first + slot * stride);
    }
};

} // namespace ow_compress

#endif
