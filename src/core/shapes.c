#include "core/shapes.h"

#include <assert.h>
#include <inttypes.h>

#include "base/status.h"

/* ---- Arithmetic ---- */

ow_dim ow_dim_apply(ow_shapes *shapes, ow_dim left, ow_dim_operator operation, ow_dim right) {
    int64_t size = 0;
    bool overflows = false;
    switch (operation) {
    case OW_ADD: overflows = __builtin_add_overflow(left.size, right.size, &size); break;
    case OW_MULTIPLY: overflows = __builtin_mul_overflow(left.size, right.size, &size); break;
    case OW_FLOOR_DIVIDE: size = left.size / right.size; break;
    case OW_MINIMUM: size = ow_min(left.size, right.size); break;
    }
    assert(shapes->step_count < OW_MAX_DIM_STEPS);
    if (overflows || shapes->step_count == OW_MAX_DIM_STEPS) {
        shapes->overflowed = true;
        return ow_dim_constant(1);
    }
    shapes->step[shapes->step_count] = (ow_dim_step){operation, left, right};
    return (ow_dim){size, OW_DIM_STEP, (int16_t)shapes->step_count++, 0};
}

ow_dim ow_dim_ceil_div(ow_shapes *shapes, ow_dim dim, int64_t divisor) {
    const ow_dim raised = ow_dim_apply(shapes, dim, OW_ADD, ow_dim_constant(divisor - 1));
    return ow_dim_apply(shapes, raised, OW_FLOOR_DIVIDE, ow_dim_constant(divisor));
}

/* ---- Symbols ---- */

static void bind(ow_shapes *shapes, int64_t symbol, ow_dim dim) {
    shapes->bound |= 1u << symbol;
    shapes->symbol[symbol] = dim;
    shapes->call->symbol[symbol] = dim.size;
}

void ow_shapes_bind(ow_shapes *shapes, int symbol, ow_dim dim) {
    const int number = shapes->call->op->names[symbol].symbol;
    if (number)
        bind(shapes, number - 1, dim);
}

void ow_shapes_set(ow_shapes *shapes, int output, int rank, const ow_dim *dims) {
    const ow_op *op = shapes->call->op;
    const int index = op->names[output].param - 1 - op->info.input_count;
    assert(index >= 0 && index < op->info.output_count && rank <= OPW_MAX_RANK);
    ow_inferred *shape = &shapes->output[index];
    shape->rank = rank;
    for (int axis = 0; axis < rank; axis++)
        shape->dims[axis] = dims[axis];
}

static bool is_known(const ow_shapes *shapes, const ow_axis_rule *rule) {
    return rule->kind != OW_AXIS_SYMBOL || shapes->bound >> rule->value & 1;
}

static ow_dim dim_by_rule(const ow_shapes *shapes, const ow_axis_rule *rule) {
    switch (rule->kind) {
    case OW_AXIS_SYMBOL: return shapes->symbol[rule->value];
    case OW_AXIS_ATTR: return ow_dim_constant(shapes->call->attr[rule->value].integer);
    default: return ow_dim_constant(rule->value);
    }
}

static void take_leading_axes(ow_inferred *shape, const ow_call *call, const ow_view *input,
                              int rank) {
    shape->rank = rank;
    for (int axis = 0; axis < rank; axis++)
        shape->dims[axis] = ow_dim_of(call, input, axis);
}

static opw_shape sizes_of(const ow_inferred *shape) {
    opw_shape sizes = {.ndim = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++)
        sizes.dims[axis] = shape->dims[axis].size;
    return sizes;
}

opw_shape ow_shapes_output(const ow_shapes *shapes, int output) {
    opw_shape sizes = sizes_of(&shapes->output[output]);
    sizes.dtype = shapes->output[output].dtype;
    return sizes;
}

/* ---- Inputs ---- */

opw_status ow_fail_on_shape(const ow_call *call, const ow_view *input, const char *want) {
    ow_text text = ow_error_begin(call->op->info.name);
    ow_text_add(&text, "`%s` must have shape %s, got ", ow_call_name_of(call, input), want);
    ow_text_add_dims(&text, input->rank, input->shape);
    return OPW_ERROR_ARGUMENT;
}

opw_status ow_expect_shape(const ow_call *call, const ow_view *input, const char *axes, int rank,
                           const int64_t *sizes) {
    if (!input || ow_view_has_shape(input, rank, sizes))
        return OPW_OK;
    char want[256];
    ow_text text = ow_text_in(want, sizeof want);
    if (axes)
        ow_text_add(&text, "%s = ", axes);
    ow_text_add_dims(&text, rank, sizes);
    return ow_fail_on_shape(call, input, want);
}

static void add_origin(ow_text *text, const ow_op *op, ow_dim dim) {
    if (dim.origin == OW_DIM_INPUT)
        ow_text_add(text, " as in `%s`", op->params[dim.index].info.name);
}

/* "`b` must have shape [k, n] with k = 64 as in `a`, got [32,8]" */
static opw_status fail_on_pattern(const ow_shapes *shapes, int input, const ow_axis_rule *broken,
                                  bool batch_differs) {
    const ow_op *op = shapes->call->op;
    const ow_view *view = &shapes->call->tensor[input];
    ow_text text = ow_error_begin(op->info.name);
    ow_text_add(&text, "`%s` must have shape %s", op->params[input].info.name,
                op->params[input].pattern->text);
    if (batch_differs) {
        const opw_shape batch = sizes_of(&shapes->batch);
        ow_text_add(&text, " with ... = ");
        ow_text_add_dims(&text, batch.ndim, batch.dims);
        if (batch.ndim > 0)
            add_origin(&text, op, shapes->batch.dims[0]);
    } else if (broken && broken->kind != OW_AXIS_CONSTANT) {
        const ow_dim want = dim_by_rule(shapes, broken);
        ow_text_add(&text, " with %s = %" PRId64,
                    broken->kind == OW_AXIS_SYMBOL
                        ? op->symbols[broken->value].name
                        : op->params[ow_tensor_count(op) + broken->value].info.name,
                    want.size);
        add_origin(&text, op, want);
    }
    ow_text_add(&text, ", got ");
    ow_text_add_dims(&text, view->rank, view->shape);
    return OPW_ERROR_ARGUMENT;
}

static opw_status match_pattern(ow_shapes *shapes, int input) {
    const ow_call *call = shapes->call;
    const ow_pattern *pattern = call->op->params[input].pattern;
    const ow_view *view = &call->tensor[input];
    const int batch_rank = view->rank - pattern->rank;
    if (batch_rank < 0 || (batch_rank > 0 && !pattern->has_batch))
        return fail_on_pattern(shapes, input, NULL, false);

    if (pattern->has_batch) {
        if (shapes->batch.rank < 0)
            take_leading_axes(&shapes->batch, call, view, batch_rank);
        bool same = batch_rank == shapes->batch.rank;
        for (int axis = 0; same && axis < batch_rank; axis++)
            same = view->shape[axis] == shapes->batch.dims[axis].size;
        if (!same)
            return fail_on_pattern(shapes, input, NULL, true);
    }
    for (int i = 0; i < pattern->rank; i++) {
        const ow_axis_rule *rule = &pattern->axes[i];
        const ow_dim dim = ow_dim_of(call, view, batch_rank + i);
        if (!is_known(shapes, rule))
            bind(shapes, rule->value, dim);
        else if (dim.size != dim_by_rule(shapes, rule).size)
            return fail_on_pattern(shapes, input, rule, false);
    }
    return OPW_OK;
}

static opw_status match_like(const ow_call *call, int input) {
    const ow_param *param = &call->op->params[input];
    const ow_view *view = &call->tensor[input];
    const ow_view *model = &call->tensor[ow_param_index(call->op, param->shape_like)];
    if (ow_view_has_shape(view, model->rank, model->shape))
        return OPW_OK;
    ow_text text = ow_error_begin(call->op->info.name);
    ow_text_add(&text, "`%s` must have shape ", param->info.name);
    ow_text_add_dims(&text, model->rank, model->shape);
    ow_text_add(&text, " like `%s`, got ", param->shape_like->info.name);
    ow_text_add_dims(&text, view->rank, view->shape);
    return OPW_ERROR_ARGUMENT;
}

static opw_status check_limits(const ow_shapes *shapes) {
    const ow_op *op = shapes->call->op;
    for (int i = 0; i < op->symbol_count; i++)
        if (shapes->call->symbol[i] > op->symbols[i].max) {
            ow_text text = ow_error_begin(op->info.name);
            ow_text_add(&text, "%s must be at most %" PRId64 ", got %" PRId64, op->symbols[i].name,
                        op->symbols[i].max, shapes->symbol[i].size);
            add_origin(&text, op, shapes->symbol[i]);
            return OPW_ERROR_ARGUMENT;
        }
    return OPW_OK;
}

/* ---- Outputs ---- */

static opw_status infer_output(ow_shapes *shapes, int output) {
    const ow_call *call = shapes->call;
    const ow_op *op = call->op;
    const ow_param *param = &op->params[op->info.input_count + output];
    ow_inferred *shape = &shapes->output[output];
    if (param->shape_like) {
        const ow_view *model = ow_call_tensor(call, ow_param_index(op, param->shape_like));
        if (model) /* else this is the gradient of an absent input */
            take_leading_axes(shape, call, model, model->rank);
    } else if (param->pattern) {
        for (int i = 0; param->pattern->has_batch && i < shapes->batch.rank; i++)
            shape->dims[shape->rank++] = shapes->batch.dims[i];
        if (shape->rank + param->pattern->rank > OPW_MAX_RANK)
            return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`%s` would have more than %d axes",
                           param->info.name, OPW_MAX_RANK);
        for (int i = 0; i < param->pattern->rank; i++)
            shape->dims[shape->rank++] = dim_by_rule(shapes, &param->pattern->axes[i]);
    }

    int64_t numel = 1;
    bool overflows = shapes->overflowed;
    for (int axis = 0; axis < shape->rank; axis++)
        overflows |= __builtin_mul_overflow(numel, ow_max(shape->dims[axis].size, 1), &numel);
    if (overflows || numel > OW_MAX_BYTES)
        return ow_fail(OPW_ERROR_ARGUMENT, op->info.name, "`%s` would be larger than 2^56 bytes",
                       param->info.name);
    return OPW_OK;
}

opw_status ow_shapes_infer(ow_shapes *shapes, ow_call *call) {
    const ow_op *op = call->op;
    shapes->call = call;
    shapes->overflowed = false;
    shapes->bound = 0;
    shapes->batch.rank = -1;
    shapes->step_count = 0;
    for (int i = 0; i < op->symbol_count; i++) {
        shapes->symbol[i] = ow_dim_constant(0);
        call->symbol[i] = 0;
    }
    for (int i = 0; i < op->info.output_count; i++)
        shapes->output[i].rank = 0;

    for (int i = 0; i < op->info.input_count; i++) {
        const ow_param *param = &op->params[i];
        const ow_view *view = ow_call_tensor(call, i);
        if (!view || (param->packed_by && ow_is_packed(view)))
            continue;
        if (param->pattern)
            OW_TRY(match_pattern(shapes, i));
        else if (param->shape_like)
            OW_TRY(match_like(call, i));
    }
    OW_TRY(check_limits(shapes));
    if (op->infer)
        OW_TRY(op->infer(call, shapes));
    for (int i = 0; i < op->info.output_count; i++)
        OW_TRY(infer_output(shapes, i));
    return OPW_OK;
}
