/* What holds for every op, so that a new one is covered by being declared. */
#include "harness/differential.h"
#include "harness/testing.h"
#include "problem/problem.h"

TEST(every_op_matches_its_reference_in_every_dtype) {
    for (const ow_op *const *op = ow_registry; *op; op++)
        check_against_reference((*op)->info.name, NULL, test_data_of(*op)->small ? 8 : 40);
}

TEST(every_benchmark_shape_is_a_valid_problem) {
    for (const ow_op *const *op = ow_registry; *op; op++)
        for (const char *const *sizes = test_data_of(*op)->cases; *sizes; sizes++) {
            char line[1024];
            problem parsed;
            snprintf(line, sizeof line, "%s %s", (*op)->info.name, *sizes);
            assert_ok(problem_parse(&parsed, line));
        }
}

TEST(every_op_is_found_described_and_needs_its_arguments) {
    for (size_t i = 0; opw_op_at(i); i++) {
        const opw_op_info *op = opw_op_at(i);
        assert_ptr_equal(opw_op_find(op->name), op);
        assert_true(!op->backward || opw_op_find(op->backward));
        int count = 0;
        for (const opw_param_info *param; (param = opw_op_param(op, (size_t)count)); count++) {
            const bool is_output =
                count >= op->input_count && count - op->input_count < op->output_count;
            assert_int_equal(param->flags & OPW_PARAM_OUTPUT, is_output);
            assert_true(*param->doc);
        }
        assert_int_equal(count, op->input_count + op->output_count + op->attr_count);
        assert_refused(opw_call(op->name, NULL, 0), OPW_ERROR_TYPE, "is missing");
    }
    assert_null(opw_op_find("matmul"));
    assert_non_null(strstr(opw_last_error(), "quant_matmul"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_matches_its_reference_in_every_dtype),
        cmocka_unit_test(every_benchmark_shape_is_a_valid_problem),
        cmocka_unit_test(every_op_is_found_described_and_needs_its_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
