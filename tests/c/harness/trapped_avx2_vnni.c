#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include "harness/trapped_vnni.h"

#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

/* The XSAVE area: where the halves of register 0 lie, and the word that says which were saved. */
enum { LOW_HALVES = 160, HIGH_HALVES = 576, SAVED = 512, HALF = 16, REGISTERS = 16 };

static void multiply_add(uint8_t *halves, int sum, int weights, int a) {
    uint32_t lanes[HALF / 4];
    memcpy(lanes, halves + sum * HALF, HALF);
    for (int i = 0; i < HALF; i++)
        lanes[i / 4] += (uint32_t)(halves[weights * HALF + i] * (int8_t)halves[a * HALF + i]);
    memcpy(halves + sum * HALF, lanes, HALF);
}

/* VEX.256.66.0F38.W0 50 /r, on registers. Anything else traps again, fatally. */
static void on_illegal_instruction(int number, siginfo_t *info, void *context) {
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *code = info->si_addr;
    uint8_t *area = (uint8_t *)machine->fpregs;
    if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x87) != 5 || code[3] != 0x50 ||
        code[4] < 0xc0) {
        signal(number, SIG_DFL);
        return;
    }
    for (int half = 0; half < 2; half++) {
        uint8_t *halves = area + (half ? HIGH_HALVES : LOW_HALVES);
        if (!(area[SAVED] & 2 << half))
            memset(halves, 0, REGISTERS * HALF);
        area[SAVED] |= (uint8_t)(2 << half);
        multiply_add(halves, (~code[1] >> 4 & 8) | (code[4] >> 3 & 7), ~code[2] >> 3 & 15,
                     (~code[1] >> 2 & 8) | (code[4] & 7));
    }
    machine->gregs[REG_RIP] += 5;
}

void trap_vnni(void) {
    sigaction(SIGILL,
              &(struct sigaction){.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO},
              NULL);
}
