/* The inner loops of the causal convolution, its gradient and its update.
 *
 * A sweep takes some channels through consecutive tokens, reading and writing each element once.
 * What a channel must remember is in the carry, so any sweep can go on where another ended.
 *
 * Backward, with g the gradient before the activation, token t adds taps[i] * g to the gradient of
 * token t - (w-1) + i. That of token t - (w-1) is then complete, so results lag by w - 1 tokens.
 *
 * Forward, every loop adds the taps to the bias in their order, so all give the same bits. */
#ifndef OW_OPS_CONV_KERNEL_H
#define OW_OPS_CONV_KERNEL_H

#include "simd/blocks.h"

/* The fast loops are unrolled for the w of Mamba and the delta rule. The rows of their carry are a
 * constant apart, which saves a register for each. */
enum {
    OW_CONV_TAPS = 4,
    OW_CONV_MOST_CHANNELS = 1024,
    OW_CONV_CARRY_STRIDE = OW_CONV_MOST_CHANNELS + OW_LINE_FLOATS
};

/* Blocks of channels start at multiples of this: whole cache lines in any dtype. */
enum { OW_CONV_BLOCK_UNIT = OW_CACHE_LINE / sizeof(uint16_t) };

/* Rows of channels. */
typedef struct ow_conv_carry {
    ow_floats taps;    /* w rows, then the bias */
    ow_floats past;    /* the last w - 1 tokens */
    ow_floats pending; /* backward: their gradients so far */
    ow_floats dtaps;   /* backward: the gradients of `taps` so far */
} ow_conv_carry;

static inline int64_t ow_conv_carry_rows(int64_t w, bool is_backward) {
    return is_backward ? 4 * w : 2 * w;
}

static inline ow_conv_carry ow_conv_carry_in(ow_floats rows, int64_t w, bool is_backward) {
    ow_conv_carry carry = {.taps = rows, .past = ow_floats_from(rows, w + 1)};
    if (is_backward) {
        carry.pending = ow_floats_from(rows, 2 * w);
        carry.dtaps = ow_floats_from(rows, 3 * w - 1);
    }
    return carry;
}

/* A block's rows are tokens, and its columns channels. The three have one dtype. */
typedef struct ow_conv_sweep {
    ow_floats carry;
    ow_block x, out_grad, result; /* `result` is out or the gradient of x, and may be `x` */
    int64_t tokens, channels;
    bool has_silu, is_nontemporal;
} ow_conv_sweep;

/* A sweep with all OW_CONV_TAPS, over a multiple of `tokens`. `run` may be NULL for half floats. */
typedef struct ow_conv_loop {
    void (*run)(const ow_conv_sweep *sweep);
    int64_t tokens;
} ow_conv_loop;

typedef struct ow_conv_sweeps {
    /* For dense channels, which it rounds up to whole vectors. */
    ow_conv_loop (*tiles)(opw_dtype dtype, bool is_backward);
    /* For dense tokens. */
    ow_conv_loop (*lines)(opw_dtype dtype, bool is_backward);
    /* One token in scratch, with a bit of `mask` for each of the w taps that counts. Without any,
     * the bias does not count either. */
    void (*token)(const ow_conv_sweep *sweep, int64_t w, uint64_t mask);
} ow_conv_sweeps;

OW_SIMD_DECLARE(ow_conv_sweeps, ow_conv_sweep_loops);

/* One token of an update, in whole vectors of dense channels. The weight has OW_CONV_TAPS dense
 * elements for each channel, and the state as many or one less. The data of `bias` may be NULL. */
typedef struct ow_conv_step {
    ow_block x, state, weight, bias, out;
    int64_t channels;
    bool has_silu, has_short_state;
} ow_conv_step;

typedef struct ow_conv_stepper {
    void (*run)(const ow_conv_step *step);
} ow_conv_stepper;

OW_SIMD_DECLARE(ow_conv_stepper, ow_conv_step_loop);

#endif
