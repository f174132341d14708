#include "harness/testing.h"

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
    for (*tier = *tier ? *tier + 1 : ow_tiers; (*tier)->name; ++*tier)
        if (ow_cpu_has(&cpu, (*tier)->isa)) {
            cpu.features = (*tier)->isa;
            ow_cpu_pretend(&cpu);
            return true;
        }
    return false;
}
