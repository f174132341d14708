/* Seeded random numbers: SplitMix64. */
#ifndef OW_TOOLS_RANDOM_H
#define OW_TOOLS_RANDOM_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct rng {
    uint64_t state;
} rng;

static inline uint64_t rng_bits(rng *source) {
    uint64_t z = source->state += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

/* Tells whether memory has changed. */
static inline uint64_t digest_bytes(uint64_t digest, const void *bytes, size_t count) {
    for (size_t at = 0; at < count; at += sizeof digest) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at,
               count - at < sizeof word ? count - at : sizeof word);
        digest = rng_bits(&(rng){digest ^ word});
    }
    return digest;
}

/* In [low, high]. */
static inline int64_t rng_int(rng *source, int64_t low, int64_t high) {
    return low + (int64_t)(rng_bits(source) % (uint64_t)(high - low + 1));
}

/* In [low, high). */
static inline double rng_real(rng *source, double low, double high) {
    return low + (high - low) * (double)(int64_t)(rng_bits(source) >> 11) * 0x1p-53;
}

#endif
