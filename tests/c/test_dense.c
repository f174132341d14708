/* The float64 product under the references. */
#include "harness/testing.h"
#include "problem/random.h"
#include "reference/dense.h"

static double *random_matrix(ow_dense *dense, int64_t rows, int64_t columns, rng *source) {
    double *values = ow_dense_take(dense, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = rng_real(source, -1, 1);
    return values;
}

static void check_product(const ow_call *call, int64_t m, int64_t n, int64_t k, rng *source) {
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    const double *left = random_matrix(&dense, m, k, source);
    const double *right = random_matrix(&dense, k, n, source);
    const ow_factor a = rng_bits(source) % 2 ? ow_as_is(left, k) : ow_transposed(left, m);
    const ow_factor b = rng_bits(source) % 2 ? ow_as_is(right, n) : ow_transposed(right, k);
    double *got = random_matrix(&dense, m, n, source), *want = ow_dense_take(&dense, m, n);
    memcpy(want, got, (size_t)(m * n) * sizeof *got);
    for (int64_t i = 0; i < m * n; i++)
        for (int64_t at = 0; at < k; at++)
            want[i] += a.data[i / n * a.row_stride + at * a.column_stride] *
                       b.data[at * b.row_stride + i % n * b.column_stride];
    ow_dense_multiply(&dense, got, a, b, m, n, k);
    assert_memory_equal(got, want, (size_t)(m * n) * sizeof *got);
    assert_ok(ow_dense_close(&dense));
}

TEST(the_product_has_the_bits_of_three_loops_on_every_tier) {
    static const int64_t sizes[][3] = {{1, 1, 1},     {0, 5, 3},    {5, 3, 0},    {6, 32, 128},
                                       {193, 257, 3}, {7, 33, 300}, {390, 9, 129}};
    opw_plan plan = plan_of("prelu 8192 alpha=[1]"); /* large enough for threads */
    rng source = {1};
    plan.call.progress = NULL;
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (plan.call.threads = 1; plan.call.threads <= 3; plan.call.threads++)
            for (int i = 0; i < OW_COUNT(sizes); i++)
                check_product(&plan.call, sizes[i][0], sizes[i][1], sizes[i][2], &source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_product_has_the_bits_of_three_loops_on_every_tier),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
