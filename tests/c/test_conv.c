#include "harness/differential.h"
#include "harness/testing.h"

enum { MOST_SEQUENCES = 5, MOST_VALUES = 64 };

static int draw_taps(rng *source) {
    return one_in(2, source)   ? 4
           : one_in(8, source) ? (int)rng_int(source, 60, 64)
                               : (int)rng_int(source, 1, 6);
}

static void draw_conv_grad(ow_text *line, rng *source) {
    const bool is_long = one_in(3, source);
    const int w = draw_taps(source), b = draw_size(source, 3);
    const int dim = draw_size(source, is_long ? 40 : 300),
              S = draw_size(source, is_long ? 600 : 40);
    ow_text_add(line, "%d %d %d %d past=%d", b, dim, S, w, w - 1);
    maybe(line, "activation=silu", source);
    maybe(line, "seq_idx=none", source);
}

static void draw_conv(ow_text *line, rng *source) {
    draw_conv_grad(line, source);
    maybe(line, "final_states=auto", source);
}

static void draw_conv_update(ow_text *line, rng *source) {
    const int w = draw_taps(source), b = draw_size(source, 3), dim = draw_size(source, 1100 / w);
    const bool has_pool = one_in(2, source);
    ow_text_add(line, "%d %d", b + has_pool, dim);
    ow_text_add(line, " %d %d b=%d", one_in(2, source) ? w : w - 1 + draw_size(source, 20), w, b);
    ow_text_add(line, one_in(2, source) ? " x=[%d,%d]" : " x=[%d,%d,%d]", b, dim,
                draw_size(source, one_in(8, source) ? 300 : 20));
    maybe(line, "activation=swish", source);
    maybe(line, "cache_seqlens=none", source);
    int rows[MOST_SEQUENCES];
    for (int i = 0; i < b; i++)
        rows[i] = one_in(4, source) ? -1 - i : b - i;
    if (has_pool)
        add_indices(line, "conv_state_indices", rows, b, source);
    else
        ow_text_add(line, " conv_state_indices=none");
}

static void draw_conv_states(ow_text *line, rng *source) {
    const int count = (int)rng_int(source, 0, MOST_SEQUENCES);
    int edges[MOST_SEQUENCES + 1] = {0};
    for (int i = 0; i < count; i++)
        edges[i + 1] = edges[i] + draw_size(source, 40);
    ow_text_add(line, "%d %d", edges[count], draw_size(source, 600));
    ow_text_add(line, " %d", one_in(2, source) ? 4 : draw_size(source, 40));
    add_indices(line, "cu_seqlens", edges, count + 1, source);
}

/* ---- The layouts of models, which have loops of their own ---- */

static int draw_channels(rng *source, int most) {
    return one_in(2, source) ? 32 * draw_size(source, most / 32) : draw_size(source, most);
}

/* Half of the time, gives dense channels to the tensors that are named. */
static void draw_layout(ow_text *line, const char *const names[3], int dim, int S, rng *source) {
    for (int i = one_in(2, source) ? 0 : 3; i < 3 && names[i]; i++)
        ow_text_add(line, " %s=:[%d,1,%d]", names[i], S * dim, dim);
}

static void draw_model(ow_text *line, const char *const names[3], rng *source) {
    static const int most[][2] = {{1200, 14}, {100, 100}, {33, 1300}}; /* channels and tokens */
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int b = (int)rng_int(source, 1, 2), dim = draw_channels(source, limit[0]),
              S = draw_size(source, limit[1]);
    ow_text_add(line, "%d %d %d 4 past=3", b, dim, S);
    draw_layout(line, names, dim, S, source);
    maybe(line, "activation=silu", source);
    if (b * S > MOST_VALUES || one_in(2, source)) {
        ow_text_add(line, " seq_idx=none");
        return;
    }
    ow_text_add(line, " seq_idx=[%d,%d]", b, S);
    for (int i = 0, id = 0; i < b * S; i++) {
        id = one_in(20, source) ? (int)rng_int(source, -1, 2) : id;
        add_value(line, id, i, b * S);
    }
}

static void draw_model_conv(ow_text *line, rng *source) {
    draw_model(line, (const char *const[3]){"x", "out"}, source);
    maybe(line, "final_states=auto", source);
}

static void draw_model_grad(ow_text *line, rng *source) {
    draw_model(line, (const char *const[3]){"x", "out_grad", "x_grad"}, source);
}

static void draw_model_update(ow_text *line, rng *source) {
    const int S = one_in(2, source) ? 1 : draw_size(source, 300),
              dim = draw_channels(source, S > 1 ? 70 : 1200);
    ow_text_add(line, "3 %d %d 4 b=2", dim, (int)rng_int(source, 3, 4));
    ow_text_add(line, " x=[2,%d,%d] cache_seqlens=none", dim, S);
    ow_text_add(line, " conv_state_indices=[2]{2,%d}", one_in(2, source) ? 0 : -1);
    draw_layout(line, (const char *const[3]){"x", "out"}, dim, S, source);
    maybe(line, "activation=silu", source);
    if (!one_in(3, source)) {
        static const char *const dtypes[] = {"float32", "bfloat16", "float16"};
        const char *dtype = dtypes[rng_int(source, 0, 2)];
        ow_text_add(line, " x=%s conv_state=%s weight=%s bias=%s", dtype, dtype, dtype, dtype);
    }
}

/* Three cases in four get other strides, so it takes many. */
TEST(the_layouts_of_models_match_the_reference) {
    check_against_reference("causal_conv1d_fn", draw_model_conv, 300);
    check_against_reference("causal_conv1d_fn_grad", draw_model_grad, 300);
    check_against_reference("causal_conv1d_update", draw_model_update, 300);
}

TEST(the_convolutions_match_the_reference) {
    check_against_reference("causal_conv1d_fn", draw_conv, 120);
    check_against_reference("causal_conv1d_fn_grad", draw_conv_grad, 120);
    check_against_reference("causal_conv1d_update", draw_conv_update, 120);
    check_against_reference("causal_conv1d_varlen_states", draw_conv_states, 40);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_convolutions_match_the_reference),
        cmocka_unit_test(the_layouts_of_models_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
