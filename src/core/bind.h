/* The third phase of a planned call: giving the plan's tensors their addresses. */
#ifndef OW_CORE_BIND_H
#define OW_CORE_BIND_H

#include "core/plan.h"

/* Fills `call` from `args`, which must be what was planned in all but their addresses. */
opw_status ow_bind(ow_call *call, const opw_plan *plan, const ow_args *args);

/* The two halves of its fast path. They set no error, and may miss arguments that are only spelled
 * differently. The first fills all of `call` but its tensors, the second those that have a bit in
 * `tensors`, so that a binding can allocate outputs once it knows that the inputs fit. */
bool ow_bind_attrs_if_same(ow_call *call, const ow_call *planned, const ow_args *args);
bool ow_bind_tensors_if_same(ow_call *call, const ow_call *planned, const ow_args *args,
                             uint64_t tensors);

#endif
