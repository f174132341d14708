/* Loops that do nothing but one kind of work, as fast as a core can. */
#ifndef OW_TOOLS_PROBES_H
#define OW_TOOLS_PROBES_H

#include "simd/dispatch.h"

/* Independent chains in an arithmetic probe: enough to cover any unit's latency. */
enum { PROBE_CHAINS = 12 };

/* Runs `steps` steps and returns the operations done; a multiply-add is two. */
typedef double arithmetic_probe(int64_t steps);

typedef struct vector_probes {
    arithmetic_probe *float32;
    /* `bytes` is a multiple of 4096, and `streams` a power of two. */
    void (*read)(const char *from, int64_t bytes, int streams, int64_t lead);
    /* `to` may be `from`. With a `lead` of 0 these two do not prefetch. */
    void (*copy)(char *to, const char *from, int64_t bytes, int64_t lead);
    void (*stream)(char *to, const char *from, int64_t bytes, int64_t lead);
} vector_probes;

OW_SIMD_DECLARE(vector_probes, probes);

arithmetic_probe probe_int8_avx2, probe_int8_avx2_vnni, probe_int8_avx512, probe_int8_avx512_vnni,
    probe_int8_neon, probe_int8_neon_dotprod, probe_int8_neon_i8mm, probe_bf16_avx512_bf16;

#endif
