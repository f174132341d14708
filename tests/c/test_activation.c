#include "base/element.h"
#include "draws/guarded.h"
#include "harness/differential.h"
#include "harness/testing.h"
#include "problem/verify.h"

/* ---- Against the reference ---- */

TEST(prelu_matches_the_reference) {
    check_against_reference("prelu", draw_prelu, 300);
}

TEST(prelu_grad_matches_the_reference) {
    check_against_reference("prelu_grad", draw_prelu, 300);
}

static void check_line(const char *line, placement where) {
    const recipe how = recipe_guarded(1, where, SPECIAL_VALUES);
    problem parsed;
    instance made;
    opw_arg list[OW_MAX_ARGS];
    verdict result = {0};
    assert_ok(problem_parse(&parsed, line));
    assert_ok(instance_create(&made, &parsed, &how, false));
    assert_ok(opw_call(parsed.args.op->info.name, list, args_as_list(list, &made.args)));
    assert_ok(verify(&result, &made, INFINITY));
    if (result.mismatches)
        fail_msg("%s: %s", line, result.first);
    instance_destroy(&made);
}

/* Stores past the caches fault unless they are aligned. */
TEST(results_that_outgrow_the_caches_are_right_at_any_address) {
    static const char *const dtypes[] = {"float32", "float64", "bfloat16", "float16"};
    static const char *const lines[] = {
        "prelu 3x4096 alpha=[1]",
        "prelu 1x3x4100 alpha=[3] mode=channel",
        "prelu 192x64 alpha=[64] mode=channel",
        "prelu 192x64 alpha=[64] mode=channel out=:[68,1]",
        "prelu_grad 1x3x4096 alpha=[3] mode=channel",
        "prelu_grad 192x64 alpha=[64] mode=channel alpha_grad=none",
    };
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        ow_cpu_pretend(&(ow_cpu){tier->isa, 64, 64, .uarch = OW_UARCH_ICELAKE});
        for (int i = 0; i < OW_COUNT(lines) * OW_COUNT(dtypes); i++) {
            char line[128];
            snprintf(line, sizeof line, "%s x=%s", lines[i / OW_COUNT(dtypes)],
                     dtypes[i % OW_COUNT(dtypes)]);
            for (placement where = 0; where < PLACEMENTS; where++)
                check_line(line, where);
        }
    }
}

/* ---- Known values ---- */

static bool is_same(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && signbit(a) == signbit(b);
}

TEST(special_values_select_a_branch) {
    static const opw_dtype dtypes[] = {OPW_FLOAT32, OPW_FLOAT64, OPW_BFLOAT16, OPW_FLOAT16};
    static const struct {
        double x, alpha, out, x_grad, alpha_grad;
    } table[] = {
        {0.0, 0.25, 0.0, 0.25, 0},
        {0.0, -0.5, -0.0, -0.5, 0},
        {-0.0, 0.25, -0.0, 0.25, 0},
        {-0.0, -0.5, 0.0, -0.5, 0},
        {-0.0, 0, -0.0, 0, 0},
        {NAN, 0.25, NAN, 0.25, NAN},
        {INFINITY, 0, INFINITY, 1, 0},
        {INFINITY, -0.5, INFINITY, 1, 0},
        {INFINITY, 0.25, INFINITY, 1, 0},
        {-INFINITY, 0.25, -INFINITY, 0.25, -INFINITY},
        {-INFINITY, 0, NAN, 0, -INFINITY},
        {-INFINITY, -0.5, INFINITY, -0.5, -INFINITY},
        {2, INFINITY, 2, 1, 0},
        {0, INFINITY, NAN, INFINITY, 0},
    };
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (int i = 0; i < OW_COUNT(table) * OW_COUNT(dtypes); i++) {
            const opw_dtype dtype = dtypes[i % OW_COUNT(dtypes)];
            const int row = i / OW_COUNT(dtypes);
            double x, alpha, one, out, x_grad, alpha_grad;
            ow_write(&x, dtype, table[row].x);
            ow_write(&alpha, dtype, table[row].alpha);
            ow_write(&one, dtype, 1);
            opw_prelu_args forward = opw_prelu_defaults();
            opw_prelu_grad_args backward = opw_prelu_grad_defaults();
            forward.x = backward.x = TENSOR(&x, dtype, 1);
            forward.alpha = backward.alpha = TENSOR(&alpha, dtype, 1);
            forward.out = TENSOR(&out, dtype, 1);
            backward.out_grad = TENSOR(&one, dtype, 1);
            backward.x_grad = TENSOR(&x_grad, dtype, 1);
            backward.alpha_grad = TENSOR(&alpha_grad, dtype, 1);
            assert_ok(opw_prelu(&forward));
            assert_ok(opw_prelu_grad(&backward));
            assert_true(is_same(ow_read(&out, dtype), table[row].out));
            assert_true(is_same(ow_read(&x_grad, dtype), table[row].x_grad));
            assert_true(is_same(ow_read(&alpha_grad, dtype), table[row].alpha_grad));
        }
}

TEST(legacy_names_work_by_name_and_in_place) {
    float x[] = {-1, 2, -3, 0, 4, -5, -6, -7}, alpha[] = {0.5f, 0.25f}, alpha_grad[2];
    float grad[] = {1, 1, 1, 1, 1, 1, 1, 1};
    const opw_tensor *input = TENSOR(x, OPW_FLOAT32, 2, 2, 2),
                     *ones = TENSOR(grad, OPW_FLOAT32, 2, 2, 2);
    opw_arg list[] = {
        opw_tensor_arg("X", input),
        opw_tensor_arg("Alpha", TENSOR(alpha, OPW_FLOAT32, 1, 1, 1, 2)),
        opw_string_arg("mode", "channel"),
        opw_string_arg("data_format", "NHWC"),
        opw_bool_arg("use_mkldnn", false),
        opw_tensor_arg("Out@GRAD", ones),
        opw_tensor_arg("X@GRAD", ones),
        opw_tensor_arg("Alpha@GRAD", TENSOR(alpha_grad, OPW_FLOAT32, 1, 1, 1, 2)),
    };
    assert_ok(opw_call("prelu_grad", list, OW_COUNT(list)));
    assert_memory_equal(grad, ((float[]){0.5f, 1, 0.5f, 0.25f, 1, 0.25f, 0.5f, 0.25f}),
                        sizeof grad);
    assert_memory_equal(alpha_grad, ((float[]){-10, -12}), sizeof alpha_grad);

    list[3] = opw_string_arg("data_format", "NCL");
    list[5] = opw_tensor_arg("Out", input);
    assert_ok(opw_call("prelu", list, 6));
    assert_memory_equal(x, ((float[]){-0.5f, 2, -0.75f, 0, 4, -2.5f, -1.5f, -1.75f}), sizeof x);

    list[5] = opw_tensor_arg("Out", with_strides(TENSOR(x, OPW_FLOAT32, 2, 2, 2), DIMS(1, 2, 4)));
    assert_refused(opw_call("prelu", list, 6), OPW_ERROR_ARGUMENT, "overlaps `x`");
    list[4] = opw_tensor_arg("x", input);
    assert_refused(opw_call("prelu", list, 6), OPW_ERROR_TYPE, "`x` is given twice");
}

TEST(the_slope_gradient_alone) {
    float x[] = {-2, 3}, one = 1, alpha = 0.25f, alpha_grad = 9;
    opw_prelu_grad_args args = opw_prelu_grad_defaults();
    args.x = TENSOR(x, OPW_FLOAT32, 2);
    args.alpha = TENSOR(&alpha, OPW_FLOAT32, 1);
    args.out_grad = with_strides(TENSOR(&one, OPW_FLOAT32, 2), DIMS(0));
    assert_ok(opw_prelu_grad(&args));
    args.alpha_grad = TENSOR(&alpha_grad, OPW_FLOAT32, 1);
    assert_ok(opw_prelu_grad(&args));
    assert_true(alpha_grad == -2);

    /* A float32 sum of ones would stall at 2^24. */
    args.x = with_strides(TENSOR(x, OPW_FLOAT32, 3 << 24), DIMS(0));
    args.out_grad = with_strides(TENSOR(&one, OPW_FLOAT32, 3 << 24), DIMS(0));
    assert_ok(opw_prelu_grad(&args));
    assert_true(alpha_grad == -(6 << 24));

    args.x = args.out_grad = TENSOR(NULL, OPW_FLOAT32, 0, 4);
    assert_ok(opw_prelu_grad(&args));
    assert_true(alpha_grad == 0);
}

TEST(slopes_that_do_not_fit_are_refused) {
    opw_prelu_args args = opw_prelu_defaults();
    args.x = TENSOR(NULL, OPW_FLOAT32, 1, 3, 2);
    args.alpha = TENSOR(NULL, OPW_FLOAT32, 2);
    assert_refused(opw_prelu_infer(&args, NULL, 0), OPW_ERROR_ARGUMENT,
                   "`alpha` must have 1 element");
    args.mode = "channel";
    assert_refused(opw_prelu_infer(&args, NULL, 0), OPW_ERROR_ARGUMENT,
                   "`alpha` must have 3 elements");
    args.mode = "element";
    args.alpha = TENSOR(NULL, OPW_FLOAT32, 1, 2, 3);
    assert_refused(opw_prelu_infer(&args, NULL, 0), OPW_ERROR_ARGUMENT, "must have shape [1,3,2]");
    args.mode = "channel";
    args.x = TENSOR(NULL, OPW_FLOAT32, 6);
    assert_refused(opw_prelu_infer(&args, NULL, 0), OPW_ERROR_ARGUMENT, "at least 2 axes");
    args.mode = "each";
    assert_refused(opw_prelu_infer(&args, NULL, 0), OPW_ERROR_ARGUMENT,
                   "`mode` must be all, channel or element, got \"each\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prelu_matches_the_reference),
        cmocka_unit_test(prelu_grad_matches_the_reference),
        cmocka_unit_test(results_that_outgrow_the_caches_are_right_at_any_address),
        cmocka_unit_test(special_values_select_a_branch),
        cmocka_unit_test(legacy_names_work_by_name_and_in_place),
        cmocka_unit_test(the_slope_gradient_alone),
        cmocka_unit_test(slopes_that_do_not_fit_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
