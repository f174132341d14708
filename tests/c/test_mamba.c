#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_SEQUENCES = 5, MOST_VALUES = 64 };

/* ---- The scans ---- */

typedef struct sizes {
    int b, S, R, H, P, G, N;
} sizes;

static sizes draw_scan_sizes(rng *source) {
    /* The most tokens, heads in a group, P and N. */
    static const int most[][4] = {
        {200, 2, 20, 20}, {500, 1, 10, 10}, {70, 19, 10, 10}, {40, 2, 80, 140}, {140, 3, 36, 36}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    sizes s = {.b = one_in(2, source) ? 1 : draw_size(source, 3), .R = 1};
    s.S = draw_size(source, limit[0]);
    s.G = one_in(30, source) ? 0 : (int)rng_int(source, 1, 2);
    s.H = one_in(30, source) ? 0 : s.G * (int)rng_int(source, 1, limit[1]);
    s.P = one_in(30, source) ? 0 : 3 + draw_size(source, limit[2]);
    s.N = one_in(30, source) ? 0 : 3 + draw_size(source, limit[3]);
    return s;
}

static sizes draw_mamba2_inputs(ow_text *line, rng *source) {
    sizes s = draw_scan_sizes(source);
    const int ids = (int)rng_int(source, 0, 5);
    s.S = ids == 0 ? s.S % (MOST_VALUES / (s.b + 1)) : s.S;
    ow_text_add(line, "%d %d %d %d %d %d", s.b, s.S, s.H, s.P, s.G, s.N);
    ow_text_add(line,
                one_in(3, source)   ? " D=none"
                : one_in(2, source) ? " D=[%d]"
                                    : " D=[%d,%d]",
                s.H, s.P);
    maybe(line, "dt_softplus=true", source);
    if (one_in(3, source))
        ow_text_add(line, " dt_min=0.3 dt_max=0.8");
    ow_text_add(line, " seq_idx=%s", ids < 2 ? "auto" : "none");
    if (ids == 0) {
        int values[MOST_VALUES];
        for (int i = 0; i < s.b * s.S; i++)
            values[i] = (i % s.S ? values[i - 1] : 0) + 2 * one_in(8, source);
        ow_text_add(line, " seq_idx=[%d,%d]", s.b, s.S);
        add_values(line, values, s.b * s.S);
    }
    return s;
}

static void draw_mamba2(ow_text *line, rng *source) {
    const sizes s = draw_mamba2_inputs(line, source);
    maybe(line, "final_states=auto", source);
    ow_text_add(line, " cu_seqlens=none");
    maybe(line, "varlen_states=auto", source);
    if (s.b == 1 && !one_in(4, source))
        add_cu_seqlens(line, s.S, source);
}

static void draw_mamba2_grad(ow_text *line, rng *source) {
    draw_mamba2_inputs(line, source);
}

static sizes draw_mamba3_inputs(ow_text *line, bool is_mimo, rng *source) {
    sizes s = draw_scan_sizes(source);
    int pairs = one_in(3, source) ? s.N / 2 : (int)rng_int(source, 0, s.N / 2);
    if (is_mimo) {
        const int divisor = one_in(2, source) ? 2 : 4;
        s.R = one_in(20, source) ? 70 : (int)rng_int(source, 1, 5);
        s.S /= (s.R + 1) / 2;
        pairs = (s.N + 3) / divisor * (s.N > 0);
        s.N = pairs * divisor;
        ow_text_add(line, "%d %d %d %d %d %d %d rotary_dim_divisor=%d", s.b, s.S, s.R, s.H, s.P,
                    s.G, s.N, divisor);
    } else {
        ow_text_add(line, "%d %d %d %d %d %d", s.b, s.S, s.H, s.P, s.G, s.N);
    }
    ow_text_add(line, " Na=%d cu_seqlens=none", pairs);
    ow_text_add(line, " n=%d",
                s.b == 1 && one_in(2, source) ? add_cu_seqlens(line, s.S, source) : s.b);
    if (one_in(3, source))
        ow_text_add(line, " fuse_pregate_headwise_rms_norm=true outproj_norm_eps=0.1");
    return s;
}

static void add_final_states(ow_text *line, rng *source) {
    maybe(line, "final_angle_state=auto", source);
    maybe(line, "final_ssm_state=auto", source);
    maybe(line, "final_k_state=auto", source);
    maybe(line, "final_v_state=auto", source);
}

static void draw_siso(ow_text *line, rng *source) {
    draw_mamba3_inputs(line, false, source);
    add_final_states(line, source);
}

static void draw_siso_grad(ow_text *line, rng *source) {
    draw_mamba3_inputs(line, false, source);
}

static void draw_mimo(ow_text *line, rng *source) {
    draw_mamba3_inputs(line, true, source);
    add_final_states(line, source);
}

static void draw_mimo_grad(ow_text *line, rng *source) {
    const sizes s = draw_mamba3_inputs(line, true, source);
    if (one_in(2, source))
        ow_text_add(line, " MIMO_Out=auto out_grad=[%d,%d,%d,%d]", s.b, s.S, s.H, s.P);
    else
        ow_text_add(line, " MIMO_Out=none out_grad=[%d,%d,%d,%d,%d]", s.b, s.S, s.R, s.H, s.P);
}

TEST(mamba2_matches_the_reference) {
    check_against_reference("mamba_chunk_scan_combined", draw_mamba2, 120);
    check_against_reference("mamba_chunk_scan_combined_grad", draw_mamba2_grad, 120);
}

TEST(mamba3_siso_matches_the_reference) {
    check_against_reference("mamba3_siso_combined", draw_siso, 100);
    check_against_reference("mamba3_siso_combined_grad", draw_siso_grad, 100);
}

TEST(mamba3_mimo_matches_the_reference) {
    check_against_reference("mamba3_mimo", draw_mimo, 100);
    check_against_reference("mamba3_mimo_grad", draw_mimo_grad, 100);
}

/* ---- The steps ---- */

/* Returns the rows of the state. */
static int add_state_rows(ow_text *line, int b, rng *source) {
    ow_text_add(line, " state_batch_indices=none");
    if (one_in(2, source))
        return b;
    int rows[MOST_SEQUENCES];
    for (int i = 0; i < b; i++)
        rows[i] = one_in(4, source) ? -1 - i : b - i;
    add_indices(line, "state_batch_indices", rows, b, source);
    return b + 1;
}

static void draw_update(ow_text *line, rng *source) {
    const sizes s = draw_scan_sizes(source);
    const int n = add_state_rows(line, s.b, source), P = one_in(8, source) ? 40 * s.P : s.P;
    char heads[16] = "", groups[16] = "";
    if (!one_in(4, source)) {
        snprintf(heads, sizeof heads, "%d,", s.H);
        if (s.G != 1 || one_in(2, source))
            snprintf(groups, sizeof groups, "%d,", s.G);
    }
    ow_text_add(line, " state=[%d,%s%d,%d] x=[%d,%s%d]", n, heads, P, s.N, s.b, heads, P);
    ow_text_add(line, " A=[%s%d,%d] B=[%d,%s%d]", heads, P, s.N, s.b, groups, s.N);
    if (*heads && one_in(2, source))
        ow_text_add(line, " A=:[1,0,0]");
    ow_text_add(line, one_in(3, source) ? " D=none" : " D=[%s%d]", heads, P);
    ow_text_add(line, one_in(3, source) ? " dt_bias=none" : " dt_bias=[%s%d]", heads, P);
    maybe(line, "dt_softplus=true", source);
}

static void draw_step(ow_text *line, rng *source) {
    const sizes s = draw_scan_sizes(source);
    const int R = one_in(2, source) ? 0 : (int)rng_int(source, 1, 5), N = R ? s.N + s.N % 2 : s.N;
    ow_text_add(line, "%d %d %d %d Na=%d", s.b, s.H, s.P, N, (int)rng_int(source, 0, N / 2));
    const int n = add_state_rows(line, s.b, source);
    char ranks[16] = "";
    if (R)
        snprintf(ranks, sizeof ranks, "%d,", R);
    ow_text_add(line, R ? " R=%d MIMO_V=auto" : " MIMO_V=none MIMO_Z=none MIMO_Out=none", R);
    ow_text_add(line, " n=%d Q=[%d,%s%d,%d]", n, s.b, ranks, s.G, N);
    ow_text_add(line, " Q_bias=[%d,%s%d] k_state=[%d,%s%d,%d]", s.H, ranks, N, n, ranks, s.H, N);
    if (one_in(3, source))
        ow_text_add(line, " fuse_pregate_headwise_rms_norm=true outproj_norm_eps=0.1");
    maybe(line, "trap_after_sigmoid=true", source);
}

static void draw_rotation(ow_text *line, rng *source) {
    const sizes s = draw_scan_sizes(source);
    const int N = s.N + s.N % 2;
    ow_text_add(line, "%d %d %d %d %d", s.b, draw_size(source, 4), s.H, N,
                (int)rng_int(source, 0, N / 2));
    maybe(line, "conjugate=true", source);
    maybe(line, "rotate_pairwise=false", source);
}

TEST(the_steps_match_the_reference) {
    check_against_reference("selective_state_update", draw_update, 150);
    check_against_reference("mamba3_step", draw_step, 150);
    check_against_reference("mamba3_rotate", draw_rotation, 60);
}

/* ---- The norm ---- */

static void draw_norm(ow_text *line, rng *source) {
    const int groups = (int)rng_int(source, 1, 4),
              group = one_in(30, source) ? 0 : 7 + draw_size(source, 300);
    const int outer = draw_size(source, 4), rows = draw_size(source, 50);
    ow_text_add(line, "%dx%d %d group_size=%d eps=0.01", outer, rows, groups * group,
                one_in(3, source) ? 0 : group);
    maybe(line, "norm_before_gate=false", source);
    maybe(line, "activation=sigmoid", source);
}

TEST(the_norm_matches_the_reference) {
    check_against_reference("rmsnorm_gated", draw_norm, 60);
    check_against_reference("rmsnorm_gated_grad", draw_norm, 60);
}

/* ---- The ops on decays ---- */

TEST(the_decay_ops_match_the_reference) {
    check_against_reference("bwd_dadt_cumsum_fused", draw_cumsum, 120);
    check_against_reference("dacs_segsum", draw_segsum, 50);
    check_against_reference("bwd_segsum_dadt", draw_squares, 50);
    check_against_reference("bwd_dadt_fused", draw_squares, 50);
    check_against_reference("bwd_dtrap_ddt", draw_trap, 60);
}

/* ---- Memory ---- */

static size_t workspace_of(const char *op, int tokens, const char *rest) {
    char line[256];
    snprintf(line, sizeof line, "%s 1 %d %s threads=2", op, tokens, rest);
    const opw_plan plan = plan_of(line);
    return opw_plan_workspace_size(&plan);
}

TEST(the_forward_workspace_does_not_grow_with_the_sequence) {
    static const char *const problems[][2] = {{"mamba_chunk_scan_combined", "24 64 1 128"},
                                              {"mamba3_siso_combined", "24 64 1 128 Na=32"},
                                              {"mamba3_mimo", "4 24 64 1 128 Na=32"}};
    for (int i = 0; i < OW_COUNT(problems); i++)
        assert_int_equal(workspace_of(problems[i][0], 20480, problems[i][1]),
                         workspace_of(problems[i][0], 2048, problems[i][1]));
}

TEST(backward_keeps_less_than_a_state_for_each_chunk_and_head) {
    const size_t states = (size_t)20480 / 64 * 24 * 64 * 128 * sizeof(float);
    assert_true(workspace_of("mamba_chunk_scan_combined_grad", 20480, "24 64 1 128") <= states);
    assert_true(workspace_of("mamba3_siso_combined_grad", 20480, "24 64 1 128 Na=32") <= states);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mamba2_matches_the_reference),
        cmocka_unit_test(mamba3_siso_matches_the_reference),
        cmocka_unit_test(mamba3_mimo_matches_the_reference),
        cmocka_unit_test(the_steps_match_the_reference),
        cmocka_unit_test(the_norm_matches_the_reference),
        cmocka_unit_test(the_decay_ops_match_the_reference),
        cmocka_unit_test(the_forward_workspace_does_not_grow_with_the_sequence),
        cmocka_unit_test(backward_keeps_less_than_a_state_for_each_chunk_and_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
