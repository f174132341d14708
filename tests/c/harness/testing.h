/* What every C test includes. */
#ifndef OW_TESTS_TESTING_H
#define OW_TESTS_TESTING_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>
#include <opwright/opwright.h>

#include "core/launch.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* A dense tensor that lives to the end of the block: TENSOR(data, OPW_INT8, 2, 3). */
#define DIMS(...) ((const int64_t[]){__VA_ARGS__})
#define TENSOR(data, dtype, ...)                                                                   \
    (&(opw_tensor){data,                                                                           \
                   {OPW_DEVICE_CPU, 0},                                                            \
                   OW_COUNT(DIMS(__VA_ARGS__)),                                                    \
                   dtype,                                                                          \
                   DIMS(__VA_ARGS__),                                                              \
                   NULL,                                                                           \
                   0})

static inline opw_tensor *with_strides(opw_tensor *tensor, const int64_t *strides) {
    tensor->strides = strides;
    return tensor;
}

#define assert_ok(call) expect_status(call, OPW_OK, "", __FILE__, __LINE__)
#define assert_refused(call, status, words) expect_status(call, status, words, __FILE__, __LINE__)
void expect_status(opw_status got, opw_status want, const char *words, const char *file, int line);

/* Caps the library to each tier that this machine can run, in turn:
 *     for (const ow_tier *tier = NULL; next_tier(&tier);) */
bool next_tier(const ow_tier **tier);

/* False if the tier only adds a multiply-add of another dtype, and so repeats the tier below it. */
bool has_own_kernels(const ow_tier *tier, opw_dtype dtype);

/* The plan for a problem line, made without data. */
opw_plan plan_of(const char *line);

#endif
