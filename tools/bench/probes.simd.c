#include "bench/probes.h"

#include "simd/simd.h"

/* Values pass through here, so that the compiler can neither foresee nor discard them. */
static _Thread_local volatile float opaque = 0.5f;

static double float32(int64_t steps) {
    const vf factor = vf_splat(opaque), addend = vf_splat(opaque);
    vf chain[PROBE_CHAINS];
    for (int i = 0; i < PROBE_CHAINS; i++)
        chain[i] = vf_splat(opaque);
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            chain[i] = vf_fma(chain[i], factor, addend);
    }
    for (int i = 0; i < PROBE_CHAINS; i++)
        opaque = (float)(vi_reduce_max((vi)chain[i]) != 0) / 2;
    return 2.0 * VF_LANES * PROBE_CHAINS * (double)steps;
}

static void read_all(const char *from, int64_t bytes, int streams, int64_t lead) {
    const int64_t length = bytes / streams;
    vi all = vi_splat(0);
    for (int64_t at = 0; at < length; at += OW_CACHE_LINE)
        for (const char *line = from + at; line < from + bytes; line += length) {
            if (lead <= OW_STREAM_LEAD)
                ow_prefetch_near((uintptr_t)line + (uintptr_t)lead);
            else
                ow_prefetch((uintptr_t)line + (uintptr_t)lead);
            for (size_t i = 0; i < OW_CACHE_LINE; i += sizeof(vi))
                all |= vi_load(line + i);
        }
    opaque = (float)(vi_reduce_max(all) != 1) / 2;
}

static void copy_all(char *to, const char *from, int64_t bytes, int64_t lead) {
    const vi nothing = vi_splat(opaque > 1); /* or this would become memcpy, which is timed too */
    for (int64_t line = 0; line < bytes; line += OW_CACHE_LINE) {
        if (lead) {
            ow_prefetch_near((uintptr_t)from + (uintptr_t)(line + lead));
            ow_prefetch_near((uintptr_t)to + (uintptr_t)(line + lead));
        }
        for (size_t i = 0; i < OW_CACHE_LINE; i += sizeof(vi))
            vi_store(to + line + i, vi_load(from + line + i) | nothing);
    }
}

static void copy_past_caches(char *to, const char *from, int64_t bytes, int64_t lead) {
    for (int64_t line = 0; line < bytes; line += OW_CACHE_LINE) {
        if (lead)
            ow_prefetch_near((uintptr_t)from + (uintptr_t)(line + lead));
        for (size_t i = 0; i < OW_CACHE_LINE; i += sizeof(vf))
            vf_store_nontemporal(to + line + i, OPW_FLOAT32, vf_load(from + line + i, OPW_FLOAT32));
    }
    vf_fence_nontemporal();
}

const vector_probes OW_SIMD_NAME(probes) = {float32, read_all, copy_all, copy_past_caches};
