/* The micro-kernels of a float tier, written once over its multiply-add. The including file defines
 * WORD_DEPTH, and multiply_add(acc, a, b) on vectors of words. */
#ifndef OW_GEMM_FLOAT_TILES_BODY_H
#define OW_GEMM_FLOAT_TILES_BODY_H

#include "gemm/float/tiles/axpy.h"
#include "gemm/float/tiles/dot.h"
#include "gemm/float/tiles/gemm.h"

enum { IS_WIDE = sizeof(vf) == OW_CACHE_LINE };

/* The fields of an ow_float_tier that follow from the above. */
#define OW_FLOAT_BODY                                                                              \
    .word_depth = WORD_DEPTH, .mr = MR, .nr = NR, .dot_rows = DOT_ROWS,                            \
    .dot_columns = DOT_COLUMNS, .gemm = gemm, .dot = dot, .axpy = axpy,                            \
    .dot_one_stream = IS_WIDE ? dot_one_stream : NULL,                                             \
    .axpy_one_stream = IS_WIDE ? axpy_one_stream : NULL

#endif
