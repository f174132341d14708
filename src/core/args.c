#include "core/args.h"

#include "base/status.h"

/* How every opw_<op>_args begins. */
typedef struct args_head {
    size_t size;
    int64_t threads;
} args_head;

static void init_options(ow_args *args, const ow_op *op) {
    args->op = op;
    args->threads = 0;
    args->host_threads = 0;
    args->is_symbolic = args->is_wide = args->marks_refusal = args->has_crew = false;
    args->progress = NULL;
}

static opw_value default_of(const ow_param *param) {
    return param->info.kind == OPW_KIND_DTYPE ? (opw_value){NULL} : param->info.default_value;
}

void ow_args_init(ow_args *args, const ow_op *op) {
    init_options(args, op);
    for (int i = 0; i < ow_param_count(op); i++)
        args->value[i] = default_of(&op->params[i]);
}

opw_status ow_check_struct_size(const void *fields, size_t least, size_t known, const char *op,
                                const char *name) {
    enum { LARGEST = 4096 };
    if (!fields)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`%s` is NULL", name);
    const size_t size = *(const size_t *)fields;
    if (size < least || size > LARGEST)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` has size %zu; start from its _defaults() function", name, size);
    for (size_t at = known; at < size; at++)
        if (((const char *)fields)[at])
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`%s` uses fields that are newer than this library (%s)", name,
                           opw_version());
    return OPW_OK;
}

/* A field starts a slot of 8 bytes, of which the rest is padding with any content. */
static opw_value read_field(const void *fields, const ow_param *param) {
    opw_value value;
    memcpy(&value, (const char *)fields + param->offset, sizeof value);
    if (param->size < sizeof value)
        value.integer &= (INT64_C(1) << 8 * param->size) - 1;
    return value;
}

opw_status ow_args_from_struct(ow_args *args, const ow_op *op, const void *fields) {
    OW_TRY(ow_check_struct_size(fields, sizeof(args_head), op->args_size, op->info.name, "args"));
    const args_head head = *(const args_head *)fields;
    init_options(args, op);
    args->threads = head.threads;
    for (int i = 0, count = ow_param_count(op); i < count; i++) {
        const ow_param *param = &op->params[i];
        const bool is_given = param->offset + sizeof(opw_value) <= head.size;
        args->value[i] = is_given ? read_field(fields, param) : default_of(param);
    }
    return OPW_OK;
}

static const char *kind_name(opw_kind kind) {
    static const char *const names[] = {"a tensor", "an integer", "a float",
                                        "a bool",   "a string",   "a dtype"};
    return (unsigned)kind < OW_COUNT(names) ? names[kind] : "an unknown kind";
}

static opw_status take_value(opw_value *value, opw_kind kind, const opw_arg *arg, const char *op) {
    if (kind == OPW_KIND_FLOAT && arg->kind == OPW_KIND_INT)
        value->real = (double)arg->value.integer;
    else if (kind == arg->kind)
        *value = arg->value;
    else
        return ow_fail(OPW_ERROR_TYPE, op, "`%s` must be %s, got %s", arg->name, kind_name(kind),
                       kind_name(arg->kind));
    return OPW_OK;
}

static bool is_ignored(const ow_op *op, const char *name) {
    for (const char *const *ignored = op->ignored_legacy_attrs; ignored && *ignored; ignored++)
        if (strcmp(*ignored, name) == 0)
            return true;
    return false;
}

static opw_status fail_on_name(const ow_op *op, const char *name) {
    ow_text text = ow_error_begin(op->info.name);
    ow_text_add(&text, "no argument is called `%.64s`; expected ", name);
    for (int i = 0; i < ow_param_count(op); i++)
        ow_text_add_choice(&text, op->params[i].info.name, i, i + 1 == ow_param_count(op));
    return OPW_ERROR_TYPE;
}

opw_status ow_args_from_list(ow_args *args, const ow_op *op, const opw_arg *list, size_t count) {
    const char *op_name = op->info.name;
    if (!list && count)
        return ow_fail(OPW_ERROR_ARGUMENT, op_name, "`args` is NULL");
    ow_args_init(args, op);
    uint64_t given = 0;
    for (size_t at = 0; at < count; at++) {
        const opw_arg *arg = &list[at];
        if (!arg->name)
            return ow_fail(OPW_ERROR_ARGUMENT, op_name, "argument %zu has no name", at);
        const ow_param *param = ow_param_find(op, arg->name);
        if (param) {
            const int i = ow_param_index(op, param);
            if (given >> i & 1)
                return ow_fail(OPW_ERROR_TYPE, op_name, "`%s` is given twice", param->info.name);
            given |= UINT64_C(1) << i;
            OW_TRY(take_value(&args->value[i], param->info.kind, arg, op_name));
        } else if (strcmp(arg->name, "threads") == 0) {
            opw_value threads;
            OW_TRY(take_value(&threads, OPW_KIND_INT, arg, op_name));
            args->threads = threads.integer;
        } else if (!is_ignored(op, arg->name)) {
            return fail_on_name(op, arg->name);
        }
    }
    for (int i = ow_tensor_count(op); i < ow_param_count(op); i++)
        if (!(given >> i & 1) && !ow_param_is(&op->params[i], OPW_PARAM_OPTIONAL))
            return ow_fail(OPW_ERROR_TYPE, op_name, "`%s` is missing", op->params[i].info.name);
    return OPW_OK;
}
