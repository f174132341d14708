#include "bench/probes.h"

#include <immintrin.h>

/* The exact form: vpmaddwd, then vpaddd. */
double probe_int8_avx2(int64_t steps) {
    const __m256i a = _mm256_set1_epi32(0x005affc3), b = _mm256_set1_epi32(0x00e70039);
    __m256i sum[PROBE_CHAINS] = {0}, product;
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                             : "+x"(sum[i]), "=&x"(product)
                             : "x"(a), "x"(b));
    }
    return 2.0 * 16 * PROBE_CHAINS * (double)steps;
}
