#ifndef __AVX512BW__
#error "this file needs the flags of its tier"
#endif

#include "gemm/lowbit/tiles/maddubs.h"

const ow_lowbit_tier ow_lowbit_avx512 = {.isa = OW_ISA_AVX512, OW_LOWBIT_BODY};
