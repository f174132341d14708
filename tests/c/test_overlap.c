/* The overlap searches against counting bytes. */
#include "core/overlap.h"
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_views_are_decided_exactly),
        cmocka_unit_test(column_slices_of_a_huge_matrix_are_decided),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
