#include "harness.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "mirror.h"
#include "problem/verify.h"

static const opw_device gpu = {OPW_DEVICE_CUDA, 0};

/* ---- Failing ---- */

static char running[4096];

void fail_test(const char *format, ...) {
    va_list values;
    va_start(values, format);
    fputs(running, stderr);
    vfprintf(stderr, format, values);
    fprintf(stderr, "\nThe last error: %s\n", opw_last_error());
    va_end(values);
    exit(1);
}

void expect_status(opw_status got, opw_status want, const char *words, const char *file, int line) {
    if (got != want || (got != OPW_OK && !strstr(opw_last_error(), words)))
        fail_test("%s:%d: expected status %d \"%s\", got %d", file, line, want, words, got);
}

static void report_fault(int number) {
    const ssize_t written = write(STDERR_FILENO, running, strlen(running));
    _exit(written < 0 ? 1 : 128 + number);
}

static void announce(const mirror *it, const char *replay, int run) {
    ow_call on_host;
    EXPECT_OK(ow_call_init(&on_host, &it->host->args));
    ow_text text = ow_text_in(running, sizeof running);
    ow_text_add(&text, "%s, run %d\n", replay, run);
    ow_text_add_call(&text, &on_host);
    ow_text_add(&text, " # ");
    ow_text_add_kernel(&text, &it->plan);
    ow_text_add(&text, "\n");
    signal(SIGSEGV, report_fault);
    signal(SIGABRT, report_fault);
}

/* ---- One run ---- */

enum { RUNS = 4 };

typedef struct trial {
    const problem *source;
    recipe how;
    standard held_to;
    bool is_in_place;
    const char *replay;
} trial;

/* The output that may alias an input, and that input. */
static int aliasing_output(const ow_op *op, int *input) {
    int output = op->info.input_count;
    while (output < ow_tensor_count(op) && !op->params[output].may_alias)
        output++;
    EXPECT(output < ow_tensor_count(op));
    *input = ow_param_index(op, op->params[output].may_alias);
    return output;
}

/* Fills `made`, and gives what opw_synchronize said. */
static opw_status run_on_gpu(instance *made, const trial *it, int run) {
    static const placement places[RUNS] = {AT_THE_START, AT_THE_START, AT_THE_END, MISALIGNED};
    static const ow_gpu small_ampere = {80, 2, 99 << 10, 64 << 10};
    static mirror copy;
    ow_gpu_pretend(places[run] == AT_THE_END ? &small_ampere : NULL);
#ifdef OW_CUDA_SHIM
    shim_set_order((unsigned)run);
#endif
    EXPECT_OK(instance_create(made, it->source, &it->how, true));
    mirror_open(&copy, made, places[run]);
    if (it->is_in_place) { /* the input moves into the output's memory */
        int input;
        const int output = aliasing_output(made->args.op, &input);
        EXPECT(cudaMemcpyAsync(copy.memory[output].data, copy.memory[input].data,
                               copy.memory[input].bytes, cudaMemcpyDeviceToDevice,
                               test_stream()) == cudaSuccess);
        copy.tensor[input].data = copy.memory[output].data;
    }
    mirror_plan(&copy);
    announce(&copy, it->replay, run);
    EXPECT_OK(ow_plan_run(&copy.plan, &copy.args, &copy.exec));
    const opw_status status = opw_synchronize(gpu, test_stream());
    mirror_close(&copy);
    ow_gpu_pretend(NULL);
    return status;
}

static opw_status run_on_cpu(instance *made, const trial *it) {
    opw_arg list[OW_MAX_ARGS];
    EXPECT_OK(instance_create(made, it->source, &it->how, true));
    return opw_call(made->args.op->info.name, list, args_as_list(list, &made->args));
}

/* The name of the first tensor whose memory differs, or NULL. */
static const char *first_difference(const instance *a, const instance *b) {
    for (int i = 0; i < ow_tensor_count(a->args.op); i++)
        if (a->tensor[i].bytes &&
            memcmp(a->tensor[i].tensor.data, b->tensor[i].tensor.data, a->tensor[i].bytes) != 0)
            return a->args.op->params[i].info.name;
    return NULL;
}

static void expect_same(const instance *a, const instance *b, const char *what) {
    if (first_difference(a, b))
        fail_test("`%s` differs from %s", first_difference(a, b), what);
}

static void expect_right(const instance *ran) {
    verdict result;
    EXPECT_OK(verify(&result, ran, INFINITY));
    if (result.mismatches)
        fail_test("%" PRId64 " mismatches; %s", result.mismatches, result.first);
}

static void check(const trial *it) {
    static instance first, later;
    EXPECT_OK(run_on_gpu(&first, it, 0));
    expect_right(&first);
    if (it->held_to == CPU_BITS) {
        EXPECT_OK(run_on_cpu(&later, it));
        expect_same(&first, &later, "the CPU's");
        instance_destroy(&later);
    }
    for (int run = 1; run < RUNS; run++) {
        EXPECT_OK(run_on_gpu(&later, it, run));
        if (run == 1 || it->held_to == CPU_BITS)
            expect_same(&first, &later, "the first run's");
        else if (first_difference(&first, &later))
            expect_right(&later);
        instance_destroy(&later);
    }
    instance_destroy(&first);
}

/* ---- The checks ---- */

void check_drawn(const char *op, draw_sizes *draw, int cases, standard held_to) {
    static problem drawn;
    for (test_case it = first_case(op, cases); next_case(&it);) {
        EXPECT_OK(draw_problem(&drawn, it.op, draw, it.number, it.source));
        check(&(trial){&drawn, recipe_guarded(it.data_seed, AT_THE_START, it.values), held_to,
                       .replay = it.replay});
    }
}

static trial trial_of(const char *line) {
    static problem parsed;
    EXPECT_OK(problem_parse(&parsed, line));
    return (trial){&parsed, recipe_guarded(1, AT_THE_START, ORDINARY), .replay = line};
}

void check_line(const char *line, standard held_to) {
    trial it = trial_of(line);
    it.held_to = held_to;
    check(&it);
}

void check_line_in_place(const char *line) {
    trial it = trial_of(line);
    it.is_in_place = true;
    check(&it);
}

void check_refused(const char *line, const char *words) {
    static instance untouched, ran;
    const trial it = trial_of(line);
    EXPECT_REFUSED(run_on_cpu(&untouched, &it), OPW_ERROR_ARGUMENT, "");
    for (int run = 0; run < RUNS; run++) {
        EXPECT_REFUSED(run_on_gpu(&ran, &it, run), OPW_ERROR_ARGUMENT, words);
        expect_same(&untouched, &ran, "what it was before the refused call");
        instance_destroy(&ran);
    }
    instance_destroy(&untouched);
}
