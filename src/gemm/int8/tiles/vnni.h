/* int8 products on vpdpbusd. */
#ifndef OW_GEMM_INT8_TILES_VNNI_H
#define OW_GEMM_INT8_TILES_VNNI_H

#include "gemm/int8/tiles/x86.h"
#include "simd/vnni.h"

enum { PARTS = 1 };

OW_INLINE vi weights_of(vi bytes, int part) {
    (void)part;
    return bytes;
}

#define multiply_add vi_add_byte_products

#include "gemm/int8/tiles/body.h"

#endif
