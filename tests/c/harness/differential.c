#include "harness/differential.h"

#include <inttypes.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "core/plan.h"
#include "harness/guarded.h"
#include "harness/testing.h"
#include "problem/verify.h"

/* ---- Drawing a problem ---- */

int draw_size(rng *source, int most) {
    switch (rng_bits(source) % 8) {
    case 0: return (int)rng_int(source, 0, ow_min(most, 2));
    case 1:
    case 2: return (int)rng_int(source, 1, ow_min(most, 14));
    case 3:
    case 4:
        return (int)ow_min(16 * rng_int(source, 1, most / 16 + 1) + rng_int(source, -1, 1), most);
    default: return (int)rng_int(source, 1, most);
    }
}

void add_value(ow_text *line, int64_t value, int index, int count) {
    ow_text_add(line, "%c%d%s", index ? ',' : '{', (int)value, index + 1 == count ? "}" : "");
}

void add_values(ow_text *line, const int *values, int count) {
    for (int i = 0; i < count; i++)
        add_value(line, values[i], i, count);
}

void add_indices(ow_text *line, const char *name, const int *values, int count, rng *source) {
    ow_text_add(line, " %s=%s[%d]", name, rng_bits(source) % 2 ? "int32" : "int64", count);
    add_values(line, values, count);
}

/* The op's small problem, or else small values for its benchmark numbers. */
static void draw_small_numbers(ow_text *line, const ow_op *op, rng *source) {
    for (const char *const *param = op->bench.params; *param && !op->bench.small; param++) {
        if (strcmp(*param, "...") == 0)
            ow_text_add(line, " %dx%d", draw_size(source, 4), draw_size(source, 40));
        else
            ow_text_add(line, " %d", strchr(*param, ' ') ? 0 : 1 + draw_size(source, 70));
    }
    ow_text_add(line, " %s", op->bench.small ? op->bench.small : "");
}

/* The op's `data_type` goes through its dtypes in turn, so that each is certain to run. */
static void draw_dtypes(ow_text *line, const ow_op *op, int number, bool has_draw, rng *source) {
    for (int i = 0; i < ow_param_count(op); i++) {
        const ow_param *param = &op->params[i];
        const bool is_output = ow_param_is(param, OPW_PARAM_OUTPUT);
        int count = 0;
        while (param->info.dtypes && param->info.dtypes[count])
            count++;
        if (count == 0 || param->packed_only)
            continue;
        const int64_t choice =
            param == op->data_type ? number % count : rng_int(source, 0, count - 1);
        const opw_dtype dtype = param->info.dtypes[choice];
        if (i < ow_tensor_count(op) && ow_param_is(param, OPW_PARAM_OPTIONAL) &&
            rng_bits(source) % 4 == 0)
            ow_text_add(line, " %s=none", param->info.name);
        else if (param->packed_by && rng_bits(source) % 3 == 0)
            ow_text_add(line, " %s=packed", param->info.name);
        else if (i < op->info.input_count && ow_param_is(param, OPW_PARAM_OPTIONAL) && !has_draw &&
                 op->infer)
            continue; /* only a draw knows which shape fits */
        else if (!is_output && !param->dtype_like)
            ow_text_add(line, " %s=%s", param->info.name, opw_dtype_name(dtype));
        else if (!is_output)
            ow_text_add(line, " %s=auto", param->info.name);
    }
}

static void draw_strides(tensor_spec *spec, bool is_written, rng *source) {
    int order[OPW_MAX_RANK] = {0};
    const bool is_shuffled = rng_bits(source) % 2, is_wild = rng_bits(source) % 4 == 0;
    for (int i = 0; i < spec->rank; i++) {
        const int other = is_shuffled ? (int)rng_int(source, 0, i) : i;
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    int64_t stride = is_wild ? rng_int(source, 1, 3) : 1;
    for (int i = spec->rank - 1; i >= 0; i--) {
        const int axis = order[i];
        spec->strides[axis] = is_wild && rng_bits(source) % 3 == 0 ? -stride : stride;
        if (spec->shape[axis] == 1)
            spec->strides[axis] = rng_int(source, -1, 1) * (int64_t)(rng_bits(source) >> 20);
        else if (is_wild && !is_written && !spec->value_count && spec->dtype != OPW_INT32 &&
                 spec->dtype != OPW_INT64 && rng_bits(source) % 4 == 0)
            spec->strides[axis] = 0;
        stride = stride * spec->shape[axis] + (rng_bits(source) % 3 ? 0 : rng_int(source, 1, 9));
    }
}

/* Packed bytes are the one thing that must be dense. */
static bool is_packed_output(const ow_param *param) {
    return ow_param_is(param, OPW_PARAM_OUTPUT) && param->info.dtypes[0] == OPW_UINT8;
}

/* qemu lets flush-to-zero act on vcvtps2ph, as no CPU does. Only the Mamba ops set that mode. */
static void spare_the_emulator(problem *drawn) {
    const ow_op *op = drawn->args.op;
    if (!getenv("OPWRIGHT_TEST_QEMU_F16C") || strcmp(op->info.family, "mamba") != 0)
        return;
    for (int i = 0; i < ow_param_count(op); i++) {
        const bool is_tensor = i < ow_tensor_count(op);
        opw_dtype *dtype = is_tensor ? &drawn->tensor[i].dtype : &drawn->args.value[i].dtype;
        if ((is_tensor || op->params[i].info.kind == OPW_KIND_DTYPE) && *dtype == OPW_FLOAT16)
            *dtype = OPW_BFLOAT16;
    }
}

static void draw_problem(problem *drawn, const ow_op *op, draw_sizes *draw, int number,
                         rng source) {
    char words[2048];
    ow_text line = ow_text_in(words, sizeof words);
    ow_text_add(&line, "%s", op->info.name);
    draw_dtypes(&line, op, number, draw != NULL, &source);
    ow_text_add(&line, " ");
    if (draw)
        draw(&line, &source);
    else
        draw_small_numbers(&line, op, &source);
    assert_ok(problem_parse(drawn, words));
    spare_the_emulator(drawn);
    const bool keeps_dense = rng_bits(&source) % 4 == 0;
    for (int i = 0; !keeps_dense && i < ow_tensor_count(op); i++)
        if (drawn->tensor[i].is_present && !is_packed_output(&op->params[i]))
            draw_strides(&drawn->tensor[i],
                         ow_param_is(&op->params[i], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE),
                         &source);
}

/* ---- Running it ---- */

static char running[4096];

static void report_fault(int number) {
    const ssize_t written = write(STDERR_FILENO, running, strlen(running));
    _exit(written < 0 ? 1 : 128 + number);
}

static void backwards_in_turn(void *pool, int count, void (*body)(void *, int), void *context) {
    (void)pool;
    while (count--)
        body(context, count);
}

static void run_once(instance *made, const problem *drawn, const recipe *how, int threads,
                     const char *replay) {
    assert_ok(instance_create(made, drawn, how, false));
    made->args.threads = threads;
    opw_plan plan;
    assert_ok(ow_call_init(&plan.call, &made->args));
    assert_ok(ow_plan_choose(&plan, &made->args));

    ow_text text = ow_text_in(running, sizeof running);
    ow_text_add(&text, "%s\n", replay);
    ow_text_add_call(&text, &plan.call);
    ow_text_add(&text, " threads=%d # ", threads);
    ow_text_add_kernel(&text, &plan);
    ow_text_add(&text, "\n");

    opw_exec exec = opw_exec_defaults();
    exec.workspace_size = opw_plan_workspace_size(&plan);
    exec.workspace = how->allocate(exec.workspace_size);
    memset(exec.workspace, 0xff, exec.workspace_size);
    exec.parallel_for = threads > 2 ? backwards_in_turn : NULL;
    assert_ok(ow_plan_run(&plan, &made->args, &exec));
    how->release(exec.workspace, exec.workspace_size);
}

static void check_on_this_tier(const problem *drawn, uint64_t seed, flavour values,
                               const char *replay) {
    static const int threads[PLACEMENTS] = {1, 2, 7};
    const ow_op *op = drawn->args.op;
    char *first[OW_MAX_TENSORS] = {NULL};
    for (int run = 0; run < PLACEMENTS; run++) {
        const recipe how =
            recipe_guarded(seed, (placement)((seed + (uint64_t)run) % PLACEMENTS), values);
        instance made;
        verdict result = {0};
        run_once(&made, drawn, &how, threads[run], replay);
        if (run == 0)
            assert_ok(verify(&result, &made, INFINITY));
        if (result.mismatches)
            fail_msg("%s%" PRId64 " mismatches; %s", running, result.mismatches, result.first);
        for (int i = 0; i < ow_tensor_count(op); i++) {
            const buffer *tensor = &made.tensor[i];
            if (tensor->bytes && run == 0)
                first[i] = memcpy(test_malloc(tensor->bytes), tensor->tensor.data, tensor->bytes);
            else if (first[i] && memcmp(first[i], tensor->tensor.data, tensor->bytes) != 0)
                fail_msg("%s`%s` differs from the run on one thread", running,
                         op->params[i].info.name);
        }
        instance_destroy(&made);
    }
    for (int i = 0; i < ow_tensor_count(op); i++)
        if (first[i])
            test_free(first[i]);
}

static uint64_t choose_seed(void) {
    const char *given = getenv("OPWRIGHT_TEST_SEED");
    if (given && strcmp(given, "random") == 0)
        return (uint64_t)time(NULL);
    return given ? strtoull(given, NULL, 10) : 1;
}

static flavour choose_flavour(const ow_op *op, rng *source) {
    if (op->bench.finite)
        return ORDINARY;
    bool is_exact = true;
    for (int i = 0; i < ow_tensor_count(op); i++)
        is_exact &= op->params[i].tolerance == 0;
    return rng_bits(source) % 2 ? ORDINARY : (flavour)rng_int(source, 1, is_exact ? 2 : 1);
}

void check_against_reference(const char *name, draw_sizes *draw, int cases) {
    const ow_op *op = ow_op_find(name);
    assert_non_null(op);
    const uint64_t seed = choose_seed();
    const char *most = getenv("OPWRIGHT_TEST_MOST_CASES");
    cases = most ? (int)ow_min(cases, strtol(most, NULL, 10)) : cases;
    const char *only = getenv("OPWRIGHT_TEST_CASE");
    print_message("%s: %d cases with OPWRIGHT_TEST_SEED=%" PRIu64 "\n", name, cases, seed);
    signal(SIGSEGV, report_fault);
    const double usual_cycles = ow_cycles_per_thread;
    for (int number = 0; number < cases; number++) {
        if (only && strtol(only, NULL, 10) != number)
            continue;
        char replay[128];
        snprintf(replay, sizeof replay, "OPWRIGHT_TEST_SEED=%" PRIu64 " OPWRIGHT_TEST_CASE=%d",
                 seed, number);
        rng source = {seed << 20 | (uint64_t)number};
        const uint64_t data_seed = rng_bits(&source) >> 8;
        const flavour values = choose_flavour(op, &source);
        /* Tiny caches cut small problems into many blocks. */
        const int64_t l1_bytes = (rng_bits(&source) % 2 ? (number % 4 < 2 ? 32 : 48) : 8) << 10;
        ow_cycles_per_thread = number % 2 ? 1 : usual_cycles;
        for (const ow_tier *tier = NULL; next_tier(&tier);) {
            ow_cpu_pretend(&(ow_cpu){tier->isa, l1_bytes, l1_bytes > 8 << 10 ? 1 << 20 : 32 << 10,
                                     .is_intel = number / 4 % 2});
            problem drawn;
            draw_problem(&drawn, op, draw, number, source);
            check_on_this_tier(&drawn, data_seed, values, replay);
        }
    }
    ow_cycles_per_thread = usual_cycles;
    signal(SIGSEGV, SIG_DFL);
}
