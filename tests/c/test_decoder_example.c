/* examples/decoder.c against the ops' references, which take the whole sequence at once: with no
 * program, no cache, and no fused or packed weights. */
#include "harness/testing.h"

int example_main(int argc, char **argv);
#define main example_main
#include "../../examples/decoder.c" // NOLINT(bugprone-suspicious-include)
#undef main

enum { T = CAPACITY };

#define ARG(name, data, ...) opw_tensor_arg(name, TENSOR(data, OPW_FLOAT32, __VA_ARGS__))
#define REFERENCE(op, ...)                                                                         \
    assert_ok(                                                                                     \
        opw_call_reference(op, (opw_arg[]){__VA_ARGS__}, OW_COUNT(((opw_arg[]){__VA_ARGS__}))))

/* By n of the matrix's rows, from `first` on. */
static void project(float *x, const matrix *w, int64_t first, int64_t n, float *out) {
    static int8_t codes[INNER * WIDTH];
    static float scales[INNER];
    const int64_t k = w->in;
    float *rows = w->floats + first * k;
    if (!w->packed) {
        REFERENCE("linear", ARG("input", x, T, k), ARG("weight", rows, n, k),
                  ARG("out", out, T, n));
        return;
    }
    REFERENCE("quantize_per_token", ARG("x", rows, n, k), ARG("scale", scales, n),
              opw_tensor_arg("q", TENSOR(codes, OPW_INT8, n, k)));
    REFERENCE("quant_linear", ARG("x", x, T, k), ARG("b_scale", scales, n), ARG("out", out, T, n),
              opw_tensor_arg("b", with_strides(TENSOR(codes, OPW_INT8, k, n), DIMS(1, k))));
}

static void norm(float *x, float *gain, float *out) {
    REFERENCE("rmsnorm", ARG("input", x, T, WIDTH), ARG("weight", gain, WIDTH),
              ARG("out", out, T, WIDTH));
}

static void rotate(float *x, int64_t heads, model *m) {
    REFERENCE("rope", ARG("input", x, T, heads, D), ARG("cos", m->cos, T, D / 2),
              ARG("sin", m->sin, T, D / 2), ARG("out", x, T, heads, D));
}

static void add_projection(float *x, const matrix *w, float *residual) {
    static float branch[T * WIDTH];
    project(x, w, 0, WIDTH, branch);
    for (int i = 0; i < OW_COUNT(branch); i++)
        residual[i] += branch[i];
}

static void forward(model *m, int32_t *tokens, float *logits) {
    enum { KV = GROUPS * D };
    static float h[T * WIDTH], x[T * WIDTH], q[T * WIDTH], k[T * KV], v[T * KV];
    static float gate[T * INNER], up[T * INNER];
    REFERENCE("embedding", opw_tensor_arg("input", TENSOR(tokens, OPW_INT32, T)),
              ARG("weight", m->embeddings, VOCABULARY, WIDTH), ARG("out", h, T, WIDTH));
    for (layer *it = m->layers; it < m->layers + LAYERS; it++) {
        norm(h, it->attention_gain, x);
        project(x, &it->qkv, 0, WIDTH, q);
        project(x, &it->qkv, WIDTH, KV, k);
        project(x, &it->qkv, WIDTH + KV, KV, v);
        rotate(q, HEADS, m);
        rotate(k, GROUPS, m);
        REFERENCE("attention", ARG("q", q, 1, T, HEADS, D), ARG("k", k, 1, T, GROUPS, D),
                  ARG("v", v, 1, T, GROUPS, D), opw_bool_arg("causal", true),
                  ARG("out", x, 1, T, HEADS, D));
        add_projection(x, &it->o, h);
        norm(h, it->mlp_gain, x);
        project(x, &it->gate_up, 0, INNER, gate);
        project(x, &it->gate_up, INNER, INNER, up);
        REFERENCE("gated_activation", ARG("gate", gate, T, INNER), ARG("up", up, T, INNER),
                  ARG("out", gate, T, INNER));
        add_projection(gate, &it->down, h);
    }
    norm(h, m->final_gain, x);
    project(x, &m->head, 0, VOCABULARY, logits);
}

/* The logits have a deviation of about 1. */
static void check_generation(model *m, bool is_int8, double tolerance) {
    static float got[T][VOCABULARY], want[T][VOCABULARY];
    int32_t tokens[T] = {3, 14, 15, 92, 65};
    make_model(m, is_int8);
    generate(m, tokens, got);
    forward(m, tokens, (float *)want);
    for (int t = PROMPT; t < T; t++) {
        const float *exact = want[t - 1];
        float error = 0;
        for (int id = 0; id < VOCABULARY; id++) {
            assert_true(fabsf(got[t][id] - exact[id]) <= tolerance);
            error = fmaxf(error, fabsf(got[t][id] - exact[id]));
        }
        for (int id = 0; id < VOCABULARY; id++) /* only a tie within that error may go either way */
            assert_true(exact[id] <= exact[tokens[t]] + 2 * error);
    }
}

TEST(the_float_decoder_gives_the_references_logits_and_tokens) {
    static model m;
    check_generation(&m, false, 1e-4);
}

/* The last bit of an activation can change its code, which moves a logit by about 0.01. */
TEST(the_int8_decoder_gives_the_references_logits_and_tokens) {
    static model m;
    check_generation(&m, true, 0.1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_float_decoder_gives_the_references_logits_and_tokens),
        cmocka_unit_test(the_int8_decoder_gives_the_references_logits_and_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
