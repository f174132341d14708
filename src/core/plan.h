/* The second phase of a call: choosing its kernel, tiling and workspace. */
#ifndef OW_CORE_PLAN_H
#define OW_CORE_PLAN_H

#include "base/arena.h"
#include "core/check.h"
#include "core/footprint.h"
#include "core/gpu.h"
#include "machine/cpu.h"
#include "machine/parallel.h"

enum { OW_PLAN_STATE_BYTES = 2048 };

struct opw_plan {
    /* Given to the op's `plan`. */
    ow_call call;
    ow_footprint footprint;
    ow_cpu cpu;
    ow_gpu gpu; /* in place of `cpu`, for a call on CUDA */
    int pool_size;

    /* Set by it. */
    int threads; /* starts at pool_size; lower it for small work */
    const char *kernel;
    ow_isa isa;
    ow_arena shared, scratch; /* these only count: see ow_team, and ow_queue for CUDA */
    void (*describe)(const opw_plan *plan, ow_text *text); /* the tiling, if there is one */
    const ow_view *streamed; /* in `call`: weights that the workers read in order, a share each */
    bool checks_values;      /* on CUDA: whether a kernel may refuse the run */
    alignas(16) char state[OW_PLAN_STATE_BYTES]; /* whatever its `run` needs */

    char kernel_name[64]; /* for opw_plan_kernel */
};

/* The plan's state as a `type *`. It does not compile for a type that is too large. */
#define OW_PLAN_STATE(plan, type)                                                                  \
    ((void)sizeof(char[sizeof(type) <= OW_PLAN_STATE_BYTES ? 1 : -1]), (type *)(plan)->state)

/* Plans plan->call, which has passed ow_call_init. */
opw_status ow_plan_choose(opw_plan *plan, const ow_args *args);

/* Plans again for another pool of threads. The fields that are given to the op must be set. */
void ow_plan_for_threads(opw_plan *plan, int threads);

/* The workspace that a run uses, from an aligned start. */
static inline int64_t ow_plan_bytes(const opw_plan *plan) {
    return plan->shared.used + plan->threads * plan->scratch.used;
}

/* For a plan that a user may ask for opw_plan_kernel. */
void ow_plan_name_kernel(opw_plan *plan);

void ow_text_add_kernel(ow_text *text, const opw_plan *plan);
void ow_text_add_tiling(ow_text *text, const opw_plan *plan);

#endif
