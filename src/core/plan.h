/* Planning and running a checked call. */
#ifndef OW_CORE_PLAN_H
#define OW_CORE_PLAN_H

#include "core/call.h"
#include "core/cpu.h"
#include "core/gpu.h"
#include "core/parallel.h"

enum { OW_PLAN_STATE_BYTES = 1024 };

struct opw_plan {
    /* Given to the op's `plan`. */
    ow_call call;
    ow_cpu cpu;
    ow_gpu gpu; /* in place of `cpu`, for a call on CUDA */
    int pool_size;

    /* Set by it. */
    int threads; /* starts at pool_size; lower it for small work */
    const char *kernel;
    ow_isa isa;
    int64_t shared_bytes, scratch_bytes;                   /* see ow_team, and ow_queue for CUDA */
    void (*describe)(const opw_plan *plan, ow_text *text); /* the tiling, if there is one */
    bool checks_values;                          /* on CUDA: whether a kernel may refuse the run */
    alignas(16) char state[OW_PLAN_STATE_BYTES]; /* whatever its `run` needs */

    char kernel_name[64]; /* for opw_plan_kernel */
};

/* Plans plan->call, which has passed ow_call_init. */
opw_status ow_plan_choose(opw_plan *plan, const ow_args *args);

/* The rest of a one-step call: check the data, plan, find a workspace, run. */
opw_status ow_plan_execute(opw_plan *plan, const ow_args *args);

/* Runs a plan on other tensors of the same layout. `given` may be NULL. */
opw_status ow_plan_run(const opw_plan *plan, const ow_args *args, const opw_exec *given);

/* Runs a CUDA plan on the tensors that it was made from, with a workspace that is known to fit. */
opw_status ow_plan_enqueue(const opw_plan *plan, const ow_args *args, const opw_exec *exec);

/* Checks the data and runs the op's reference. */
opw_status ow_call_reference(ow_call *call, const ow_args *args);

void ow_text_add_kernel(ow_text *text, const opw_plan *plan);
void ow_text_add_tiling(ow_text *text, const opw_plan *plan);

#endif
