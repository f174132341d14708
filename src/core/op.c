#include "core/op.h"

#include "core/status.h"

static bool answers_to(const char *name, const char *current, const char *legacy) {
    return strcmp(name, current) == 0 || (legacy && strcmp(name, legacy) == 0);
}

const ow_op *ow_op_find(const char *name) {
    for (const ow_op *const *op = ow_registry; name && *op; op++)
        if (answers_to(name, (*op)->info.name, (*op)->info.legacy_name))
            return *op;
    ow_text text = ow_error_begin("opwright");
    ow_text_add(&text, "no op is called \"%.64s\"; expected ", name ? name : "");
    for (int i = 0; ow_registry[i]; i++)
        ow_text_add_choice(&text, ow_registry[i]->info.name, i, !ow_registry[i + 1]);
    return NULL;
}

const ow_param *ow_param_find(const ow_op *op, const char *name) {
    for (int i = 0; i < ow_param_count(op); i++)
        if (answers_to(name, op->params[i].info.name, op->params[i].info.legacy_name))
            return &op->params[i];
    return NULL;
}

const opw_op_info *opw_op_at(size_t index) {
    const ow_op *const *op = ow_registry;
    for (; *op && index > 0; index--)
        op++;
    return *op ? &(*op)->info : NULL;
}

const opw_op_info *opw_op_find(const char *name) {
    const ow_op *op = ow_op_find(name);
    return op ? &op->info : NULL;
}

const opw_param_info *opw_op_param(const opw_op_info *info, size_t index) {
    const ow_op *op = (const ow_op *)info; /* its first member */
    return op && index < (size_t)ow_param_count(op) ? &op->params[index].info : NULL;
}
