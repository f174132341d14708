/* The back end of a build without CUDA. No plan gets past ow_gpu_get, which says why. */
#include "base/status.h"
#include "core/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

static opw_status refuse(const char *subject) {
    return ow_fail(OPW_ERROR_DEVICE, subject,
                   "this build has no CUDA back end; build it with -DOPWRIGHT_CUDA=ON");
}

opw_status ow_gpu_get(ow_gpu *gpu, int device_id, const char *subject) {
    return refuse(subject);
}

const char *ow_gpu_name(int device_id) {
    refuse("opwright");
    return NULL;
}

opw_status ow_gpu_synchronize(int device_id, void *stream) {
    return refuse("opwright");
}

opw_status ow_gpu_plan(opw_plan *plan) {
    return refuse("opwright");
}

opw_status ow_gpu_check_pointers(const ow_call *call, const opw_exec *exec) {
    return refuse("opwright");
}

opw_status ow_gpu_enqueue(const opw_plan *plan, const ow_call *call, const opw_exec *exec,
                          bool marks_refusal) {
    return refuse("opwright");
}

opw_status ow_gpu_allocate(const ow_call *call, size_t bytes, void **memory) {
    return refuse("opwright");
}

opw_status ow_gpu_free(const ow_call *call, void *memory) {
    return refuse("opwright");
}

// NOLINTEND(misc-unused-parameters)
