/* No emulator in Debian has the 256-bit vpdpbusd. On a CPU with AVX2 alone the instruction traps,
 * and a handler carries it out; so the tier's real machine code runs, slowly. */
#ifndef OW_TESTS_TRAPPED_VNNI_H
#define OW_TESTS_TRAPPED_VNNI_H

/* Until the end of the running test. */
void trap_vnni(void);

#endif
