/* The overlap searches against counting bytes. */
#include "base/overlap.h"
#include "harness/testing.h"
#include "problem/random.h"

enum { BYTES = 4096 };
static char memory[BYTES];

static ow_view view_of(const opw_tensor *tensor) {
    ow_view view;
    assert_ok(ow_view_init(&view, tensor, "test", "view"));
    return view;
}

static ow_view draw_view(rng *source) {
    int64_t shape[3], strides[3];
    const int rank = (int)rng_int(source, 0, 3);
    for (int axis = 0; axis < rank; axis++) {
        shape[axis] = rng_int(source, 1, 5);
        strides[axis] = rng_int(source, -20, 20);
    }
    opw_tensor tensor =
        opw_dense_tensor(memory + BYTES / 2 + rng_int(source, -40, 40),
                         rng_bits(source) % 2 ? OPW_INT8 : OPW_FLOAT32, rank, shape);
    return view_of(with_strides(&tensor, strides));
}

/* Returns whether a byte was met twice. */
static bool mark(bool *used, const ow_view *view) {
    bool repeats = false;
    for (int64_t i = 0; i < view->numel; i++)
        for (int64_t byte = 0; byte < ow_dtype_size(view->dtype); byte++) {
            repeats |= used[ow_view_element(view, i) - memory + byte];
            used[ow_view_element(view, i) - memory + byte] = true;
        }
    return repeats;
}

TEST(small_views_are_decided_exactly) {
    rng source = {1};
    for (int i = 0; i < 20000; i++) {
        const ow_view a = draw_view(&source), b = draw_view(&source);
        bool in_a[BYTES] = {false}, in_b[BYTES] = {false}, shared = false;
        assert_int_equal(ow_view_overlaps_itself(&a), mark(in_a, &a));
        mark(in_b, &b);
        for (int byte = 0; byte < BYTES; byte++)
            shared |= in_a[byte] & in_b[byte];
        assert_int_equal(ow_views_overlap(&a, &b), shared);
    }
}

TEST(column_slices_of_a_huge_matrix_are_decided) {
    const int64_t rows = 1000000, *strides = DIMS(3000, 1);
    const ow_view left = view_of(with_strides(TENSOR(memory, OPW_INT8, rows, 1000), strides));
    const ow_view right =
        view_of(with_strides(TENSOR(memory + 1000, OPW_INT8, rows, 2000), strides));
    const ow_view wider =
        view_of(with_strides(TENSOR(memory + 999, OPW_INT8, rows, 2000), strides));
    assert_false(ow_views_overlap(&left, &right));
    assert_true(ow_views_overlap(&left, &wider));
    assert_true(ow_views_overlap(&wider, &left));
}

/* ---- Views that are too large to count. Their data is never read. ---- */

typedef struct range {
    int64_t first, step, count;
} range;

static range draw_range(int64_t size, rng *source) {
    const int64_t first = rng_int(source, 0, rng_bits(source) % 2 ? ow_min(size - 1, 3) : size - 1);
    const int64_t step = rng_int(source, 1, 4), most = ow_ceil_div(size - first, step);
    return (range){first, step, rng_bits(source) % 2 ? most : rng_int(source, 1, most)};
}

static bool ranges_meet(range a, range b) {
    const int64_t first = ow_max(a.first, b.first);
    for (int64_t i = first; i < first + a.step * b.step; i++)
        if ((i - a.first) % a.step == 0 && (i - a.first) / a.step < a.count &&
            (i - b.first) % b.step == 0 && (i - b.first) / b.step < b.count)
            return true;
    return false;
}

static ow_view slice_of(int rank, const int64_t *sizes, const range *ranges) {
    int64_t shape[4], strides[4], offset = 0, stride = 1;
    for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) {
        shape[axis] = ranges[axis].count;
        strides[axis] = ranges[axis].step * stride;
        offset += ranges[axis].first * stride;
    }
    opw_tensor tensor = opw_dense_tensor(memory, OPW_FLOAT32, rank, shape);
    tensor.byte_offset = (uint64_t)offset * sizeof(float);
    return view_of(with_strides(&tensor, strides));
}

TEST(any_two_slices_of_a_large_dense_buffer_are_decided) {
    rng source = {2};
    for (int i = 0; i < 20000; i++) {
        const int rank = (int)rng_int(&source, 1, 4), longest = (int)rng_int(&source, 0, rank - 1);
        int64_t sizes[4];
        range in_a[4], in_b[4];
        bool shared = true;
        for (int axis = 0; axis < rank; axis++) {
            sizes[axis] = rng_int(&source, 1, axis == longest ? 1000000 : 300);
            in_a[axis] = draw_range(sizes[axis], &source);
            in_b[axis] = draw_range(sizes[axis], &source);
            shared &= ranges_meet(in_a[axis], in_b[axis]);
        }
        const ow_view a = slice_of(rank, sizes, in_a), b = slice_of(rank, sizes, in_b);
        assert_int_equal(ow_view_overlaps_itself(&a), OW_DISJOINT);
        assert_int_equal(ow_views_overlap(&a, &b), shared ? OW_OVERLAPPING : OW_DISJOINT);
    }
}

/* Strides of one size with no common divisor make the search a subset sum. */
TEST(a_search_that_runs_out_of_steps_is_refused) {
    enum { RANK = 8, SIZE = 5 };
    const int64_t *shape = DIMS(SIZE, SIZE, SIZE, SIZE, SIZE, SIZE, SIZE, SIZE);
    int64_t strides[RANK];
    rng source = {3};
    for (int axis = 0; axis < RANK; axis++)
        strides[axis] = rng_int(&source, INT64_C(1) << 40, INT64_C(1) << 41);
    opw_tensor intricate = opw_dense_tensor(memory, OPW_FLOAT32, RANK, shape);
    intricate.strides = strides;
    opw_tensor dense = opw_dense_tensor(memory, OPW_FLOAT32, RANK, shape);
    float alpha = 1;
    opw_prelu_args args = opw_prelu_defaults();
    args.alpha = TENSOR(&alpha, OPW_FLOAT32, 1);
    args.x = &dense;
    args.out = &intricate;
    assert_refused(opw_prelu(&args), OPW_ERROR_ARGUMENT, "too intricate to tell whether some");

    /* The output lies on an element in the middle of x. */
    for (int axis = 0; axis < RANK; axis++)
        dense.byte_offset += (uint64_t)(strides[axis] * (axis % 2 ? 4 : 0)) * sizeof(float);
    args.x = &intricate;
    args.out = &dense;
    assert_refused(opw_prelu(&args), OPW_ERROR_ARGUMENT, "whether it overlaps `x`");
    assert_refused(opw_prelu_reference(&args), OPW_ERROR_ARGUMENT, "whether it overlaps `x`");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_views_are_decided_exactly),
        cmocka_unit_test(column_slices_of_a_huge_matrix_are_decided),
        cmocka_unit_test(any_two_slices_of_a_large_dense_buffer_are_decided),
        cmocka_unit_test(a_search_that_runs_out_of_steps_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
