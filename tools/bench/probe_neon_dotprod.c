#include "bench/probes.h"

#include "simd/simd.h"

double probe_int8_neon_dotprod(int64_t steps) {
    const vi a = vi_splat(0x5ac3e739), b = vi_splat(0x1f9d64b2);
    vi sum[PROBE_CHAINS] = {{0}};
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum[i]) : "w"(a), "w"(b));
    }
    return 2.0 * 16 * PROBE_CHAINS * (double)steps;
}
