#include "bench/probes.h"

#include <immintrin.h>

double probe_int8_avx2_vnni(int64_t steps) {
    const __m256i a = _mm256_set1_epi32(0x5ac3e739), b = _mm256_set1_epi32(0x1f9d64b2);
    __m256i sum[PROBE_CHAINS] = {0};
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum[i]) : "x"(a), "x"(b));
    }
    return 2.0 * 32 * PROBE_CHAINS * (double)steps;
}
