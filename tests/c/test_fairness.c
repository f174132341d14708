/* At model sizes, 16 and 64 threads each get a fair share of every parallel step. The tasks of a
 * step are of about one size; test_moe.c covers experts with unequal loads. */
#include <sys/mman.h>

#include "harness/testing.h"
#include "machine/crew.h"
#include "ops/attention/dense/kernel.h"
#include "problem/instance.h"

/* The busiest thread may have this multiple of an even share. */
static const double FAIR = 1.5;

typedef struct model_size {
    const char *line;
    /* A bit for each step that only routes, activates or adds up a little. With `routes` these
     * run, since later steps depend on them. */
    unsigned minor_steps;
    bool routes;
    int fewest_threads; /* that must share the work; 0 for all */
} model_size;

typedef struct survey {
    model_size size;
    int steps, major_steps, unfair_steps;
} survey;

static survey seen;

/* The tasks and threads of the op that a program is at. */
static int64_t replayed_tasks, replayed_threads;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_ow_parallel(const ow_team *team, int64_t tasks, ow_work *work, const void *job);
void __wrap_ow_parallel(const ow_team *team, int64_t tasks, ow_work *work, const void *job);
void __wrap_ow_parallel(const ow_team *team, int64_t tasks, ow_work *work, const void *job) {
    if (!team->pool_size) { /* the crew of one that replays a program below */
        __real_ow_parallel(team, tasks, work, job);
        return;
    }
    replayed_tasks = tasks;
    replayed_threads = team->threads;
    if (!seen.size.line) /* packing the weights, or in a program */
        return;
    if (seen.size.minor_steps >> seen.steps++ & 1) {
        ow_team alone = *team;
        alone.threads = 1;
        if (seen.size.routes)
            __real_ow_parallel(&alone, tasks, work, job);
        return;
    }
    const int fewest = seen.size.fewest_threads;
    const int64_t owed = fewest ? ow_min(fewest, team->pool_size) : team->pool_size;
    seen.major_steps++;
    if ((double)ow_ceil_div(tasks, team->threads) > FAIR * (double)tasks / (double)owed) {
        seen.unfair_steps++;
        print_error("%s: in step %d, %d of %d threads share %d tasks\n", seen.size.line,
                    seen.steps - 1, team->threads, team->pool_size, (int)tasks);
    }
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* Zeros that take no memory. */
static char *allocate(size_t bytes) {
    char *pages = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static void release(char *pages, size_t bytes) {
    munmap(pages, bytes + 1);
}

static void leave(char *memory, int64_t count, opw_dtype dtype, const ow_param *param, rng *from) {
    (void)memory, (void)count, (void)dtype, (void)param, (void)from;
}

static bool is_fair_on(model_size size, int threads) {
    problem parsed;
    instance made;
    assert_ok(problem_parse(&parsed, size.line));
    assert_ok(instance_create(&made, &parsed, &(recipe){1, allocate, release, leave}, false));
    made.args.threads = threads;
    opw_plan plan;
    assert_ok(ow_call_init(&plan.call, &made.args));
    seen = (survey){.size = size};
    assert_ok(ow_plan_execute(&plan, &made.args));
    seen.size.line = NULL;
    instance_destroy(&made);
    return seen.major_steps > 0 && seen.unfair_steps == 0;
}

static void check(const model_size *sizes, int count) {
    int unfair = 0;
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (ow_uarch uarch = 0; uarch < OW_UARCH_COUNT; uarch++) {
            ow_cpu_pretend(&(ow_cpu){tier->isa, 32 << 10, 1 << 20, .uarch = uarch});
            for (int i = 0; tier->isa != OW_ISA_PORTABLE && i < count; i++)
                unfair += !is_fair_on(sizes[i], 16) + !is_fair_on(sizes[i], 64);
        }
    assert_int_equal(unfair, 0);
}

TEST(int8_products) {
    static const int layers[][2] = {{4096, 4096}, {14336, 4096}, {4096, 14336}, {3584, 3584},
                                    {5120, 5120}, {1536, 8960},  {11008, 2048}};
    static const int rows[] = {1, 4, 16, 100, 2048};
    static const char *const layouts[] = {"1 b=packed", "1"};
    for (int i = 0; i < OW_COUNT(layers) * OW_COUNT(rows) * OW_COUNT(layouts); i++) {
        const int *layer = layers[i % OW_COUNT(layers)], rest = i / OW_COUNT(layers);
        char line[128];
        snprintf(line, sizeof line, "quant_linear %d %d %d %s", rows[rest % OW_COUNT(rows)],
                 layer[0], layer[1], layouts[rest / OW_COUNT(rows)]);
        check(&(model_size){.line = line}, 1);
    }
}

/* The tools draw and pack these weights, so the layers are few. */
TEST(low_bit_products) {
    static const model_size sizes[] = {
        {.line = "group_linear 1 4096 4096 packed=u4-g128-bfloat16"},
        {.line = "group_linear 4 3584 3584 packed=u4-g128-bfloat16"},
        {.line = "group_linear 1 1536 8960 packed=u4-g128-bfloat16"},
        {.line = "group_linear 16 5120 1024 packed=u4-g128-bfloat16"},
        {.line = "group_linear 100 3584 1024 packed=u8-g128-bfloat16"},
        {.line = "group_linear 2048 1536 1024 packed=u4-g128-bfloat16"},
        {.line = "group_linear_grad 512 512 2048 packed=u4-g128-bfloat16"},
        {.line = "quantize_groups 2048 2048"},
    };
    check(sizes, OW_COUNT(sizes));
}

#define RING "coff=2 cache_mode=2 state_cache=[2,8,2048] state_block_table={1} start_pos={7}"

TEST(attention) {
    static const model_size sizes[] = {
        {.line = "attention 1 2048 2048 14 2 64 64 Bk=1"},
        {.line = "attention 1 1 8192 32 8 128 128 Bk=1"},
        {.line = "kv_cache_update 1 2048 2048 8 128 128 Bk=1 seqused_k={2048}"},
        {.line = "attention_grad 1 2048 2048 32 8 128 128 Bk=1"},
    };
    check(sizes, OW_COUNT(sizes));
}

#define CHOSEN "64 512 n=2048 topk=512 cmp_kv=auto cmp_sparse_indices=auto"

TEST(sparse_attention) {
    static const model_size sizes[] = {
        {.line = "sparse_flash_mla 1 512 639 " CHOSEN},
        {.line = "sparse_flash_mla 1 1 128 " CHOSEN, .fewest_threads = 14},
        {.line = "sparse_flash_mla_grad 1 256 8192 " CHOSEN},
    };
    check(sizes, OW_COUNT(sizes));
}

TEST(the_indexer) {
    static const model_size sizes[] = {
        {.line = "lightning_indexer 1 1 8192 64 128 topk=512 cmp_ratio=4"},
        {.line = "lightning_indexer 1 512 2176 64 128 topk=512 cmp_ratio=4"},
        {.line = "lightning_indexer_target 1 512 2176 64 512 512"},
        {.line = "lightning_indexer_loss_grad 1 256 8192 64 128 512"},
    };
    check(sizes, OW_COUNT(sizes));
}

TEST(the_compressor) {
    static const model_size sizes[] = {
        {.line = "compressor 1024 4096 x=[1,1,4096] " RING},
        {.line = "compressor 1024 4096 x=[1,2048,4096] coff=2"},
        {.line = "compressor 256 7168 x=[1,2048,7168] coff=2"},
        {.line = "compressor 512 4096 x=[1,2048,4096] cmp_ratio=128"},
        {.line = "compressor_grad 256 4096 x=[1,2048,4096] coff=2 d_cmp_kv=[1,512,128] "
                 "softmax_score=[1,512,8,128] kv=[1,512,8,128]"},
    };
    check(sizes, OW_COUNT(sizes));
}

TEST(the_rest_of_deepseek_v4) {
    static const model_size sizes[] = {
        {.line = "block_diagonal_linear 1 8 1024 4096"},
        {.line = "block_diagonal_linear 512 8 1024 4096"},
        {.line = "block_diagonal_linear_grad 512 8 1024 4096"},
        {.line = "mhc_pre_sinkhorn 2048 4 4096 24 16384"},
        {.line = "mhc_pre_sinkhorn_grad 2048 4 4096 24 16384"},
        {.line = "mhc_head 2048 4 4096 16384"},
        {.line = "mhc_head_grad 2048 4 4096 16384"},
        {.line = "mhc_post 512 4 4096"},
        {.line = "mhc_post_grad 512 4 4096"},
    };
    check(sizes, OW_COUNT(sizes));
}

TEST(one_sequence_of_mamba) {
    enum { ANGLES = 4 }; /* scan, gather, sum the angles */
    enum { SHARES = 2 }; /* scan, add the shares */
    static const model_size sizes[] = {
        {.line = "mamba_chunk_scan_combined 1 2048 24 64 1 128"},
        {.line = "mamba_chunk_scan_combined 1 2048 80 64 1 128"},
        {.line = "mamba3_siso_combined 1 2048 32 64 1 128 Na=32"},
        {.line = "mamba3_mimo 1 2048 4 32 64 1 128 Na=32"},
        {.line = "mamba_chunk_scan_combined_grad 1 4096 64 64 1 128"},
        {.line = "mamba_chunk_scan_combined_grad 1 4096 24 64 1 128"},
        {.line = "mamba_chunk_scan_combined_grad 1 4096 80 64 1 128"},
        {.line = "mamba3_siso_combined_grad 1 4096 24 64 1 128 Na=32", .minor_steps = ANGLES},
        {.line = "mamba3_siso_combined_grad 1 4096 48 64 1 128 Na=32", .minor_steps = ANGLES},
        {.line = "mamba3_mimo_grad 1 2048 4 16 64 1 128 Na=32 out_grad=[1,2048,4,16,64]",
         .minor_steps = ANGLES},
        {.line = "selective_scan_fn 1 1536 2048 16 B=[1,16,2048] C=[1,16,2048]"},
        {.line = "selective_scan_fn 1 8192 2048 16 B=[1,16,2048] C=[1,16,2048]"},
        {.line = "selective_scan_fn_grad 1 1536 2048 16 B=[1,16,2048] C=[1,16,2048]",
         .minor_steps = SHARES},
        {.line = "selective_scan_fn_grad 1 5120 2048 16 B=[1,16,2048] C=[1,16,2048]",
         .minor_steps = SHARES},
        {.line = "selective_state_update state=[4,128,64,128] x=[4,128,64] A=[128,64,128]:[1,0,0] "
                 "B=[4,8,128]"},
        {.line = "causal_conv1d_fn 1 5376 2048 4 x=:[1,1,5376] out=:[1,1,5376]"},
        {.line = "causal_conv1d_fn 1 5376 2048 4"},
        {.line = "causal_conv1d_fn_grad 1 5376 2048 4 x=:[1,1,5376] out_grad=:[1,1,5376] "
                 "x_grad=:[1,1,5376]"},
        {.line = "causal_conv1d_update 1 8192 4 4 x=[1,8192,512]:[1,1,8192] out=:[1,1,8192]"},
        {.line = "rmsnorm_gated 2048 5120 z=auto"},
        {.line = "rmsnorm_gated_grad 2048 5120 z=auto"},
        {.line =
             "mamba3_step 4 64 64 128 n=4 Na=32 Q=[4,1,128] Q_bias=[64,128] k_state=[4,64,128]"},
        {.line = "mamba3_rotate 64 4 64 128 32"},
        {.line = "bwd_dadt_cumsum_fused 1 128 8192 64"},
    };
    check(sizes, OW_COUNT(sizes));
}

/* Backward, a value head is not divided. */
TEST(one_sequence_of_the_delta_rule) {
    static const model_size sizes[] = {
        {.line = "chunk_gated_delta_rule 1 2048 16 32 128 128"},
        {.line = "chunk_gated_delta_rule 1 2048 16 16 128 128"},
        {.line = "chunk_gated_delta_rule 1 2048 30 30 96 192"},
        {.line = "chunk_gated_delta_rule_grad 1 2048 16 32 128 128", .fewest_threads = 32},
        {.line = "chunk_kda_grad 1 2048 64 64 128 128"},
        {.line = "delta_rule_update 4 1 16 32 128 128 state=[4,32,128,128] g=[4,1,32]"},
    };
    check(sizes, OW_COUNT(sizes));
}

enum { AROUND_THE_PRODUCTS = 0x2b }; /* count, sort, product, activate, product, combine */

#define ONE_TOKEN "moe_experts x=bfloat16[1,2048] top_k_index=[1,8]{0,1,2,3,4,5,6,7} "

TEST(one_token_through_experts) {
    static const model_size sizes[] = {
        {"quant_" ONE_TOKEN "E=8 N=2048 gate_up_proj=int8[8,2048,2048] down_proj=int8[8,2048,1024]",
         AROUND_THE_PRODUCTS, .routes = true},
        {"group_" ONE_TOKEN "E=8 N=1024 gate_up_proj=u4-g128 down_proj=u4-g128",
         AROUND_THE_PRODUCTS, .routes = true},
        {ONE_TOKEN "I=1024 gate_up_proj=[8,2048,2048]", AROUND_THE_PRODUCTS, .routes = true},
        {ONE_TOKEN "I=1024 gate_up_proj=[8,2048,2048]:[4194304,1,2048] down_proj=:[2097152,1,2048]",
         AROUND_THE_PRODUCTS, .routes = true},
    };
    check(sizes, OW_COUNT(sizes));
}

/* Small work repays only some threads. */
TEST(work_that_leaves_threads_idle) {
    static const model_size sizes[] = {
        {"quant_linear 1 4864 896 1 b=packed", .fewest_threads = 24},
        {"quant_linear 1 2304 768 1 b=packed", .fewest_threads = 10},
        {"quant_linear 1 1024 4096 1 b=packed", .fewest_threads = 24},
        {"quant_linear 1 4096 4096 0", .fewest_threads = 64},
        {"compressor 256 4096 x=[1,1,4096] coff=2", .fewest_threads = 32},
        {"selective_state_update state=[1,80,64,128] x=[1,80,64] A=[80,64,128]:[1,0,0] B=[1,1,128]",
         .fewest_threads = 27},
    };
    check(sizes, OW_COUNT(sizes));
}

TEST(prelu) {
    static const model_size sizes[] = {
        {.line = "prelu 64x64x112x112 alpha=[64] mode=channel"},
        {.line = "prelu_grad 64x64x112x112 alpha=[64] mode=channel", .minor_steps = 2},
    };
    check(sizes, OW_COUNT(sizes));
}

TEST(the_small_ops_of_a_decoder) {
    static const model_size sizes[] = {
        {.line = "rmsnorm 2048 4096 weight=auto residual=auto"},
        {.line = "layer_norm_grad 2048 4096 weight=auto bias=auto"},
        {.line = "gated_activation 512 14336 up=auto"},
        {.line = "multiply_add 2048 4096 addend=auto"},
        {.line = "rope 1x2048 40 128 2048 64"},
        {.line = "embedding 2048 32000 4096"},
    };
    check(sizes, OW_COUNT(sizes));
}

/* ---- A whole step of decoding ----
 *
 * Memory bounds it, so an op's time is the bytes that its busiest thread moves. That counts the
 * small ops too, which stay on one thread. */

typedef struct decoder {
    const char *name;
    int64_t layers, width, inner, heads, groups, vocabulary;
} decoder;

static struct {
    int64_t context;
    double bytes, busiest_bytes;
} step;

/* Of a cache or a table, only some rows are used. */
static double bytes_moved(const ow_call *call) {
    const char *op = call->op->info.name;
    double bytes = 0;
    OW_FOR_EACH_BIT (i, call->present) {
        const ow_view *view = &call->tensor[i];
        const double whole = (double)ow_view_bytes(view);
        if (strcmp(op, "attention") == 0 && (i == 1 || i == 2))
            bytes += whole / (double)view->shape[1] * (double)step.context;
        else if (strcmp(op, "kv_cache_update") == 0 && i < 2)
            bytes += whole / (double)view->shape[1];
        else if (strcmp(op, "embedding") == 0 && i == 1)
            bytes += whole / (double)view->shape[0];
        else
            bytes += whole;
    }
    return bytes;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void __real_ow_plan_launch_on_cpu(const opw_plan *, const ow_call *, const opw_exec *, int);
void __wrap_ow_plan_launch_on_cpu(const opw_plan *, const ow_call *, const opw_exec *, int);
void __wrap_ow_plan_launch_on_cpu(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                                  int threads) {
    replayed_tasks = replayed_threads = 1;
    __real_ow_plan_launch_on_cpu(plan, call, exec, threads);
    int64_t tasks = replayed_tasks;
    if (strcmp(call->op->info.name, "attention") == 0) /* parts past the context are empty */
        tasks = ow_min(tasks, call->tensor[1].shape[2] * ow_ceil_div(step.context, OW_SEGMENT));
    const double bytes = bytes_moved(call);
    step.bytes += bytes;
    step.busiest_bytes += bytes * (double)ow_ceil_div(tasks, replayed_threads) / (double)tasks;
}

void __real_ow_crew_run(const ow_team *team, void (*lead)(void *, ow_crew *), void *context);
void __wrap_ow_crew_run(const ow_team *team, void (*lead)(void *, ow_crew *), void *context);
void __wrap_ow_crew_run(const ow_team *team, void (*lead)(void *, ow_crew *), void *context) {
    assert_int_equal(team->threads, team->pool_size);
    __real_ow_crew_run(&(ow_team){.threads = 1}, lead, context);
}
/* NOLINTEND(bugprone-reserved-identifier) */

typedef struct recorder {
    opw_program *program;
    bool is_int8;
    char *unused; /* of some pages of zeros */
} recorder;

static char *take(recorder *it, int64_t bytes) {
    it->unused += ow_round_up(bytes, OW_CACHE_LINE);
    return it->unused - ow_round_up(bytes, OW_CACHE_LINE);
}

#define RECORD(it, op, ...)                                                                        \
    assert_ok(opw_call_record((it)->program, op, (opw_arg[]){__VA_ARGS__},                         \
                              OW_COUNT(((opw_arg[]){__VA_ARGS__}))))
#define BF16(name, data, ...) opw_tensor_arg(name, TENSOR(data, OPW_BFLOAT16, __VA_ARGS__))

/* The layers share their weights, which changes no plan. */
static void record_linear(recorder *it, char *x, int64_t k, int64_t n, char *out) {
    char *weights = take(it, 2 * n * k);
    if (!it->is_int8) {
        RECORD(it, "linear", BF16("input", x, k), BF16("weight", weights, n, k),
               BF16("out", out, n));
        return;
    }
    int64_t size;
    assert_ok(opw_packed_size(k, n, &size));
    opw_pack_args pack = opw_pack_defaults();
    pack.b = with_strides(TENSOR(x, OPW_INT8, k, n), DIMS(0, 0));
    pack.packed = TENSOR(weights, OPW_UINT8, size);
    assert_ok(opw_pack(&pack));
    RECORD(it, "quant_linear", BF16("x", x, k), opw_tensor_arg("b", pack.packed),
           BF16("b_scale", take(it, 2 * n), n), opw_int_arg("block_size", 64), BF16("out", out, n));
}

static void record_step(recorder *it, const decoder *model) {
    const int64_t W = model->width, I = model->inner, H = model->heads, G = model->groups;
    const int64_t D = W / H, V = model->vocabulary, capacity = step.context + 256;
    char *x = take(it, 2 * W), *h = take(it, 2 * W), *gain = take(it, 2 * W);
    char *q = take(it, 2 * (W + 2 * G * D)), *k = q + 2 * W, *v = k + 2 * G * D;
    char *gate = take(it, 4 * I), *up = gate + 2 * I, *logits = take(it, 2 * V);
    char *keys = take(it, 2 * capacity * G * D), *values = take(it, 2 * capacity * G * D);
    const opw_arg length = opw_tensor_arg("seqused_k", TENSOR(&step.context, OPW_INT64, 1));
    const opw_arg norm[] = {BF16("input", x, W), BF16("residual", h, W), BF16("weight", gain, W),
                            BF16("out", x, W), BF16("sum", h, W)};
    RECORD(it, "embedding", opw_tensor_arg("input", TENSOR(gain, OPW_INT64, 1)),
           BF16("weight", take(it, 2 * V * W), V, W), BF16("out", x, 1, W));
    char *first_weights = it->unused;
    for (int64_t layer = 0; layer < model->layers; layer++) {
        it->unused = first_weights;
        assert_ok(opw_call_record(it->program, "rmsnorm", norm, OW_COUNT(norm)));
        record_linear(it, x, W, W + 2 * G * D, q);
        RECORD(it, "rope", BF16("input", q, 1, H + G, D), BF16("cos", gain, 1, D / 2),
               BF16("sin", gain, 1, D / 2), BF16("out", q, 1, H + G, D));
        RECORD(it, "kv_cache_update", BF16("k_cache", keys, 1, capacity, G, D),
               BF16("v_cache", values, 1, capacity, G, D), BF16("k", k, 1, 1, G, D),
               BF16("v", v, 1, 1, G, D), length);
        RECORD(it, "attention", BF16("q", q, 1, 1, H, D), BF16("k", keys, 1, capacity, G, D),
               BF16("v", values, 1, capacity, G, D), length, BF16("out", gate, 1, 1, H, D));
        record_linear(it, gate, W, W, x);
        assert_ok(opw_call_record(it->program, "rmsnorm", norm, OW_COUNT(norm)));
        record_linear(it, x, W, 2 * I, gate);
        RECORD(it, "gated_activation", BF16("gate", gate, I), BF16("up", up, I),
               BF16("out", gate, I));
        record_linear(it, gate, I, W, x);
    }
    assert_ok(opw_call_record(it->program, "rmsnorm", norm, OW_COUNT(norm)));
    record_linear(it, x, W, V, logits);
    assert_ok(opw_program_finish(it->program, NULL, 0));
}

static bool step_is_fair_on(const decoder *model, bool is_int8, int64_t context, int threads,
                            char *zeros) {
    recorder it = {NULL, is_int8, zeros};
    step.context = context;
    assert_ok(opw_program_create(threads, &it.program));
    record_step(&it, model);
    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_program_workspace_size(it.program);
    exec.workspace = it.unused;
    step.bytes = step.busiest_bytes = 0;
    assert_ok(opw_program_run(it.program, NULL, 0, &exec));
    opw_program_destroy(it.program);
    const double speedup = step.bytes / step.busiest_bytes;
    if (FAIR * speedup >= threads)
        return true;
    print_error("%s in %s after %d tokens: %d threads do the work of %.1f\n", model->name,
                is_int8 ? "int8" : "bfloat16", (int)context, threads, speedup);
    return false;
}

TEST(a_step_of_a_whole_model) {
    static const decoder models[] = {{"Llama-3-8B", 32, 4096, 14336, 32, 8, 128256},
                                     {"Llama-3.2-1B", 16, 2048, 8192, 32, 8, 128256}};
    const size_t bytes = (size_t)3 << 30;
    char *zeros = allocate(bytes);
    int unfair = 0;
    assert_non_null(zeros);
    for (const ow_tier *tier = NULL; next_tier(&tier);)
        for (ow_uarch uarch = 0; uarch < OW_UARCH_COUNT; uarch++) {
            ow_cpu_pretend(&(ow_cpu){tier->isa, 32 << 10, 1 << 20, .uarch = uarch});
            for (int i = 0; tier->isa != OW_ISA_PORTABLE && i < 16; i++)
                unfair += !step_is_fair_on(&models[i & 1], i & 2, i & 4 ? 8000 : 100,
                                           i & 8 ? 64 : 16, zeros);
        }
    release(zeros, bytes);
    assert_int_equal(unfair, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(int8_products),
        cmocka_unit_test(low_bit_products),
        cmocka_unit_test(attention),
        cmocka_unit_test(sparse_attention),
        cmocka_unit_test(the_indexer),
        cmocka_unit_test(the_compressor),
        cmocka_unit_test(the_rest_of_deepseek_v4),
        cmocka_unit_test(one_sequence_of_mamba),
        cmocka_unit_test(one_sequence_of_the_delta_rule),
        cmocka_unit_test(one_token_through_experts),
        cmocka_unit_test(prelu),
        cmocka_unit_test(the_small_ops_of_a_decoder),
        cmocka_unit_test(work_that_leaves_threads_idle),
        cmocka_unit_test(a_step_of_a_whole_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
