/* quant_linear_grad, on the tensor cores and yet with float32's precision.
 *
 * An int8 weight is exact in bfloat16, and the float32 out_grad * b_scale is the exact sum of three
 * bfloat16 terms. Each term gets a row of its own, so x_grad is one product in bfloat16, and a sum
 * over the terms. It is made in blocks, which bounds the workspace:
 *
 *     split_rows      a block for each row of out_grad
 *     widen_weights   a thread for 8 neighbouring weights, in whichever order they lie
 *     join_terms      a block for each row of x_grad
 *
 * bias_grad is summed in float64, by a thread for each column of a band of rows, then over bands.
 */
#include <cmath>

#include "cuda/blas.cuh"
#include "cuda/copy.cuh"
#include "cuda/elements.cuh"
#include "cuda/warp.cuh"

extern "C" {
#include "generated/quant.h"
}

namespace {

constexpr int THREADS = 256, PACK = ow_vector<ow_bf16>::length;
constexpr int64_t MOST_ROWS = 1024, MOST_GRADIENTS = 1 << 24, MOST_COLUMNS = 4096, MOST_BANDS = 64;

/* Tensor cores round their sums toward zero. Over this many channels the bias stays well within the
 * tolerance, and cuBLAS adds one product to the next with rounding to nearest. */
constexpr int64_t MOST_CHANNELS = 2048;

struct job {
    ow_quant_linear_grad op;
    int64_t m;
    int terms;                       /* a product of two bfloat16 needs only 2 */
    int64_t rows, columns, channels; /* of a block: along m, k and n */
    int64_t bands;

    ow_bf16 *gradients = nullptr; /* [rows, terms, n], padded */
    double *units = nullptr;      /* [rows] */
    ow_bf16 *weights = nullptr;   /* [channels, columns] or its transpose, padded */
    float *products = nullptr;    /* [rows, terms, columns], padded */
    char *scratch = nullptr;
    double *band_sums = nullptr; /* [bands, n] */

    job(const ow_call *call, const ow_gpu &gpu, ow_gpu_arena &arena)
        : op(ow_quant_linear_grad_operands(call)) {
        m = op.n ? op.out_grad->numel / op.n : op.x->numel / op.k;
        terms = op.out_grad->dtype == OPW_BFLOAT16 && op.b_scale->dtype == OPW_BFLOAT16 ? 2 : 3;
        rows = ow_min(ow_min(m, MOST_ROWS), ow_ceil_div(MOST_GRADIENTS, ow_max(op.n, 1)));
        columns = ow_min(padded(op.k), MOST_COLUMNS);
        channels = ow_min(padded(op.n), MOST_CHANNELS);
        bands = ow_min(ow_ceil_div(m, 16), MOST_BANDS);
        if (op.x_grad) {
            gradients = arena.take<ow_bf16>(rows * terms * padded(op.n));
            units = arena.take<double>(rows);
            weights = arena.take<ow_bf16>(channels * columns);
            products = arena.take<float>(rows * terms * columns);
            scratch = arena.take<char>(ow_blas_workspace_bytes(gpu));
        }
        if (op.bias_grad)
            band_sums = arena.take<double>(bands * op.n);
    }

    __host__ __device__ static int64_t padded(int64_t count) { return ow_round_up(count, PACK); }
};

/* ---- x_grad ---- */

/* Cutting bits off cannot overflow. An infinity or a NaN goes into the first term alone. */
__device__ void split(ow_bf16 *to, int64_t pitch, int terms, float value) {
    for (int term = 0; term < terms; term++) {
        const float leading =
            isnan(value) ? value : __uint_as_float(__float_as_uint(value) & ~0xffffu);
        to[term * pitch] = ow_narrow<ow_bf16>(leading);
        value = isfinite(value) ? value - leading : 0;
    }
}

using warp_maxima = double[THREADS / OW_WARP];

/* Each row is given a unit, a power of two, in which its largest value is near 2^64. Otherwise the
 * terms of tiny values would underflow, as bfloat16 has fewer subnormals than float32. */
__global__ void split_rows(ow_bf16 *to, double *units, int terms,
                           const __grid_constant__ ow_view grad,
                           const __grid_constant__ ow_view scales, int64_t first_row) {
    const int64_t n = scales.numel, pitch = job::padded(n), step = ow_view_column_stride(&grad);
    const char *row = ow_view_row(&grad, first_row + blockIdx.x);
    const auto scaled = [&](int64_t j) {
        return (double)ow_read_float(row + j * step, grad.dtype) *
               ow_read_float(scales.data + j * scales.stride[0], scales.dtype);
    };
    double largest = 0;
    for (int64_t j = threadIdx.x; j < n; j += THREADS) {
        const double size = fabs(scaled(j));
        largest = size > largest && size < INFINITY ? size : largest;
    }
    largest = ow_block_reduce(
        largest, [](double a, double b) { return fmax(a, b); }, ow_shared<warp_maxima>());
    const int exponent = largest > 0 ? ilogb(largest) - 64 : 0;
    const double per_unit = ldexp(1.0, -exponent);
    for (int64_t j = threadIdx.x; j < n; j += THREADS)
        split(to + blockIdx.x * pitch * terms + j, pitch, terms, (float)(scaled(j) * per_unit));
    if (threadIdx.x == 0)
        units[blockIdx.x] = ldexp(1.0, exponent);
}

/* `to` is row-major, with its rows padded. */
__global__ void widen_weights(ow_vector<ow_bf16> *to, const __grid_constant__ ow_view from,
                              bool is_aligned) {
    const int packs = (int)ow_ceil_div(from.shape[1], PACK), index = (int)ow_thread_in_grid();
    const int row = index / packs, first = index % packs * PACK;
    if (row >= from.shape[0])
        return;
    const char *at = from.data + row * from.stride[0] + first * from.stride[1];
    ow_vector<int8_t, PACK> narrow;
    ow_vector<ow_bf16> wide;
    if (is_aligned && first + PACK <= from.shape[1]) {
        narrow = ow_at<ow_vector<int8_t, PACK>>(at);
    } else {
        OW_UNROLL
        for (int i = 0; i < PACK; i++)
            narrow.at[i] =
                first + i < from.shape[1] ? ow_at<int8_t>(at + i * from.stride[1]) : int8_t{0};
    }
    OW_UNROLL
    for (int i = 0; i < PACK; i++)
        wide.at[i] = __ushort_as_bfloat16((uint16_t)(__float_as_uint(narrow.at[i]) >> 16));
    to[index] = wide;
}

__global__ void join_terms(const __grid_constant__ ow_view x_grad, int64_t first_row,
                           int64_t first_column, int columns, const float *products, int terms,
                           const double *units) {
    const int64_t pitch = job::padded(columns), step = ow_view_column_stride(&x_grad);
    char *row = ow_view_row(&x_grad, first_row + blockIdx.x) + first_column * step;
    const float *of_row = products + blockIdx.x * pitch * terms;
    const double unit = units[blockIdx.x];
    for (int c = (int)threadIdx.x; c < columns; c += THREADS) {
        const float sum = of_row[c] + (of_row[pitch + c] + (terms > 2 ? of_row[2 * pitch + c] : 0));
        ow_write_float(row + c * step, x_grad.dtype, (float)(sum * unit));
    }
}

/* Adds the channels from `j` on to the products of the columns from `column` on. */
opw_status multiply_block(const ow_queue *queue, const job &it, const ow_view &products,
                          int64_t column, int64_t j) {
    const ow_view &b = *it.op.b;
    const int64_t channels = ow_min(it.channels, it.op.n - j), columns = products.shape[1];
    const ow_view block = {b.data + column * b.stride[0] + j * b.stride[1],
                           OPW_INT8,
                           2,
                           channels * columns,
                           {channels, columns},
                           {b.stride[1], b.stride[0]}};
    const bool is_turned = ow_abs(block.stride[0]) < ow_abs(block.stride[1]);
    const ow_view from = is_turned ? ow_transposed(block) : block;
    const int64_t pitch = job::padded(from.shape[1]);
    const ow_view wide =
        ow_matrix_view(it.weights, OPW_BFLOAT16, from.shape[0], from.shape[1], pitch);
    OW_TRY(ow_launch(queue, {ow_ceil_div(from.shape[0] * pitch / PACK, THREADS), THREADS},
                     widen_weights, reinterpret_cast<ow_vector<ow_bf16> *>(it.weights), from,
                     ow_rows_are_aligned(&from, PACK)));
    const ow_view gradients = ow_matrix_view(it.gradients + j, OPW_BFLOAT16, products.shape[0],
                                             channels, job::padded(it.op.n));
    return ow_blas_multiply(queue, products, gradients, is_turned ? ow_transposed(wide) : wide,
                            it.scratch, j > 0);
}

opw_status run_x_grad(const ow_queue *queue, const job &it) {
    const ow_view out_grad = ow_as_matrix(*it.op.out_grad), x_grad = ow_as_matrix(*it.op.x_grad);
    if (it.op.n == 0)
        OW_CUDA_TRY(queue->op, cudaMemsetAsync, it.products, 0,
                    (size_t)(it.rows * it.terms * it.columns) * sizeof(float), queue->stream);
    for (int64_t row = 0; row < it.m; row += it.rows) {
        const int64_t rows = ow_min(it.rows, it.m - row);
        OW_TRY(ow_launch(queue, {rows, THREADS, sizeof(warp_maxima)}, split_rows, it.gradients,
                         it.units, it.terms, out_grad, *it.op.b_scale, row));
        for (int64_t column = 0; column < it.op.k; column += it.columns) {
            const int64_t columns = ow_min(it.columns, it.op.k - column);
            const ow_view products = ow_matrix_view(it.products, OPW_FLOAT32, rows * it.terms,
                                                    columns, job::padded(columns));
            for (int64_t j = 0; j < it.op.n; j += it.channels)
                OW_TRY(multiply_block(queue, it, products, column, j));
            OW_TRY(ow_launch(queue, {rows, THREADS}, join_terms, x_grad, row, column, (int)columns,
                             it.products, it.terms, it.units));
        }
    }
    return OPW_OK;
}

/* ---- bias_grad ---- */

__global__ void sum_bands(double *sums, const __grid_constant__ ow_view grad, int64_t m, int64_t n,
                          int64_t bands) {
    const int64_t band = ow_thread_in_grid() / n, j = ow_thread_in_grid() % n;
    if (band >= bands)
        return;
    const int64_t offset = j * ow_view_column_stride(&grad),
                  end = ow_part_start(m, bands, band + 1);
    double sum = 0;
    for (int64_t i = ow_part_start(m, bands, band); i < end; i++)
        sum += ow_read_float(ow_view_row(&grad, i) + offset, grad.dtype);
    sums[band * n + j] = sum;
}

__global__ void join_bands(const __grid_constant__ ow_view bias_grad, const double *sums,
                           int64_t bands) {
    const int64_t j = ow_thread_in_grid();
    if (j >= bias_grad.numel)
        return;
    double sum = 0;
    for (int64_t band = 0; band < bands; band++)
        sum += sums[band * bias_grad.numel + j];
    ow_write_float(bias_grad.data + j * bias_grad.stride[0], bias_grad.dtype, (float)sum);
}

opw_status run_bias_grad(const ow_queue *queue, const job &it) {
    const int64_t n = it.op.n;
    OW_TRY(ow_launch(queue, {ow_ceil_div(it.bands * n, THREADS), THREADS}, sum_bands, it.band_sums,
                     ow_as_matrix(*it.op.out_grad), it.m, n, it.bands));
    return ow_launch(queue, {ow_ceil_div(n, THREADS), THREADS}, join_bands, *it.op.bias_grad,
                     it.band_sums, it.bands);
}

} // namespace

opw_status ow_quant_linear_grad_cuda_plan(opw_plan *plan) {
    ow_gpu_arena arena;
    const job it(&plan->call, plan->gpu, arena);
    plan->kernel = it.terms == 2 ? "two_terms" : "three_terms";
    plan->shared.used = arena.bytes;
    return OPW_OK;
}

opw_status ow_quant_linear_grad_cuda_run(const opw_plan *plan, const ow_call *call,
                                         const ow_queue *queue) {
    ow_gpu_arena arena = {queue->workspace};
    const job it(call, plan->gpu, arena);
    if (it.op.x_grad && it.op.x_grad->numel)
        OW_TRY(run_x_grad(queue, it));
    return it.op.bias_grad ? run_bias_grad(queue, it) : OPW_OK;
}
