#ifndef __AVXVNNI__
#error "this file needs the flags of its tier"
#endif

#include "gemm/lowbit/tiles/vnni.h"

const ow_lowbit_tier ow_lowbit_avx2_vnni = {.isa = OW_ISA_AVX2_VNNI, OW_LOWBIT_BODY};
