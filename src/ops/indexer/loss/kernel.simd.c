#include "ops/indexer/loss/kernel.h"

#include "gemm/float/small.h"
#include "simd/rows.h"

OW_INLINE vf positive_part(vf x) {
    return vf_max(vf_splat(0), x);
}

/* Fills the last vector of scores with -infinity, and of the target with 0. Returns the top score.
 */
static float load_scores(const ow_indexer_loss_task *task, const ow_indexer_token *token) {
    const ow_chosen *chosen = &task->chosen;
    const ow_block target = ow_indexer_part(task->op->target, token);
    const vf *w = vf_row(task->w, 0);
    const int64_t vectors = vf_count(task->op->batch.H);
    float top = -INFINITY;
    for (int64_t j = 0; j < chosen->count; j++) {
        vf sum = vf_splat(0);
        for (int64_t v = 0; v < vectors; v++)
            sum = vf_fma(w[v], positive_part(vf_row(chosen->dots, j)[v]), sum);
        task->scores[j] = vf_reduce_add(sum);
        task->target[j] =
            ow_load_f32(ow_block_from(target, 0, chosen->place[j]).data, target.dtype);
        top = task->scores[j] > top ? task->scores[j] : top;
    }
    for (int64_t j = chosen->count; j % VF_LANES; j++) {
        task->scores[j] = -INFINITY;
        task->target[j] = 0;
    }
    return top;
}

/* Returns the loss, and leaves y, and the scores' gradients times `factor`. */
static float compare_with_target(const ow_indexer_loss_task *task, float top, float factor) {
    vf *scores = (vf *)task->scores, *y = (vf *)task->y;
    const vf *target = (const vf *)task->target;
    const int64_t vectors = vf_count(task->chosen.count);
    vf totals = vf_splat(0), masses = totals, losses = totals;
    for (int64_t v = 0; v < vectors; v++) {
        y[v] = vf_exp(scores[v] - top);
        totals += y[v];
        masses += target[v];
    }
    const float total = vf_reduce_add(totals), mass = vf_reduce_add(masses);
    const vf log_total = vf_log(vf_splat(total));
    for (int64_t v = 0; v < vectors; v++) {
        const vf term = target[v] * (vf_log(target[v]) - (scores[v] - top - log_total));
        losses += (vf)((vi)term & (target[v] != 0));
        y[v] /= total;
        scores[v] = factor * (y[v] * mass - target[v]);
    }
    return vf_reduce_add(losses);
}

static void multiply(ow_small_product product) {
    OW_SIMD_NAME(ow_float_small).multiply(&product, &(ow_prefetch_queue){0});
}

static void differentiate(const ow_indexer_loss_task *task, const ow_indexer_token *token,
                          ow_floats dk) {
    const ow_indexer_loss *op = task->op;
    const ow_chosen *chosen = &task->chosen;
    const int64_t H = op->batch.H, D = op->batch.D, vectors = vf_count(H);
    const vf *w = vf_row(task->w, 0);
    vf *dw = vf_row(task->dw, 0);
    vf_fill(dw, 0, vectors);
    vf_clear_rows(task->dq, H);
    for (int64_t first = 0; first < chosen->count; first += OW_CHOSEN_BLOCK) {
        const int64_t rows = ow_min(OW_CHOSEN_BLOCK, chosen->count - first);
        const ow_floats dots = ow_floats_from(chosen->dots, first);
        for (int64_t j = 0; j < rows; j++) {
            const vf d = vf_splat(task->scores[first + j]);
            vf *x = vf_row(dots, j);
            for (int64_t v = 0; v < vectors; v++) {
                dw[v] = vf_fma(d, positive_part(x[v]), dw[v]);
                x[v] = vf_select(vf_greater(x[v], vf_splat(0)), d * w[v], vf_splat(0));
            }
        }
        if (op->dq)
            multiply((ow_small_product){H, D, rows, dots, ow_floats_from(chosen->k, first),
                                        task->dq, .a_is_transposed = true, .start = task->dq.data});
        if (op->dk)
            multiply((ow_small_product){rows, D, H, dots, chosen->q_by_heads,
                                        .sums = ow_floats_from(dk, first)});
    }
    if (op->dq)
        vf_store_block(ow_indexer_part(op->dq, token), task->dq, H, D);
    if (op->dw)
        vf_store_block(ow_indexer_part(op->dw, token), task->dw, 1, H);
}

static void visit(ow_indexer_loss_task *task, const ow_indexer_token *token, ow_floats dk) {
    const ow_indexer_loss *op = task->op;
    const float factor =
        op->loss_grad ? ow_load_f32(ow_indexer_part(op->loss_grad, token).data, OPW_FLOAT32) : 1;
    OW_SIMD_NAME(ow_indexer_chosen).multiply(&task->chosen, &op->batch, op->indices, token);
    vf_load_block(task->w, ow_indexer_part(op->w, token), 1, op->batch.H);
    const float loss = compare_with_target(task, load_scores(task, token), factor);
    if (op->loss)
        ow_store_f32(ow_indexer_part(op->loss, token).data, OPW_FLOAT32, loss);
    if (op->softmax)
        OW_SIMD_NAME(ow_indexer_chosen).scatter(&task->chosen, op->softmax, token, task->y);
    if (op->dq || op->dk || op->dw)
        differentiate(task, token, dk);
}

static void add_row(float *sums, const float *row, int64_t count) {
    vf_add_row((vf *)sums, (const vf *)row, vf_count(count));
}

const ow_indexer_loss_kernel OW_SIMD_NAME(ow_indexer_kl) = {visit, add_row};
