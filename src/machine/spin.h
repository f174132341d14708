/* Busy waiting. */
#ifndef OW_MACHINE_SPIN_H
#define OW_MACHINE_SPIN_H

/* Idles for some 20 ns, in which the core's other hardware thread has it alone. */
static inline void ow_spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif
