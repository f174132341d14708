/* The shorthands of the generated tables. */
#ifndef OW_CORE_TABLE_H
#define OW_CORE_TABLE_H

#include "core/entry.h"

/* Starts an ow_param. OW_ARGS is the op's public argument struct. */
#define OW_PARAM(field, its_kind)                                                                  \
    .info.name = #field, .info.kind = its_kind, .offset = offsetof(OW_ARGS, field),                \
    .size = sizeof(__typeof__(((OW_ARGS *)NULL)->field))

#define OW_PATTERN(text, has_batch, rank, ...)                                                     \
    &(const ow_pattern) {                                                                          \
        text, has_batch, rank, (const ow_axis_rule[]) {                                            \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }

/* The six public functions of an op. */
#define OW_ENTRY_POINTS(op)                                                                        \
    opw_status opw_##op(const opw_##op##_args *args) {                                             \
        return ow_entry_call(&ow_##op##_op, args);                                                 \
    }                                                                                              \
    opw_status opw_##op##_infer(const opw_##op##_args *args, opw_shape *shapes, size_t count) {    \
        return ow_entry_infer(&ow_##op##_op, args, shapes, count);                                 \
    }                                                                                              \
    opw_status opw_##op##_plan(const opw_##op##_args *args, opw_plan **plan) {                     \
        return ow_entry_plan(&ow_##op##_op, args, plan);                                           \
    }                                                                                              \
    opw_status opw_##op##_run(const opw_plan *plan, const opw_##op##_args *args,                   \
                              const opw_exec *exec) {                                              \
        return ow_entry_run(&ow_##op##_op, plan, args, exec);                                      \
    }                                                                                              \
    opw_status opw_##op##_record(opw_program *program, const opw_##op##_args *args) {              \
        return ow_entry_record(&ow_##op##_op, program, args);                                      \
    }                                                                                              \
    opw_status opw_##op##_reference(const opw_##op##_args *args) {                                 \
        return ow_entry_reference(&ow_##op##_op, args);                                            \
    }

#endif
