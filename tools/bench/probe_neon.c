#include "bench/probes.h"

#include "simd/simd.h"

/* The exact form: smull, then sadalp. */
double probe_int8_neon(int64_t steps) {
    const vi a = vi_splat(0x5ac3e739), b = vi_splat(0x1f9d64b2);
    vi sum[PROBE_CHAINS] = {{0}}, product;
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("smull %1.8h, %2.8b, %3.8b\n\tsadalp %0.4s, %1.8h"
                             : "+w"(sum[i]), "=&w"(product)
                             : "w"(a), "w"(b));
    }
    return 2.0 * 8 * PROBE_CHAINS * (double)steps;
}
