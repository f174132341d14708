/* prelu and prelu_grad: result = x > 0 ? value : slope * value, where the value is x or out_grad.
 *
 * A block takes a tile of the matrix in walk.cuh, and a thread every few rows of one column.
 * Backward, it also sums x * value in float64. The block adds its threads' sums as a tree and
 * leaves them in the workspace, where a second kernel adds up those of each slope in the same way.
 */
#include <type_traits>

#include "cuda/copy.cuh"
#include "cuda/strided.cuh"
#include "ops/activation/prelu/cuda/walk.cuh"

extern "C" {
#include "generated/activation.h"
}

namespace ow_prelu_cuda {
namespace {

struct operands {
    const char *x, *value, *slopes;
    char *result; /* or NULL */
    double *sums; /* [parts][columns][sums_per_vector], or NULL */
};

/* ---- Numbers ---- */

template <typename T> using number = std::conditional_t<sizeof(T) == 8, double, float>;

template <typename T> __device__ number<T> widen(T value) {
    if constexpr (sizeof(T) == 8)
        return value;
    else
        return ow_widen(value);
}

template <typename T> __device__ T narrow(number<T> value) {
    if constexpr (sizeof(T) == 8)
        return value;
    else
        return ow_narrow<T>(value);
}

/* ---- A thread's column ---- */

template <typename T, bool IS_BACKWARD> struct column_walker {
    static constexpr int LENGTH = ow_vector<T>::length;
    const walk &it;
    const operands &data;
    place top;
    T slope[LENGTH];
    double sum[LENGTH] = {};

    __device__ void load_slopes() {
        const line &inner = it.inner;
        const char *const first = data.slopes + top.at[SLOPE];
        if (inner.slopes.value == 1) {
            OW_UNROLL
            for (T &each : slope)
                each = ow_at<T>(first);
            return;
        }
        int64_t runs = top.at[POSITION];
        int within = (int)inner.run.split(runs);
        int64_t which = inner.slopes.split(runs);
        OW_UNROLL
        for (T &each : slope) {
            each = ow_at<T>(first + which * inner.step.at[SLOPE]);
            within = within + 1 == (int)inner.run.value ? 0 : within + 1;
            which += within == 0;
            which = which == inner.slopes.value ? 0 : which;
        }
    }

    /* Moves `vector` back to an aligned address, if lines are skewed. */
    __device__ ow_element_mask settle(place &vector) const {
        const line &inner = it.inner;
        ow_element_mask present = vector.at[DEPTH] < it.depth ? (1u << LENGTH) - 1 : 0;
        if (inner.skew_mask) {
            const unsigned skew = ((unsigned)vector.at[X] & inner.skew_mask) / sizeof(T);
            move(vector, -(int64_t)skew, inner.step);
            present &= vector.at[POSITION] < 0 ? ~0u << skew : ~0u;
        }
        const int64_t left = inner.length - vector.at[POSITION];
        return left >= LENGTH ? present : left > 0 ? present & ~(~0u << (int)left) : 0;
    }

    __device__ void rectify(const place &vector, ow_element_mask present, ow_loaded<T> xs,
                            ow_loaded<T> values) {
        const auto x = xs.unpack(), value = values.unpack();
        ow_vector<T> result;
        OW_UNROLL
        for (int i = 0; i < LENGTH; i++) {
            const number<T> v = widen(value.at[i]);
            const bool is_positive = widen(x.at[i]) > 0;
            result.at[i] = narrow<T>(is_positive ? v : widen(slope[i]) * v);
            if (IS_BACKWARD && data.sums && !is_positive)
                sum[i] += (double)widen(x.at[i]) * v;
        }
        if (!IS_BACKWARD || data.result)
            ow_store_strided(data.result + vector.at[RESULT], it.inner.step.at[RESULT], present,
                             result);
    }

    /* In each slab. */
    __device__ void take_row(int64_t row) {
        place next = it.below(top, row), vector[SLABS];
        ow_element_mask present[SLABS];
        ow_loaded<T> x[SLABS], value[SLABS];
        OW_UNROLL
        for (int i = 0; i < SLABS; i++, move(next, 1, it.hop)) {
            vector[i] = next;
            present[i] = settle(vector[i]);
            x[i] = ow_load_strided<T>(data.x + vector[i].at[X], it.inner.step.at[X], present[i]);
        }
        OW_UNROLL
        for (int i = 0; i < SLABS; i++)
            value[i] = !IS_BACKWARD ? x[i]
                                    : ow_load_strided<T>(data.value + vector[i].at[VALUE],
                                                         it.inner.step.at[VALUE], present[i]);
        OW_UNROLL
        for (int i = 0; i < SLABS; i++)
            rectify(vector[i], present[i], x[i], value[i]);
    }
};

/* ---- Kernels ---- */

/* Adds the first `count` sums of each thread down the block's columns, into those of row 0. */
template <int MOST> __device__ void add_down(const seating &seats, double (&sum)[MOST], int count) {
    auto &held = ow_shared<double[MOST][THREADS]>();
    const int row = seats.row(), seat = row * seats.across + seats.column();
    for (int rows = seats.down; rows > 1; rows = (rows + 1) / 2) {
        const int half = (rows + 1) / 2;
        OW_UNROLL
        for (int i = 0; i < MOST; i++)
            if (i < count && row >= half && row < rows)
                held[i][seat] = sum[i];
        __syncthreads();
        OW_UNROLL
        for (int i = 0; i < MOST; i++)
            if (i < count && row + half < rows)
                sum[i] += held[i][seat + half * seats.across];
    }
}

template <int LENGTH>
__device__ void leave_sums(const walk &it, double (&sum)[LENGTH], double *part, int64_t column) {
    OW_UNROLL
    for (int i = 1; i < LENGTH; i++)
        sum[0] += it.sums_per_vector == 1 ? sum[i] : 0;
    add_down(it.seats, sum, it.sums_per_vector);
    OW_UNROLL
    for (int i = 0; i < LENGTH; i++)
        if (i < it.sums_per_vector && column < it.columns && it.seats.row() == 0)
            part[column * it.sums_per_vector + i] = sum[i];
}

template <typename T, bool IS_BACKWARD>
__global__ void __launch_bounds__(THREADS)
    rectify_tiles(const __grid_constant__ walk it, const __grid_constant__ operands data) {
    int64_t part = blockIdx.x;
    const int64_t column = it.tiles_across.split(part) * it.seats.across + it.seats.column();
    column_walker<T, IS_BACKWARD> mine = {it, data};
    if (column < it.columns) {
        mine.top = it.top_of(column);
        mine.load_slopes();
        const int64_t first = part * it.tile_rows, end = ow_min(first + it.tile_rows, it.rows);
        for (int64_t row = first + it.seats.row(); row < end; row += it.seats.down)
            mine.take_row(row);
    }
    if (IS_BACKWARD && data.sums)
        leave_sums(it, mine.sum, data.sums + part * it.columns * it.sums_per_vector, column);
}

/* The same seating again: a column is now a slope, and a row one of its sums. */
__global__ void add_parts(const __grid_constant__ walk it, seating seats, const double *sums,
                          const __grid_constant__ ow_view alpha_grad) {
    const line &inner = it.inner;
    int64_t lines = (int64_t)blockIdx.x * seats.across + seats.column();
    const bool is_slope = lines < alpha_grad.numel;
    const int64_t which = inner.slopes.split(lines), column = lines * it.columns_per_line;
    const int64_t terms = is_slope ? it.parts * it.periods.value * inner.run.value : 0;
    double sum[1] = {};
#pragma unroll 8
    for (int64_t term = seats.row(); term < terms; term += seats.down) {
        int64_t part = term;
        const int64_t within = inner.run.split(part), period = it.periods.split(part);
        sum[0] += sums[(part * it.columns + column) * it.sums_per_vector +
                       (period * inner.slopes.value + which) * inner.run.value + within];
    }
    add_down(seats, sum, 1);
    if (!is_slope || seats.row() != 0)
        return;
    const int64_t offset = it.top_of(column).at[SUM] + which * inner.step.at[SUM];
    char *to = ow_view_element(&alpha_grad, offset / (int64_t)sizeof(double));
    if (alpha_grad.dtype == OPW_FLOAT64)
        ow_at<double>(to) = sum[0];
    else
        ow_write_float(to, alpha_grad.dtype, (float)sum[0]);
}

/* ---- Both ops ---- */

struct job {
    const ow_view *x, *value, *result, *alpha, *alpha_grad;
    ow_slope_axes slope_axes;
};

job forward_job(const ow_call *call) {
    const ow_prelu op = ow_prelu_operands(call);
    return {op.x, op.x, op.out, op.alpha, nullptr, ow_slope_axes_of(op.x, op.data_format, op.mode)};
}

job backward_job(const ow_call *call) {
    const ow_prelu_grad op = ow_prelu_grad_operands(call);
    return {op.x,     op.out_grad,   op.x_grad,
            op.alpha, op.alpha_grad, ow_slope_axes_of(op.x, op.data_format, op.mode)};
}

struct workspace {
    double *sums;
    char *slopes;
};

workspace lay_out(ow_gpu_arena &arena, const job &of, const walk &it) {
    const int64_t sums = ow_capped_product(it.parts * it.columns, it.sums_per_vector);
    return {of.alpha_grad ? arena.take<double>(sums) : nullptr,
            it.gathers_slopes ? arena.take<char>(ow_view_bytes(of.alpha)) : nullptr};
}

opw_status plan_job(opw_plan *plan, const job &of) {
    walk it = {};
    if (of.x->numel && (of.result || of.alpha_grad)) {
        ow_prelu_space space;
        ow_prelu_space_init(&space, of.x, of.value, of.result, of.alpha, of.slope_axes);
        it = plan_walk(space, ow_dtype_size(of.x->dtype), of.alpha_grad != nullptr);
    } else { /* no parts, so each slope's sum is 0 */
        it.axes[0].step.at[SUM] = sizeof(double);
        it.columns_per_line = it.column_rank = 1;
    }
    ow_gpu_arena arena;
    lay_out(arena, of, it);
    ow_plan_keep(plan, it);
    plan->kernel = "prelu_columns";
    plan->shared.used = arena.bytes;
    return OPW_OK;
}

opw_status gather_slopes(const ow_queue *queue, char *to, const ow_view &alpha) {
    const int64_t width = alpha.shape[alpha.rank - 1];
    return ow_copy_matrix(queue, ow_matrix_view(to, alpha.dtype, alpha.numel / width, width, width),
                          alpha);
}

template <bool IS_BACKWARD>
opw_status run_job(const walk &it, const job &of, const ow_queue *queue) {
    ow_gpu_arena arena = {queue->workspace};
    const workspace room = lay_out(arena, of, it);
    if (it.gathers_slopes)
        OW_TRY(gather_slopes(queue, room.slopes, *of.alpha));
    const operands data = {of.x->data, of.value->data,
                           it.gathers_slopes ? room.slopes : of.alpha->data,
                           of.result ? of.result->data : nullptr, room.sums};
    const auto rectify = [&]<typename T>(T) {
        const int64_t shared_bytes = room.sums ? sizeof(double[ow_vector<T>::length][THREADS]) : 0;
        return ow_launch(queue,
                         {it.parts * it.tiles_across.value, it.seats.threads(), shared_bytes},
                         rectify_tiles<T, IS_BACKWARD>, it, data);
    };
    OW_TRY(of.x->dtype == OPW_FLOAT64 ? rectify(double{})
                                      : ow_with_float_type(of.x->dtype, rectify));
    if (!of.alpha_grad || !of.alpha_grad->numel)
        return OPW_OK;
    const int64_t slopes = of.alpha_grad->numel, run = it.inner.run.value;
    const seating seats = seat_threads(it.parts * it.periods.value * run / 4, slopes, true);
    return ow_launch(queue,
                     {ow_ceil_div(slopes, seats.across), seats.threads(), sizeof(double[THREADS])},
                     add_parts, it, seats, room.sums, *of.alpha_grad);
}

} // namespace
} // namespace ow_prelu_cuda

using namespace ow_prelu_cuda;

opw_status ow_prelu_cuda_plan(opw_plan *plan) {
    return plan_job(plan, forward_job(&plan->call));
}

opw_status ow_prelu_cuda_run(const opw_plan *plan, const ow_call *call, const ow_queue *queue) {
    return run_job<false>(ow_plan_kept<walk>(plan), forward_job(call), queue);
}

opw_status ow_prelu_grad_cuda_plan(opw_plan *plan) {
    return plan_job(plan, backward_job(&plan->call));
}

opw_status ow_prelu_grad_cuda_run(const opw_plan *plan, const ow_call *call,
                                  const ow_queue *queue) {
    return run_job<true>(ow_plan_kept<walk>(plan), backward_job(call), queue);
}
