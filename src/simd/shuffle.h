/* Rearranging 16-byte vectors, which every architecture has. */
#ifndef OW_SIMD_SHUFFLE_H
#define OW_SIMD_SHUFFLE_H

#include "base/base.h"

typedef uint8_t u8x16 __attribute__((vector_size(16)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef float f32x4 __attribute__((vector_size(16)));

#if defined(__clang__)
#define OW_SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define OW_SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

OW_INLINE u8x16 u8x16_load(const void *from) {
    u8x16 value;
    memcpy(&value, from, sizeof value);
    return value;
}

OW_INLINE void u8x16_store(void *to, u8x16 value) {
    memcpy(to, &value, sizeof value);
}

/* Alternates the elements (of 1 or 4 bytes) of a and b. */
OW_INLINE void u8x16_zip(u8x16 zipped[2], u8x16 a, u8x16 b, int size) {
    if (size == 4) {
        zipped[0] = (u8x16)OW_SHUFFLE(u32x4, a, b, 0, 4, 1, 5);
        zipped[1] = (u8x16)OW_SHUFFLE(u32x4, a, b, 2, 6, 3, 7);
    } else {
        zipped[0] = OW_SHUFFLE(u8x16, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        zipped[1] =
            OW_SHUFFLE(u8x16, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
}

/* Transposes the matrix whose `count` rows (4 or 16) are the vectors, with elements of `size`
 * bytes, by log2(count) perfect shuffles. */
OW_INLINE void u8x16_transpose(u8x16 *rows, int count, int size) {
    const int rounds = __builtin_ctz((unsigned)count);
    OW_UNROLL
    for (int round = 0; round < rounds; round++) {
        u8x16 zipped[16];
        OW_UNROLL
        for (int i = 0; i < count; i += 2)
            u8x16_zip(&zipped[i], rows[i / 2], rows[(i + count) / 2], size);
        OW_UNROLL
        for (int i = 0; i < count; i++)
            rows[i] = zipped[i];
    }
}

#endif
