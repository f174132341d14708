#include "machine/cpu.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/status.h"

const ow_tier ow_tiers[] = {
    {"portable", OW_ISA_PORTABLE},
    {"avx2", OW_ISA_AVX2},
    {"avx2_vnni", OW_ISA_AVX2_VNNI},
    {"avx512", OW_ISA_AVX512},
    {"avx512_vnni", OW_ISA_AVX512_VNNI},
    {"avx512_bf16", OW_ISA_AVX512_BF16},
    {"amx", OW_ISA_AMX},
    {"neon", OW_ISA_NEON},
    {"neon_dotprod", OW_ISA_NEON_DOTPROD},
    {"neon_i8mm", OW_ISA_NEON_I8MM},
    {NULL, OW_ISA_PORTABLE},
};

static pthread_once_t detection = PTHREAD_ONCE_INIT;
static ow_cpu detected = {.l1_bytes = 32 << 10, .l2_bytes = 512 << 10};
static char model[OW_CPU_MODEL_SIZE] = "unknown";
static char unknown_cap[64];
static const ow_cpu *pretended;

/* The features for which the compiler could build kernels. */
static const unsigned built = 0
#ifdef OW_HAVE_AVX2
                              | OW_ISA_AVX2
#endif
#ifdef OW_HAVE_AVX2_VNNI
                              | OW_ISA_AVX2_VNNI
#endif
#ifdef OW_HAVE_AVX512
                              | OW_ISA_AVX512
#endif
#ifdef OW_HAVE_AVX512_VNNI
                              | OW_ISA_AVX512_VNNI
#endif
#ifdef OW_HAVE_AVX512_BF16
                              | OW_ISA_AVX512_BF16
#endif
#ifdef OW_HAVE_NEON
                              | OW_ISA_NEON
#endif
#ifdef OW_HAVE_NEON_DOTPROD
                              | OW_ISA_NEON_DOTPROD
#endif
#ifdef OW_HAVE_NEON_I8MM
                              | OW_ISA_NEON_I8MM
#endif
    ;

static void detect(void) {
    ow_cpu_detect(&detected, model);
    detected.features &= built;
    const char *cap = getenv("OPWRIGHT_MAX_ISA");
    if (!cap || !*cap)
        return;
    const ow_tier *tier = ow_tiers;
    while (tier->name && strcasecmp(tier->name, cap) != 0)
        tier++;
    detected.features &= tier->isa;
    if (!tier->name)
        snprintf(unknown_cap, sizeof unknown_cap, "%s", cap);
}

opw_status ow_cpu_get(ow_cpu *cpu, const char *subject) {
    pthread_once(&detection, detect);
    *cpu = pretended ? *pretended : detected;
    if (!*unknown_cap)
        return OPW_OK;
    ow_text text = ow_error_begin(subject);
    ow_text_add(&text, "OPWRIGHT_MAX_ISA must be ");
    for (int i = 0; ow_tiers[i].name; i++)
        ow_text_add_choice(&text, ow_tiers[i].name, i, !ow_tiers[i + 1].name);
    ow_text_add(&text, ", got \"%s\"", unknown_cap);
    return OPW_ERROR_ENVIRONMENT;
}

const char *ow_isa_name(ow_isa isa) {
    const ow_tier *tier = ow_tiers;
    while (tier->name && tier->isa != isa)
        tier++;
    return tier->name;
}

const char *ow_cpu_model(void) {
    pthread_once(&detection, detect);
    return model;
}

void ow_cpu_pretend(const ow_cpu *cpu) {
    static ow_cpu copy;
    if (cpu)
        copy = *cpu;
    pretended = cpu ? &copy : NULL;
}

const char *opw_isa(void) {
    ow_cpu cpu;
    if (ow_cpu_get(&cpu, "opwright") != OPW_OK)
        return NULL;
    const char *best = NULL;
    for (const ow_tier *tier = ow_tiers; tier->name; tier++)
        if (ow_cpu_has(&cpu, tier->isa))
            best = tier->name;
    return best;
}
