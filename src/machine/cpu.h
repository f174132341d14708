/* What this CPU can do, and the cap that OPWRIGHT_MAX_ISA puts on it. */
#ifndef OW_MACHINE_CPU_H
#define OW_MACHINE_CPU_H

#include "base/base.h"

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

/* A row of the tuning table. Each also stands for its nearest relatives. */
typedef enum ow_uarch {
    OW_UARCH_GENERIC,
    OW_UARCH_ZEN3, /* and older */
    OW_UARCH_ZEN4,
    OW_UARCH_ZEN5,    /* and newer */
    OW_UARCH_SKYLAKE, /* and older */
    OW_UARCH_ICELAKE, /* and newer */
    OW_UARCH_COUNT
} ow_uarch;

typedef struct ow_cpu {
    unsigned features;
    int64_t l1_bytes, l2_bytes; /* the data caches of one core */
    ow_uarch uarch;
    bool has_crew; /* the other threads are already waiting for work, as in a program */
} ow_cpu;

static inline bool ow_cpu_has(const ow_cpu *cpu, ow_isa isa) {
    return (cpu->features & isa) == isa;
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
