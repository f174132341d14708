/* What the generated entry points call. `fields` is the op's public argument struct. */
#ifndef OW_CORE_ENTRY_H
#define OW_CORE_ENTRY_H

#include "core/op.h"

opw_status ow_entry_call(const ow_op *op, const void *fields);
opw_status ow_entry_reference(const ow_op *op, const void *fields);
opw_status ow_entry_infer(const ow_op *op, const void *fields, opw_shape *shapes, size_t count);
opw_status ow_entry_plan(const ow_op *op, const void *fields, opw_plan **plan);
opw_status ow_entry_run(const ow_op *op, const opw_plan *plan, const void *fields,
                        const opw_exec *exec);
opw_status ow_entry_record(const ow_op *op, opw_program *program, const void *fields);

#endif
