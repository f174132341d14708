#include "bench/probes.h"

#include <immintrin.h>

double probe_int8_avx512_vnni(int64_t steps) {
    const __m512i a = _mm512_set1_epi32(0x5ac3e739), b = _mm512_set1_epi32(0x1f9d64b2);
    __m512i sum[PROBE_CHAINS] = {0};
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum[i]) : "v"(a), "v"(b));
    }
    return 2.0 * 64 * PROBE_CHAINS * (double)steps;
}
