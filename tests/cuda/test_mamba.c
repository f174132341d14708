#include <math.h>
#include <stdio.h>

#include "base/element.h"
#include "generated/mamba.h"
#include "harness.h"
#include "mirror.h"

#define CUMSUM "bwd_dadt_cumsum_fused "

/* A block takes 2048 tokens, and chunks of over 1024 count as long. */
static void test_chunks(void) {
    static const char *const lines[] = {
        CUMSUM "1 2 4096 16",
        CUMSUM "1 1 4096 256",
        CUMSUM "1 1 4096 2048",
        CUMSUM "2 3 1001 1",
        CUMSUM "40 30 3 64",
        CUMSUM "1 2 2601 255",
        CUMSUM "1 1 4099 1000",
        CUMSUM "1 4 1502 255",
        CUMSUM "1 2 2500 1024",
        CUMSUM "1 2 2500 1025",
        CUMSUM "1 1 6200 9223372036854775807",
        CUMSUM "1 8 3001 256 cu_seqlens={0,0,1,2,2,2047,2049,3001,3001}",
        CUMSUM "1 1 8200 4500 cu_seqlens={0,1900,6144,6145,8200}",
        CUMSUM "1 2 2500 64 ddA_cs=bfloat16 ddA_cs_rev=float16 dA_cs=float16 dA_cs_rev=bfloat16",
        CUMSUM "1 2 2500 100 out_dtype=bfloat16",
        CUMSUM "1 2 2500 100 out_dtype=float16",
        CUMSUM "2 3 700 300 dA_cs=:[2100,1,3] ddA_cs_rev=:[0,0,-1] ddt_out=:[704,1408,1]",
        CUMSUM "2 3 0 64 cu_seqlens={0}",
        CUMSUM "0 3 5 64 cu_seqlens={0,5}",
    };
    for (int i = 0; i < OW_COUNT(lines); i++)
        check_line(lines[i], AS_DECLARED);
}

/* With gradients of 1 and exponents of 0, each result is its chunk's length. So chunks can be far
 * longer than the reference, which is quadratic, allows. A NaN in one token of each direction must
 * reach its own side of its own chunk, and no more. */
static void check_counting(int S, int L, int falling_nan, int rising_nan) {
    static problem parsed;
    static instance made;
    static ow_call call;
    static mirror copy;
    char line[128];
    snprintf(line, sizeof line, CUMSUM "1 1 %d %d", S, L);
    const recipe how = recipe_guarded(1, AT_THE_START, ORDINARY);
    EXPECT_OK(problem_parse(&parsed, line));
    EXPECT_OK(instance_create(&made, &parsed, &how, true));
    EXPECT_OK(ow_call_init(&call, &made.args));
    const ow_bwd_dadt_cumsum_fused op = ow_bwd_dadt_cumsum_fused_operands(&call);
    for (int t = 0; t < S; t++) {
        ow_set(op.ddA_cs, t, t == falling_nan ? NAN : 1);
        ow_set(op.ddA_cs_rev, t, t == rising_nan ? NAN : 1);
        ow_set(op.dA_cs, t, 0);
        ow_set(op.dA_cs_rev, t, 0);
    }
    mirror_open(&copy, &made, AT_THE_START);
    mirror_plan(&copy);
    EXPECT_OK(ow_plan_run(&copy.plan, &copy.args, &copy.exec));
    EXPECT_OK(opw_synchronize((opw_device){OPW_DEVICE_CUDA, 0}, test_stream()));
    mirror_close(&copy);
    for (int t = 0; t < S; t++) {
        const double got = ow_get(op.ddt_out, t);
        const bool is_nan = (t <= falling_nan && t / L == falling_nan / L) ||
                            (t > rising_nan && t / L == rising_nan / L);
        if (is_nan ? !isnan(got) : got != (double)ow_min(L, S - t / L * L))
            fail_test("%s: got %g at token %d", line, got, t);
    }
    instance_destroy(&made);
}

static void test_reach(void) {
    check_counting(200000, 90001, 90001, 90000);
    check_counting(200000, 90001, 95000, 70000);
    check_counting(5000, 100, 2050, 4095);
    check_counting(5000, 100, 2100, 1999); /* in the groups that a tile reads of its neighbours */
}

static void test_refusals(void) {
    check_refused(CUMSUM "1 2 100 16 cu_seqlens={1,100}", "`cu_seqlens` must run from 0 to 100");
    check_refused(CUMSUM "1 2 100 16 cu_seqlens={0,101}", "got 101 at index 1");
    check_refused(CUMSUM "1 2 100 16 cu_seqlens={0}", "got 0 at index 0");
    check_refused(CUMSUM "1 2 3000 2000 cu_seqlens={0,900000,-7,3000}", "never decrease");
}

int main(void) {
    check_drawn("bwd_dadt_cumsum_fused", draw_cumsum, 120, AS_DECLARED);
    test_chunks();
    test_reach();
    test_refusals();
    return 0;
}
