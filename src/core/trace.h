/* OPWRIGHT_VERBOSE: one line per call on stderr. */
#ifndef OW_CORE_TRACE_H
#define OW_CORE_TRACE_H

#include "core/plan.h"

/* What a line starts with. opwright-bench skips it, and all from the "#" on. */
#define OW_TRACE_PREFIX "opwright:"

bool ow_trace_is_on(void);
void ow_trace(const opw_plan *plan, const ow_call *call, double seconds);

#endif
