#include <math.h>

#include "base/element.h"
#include "generated/mamba.h"
#include "ops/mamba/decay/call.h"
#include "reference/dense.h"

/* The tokens [s, e) of a row, as indices into [b, H, S], and its square in [b, H, slots, L, L]. */
typedef struct chunk {
    int64_t s, e, square;
} chunk;

/* min(0, the sum of da over [from, to)), with da = 0 past the chunk. */
static double clamped_sum(const ow_decay_call *op, chunk c, int64_t from, int64_t to) {
    double sum = 0;
    for (int64_t t = from; t < ow_min(to, c.e); t++)
        sum += ow_get(op->da, t);
    return sum > 0 ? 0 : sum;
}

static void sums(const ow_decay_call *op, chunk c) {
    for (int64_t t = c.s; t < c.e; t++) {
        ow_set(op->dA_cs, t, clamped_sum(op, c, c.s, t + 1));
        ow_set(op->dA_cs_rev, t, clamped_sum(op, c, t + 1, c.e));
    }
    for (int64_t i = 0; i < op->L; i++)
        for (int64_t j = 0; j < op->L; j++)
            ow_set(op->segsum, c.square + i * op->L + j,
                   clamped_sum(op, c, c.s + j + 1, c.s + i + 1));
}

static void backward(const ow_decay_call *op, chunk c) {
    for (int64_t t = c.s; t < c.e; t++) {
        double sum = op->addend ? ow_get(op->addend, t) : 0;
        for (int64_t i = c.s; op->ddA_cs && i < c.e; i++)
            sum += i >= t ? ow_get(op->ddA_cs, i) * exp(ow_get(op->dA_cs, i))
                          : ow_get(op->ddA_cs_rev, i) * exp(ow_get(op->dA_cs_rev, i));
        for (int64_t i = t - c.s; op->dSSdA && i < op->L; i++)
            for (int64_t j = 0; j < t - c.s; j++)
                sum += ow_get(op->dSSdA, c.square + j * op->L + i) *
                       exp(ow_get(op->segsum, c.square + i * op->L + j));
        ow_set(op->result, t, sum);
    }
}

static void trap(const ow_decay_call *op, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; t++) {
        const double lambda = 1 / (1 + exp(-ow_get(op->trap, t)));
        const double g = ow_get(op->dfactor, t) + ow_get(op->dgamma, t);
        const double p = t > first ? ow_get(op->dfactor, t - 1) : 0;
        ow_set(op->result, t, lambda * g + (1 - lambda) * p);
        ow_set(op->dtrap, t, ow_get(op->dt, t) * (g - p) * lambda * (1 - lambda));
    }
}

/* As `dacs_segsum` documents it. */
static int64_t slot_of(const ow_decay_call *op, int64_t sequence) {
    const ow_view *cu_seqlens = op->sequences.cu_seqlens;
    return cu_seqlens ? ow_view_index(cu_seqlens, sequence) / op->L + sequence
                      : sequence * op->slots;
}

static void walk_row(const void *job, int64_t row, double *scratch) {
    const ow_decay_call *op = job;
    (void)scratch;
    for (int64_t i = 0; i < op->sequences.count; i++) {
        const int64_t end = row * op->S + ow_sequence_start(&op->sequences, i + 1);
        chunk c = {.e = row * op->S + ow_sequence_start(&op->sequences, i)};
        if (op->trap)
            trap(op, c.e, end);
        for (int64_t slot = slot_of(op, i); !op->trap && slot < slot_of(op, i + 1); slot++) {
            c = (chunk){c.e, c.e + ow_min(op->L, end - c.e),
                        op->da || op->dSSdA ? (row * op->slots + slot) * op->L * op->L : 0};
            (op->da ? sums : backward)(op, c);
        }
    }
}

opw_status ow_decay_reference(const ow_call *call) {
    const ow_decay_call op = ow_decay_call_of(call);
    return ow_dense_each(call, op.rows, 0, walk_row, &op);
}
