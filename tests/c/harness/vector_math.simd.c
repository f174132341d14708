#include "harness/vector_math.h"

#include "simd/exp.h"

static void exp_of(float *to, const float *from, int count) {
    for (int i = 0; i < count; i += VF_LANES)
        vf_store_upto(to + i, OPW_FLOAT32, vf_exp(vf_load_upto(from + i, OPW_FLOAT32, count - i)),
                      count - i);
}

const vector_math OW_SIMD_NAME(math_on) = {exp_of};
