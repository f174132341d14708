/* Choosing among the builds of a *.simd.c file.
 *
 * The file defines one table, `const T OW_SIMD_NAME(name) = {...}`. Its header says
 * OW_SIMD_DECLARE(T, name), and a plan takes OW_SIMD_SELECT(name, cpu). */
#ifndef OW_SIMD_DISPATCH_H
#define OW_SIMD_DISPATCH_H

#include "machine/cpu.h"

/* The build defines OW_HAVE_<TIER> for each tier that the compiler can produce. */
#ifdef OW_HAVE_AVX2
#define OW_SIMD_OR_AVX2(name, cpu, otherwise)                                                      \
    (ow_cpu_has(cpu, OW_ISA_AVX2) ? name##_avx2 : otherwise)
#else
#define OW_SIMD_OR_AVX2(name, cpu, otherwise) otherwise
#endif

#ifdef OW_HAVE_AVX512
#define OW_SIMD_OR_AVX512(name, cpu, otherwise)                                                    \
    (ow_cpu_has(cpu, OW_ISA_AVX512) ? name##_avx512 : otherwise)
#else
#define OW_SIMD_OR_AVX512(name, cpu, otherwise) otherwise
#endif

#ifdef OW_HAVE_NEON
#define OW_SIMD_OR_NEON(name, cpu, otherwise)                                                      \
    (ow_cpu_has(cpu, OW_ISA_NEON) ? name##_neon : otherwise)
#else
#define OW_SIMD_OR_NEON(name, cpu, otherwise) otherwise
#endif

#define OW_SIMD_DECLARE(type, name)                                                                \
    extern const type name##_portable, name##_avx2, name##_avx512, name##_neon
#define OW_SIMD_PICK(name, cpu)                                                                    \
    OW_SIMD_OR_AVX512(name, cpu,                                                                   \
                      OW_SIMD_OR_AVX2(name, cpu, OW_SIMD_OR_NEON(name, cpu, name##_portable)))
#define OW_SIMD_SELECT(name, cpu) ((void)(cpu), OW_SIMD_PICK(&name, cpu))

/* The ISA of the build that OW_SIMD_SELECT takes. */
static inline ow_isa ow_simd_isa(const ow_cpu *cpu) {
    enum {
        isa_portable = OW_ISA_PORTABLE,
        isa_avx2 = OW_ISA_AVX2,
        isa_avx512 = OW_ISA_AVX512,
        isa_neon = OW_ISA_NEON
    };
    (void)cpu;
    return (ow_isa)OW_SIMD_PICK(isa, cpu);
}

#endif
