/* The memory that a call's tensors cover. Measuring it needs no addresses, so a plan does that
 * once, and each run then only compares ranges. */
#ifndef OW_CORE_FOOTPRINT_H
#define OW_CORE_FOOTPRINT_H

#include "base/overlap.h"
#include "core/call.h"

typedef struct ow_footprint {
    uint64_t used, written; /* a bit for each tensor that has elements which the op touches */
    ow_extent of[OW_MAX_TENSORS];
} ow_footprint;

/* Refuses a written tensor whose own elements share memory. */
opw_status ow_footprint_measure(ow_footprint *footprint, const ow_call *call);

/* Refuses NULL data, and a written tensor that overlaps another one. `call` has the layouts that
 * were measured. */
opw_status ow_footprint_check(const ow_footprint *footprint, const ow_call *call);

/* Refuses a workspace that overlaps a tensor. */
opw_status ow_footprint_check_workspace(const ow_footprint *footprint, const ow_call *call,
                                        char *workspace, int64_t bytes);

#endif
