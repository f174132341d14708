/* What the norms share: when float32 is wide enough for a row, and what to do when it is not. */
#ifndef OW_SIMD_NORM_H
#define OW_SIMD_NORM_H

#include <float.h>
#include <math.h>

#include "base/base.h"

/* Whether mean(x^2) + eps, as summed in floats, can be trusted. In this range no square has
 * overflowed, those that underflowed are negligible, and products with gradients have a factor of
 * 2^100 to spare each way. NaN fails. */
static inline bool ow_norm_fits_floats(float mean_square) {
    return mean_square > 0x1p-50f && mean_square < 0x1p50f;
}

/* 1 / sqrt(mean((x - centre)^2) + eps) in doubles, which hold the square of any float. */
static inline double ow_inverse_deviation(const float *x, int64_t count, double centre,
                                          double eps) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (x[i] - centre) * (x[i] - centre);
    return 1 / sqrt(sum / (double)count + eps);
}

/* 1 / sqrt(mean(x^2) + eps). `squares` is the sum in floats; if that will not do, x is summed
 * again. */
static inline double ow_inverse_rms(const float *x, int64_t count, float squares, double eps) {
    const float mean_square = squares / (float)count + (float)eps;
    return ow_norm_fits_floats(mean_square) ? 1 / sqrtf(mean_square)
                                            : ow_inverse_deviation(x, count, 0, eps);
}

/* Normalises x in place, about its mean or about 0, and returns the factor. */
static inline double ow_normalise_in_doubles(float *x, int64_t count, bool centres, double eps) {
    double sum = 0;
    for (int64_t i = 0; centres && i < count; i++)
        sum += x[i];
    const double mean = sum / (double)count, factor = ow_inverse_deviation(x, count, mean, eps);
    for (int64_t i = 0; i < count; i++)
        x[i] = (float)((x[i] - mean) * factor);
    return factor;
}

/* Returns the float by which the caller must still multiply x to get x * factor. That is the factor
 * if a normal float holds it. If not, x is scaled here, in doubles, and the result is 1. */
static inline float ow_factor_left(float *x, int64_t count, double factor) {
    if (factor >= FLT_MIN && factor <= FLT_MAX)
        return (float)factor;
    for (int64_t i = 0; i < count; i++)
        x[i] = (float)(x[i] * factor);
    return 1;
}

#endif
