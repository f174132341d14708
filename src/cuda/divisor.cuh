/* Division by a number that the host knows, as a multiplication and a shift (Granlund and
 * Montgomery). A GPU has no instruction that divides integers. */
#ifndef OW_CUDA_DIVISOR_CUH
#define OW_CUDA_DIVISOR_CUH

#include "cuda/queue.cuh"

struct ow_divisor {
    int64_t value;
    uint64_t factor; /* 2^64 less than 2^(64 + shift) / value, rounded up */
    int shift;

    ow_divisor(int64_t positive = 1) : value(positive), shift(0) {
        while (uint64_t{1} << shift < (uint64_t)value)
            shift++;
        factor = (uint64_t)(((__uint128_t)1 << (64 + shift)) / (uint64_t)value) + 1;
    }

    /* Gives the remainder, and leaves the quotient in `number`, which must not be negative. */
    __device__ int64_t split(int64_t &number) const {
        const int64_t whole = number;
        number = (int64_t)((__umul64hi((uint64_t)whole, factor) + (uint64_t)whole) >> shift);
        return whole - number * value;
    }
};

#endif
