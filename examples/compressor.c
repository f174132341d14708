/* DeepSeek-V4's C4A compressor, forward and backward, each in two phases:
 * create tensors, plan, allocate the workspace, run, check, free. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <opwright/opwright.h>

enum { B = 2, S = 34, H = 1024, D = 512, COFF = 2, RATIO = 4, C = COFF * D };

static void check(opw_status status) {
    if (status != OPW_OK) {
        fprintf(stderr, "%s\n", opw_last_error());
        exit(1);
    }
}

/* ---- Tensors that own their shape and data, and are freed together ---- */

static struct {
    opw_shape shape;
    opw_tensor tensor;
} owned[24];
static int owned_count;

static size_t count_of(const opw_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++)
        count *= (size_t)tensor->shape[axis];
    return count;
}

/* If there is no memory, the op that gets the tensor says so. */
static const opw_tensor *create(opw_shape shape) {
    opw_tensor *tensor = &owned[owned_count].tensor;
    owned[owned_count].shape = shape;
    *tensor = opw_dense_tensor(NULL, shape.dtype, shape.ndim, owned[owned_count++].shape.dims);
    tensor->data = calloc(count_of(tensor), opw_dtype_size(shape.dtype));
    return tensor;
}

/* A bfloat16 is the upper half of a float. */
static float get(const opw_tensor *tensor, size_t i) {
    const size_t size = opw_dtype_size(tensor->dtype);
    float value = 0;
    memcpy((char *)&value + sizeof value - size, (const char *)tensor->data + i * size, size);
    return value;
}

static const opw_tensor *create_random(opw_shape shape, float scale) {
    static uint32_t state = 1;
    const opw_tensor *tensor = create(shape);
    const size_t size = opw_dtype_size(shape.dtype);
    for (size_t i = 0; tensor->data && i < count_of(tensor); i++) {
        state = state * 1664525 + 1013904223;
        const float value = scale * ((float)(state >> 8) * 0x1p-23f - 1);
        memcpy((char *)tensor->data + i * size, (const char *)&value + sizeof value - size, size);
    }
    return tensor;
}

static opw_exec workspace_for(const opw_plan *plan) {
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(plan);
    exec.workspace = malloc(exec.workspace_size);
    printf("%s, workspace %zu bytes\n", opw_plan_kernel(plan), exec.workspace_size);
    return exec;
}

/* Every element within 1% of the largest magnitude: a few roundings of bfloat16. */
static bool is_close(const char *name, const opw_tensor *got, const opw_tensor *want) {
    float largest = 0;
    size_t wrong = 0;
    for (size_t i = 0; i < count_of(want); i++)
        largest = fmaxf(largest, fabsf(get(want, i)));
    for (size_t i = 0; i < count_of(want); i++)
        wrong += !(fabsf(get(got, i) - get(want, i)) < 0.01f * largest);
    printf("  %-8s %zu of %zu elements differ from the reference\n", name, wrong, count_of(want));
    return wrong == 0;
}

/* ---- The two passes ---- */

static bool forward(opw_compressor_args *args) {
    opw_shape shapes[3];
    check(opw_compressor_infer(args, shapes, 3));
    args->cmp_kv = create(shapes[0]);
    args->softmax_score = create(shapes[1]); /* these two only because a backward pass follows */
    args->kv = create(shapes[2]);

    opw_plan *plan;
    check(opw_compressor_plan(args, &plan));
    const opw_exec exec = workspace_for(plan);
    check(opw_compressor_run(plan, args, &exec));
    free(exec.workspace);
    opw_plan_destroy(plan);

    opw_compressor_args slow = *args;
    slow.cmp_kv = create(shapes[0]);
    slow.softmax_score = slow.kv = slow.state_cache = NULL;
    check(opw_compressor_reference(&slow));
    return is_close("cmp_kv", args->cmp_kv, slow.cmp_kv);
}

static void create_gradients(opw_compressor_grad_args *args) {
    opw_shape shapes[4];
    check(opw_compressor_grad_infer(args, shapes, 4));
    args->d_x = create(shapes[0]);
    args->d_wkv = create(shapes[1]);
    args->d_wgate = create(shapes[2]);
    args->d_ape = create(shapes[3]);
}

static bool backward(const opw_compressor_args *saved) {
    opw_compressor_grad_args args = opw_compressor_grad_defaults();
    args.x = saved->x;
    args.wkv = saved->wkv;
    args.wgate = saved->wgate;
    args.softmax_score = saved->softmax_score;
    args.kv = saved->kv;
    args.cmp_ratio = saved->cmp_ratio;
    args.coff = saved->coff;
    args.d_cmp_kv = create_random((opw_shape){OPW_BFLOAT16, 3, {B, saved->cmp_kv->shape[1], D}}, 1);
    create_gradients(&args);

    opw_plan *plan;
    check(opw_compressor_grad_plan(&args, &plan));
    const opw_exec exec = workspace_for(plan);
    check(opw_compressor_grad_run(plan, &args, &exec));
    free(exec.workspace);
    opw_plan_destroy(plan);

    opw_compressor_grad_args slow = args;
    create_gradients(&slow);
    check(opw_compressor_grad_reference(&slow));
    return is_close("d_x", args.d_x, slow.d_x) && is_close("d_wkv", args.d_wkv, slow.d_wkv) &&
           is_close("d_wgate", args.d_wgate, slow.d_wgate) &&
           is_close("d_ape", args.d_ape, slow.d_ape);
}

int main(void) {
    int32_t blocks[B] = {1, 0};
    const int64_t sequences = B;
    const opw_tensor table = opw_dense_tensor(blocks, OPW_INT32, 1, &sequences);

    opw_compressor_args args = opw_compressor_defaults();
    args.x = create_random((opw_shape){OPW_BFLOAT16, 3, {B, S, H}}, 1);
    args.wkv = create_random((opw_shape){OPW_BFLOAT16, 2, {C, H}}, 0.05f);
    args.wgate = create_random((opw_shape){OPW_BFLOAT16, 2, {C, H}}, 0.05f);
    args.ape = create_random((opw_shape){OPW_FLOAT32, 2, {RATIO, C}}, 1);
    args.state_cache = create((opw_shape){OPW_FLOAT32, 3, {B, COFF * RATIO, 2 * C}});
    args.state_block_table = &table;
    args.cmp_ratio = RATIO;
    args.coff = COFF;
    args.cache_mode = 2; /* a ring for each sequence */

    const bool is_right = forward(&args) && backward(&args);
    while (owned_count > 0)
        free(owned[--owned_count].tensor.data);
    return !is_right;
}
