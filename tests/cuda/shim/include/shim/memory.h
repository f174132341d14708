/* The device's memory. Each allocation ends at a page that faults, and all of it faults while the
 * host's code runs. */
#ifndef OW_SHIM_MEMORY_H
#define OW_SHIM_MEMORY_H

#include <cstddef>

namespace shim {

/* Whether one allocation holds all these bytes. */
bool is_on_device(const void *start, size_t bytes);

/* While one lives, the device is at work and its memory can be reached. */
struct device_at_work {
    device_at_work();
    ~device_at_work();
};

} // namespace shim

#endif
