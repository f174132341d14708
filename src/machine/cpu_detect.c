#include "machine/cpu.h"

/* Hypervisors may report nonsense. */
__attribute__((unused)) static void set_cache(ow_cpu *cpu, int level, int64_t bytes) {
    if (level == 1 && bytes > 0)
        cpu->l1_bytes = ow_min(ow_max(bytes, 16 << 10), 128 << 10);
    if (level == 2 && bytes > 0)
        cpu->l2_bytes = ow_min(ow_max(bytes, 256 << 10), 2 << 20);
}

#if defined(__x86_64__)

#include <cpuid.h>

typedef struct leaf {
    unsigned eax, ebx, ecx, edx;
} leaf;

/* All zero if the CPU has no such leaf. */
static leaf cpuid(unsigned number, unsigned sub) {
    leaf result = {0};
    __get_cpuid_count(number, sub, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

static bool has_all(unsigned word, unsigned bits) {
    return (word & bits) == bits;
}

/* XCR0: the registers that the operating system saves. */
static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static unsigned detect_features(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6, AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };
    const leaf extended = cpuid(7, 0), newer = extended.eax >= 1 ? cpuid(7, 1) : (leaf){0};
    if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(saved_state(), YMM_STATE) || !has_all(extended.ebx, bit_AVX2))
        return 0;
    unsigned features = OW_CPU_AVX2 | (newer.eax & AVX_VNNI ? OW_CPU_AVX_VNNI : 0);
    if (has_all(saved_state(), ZMM_STATE) &&
        has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        features |= OW_CPU_AVX512 | (extended.ecx & bit_AVX512VNNI ? OW_CPU_AVX512_VNNI : 0) |
                    (newer.eax & AVX512_BF16 ? OW_CPU_AVX512_BF16 : 0);
    return features;
}

/* GFNI came with Ice Lake and with Zen 4, whose family number is Zen 3's. */
static ow_uarch detect_uarch(void) {
    enum { ZEN5_FAMILY = 0x1a };
    const unsigned vendor = cpuid(0, 0).ebx, version = cpuid(1, 0).eax;
    const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    const bool has_gfni = cpuid(7, 0).ecx & bit_GFNI;
    if (vendor == signature_INTEL_ebx)
        return has_gfni ? OW_UARCH_ICELAKE : OW_UARCH_SKYLAKE;
    if (vendor == signature_AMD_ebx)
        return family >= ZEN5_FAMILY ? OW_UARCH_ZEN5 : has_gfni ? OW_UARCH_ZEN4 : OW_UARCH_ZEN3;
    return OW_UARCH_GENERIC;
}

/* Intel's leaf 4 and AMD's 0x8000001d have one format. */
static void detect_caches(ow_cpu *cpu, unsigned number) {
    enum { NO_CACHE = 0, INSTRUCTION_CACHE = 2 };
    for (unsigned index = 0; index < 8; index++) {
        const leaf cache = cpuid(number, index);
        const unsigned type = cache.eax & 31, level = cache.eax >> 5 & 7;
        if (type == NO_CACHE)
            break;
        const int64_t ways = (cache.ebx >> 22) + 1, line = (cache.ebx & 0xfff) + 1;
        if (type != INSTRUCTION_CACHE)
            set_cache(cpu, (int)level, ways * line * ((int64_t)cache.ecx + 1));
    }
}

static void detect_model(char *model) {
    const leaf parts[3] = {cpuid(0x80000002, 0), cpuid(0x80000003, 0), cpuid(0x80000004, 0)};
    char padded[OW_CPU_MODEL_SIZE] = {0};
    memcpy(padded, parts, sizeof parts);
    const char *start = padded + strspn(padded, " ");
    size_t length = strlen(start);
    while (length > 0 && start[length - 1] == ' ')
        length--;
    if (length > 0) {
        memcpy(model, start, length);
        model[length] = '\0';
    }
}

void ow_cpu_detect(ow_cpu *cpu, char *model) {
    cpu->features = detect_features();
    cpu->uarch = detect_uarch();
    detect_caches(cpu, 4);
    detect_caches(cpu, 0x8000001d);
    detect_model(model);
}

#elif defined(__aarch64__)

#include "machine/os.h"

#ifdef __linux__
#include <sys/auxv.h>
#endif

void ow_cpu_detect(ow_cpu *cpu, char *model) {
    cpu->features = OW_CPU_NEON;
#ifdef __linux__
    enum { DOTPROD = 1 << 20, I8MM = 1 << 13 }; /* older headers lack them */
    cpu->features |= (getauxval(AT_HWCAP) & DOTPROD ? OW_CPU_DOTPROD : 0) |
                     (getauxval(AT_HWCAP2) & I8MM ? OW_CPU_I8MM : 0);
#endif
    for (int level = 1; level <= 2; level++)
        set_cache(cpu, level, ow_data_cache_bytes(level));
    strcpy(model, "AArch64");
}

#else

/* Other architectures run the portable tier. */
void ow_cpu_detect(ow_cpu *cpu, char *model) {
    (void)cpu;
    (void)model;
}

#endif
