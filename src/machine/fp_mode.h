/* The floating-point mode of this thread: rounding, flushing of subnormals, and traps.
 * Ops run in the default mode on every thread, whatever the caller has set. */
#ifndef OW_MACHINE_FP_MODE_H
#define OW_MACHINE_FP_MODE_H

#include "base/base.h"

typedef uint64_t ow_fp_mode;

#if defined(__x86_64__)

#define OW_FP_DEFAULT ((ow_fp_mode)0x1f80)
#define OW_FP_FLUSH ((ow_fp_mode)0x9fc0) /* subnormals count as zero: they are slow on x86 */
#define OW_FP_FLUSH_RESULTS ((ow_fp_mode)0x9f80) /* but subnormal inputs keep their values */
#define OW_FP_FLAGS 0x3fu /* the exceptions that have occurred are no part of the mode */

static inline uint32_t ow_mxcsr(void) {
    uint32_t mxcsr;
    __asm__ volatile("stmxcsr %0" : "=m"(mxcsr));
    return mxcsr;
}

static inline ow_fp_mode ow_fp_mode_get(void) {
    return ow_mxcsr() & ~OW_FP_FLAGS;
}

static inline void ow_fp_mode_write(ow_fp_mode mode) {
    const uint32_t mxcsr = (uint32_t)mode | (ow_mxcsr() & OW_FP_FLAGS);
    __asm__ volatile("ldmxcsr %0" : : "m"(mxcsr) : "memory");
}

#elif defined(__aarch64__)

#define OW_FP_DEFAULT ((ow_fp_mode)0)
#define OW_FP_FLUSH OW_FP_DEFAULT /* subnormals cost nothing here */
#define OW_FP_FLUSH_RESULTS OW_FP_DEFAULT

static inline ow_fp_mode ow_fp_mode_get(void) {
    ow_fp_mode fpcr;
    __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr));
    return fpcr;
}

static inline void ow_fp_mode_write(ow_fp_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else

#include <fenv.h>

#define OW_FP_DEFAULT ((ow_fp_mode)FE_TONEAREST)
#define OW_FP_FLUSH OW_FP_DEFAULT
#define OW_FP_FLUSH_RESULTS OW_FP_DEFAULT

static inline ow_fp_mode ow_fp_mode_get(void) {
    return (ow_fp_mode)fegetround();
}

static inline void ow_fp_mode_write(ow_fp_mode mode) {
    fesetround((int)mode);
}

#endif

/* Returns the mode that was in force. */
static inline ow_fp_mode ow_fp_mode_set(ow_fp_mode mode) {
    const ow_fp_mode before = ow_fp_mode_get();
    if (before != mode)
        ow_fp_mode_write(mode);
    return before;
}

#endif
