/* The calling conventions that all ops share, shown on quant_matmul. */
#include <dlpack/dlpack.h>

#include "harness/testing.h"

static int8_t a[2][3] = {{1, 2, 3}, {-4, 5, -6}}, b[3][2] = {{1, 0}, {0, 1}, {2, -1}};
static float a_scale[2] = {1, 0.5f}, b_scale[2] = {2, 3}, out[2][2];
static const float right[2][2] = {{14, -3}, {-16, 16.5f}}, untouched[2][2] = {{7, 7}, {7, 7}};
static const int64_t a_shape[] = {2, 3}, b_shape[] = {3, 2}, out_shape[] = {2, 2}, two[] = {2};

static struct { opw_tensor a, b, a_scale, b_scale, out; } tensor;
static opw_quant_matmul_args args;

static int reset(__attribute__((unused)) void **state) {
    memcpy(out, untouched, sizeof out);
    tensor.a = opw_dense_tensor(a, OPW_INT8, 2, a_shape);
    tensor.b = opw_dense_tensor(b, OPW_INT8, 2, b_shape);
    tensor.a_scale = opw_dense_tensor(a_scale, OPW_FLOAT32, 1, two);
    tensor.b_scale = opw_dense_tensor(b_scale, OPW_FLOAT32, 1, two);
    tensor.out = opw_dense_tensor(out, OPW_FLOAT32, 2, out_shape);
    args = opw_quant_matmul_defaults();
    args.a = &tensor.a;
    args.b = &tensor.b;
    args.a_scale = &tensor.a_scale;
    args.b_scale = &tensor.b_scale;
    args.out = &tensor.out;
    return 0;
}

/* Kernel and reference both refuse, and write nothing. Then the arguments are good again. */
#define assert_call_refused(status, words)                                                         \
    do {                                                                                           \
        assert_refused(opw_quant_matmul(&args), status, words);                                    \
        assert_refused(opw_quant_matmul_reference(&args), status, words);                          \
        assert_memory_equal(out, untouched, sizeof out);                                           \
        reset(NULL);                                                                               \
    } while (0)

TEST(a_tensor_is_a_dltensor) {
    _Static_assert(sizeof(opw_tensor) == sizeof(DLTensor), "size");
    _Static_assert(offsetof(opw_tensor, device) == offsetof(DLTensor, device), "device");
    _Static_assert(offsetof(opw_tensor, ndim) == offsetof(DLTensor, ndim), "ndim");
    _Static_assert(offsetof(opw_tensor, dtype) == offsetof(DLTensor, dtype), "dtype");
    _Static_assert(offsetof(opw_tensor, shape) == offsetof(DLTensor, shape), "shape");
    _Static_assert(offsetof(opw_tensor, strides) == offsetof(DLTensor, strides), "strides");
    _Static_assert(offsetof(opw_tensor, byte_offset) == offsetof(DLTensor, byte_offset), "offset");
    const DLDataType theirs[] = {{kDLInt, 8, 1},    {kDLInt, 32, 1},   {kDLInt, 64, 1},
                                 {kDLUInt, 8, 1},   {kDLFloat, 16, 1}, {kDLFloat, 32, 1},
                                 {kDLFloat, 64, 1}, {kDLBfloat, 16, 1}};
    const opw_dtype ours[] = {OPW_INT8,    OPW_INT32,   OPW_INT64,   OPW_UINT8,
                              OPW_FLOAT16, OPW_FLOAT32, OPW_FLOAT64, OPW_BFLOAT16};
    assert_memory_equal(ours, theirs, sizeof ours);

    float padded[] = {NAN, 2, NAN, 3};
    DLTensor scales = {padded,         {kDLCPU, 0},    1, {kDLFloat, 32, 1},
                       (int64_t[]){2}, (int64_t[]){2}, 4};
    args.b_scale = (const opw_tensor *)&scales;
    assert_ok(opw_quant_matmul(&args));
    assert_memory_equal(out, right, sizeof out);
}

TEST(messages_name_the_op_the_argument_and_both_values) {
    args.b = TENSOR(b, OPW_INT8, 2, 2);
    assert_call_refused(OPW_ERROR_ARGUMENT,
                        "quant_matmul: `b` must have shape [k, n] with k = 3 as in `a`, got [2,2]");
    args.b = TENSOR(b, OPW_INT8, 1, 1, 3, 2);
    assert_call_refused(OPW_ERROR_ARGUMENT, "`b` must have shape [k, n], got [1,1,3,2]");
    tensor.a.dtype = OPW_UINT8;
    assert_call_refused(OPW_ERROR_TYPE, "`a` must be int8, got uint8");
    tensor.out.dtype = OPW_INT32;
    assert_call_refused(OPW_ERROR_TYPE, "`out` must be float32, bfloat16 or float16, got int32");
    args.out_dtype = OPW_FLOAT16;
    assert_call_refused(OPW_ERROR_TYPE, "`out` must be float16 like `out_dtype`, got float32");
    args.out = TENSOR(out, OPW_FLOAT32, 4);
    assert_call_refused(OPW_ERROR_ARGUMENT, "`out` must have shape [2,2], got [4]");
    args.a_scale = NULL;
    assert_call_refused(OPW_ERROR_TYPE, "`a_scale` is missing");
    tensor.b.device.device_type = kDLCUDA;
    assert_call_refused(OPW_ERROR_DEVICE, "`b` must be on the CPU like `a`, got cuda:0");
    tensor.b.device.device_type = kDLROCM;
    assert_call_refused(OPW_ERROR_DEVICE, "`b` must be on the CPU or on CUDA, got device type 10");
    args.threads = -1;
    assert_call_refused(OPW_ERROR_ARGUMENT, "`threads` must be at least 0");
}

TEST(broken_tensors_are_refused) {
    tensor.a.data = NULL;
    assert_call_refused(OPW_ERROR_ARGUMENT, "the data of `a` is NULL");
    tensor.a.shape = NULL;
    assert_call_refused(OPW_ERROR_ARGUMENT, "shape is NULL");
    tensor.a.ndim = 9;
    assert_call_refused(OPW_ERROR_ARGUMENT, "0 to 8 axes, got 9");
    tensor.a.shape = DIMS(-2, 3);
    assert_call_refused(OPW_ERROR_ARGUMENT, "negative size");
    tensor.a.shape = DIMS(INT64_MAX, 3);
    assert_call_refused(OPW_ERROR_ARGUMENT, "larger than 2^56 bytes");
    tensor.a.strides = DIMS(INT64_MIN, 1);
    assert_call_refused(OPW_ERROR_ARGUMENT, "spans more than 2^56 bytes");
    tensor.a.shape = DIMS(2, 131072);
    tensor.b.shape = DIMS(131072, 2);
    assert_call_refused(OPW_ERROR_ARGUMENT, "k must be at most 131071, got 131072");
}

TEST(overlapping_outputs_are_refused_and_disjoint_slices_are_not) {
    tensor.out.strides = DIMS(1, 1);
    assert_call_refused(OPW_ERROR_ARGUMENT, "share memory");
    tensor.b_scale.data = out[1];
    assert_call_refused(OPW_ERROR_ARGUMENT, "`out` is written, but overlaps `b_scale`");

    float buffer[2][3] = {{0, 0, 1}, {0, 0, 0.5f}};
    args.out = with_strides(TENSOR(buffer, OPW_FLOAT32, 2, 2), DIMS(3, 1));
    args.a_scale = with_strides(TENSOR(&buffer[0][2], OPW_FLOAT32, 2), DIMS(3));
    assert_ok(opw_quant_matmul(&args));
    assert_memory_equal(buffer, ((float[]){14, -3, 1, -16, 16.5f, 0.5f}), sizeof buffer);
}

TEST(structs_of_other_releases_work) {
    args.size = offsetof(opw_quant_matmul_args, out_dtype);
    args.out_dtype = 12345; /* past the end of the older struct */
    assert_ok(opw_quant_matmul(&args));
    assert_memory_equal(out, right, sizeof out);

    reset(NULL);
    struct {
        opw_quant_matmul_args known;
        int64_t later;
    } newer = {args, 0};
    newer.known.size = sizeof newer;
    assert_ok(opw_quant_matmul(&newer.known));
    newer.later = 1;
    assert_refused(opw_quant_matmul(&newer.known), OPW_ERROR_ARGUMENT, "newer than this library");
    args.size = 0;
    assert_refused(opw_quant_matmul(&args), OPW_ERROR_ARGUMENT, "_defaults()");
    assert_refused(opw_quant_matmul(NULL), OPW_ERROR_ARGUMENT, "`args` is NULL");
}

TEST(shapes_are_inferred_without_data) {
    tensor.a.data = tensor.b.data = tensor.a_scale.data = tensor.b_scale.data = NULL;
    args.out = NULL;
    opw_shape shape;
    assert_ok(opw_quant_matmul_infer(&args, &shape, 1));
    assert_int_equal(shape.dtype, OPW_FLOAT16);
    assert_int_equal(shape.ndim, 2);
    assert_memory_equal(shape.dims, out_shape, sizeof out_shape);
    args.out_dtype = OPW_BFLOAT16;
    assert_ok(opw_quant_matmul_infer(&args, &shape, 1));
    assert_int_equal(shape.dtype, OPW_BFLOAT16);
}

TEST(a_plan_runs_on_its_own_layout_only) {
    opw_plan *plan;
    tensor.a.data = tensor.out.data = NULL;
    assert_ok(opw_quant_matmul_plan(&args, &plan));
    reset(NULL);
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(plan) - 1;
    exec.workspace = test_malloc(exec.workspace_size + 1);
    assert_refused(opw_quant_matmul_run(plan, &args, &exec), OPW_ERROR_ARGUMENT, "workspace");
    assert_refused(opw_quant_matmul_run(plan, &args, NULL), OPW_ERROR_ARGUMENT, "workspace");
    exec.workspace_size++;

    tensor.b.strides = DIMS(1, 3);
    assert_refused(opw_quant_matmul_run(plan, &args, &exec), OPW_ERROR_ARGUMENT,
                   "`b` was planned as int8[3,2] but is int8[3,2]:[1,3]");
    tensor.b.strides = NULL;
    args.bias = &tensor.b_scale;
    assert_refused(opw_quant_matmul_run(plan, &args, &exec), OPW_ERROR_ARGUMENT, "absent");
    args.bias = NULL;
    tensor.out.data = exec.workspace;
    assert_refused(opw_quant_matmul_run(plan, &args, &exec), OPW_ERROR_ARGUMENT, "overlaps `out`");
    tensor.out.data = out;
    exec.stream = &exec;
    assert_refused(opw_quant_matmul_run(plan, &args, &exec), OPW_ERROR_DEVICE, "stream");
    exec.stream = NULL;
    const opw_pack_args other = opw_pack_defaults();
    assert_refused(opw_pack_run(plan, &other, &exec), OPW_ERROR_ARGUMENT, "made for quant_matmul");
    assert_memory_equal(out, untouched, sizeof out);

    assert_ok(opw_quant_matmul_run(plan, &args, &exec));
    assert_memory_equal(out, right, sizeof out);
    char tiling[8];
    assert_true(opw_plan_tiling(plan, tiling, sizeof tiling) > sizeof tiling);
    assert_string_equal(tiling, "tile 2x");
    test_free(exec.workspace);
    opw_plan_destroy(plan);
}

TEST(a_build_without_cuda_says_so) {
    const opw_device cpu = {OPW_DEVICE_CPU, 0}, gpu = {OPW_DEVICE_CUDA, 0};
    opw_tensor x = opw_dense_tensor(NULL, OPW_FLOAT32, 1, DIMS(1));
    x.device = gpu;
    opw_prelu_args call = opw_prelu_defaults();
    call.x = call.alpha = call.out = &x;
    assert_ok(opw_prelu_infer(&call, NULL, 0));
    assert_refused(opw_prelu_reference(&call), OPW_ERROR_DEVICE, "runs on the CPU");
    assert_non_null(opw_device_name(cpu));
    assert_ok(opw_synchronize(cpu, NULL));
    assert_refused(opw_synchronize((opw_device){kDLROCM, 0}, NULL), OPW_ERROR_DEVICE, "type 10");
#ifndef OW_HAVE_CUDA
    assert_refused(opw_prelu(&call), OPW_ERROR_DEVICE, "prelu: this build has no CUDA back end");
    assert_refused(opw_synchronize(gpu, NULL), OPW_ERROR_DEVICE, "-DOPWRIGHT_CUDA=ON");
    assert_null(opw_device_name(gpu));
#endif
}

TEST(calls_by_name) {
    opw_arg list[] = {
        opw_tensor_arg("out", &tensor.out),
        opw_tensor_arg("b", &tensor.b),
        opw_tensor_arg("a", &tensor.a),
        opw_tensor_arg("a_scale", &tensor.a_scale),
        opw_tensor_arg("b_scale", &tensor.b_scale),
        opw_int_arg("threads", 1),
    };
    assert_ok(opw_call("quant_matmul", list, OW_COUNT(list)));
    assert_memory_equal(out, right, sizeof out);
    reset(NULL);
    assert_ok(opw_call_reference("quant_matmul", list, OW_COUNT(list)));
    assert_memory_equal(out, right, sizeof out);

    reset(NULL);
    opw_plan *plan;
    assert_ok(opw_call_plan("quant_matmul", list, OW_COUNT(list), &plan));
    opw_exec exec = opw_exec_defaults();
    exec.workspace = test_malloc(exec.workspace_size = opw_plan_workspace_size(plan));
    assert_ok(opw_call_run(plan, list, OW_COUNT(list), &exec));
    assert_memory_equal(out, right, sizeof out);
    test_free(exec.workspace);
    opw_plan_destroy(plan);

    list[5] = opw_tensor_arg("a", &tensor.a);
    assert_refused(opw_call("quant_matmul", list, 6), OPW_ERROR_TYPE, "`a` is given twice");
    list[5] = opw_int_arg("out_dtype", 1);
    assert_refused(opw_call("quant_matmul", list, 6), OPW_ERROR_TYPE, "a dtype, got an integer");
    list[5] = opw_int_arg("scale", 1);
    assert_refused(opw_call("quant_matmul", list, 6), OPW_ERROR_TYPE, "`scale`; expected a, b,");
    assert_refused(opw_call("matmul", list, 5), OPW_ERROR_ARGUMENT, "no op is called \"matmul\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_tensor_is_a_dltensor, reset),
        cmocka_unit_test_setup(messages_name_the_op_the_argument_and_both_values, reset),
        cmocka_unit_test_setup(broken_tensors_are_refused, reset),
        cmocka_unit_test_setup(overlapping_outputs_are_refused_and_disjoint_slices_are_not, reset),
        cmocka_unit_test_setup(structs_of_other_releases_work, reset),
        cmocka_unit_test_setup(shapes_are_inferred_without_data, reset),
        cmocka_unit_test_setup(a_plan_runs_on_its_own_layout_only, reset),
        cmocka_unit_test(a_build_without_cuda_says_so),
        cmocka_unit_test_setup(calls_by_name, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
