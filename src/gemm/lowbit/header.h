/* Making and checking the header of a packed low-bit matrix (matrix.h).
 *
 * To callers, the matrix is a dense uint8 tensor [n, ceil(bytes / n)], so that its shape tells n.
 * Without rows it has no bytes, and so no header either. */
#ifndef OW_GEMM_LOWBIT_HEADER_H
#define OW_GEMM_LOWBIT_HEADER_H

#include "core/shapes.h"
#include "gemm/lowbit/matrix.h"

/* Of n, k and a group. An `order` is int32. */
#define OW_LOWBIT_MAX_SIZE INT64_C(2147483647)

/* With its magic, and no optional part. */
ow_lowbit_header ow_lowbit_header_for(ow_lowbit_kind kind, int64_t n, int64_t k, int64_t group_size,
                                      opw_dtype scale_dtype);

/* uint8 stands for E4M3. */
opw_dtype ow_lowbit_scale_dtype(const ow_lowbit_header *header);

const char *ow_lowbit_kind_name(ow_lowbit_kind kind);

static inline bool ow_lowbit_is_group_size(int64_t group_size, int64_t k) {
    return group_size == k || (group_size > 0 && group_size % OW_LOWBIT_MIN_BLOCK == 0);
}

/* The second size of the tensor, from the header's n, k and count of scale groups. */
ow_dim ow_lowbit_width(ow_shapes *shapes, const ow_lowbit_header *header, ow_dim n, ow_dim k,
                       ow_dim groups);

/* Fails unless each matrix of a tensor [n, .] or [E, n, .] is dense. */
opw_status ow_lowbit_check_dense(const ow_view *packed, const char *op, const char *name);

/* Of a tensor [n, .]. Fails unless all of the matrix that it describes is there. */
opw_status ow_lowbit_read_header(ow_lowbit_header *header, const ow_view *packed, const char *op,
                                 const char *name);

/* The same for each matrix of [n, .] or [E, n, .], which must also have the k that `source` gives,
 * such as "`x`". */
opw_status ow_lowbit_check(const ow_view *packed, int64_t k, const char *source, const char *op,
                           const char *name);

/* The table that a problem line calls fp4: twice the values of E2M1. */
extern const int8_t ow_lowbit_fp4[16];

/* " name=u4-g32-bfloat16-zero" for a problem line: the layout of an input's first matrix. */
void ow_lowbit_add_layout(ow_text *text, const ow_call *call, const ow_view *packed);

#endif
