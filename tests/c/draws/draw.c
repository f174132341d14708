#include "draws/draw.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/status.h"

/* ---- Words ---- */

bool one_in(int count, rng *source) {
    return rng_bits(source) % (unsigned)count == 0;
}

bool maybe(ow_text *line, const char *words, rng *source) {
    const bool is_added = one_in(2, source);
    if (is_added)
        ow_text_add(line, " %s", words);
    return is_added;
}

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

int add_cu_seqlens(ow_text *line, int tokens, rng *source) {
    enum { MOST_SEQUENCES = 5 };
    const int count = (int)rng_int(source, tokens ? 1 : 0, MOST_SEQUENCES);
    int edges[MOST_SEQUENCES + 1] = {0};
    for (int i = 1; i <= count; i++)
        edges[i] = i == count
                       ? tokens
                       : edges[i - 1] + draw_size(source, tokens + 1) % (tokens - edges[i - 1] + 1);
    add_indices(line, "cu_seqlens", edges, count + 1, source);
    return count;
}

/* ---- Problems ---- */

/* The op's small problem, or else small values for its benchmark numbers. */
static void draw_small_numbers(ow_text *line, const ow_op *op, rng *source) {
    for (const char *const *param = test_data_of(op)->numbers; *param && !test_data_of(op)->small;
         param++) {
        if (strcmp(*param, "...") == 0)
            ow_text_add(line, " %dx%d", draw_size(source, 4), draw_size(source, 40));
        else
            ow_text_add(line, " %d", strchr(*param, ' ') ? 0 : 1 + draw_size(source, 70));
    }
    ow_text_add(line, " %s", test_data_of(op)->small ? test_data_of(op)->small : "");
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
static bool is_packed(const ow_param *param) {
    return tensor_test_data_of(param)->groups_of ||
           (ow_param_is(param, OPW_PARAM_OUTPUT) && strcmp(param->info.name, "packed") == 0);
}

/* qemu lets flush-to-zero act on vcvtps2ph, as no CPU does. Under qemu, an op that sets that mode
 * would lose its float16 results below 2^-14, so it gets bfloat16 instead. */
static void spare_the_emulator(problem *drawn) {
    const ow_op *op = drawn->args.op;
    if (!getenv("OPWRIGHT_TEST_QEMU_F16C") || op->flushes == OW_FLUSHES_NONE)
        return;
    for (int i = 0; i < ow_param_count(op); i++) {
        const bool is_tensor = i < ow_tensor_count(op);
        opw_dtype *dtype = is_tensor ? &drawn->tensor[i].dtype : &drawn->args.value[i].dtype;
        if ((is_tensor || op->params[i].info.kind == OPW_KIND_DTYPE) && *dtype == OPW_FLOAT16)
            *dtype = OPW_BFLOAT16;
    }
}

opw_status draw_problem(problem *drawn, const ow_op *op, draw_sizes *draw, int number, rng source) {
    char words[2048];
    ow_text line = ow_text_in(words, sizeof words);
    ow_text_add(&line, "%s", op->info.name);
    draw_dtypes(&line, op, number, draw != NULL, &source);
    ow_text_add(&line, " ");
    if (draw)
        draw(&line, &source);
    else
        draw_small_numbers(&line, op, &source);
    OW_TRY(problem_parse(drawn, words));
    spare_the_emulator(drawn);
    const bool keeps_dense = rng_bits(&source) % 4 == 0;
    for (int i = 0; !keeps_dense && i < ow_tensor_count(op); i++)
        if (drawn->tensor[i].is_present && !is_packed(&op->params[i]))
            draw_strides(&drawn->tensor[i],
                         ow_param_is(&op->params[i], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE),
                         &source);
    return OPW_OK;
}

/* ---- Cases ---- */

static uint64_t choose_seed(void) {
    const char *given = getenv("OPWRIGHT_TEST_SEED");
    if (given && strcmp(given, "random") == 0)
        return (uint64_t)time(NULL);
    return given ? strtoull(given, NULL, 10) : 1;
}

static flavour choose_flavour(const ow_op *op, rng *source) {
    if (test_data_of(op)->finite)
        return ORDINARY;
    bool is_exact = true;
    for (int i = 0; i < ow_tensor_count(op); i++)
        is_exact &= tensor_test_data_of(&op->params[i])->tolerance == 0;
    return rng_bits(source) % 2 ? ORDINARY : (flavour)rng_int(source, 1, is_exact ? 2 : 1);
}

test_case first_case(const char *op, int cases) {
    const char *most = getenv("OPWRIGHT_TEST_MOST_CASES"), *only = getenv("OPWRIGHT_TEST_CASE");
    test_case it = {.op = ow_op_find(op), .seed = choose_seed(), .number = -1, .end = cases};
    if (!it.op) {
        puts(opw_last_error());
        exit(1);
    }
    if (most)
        it.end = (int)ow_min(it.end, strtol(most, NULL, 10));
    printf("%s: %d cases with OPWRIGHT_TEST_SEED=%" PRIu64 "\n", op, it.end, it.seed);
    fflush(stdout);
    if (only) {
        it.number += (int)strtol(only, NULL, 10);
        it.end = (int)ow_min(it.end, it.number + 2);
    }
    return it;
}

bool next_case(test_case *it) {
    it->number++;
    snprintf(it->replay, sizeof it->replay, "OPWRIGHT_TEST_SEED=%" PRIu64 " OPWRIGHT_TEST_CASE=%d",
             it->seed, it->number);
    it->source = (rng){it->seed << 20 | (uint64_t)it->number};
    it->data_seed = rng_bits(&it->source) >> 8;
    it->values = choose_flavour(it->op, &it->source);
    return it->number < it->end;
}
