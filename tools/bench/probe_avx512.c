#include "bench/probes.h"

#include "simd/simd.h"

/* The exact form: vpmaddwd, then vpaddd. */
double probe_int8_avx512(int64_t steps) {
    const vi a = vi_splat(0x5ac3e739), b = vi_splat(0x1f9d64b2);
    vi sum[PROBE_CHAINS] = {{0}}, product;
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                             : "+v"(sum[i]), "=&v"(product)
                             : "v"(a), "v"(b));
    }
    return 2.0 * 32 * PROBE_CHAINS * (double)steps;
}
