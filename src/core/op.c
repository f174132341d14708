#include "core/op.h"

#include "base/status.h"

/* aclnn's prototypes add a parameter's role to its name. */
static const char *role_of(const ow_param *param) {
    return ow_param_is(param, OPW_PARAM_OUTPUT)     ? "Out"
           : ow_param_is(param, OPW_PARAM_IN_PLACE) ? "Ref"
           : param->info.kind == OPW_KIND_TENSOR && ow_param_is(param, OPW_PARAM_OPTIONAL)
               ? "Optional"
               : "";
}

static bool answers_to(const char *name, const char *current, const char *legacy) {
    return strcmp(name, current) == 0 || (legacy && strcmp(name, legacy) == 0);
}

/* Whether the names have a run of five letters in common. */
static bool resembles(const char *given, const char *name) {
    enum { RUN = 5 };
    for (; strlen(name) >= RUN; name++) {
        char run[RUN + 1] = {0};
        if (strstr(given, memcpy(run, name, RUN)))
            return true;
    }
    return false;
}

const ow_op *ow_op_find(const char *name) {
    name = name ? name : "";
    int similar = 0;
    for (const ow_op *const *op = ow_registry; *op; op++)
        if (answers_to(name, (*op)->info.name, (*op)->info.legacy_name))
            return *op;
    for (const ow_op *const *op = ow_registry; *op; op++)
        similar += resembles(name, (*op)->info.name);
    ow_text text = ow_error_begin("opwright");
    ow_text_add(&text, "no op is called \"%.64s\"%s", name, similar ? "; perhaps " : "");
    for (int i = 0, listed = 0; ow_registry[i]; i++)
        if (resembles(name, ow_registry[i]->info.name)) {
            ow_text_add_choice(&text, ow_registry[i]->info.name, listed, listed + 1 == similar);
            listed++;
        }
    return NULL;
}

const ow_param *ow_param_find(const ow_op *op, const char *name) {
    for (int i = 0; i < ow_param_count(op); i++)
        if (answers_to(name, op->params[i].info.name, op->params[i].info.legacy_name))
            return &op->params[i];
    for (int i = 0; op->info.legacy_name && i < ow_param_count(op); i++) {
        const ow_param *param = &op->params[i];
        const char *stem = param->info.legacy_name ? param->info.legacy_name : param->info.name;
        if (strncmp(name, stem, strlen(stem)) == 0 &&
            strcmp(name + strlen(stem), role_of(param)) == 0)
            return param;
    }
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
