/* The third step of a planned call: giving the plan's tensors their addresses. */
#ifndef OW_CORE_BIND_H
#define OW_CORE_BIND_H

#include "core/plan.h"

/* Fills `call` from `args`, which must be what was planned in all but their addresses. */
opw_status ow_bind(ow_call *call, const opw_plan *plan, const ow_args *args);

#endif
