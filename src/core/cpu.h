/* What this CPU can do, and the cap that OPWRIGHT_MAX_ISA puts on it. */
#ifndef OW_CORE_CPU_H
#define OW_CORE_CPU_H

#include "core/base.h"

enum {
    OW_CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    OW_CPU_AVX_VNNI = 1 << 1,
    OW_CPU_AVX512 = 1 << 2, /* F, BW, DQ and VL */
    OW_CPU_AVX512_VNNI = 1 << 3,
    OW_CPU_AVX512_BF16 = 1 << 4,
    OW_CPU_AMX = 1 << 5,
    OW_CPU_NEON = 1 << 6,
    OW_CPU_DOTPROD = 1 << 7,
    OW_CPU_I8MM = 1 << 8
};

/* A tier is a set of features. */
typedef enum ow_isa {
    OW_ISA_PORTABLE = 0,
    OW_ISA_AVX2 = OW_CPU_AVX2,
    OW_ISA_AVX2_VNNI = OW_ISA_AVX2 | OW_CPU_AVX_VNNI,
    OW_ISA_AVX512 = OW_ISA_AVX2 | OW_CPU_AVX512,
    OW_ISA_AVX512_VNNI = OW_ISA_AVX512 | OW_CPU_AVX512_VNNI,
    OW_ISA_AVX512_BF16 = OW_ISA_AVX512_VNNI | OW_CPU_AVX512_BF16,
    OW_ISA_AMX = OW_ISA_AVX512_BF16 | OW_CPU_AMX,
    OW_ISA_NEON = OW_CPU_NEON,
    OW_ISA_NEON_DOTPROD = OW_ISA_NEON | OW_CPU_DOTPROD,
    OW_ISA_NEON_I8MM = OW_ISA_NEON_DOTPROD | OW_CPU_I8MM
} ow_isa;

typedef struct ow_tier {
    const char *name;
    ow_isa isa;
} ow_tier;

/* Within an architecture, from the poorest to the best. Ends with a NULL name. */
extern const ow_tier ow_tiers[];

typedef struct ow_cpu {
    unsigned features;
    int64_t l1_bytes, l2_bytes; /* the data caches of one core */
    bool is_intel;
} ow_cpu;

static inline bool ow_cpu_has(const ow_cpu *cpu, ow_isa isa) {
    return (cpu->features & isa) == isa;
}

static inline bool ow_cpu_has_small_l1(const ow_cpu *cpu) {
    return cpu->l1_bytes <= 32 << 10;
}

/* Whether a core reads memory faster as several streams that lie far apart than as one: by a third
 * on Zen 3, and by a quarter on Ice Lake. Zen 4 and 5 prefer one; Arm is not measured. */
static inline bool ow_cpu_likes_streams(const ow_cpu *cpu) {
    return cpu->is_intel || !ow_cpu_has(cpu, OW_ISA_AVX512);
}

/* The gap between the four prefetches for four lines of a stream that is read in order. Cores with
 * a small L1 track few misses, and lose up to a third if each line takes one (Zen 4); there one for
 * four keeps the hardware ahead. Those with a larger one gain from each line (Zen 5). */
static inline int64_t ow_cpu_prefetch_gap(const ow_cpu *cpu) {
    return ow_cpu_has_small_l1(cpu) ? 0 : OW_CACHE_LINE;
}

/* Whether a light pass over memory is faster if it prefetches straight into L1: by up to a quarter
 * on Ice Lake, and by nearly nothing on Zen 5. */
static inline bool ow_cpu_likes_near_prefetch(const ow_cpu *cpu) {
    return cpu->is_intel;
}

/* Whether the last cache is unlikely to hold so many bytes for these threads. Its size is guessed
 * from L2, since a virtual machine reports one that it shares with others. */
static inline bool ow_cpu_outgrows_caches(const ow_cpu *cpu, int64_t bytes, int threads) {
    return bytes > cpu->l2_bytes * ow_max(4 * (int64_t)threads, 32);
}

/* This CPU under the cap. Fails if the cap names no tier; `subject` starts that message. */
opw_status ow_cpu_get(ow_cpu *cpu, const char *subject);

/* NULL if `isa` is no tier. */
const char *ow_isa_name(ow_isa isa);

/* The CPU's own name for itself, or "unknown". */
const char *ow_cpu_model(void);

/* For tests, while no op runs: later plans see `cpu` instead. NULL undoes it. */
void ow_cpu_pretend(const ow_cpu *cpu);

/* Asks the hardware. `model` has OW_CPU_MODEL_SIZE bytes. Leaves alone what it cannot find. */
enum { OW_CPU_MODEL_SIZE = 49 };
void ow_cpu_detect(ow_cpu *cpu, char *model);

#endif
