/* Many rows without scale blocks, by cuBLAS. It leaves the sums of a band of rows in the workspace,
 * and a kernel scales them: a thread takes four neighbouring columns of eight rows. */
#include "cuda/blas.cuh"
#include "gemm/cuda/int8.cuh"

namespace {

constexpr int THREADS = 256, ROWS = 8, COLUMNS = 4;

/* The sums of a band take at most four times the size of L2, or else it has at most 256 rows. */
int64_t rows_in_band(const ow_gpu &gpu, const ow_i8_problem &p) {
    const int64_t most = ow_max(gpu.l2_bytes / p.n, 256);
    return ow_ceil_div(p.m, ow_ceil_div(p.m, most));
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
    scale_sums(const __grid_constant__ ow_i8_product p, const int *sums, int64_t top, int rows) {
    const int64_t across = p.n / COLUMNS, left = ow_thread_in_grid() % across * COLUMNS;
    const int64_t first = ow_thread_in_grid() / across * ROWS;
    ow_vector<int> held[ROWS];
    OW_UNROLL
    for (int r = 0; r < ROWS; r++)
        held[r] = reinterpret_cast<const ow_vector<int> &>(
            sums[ow_min(first + r, rows - 1) * p.n + left]);
    float b_scales[COLUMNS], biases[COLUMNS];
    OW_UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        b_scales[c] = p.b_scale.widen(p.b_scale.fetch(left + c));
        biases[c] = p.bias.widen(p.bias.fetch(left + c));
    }
    const int64_t step = p.out.step;
    OW_UNROLL
    for (int r = 0; r < ROWS; r++) {
        if (first + r >= rows)
            return;
        const float a_scale = p.a_scale.widen(p.a_scale.fetch(top + first + r));
        char *out = p.out.at(top + first + r, left);
        ow_vector<T, COLUMNS> results;
        OW_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            results.at[c] =
                ow_narrow<T>(ow_i8_result((float)held[r].at[c], b_scales[c], a_scale, biases[c]));
        if (p.out.is_aligned) {
            ow_at<ow_vector<T, COLUMNS>>(out) = results;
            continue;
        }
        OW_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            ow_at<T>(out + c * step) = results.at[c];
    }
}

} // namespace

bool ow_i8_blas_takes(const ow_i8_problem &problem) {
    return !problem.block_size && problem.n % COLUMNS == 0 && problem.n <= INT32_MAX;
}

int64_t ow_i8_blas_scratch_bytes(const ow_gpu &gpu, const ow_i8_problem &problem) {
    return ow_blas_workspace_bytes(gpu) +
           rows_in_band(gpu, problem) * problem.n * (int64_t)sizeof(int);
}

opw_status ow_i8_multiply_blas(const ow_queue *queue, const ow_i8_product &product, char *scratch) {
    const int64_t n = product.n, band = rows_in_band(queue->gpu, product);
    int *sums = reinterpret_cast<int *>(scratch + ow_blas_workspace_bytes(queue->gpu));
    const ow_view b = ow_matrix_view(product.b.data, OPW_INT8, n, product.depth, product.b.pitch);
    for (int64_t top = 0; top < product.m; top += band) {
        const int64_t rows = ow_min(band, product.m - top);
        const ow_view a = ow_matrix_view(product.a.data + top * product.a.pitch, OPW_INT8, rows,
                                         product.depth, product.a.pitch);
        OW_TRY(ow_blas_multiply(queue, ow_matrix_view(sums, OPW_INT32, rows, n, n), a,
                                ow_transposed(b), scratch));
        const ow_grid grid = {ow_ceil_div(ow_ceil_div(rows, ROWS) * n / COLUMNS, THREADS), THREADS};
        OW_TRY(ow_with_float_type(product.out.dtype, [&]<typename T>(T) {
            return ow_launch(queue, grid, scale_sums<T>, product, sums, top, (int)rows);
        }));
    }
    return OPW_OK;
}
