/* Low-bit micro-kernels for any CPU. No activation is -128, so two products fit an int16. */
#include "simd/simd.h"

enum { MR = 4 };

OW_INLINE vi add_byte_products(vi acc, vi weights, vi a) {
    typedef int16_t halves __attribute__((vector_size(sizeof(vi))));
    typedef uint16_t bits __attribute__((vector_size(sizeof(vi))));
    const halves even = ((halves)((bits)weights << 8) >> 8) * ((halves)((bits)a << 8) >> 8);
    const vi pairs = (vi)(even + ((halves)weights >> 8) * ((halves)a >> 8));
    return acc + ((vi)((vu)pairs << 16) >> 16) + (pairs >> 16);
}

#include "gemm/lowbit/tiles/signed.h"

const ow_lowbit_tier ow_lowbit_portable = {.isa = OW_ISA_PORTABLE, OW_LOWBIT_BODY};
