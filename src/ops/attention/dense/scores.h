/* From dot products to scores. For a *.simd.c file. */
#ifndef OW_OPS_ATTENTION_DENSE_SCORES_H
#define OW_OPS_ATTENTION_DENSE_SCORES_H

#include "ops/attention/dense/kernel.h"
#include "ops/attention/softmax.h"

/* What is added to a row's scores: its bias, or -infinity where it is masked. */
static inline void load_terms(const ow_attention_call *op, float *terms, int64_t batch,
                              ow_attention_row row, ow_positions keys) {
    const int64_t count = ow_key_count(keys);
    if (op->bias) {
        char *bias = ow_attention_pair(op->bias, batch, row.head, row.query, keys.first);
        /* The next keys' too: a strip has more rows than the hardware follows streams. */
        const int64_t stride = op->bias->stride[3];
        if (stride == ow_dtype_size(op->bias->dtype))
            ow_prefetch_span((uintptr_t)bias + (uintptr_t)(count * stride), count * stride);
        vf_load_block((ow_floats){terms, 0}, ow_block_at(op->bias, bias, 2), 1, count);
    } else {
        vf_fill((vf *)terms, 0, vf_count(count));
    }
    if (!op->mask)
        return;
    const char *mask = ow_attention_pair(op->mask, batch, row.head, row.query, keys.first);
    int64_t j = 0;
    for (; op->mask->stride[3] == 1 && j + VF_LANES <= count; j += VF_LANES) {
        const vf flags = vi_to_float(vi_load_uint8(mask + j));
        vf *at = (vf *)(terms + j);
        *at = vf_select(vf_greater(flags, vf_splat(0)), *at, vf_splat(-INFINITY));
    }
    for (; j < count; j++)
        terms[j] = mask[j * op->mask->stride[3]] ? terms[j] : -INFINITY;
}

/* score = factor * dot, or cap * tanh(factor * dot) with a cap. */
typedef struct scoring {
    float factor, cap;
} scoring;

OW_INLINE scoring scoring_of(const ow_attention_call *op) {
    const double cap = op->softcap == 0 ? 0 : fmax(op->softcap, 0x1p-60);
    return (scoring){(float)(cap == 0 ? op->scale : op->scale / cap), (float)cap};
}

/* `term` and `slope` may be NULL. With a cap, the slope becomes 1 - tanh^2. */
OW_INLINE vf score_of(scoring how, vf dot, const vf *term, vf *slope) {
    vf score = dot * how.factor;
    if (how.cap != 0) {
        const vf bounded = vf_tanh(score);
        score = bounded * how.cap;
        if (slope)
            *slope = vf_fma(-bounded, bounded, vf_splat(1));
    }
    return term ? vf_select(vf_greater(vf_splat(-FLT_MAX), *term), *term, score + *term) : score;
}

#endif
