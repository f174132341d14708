#include "core/plan.h"
#include "harness/differential.h"
#include "harness/testing.h"
#include "problem/instance.h"

enum { MOST_SEQUENCES = 3 };

/* The N sequences of a call, and the most queries and entries of each. */
typedef struct batch {
    int count;
    bool is_packed;
    int queries[MOST_SEQUENCES], entries[MOST_SEQUENCES];
} batch;

static void draw_lengths(ow_text *line, const char *name, const batch *it, int lengths[], int total,
                         rng *source) {
    int edges[MOST_SEQUENCES + 1] = {0};
    for (int b = 0; b < it->count; b++) {
        edges[b + 1] = b + 1 == it->count ? total : (int)rng_int(source, edges[b], total);
        lengths[b] = it->is_packed ? edges[b + 1] - edges[b] : total;
    }
    if (it->is_packed)
        add_indices(line, name, edges, it->count + 1, source);
    else
        ow_text_add(line, " %s=none", name);
}

static void draw_up_to(ow_text *line, const char *name, const int most[], int count, rng *source) {
    int values[MOST_SEQUENCES];
    for (int b = 0; b < count; b++)
        values[b] = (int)rng_int(source, 0, most[b]);
    if (one_in(3, source))
        add_indices(line, name, values, count, source);
}

static void draw_choice(ow_text *line, rng *source) {
    /* The most tokens, entries, heads and channels: steps, prompts, many heads, and wide ones. */
    static const int most[][4] = {
        {2, 2500, 9, 20}, {150, 200, 5, 12}, {12, 150, 70, 20}, {20, 90, 7, 140}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    batch it = {.count = (int)rng_int(source, 1, MOST_SEQUENCES), .is_packed = one_in(4, source)};
    const int B = it.is_packed ? 1 : it.count, S = draw_size(source, limit[0]);
    const int n = one_in(2, source) ? limit[1] : draw_size(source, limit[1]);
    const int H = 1 + draw_size(source, limit[2] - 1), D = 1 + draw_size(source, limit[3] - 1);
    const int ratio = (int)rng_int(source, 1, 4), topk = 1 + draw_size(source, n + 20);
    ow_text_add(line, "%d %d %d %d %d topk=%d cmp_ratio=%d", B, S, n, H, D, topk, ratio);
    ow_text_add(line, " positions=none seqused_q=none seqused_k=none cmp_residual_k=none");
    ow_text_add(line, " mask_mode=%d", one_in(5, source) ? 0 : 3);
    ow_text_add(line, " return_value=%s", one_in(2, source) ? "true" : "false");
    draw_lengths(line, "cu_seqlens_q", &it, it.queries, S, source);
    draw_lengths(line, "cu_seqlens_k", &it, it.entries, n, source);
    draw_up_to(line, "seqused_k", it.entries, it.count, source);
    if (one_in(4, source)) {
        ow_text_add(line, " positions=%s[%d,%d]", one_in(2, source) ? "int32" : "int64", B, S);
        return;
    }
    draw_up_to(line, "seqused_q", it.queries, it.count, source);
    draw_up_to(line, "cmp_residual_k", (int[]){ratio - 1, ratio - 1, ratio - 1}, it.count, source);
}

/* The data's sums are exact, so it has many ties, and each must fall as in the reference. */
TEST(the_choice_matches_the_reference) {
    check_against_reference("lightning_indexer", draw_choice, 150);
}

/* A problem line holds few values, and packed indices must each fit their sequence. */
static void draw_packed_indices(ow_text *line, const batch *it, int S, int topk, rng *source) {
    ow_text_add(line, " sparse_indices=int32[1,%d,1,%d]", S, topk);
    for (int b = 0, index = 0; b < it->count; b++)
        for (int i = 0; i < it->queries[b] * topk; i++)
            add_value(line, rng_int(source, -1, it->entries[b] - 1), index++, S * topk);
}

static void draw_loss(ow_text *line, rng *source) {
    /* The most tokens, chosen entries, heads and channels. */
    static const int most[][4] = {{8, 8, 9, 20}, {40, 60, 5, 12}, {5, 110, 70, 9}, {5, 30, 7, 140}};
    const int kind = (int)rng_int(source, 0, OW_COUNT(most) - 1), *limit = most[kind];
    batch it = {.count = (int)rng_int(source, 1, MOST_SEQUENCES), .is_packed = kind == 0};
    const int S = draw_size(source, limit[0]), n = draw_size(source, 150);
    const int H = 1 + draw_size(source, limit[2] - 1), D = 1 + draw_size(source, limit[3] - 1);
    const int topk = one_in(2, source) ? limit[1] : draw_size(source, limit[1]);
    ow_text_add(line, "%d %d %d %d %d %d", it.is_packed ? 1 : it.count, S, n, H, D, topk);
    draw_lengths(line, "cu_seqlens_q", &it, it.queries, S, source);
    draw_lengths(line, "cu_seqlens_k", &it, it.entries, n, source);
    if (it.is_packed)
        draw_packed_indices(line, &it, S, topk, source);
}

TEST(the_loss_matches_the_reference) {
    check_against_reference("lightning_indexer_loss", draw_loss, 30);
    check_against_reference("lightning_indexer_loss_grad", draw_loss, 60);
    check_against_reference("sparse_lightning_indexer_kl_loss_grad", draw_loss, 40);
}

static void draw_target(ow_text *line, rng *source) {
    const int S = draw_size(source, 9), n = draw_size(source, 150), topk = draw_size(source, 110);
    const int H = 1 + draw_size(source, 69), D = 1 + draw_size(source, 39);
    ow_text_add(line, "2 %d %d %d %d %d softmax_scale=%s", S, n, H, D, topk,
                one_in(2, source) ? "0" : "0.11");
}

TEST(the_target_matches_the_reference) {
    check_against_reference("lightning_indexer_target", draw_target, 30);
}

/* The first head gives max(0, k), and the second -max(0, -k), so the score is k. */
TEST(nan_ranks_first_and_ties_go_to_the_lower_index) {
    float q[] = {1, -1}, w[] = {1, -1}, values[7];
    float k[] = {-INFINITY, 2, -0.0f, NAN, 0, INFINITY, 2, -3, -NAN, 0};
    int32_t indices[7];
    const int32_t best_first[] = {3, 8, 5, 1, 6, 2, 4}, ascending[] = {1, 2, 3, 4, 5, 6, 8};
    opw_lightning_indexer_args args = opw_lightning_indexer_defaults();
    args.q = TENSOR(q, OPW_FLOAT32, 1, 1, 2, 1);
    args.k = TENSOR(k, OPW_FLOAT32, 1, 10, 1, 1);
    args.w = TENSOR(w, OPW_FLOAT32, 1, 1, 2);
    args.sparse_indices = TENSOR(indices, OPW_INT32, 1, 1, 1, 7);
    args.topk = 7;
    args.cmp_ratio = 4;
    for (const ow_tier *tier = NULL; next_tier(&tier);) {
        args.sparse_values = TENSOR(values, OPW_FLOAT32, 1, 1, 1, 7);
        args.return_value = true;
        assert_ok(opw_lightning_indexer(&args));
        assert_memory_equal(indices, best_first, sizeof indices);
        assert_true(isnan(values[0]) && isnan(values[1]));
        assert_memory_equal(values + 2, ((float[]){INFINITY, 2, 2, 0, 0}), 5 * sizeof(float));
        args.sparse_values = TENSOR(values, OPW_FLOAT32, 1, 1, 1, 0);
        args.return_value = false;
        assert_ok(opw_lightning_indexer(&args));
        assert_memory_equal(indices, ascending, sizeof indices);
    }
}

static int64_t workspace_of(const char *line) {
    problem parsed;
    instance made;
    opw_plan plan;
    assert_ok(problem_parse(&parsed, line));
    const recipe how = recipe_default(1);
    assert_ok(instance_create(&made, &parsed, &how, false));
    made.args.threads = 2;
    assert_ok(ow_call_init(&plan.call, &made.args));
    assert_ok(ow_plan_choose(&plan, &made.args));
    instance_destroy(&made);
    return ow_plan_bytes(&plan);
}

TEST(no_workspace_grows_with_the_tokens) {
    ow_cpu_pretend(&(ow_cpu){OW_ISA_PORTABLE, 32 << 10, .l2_bytes = 512 << 10});
    assert_int_equal(workspace_of("lightning_indexer 1 1024 4096 8 16 topk=64 cmp_ratio=4"),
                     workspace_of("lightning_indexer 1 4096 4096 8 16 topk=64 cmp_ratio=4"));
    assert_int_equal(workspace_of("lightning_indexer_loss_grad 1 1024 4096 8 16 64"),
                     workspace_of("lightning_indexer_loss_grad 1 4096 4096 8 16 64"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_choice_matches_the_reference),
        cmocka_unit_test(the_loss_matches_the_reference),
        cmocka_unit_test(the_target_matches_the_reference),
        cmocka_unit_test(nan_ranks_first_and_ties_go_to_the_lower_index),
        cmocka_unit_test(no_workspace_grows_with_the_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
