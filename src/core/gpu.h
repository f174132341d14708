/* What the core asks of the CUDA back end. src/cuda/ supplies it; in a build without CUDA,
 * src/cuda/absent.c refuses every device. */
#ifndef OW_CORE_GPU_H
#define OW_CORE_GPU_H

#include "core/op.h"

/* Of a workspace and each array in it: what cudaMalloc gives and cuBLAS asks for. */
enum { OW_GPU_ALIGNMENT = 256 };

typedef struct ow_gpu {
    int capability; /* 80 for sm_80 */
    int multiprocessors;
    int shared_bytes; /* the most that one block may ask for */
    int l2_bytes;
} ow_gpu;

/* Fails for a device that this build cannot use; `subject` starts that message. */
opw_status ow_gpu_get(ow_gpu *gpu, int device_id, const char *subject);

/* For tests, while no op runs: later plans see `gpu` instead. NULL undoes it. */
void ow_gpu_pretend(const ow_gpu *gpu);

/* Calls the op's own plan. */
opw_status ow_gpu_plan(opw_plan *plan);

/* Refuses tensors and a workspace that the call's device cannot reach, such as malloc's. */
opw_status ow_gpu_check_pointers(const ow_call *call, const opw_exec *exec);

/* Puts a run on exec->stream, and does not wait for it. `marks_refusal` is that of ow_args. */
opw_status ow_gpu_enqueue(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                          bool marks_refusal);

/* Waits for a stream, then reports a run that its kernels refused. */
opw_status ow_gpu_synchronize(int device_id, void *stream);

/* Memory on the call's device, in the order of the default stream. 0 bytes give NULL. */
opw_status ow_gpu_allocate(const ow_call *call, size_t bytes, void **memory);
opw_status ow_gpu_free(const ow_call *call, void *memory);

/* NULL, with an error, where ow_gpu_get fails. */
const char *ow_gpu_name(int device_id);

/* ---- What an op with `cuda` among its `devices` supplies ---- */

typedef struct ow_queue ow_queue; /* src/cuda/queue.cuh */

typedef struct ow_gpu_op {
    const ow_op *op;
    /* Sets kernel, shared.used, checks_values and state from plan->call and plan->gpu. */
    opw_status (*plan)(opw_plan *plan);
    /* Queues the checks of values, then the work. Neither waits nor allocates. */
    opw_status (*run)(const opw_plan *plan, const ow_call *call, const ow_queue *queue);
} ow_gpu_op;

/* Generated. Ends with a NULL op. */
extern const ow_gpu_op ow_gpu_registry[];

#endif
