#include <sys/mman.h>

#include "harness/differential.h"
#include "harness/testing.h"

/* ---- Against the reference ---- */

TEST(compressor_matches_the_reference) {
    check_against_reference("compressor", draw_compressor, 250);
}

TEST(compressor_grad_matches_the_reference) {
    check_against_reference("compressor_grad", draw_compressor_grad, 200);
}

TEST(rmsnorm_rope_matches_the_reference) {
    check_against_reference("rmsnorm_rope", draw_rope, 80);
    check_against_reference("rmsnorm_rope_grad", draw_rope, 80);
}

/* ---- Memory ---- */

TEST(the_workspace_is_bounded_and_does_not_grow_with_the_sequence) {
    static const int scenarios[][3] = {{512, 2, 4}, {128, 2, 4}, {512, 1, 128}};
    for (int i = 0; i < 2 * OW_COUNT(scenarios); i++) {
        const int width = scenarios[i / 2][0], overlap = scenarios[i / 2][1],
                  ratio = scenarios[i / 2][2];
        size_t bytes[2];
        for (int longer = 0; longer < 2; longer++) {
            const int tokens = longer ? 20480 : 2048, rows = tokens / ratio;
            char words[512];
            ow_text line = ow_text_in(words, sizeof words);
            ow_text_add(
                &line,
                "compressor%s %d 4096 x=[1,%d,4096] cmp_ratio=%d coff=%d threads=2 start_pos=[1]",
                i % 2 ? "_grad" : "", overlap * width, tokens, ratio, overlap);
            if (i % 2)
                ow_text_add(&line, " d_cmp_kv=[1,%d,%d] softmax_score=[1,%d,%d,%d] kv=[1,%d,%d,%d]",
                            rows, width, rows, overlap * ratio, width, rows, overlap * ratio,
                            width);
            else
                ow_text_add(&line, " state_cache=[1,128,%d] state_block_table=[1] cache_mode=3",
                            2 * overlap * width);
            const opw_plan plan = plan_of(words);
            bytes[longer] = opw_plan_workspace_size(&plan);
        }
        assert_int_equal(bytes[1], bytes[0]);
        /* Backward adds floats for both weights' sums, and for 2048 tokens' [dV | dZ] twice. */
        const size_t floats = i % 2 ? 2 * (size_t)(overlap * width) * (4096 + 2 * 2048) : 0;
        assert_in_range(bytes[1], 1, floats * sizeof(float) + (24 << 20));
    }
}

TEST(cache_offsets_have_64_bits) {
    const int64_t far = INT64_C(1) << 32; /* floats */
    float *cache = mmap(NULL, (size_t)(far + 16) * sizeof(float), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(cache != MAP_FAILED);
    float x = 3, wkv = 2, wgate = 0, out;
    int64_t block = 1, position = far;
    opw_compressor_args args = opw_compressor_defaults();
    args.x = TENSOR(&x, OPW_FLOAT32, 1, 1, 1);
    args.wkv = TENSOR(&wkv, OPW_FLOAT32, 1, 1);
    args.wgate = TENSOR(&wgate, OPW_FLOAT32, 1, 1);
    args.state_cache = with_strides(TENSOR(cache, OPW_FLOAT32, 2, 1, 2), DIMS(far, 2, 1));
    args.state_block_table = TENSOR(&block, OPW_INT64, 1);
    args.start_pos = TENSOR(&position, OPW_INT64, 1);
    args.cmp_kv = TENSOR(&out, OPW_FLOAT32, 1, 1, 1);
    args.cmp_ratio = args.cache_mode = 2;
    assert_ok(opw_compressor(&args));
    assert_true(out == 0 && cache[far] == 6);
    x = 5;
    position++;
    assert_ok(opw_compressor(&args));
    assert_true(out == 8);
    munmap(cache, (size_t)(far + 16) * sizeof(float));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(compressor_matches_the_reference),
        cmocka_unit_test(compressor_grad_matches_the_reference),
        cmocka_unit_test(rmsnorm_rope_matches_the_reference),
        cmocka_unit_test(the_workspace_is_bounded_and_does_not_grow_with_the_sequence),
        cmocka_unit_test(cache_offsets_have_64_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
