#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_SEQUENCES = 8 };

typedef struct sizes {
    int b, T, H, HV, K, V, n;
    bool is_v_first;
} sizes;

/* A third of the cases have the sizes that the step takes. */
static sizes draw_sequences(ow_text *line, rng *source) {
    static const int most[][3] = {{200, 12, 12}, {40, 140, 20}, {40, 20, 140}, {70, 40, 40}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const bool is_step = one_in(3, source);
    sizes s = {.b = one_in(2, source) ? 1 : draw_size(source, 3)};
    s.T = is_step ? (s.b == 1 ? (int)rng_int(source, 1, 3) : 1) : draw_size(source, limit[0]);
    s.H = one_in(30, source) ? 0 : (int)rng_int(source, 1, 2);
    s.HV = s.H * (int)rng_int(source, 1, 3);
    s.K = is_step ? 16 * (int)rng_int(source, 1, 4) : draw_size(source, limit[1]);
    s.V = is_step ? 16 * (int)rng_int(source, 1, 4) : draw_size(source, limit[2]);
    ow_text_add(line, "%d %d %d %d %d %d cu_seqlens=none", s.b, s.T, s.H, s.HV, s.K, s.V);
    s.n = s.b == 1 && one_in(2, source) ? add_cu_seqlens(line, s.T, source) : s.b;
    s.is_v_first = maybe(line, "state_v_first=true", source);
    maybe(line, "use_qk_l2norm_in_kernel=true", source);
    maybe(line, "scale=0.7", source);
    if (maybe(line, "use_beta_sigmoid_in_kernel=true", source))
        maybe(line, "allow_neg_eigval=true", source);
    return s;
}

static void add_states(ow_text *line, const char *name, int rows, sizes s) {
    ow_text_add(line, " %s=[%d,%d,%d,%d]", name, rows, s.HV, s.is_v_first ? s.V : s.K,
                s.is_v_first ? s.K : s.V);
}

static void maybe_add_states(ow_text *line, const char *name, sizes s, rng *source) {
    if (one_in(4, source))
        ow_text_add(line, " %s=none", name);
    else
        add_states(line, name, s.n, s);
}

static void add_gate(ow_text *line, sizes s, bool is_per_key, rng *source) {
    maybe(line, "use_gate_in_kernel=true A_log=auto", source);
    if (one_in(3, source))
        ow_text_add(line, " dt_bias=none");
    else if (is_per_key && one_in(2, source))
        ow_text_add(line, " dt_bias=[%d,%d]", s.HV, s.K);
    else
        ow_text_add(line, " dt_bias=[%d]", is_per_key ? s.HV * s.K : s.HV);
    if (is_per_key)
        maybe(line, "lower_bound=-5", source);
}

static sizes draw_inputs(ow_text *line, bool is_per_key, rng *source) {
    const sizes s = draw_sequences(line, source);
    add_gate(line, s, is_per_key, source);
    maybe_add_states(line, "initial_state", s, source);
    return s;
}

static void draw_gated(ow_text *line, rng *source) {
    draw_inputs(line, false, source);
    ow_text_add(line, " cu_seqlens_cpu=none");
    maybe(line, "final_state=auto", source);
}

static void draw_recurrent_kda(ow_text *line, rng *source) {
    draw_inputs(line, true, source);
    maybe(line, "final_state=auto", source);
}

static void draw_kda(ow_text *line, rng *source) {
    draw_recurrent_kda(line, source);
    ow_text_add(line, " cu_seqlens_cpu=none");
}

static void draw_gated_grad(ow_text *line, rng *source) {
    maybe_add_states(line, "final_state_grad", draw_inputs(line, false, source), source);
}

static void draw_kda_grad(ow_text *line, rng *source) {
    maybe_add_states(line, "final_state_grad", draw_inputs(line, true, source), source);
}

static void draw_recurrent(ow_text *line, rng *source) {
    const sizes s = draw_inputs(line, false, source);
    ow_text_add(line, one_in(4, source) ? " g=none use_gate_in_kernel=false" : " g=auto");
    ow_text_add(line,
                one_in(4, source)   ? " beta=none"
                : one_in(2, source) ? " beta=[%d,%d,%d]"
                                    : " beta=[%d,%d,%d,%d]",
                s.b, s.T, s.HV, s.V);
    maybe(line, "final_state=auto", source);
}

static void draw_update(ow_text *line, rng *source) {
    const sizes s = draw_sequences(line, source);
    const bool is_per_key = one_in(2, source), has_indices = one_in(2, source);
    add_gate(line, s, is_per_key, source);
    ow_text_add(line, is_per_key ? " g=[%d,%d,%d,%d]" : " g=[%d,%d,%d]", s.b, s.T, s.HV, s.K);
    add_states(line, "state", s.n + 2 * has_indices, s);
    ow_text_add(line, " state_batch_indices=none");
    if (has_indices) {
        int rows[MOST_SEQUENCES];
        assert_true(s.n <= MOST_SEQUENCES);
        for (int i = 0; i < s.n; i++)
            rows[i] = one_in(4, source) ? -1 : s.n - i;
        add_indices(line, "state_batch_indices", rows, s.n, source);
    }
}

TEST(the_gated_delta_rule_matches_the_reference) {
    check_against_reference("chunk_gated_delta_rule", draw_gated, 80);
    check_against_reference("chunk_gated_delta_rule_grad", draw_gated_grad, 100);
    check_against_reference("fused_recurrent_gated_delta_rule", draw_recurrent, 80);
}

TEST(kda_matches_the_reference) {
    check_against_reference("chunk_kda", draw_kda, 80);
    check_against_reference("chunk_kda_grad", draw_kda_grad, 100);
    check_against_reference("fused_recurrent_kda", draw_recurrent_kda, 40);
}

TEST(the_update_matches_the_reference) {
    check_against_reference("delta_rule_update", draw_update, 200);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_gated_delta_rule_matches_the_reference),
        cmocka_unit_test(kda_matches_the_reference),
        cmocka_unit_test(the_update_matches_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
