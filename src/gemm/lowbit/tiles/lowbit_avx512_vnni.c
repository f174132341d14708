#ifndef __AVX512VNNI__
#error "this file needs the flags of its tier"
#endif

#include "gemm/lowbit/tiles/vnni.h"

const ow_lowbit_tier ow_lowbit_avx512_vnni = {.isa = OW_ISA_AVX512_VNNI, OW_LOWBIT_BODY};
