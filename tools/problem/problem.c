#include "problem/problem.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "base/status.h"
#include "core/shapes.h"
#include "problem/groups.h"
#include "problem/words.h"

/* The state of parsing one line. Ranks and sizes are -1 until given. */
typedef struct line_parser {
    problem *result;
    const ow_op *op;
    int64_t symbol[OW_MAX_SYMBOLS];
    int batch_rank;
    int64_t batch[OPW_MAX_RANK];
    int stride_count[OW_MAX_TENSORS];
    uint64_t column_major, given_attrs; /* a bit per parameter */
} line_parser;

#define fail(line, ...) ow_fail(OPW_ERROR_ARGUMENT, (line)->op->info.name, __VA_ARGS__)

const ow_pattern *pattern_of(const ow_param *param) {
    while (param->shape_like)
        param = param->shape_like;
    return param->pattern;
}

void tensor_spec_make_dense(tensor_spec *spec, const int *order) {
    int64_t stride = 1;
    for (int i = spec->rank - 1; i >= 0; i--) {
        const int axis = order ? order[i] : i;
        spec->strides[axis] = stride;
        if (__builtin_mul_overflow(stride, ow_max(spec->shape[axis], 1), &stride))
            stride = 0; /* the size is refused later */
    }
}

opw_tensor tensor_spec_describe(const tensor_spec *spec, void *data) {
    opw_tensor tensor = opw_dense_tensor(data, spec->dtype, spec->rank, spec->shape);
    tensor.strides = spec->strides;
    return tensor;
}

ow_args problem_describe(const problem *source, opw_tensor *tensors) {
    ow_args args = source->args;
    for (int i = 0; i < ow_tensor_count(args.op); i++) {
        tensors[i] = tensor_spec_describe(&source->tensor[i], NULL);
        args.value[i].tensor = source->tensor[i].is_present ? &tensors[i] : NULL;
    }
    return args;
}

size_t args_as_list(opw_arg *list, const ow_args *args) {
    const int count = ow_param_count(args->op);
    for (int i = 0; i < count; i++) {
        const opw_param_info *param = &args->op->params[i].info;
        list[i] = (opw_arg){param->name, param->kind, args->value[i]};
    }
    list[count] = opw_int_arg("threads", args->threads);
    return (size_t)count + 1;
}

void problem_usage(ow_text *text, const ow_op *op) {
    add_usage(text, op->info.name, test_data_of(op)->numbers);
}

void problem_small(ow_text *line, const ow_op *op) {
    ow_text_add(line, "%s %s", op->info.name,
                test_data_of(op)->small ? test_data_of(op)->small : "");
    for (int i = 0; !test_data_of(op)->small && test_data_of(op)->numbers[i]; i++) {
        const char *param = test_data_of(op)->numbers[i];
        ow_text_add(line, "%s%d ", strcmp(param, "...") == 0 ? "3x" : "",
                    layout_tensor(param) ? 0 : 35 + i);
    }
}

/* ---- NAME=VALUE ---- */

static opw_status parse_attr(line_parser *line, const ow_param *param, const char *text) {
    const int index = ow_param_index(line->op, param);
    opw_value *value = &line->result->args.value[index];
    const char *const *choice = param->info.choices;
    char *end = NULL;
    bool is_valid = false;
    switch (param->info.kind) {
    case OPW_KIND_INT: is_valid = parse_integer(text, &value->integer); break;
    case OPW_KIND_FLOAT:
        value->real = strtod(text, &end);
        is_valid = end != text && !*end;
        break;
    case OPW_KIND_BOOL:
        value->integer = strcasecmp(text, "true") == 0 || strcmp(text, "1") == 0;
        is_valid = value->integer || strcasecmp(text, "false") == 0 || strcmp(text, "0") == 0;
        break;
    case OPW_KIND_STRING:
        while (*choice && strcasecmp(*choice, text) != 0)
            choice++;
        is_valid = (value->string = *choice) != NULL;
        break;
    default: is_valid = (value->dtype = ow_dtype_named(text)) != 0; break;
    }
    line->given_attrs |= UINT64_C(1) << index;
    return is_valid ? OPW_OK
                    : fail(line, "\"%.64s\" is no value for `%s`: %s", text, param->info.name,
                           param->info.doc);
}

/* none | auto | packed | LAYOUT | [DTYPE][[SHAPE]][:[STRIDES]][{VALUES}] */
static opw_status parse_tensor(line_parser *line, const ow_param *param, const char *text) {
    const int index = ow_param_index(line->op, param);
    tensor_spec *spec = &line->result->tensor[index];
    const tensor_parts parts = split_tensor(text);
    const size_t length = (size_t)(parts.shape - text);
    char word[WORD_SIZE] = {0};
    memcpy(word, text, length);
    if (strcmp(text, "none") == 0) {
        spec->is_present = false;
        return OPW_OK;
    }
    spec->is_present = true;
    if (strcmp(text, "auto") == 0)
        return OPW_OK;
    if (param->packed_by &&
        (strcmp(text, "packed") == 0 || (strcmp(word, "uint8") == 0 && !strchr(text, ',')))) {
        spec->is_packed = true;
        return OPW_OK;
    }
    if (tensor_test_data_of(param)->groups_of && length && strcmp(word, "uint8") != 0)
        return groups_parse(&spec->groups, text)
                   ? OPW_OK
                   : fail(line,
                          "expected a layout such as %s=u4-g128-zero, got \"%.64s\". Its parts are "
                          "%s",
                          param->info.name, text, groups_grammar);
    const char *rest = parts.rest;
    int *stride_count = &line->stride_count[index];
    if (rest != parts.shape)
        rest = parse_dims(parts.shape, &spec->rank, spec->shape);
    if (rest && *rest == ':')
        rest = parse_dims(rest + 1, stride_count, spec->strides);
    if (rest && *rest == '{')
        rest = parse_values(rest, OW_TRACED_VALUES, &spec->value_count, spec->values);
    if (spec->value_count && spec->rank < 0) {
        spec->rank = 1;
        spec->shape[0] = spec->value_count;
    }
    if (length)
        spec->dtype = ow_dtype_named(word);
    if (!*text || !rest || *rest || (length && !spec->dtype))
        return fail(
            line,
            "expected %s=DTYPE[SHAPE]:[STRIDES]{VALUES}, a part of that%s or none, got \"%.64s\"",
            param->info.name, param->packed_by ? ", packed" : "", text);
    /* The length of packed bytes depends on the tier that a line came from. */
    if (spec->dtype == OPW_UINT8 && ow_param_is(param, OPW_PARAM_OUTPUT))
        spec->rank = -1;
    return OPW_OK;
}

static opw_status parse_size(const line_parser *line, const char *name, const char *text,
                             int64_t *size) {
    if (!parse_integer(text, size) || *size < 0)
        return fail(line, "%s must be a whole number of 0 or more, got \"%.64s\"", name, text);
    return OPW_OK;
}

static opw_status parse_setting(line_parser *line, const char *name, const char *value) {
    const ow_op *op = line->op;
    const char *laid_out = layout_tensor(name);
    const ow_param *param = ow_param_find(op, laid_out ? laid_out : name);
    if (laid_out) {
        line->column_major |= (uint64_t)(strtol(value, NULL, 10) == 1) << ow_param_index(op, param);
        return OPW_OK;
    }
    if (param)
        return param->info.kind == OPW_KIND_TENSOR ? parse_tensor(line, param, value)
                                                   : parse_attr(line, param, value);
    for (int i = 0; i < op->symbol_count; i++)
        if (strcmp(name, op->symbols[i].name) == 0)
            return line->symbol[i] < 0 ? parse_size(line, name, value, &line->symbol[i])
                                       : fail(line, "%s is given twice", name);
    if (strcmp(name, "threads") == 0)
        return parse_size(line, name, value, &line->result->args.threads);
    if (strcmp(name, "dims") == 0) {
        const char *end = parse_dims(value, &line->batch_rank, line->batch);
        return end && !*end ? OPW_OK
                            : fail(line, "dims must read like 512 or 4x128, got \"%.64s\"", value);
    }
    ow_text text = ow_error_begin(op->info.name);
    ow_text_add(&text, "nothing is called `%.64s`; expected ", name);
    for (int i = 0; i < op->symbol_count; i++)
        ow_text_add(&text, "%s, ", op->symbols[i].name);
    for (int i = 0; i < ow_param_count(op); i++)
        ow_text_add(&text, "%s, ", op->params[i].info.name);
    ow_text_add(&text, "or threads");
    return OPW_ERROR_ARGUMENT;
}

static opw_status parse_settings(line_parser *line, const char *text) {
    setting_reader reader = {
        .op = line->op->info.name, .numbers = test_data_of(line->op)->numbers, .rest = text};
    bool is_empty = true;
    for (;; is_empty = false) {
        OW_TRY(next_setting(&reader));
        if (!reader.name)
            break;
        OW_TRY(parse_setting(line, reader.name, reader.value));
    }
    /* A line has all of the op's numbers, or none of them and named sizes instead. */
    const bool has_all = !reader.numbers[reader.numbers_read];
    return has_all || (!reader.numbers_read && !is_empty) ? OPW_OK : fail_on_count(&reader, "few");
}

/* ---- Filling in what the line left out ---- */

static void infer_sizes(line_parser *line, const ow_pattern *pattern, const tensor_spec *spec) {
    const int batch_rank = spec->rank - pattern->rank;
    if (batch_rank < 0)
        return;
    if (pattern->has_batch && line->batch_rank < 0) {
        line->batch_rank = batch_rank;
        memcpy(line->batch, spec->shape, sizeof line->batch);
    }
    for (int i = 0; i < pattern->rank; i++)
        if (pattern->axes[i].kind == OW_AXIS_SYMBOL && line->symbol[pattern->axes[i].value] < 0)
            line->symbol[pattern->axes[i].value] = spec->shape[batch_rank + i];
}

static opw_status shape_from_pattern(const line_parser *line, const ow_param *param,
                                     tensor_spec *spec) {
    const ow_op *op = line->op;
    const ow_pattern *pattern = pattern_of(param);
    const int batch_rank = pattern && pattern->has_batch ? line->batch_rank : 0;
    if (!pattern || batch_rank < 0 || batch_rank + pattern->rank > OPW_MAX_RANK)
        return fail(line, "give the shape of `%s`, as in %s=[2,3]", param->info.name,
                    param->info.name);
    memcpy(spec->shape, line->batch, sizeof line->batch);
    spec->rank = batch_rank;
    for (int i = 0; i < pattern->rank; i++) {
        int64_t size = pattern->axes[i].value;
        if (pattern->axes[i].kind == OW_AXIS_ATTR)
            size = line->result->args.value[ow_tensor_count(op) + size].integer;
        else if (tensor_test_data_of(param)->groups_of && i == pattern->rank - 1)
            size = 0; /* until problem_fit_groups */
        else if (pattern->axes[i].kind == OW_AXIS_SYMBOL && line->symbol[size] < 0)
            return fail(line, "%s is missing", op->symbols[size].name);
        else if (pattern->axes[i].kind == OW_AXIS_SYMBOL)
            size = line->symbol[size];
        spec->shape[spec->rank++] = size;
    }
    return OPW_OK;
}

static opw_status choose_strides(const line_parser *line, int index) {
    tensor_spec *spec = &line->result->tensor[index];
    int order[OPW_MAX_RANK] = {0};
    for (int i = 0; i < spec->rank; i++)
        order[i] = line->column_major >> index & 1 ? spec->rank - 1 - i : i;
    if (line->stride_count[index] < 0)
        tensor_spec_make_dense(spec, order);
    else if (line->stride_count[index] != spec->rank)
        return fail(line, "`%s` has %d axes but %d strides", line->op->params[index].info.name,
                    spec->rank, line->stride_count[index]);
    return OPW_OK;
}

static opw_dtype declared_dtype(const line_parser *line, const ow_param *param) {
    const ow_param *like = param->dtype_like;
    if (!like)
        return param->info.dtypes[0];
    const int index = ow_param_index(line->op, like);
    if (like->info.kind == OPW_KIND_TENSOR)
        return line->result->tensor[index].dtype;
    const opw_dtype given = line->result->args.value[index].dtype;
    return given ? given : like->info.default_value.dtype;
}

/* Fills in a tensor's dtype, shape and strides from the op's declaration, without inference. */
static opw_status complete_from_declaration(const line_parser *line, int index) {
    const ow_param *param = &line->op->params[index];
    tensor_spec *spec = &line->result->tensor[index];
    if (!spec->dtype)
        spec->dtype = declared_dtype(line, param);
    if (spec->rank < 0 && param->shape_like) {
        const tensor_spec *like =
            &line->result->tensor[ow_param_index(line->op, param->shape_like)];
        spec->rank = like->rank;
        memcpy(spec->shape, like->shape, sizeof spec->shape);
    } else if (spec->rank < 0) {
        OW_TRY(shape_from_pattern(line, param, spec));
    }
    return choose_strides(line, index);
}

int64_t size_named(const ow_call *call, const char *name) {
    const ow_op *op = call->op;
    for (int i = 0; i < op->symbol_count; i++)
        if (strcmp(name, op->symbols[i].name) == 0)
            return call->symbol[i];
    return call->attr[ow_param_index(op, ow_param_find(op, name)) - ow_tensor_count(op)].integer;
}

opw_status problem_fit_groups(problem *source) {
    const ow_op *op = source->args.op;
    for (int i = 0; i < op->info.input_count; i++) {
        if (!tensor_test_data_of(&op->params[i])->groups_of)
            continue;
        opw_tensor tensors[OW_MAX_TENSORS];
        ow_args args = problem_describe(source, tensors);
        for (int output = op->info.input_count; output < ow_tensor_count(op); output++)
            if (!source->tensor[output].dtype)
                args.value[output].tensor = NULL;
        ow_call call;
        ow_shapes shapes;
        OW_TRY(ow_call_take_inputs(&call, &args, &shapes));
        OW_TRY(groups_fit(&source->tensor[i], &call, i));
    }
    return OPW_OK;
}

/* Has the library infer the outputs and check everything, with packed inputs in plain form. */
static opw_status complete_by_inference(const line_parser *line) {
    const ow_op *op = line->op;
    tensor_spec *specs = line->result->tensor;
    ow_args args = line->result->args;
    opw_tensor tensors[OW_MAX_TENSORS];
    for (int i = 0; i < ow_tensor_count(op); i++) {
        tensors[i] = tensor_spec_describe(&specs[i], NULL);
        args.value[i].tensor = specs[i].is_present && specs[i].dtype ? &tensors[i] : NULL;
    }
    ow_call call;
    ow_shapes shapes;
    OW_TRY(ow_call_take_inputs(&call, &args, &shapes));
    for (int i = 0; i < op->info.input_count; i++)
        if (tensor_test_data_of(&op->params[i])->sample_below)
            specs[i].below = size_named(&call, tensor_test_data_of(&op->params[i])->sample_below);
    for (int i = op->info.input_count; i < ow_tensor_count(op); i++) {
        const opw_shape shape = ow_shapes_output(&shapes, i - op->info.input_count);
        specs[i].is_present &= shape.dtype || specs[i].dtype;
        specs[i].dtype = specs[i].dtype ? specs[i].dtype : shape.dtype;
        if (specs[i].rank < 0) {
            specs[i].rank = shape.ndim;
            memcpy(specs[i].shape, shape.dims, sizeof shape.dims);
        }
        OW_TRY(choose_strides(line, i));
        tensors[i] = tensor_spec_describe(&specs[i], NULL);
        args.value[i].tensor = specs[i].is_present ? &tensors[i] : NULL;
    }
    return ow_call_take_outputs(&call, &args, &shapes);
}

static opw_status complete(line_parser *line) {
    const ow_op *op = line->op;
    tensor_spec *specs = line->result->tensor;
    for (int i = ow_tensor_count(op); i < ow_param_count(op); i++)
        if (!(line->given_attrs >> i & 1) && !ow_param_is(&op->params[i], OPW_PARAM_OPTIONAL))
            return fail(line, "`%s` is missing", op->params[i].info.name);
    bool needs_data = false;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        needs_data |= op->params[i].packed_only;
        if (specs[i].rank >= 0 && pattern_of(&op->params[i]))
            infer_sizes(line, pattern_of(&op->params[i]), &specs[i]);
    }
    for (int i = 0; i < (needs_data ? ow_tensor_count(op) : op->info.input_count); i++)
        if (specs[i].is_present)
            OW_TRY(complete_from_declaration(line, i));
    OW_TRY(problem_fit_groups(line->result));
    return needs_data ? OPW_OK : complete_by_inference(line);
}

const char *problem_line_start(const char *line) {
    const char *prefix = strstr(line, OW_TRACE_PREFIX), *comment = strchr(line, '#');
    return prefix && (!comment || prefix < comment) ? prefix + strlen(OW_TRACE_PREFIX) : line;
}

opw_status problem_parse(problem *result, const char *text) {
    char name[WORD_SIZE];
    text = problem_line_start(text);
    next_word(&text, name);
    const ow_op *op = ow_op_find(name);
    if (!op)
        return OPW_ERROR_ARGUMENT;

    ow_args_init(&result->args, op);
    line_parser line = {.result = result, .op = op, .batch_rank = -1};
    for (int i = 0; i < OW_MAX_SYMBOLS; i++)
        line.symbol[i] = -1;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const ow_param *param = &op->params[i];
        line.stride_count[i] = -1;
        result->tensor[i] = (tensor_spec){
            .is_present = ow_param_is(param, OPW_PARAM_OUTPUT)
                              ? !param->when
                              : !ow_param_is(param, OPW_PARAM_OPTIONAL),
            .is_packed = param->packed_only,
            .rank = -1,
            .groups = GROUPS_DEFAULT,
        };
    }
    OW_TRY(parse_settings(&line, text));
    return complete(&line);
}
