#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_SEQUENCES = 3 };

static void draw_lengths(ow_text *line, const char *name, int *values, int count, const int *most,
                         rng *source) {
    for (int b = 0; b < count; b++)
        values[b] = (int)rng_int(source, 0, most[b]);
    add_indices(line, name, values, count, source);
}

static void draw_entries(ow_text *line, int B, int Sq, int Sk, int most, rng *source) {
    const int rule = (int)rng_int(source, 0, 5), ratio = (int)rng_int(source, rule ? 1 : 2, 5);
    const int n =
        rule ? draw_size(source, most) : (int)rng_int(source, 0, (Sk + ratio - 1) / ratio);
    int values[MOST_SEQUENCES];
    ow_text_add(line, " cmp_kv=auto n=%d cmp_ratio=%d", n, ratio);
    if (rule == 1)
        draw_lengths(line, "cmp_residual_kv", values, B, (int[]){ratio - 1, ratio - 1, 0}, source);
    if (n && (rule == 2 || rule == 3))
        ow_text_add(line, " cmp_topk_length=int32[%d,%d,1]", B, Sq);
    if (rule >= 3)
        ow_text_add(line, " cmp_sparse_indices=int%d[%d,%d,1,%d]", one_in(2, source) ? 32 : 64, B,
                    Sq, draw_size(source, most));
    else if (one_in(2, source))
        draw_lengths(line, "seqused_cmp_kv", values, B, (int[]){n, n, n}, source);
}

static void draw_call(ow_text *line, rng *source) {
    /* The most queries, keys, heads and channels: steps in several parts, two strips, prompts of
     * several chunks, wide heads, and a bit of each. */
    static const int most[][4] = {
        {2, 500, 40, 12}, {3, 90, 80, 8}, {70, 150, 3, 6}, {6, 30, 3, 150}, {12, 100, 9, 36}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int B = (int)rng_int(source, 1, MOST_SEQUENCES), Sq = draw_size(source, limit[0]);
    const int Sk = one_in(2, source) ? limit[1] : draw_size(source, limit[1]);
    const int H = one_in(3, source) ? limit[2] : draw_size(source, limit[2]);
    ow_text_add(line, "%d %d %d %d %d", B, Sq, Sk, H, 1 + draw_size(source, limit[3] - 1));
    ow_text_add(line, " cmp_kv=none cmp_sparse_indices=none seqused_ori_kv=none leftpad_ori_kv=none"
                      " seqused_cmp_kv=none cmp_residual_kv=none cmp_topk_length=none"
                      " ori_sparse_indices=none");
    int used[MOST_SEQUENCES] = {Sk, Sk, Sk}, padding[MOST_SEQUENCES];
    if (Sk && one_in(4, source)) {
        ow_text_add(line, " ori_sparse_indices=int32[%d,%d,1,%d]", B, Sq, draw_size(source, Sk));
    } else {
        if (one_in(3, source))
            draw_lengths(line, "seqused_ori_kv", used, B, used, source);
        if (one_in(3, source))
            draw_lengths(line, "leftpad_ori_kv", padding, B, used, source);
    }
    if (!one_in(5, source))
        draw_entries(line, B, Sq, Sk, limit[1], source);
    if (one_in(2, source))
        ow_text_add(line, " ori_win_left=%d", draw_size(source, Sk + 1) - 1);
    if (one_in(4, source))
        ow_text_add(line, " ori_win_right=%d", draw_size(source, 5) - 1);
    if (one_in(4, source))
        ow_text_add(line, " softmax_scale=0.11");
}

TEST(sparse_flash_mla_matches_the_reference) {
    check_against_reference("sparse_flash_mla", draw_call, 120);
    check_against_reference("sparse_flash_mla_grad", draw_call, 90);
}

/* Equal scores give the mean of the keys that a query takes. */
TEST(a_query_takes_its_window_and_its_entries_and_reads_nothing_else) {
    float q[3] = {0}, kv[6] = {NAN, 2, 4, 8, 16, NAN}, entries[3] = {36, 72, NAN}, out[3], lse[3];
    int32_t first = 1, end = 5, chosen[3][2] = {{-1, -1}, {-1, 1}, {1, 0}};
    opw_sparse_flash_mla_args args = opw_sparse_flash_mla_defaults();
    args.q = TENSOR(q, OPW_FLOAT32, 1, 3, 1, 1);
    args.ori_kv = TENSOR(kv, OPW_FLOAT32, 1, 6, 1, 1);
    args.cmp_kv = TENSOR(entries, OPW_FLOAT32, 1, 3, 1, 1);
    args.leftpad_ori_kv = TENSOR(&first, OPW_INT32, 1);
    args.seqused_ori_kv = TENSOR(&end, OPW_INT32, 1);
    args.out = TENSOR(out, OPW_FLOAT32, 1, 3, 1, 1);
    args.softmax_lse = TENSOR(lse, OPW_FLOAT32, 1, 1, 3, 1);
    args.cmp_ratio = 2;
    args.ori_win_left = 1;
    const opw_tensor *indices = TENSOR(chosen, OPW_INT32, 1, 3, 1, 2);
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        args.cmp_sparse_indices = NULL;
        assert_ok(opw_sparse_flash_mla(&args));
        assert_memory_equal(out, ((float[]){14, 16, 33}), sizeof out);
        args.cmp_sparse_indices = indices;
        assert_ok(opw_sparse_flash_mla(&args));
        assert_memory_equal(out, ((float[]){3, 28, 33}), sizeof out);
    }
    chosen[2][1] = 3;
    assert_refused(opw_sparse_flash_mla(&args), OPW_ERROR_ARGUMENT, "the most allowed is 2");
    args.seqused_cmp_kv = args.leftpad_ori_kv;
    chosen[2][1] = 0;
    assert_refused(opw_sparse_flash_mla(&args), OPW_ERROR_ARGUMENT, "owns the rows [0, 1)");
    assert_memory_equal(out, ((float[]){3, 28, 33}), sizeof out);
}

#define V4_FLASH "64 512 n=16384 topk=512 cmp_kv=auto cmp_sparse_indices=auto"

TEST(only_the_sums_of_the_keys_gradients_grow_with_the_length) {
    const opw_plan forward = plan_of("sparse_flash_mla 1 65536 65536 " V4_FLASH);
    const opw_plan backward = plan_of("sparse_flash_mla_grad 1 65536 65536 " V4_FLASH);
    assert_true(forward.shared.used + forward.scratch.used < 1 << 20);
    assert_true(backward.shared.used + backward.scratch.used <
                (65536 + 16384) * 2200 + backward.threads * (INT64_C(7) << 20));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sparse_flash_mla_matches_the_reference),
        cmocka_unit_test(a_query_takes_its_window_and_its_entries_and_reads_nothing_else),
        cmocka_unit_test(only_the_sums_of_the_keys_gradients_grow_with_the_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
