/* A linear layer in int8: quantize and pack the weights once, plan once, run for each batch.
 *
 *     cc examples/quant_linear.c -Iinclude -Lbuild/release -lopwright -lm -Wl,-rpath,build/release
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <opwright/opwright.h>

enum { TOKENS = 8, IN = 256, OUT = 96, BATCHES = 3 };

static float weight[OUT][IN], weight_scale[OUT], x[TOKENS][IN], y[TOKENS][OUT];
static int8_t weight_codes[OUT][IN];

static void check(opw_status status) {
    if (status != OPW_OK) {
        fprintf(stderr, "%s\n", opw_last_error());
        exit(1);
    }
}

static void fill(float *values, int count, int seed) {
    for (int i = 0; i < count; i++)
        values[i] = sinf((float)(i * i % 1009 + seed));
}

/* The largest distance from the same layer in floats. */
static float largest_error(void) {
    float largest = 0;
    for (int t = 0; t < TOKENS; t++)
        for (int j = 0; j < OUT; j++) {
            float exact = 0;
            for (int k = 0; k < IN; k++)
                exact += x[t][k] * weight[j][k];
            const float error = fabsf(y[t][j] - exact);
            largest = error <= largest ? largest : error;
        }
    return largest;
}

int main(void) {
    fill(&weight[0][0], OUT * IN, 0);

    /* A scale per row of the weight is a scale per output channel. One call does it. */
    const int64_t weight_shape[] = {OUT, IN}, channels[] = {OUT};
    const opw_tensor floats = opw_dense_tensor(weight, OPW_FLOAT32, 2, weight_shape);
    const opw_tensor codes = opw_dense_tensor(weight_codes, OPW_INT8, 2, weight_shape);
    const opw_tensor scales = opw_dense_tensor(weight_scale, OPW_FLOAT32, 1, channels);
    opw_quantize_per_token_args quantize = opw_quantize_per_token_defaults();
    quantize.x = &floats;
    quantize.q = &codes;
    quantize.scale = &scales;
    check(opw_quantize_per_token(&quantize));

    /* The ops want B as [k, n]. Strides give that view of the codes without a copy. */
    const int64_t b_shape[] = {IN, OUT}, b_strides[] = {1, IN};
    opw_tensor b = opw_dense_tensor(weight_codes, OPW_INT8, 2, b_shape);
    b.strides = b_strides;

    int64_t packed_size;
    check(opw_packed_size(IN, OUT, &packed_size));
    const opw_tensor packed =
        opw_dense_tensor(malloc((size_t)packed_size), OPW_UINT8, 1, &packed_size);
    opw_pack_args pack = opw_pack_defaults();
    pack.b = &b;
    pack.packed = &packed;
    check(opw_pack(&pack));

    /* Planning checks the arguments and chooses the kernel. Runs then allocate nothing. */
    const int64_t x_shape[] = {TOKENS, IN}, y_shape[] = {TOKENS, OUT};
    const opw_tensor input = opw_dense_tensor(x, OPW_FLOAT32, 2, x_shape);
    const opw_tensor output = opw_dense_tensor(y, OPW_FLOAT32, 2, y_shape);
    opw_quant_linear_args linear = opw_quant_linear_defaults();
    linear.x = &input;
    linear.b = &packed;
    linear.b_scale = &scales;
    linear.out = &output;
    opw_plan *plan;
    check(opw_quant_linear_plan(&linear, &plan));
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(plan);
    exec.workspace = malloc(exec.workspace_size);

    int wrong = 0;
    for (int batch = 1; batch <= BATCHES; batch++) {
        fill(&x[0][0], TOKENS * IN, batch);
        check(opw_quant_linear_run(plan, &linear, &exec));
        printf("batch %d on %s: within %.3f of float32\n", batch, opw_plan_kernel(plan),
               largest_error());
        wrong += !(largest_error() < 0.5f);
    }

    free(exec.workspace);
    opw_plan_destroy(plan);
    free(packed.data);
    return wrong != 0;
}
