#include "harness/testing.h"

#include "harness/trapped_vnni.h"
#include "problem/problem.h"

void expect_status(opw_status got, opw_status want, const char *words, const char *file, int line) {
    if (got == want && (got == OPW_OK || strstr(opw_last_error(), words)))
        return;
    print_error("expected status %d \"%s\", got %d \"%s\"\n", want, words, got,
                got == OPW_OK ? "" : opw_last_error());
    _fail(file, line);
}

bool next_tier(const ow_tier **tier) {
    ow_cpu cpu;
    ow_cpu_pretend(NULL);
    assert_ok(ow_cpu_get(&cpu, "test"));
#ifdef OW_HAVE_AVX2_VNNI
    if (getenv("OPWRIGHT_TEST_TRAP_VNNI") && cpu.features & OW_CPU_AVX2) {
        trap_vnni();
        cpu.features = OW_ISA_AVX2_VNNI;
    }
#endif
    const char *best = getenv("OPWRIGHT_TEST_BEST_TIER"), *found = ow_isa_name(cpu.features);
    if (best && strcmp(found ? found : "", best) != 0)
        fail_msg("the CPU and the build should have exactly the %s tier", best);
    for (*tier = *tier ? *tier + 1 : ow_tiers; (*tier)->name; ++*tier)
        if (ow_cpu_has(&cpu, (*tier)->isa)) {
            cpu.features = (*tier)->isa;
            ow_cpu_pretend(&cpu);
            return true;
        }
    return false;
}

bool has_own_kernels(const ow_tier *tier, opw_dtype dtype) {
    const bool is_int8 = dtype == OPW_INT8 || dtype == OPW_UINT8; /* packed weights are bytes */
    switch (tier->isa) {
    case OW_ISA_AVX2_VNNI:
    case OW_ISA_AVX512_VNNI:
    case OW_ISA_NEON_DOTPROD:
    case OW_ISA_NEON_I8MM: return is_int8;
    case OW_ISA_AVX512_BF16: return dtype == OPW_BFLOAT16;
    default: return true;
    }
}

opw_plan plan_of(const char *line) {
    problem parsed;
    opw_tensor tensors[OW_MAX_TENSORS];
    opw_plan plan;
    assert_ok(problem_parse(&parsed, line));
    const ow_args args = problem_describe(&parsed, tensors);
    assert_ok(ow_call_init(&plan.call, &args));
    assert_ok(ow_plan_choose(&plan, &args));
    return plan;
}
