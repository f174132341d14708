/* The shape rules that the scans and the steps share. */
#ifndef OW_OPS_MAMBA_CHECKS_H
#define OW_OPS_MAMBA_CHECKS_H

#include "ops/mamba/call.h"
#include "ops/refusals.h"

/* The G groups of `keys` must divide the H heads. */
opw_status ow_scan_check_groups(const ow_call *call, const ow_view *keys, int64_t H, int64_t G);

/* That, and the limits on R, N and the rotated pairs. */
opw_status ow_scan_check_sizes(const ow_call *call, const ow_scan *scan);

/* The result has the axes of V, and R before the heads unless MIMO_Out sums over it. In a backward
 * op, this checks `out_grad`. */
opw_status ow_scan_infer_out(const ow_call *call, ow_shapes *shapes, const ow_scan *scan);

/* The ids of `seq_idx`, which may be NULL, must not be negative or decrease along a row. */
opw_status ow_scan_check_seq_idx(const ow_call *call, const ow_view *seq_idx);

#endif
