/* The float engine in every dtype and transposition. Small integers make its sums exact. */
#include "base/element.h"
#include "draws/guarded.h"
#include "gemm/float/rows.h"
#include "gemm/float/small.h"
#include "harness/differential.h"
#include "harness/testing.h"

typedef struct matrix {
    ow_view view;
    size_t bytes;
} matrix;

/* Row-major, column-major, or dense in neither direction. */
static matrix draw_matrix(const recipe *memory, opw_dtype dtype, int64_t rows, int64_t columns,
                          rng *source) {
    const int64_t layout = rng_int(source, 0, 4), gap = layout == 4 ? 2 : 1;
    matrix drawn = {.bytes = (size_t)(rows * columns * gap) * opw_dtype_size(dtype)};
    opw_tensor *tensor = TENSOR(memory->allocate(drawn.bytes), dtype, rows, columns);
    tensor->strides = layout % 2 ? DIMS(1, rows) : DIMS(columns * gap, gap);
    assert_ok(ow_view_init(&drawn.view, tensor, "test", "matrix"));
    for (int64_t i = 0; i < rows * columns; i++)
        ow_set(&drawn.view, i, (double)rng_int(source, -9, 9));
    return drawn;
}

static void read_all(double *to, const ow_view *view) {
    for (int64_t i = 0; i < view->numel; i++)
        to[i] = ow_get(view, i);
}

static void check_product(const ow_view *a, const ow_view *b, const ow_view *out) {
    const int64_t m = a->shape[0], n = b->shape[0], k = a->shape[1];
    double *left = test_malloc((size_t)((m + n) * k) * sizeof(double)), *right = left + m * k;
    read_all(left, a);
    read_all(right, b);
    for (int64_t i = 0; i < m * n; i++) {
        double sum = 0;
        for (int64_t at = 0; at < k; at++)
            sum += left[i / n * k + at] * right[i % n * k + at];
        assert_true(ow_get(out, i) == sum);
    }
    test_free(left);
}

static void check_one(ow_cpu cpu, int number) {
    static const opw_dtype dtypes[] = {OPW_BFLOAT16, OPW_FLOAT32, OPW_FLOAT16};
    static const int most[][3] = {{14, 150, 300}, {1100, 20, 40}, {7, 5, 9000}, {70, 200, 200}};
    rng source = {(uint64_t)number};
    const opw_dtype dtype = dtypes[number % OW_COUNT(dtypes)];
    const int *limit = most[rng_int(&source, 0, OW_COUNT(most) - 1)];
    const int64_t m = draw_size(&source, limit[0]), n = draw_size(&source, limit[1]);
    const int64_t k = draw_size(&source, limit[2]);
    const recipe memory = recipe_guarded(0, number % 4 ? AT_THE_END : AT_THE_START, ORDINARY);
    const matrix a = draw_matrix(&memory, dtype, m, k, &source);
    const matrix b = draw_matrix(&memory, dtype, n, k, &source);
    const matrix out = draw_matrix(&memory, OPW_FLOAT32, m, n, &source);

    cpu.l2_bytes = number % 2 ? 1 << 20 : 32 << 10;
    ow_float_problem sizes = {m, n, k, ow_float_rows_traits(&a.view),
                              ow_float_rows_traits(&b.view)};
    sizes.b.is_dense_in_n = b.view.stride[0] == ow_dtype_size(dtype) && number % 5;
    ow_float_tiling tiling;
    ow_float_plan(&tiling, &sizes, &cpu, 3);
    const size_t bytes = (size_t)(tiling.threads * tiling.scratch_bytes);
    const ow_team team = {.threads = tiling.threads,
                          .pool_size = 3,
                          .scratch = memset(memory.allocate(bytes), 0xff, bytes),
                          .scratch_stride = tiling.scratch_bytes};
    const ow_float_gemm gemm = {&tiling, ow_float_rows(&a.view), ow_float_rows(&b.view),
                                ow_float_store_rows,
                                &(ow_float_store){&out.view, OW_SIMD_SELECT(ow_convert, &cpu)}};
    ow_float_run(&gemm, &team);
    check_product(&a.view, &b.view, &out.view);
    memory.release(team.scratch, bytes);
    memory.release(a.view.data, a.bytes);
    memory.release(b.view.data, b.bytes);
    memory.release(out.view.data, out.bytes);
}

TEST(products_are_right_on_every_tier) {
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (int number = 0; number < 300; number++)
            check_one((ow_cpu){tier->isa, 32 << 10, .uarch = number / 4 % OW_UARCH_COUNT}, number);
}

/* With small integers, so that the sums are exact. */
TEST(a_small_product_takes_a_transposed_a_a_scaled_start_and_a_triangle) {
    enum { M = 39, N = 70, PADDED = 80, BLOCK = 3 };
    static float a[M][M], b[M][PADDED], start[M][PADDED], sums[M][PADDED], factors[M];
    for (ow_triangle shape = OW_FULL; shape <= OW_LOWER_SUMS; shape++) {
        for (int i = 0; i < M * N; i++) {
            const int k = i / N, r = i % N % M;
            const bool is_zero = (shape == OW_LOWER_A && k / BLOCK > r / BLOCK) ||
                                 (shape == OW_UPPER_A && k / BLOCK < r / BLOCK);
            a[k][r] = is_zero ? 0 : (float)(r - 2 * k);
            b[k][i % N] = (float)(i % 7);
            start[k][i % N] = factors[k] = (float)(i % 5);
        }
        for (const ow_tier *tier = NULL; next_tier(&tier);) {
            const ow_small_product product = {.rows = M,
                                              .columns = N,
                                              .depth = M,
                                              .a = {a[0], M},
                                              .a_is_transposed = true,
                                              .b = {b[0], PADDED},
                                              .sums = {sums[0], PADDED},
                                              .start = start[0],
                                              .factors = factors,
                                              .triangle = shape,
                                              .block = BLOCK};
            const ow_cpu cpu = {.features = tier->isa};
            OW_SIMD_SELECT(ow_float_small, &cpu)->multiply(&product, &(ow_prefetch_queue){0});
            for (int i = 0; i < M * N; i++) {
                const int r = i / N, c = i % N;
                float sum = factors[r] * start[r][c];
                for (int k = 0; k < M; k++)
                    sum += a[k][r] * b[k][c];
                assert_true(sums[r][c] == sum || (shape == OW_LOWER_SUMS && c / BLOCK > r / BLOCK));
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_are_right_on_every_tier),
        cmocka_unit_test(a_small_product_takes_a_transposed_a_a_scaled_start_and_a_triangle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
