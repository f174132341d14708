/* Every op on empty tensors, on far-apart elements and on absurd sizes. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "harness/sample.h"
#include "harness/testing.h"
#include "problem/verify.h"

/* Changes every input axis of length `from`, and the outputs to match. False if that is refused. */
static bool resize(sample *it, int64_t from, int64_t to) {
    const ow_op *op = it->op;
    opw_shape shapes[OW_MAX_TENSORS];
    for (int i = 0; i < op->info.input_count; i++) {
        tensor_spec *spec = &it->made.tensor[i].spec;
        for (int axis = 0; sample_tensor(it, i) && axis < spec->rank; axis++)
            spec->shape[axis] = spec->shape[axis] == from ? to : spec->shape[axis];
        tensor_spec_make_dense(spec, NULL);
    }
    if (opw_call_infer(it->name, it->list, it->count, shapes, OW_MAX_TENSORS) != OPW_OK)
        return false;
    for (int i = 0; i < op->info.output_count; i++) {
        tensor_spec *spec = &it->made.tensor[op->info.input_count + i].spec;
        memcpy(spec->shape, shapes[i].dims, sizeof spec->shape);
        tensor_spec_make_dense(spec, NULL);
    }
    return true;
}

/* Calls `check` on a fresh sample for each axis of each input. Returns how often it held. */
static int for_each_size(const ow_op *op, bool (*check)(sample *it, int64_t size)) {
    sample model, it;
    int held = 0;
    sample_open(&model, op);
    for (int i = 0; i < op->info.input_count; i++)
        for (int axis = 0; sample_tensor(&model, i) && axis < model.made.tensor[i].spec.rank;
             axis++) {
            sample_open(&it, op);
            held += check(&it, model.made.tensor[i].spec.shape[axis]);
            sample_close(&it);
        }
    sample_close(&model);
    return held;
}

static bool works_when_empty(sample *it, int64_t size) {
    static opw_tensor tensors[OW_MAX_TENSORS]; /* `it` keeps pointers to them */
    if (!resize(it, size, 0))
        return false;
    for (int i = 0; i < ow_tensor_count(it->op); i++) {
        ow_view view;
        if (!sample_tensor(it, i))
            continue;
        tensors[i] = it->made.tensor[i].tensor;
        assert_ok(ow_view_init(&view, &tensors[i], "test", "a tensor"));
        tensors[i].data = view.numel ? tensors[i].data : NULL;
        it->list[i].value.tensor = &tensors[i];
        if (view.dtype == OPW_INT32 || view.dtype == OPW_INT64) /* no routes, no counts */
            memset(view.data, 0, it->made.tensor[i].bytes);
    }
    const opw_status status = sample_call(it);
    assert_int_equal(opw_call_reference(it->name, it->list, it->count), status);
    return status == OPW_OK;
}

TEST(empty_tensors_work_and_need_no_memory) {
    FOR_EACH_OP (op) /* a header is never empty */
        if (!for_each_size(op, works_when_empty) && !op->params[0].packed_only)
            fail_msg("%s takes no empty tensor", op->info.name);
}

/* ---- Offsets past 2^31 ---- */

typedef struct sparse {
    opw_tensor tensor;
    int64_t strides[OPW_MAX_RANK];
    size_t bytes;
} sparse;

static void copy_elements(const opw_tensor *to, const opw_tensor *from) {
    ow_view target, source;
    assert_ok(ow_view_init(&target, to, "test", "the target"));
    assert_ok(ow_view_init(&source, from, "test", "the source"));
    for (int64_t i = 0; i < source.numel; i++)
        memcpy(ow_view_element(&target, i), ow_view_element(&source, i),
               opw_dtype_size(from->dtype));
}

/* The last step along `axis` ends more than 2^32 elements from the first. */
static void spread_out(sparse *made, const buffer *dense, int axis) {
    const int64_t steps = dense->spec.shape[axis] - 1, stride = (INT64_C(1) << 32) / steps + 4099;
    made->tensor = dense->tensor;
    made->tensor.strides = memcpy(made->strides, dense->spec.strides, sizeof made->strides);
    made->strides[axis] = stride;
    made->bytes = (size_t)(steps * stride * ow_dtype_size(dense->spec.dtype)) + dense->bytes;
    made->tensor.data = mmap(NULL, made->bytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (made->tensor.data == MAP_FAILED)
        skip();
    madvise(made->tensor.data, made->bytes, MADV_NOHUGEPAGE);
    copy_elements(&made->tensor, &dense->tensor);
}

static void check_far_axis(const ow_op *op, int axis) {
    sample it;
    sparse far[OW_MAX_TENSORS] = {0};
    verdict result;
    sample_open(&it, op);
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const buffer *dense = sample_tensor(&it, i);
        if (dense && dense->spec.dtype != OPW_UINT8 && axis < dense->spec.rank &&
            dense->spec.shape[axis] > 1) {
            spread_out(&far[i], dense, axis);
            it.list[i].value.tensor = &far[i].tensor;
        }
    }
    assert_ok(sample_call(&it));
    for (int i = 0; i < ow_tensor_count(op); i++)
        if (far[i].bytes) {
            copy_elements(&it.made.tensor[i].tensor, &far[i].tensor);
            munmap(far[i].tensor.data, far[i].bytes);
        }
    assert_ok(verify(&result, &it.made, INFINITY));
    if (result.mismatches)
        fail_msg("%s, axis %d: %s", it.name, axis, result.first);
    sample_close(&it);
}

TEST(elements_may_lie_more_than_2_to_the_32_apart) {
    enum { HIGHEST_RANK = 5 };
    FOR_EACH_OP (op)
        for (int axis = 0; axis < HIGHEST_RANK; axis++)
            check_far_axis(op, axis);
}

TEST(a_tensor_may_have_more_than_2_to_the_31_elements) {
    enum { WIDTH = 4096, ROWS = (1 << 19) + 1 };
    static float row[WIDTH];
    float alpha = 0.5f, sum = 0;
    for (int i = 0; i < WIDTH; i++)
        row[i] = -1;
    opw_prelu_grad_args args = opw_prelu_grad_defaults();
    args.x = args.out_grad = with_strides(TENSOR(row, OPW_FLOAT32, ROWS, WIDTH), DIMS(0, 1));
    args.alpha = TENSOR(&alpha, OPW_FLOAT32, 1);
    args.alpha_grad = TENSOR(&sum, OPW_FLOAT32, 1);
    assert_ok(opw_prelu_grad(&args));
    assert_true(sum == (float)ROWS * WIDTH);
}

/* ---- Absurd sizes ---- */

/* No tensor has the memory that it claims, so any access would fault. */
static bool is_refused_when_absurd(sample *it, int64_t size) {
    const int64_t vast = INT64_C(1) << 34;
    opw_plan *plan = NULL;
    if (resize(it, size, vast) && opw_call_plan(it->name, it->list, it->count, &plan) == OPW_OK)
        assert_true(opw_plan_workspace_size(plan) <= (size_t)INT64_MAX);
    opw_plan_destroy(plan);
    resize(it, vast, INT64_MAX);
    assert_int_equal(sample_call(it), OPW_ERROR_ARGUMENT);
    assert_int_equal(opw_call_reference(it->name, it->list, it->count), OPW_ERROR_ARGUMENT);
    return true;
}

TEST(absurd_sizes_are_planned_or_refused_at_once_under_a_memory_cap) {
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_DATA, &before), 0);
#ifndef __SANITIZE_ADDRESS__
    assert_int_equal(setrlimit(RLIMIT_DATA, &(struct rlimit){1 << 30, before.rlim_max}), 0);
#endif
    alarm(600); /* a loop over such a size would not end */
    FOR_EACH_OP (op)
        assert_true(for_each_size(op, is_refused_when_absurd));
    alarm(0);
    setrlimit(RLIMIT_DATA, &before);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(empty_tensors_work_and_need_no_memory),
        cmocka_unit_test(elements_may_lie_more_than_2_to_the_32_apart),
        cmocka_unit_test(a_tensor_may_have_more_than_2_to_the_31_elements),
        cmocka_unit_test(absurd_sizes_are_planned_or_refused_at_once_under_a_memory_cap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
