/* The inline functions of the vector layer, callable for each ISA. */
#ifndef OW_TESTS_VECTOR_MATH_H
#define OW_TESTS_VECTOR_MATH_H

#include "simd/dispatch.h"

typedef enum math_function { EXP, LOG, SIGMOID, SOFTPLUS, TANH, SIN, COS, FRACTION } math_function;

typedef struct vector_math {
    void (*apply)(math_function function, float *to, const float *from, int count);
} vector_math;

OW_SIMD_DECLARE(vector_math, math_on);

#endif
