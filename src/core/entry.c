/* The six public verbs, for typed structs and for by-name lists. */
#include "core/entry.h"

#include <stdlib.h>

#include "base/status.h"
#include "core/launch.h"
#include "core/program/program.h"

static opw_status call(const ow_args *args) {
    opw_plan plan;
    OW_TRY(ow_call_init(&plan.call, args));
    return ow_plan_execute(&plan, args);
}

static opw_status reference(const ow_args *args) {
    ow_call checked;
    OW_TRY(ow_call_init(&checked, args));
    return ow_call_reference(&checked, args);
}

static opw_status infer(const ow_args *args, opw_shape *outputs, size_t count) {
    if (!outputs && count)
        return ow_fail(OPW_ERROR_ARGUMENT, args->op->info.name, "`shapes` is NULL");
    ow_call checked;
    ow_shapes shapes;
    OW_TRY(ow_call_take_inputs(&checked, args, &shapes));
    for (int i = 0; i < args->op->info.output_count && (size_t)i < count; i++)
        outputs[i] = ow_shapes_output(&shapes, i);
    return OPW_OK;
}

static opw_status make_plan(const ow_args *args, opw_plan **result) {
    if (!result)
        return ow_fail(OPW_ERROR_ARGUMENT, args->op->info.name, "`plan` is NULL");
    opw_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, args->op->info.name, "no memory for a plan");
    opw_status status = ow_call_init(&plan->call, args);
    if (status == OPW_OK)
        status = ow_plan_choose(plan, args);
    if (status != OPW_OK) {
        free(plan);
        return status;
    }
    ow_plan_name_kernel(plan);
    *result = plan;
    return OPW_OK;
}

/* ---- Typed ---- */

opw_status ow_entry_call(const ow_op *op, const void *fields) {
    ow_args args;
    OW_TRY(ow_args_from_struct(&args, op, fields));
    return call(&args);
}

opw_status ow_entry_reference(const ow_op *op, const void *fields) {
    ow_args args;
    OW_TRY(ow_args_from_struct(&args, op, fields));
    return reference(&args);
}

opw_status ow_entry_infer(const ow_op *op, const void *fields, opw_shape *shapes, size_t count) {
    ow_args args;
    OW_TRY(ow_args_from_struct(&args, op, fields));
    return infer(&args, shapes, count);
}

opw_status ow_entry_plan(const ow_op *op, const void *fields, opw_plan **plan) {
    if (plan)
        *plan = NULL;
    ow_args args;
    OW_TRY(ow_args_from_struct(&args, op, fields));
    return make_plan(&args, plan);
}

opw_status ow_entry_run(const ow_op *op, const opw_plan *plan, const void *fields,
                        const opw_exec *exec) {
    ow_args args;
    OW_TRY(ow_args_from_struct(&args, op, fields));
    return ow_plan_run(plan, &args, exec);
}

opw_status ow_entry_record(const ow_op *op, opw_program *program, const void *fields) {
    ow_args args;
    OW_TRY(ow_args_from_struct(&args, op, fields));
    return ow_program_record(program, &args);
}

/* ---- By name ---- */

static opw_status args_by_name(ow_args *args, const char *name, const opw_arg *list, size_t count) {
    const ow_op *op = ow_op_find(name);
    return op ? ow_args_from_list(args, op, list, count) : OPW_ERROR_ARGUMENT;
}

opw_status opw_call(const char *op, const opw_arg *list, size_t count) {
    ow_args args;
    OW_TRY(args_by_name(&args, op, list, count));
    return call(&args);
}

opw_status opw_call_reference(const char *op, const opw_arg *list, size_t count) {
    ow_args args;
    OW_TRY(args_by_name(&args, op, list, count));
    return reference(&args);
}

opw_status opw_call_infer(const char *op, const opw_arg *list, size_t count, opw_shape *shapes,
                          size_t shape_count) {
    ow_args args;
    OW_TRY(args_by_name(&args, op, list, count));
    return infer(&args, shapes, shape_count);
}

opw_status opw_call_plan(const char *op, const opw_arg *list, size_t count, opw_plan **plan) {
    if (plan)
        *plan = NULL;
    ow_args args;
    OW_TRY(args_by_name(&args, op, list, count));
    return make_plan(&args, plan);
}

opw_status opw_call_run(const opw_plan *plan, const opw_arg *list, size_t count,
                        const opw_exec *exec) {
    if (!plan)
        return ow_fail(OPW_ERROR_ARGUMENT, "opwright", "`plan` is NULL");
    ow_args args;
    OW_TRY(ow_args_from_list(&args, plan->call.op, list, count));
    return ow_plan_run(plan, &args, exec);
}

opw_status opw_call_record(opw_program *program, const char *op, const opw_arg *list,
                           size_t count) {
    ow_args args;
    OW_TRY(args_by_name(&args, op, list, count));
    return ow_program_record(program, &args);
}
