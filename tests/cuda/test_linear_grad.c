#include <math.h>

#include "base/element.h"
#include "generated/quant.h"
#include "harness.h"
#include "mirror.h"

#define GRAD "quant_linear_grad "

/* Blocks have 1024 rows, 2048 channels and 4096 columns. The numbers are m, n, k and the layout. */
static void test_blocks(void) {
    static const char *const lines[] = {
        GRAD "1030 9 17 1 bias=float32",
        GRAD "3 4200 24 0 x=bfloat16 b_scale=bfloat16",
        GRAD "3 24 4200 1 x=float16",
        GRAD "2x3x5 40 40 0 out_grad=:[40,400,80,1] x_grad=:[1,2,6,30] bias=bfloat16",
        GRAD "5 0 7 0",
        GRAD "5 7 0 0 bias=float32",
        GRAD "0 7 5 0 bias=float32",
        GRAD "70 30 5 0 bias=float16 x_grad=none",
    };
    for (int i = 0; i < OW_COUNT(lines); i++)
        check_line(lines[i], AS_DECLARED);
}

/* Terms of one sign, whose errors of rounding cannot cancel, times 2^exponent. */
static void check_positive(const char *line, int exponent) {
    static problem parsed;
    static instance made, twin;
    static ow_call call, reference;
    static mirror copy;
    const recipe how = recipe_guarded(1, AT_THE_START, ORDINARY);
    EXPECT_OK(problem_parse(&parsed, line));
    EXPECT_OK(instance_create(&made, &parsed, &how, true));
    EXPECT_OK(instance_create(&twin, &parsed, &how, true));
    EXPECT_OK(ow_call_init(&call, &made.args));
    const ow_quant_linear_grad op = ow_quant_linear_grad_operands(&call);
    EXPECT_OK(ow_call_init(&reference, &twin.args));
    for (int input = 0; input < call.op->info.input_count; input++) {
        const ow_view *view = ow_call_tensor(&call, input);
        const int power = view == op.out_grad ? exponent : 0;
        for (int64_t i = 0; view && i < view->numel; i++) {
            const double value = ldexp(fmin(fabs(ow_get(view, i)), INT8_MAX), power);
            ow_set(view, i, value);
            ow_set(&reference.tensor[input], i, value);
        }
    }
    mirror_open(&copy, &made, AT_THE_START);
    mirror_plan(&copy);
    EXPECT_OK(ow_plan_run(&copy.plan, &copy.args, &copy.exec));
    EXPECT_OK(opw_synchronize((opw_device){OPW_DEVICE_CUDA, 0}, test_stream()));
    mirror_close(&copy);
    EXPECT_OK(ow_call_reference(&reference, &twin.args));
    const ow_view *got = op.x_grad, *want = ow_quant_linear_grad_operands(&reference).x_grad;
    EXPECT(got && want);
    for (int64_t i = 0; i < want->numel; i++)
        if (!(fabs(ow_get(got, i) - ow_get(want, i)) <= 2e-5 * ow_get(want, i)))
            fail_test("%s: got %.9g, expected %.9g", line, ow_get(got, i), ow_get(want, i));
    instance_destroy(&made);
    instance_destroy(&twin);
}

int main(void) {
    check_drawn("quant_linear_grad", draw_linear, 60, AS_DECLARED);
    test_blocks();
    check_positive(GRAD "8 16384 64 1", 0);
    check_positive(GRAD "8 300 16 1", -135);
    check_positive(GRAD "8 30 16 0", 112);
    return 0;
}
