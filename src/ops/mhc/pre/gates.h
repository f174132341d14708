/* From the mixes to the weights of the streams, and back. Each lane is a token. */
#ifndef OW_OPS_MHC_PRE_GATES_H
#define OW_OPS_MHC_PRE_GATES_H

#include "ops/mhc/pre/call.h"
#include "ops/mhc/streams.h"
#include "simd/math.h"

/* ---- Lanes ---- */

/* A token's `columns` elements in each of some rows, to or from one lane of consecutive vectors. */
static inline void load_lane(vf *to, int64_t lane, const ow_streams *from, int64_t columns) {
    for (int r = 0; r < from->count; r++)
        for (int64_t c = 0; c < columns; c++)
            to[r * columns + c][lane] =
                ow_load_f32(ow_span_from(from->row[r], c).data, from->row[r].dtype);
}

static inline void store_lane(const ow_streams *to, const vf *from, int64_t lane, int64_t columns) {
    OW_ASSUME(from || to->count == 0); /* the head has no such gates, and no tensor for them */
    for (int r = 0; r < to->count; r++)
        for (int64_t c = 0; c < columns; c++)
            ow_store_f32(ow_span_from(to->row[r], c).data, to->row[r].dtype,
                         from[r * columns + c][lane]);
}

/* ---- Sigmoids and softmax ---- */

static inline void softmax(vf *row, int64_t n) {
    vf largest = row[0], sum = vf_splat(0);
    for (int64_t j = 1; j < n; j++)
        largest = vf_max(largest, row[j]);
    for (int64_t j = 0; j < n; j++) {
        row[j] = vf_exp(row[j] - largest);
        sum += row[j];
    }
    for (int64_t j = 0; j < n; j++)
        row[j] /= sum;
}

/* The sigmoids of the first two parts, and the softmax of each row of the third. */
static inline void activate(vf *gates, const vf *mixes, const ow_mhc_pre *op) {
    for (int64_t r = 0; r < op->R; r++) {
        const vf logit = vf_fma(mixes[r], vf_splat(ow_element_f32(op->alpha, ow_mhc_part(op, r))),
                                vf_splat(ow_element_f32(op->bias, r)));
        gates[r] = r < 2 * op->n ? vf_sigmoid(logit) : logit;
    }
    for (int64_t r = 2 * op->n; r < op->R; r += op->n)
        softmax(gates + r, op->n);
}

/* ---- Sinkhorn's iteration. A *line* is a column in even steps, and a row in odd ones. ---- */

typedef struct lines {
    int64_t apart, stride; /* from line to line, and within one */
} lines;

OW_INLINE lines lines_of(int64_t step, int64_t n) {
    return step % 2 ? (lines){n, 1} : (lines){1, n};
}

/* Turns the softmax into h_res. Unless `divisors` is NULL, it gets the n of each step. */
static inline void sinkhorn(vf *matrix, vf *divisors, const ow_mhc_pre *op) {
    const int64_t n = op->n;
    const float eps = (float)op->hc_eps;
    for (int64_t e = 0; e < n * n; e++)
        matrix[e] += eps;
    for (int64_t step = 0; step < op->steps; step++) {
        const lines by = lines_of(step, n);
        for (int64_t i = 0; i < n; i++) {
            vf *line = matrix + i * by.apart, sum = vf_splat(0);
            for (int64_t j = 0; j < n; j++)
                sum += line[j * by.stride];
            sum += eps;
            for (int64_t j = 0; j < n; j++)
                line[j * by.stride] /= sum;
            if (divisors)
                *divisors++ = sum;
        }
    }
}

/* Takes `grad` from h_res back to the softmax. A step's input is its result times its divisors, so
 * `matrix` goes back too, and no step's matrix needs to be kept. */
static inline void sinkhorn_backward(vf *grad, vf *matrix, const vf *divisors,
                                     const ow_mhc_pre *op) {
    const int64_t n = op->n;
    for (int64_t step = op->steps - 1; step >= 0; step--) {
        const lines by = lines_of(step, n);
        for (int64_t i = 0; i < n; i++) {
            const vf divisor = divisors[step * n + i];
            vf along = vf_splat(0);
            for (int64_t j = 0, e = i * by.apart; j < n; j++, e += by.stride)
                along = vf_fma(grad[e], matrix[e], along);
            for (int64_t j = 0, e = i * by.apart; j < n; j++, e += by.stride) {
                grad[e] = (grad[e] - along) / divisor;
                matrix[e] *= divisor;
            }
        }
    }
}

/* Takes `grads` from the results of `activate` back to the logits. */
static inline void activate_backward(vf *grads, const vf *gates, const ow_mhc_pre *op) {
    const int64_t n = op->n;
    for (int64_t r = 0; r < ow_min(2 * n, op->R); r++)
        grads[r] *= gates[r] * (1 - gates[r]);
    for (int64_t row = 2 * n; row < op->R; row += n) {
        vf along = vf_splat(0);
        for (int64_t r = row; r < row + n; r++)
            along = vf_fma(grads[r], gates[r], along);
        for (int64_t r = row; r < row + n; r++)
            grads[r] = (grads[r] - along) * gates[r];
    }
}

#endif
