/* What rmsnorm_rope and its gradient share on CUDA.
 *
 * A row is cut into *chunks* of 16 bytes, counted from its end so that none splits a pair. A *team*
 * of 1 to 256 threads takes a row, and each thread holds four chunks in registers between the row's
 * sums and its results. Further chunks, of rows over 16 KiB, are read twice. If any chunk is not
 * dense, whole and aligned, all are read element by element, and held as four floats.
 *
 * Squares are summed in float64, which holds the square of any float. */
#ifndef OW_OPS_NORM_ROPE_CUDA_ROWS_CUH
#define OW_OPS_NORM_ROPE_CUDA_ROWS_CUH

#include <bit>
#include <cfloat>

#include "cuda/divisor.cuh"
#include "cuda/strided.cuh"
#include "cuda/warp.cuh"

namespace ow_rope_cuda {

constexpr int THREADS = 256, HELD = 4;

enum { X, GRAD, RESULT, COS, SIN, WEIGHT, OPERANDS };

__host__ __device__ inline bool is_table(int operand) {
    return operand == COS || operand == SIN;
}

/* ---- The call ---- */

/* GRAD and RESULT may be NULL. */
struct views {
    const ow_view *of[OPERANDS];
};

struct layout {
    struct {
        ow_divisor size;
        int64_t stride[OPERANDS];
    } axes[OPW_MAX_RANK - 1]; /* innermost first */
    int rank;
    int64_t rows, width, pairs;
    int64_t step[OPERANDS]; /* along a row */
    opw_dtype dtype[OPERANDS];
    double eps, inverse_width;
};

/* What a run adds, once the addresses have decided on a chunk's length. */
struct division {
    char *ends[OPERANDS]; /* of the first row */
    int64_t chunks;
    int team_bits;

    division(const views &call, const layout &it, int length)
        : chunks(ow_ceil_div(it.width, length)) {
        const int64_t threads = ow_min(ow_max(ow_ceil_div(chunks, HELD), 1), THREADS);
        team_bits = (int)std::bit_width((unsigned)threads - 1);
        for (int i = 0; i < OPERANDS; i++)
            ends[i] = call.of[i]
                          ? call.of[i]->data + (is_table(i) ? it.pairs : it.width) * it.step[i]
                          : nullptr;
    }

    __host__ __device__ int team_size() const { return 1 << team_bits; }
    __host__ __device__ int teams() const { return THREADS >> team_bits; }

    /* A thread's chunk number i. */
    __device__ int chunk(int i) const {
        return (i << team_bits) + ((int)threadIdx.x & (team_size() - 1));
    }
};

/* Along the axis that is `back` before the last; 0 where the view is broadcast. */
inline int64_t stride_of(const ow_view *view, int back) {
    const int axis = view ? view->rank - 1 - back : -1;
    return axis < 0 || (back && view->shape[axis] == 1) ? 0 : view->stride[axis];
}

inline layout lay_out_rows(const views &call, double eps) {
    const ow_view &x = *call.of[X], &cos = *call.of[COS];
    layout it = {.width = x.shape[x.rank - 1], .pairs = cos.shape[cos.rank - 1], .eps = eps};
    if (x.numel == 0)
        return it;
    it.rows = x.numel / it.width;
    it.inverse_width = 1 / (double)it.width;
    for (int i = 0; i < OPERANDS; i++) {
        it.step[i] = stride_of(call.of[i], 0);
        it.dtype[i] = call.of[i] ? call.of[i]->dtype : x.dtype;
    }
    for (int back = 1; back < x.rank; back++) {
        auto &axis = it.axes[it.rank];
        axis.size = x.shape[x.rank - 1 - back];
        for (int i = 0; i < OPERANDS; i++)
            axis.stride[i] = stride_of(call.of[i], back);
        it.rank += axis.size.value > 1;
    }
    return it;
}

/* ---- Chunks in memory ---- */

template <int N> using floats = ow_vector<float, N>;

/* The N elements that end `index` * N before the end of a row. */
template <int N> struct chunk_at {
    char *end;
    int64_t index;
    int64_t length, step; /* of the row */
    opw_dtype dtype;

    __device__ bool has(int i) const { return (index + 1) * N - i <= length; }
    __device__ char *element(int i) const { return end - ((index + 1) * N - i) * step; }

    /* In a dense row of whole chunks, whose length fits an int. */
    __device__ bool is_there() const { return (int)index < (int)((unsigned)length / N); }
    template <typename T> __device__ ow_loaded<T, N> &whole() const {
        return reinterpret_cast<ow_loaded<T, N> *>(end)[-1 - (int)index];
    }
};

template <typename T, int N> __device__ floats<N> widen(const ow_loaded<T, N> &loaded) {
    const ow_vector<T, N> narrow = loaded.unpack();
    floats<N> wide;
    OW_UNROLL
    for (int i = 0; i < N; i++)
        wide.at[i] = ow_widen(narrow.at[i]);
    return wide;
}

template <typename T> struct dense_chunks {
    static constexpr int LENGTH = ow_vector<T>::length;
    using held = ow_loaded<T>;

    template <typename U = T, int N> static __device__ ow_loaded<U, N> load(chunk_at<N> at) {
        return at.is_there() ? at.template whole<U>() : ow_loaded<U, N>{};
    }

    template <int N> static __device__ floats<N> read(chunk_at<N> at) {
        return at.dtype == OPW_FLOAT32    ? widen(load<float>(at))
               : at.dtype == OPW_BFLOAT16 ? widen(load<ow_bf16>(at))
                                          : widen(load<ow_f16>(at));
    }

    static __device__ void write(chunk_at<LENGTH> at, floats<LENGTH> values) {
        if (at.is_there())
            at.template whole<T>() = ow_narrow_all<T>(values);
    }

    static __device__ auto round(floats<LENGTH> values, opw_dtype) {
        return widen(ow_narrow_all<T>(values));
    }
};

struct any_chunks {
    static constexpr int LENGTH = 4;
    using held = ow_loaded<float>;

    static __device__ held load(chunk_at<LENGTH> at) { return held::from(read(at)); }

    template <int N> static __device__ __noinline__ floats<N> read(chunk_at<N> at) {
        floats<N> values;
        OW_UNROLL
        for (int i = 0; i < N; i++)
            values.at[i] = at.has(i) ? ow_read_float(at.element(i), at.dtype) : 0;
        return values;
    }

    static __device__ __noinline__ void write(chunk_at<LENGTH> at, floats<LENGTH> values) {
        OW_UNROLL
        for (int i = 0; i < LENGTH; i++)
            if (at.has(i))
                ow_write_float(at.element(i), at.dtype, values.at[i]);
    }

    static __device__ auto round(floats<LENGTH> values, opw_dtype dtype) {
        return dtype == OPW_FLOAT32    ? values
               : dtype == OPW_BFLOAT16 ? widen(ow_narrow_all<ow_bf16>(values))
                                       : widen(ow_narrow_all<ow_f16>(values));
    }
};

/* Calls `body` with the kind of chunks that suits the call. */
template <typename Body> opw_status with_chunks(const views &call, Body body) {
    const int64_t length = OW_WIDEST_ACCESS / ow_dtype_size(call.of[X]->dtype);
    for (int i = 0; i < OPERANDS; i++) {
        const ow_view *view = call.of[i];
        if (!view || view->numel == 0)
            continue;
        const int64_t count = is_table(i) ? length / 2 : length;
        const int64_t bytes = ow_min(count * ow_dtype_size(view->dtype), OW_WIDEST_ACCESS);
        const int64_t width = view->shape[view->rank - 1];
        if (width % count || width > INT32_MAX || !ow_rows_are_aligned(view, bytes))
            return body(any_chunks{});
    }
    return ow_with_float_type(call.of[X]->dtype,
                              [&]<typename T>(T) { return body(dense_chunks<T>{}); });
}

/* ---- A thread's share of a row ---- */

/* 1 / sqrt(mean(x^2) + eps), which is applied in float64 if no normal float holds it. */
struct inverse_rms {
    double exact;
    float rounded;

    __device__ inverse_rms(const layout &it, double squares)
        : exact(rsqrt(squares * it.inverse_width + it.eps)), rounded((float)exact) {}

    template <int N> __device__ void scale(floats<N> &values) const {
        if (rounded >= FLT_MIN && rounded <= FLT_MAX) {
            OW_UNROLL
            for (float &value : values.at)
                value *= rounded;
        } else {
            OW_UNROLL
            for (float &value : values.at)
                value = (float)(value * exact);
        }
    }
};

template <typename Chunks> struct row {
    static constexpr int LENGTH = Chunks::LENGTH;
    const layout &it;
    char *ends[OPERANDS];
    bool is_there; /* a team past the last row still joins the block's shuffles and barriers */

    __device__ row(const layout &of, const division &work, int64_t index)
        : it(of), is_there(index < of.rows) {
        memcpy(ends, work.ends, sizeof ends);
#pragma unroll 1
        for (int axis = 0; axis < it.rank; axis++) {
            const int64_t steps = it.axes[axis].size.split(index);
            OW_UNROLL
            for (int i = 0; i < WEIGHT; i++)
                ends[i] += steps * it.axes[axis].stride[i];
        }
    }

    template <int N = LENGTH> __device__ chunk_at<N> find(int operand, int64_t c) const {
        const int64_t length = !is_there ? 0 : is_table(operand) ? it.pairs : it.width;
        return {ends[operand], c, length, it.step[operand], it.dtype[operand]};
    }

    __device__ auto load(int operand, int64_t c) const {
        return Chunks::load(find(operand, c));
    }
    __device__ auto weights(int64_t c) const {
        return Chunks::read(find(WEIGHT, c));
    }
    __device__ bool has_pairs(int64_t c) const {
        return c * (LENGTH / 2) < it.pairs;
    }

    /* By the row's angles, or back if `sign` is -1. */
    __device__ void rotate(int64_t c, floats<LENGTH> &values, float sign) const {
        const auto pairs = find<LENGTH / 2>(COS, c);
        const auto cos = Chunks::read(pairs), sin = Chunks::read(find<LENGTH / 2>(SIN, c));
        OW_UNROLL
        for (int i = 0; i < LENGTH / 2; i++)
            if (const float a = values.at[2 * i], b = values.at[2 * i + 1]; pairs.has(i)) {
                values.at[2 * i] = a * cos.at[i] - b * (sign * sin.at[i]);
                values.at[2 * i + 1] = a * (sign * sin.at[i]) + b * cos.at[i];
            }
    }
};

template <int N> __device__ void add_products(double &sum, const floats<N> &a, const floats<N> &b) {
    OW_UNROLL
    for (int i = 0; i < N; i++)
        sum = fma((double)a.at[i], (double)b.at[i], sum);
}

using warp_sums = double[THREADS / OW_WARP];

/* The whole block calls it, and each thread gets its team's sum. */
__device__ inline double team_sum(const division &work, double value, warp_sums &shared) {
    value = ow_warp_reduce(value, ow_plus{}, work.team_size());
    const int warps = work.team_size() / OW_WARP;
    if (warps <= 1)
        return value;
    if (ow_lane() == 0)
        shared[ow_warp()] = value;
    __syncthreads();
    value =
        ow_warp_reduce(shared[(ow_warp() & -warps) + (ow_lane() & (warps - 1))], ow_plus{}, warps);
    __syncthreads();
    return value;
}

} // namespace ow_rope_cuda

#endif
