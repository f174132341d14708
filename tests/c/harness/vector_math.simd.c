#include "harness/vector_math.h"

#include "simd/math.h"

static vf value_of(math_function function, vf x) {
    switch (function) {
    case EXP: return vf_exp(x);
    case LOG: return vf_log(x);
    case SIGMOID: return vf_sigmoid(x);
    case SOFTPLUS: return vf_softplus(x);
    case TANH: return vf_tanh(x);
    case SIN: return vf_angle_of(x).sin;
    case COS: return vf_angle_of(x).cos;
    default: return vf_fraction(x);
    }
}

static void apply(math_function function, float *to, const float *from, int count) {
    for (int i = 0; i < count; i += VF_LANES)
        vf_store_upto(to + i, OPW_FLOAT32,
                      value_of(function, vf_load_upto(from + i, OPW_FLOAT32, count - i)),
                      count - i);
}

const vector_math OW_SIMD_NAME(math_on) = {apply};
