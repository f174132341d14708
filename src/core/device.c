/* The public functions that take a device. */
#include "base/status.h"
#include "core/plan.h"

static opw_status check_type(opw_device device) {
    if (device.device_type == OPW_DEVICE_CPU || device.device_type == OPW_DEVICE_CUDA)
        return OPW_OK;
    return ow_fail(OPW_ERROR_DEVICE, "opwright", "there is no back end for device type %d",
                   (int)device.device_type);
}

const char *opw_device_name(opw_device device) {
    if (check_type(device) != OPW_OK)
        return NULL;
    return device.device_type == OPW_DEVICE_CPU ? ow_cpu_model() : ow_gpu_name(device.device_id);
}

opw_status opw_synchronize(opw_device device, void *stream) {
    OW_TRY(check_type(device));
    if (device.device_type == OPW_DEVICE_CUDA)
        return ow_gpu_synchronize(device.device_id, stream);
    return stream ? ow_fail(OPW_ERROR_DEVICE, "opwright", "`stream` must be NULL on the CPU")
                  : OPW_OK;
}
