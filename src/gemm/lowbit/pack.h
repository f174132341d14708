/* Between plain tensors and a packed low-bit matrix (matrix.h). No value changes on the way. */
#ifndef OW_GEMM_LOWBIT_PACK_H
#define OW_GEMM_LOWBIT_PACK_H

#include "base/view.h"
#include "gemm/lowbit/matrix.h"
#include "machine/parallel.h"

/* The tensors of `pack_groups`, at any strides. The last four may be NULL. */
typedef struct ow_lowbit_tensors {
    const ow_view *codes, *scale, *zero, *table, *channel_scale, *order;
} ow_lowbit_tensors;

/* Writes every byte of `packed`. The header lacks only the values of its table. */
void ow_lowbit_pack(const ow_view *packed, ow_lowbit_header header, const ow_lowbit_tensors *from,
                    const ow_team *team);

/* For a part that the matrix lacks, it writes the values that have no effect. */
void ow_lowbit_unpack(const ow_lowbit_tensors *to, const char *packed, const ow_team *team);

/* w[j, 0 : k], with each product rounded to f32. */
void ow_lowbit_read_row(float *w, const ow_lowbit_matrix *matrix, const char *packed, int64_t j);

#endif
