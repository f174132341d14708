/* The last phase of a call: checking its addresses and values, and running it. */
#ifndef OW_CORE_LAUNCH_H
#define OW_CORE_LAUNCH_H

#include "core/plan.h"

/* Binds a plan to other tensors of the same layout, and runs it. `given` may be NULL. */
opw_status ow_plan_run(const opw_plan *plan, const ow_args *args, const opw_exec *given);

/* The rest of a call in one step: plans plan->call, finds a workspace and runs. */
opw_status ow_plan_execute(opw_plan *plan, const ow_args *args);

/* Finds a workspace and runs a CPU plan on `call`, which is the plan's own or was bound to it. */
opw_status ow_plan_execute_on_cpu(const opw_plan *plan, const ow_call *call);

/* Runs a CPU plan on a call that has passed all checks, with a workspace that is known to fit. */
void ow_plan_launch_on_cpu(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                           int threads);

/* Checks and copies a user's opw_exec of any release. `given` may be NULL. */
opw_status ow_take_exec(opw_exec *exec, const opw_exec *given, int device_type, const char *op);

/* Runs a CUDA plan on the tensors that it was made from, with a workspace that is known to fit. */
opw_status ow_plan_enqueue(const opw_plan *plan, const ow_args *args, const opw_exec *exec);

/* Runs the op's reference. */
opw_status ow_call_reference(ow_call *call, const ow_args *args);

#endif
