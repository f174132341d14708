#include "mutations.h"

#include <math.h>

static const opw_dtype DTYPES[] = {OPW_FLOAT32, OPW_BFLOAT16, OPW_FLOAT16, OPW_FLOAT64, OPW_INT8,
                                   OPW_UINT8,   OPW_INT32,    OPW_INT64,   0,           0x22002};

static int held_axes(const tensor_spec *spec) {
    return (int)ow_max(0, ow_min(spec->rank, OPW_MAX_RANK));
}

static void make_dense(tensor_spec *spec) {
    if (spec->rank == held_axes(spec))
        tensor_spec_make_dense(spec, NULL);
    spec->value_count = 0;
}

/* ---- A valid start ---- */

/* One of the op's small or benchmark problems, with any optional tensors that fit it. */
static void choose_start(problem *chosen, const ow_op *op, choices *from) {
    char text[2048];
    ow_text line = ow_text_in(text, sizeof text);
    int cases = 0;
    while (test_data_of(op)->cases[cases])
        cases++;
    if (choose(from, 8) == 7)
        ow_text_add(&line, "%s %s", op->info.name, test_data_of(op)->cases[choose(from, cases)]);
    else
        problem_small(&line, op);
    require(problem_parse(chosen, text) == OPW_OK, "an op's own problems are valid");
    for (int left = choose(from, 8); left > 0; left--) {
        const ow_param *param = &op->params[choose(from, ow_tensor_count(op))];
        const size_t length = line.length;
        ow_text_add(&line, " %s=%s", param->info.name, param->packed_by ? "packed" : "auto");
        problem longer;
        if (problem_parse(&longer, text) == OPW_OK)
            *chosen = longer;
        else
            text[line.length = length] = '\0';
    }
}

/* ---- Mutations. Each may spread to all tensors, so that it can pass the checks ---- */

typedef void mutation(problem *it, tensor_spec *spec, choices *from);

static void change_size_everywhere(problem *it, tensor_spec *spec, choices *from) {
    const ow_op *op = it->args.op;
    const int64_t old = spec->shape[choose(from, held_axes(spec))], size = choose_integer(from);
    for (int i = 0; i < ow_tensor_count(op); i++) {
        tensor_spec *other = &it->tensor[i];
        other->below = other->below == old && size >= 0 ? ow_min(size, INT32_MAX) : other->below;
        for (int axis = 0; axis < held_axes(other); axis++)
            if (other->shape[axis] == old) {
                other->shape[axis] = size;
                make_dense(other);
            }
    }
    for (int i = ow_tensor_count(op); i < ow_param_count(op); i++)
        if (op->params[i].info.kind == OPW_KIND_INT && it->args.value[i].integer == old)
            it->args.value[i].integer = size;
}

static void change_dtype(problem *it, tensor_spec *spec, choices *from) {
    const opw_dtype old = spec->dtype, dtype = spec->dtype = CHOOSE_FROM(from, DTYPES);
    const bool spreads = choose(from, 2);
    for (int i = 0; spreads && i < ow_tensor_count(it->args.op); i++)
        if (it->tensor[i].dtype == old)
            it->tensor[i].dtype = dtype;
}

static void change_shape(problem *it, tensor_spec *spec, choices *from) {
    (void)it;
    if (choose(from, 2)) {
        spec->shape[choose(from, held_axes(spec))] = choose_integer(from);
    } else {
        spec->rank = choose(from, OPW_MAX_RANK + 3) - 1;
        spec->is_present = true;
        spec->dtype = spec->dtype ? spec->dtype : CHOOSE_FROM(from, DTYPES);
        for (int axis = 0; axis < held_axes(spec); axis++)
            spec->shape[axis] = choose_integer(from);
    }
    make_dense(spec);
}

static void change_strides(problem *it, tensor_spec *spec, choices *from) {
    (void)it;
    int order[OPW_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    const int axis = choose(from, held_axes(spec)), other = choose(from, held_axes(spec));
    order[axis] = other;
    order[other] = axis;
    switch (choose(from, 3)) {
    case 0: spec->strides[axis] = choose_integer(from); break;
    case 1: spec->strides[axis] = (int64_t)(0 - (uint64_t)spec->strides[axis]); break;
    default:
        if (spec->rank == held_axes(spec))
            tensor_spec_make_dense(spec, order);
    }
}

static void leave_out(problem *it, tensor_spec *spec, choices *from) {
    (void)it, (void)from;
    spec->is_present = false;
}

static void change_attr(problem *it, tensor_spec *spec, choices *from) {
    static const double REALS[] = {0, 1, -1, 0.5, 1e-5, 1e30, -1e30, 1e300, INFINITY, NAN};
    const ow_op *op = it->args.op;
    (void)spec;
    if (op->info.attr_count == 0)
        return;
    const int index = ow_tensor_count(op) + choose(from, op->info.attr_count);
    const opw_param_info *info = &op->params[index].info;
    opw_value *value = &it->args.value[index];
    int count = 0;
    switch (info->kind) {
    case OPW_KIND_FLOAT: value->real = CHOOSE_FROM(from, REALS); break;
    case OPW_KIND_DTYPE: value->dtype = CHOOSE_FROM(from, DTYPES); break;
    case OPW_KIND_STRING:
        while (info->choices[count])
            count++;
        value->string = choose(from, 8) ? info->choices[choose(from, count + 1)] : "%s";
        break;
    default: value->integer = choose_integer(from);
    }
}

static void fit_outputs(problem *it, tensor_spec *spec, choices *from) {
    const ow_op *op = it->args.op;
    opw_tensor tensors[OW_MAX_TENSORS];
    opw_arg list[OW_MAX_ARGS];
    opw_shape shapes[OW_MAX_TENSORS];
    ow_args args = problem_describe(it, tensors);
    for (int i = op->info.input_count; i < ow_tensor_count(op); i++)
        args.value[i].tensor = NULL;
    const size_t count = args_as_list(list, &args);
    (void)from;
    if (opw_call_infer(op->info.name, list, count, shapes, OW_MAX_TENSORS) != OPW_OK)
        return;
    for (int i = 0; i < op->info.output_count; i++) {
        spec = &it->tensor[op->info.input_count + i];
        spec->is_present &= shapes[i].dtype != 0;
        spec->dtype = shapes[i].dtype;
        spec->rank = shapes[i].ndim;
        memcpy(spec->shape, shapes[i].dims, sizeof spec->shape);
        make_dense(spec);
    }
}

void choose_problem(problem *chosen, choices *from) {
    static mutation *const MUTATIONS[] = {change_size_everywhere,
                                          change_dtype,
                                          change_shape,
                                          change_strides,
                                          leave_out,
                                          change_attr,
                                          fit_outputs};
    int ops = 0;
    while (ow_registry[ops])
        ops++;
    const ow_op *op = ow_registry[choose(from, ops)];
    OW_ASSUME(op);
    *chosen = (problem){0};
    choose_start(chosen, op, from);
    for (int left = choose(from, 12); left > 0; left--) {
        tensor_spec *spec = &chosen->tensor[choose(from, ow_tensor_count(op))];
        CHOOSE_FROM(from, MUTATIONS)(chosen, spec, from);
    }
    if (choose(from, 4) != 3)
        (void)problem_fit_groups(chosen); /* it fails where a mutation has made the call invalid */
    if (choose(from, 4) != 3)
        fit_outputs(chosen, NULL, from);
}

void mutate_values(instance *made, choices *from) {
    for (int left = choose(from, 8); left > 0; left--) {
        const buffer *it = &made->tensor[choose(from, made->args.op->info.input_count)];
        const int64_t size = it->spec.dtype == OPW_UINT8 ? 4 : ow_dtype_size(it->spec.dtype);
        const int64_t at = choose(from, 256), value = choose_integer(from);
        if (it->bytes && (int64_t)it->bytes >= size)
            memcpy((char *)it->tensor.data + at % ((int64_t)it->bytes / size) * size, &value,
                   (size_t)size);
    }
}
