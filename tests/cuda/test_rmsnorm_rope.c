#include <math.h>
#include <stdio.h>

#include "base/element.h"
#include "harness.h"
#include "mirror.h"
#include "problem/verify.h"

static const char *const ops[] = {"rmsnorm_rope", "rmsnorm_rope_grad"};

static const char *const shapes[] = {
    "3x23 512 cos=float32[23,32] weight=float32",
    "70 128 cos=bfloat16[70,64] weight=float16",
    "300 8 cos=float16[4] weight=bfloat16", /* a thread to a row */
    "2x5 3 cos=[0]",
    "7 2056 cos=[7,300]",        /* teams of several warps */
    "3 9000 cos=[3,4400]",       /* chunks that are not held, with pairs among them */
    "5 4099 cos=[5,33] eps=0.5", /* pairs that start at odd channels */
    "2x1x2x2x2x2x3 16 cos=[2,1,2,1,8]",
    "0 16 cos=[8]",
};

static void check_shapes(const char *op, const char *dtype) {
    char line[256];
    for (int i = 0; i < OW_COUNT(shapes); i++) {
        snprintf(line, sizeof line, "%s %s x=%s", op, shapes[i], dtype);
        check_line(line, AS_DECLARED);
        if (op == ops[0] && shapes[i][0] != '0')
            check_line_in_place(line);
    }
}

/* ---- Any magnitude ---- */

static double magnitude;

static void fill_scaled(char *memory, int64_t count, opw_dtype dtype, const ow_param *param,
                        rng *source) {
    const double most = strcmp(param->info.name, "x") == 0 ? magnitude : 1;
    for (int64_t i = 0; i < count; i++)
        ow_write(memory + i * ow_dtype_size(dtype), dtype, rng_real(source, -most, most));
}

static void check_scaled(const char *line) {
    static problem parsed;
    static instance made;
    static mirror copy;
    verdict result;
    recipe how = recipe_guarded(1, AT_THE_START, ORDINARY);
    how.fill = fill_scaled;
    EXPECT_OK(problem_parse(&parsed, line));
    EXPECT_OK(instance_create(&made, &parsed, &how, true));
    mirror_open(&copy, &made, AT_THE_START);
    mirror_plan(&copy);
    EXPECT_OK(ow_plan_run(&copy.plan, &copy.args, &copy.exec));
    EXPECT_OK(opw_synchronize((opw_device){OPW_DEVICE_CUDA, 0}, test_stream()));
    mirror_close(&copy);
    EXPECT_OK(verify(&result, &made, INFINITY));
    if (result.mismatches)
        fail_test("%s, with x up to %g: %s", line, magnitude, result.first);
    instance_destroy(&made);
}

static void check_magnitudes(const char *op, const char *dtype) {
    static const struct {
        double magnitude, eps;
    } cases[] = {{1e19, 1e-6}, {3e38, 0}, {1e-20, 1e-6}, {1e-30, 0}, {1e-25, 1e-50}, {1e-39, 0}};
    char line[256];
    for (int i = 0; i < OW_COUNT(cases); i++)
        for (int width = 63; width <= 64; width++) {
            magnitude = cases[i].magnitude;
            snprintf(line, sizeof line, "%s 5 %d cos=[5,8] x=%s eps=%g", op, width, dtype,
                     cases[i].eps);
            check_scaled(line);
        }
}

int main(void) {
    for (int i = 0; i < OW_COUNT(ops); i++) {
        check_shapes(ops[i], "float32");
        check_shapes(ops[i], "bfloat16");
        check_shapes(ops[i], "float16");
        check_magnitudes(ops[i], "float32");
        check_magnitudes(ops[i], "bfloat16");
        check_drawn(ops[i], draw_rope, 80, AS_DECLARED);
    }
    /* Blocks that take several rounds of rows. */
    check_line("rmsnorm_rope_grad 1025 4104 cos=[1025,4] x=float32", AS_DECLARED);
    check_line("rmsnorm_rope_grad 8193 260 cos=[4] x=float32", AS_DECLARED);
    check_line("rmsnorm_rope_grad 9 4104 cos=[9,4] x=float32 weight_grad=none", AS_DECLARED);
    check_line("rmsnorm_rope_grad 9 64 cos=[9,4] x_grad=none", AS_DECLARED);
    return 0;
}
