#include <sys/mman.h>

#include "draws/ops.h"
#include "gemm/gemm.h"
#include "harness/differential.h"
#include "harness/testing.h"

/* ---- Against the reference ---- */

static const char *pick(rng *source, const char *const *choices, int count) {
    return choices[rng_int(source, 0, count - 1)];
}

#define PICK(source, ...)                                                                          \
    pick(source, (const char *const[]){__VA_ARGS__}, OW_COUNT(((const char *const[]){__VA_ARGS__})))

static const char *coin(rng *source) {
    return PICK(source, "true", "false");
}

/* Few routes are spelled out, with both marks for a skipped one among them. */
static void add_routes(ow_text *line, int tokens, int k, int experts, rng *source) {
    ow_text_add(line, " top_k_index=[%d,%d]", tokens, k);
    for (int i = 0; tokens * k <= 64 && i < tokens * k; i++)
        add_value(line, rng_int(source, -1, experts), i, tokens * k);
}

static void draw_gate_grad(ow_text *line, rng *source) {
    const int experts = 1 + draw_size(source, 70);
    ow_text_add(line, "%d %d top_k=%d scoring=%s normalize=%s scale=2.5", draw_size(source, 60),
                experts, (int)rng_int(source, 1, ow_min(experts, 8)),
                PICK(source, "softmax", "sigmoid", "sqrtsoftplus"), coin(source));
}

static void draw_gate(ow_text *line, rng *source) {
    const int groups = (int)rng_int(source, 1, 5), size = 1 + draw_size(source, 20);
    const int best = (int)rng_int(source, 1, groups);
    ow_text_add(line, "%d %d num_groups=%d top_groups=%d group_top_k=%d top_k=%d",
                draw_size(source, 60), groups * size, groups, best,
                (int)rng_int(source, 1, ow_min(size, 3)), (int)rng_int(source, 1, best * size));
    ow_text_add(line, " scoring=%s normalize=%s scale=2.5",
                PICK(source, "softmax", "sigmoid", "sqrtsoftplus"), coin(source));
    ow_text_add(line, " expert_ids=none token_ids=none");
}

static void draw_given_gate(ow_text *line, rng *source) {
    const int tokens = draw_size(source, 60), experts = 1 + draw_size(source, 40);
    ow_text_add(line, "%d %d top_k=%d bias=none expert_ids=auto", tokens, experts,
                (int)rng_int(source, 1, 8));
    if (one_in(2, source))
        ow_text_add(line, " token_ids=auto V=%d", 1 + draw_size(source, 30));
    else
        ow_text_add(line, " token_ids=none V=%d", tokens);
    ow_text_add(line, " scoring=%s", PICK(source, "softmax", "sigmoid", "sqrtsoftplus"));
    ow_text_add(line, " normalize=%s scale=1.5", coin(source));
}

static void draw_drop(ow_text *line, rng *source) {
    const int tokens = draw_size(source, rng_bits(source) % 8 ? 20 : 3000);
    const int k = draw_size(source, 4), experts = (int)rng_int(source, 1, 6);
    ow_text_add(line, "%d %d %d %d drop_policy=%s renormalize=%s", tokens, k, experts,
                (int)rng_int(source, 0, tokens * k / experts + 1),
                PICK(source, "position", "choice", "weight"), coin(source));
    add_routes(line, tokens, k, experts, source);
}

static void draw_drop_grad(ow_text *line, rng *source) {
    ow_text_add(line, "%d %d renormalize=%s", draw_size(source, 300), draw_size(source, 5),
                coin(source));
}

static void draw_permute(ow_text *line, rng *source) {
    const int tokens = draw_size(source, 40), k = draw_size(source, 4);
    const int experts = (int)rng_int(source, 1, 6);
    ow_text_add(line, "%d %d %d %d", tokens, k, draw_size(source, 100), experts);
    add_routes(line, tokens, k, experts, source);
}

static void draw_wide_rows(ow_text *line, rng *source) {
    ow_text_add(line, "%d %d %d %d", draw_size(source, 5), draw_size(source, 3),
                draw_size(source, 4500), draw_size(source, 6));
}

/* More terms than one pass adds. */
static void draw_many_routes(ow_text *line, rng *source) {
    ow_text_add(line, "%d %d %d %d", draw_size(source, 5), 8 + draw_size(source, 12),
                draw_size(source, 100), draw_size(source, 6));
}

/* With many experts, a task's tokens go in several batches. */
static void draw_router_loss(ow_text *line, rng *source) {
    ow_text_add(line, "%d %d", draw_size(source, 40), 4 + draw_size(source, 1000));
}

/* The most rows, and the largest two widths: few rows, many, and more than a task or a piece. */
static const int *draw_limits(rng *source) {
    static const int most[][3] = {
        {14, 200, 150}, {150, 70, 70}, {700, 20, 20}, {20, 1200, 12}, {20, 12, 1200}};
    return most[rng_int(source, 0, OW_COUNT(most) - 1)];
}

static void draw_grouped(ow_text *line, rng *source) {
    const int *limit = draw_limits(source);
    const int rows = draw_size(source, limit[0]), groups = draw_size(source, 5);
    const int n = draw_size(source, limit[1]), k = draw_size(source, limit[2]);
    ow_text_add(line, "x=[%d,%d] weight=[%d,%d,%d] offsets=", rows, k, groups, n, k);
    int64_t edge = rng_bits(source) % 4 ? 0 : rng_int(source, 0, rows / 2);
    for (int g = 0; g <= groups; g++) {
        add_value(line, edge, g, groups + 1);
        edge = g + 1 == groups && rng_bits(source) % 2 ? rows : rng_int(source, edge, rows);
    }
}

typedef struct sizes {
    int count, channels, hidden, width;
} sizes;

static sizes draw_any_experts(ow_text *line, rng *source) {
    const int *limit = draw_limits(source);
    const int k = rng_bits(source) % 30 ? (int)rng_int(source, 1, 3) : 0;
    const int tokens = draw_size(source, limit[0] / 2);
    const char *layout = PICK(source, "concatenated", "interleaved", "none");
    const char *activation = PICK(source, "silu", "silu", "gelu", "gelu_tanh", "relu", "relu2");
    const bool has_gate = strcmp(layout, "none") != 0;
    sizes made = {.count = rng_bits(source) % 30 ? (int)rng_int(source, 1, 4) : 0};
    made.hidden = rng_bits(source) % 30 ? 4 + draw_size(source, limit[1]) : 0;
    made.width = rng_bits(source) % 30 ? 4 + draw_size(source, limit[2] / 2) : 0;
    made.channels = (has_gate ? 2 : 1) * made.width;
    ow_text_add(line, "E=%d N=%d H=%d gate_layout=%s activation=%s", made.count, made.channels,
                made.hidden, layout, activation);
    if (rng_bits(source) % 2)
        ow_text_add(line, " limit=0.3 limit_after_activation=%s alpha=%s up_offset=%d",
                    coin(source), strcmp(activation, "silu") == 0 ? "1.702" : "1", has_gate);
    add_routes(line, tokens, k, made.count, source);
    return made;
}

static void draw_experts(ow_text *line, rng *source) {
    const sizes made = draw_any_experts(line, source);
    ow_text_add(line, " I=%d", made.width);
}

static void draw_int8_experts(ow_text *line, rng *source) {
    const sizes made = draw_any_experts(line, source);
    ow_text_add(line, " gate_up_proj=int8[%d,%d,%d] down_proj=int8[%d,%d,%d]", made.count,
                made.channels, made.hidden, made.count, made.hidden, made.width);
    ow_text_add(line, " block_size=%d", 64 * (int)rng_int(source, 0, 2));
}

static void draw_group_experts_grad(ow_text *line, rng *source) {
    draw_any_experts(line, source);
    add_layout(line, "gate_up_proj", source);
    add_layout(line, "down_proj", source);
}

static void draw_group_experts(ow_text *line, rng *source) {
    draw_group_experts_grad(line, source);
    ow_text_add(line, " activations=%s", PICK(source, "int8", "int8", "float"));
}

static void draw_positions(ow_text *line, rng *source) {
    enum { EXPERTS = 5 };
    const int count = draw_size(source, 64);
    int at_most[EXPERTS] = {0};
    ow_text_add(line, "eff_num_len=none x=[%d]", count);
    for (int i = 0; i < count; i++) {
        const int id = (int)rng_int(source, -2, EXPERTS - 1);
        add_value(line, id, i, count);
        for (int e = id; id >= 0 && e < EXPERTS; e++)
            at_most[e]++;
    }
    ow_text_add(line, " cum_count=");
    for (int e = 0; e < EXPERTS; e++)
        add_value(line, at_most[e], e, EXPERTS);
}

TEST(gating_matches_the_reference) {
    check_against_reference("moe_gate", draw_gate, 60);
    check_against_reference("moe_gate", draw_given_gate, 30);
    check_against_reference("moe_gate_grad", draw_gate_grad, 40);
    check_against_reference("moe_router_loss", draw_router_loss, 20);
    check_against_reference("moe_router_loss_grad", draw_router_loss, 20);
}

TEST(dropping_matches_the_reference) {
    check_against_reference("moe_drop_routes", draw_drop, 80);
    check_against_reference("moe_drop_routes_grad", draw_drop_grad, 20);
    check_against_reference("prune_gate_by_capacity", draw_prune, 40);
    check_against_reference("assign_pos", draw_positions, 20);
}

TEST(permuting_matches_the_reference) {
    check_against_reference("moe_permute", draw_permute, 30);
    check_against_reference("moe_unpermute", draw_wide_rows, 20);
    check_against_reference("moe_unpermute_grad", draw_wide_rows, 20);
    check_against_reference("moe_unpermute", draw_many_routes, 15);
    check_against_reference("moe_unpermute_grad", draw_many_routes, 15);
}

TEST(grouped_matmul_matches_the_reference) {
    check_against_reference("grouped_matmul", draw_grouped, 120);
    check_against_reference("grouped_matmul_grad", draw_grouped, 90);
}

TEST(experts_match_the_reference) {
    check_against_reference("moe_experts", draw_experts, 150);
    check_against_reference("moe_experts_grad", draw_experts, 120);
    check_against_reference("quant_moe_experts", draw_int8_experts, 90);
    check_against_reference("group_moe_experts", draw_group_experts, 90);
    check_against_reference("group_moe_experts_grad", draw_group_experts_grad, 45);
}

/* ---- Threads and memory ---- */

/* The largest task, as a part of what each thread would have if all were even. */
static double largest_task(const ow_gemm *gemm, const int64_t *offsets, int threads) {
    opw_plan op_plan = plan_of("prelu 1 alpha=[1]");
    ow_gemm_plan plan;
    ow_gemm_plan_grouped(&plan, gemm, &op_plan);
    const ow_row_range range = {offsets, 0, 0, gemm->m};
    double largest = 0, all = 0;
    for (ow_row_range rest = range; rest.first < rest.end;) {
        const ow_row_block block = ow_take_row_block(&rest, plan.mc);
        const double rows = (double)ow_max(block.rows, 8);
        all += rows * (double)gemm->weights.n;
        largest =
            fmax(largest, rows * (double)ow_gemm_task_columns(&plan, gemm, range, block, threads));
    }
    return largest / (all / threads);
}

TEST(no_task_is_a_large_part_of_a_threads_share) {
    enum { E = 64, N = 2048, K = 2048 };
    static const struct {
        int busy, rows_if_busy, rows_if_not;
    } loads[] = {{8, 1, 0}, {8, 4, 4}, {8, 512, 1}, {8, 64, 64}, {1, 4096, 0}, {1, 4096, 1}};
    const ow_weights stored = {&ow_format_float, NULL,  OPW_BFLOAT16, E, N, K,
                               N * K * 2,        K * 2, .k_stride = 2};
    const ow_weights packed = {&ow_format_packed_int8, NULL, OPW_UINT8, E, N, K,
                               .group_stride = N * K};
    const ow_weights layouts[] = {stored, ow_weights_transposed(stored), packed};
    for (int i = 0; i < OW_COUNT(loads) * OW_COUNT(layouts); i++) {
        const int load = i % OW_COUNT(loads);
        int64_t offsets[E + 1] = {0};
        for (int e = 0; e < E; e++)
            offsets[e + 1] = offsets[e] + (e < loads[load].busy ? loads[load].rows_if_busy
                                                                : loads[load].rows_if_not);
        const ow_gemm product = {layouts[i / OW_COUNT(loads)], .m = offsets[E]};
        /* Few rows on transposed weights are only cut to give each thread its share. */
        const bool is_few = loads[load].rows_if_busy <= 4;
        const double most = is_few && product.weights.n_stride == 2 ? 1 : 0.25;
        for (int threads = 2; threads <= 64; threads *= 2)
            assert_true(largest_task(&product, offsets, threads) <= most);
    }
}

static size_t workspace_of(const char *op, int tokens, int experts, int threads) {
    char line[256];
    snprintf(line, sizeof line, "%s x=bfloat16[%d,2048] k=8 E=%d N=2048 I=1024 threads=%d", op,
             tokens, experts, threads);
    const opw_plan plan = plan_of(line);
    assert_int_equal(plan.threads, threads);
    return opw_plan_workspace_size(&plan);
}

TEST(the_workspace_grows_with_the_tokens_alone) {
    const size_t token = 2048 * sizeof(float), route = 3 * 1024 * sizeof(uint16_t);
    for (int threads = 2; threads <= 64; threads *= 32) {
        const size_t forward = workspace_of("moe_experts", 4096, 64, threads);
        const size_t backward = workspace_of("moe_experts_grad", 4096, 64, threads);
        assert_true(workspace_of("moe_experts", 4096, 512, threads) < forward + (64 << 10));
        assert_true(workspace_of("moe_experts", 8192, 64, threads) <
                    forward + 4096 * token * 21 / 20);
        assert_true(workspace_of("moe_experts_grad", 8192, 64, threads) <
                    backward + 4096 * (token + 8 * route) * 21 / 20);
        assert_true(workspace_of("moe_experts", 1, 64, threads) < (size_t)threads << 17);
    }
}

TEST(expert_offsets_have_64_bits) {
    const int64_t far = INT64_C(1) << 32; /* floats */
    float *weights = mmap(NULL, (size_t)(far + 16) * sizeof(float), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(weights != MAP_FAILED);
    memcpy(weights + far, (float[]){2, 3, 5}, sizeof(float[3]));
    float x = 1, weight = 0.5f, out;
    int32_t expert = 1;
    opw_moe_experts_args args = opw_moe_experts_defaults();
    args.x = TENSOR(&x, OPW_FLOAT32, 1, 1);
    args.top_k_index = TENSOR(&expert, OPW_INT32, 1, 1);
    args.top_k_weights = TENSOR(&weight, OPW_FLOAT32, 1, 1);
    args.gate_up_proj = with_strides(TENSOR(weights, OPW_FLOAT32, 2, 2, 1), DIMS(far, 1, 1));
    args.down_proj = with_strides(TENSOR(weights + 2, OPW_FLOAT32, 2, 1, 1), DIMS(far, 1, 1));
    args.out = TENSOR(&out, OPW_FLOAT32, 1, 1);
    args.activation = "relu";
    assert_ok(opw_moe_experts(&args));
    assert_true(out == 15);
    munmap(weights, (size_t)(far + 16) * sizeof(float));
}

TEST(pruning_goes_by_its_legacy_names) {
    int64_t ids[] = {1, 3, 3, 3, 3, 2, 1, 1}, quota[] = {0, 3, 1, 3, 0, 0, 0, 0}, out[8];
    const opw_arg args[] = {opw_tensor_arg("GateIdx", TENSOR(ids, OPW_INT64, 8)),
                            opw_tensor_arg("ExpertCount", TENSOR(quota, OPW_INT64, 8)),
                            opw_tensor_arg("NewGateIdx", TENSOR(out, OPW_INT64, 8)),
                            opw_int_arg("n_expert", 8), opw_int_arg("n_worker", 1)};
    assert_ok(opw_call("prune_gate_by_capacity", args, OW_COUNT(args)));
    assert_memory_equal(out, DIMS(1, 3, 3, 3, -1, 2, 1, 1), sizeof out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gating_matches_the_reference),
        cmocka_unit_test(dropping_matches_the_reference),
        cmocka_unit_test(permuting_matches_the_reference),
        cmocka_unit_test(grouped_matmul_matches_the_reference),
        cmocka_unit_test(experts_match_the_reference),
        cmocka_unit_test(no_task_is_a_large_part_of_a_threads_share),
        cmocka_unit_test(the_workspace_grows_with_the_tokens_alone),
        cmocka_unit_test(expert_offsets_have_64_bits),
        cmocka_unit_test(pruning_goes_by_its_legacy_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
