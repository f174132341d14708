/* A small Llama-style decoder with random weights. Its forward pass is recorded as a program, once
 * for the prompt and once for a single token, and the second is replayed for each new token.
 *
 *     cc examples/decoder.c -Iinclude -Lbuild/release -lopwright -lm -Wl,-rpath,build/release
 *     ./a.out [float]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <opwright/opwright.h>

enum { VOCABULARY = 256, WIDTH = 128, INNER = 384, LAYERS = 2, PROMPT = 5, CAPACITY = 24 };
enum { HEADS = 8, GROUPS = 2, D = WIDTH / HEADS, QKV = (HEADS + 2 * GROUPS) * D };

/* A tensor points to its shape. These live to the end of the block, which is enough for a call. */
#define LIST(...) ((const int64_t[]){__VA_ARGS__})
#define SHAPE(...) (int32_t)(sizeof LIST(__VA_ARGS__) / sizeof(int64_t)), LIST(__VA_ARGS__)
#define FLOATS(data, ...) opw_dense_tensor(data, OPW_FLOAT32, SHAPE(__VA_ARGS__))

static void check(opw_status status) {
    if (status != OPW_OK) {
        fprintf(stderr, "%s\n", opw_last_error());
        exit(1);
    }
}

/* ---- The weights ---- */

/* As floats [out, in], and in an int8 model also as packed codes with a scale for each output. */
typedef struct matrix {
    int64_t out, in, packed_size;
    float *floats, *scales;
    void *packed;
} matrix;

typedef struct layer {
    float attention_gain[WIDTH], mlp_gain[WIDTH];
    matrix qkv, o, gate_up, down;
    float keys[CAPACITY][GROUPS][D], values[CAPACITY][GROUPS][D];
} layer;

typedef struct model {
    float embeddings[VOCABULARY * WIDTH], cos[CAPACITY][D / 2], sin[CAPACITY][D / 2];
    layer layers[LAYERS];
    float final_gain[WIDTH];
    matrix head;
} model;

static uint32_t seed;

static void fill(float *values, int64_t count, float mean, float spread) {
    for (int64_t i = 0; i < count; i++) {
        seed = seed * 1664525 + 1013904223;
        values[i] = mean + spread * ((float)(seed >> 8) / (1 << 23) - 1);
    }
}

static void quantize(matrix *w) {
    check(opw_packed_size(w->in, w->out, &w->packed_size));
    w->packed = malloc((size_t)w->packed_size);
    w->scales = malloc((size_t)w->out * sizeof(float));
    const opw_tensor floats = FLOATS(w->floats, w->out, w->in), scales = FLOATS(w->scales, w->out);
    const opw_tensor packed = opw_dense_tensor(w->packed, OPW_UINT8, SHAPE(w->packed_size));
    const opw_tensor codes =
        opw_dense_tensor(malloc((size_t)(w->out * w->in)), OPW_INT8, SHAPE(w->out, w->in));
    opw_tensor transposed = opw_dense_tensor(codes.data, OPW_INT8, SHAPE(w->in, w->out));
    transposed.strides = LIST(1, w->in);

    opw_quantize_per_token_args rows = opw_quantize_per_token_defaults();
    rows.x = &floats, rows.q = &codes, rows.scale = &scales;
    check(opw_quantize_per_token(&rows));
    opw_pack_args pack = opw_pack_defaults();
    pack.b = &transposed, pack.packed = &packed;
    check(opw_pack(&pack));
    free(codes.data);
}

static matrix make_matrix(int64_t out, int64_t in, bool is_int8) {
    matrix w = {out, in, .floats = malloc((size_t)(out * in) * sizeof(float))};
    fill(w.floats, out * in, 0, 2 / sqrtf((float)in));
    if (is_int8)
        quantize(&w);
    return w;
}

/* It stays to the end of the process. */
static void make_model(model *m, bool is_int8) {
    seed = 1;
    fill(m->embeddings, (int64_t)VOCABULARY * WIDTH, 0, 1);
    for (layer *it = m->layers; it < m->layers + LAYERS; it++) {
        fill(it->attention_gain, WIDTH, 1, 0.5f);
        fill(it->mlp_gain, WIDTH, 1, 0.5f);
        it->qkv = make_matrix(QKV, WIDTH, is_int8);
        it->o = make_matrix(WIDTH, WIDTH, is_int8);
        it->gate_up = make_matrix(2 * (int64_t)INNER, WIDTH, is_int8);
        it->down = make_matrix(WIDTH, INNER, is_int8);
    }
    fill(m->final_gain, WIDTH, 1, 0.5f);
    m->head = make_matrix(VOCABULARY, WIDTH, is_int8);
    for (int position = 0; position < CAPACITY; position++)
        for (int pair = 0; pair < D / 2; pair++) {
            const double angle = position * pow(10000, -2.0 * pair / D);
            m->cos[position][pair] = (float)cos(angle);
            m->sin[position][pair] = (float)sin(angle);
        }
}

/* ---- Recording the forward pass ---- */

/* The tensors that each run is given. LENGTH counts the cached tokens and the new ones. */
enum { IDS, POSITIONS, LENGTH, LOGITS, SLOTS };

static opw_tensor new_tensor(opw_program *p, opw_dtype dtype, int32_t ndim, const int64_t *shape) {
    opw_tensor tensor;
    check(opw_program_tensor(p, dtype, ndim, shape, &tensor));
    return tensor;
}

/* The part of a float tensor that starts at element `first`. */
static opw_tensor view(opw_tensor tensor, int64_t first, int32_t ndim, const int64_t *shape,
                       const int64_t *strides) {
    tensor.byte_offset += (uint64_t)first * sizeof(float);
    tensor.ndim = ndim, tensor.shape = shape, tensor.strides = strides;
    return tensor;
}

static void linear(opw_program *p, opw_tensor x, const matrix *w, opw_tensor out) {
    if (w->packed) {
        const opw_tensor packed = opw_dense_tensor(w->packed, OPW_UINT8, SHAPE(w->packed_size));
        const opw_tensor scales = FLOATS(w->scales, w->out);
        opw_quant_linear_args args = opw_quant_linear_defaults();
        args.x = &x, args.b = &packed, args.b_scale = &scales, args.out = &out;
        check(opw_quant_linear_record(p, &args));
    } else {
        const opw_tensor weight = FLOATS(w->floats, w->out, w->in);
        opw_linear_args args = opw_linear_defaults();
        args.input = &x, args.weight = &weight, args.out = &out;
        check(opw_linear_record(p, &args));
    }
}

/* residual += x, and then x = rmsnorm(residual). */
static void add_and_norm(opw_program *p, opw_tensor x, opw_tensor residual, float *gain) {
    const opw_tensor weight = FLOATS(gain, WIDTH);
    opw_rmsnorm_args args = opw_rmsnorm_defaults();
    args.input = args.out = &x, args.residual = args.sum = &residual, args.weight = &weight;
    check(opw_rmsnorm_record(p, &args));
}

/* One product gives q, k and v side by side, so one call rotates both q and k. */
static void attend(opw_program *p, opw_tensor x, model *m, layer *it, const opw_tensor *slots) {
    const int64_t n = x.shape[1], *strides = LIST(n * QKV, QKV, D, 1);
    const opw_tensor qkv = new_tensor(p, OPW_FLOAT32, SHAPE(1, n, QKV));
    const opw_tensor q_and_k = view(qkv, 0, SHAPE(1, n, HEADS + GROUPS, D), strides);
    const opw_tensor q = view(qkv, 0, SHAPE(1, n, HEADS, D), strides);
    const opw_tensor k = view(qkv, WIDTH, SHAPE(1, n, GROUPS, D), strides);
    const opw_tensor v = view(qkv, WIDTH + GROUPS * D, SHAPE(1, n, GROUPS, D), strides);
    linear(p, x, &it->qkv, qkv);

    const opw_tensor cosines = FLOATS(m->cos, CAPACITY, D / 2);
    const opw_tensor sines = FLOATS(m->sin, CAPACITY, D / 2);
    opw_rope_args rope = opw_rope_defaults();
    rope.input = rope.out = &q_and_k, rope.cos = &cosines, rope.sin = &sines;
    rope.position_ids = &slots[POSITIONS];
    check(opw_rope_record(p, &rope));

    const opw_tensor keys = FLOATS(it->keys, 1, CAPACITY, GROUPS, D);
    const opw_tensor values = FLOATS(it->values, 1, CAPACITY, GROUPS, D);
    opw_kv_cache_update_args update = opw_kv_cache_update_defaults();
    update.k_cache = &keys, update.v_cache = &values, update.k = &k, update.v = &v;
    update.seqused_k = &slots[LENGTH];
    check(opw_kv_cache_update_record(p, &update));

    const opw_tensor heads = new_tensor(p, OPW_FLOAT32, SHAPE(1, n, HEADS, D));
    opw_attention_args attention = opw_attention_defaults();
    attention.q = &q, attention.k = &keys, attention.v = &values, attention.out = &heads;
    attention.seqused_k = &slots[LENGTH], attention.causal = true;
    check(opw_attention_record(p, &attention));
    linear(p, view(heads, 0, SHAPE(1, n, WIDTH), NULL), &it->o, x);
}

static void feed_forward(opw_program *p, opw_tensor x, const layer *it) {
    const int64_t n = x.shape[1], both = it->gate_up.out, *strides = LIST(n * both, both, 1);
    const opw_tensor gate_up = new_tensor(p, OPW_FLOAT32, SHAPE(1, n, both));
    const opw_tensor gate = view(gate_up, 0, SHAPE(1, n, INNER), strides);
    const opw_tensor up = view(gate_up, INNER, SHAPE(1, n, INNER), strides);
    linear(p, x, &it->gate_up, gate_up);
    opw_gated_activation_args swiglu = opw_gated_activation_defaults();
    swiglu.gate = swiglu.out = &gate, swiglu.up = &up;
    check(opw_gated_activation_record(p, &swiglu));
    linear(p, gate, &it->down, x);
}

/* From n new tokens to the logits after the last of them. The length is data, so one program serves
 * every position. */
static opw_program *record(model *m, int64_t n) {
    opw_program *p;
    check(opw_program_create(0, &p));
    const opw_tensor slots[SLOTS] = {
        [IDS] = new_tensor(p, OPW_INT32, SHAPE(1, n)),
        [POSITIONS] = new_tensor(p, OPW_INT32, SHAPE(1, n)),
        [LENGTH] = new_tensor(p, OPW_INT32, SHAPE(1)),
        [LOGITS] = new_tensor(p, OPW_FLOAT32, SHAPE(VOCABULARY)),
    };
    const opw_tensor residual = new_tensor(p, OPW_FLOAT32, SHAPE(1, n, WIDTH));
    const opw_tensor x = new_tensor(p, OPW_FLOAT32, SHAPE(1, n, WIDTH));

    const opw_tensor table = FLOATS(m->embeddings, VOCABULARY, WIDTH);
    opw_embedding_args embedding = opw_embedding_defaults();
    embedding.input = &slots[IDS], embedding.weight = &table, embedding.out = &residual;
    check(opw_embedding_record(p, &embedding));
    const opw_tensor gain = FLOATS(m->layers[0].attention_gain, WIDTH);
    opw_rmsnorm_args first_norm = opw_rmsnorm_defaults();
    first_norm.input = &residual, first_norm.weight = &gain, first_norm.out = &x;
    check(opw_rmsnorm_record(p, &first_norm));

    for (layer *it = m->layers, *last = it + LAYERS - 1; it <= last; it++) {
        attend(p, x, m, it, slots);
        add_and_norm(p, x, residual, it->mlp_gain);
        feed_forward(p, x, it);
        add_and_norm(p, x, residual, it < last ? it[1].attention_gain : m->final_gain);
    }
    linear(p, view(x, (n - 1) * WIDTH, SHAPE(WIDTH), NULL), &m->head, slots[LOGITS]);
    check(opw_program_finish(p, slots, SLOTS));
    return p;
}

/* ---- Generating ---- */

static int32_t likeliest(const float *logits) {
    int32_t best = 0;
    for (int32_t id = 1; id < VOCABULARY; id++)
        best = logits[id] > logits[best] ? id : best;
    return best;
}

/* Continues the first PROMPT tokens. logits[t] are those from which token t was chosen. */
static void generate(model *m, int32_t tokens[CAPACITY], float logits[CAPACITY][VOCABULARY]) {
    opw_program *prompt = record(m, PROMPT), *step = record(m, 1);
    const size_t sizes[] = {opw_program_workspace_size(prompt), opw_program_workspace_size(step)};
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = sizes[0] > sizes[1] ? sizes[0] : sizes[1];
    exec.workspace = malloc(exec.workspace_size);

    int32_t positions[CAPACITY];
    for (int32_t t = 0; t < CAPACITY; t++)
        positions[t] = t;
    for (int32_t cached = 0, length = PROMPT; length < CAPACITY; cached = length++) {
        const opw_tensor slots[SLOTS] = {
            [IDS] = opw_dense_tensor(tokens + cached, OPW_INT32, SHAPE(1, length - cached)),
            [POSITIONS] =
                opw_dense_tensor(positions + cached, OPW_INT32, SHAPE(1, length - cached)),
            [LENGTH] = opw_dense_tensor(&length, OPW_INT32, SHAPE(1)),
            [LOGITS] = FLOATS(logits[length], VOCABULARY),
        };
        check(opw_program_run(cached ? step : prompt, slots, SLOTS, &exec));
        tokens[length] = likeliest(logits[length]);
    }

    free(exec.workspace);
    opw_program_destroy(prompt);
    opw_program_destroy(step);
}

int main(int argc, char **argv) {
    static model m;
    static float logits[CAPACITY][VOCABULARY];
    int32_t tokens[CAPACITY] = {3, 14, 15, 92, 65};
    make_model(&m, argc < 2 || strcmp(argv[1], "float") != 0);
    generate(&m, tokens, logits);
    for (int t = 0; t < CAPACITY; t++)
        printf("%d%c", tokens[t], t + 1 < CAPACITY ? ' ' : '\n');
    return 0;
}
