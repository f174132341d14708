/* Float tiles on f32 multiply-adds, for every dtype that has no instruction of its own. */
#include "simd/simd.h"

enum { WORD_DEPTH = 1 };

#define multiply_add vf_accumulate
#include "gemm/float/tiles/body.h"

const ow_float_tier OW_SIMD_NAME(ow_float_f32) = {
    .isa = OW_SIMD_ISA,
    .word_depth = WORD_DEPTH,
    .mr = MR,
    .nr = NR,
    .dot_rows = DOT_ROWS,
    .dot_columns = DOT_COLUMNS,
    .macs_per_cycle = 2 * VF_LANES,
    .tile = panel_tile,
    .dots = dot_tiles,
    .sweep = sweep_tiles,
};
