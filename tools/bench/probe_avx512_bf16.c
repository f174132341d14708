#include "bench/probes.h"

#include <immintrin.h>

double probe_bf16_avx512_bf16(int64_t steps) {
    const __m512i a = _mm512_set1_epi32(0x3f53bf27), b = _mm512_set1_epi32(0x3e9d3e64);
    __m512 sum[PROBE_CHAINS + 4] = {0}; /* the latency is 6 */
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < OW_COUNT(sum); i++)
            __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum[i]) : "v"(a), "v"(b));
    }
    return 2.0 * 32 * OW_COUNT(sum) * (double)steps;
}
