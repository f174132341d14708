#ifndef __AVX2__
#error "this file needs the flags of its tier"
#endif

#include "gemm/lowbit/tiles/maddubs.h"

const ow_lowbit_tier ow_lowbit_avx2 = {.isa = OW_ISA_AVX2, OW_LOWBIT_BODY};
