/* Division by a number that the host knows, since a GPU has no instruction that divides integers.
 *
 * With s = ceil(log2 d) and m = floor(2^(64 + s) / d) + 1, n / d is n * m >> (64 + s) for every
 * 64-bit n (Granlund and Montgomery). m has 65 bits. Its top bit is always set, so it is not kept,
 * and its share of the product is n itself. */
#ifndef OW_CUDA_DIVISOR_CUH
#define OW_CUDA_DIVISOR_CUH

#include "cuda/queue.cuh"

struct ow_divisor {
    int64_t value;
    uint64_t factor; /* the low 64 bits of m */
    int shift;       /* s */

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
