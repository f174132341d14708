#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_SEQUENCES = 3, MOST_PAGES = 9 };

typedef enum key_layout { DENSE, PACKED, PAGED } key_layout;

static void draw_edges(int edges[], int count, int total, rng *source) {
    edges[0] = 0;
    for (int b = 1; b <= count; b++)
        edges[b] = b == count ? total : (int)rng_int(source, edges[b - 1], total);
}

static void draw_pairs(ow_text *line, const char *name, const int sizes[4], rng *source) {
    const int batch = one_in(2, source) ? 1 : sizes[0], heads = one_in(2, source) ? 1 : sizes[1];
    ow_text_add(line, " %s[%d,%d,%d,%d]", name, batch, heads, sizes[2], sizes[3]);
}

/* Returns whether the keys are paged. */
static bool draw_call(ow_text *line, rng *source) {
    /* The most queries, keys, heads of a group and channels: steps, steps of many heads, prompts,
     * wide heads, and a bit of each. */
    static const int most[][4] = {
        {2, 900, 5, 80}, {2, 700, 40, 12}, {200, 330, 3, 6}, {20, 30, 2, 150}, {40, 130, 4, 36}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const key_layout layout = (key_layout)(rng_bits(source) % 4 % 3);
    const bool is_packed = layout == PACKED || one_in(5, source);
    const int count = (int)rng_int(source, 1, MOST_SEQUENCES), G = (int)rng_int(source, 1, 2);
    const int H = G * (int)rng_int(source, 1, limit[2]), Sq = draw_size(source, limit[0]);
    const int D = 1 + draw_size(source, limit[3] - 1), Dv = 1 + draw_size(source, limit[3] - 1);
    const int pages = layout == PAGED ? (int)rng_int(source, 1, MOST_PAGES) : 1;
    const int size = (one_in(2, source) ? limit[1] : draw_size(source, limit[1])) / pages;
    const int blocks = layout == PACKED ? 1 : count * pages, Sk = pages * size;
    ow_text_add(line, "%d %d %d %d %d %d %d Bk=%d", is_packed ? 1 : count, Sq, size, H, G, D, Dv,
                blocks);
    ow_text_add(line, " mask=none bias=none seqused_k=none leftpad_k=none cu_seqlens_q=none "
                      "cu_seqlens_k=none block_table=none");

    int edges[MOST_SEQUENCES + 1], used[MOST_SEQUENCES], padding[MOST_SEQUENCES];
    draw_edges(edges, count, Sq, source);
    if (is_packed)
        add_indices(line, "cu_seqlens_q", edges, count + 1, source);
    draw_edges(edges, count, Sk, source);
    if (layout == PACKED)
        add_indices(line, "cu_seqlens_k", edges, count + 1, source);
    for (int b = 0; b < count; b++) {
        used[b] = (int)rng_int(source, 0, layout == PACKED ? edges[b + 1] - edges[b] : Sk);
        padding[b] = (int)rng_int(source, 0, used[b]);
    }
    if (one_in(3, source))
        add_indices(line, "seqused_k", used, count, source);
    if (one_in(3, source))
        add_indices(line, "leftpad_k", padding, count, source);
    if (layout == PAGED)
        ow_text_add(line, " block_table=int32[%d,%d]", count, pages);
    if (!is_packed && one_in(3, source))
        draw_pairs(line, "mask=uint8", (int[]){count, H, Sq, Sk}, source);
    if (!is_packed && one_in(3, source))
        draw_pairs(line, one_in(2, source) ? "bias=float32" : "bias=bfloat16",
                   (int[]){count, H, Sq, Sk}, source);

    ow_text_add(line, " causal=%s", one_in(3, source) ? "false" : "true");
    if (one_in(3, source))
        ow_text_add(line, " window=%d", 1 + draw_size(source, Sk + 1));
    if (one_in(4, source))
        ow_text_add(line, " softcap=1.5");
    if (one_in(4, source))
        ow_text_add(line, " scale=%s", one_in(2, source) ? "0.11" : "-0.07");
    return layout == PAGED;
}

static void draw_forward(ow_text *line, rng *source) {
    draw_call(line, source);
}

static void draw_backward(ow_text *line, rng *source) {
    if (draw_call(line, source))
        ow_text_add(line, " k_grad=none v_grad=none");
}

TEST(attention_matches_the_reference) {
    check_against_reference("attention", draw_forward, 150);
    check_against_reference("attention_grad", draw_backward, 100);
}

/* Equal scores give the mean of the values that a query sees. */
TEST(queries_are_the_last_tokens_and_padding_is_not_read) {
    float q[3] = {0}, k[6] = {NAN, 1, 2, 3, 4, NAN}, v[6] = {NAN, 2, 4, 8, 16, NAN}, out[3];
    int32_t first = 1, end = 5;
    const float want[3] = {3, 6, 12};
    opw_attention_args args = opw_attention_defaults();
    args.q = TENSOR(q, OPW_FLOAT32, 1, 3, 1, 1);
    args.k = TENSOR(k, OPW_FLOAT32, 1, 6, 1, 1);
    args.v = TENSOR(v, OPW_FLOAT32, 1, 6, 1, 1);
    args.leftpad_k = TENSOR(&first, OPW_INT32, 1);
    args.seqused_k = TENSOR(&end, OPW_INT32, 1);
    args.out = TENSOR(out, OPW_FLOAT32, 1, 3, 1, 1);
    args.causal = true;
    args.window = 2;
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        memset(out, 0, sizeof out);
        assert_ok(opw_attention(&args));
        assert_memory_equal(out, want, sizeof out);
    }
    end = 7;
    assert_refused(opw_attention(&args), OPW_ERROR_ARGUMENT, "`seqused_k` <= 6");
}

static void draw_update(ow_text *line, rng *source) {
    const int count = (int)rng_int(source, 1, MOST_SEQUENCES), size = 1 + draw_size(source, 70);
    const int pages = one_in(2, source) ? (int)rng_int(source, 1, MOST_PAGES) : 0;
    const int capacity = pages ? pages * size : size, tokens = draw_size(source, capacity);
    const int G = (int)rng_int(source, 1, 3), D = draw_size(source, 70), Dv = draw_size(source, 70);
    int used[MOST_SEQUENCES];
    for (int b = 0; b < count; b++)
        used[b] = (int)rng_int(source, tokens, capacity);
    ow_text_add(line, "%d %d %d %d %d %d Bk=%d block_table=none", count, tokens, size, G, D, Dv,
                pages ? count * pages + 1 : count);
    add_indices(line, "seqused_k", used, count, source);
    if (pages)
        ow_text_add(line, " block_table=int32[%d,%d]", count, pages);
}

TEST(kv_cache_update_matches_the_reference) {
    check_against_reference("kv_cache_update", draw_update, 40);
}

TEST(an_update_writes_only_its_positions_or_nothing) {
    float keys[6] = {0}, values[6] = {0}, k[4] = {1, 2, 3, 4}, v[4] = {5, 6, 7, 8};
    int32_t used[2] = {3, 2}, table[2][3] = {{2, 0, -1}, {1, -1, -1}};
    opw_kv_cache_update_args args = opw_kv_cache_update_defaults();
    args.k_cache = TENSOR(keys, OPW_FLOAT32, 3, 2, 1, 1);
    args.v_cache = TENSOR(values, OPW_FLOAT32, 3, 2, 1, 1);
    args.k = TENSOR(k, OPW_FLOAT32, 2, 2, 1, 1);
    args.v = TENSOR(v, OPW_FLOAT32, 2, 2, 1, 1);
    args.seqused_k = TENSOR(used, OPW_INT32, 2);
    assert_refused(opw_kv_cache_update(&args), OPW_ERROR_ARGUMENT, "a row for each sequence");
    args.block_table = TENSOR(table, OPW_INT32, 2, 3);

    static const struct {
        int32_t used, block;
        const char *why;
    } faults[] = {{1, 1, "got 1 for sequence 1"},
                  {7, 1, "capacity of 6, got 7"},
                  {3, 1, "got -1 at page 1 of sequence 1"},
                  {2, 3, "blocks in [0, 3), got 3"},
                  {2, 2, "gives block 2 to sequence 1"}};
    for (int i = 0; i < OW_COUNT(faults); i++) {
        used[1] = faults[i].used;
        table[1][0] = faults[i].block;
        assert_refused(opw_kv_cache_update(&args), OPW_ERROR_ARGUMENT, faults[i].why);
        assert_memory_equal(keys, (float[6]){0}, sizeof keys);
    }
    used[1] = 2;
    table[1][0] = 1;
    assert_ok(opw_kv_cache_update(&args));
    assert_memory_equal(keys, ((float[]){2, 0, 3, 4, 0, 1}), sizeof keys);
    assert_memory_equal(values, ((float[]){6, 0, 7, 8, 0, 5}), sizeof values);
}

TEST(the_rows_choose_the_kernel) {
    assert_string_equal(plan_of("attention 1 1 900 32 8 64 64 Bk=1").kernel, "attention_few_rows");
    assert_string_equal(plan_of("attention 1 9 900 32 8 64 64 Bk=1").kernel, "attention_strips");
}

TEST(no_workspace_grows_with_the_square_of_the_length) {
    const opw_plan forward = plan_of("attention 1 65536 65536 8 2 128 128 Bk=1");
    const opw_plan backward = plan_of("attention_grad 1 65536 65536 8 2 128 128 Bk=1");
    assert_true(forward.shared.used + forward.scratch.used < 4 << 20);
    assert_true(backward.shared.used + backward.scratch.used < 65536 * 1200 + (4 << 20));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_matches_the_reference),
        cmocka_unit_test(queries_are_the_last_tokens_and_padding_is_not_read),
        cmocka_unit_test(kv_cache_update_matches_the_reference),
        cmocka_unit_test(an_update_writes_only_its_positions_or_nothing),
        cmocka_unit_test(the_rows_choose_the_kernel),
        cmocka_unit_test(no_workspace_grows_with_the_square_of_the_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
