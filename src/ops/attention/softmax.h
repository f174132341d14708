/* The softmax of a strip, whose scores are [keys, OW_STRIP], and its gradient. The keys are taken
 * VF_CHAINS at a time, so the scores go on with -infinity up to a multiple of that. For a *.simd.c
 * file. */
#ifndef OW_OPS_ATTENTION_SOFTMAX_H
#define OW_OPS_ATTENTION_SOFTMAX_H

#include <float.h>

#include "ops/attention/scratch.h"
#include "ops/attention/words.h"

enum { STRIP_VECTORS = OW_STRIP / VF_LANES };

/* Below any score but a hidden one. With -infinity, the difference of two tops could be NaN. */
#define OW_NO_TOP (-FLT_MAX)

OW_INLINE void hide_spare_keys(ow_floats scores, int64_t count) {
    for (int64_t j = count; j % VF_CHAINS; j++)
        vf_fill(vf_row(scores, j), -INFINITY, STRIP_VECTORS);
}

/* The online softmax of one vector of rows. It turns their scores into words of probabilities, and
 * returns the factor for their earlier sums. */
OW_INLINE vf exponentiate(vf *scores, int64_t count, float factor, vf *top, vf *total, bool pairs) {
    vf tops[VF_CHAINS], totals[VF_CHAINS];
    OW_UNROLL
    for (int c = 0; c < VF_CHAINS; c++)
        tops[c] = vf_splat(-INFINITY), totals[c] = vf_splat(0);
    for (int64_t j = 0; j < count; j += VF_CHAINS) {
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            tops[c] = vf_max(scores[(j + c) * STRIP_VECTORS], tops[c]);
    }
    const vf largest = vf_max(vf_max(tops[0], tops[1]), vf_max(tops[2], tops[3]));
    const vf new_top = vf_max(largest * factor, *top), decay = vf_exp(*top - new_top);
    for (int64_t j = 0; j < count; j += VF_CHAINS) {
        vf p[VF_CHAINS];
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            p[c] = scores[(j + c) * STRIP_VECTORS] * factor - new_top;
        vf_exp_each(p, VF_CHAINS);
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++) {
            totals[c] += p[c];
            if (!pairs)
                scores[(j + c) * STRIP_VECTORS] = p[c];
            else if (c % 2)
                scores[(j / 2 + c / 2) * STRIP_VECTORS] = pair_of(p[c - 1], p[c]);
        }
    }
    *top = new_top;
    *total = vf_fma(*total, decay, (totals[0] + totals[1]) + (totals[2] + totals[3]));
    return decay;
}

OW_INLINE float weight_of(float part_top, float top) {
    return part_top == top ? 1 : expf(part_top - top);
}

/* A row that sees no key gives zeros. */
OW_INLINE float share_of(float total) {
    return total == 0 ? 0 : 1 / total;
}

/* Merges a row's sums of several parts of its keys, which lie `stride` rows apart, with its sink.
 * Leaves the result in the first part's values, and returns the lse. */
OW_INLINE float merge_parts(ow_attention_sums own, int64_t parts, int64_t stride, float sink,
                            int64_t channels) {
    const int64_t vectors = vf_count(channels);
    float top = sink;
    for (int64_t p = 0; p < parts; p++)
        top = own.top[p * stride] > top ? own.top[p * stride] : top;
    float total = sink == -INFINITY ? 0 : weight_of(sink, top);
    for (int64_t p = 0; p < parts; p++) {
        own.top[p * stride] = weight_of(own.top[p * stride], top);
        total += own.top[p * stride] * own.total[p * stride];
    }
    const float share = share_of(total);
    vf *values = vf_row(own.values, 0);
    vf_scale_row(values, values, own.top[0] * share, vectors);
    for (int64_t p = 1; p < parts; p++)
        vf_add_scaled(values, vf_row(own.values, p * stride), own.top[p * stride] * share, vectors);
    return total == 0 ? -INFINITY : top + logf(total);
}

/* For one vector of rows, turns the scores into P, and dP into `scale` times dS, times the slope if
 * there is one. A hidden key gets zero, whatever its dP. */
OW_INLINE void weigh(vf *scores, vf *grads, const vf *slopes, int64_t count, float factor,
                     float scale, vf lse, vf delta) {
    for (int64_t j = 0; j < count; j += VF_CHAINS) {
        vf p[VF_CHAINS];
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            p[c] = scores[(j + c) * STRIP_VECTORS] * factor - lse;
        vf_exp_each(p, VF_CHAINS);
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++) {
            const int64_t at = (j + c) * STRIP_VECTORS;
            const vf grad = p[c] * (grads[at] - delta) * scale;
            scores[at] = p[c];
            grads[at] = vf_select(vf_greater(vf_splat(FLT_MIN), p[c]), vf_splat(0),
                                  slopes ? grad * slopes[at] : grad);
        }
    }
}

#endif
