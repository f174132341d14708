/* With u = inv_rms * x, the normalised token:
 *
 *     phi_grad = sum over the tokens of mixes_grad u^T
 *     x_grad = inv_rms * (phi^T mixes_grad + along * u) + pre h_in_grad^T */
#include "gemm/float/small.h"
#include "ops/mhc/pre/gates.h"
#include "ops/mhc/pre/kernel.h"
#include "simd/rows.h"

/* ---- Back to the mixes ---- */

/* Fills a lane of the mixes, and of the gradients of pre, h_post and h_res. */
static void load_token(const ow_mhc_pre *op, int64_t token, vf *mixes, vf *grads, int64_t lane) {
    const int64_t n = op->n;
    ow_streams x, from;
    ow_streams_find(&from, NULL, op->mixes, token);
    load_lane(mixes, lane, &from, op->R);
    ow_streams_find(&from, NULL, op->h_post_grad, token);
    load_lane(grads + n, lane, &from, n);
    ow_streams_find(&from, op->h_res_grad, NULL, token);
    load_lane(op->is_head ? NULL : grads + 2 * n, lane, &from, n);

    float pre_grad[OW_MAX_STREAMS];
    ow_streams_find(&x, op->x, NULL, token);
    ow_streams_find(&from, NULL, op->h_in_grad, token);
    OW_SIMD_NAME(ow_mhc_streams).dots(pre_grad, &x, &from, op->C);
    for (int64_t i = 0; i < n; i++)
        grads[i][lane] = pre_grad[i];
}

/* Leaves the gradients of the logits in scratch->grads. */
static void logit_grads(const ow_mhc_pre *op, const ow_mhc_scratch *scratch, int64_t first,
                        int64_t lanes) {
    const int64_t n = op->n;
    vf *mixes = scratch->mixes, *gates = scratch->gates, *grads = scratch->grads;
    vf_fill(mixes, 0, op->R);
    vf_fill(grads, 0, op->R);
    for (int64_t lane = 0; lane < lanes; lane++)
        load_token(op, first + lane, mixes, grads, lane);
    activate(gates, mixes, op);
    if (!op->is_head) {
        vf_scale_row(grads + n, grads + n, 2, n);
        memcpy(scratch->matrix, gates + 2 * n, (size_t)(n * n) * sizeof(vf));
        sinkhorn(scratch->matrix, scratch->divisors, op);
        sinkhorn_backward(grads + 2 * n, scratch->matrix, scratch->divisors, op);
    }
    activate_backward(grads, gates, op);
}

static void differentiate(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t block) {
    const ow_mhc_pre *op = &job->op;
    const int64_t end = block * OW_MHC_BLOCK + ow_mhc_tokens_in(op, block), R = op->R;
    const vf *mixes = scratch->mixes, *gates = scratch->gates, *grads = scratch->grads;
    double *sums = memset(job->sums + block * (R + 3), 0, (size_t)(R + 3) * sizeof(double));
    for (int64_t first = block * OW_MHC_BLOCK; first < end; first += VF_LANES) {
        const int64_t lanes = ow_min(end - first, VF_LANES), v = first / VF_LANES;
        logit_grads(op, scratch, first, lanes);
        vf along = vf_splat(0);
        for (int64_t r = 0; r < R; r++) {
            const int64_t part = ow_mhc_part(op, r);
            const vf mix_grad = grads[r] * ow_element_f32(op->alpha, part);
            vf_row(job->mixes_grad, r)[v] = mix_grad;
            along = vf_fma(mix_grad, mixes[r], along);
            for (int64_t lane = 0; lane < lanes; lane++) {
                sums[r] += grads[r][lane];
                sums[R + part] += (double)grads[r][lane] * mixes[r][lane];
            }
        }
        vf_store(job->along + first, OPW_FLOAT32, along / -(float)(op->n * op->C));
        for (int64_t i = 0; i < op->n; i++)
            vf_row(job->pre, i)[v] = gates[i] + (float)op->hc_eps;
    }
}

/* ---- On to x and phi ---- */

/* A token's slice of a tensor [..., n, C], or of one [..., C] that all streams share. */
static ow_block row_of(const ow_mhc_pre *op, const ow_view *view, int64_t token,
                       ow_mhc_slice slice) {
    const int leading = op->x->rank - 2;
    const int64_t stream = view->rank > leading + 1 ? slice.stream * view->stride[leading] : 0;
    const ow_block row = {view->data + ow_view_offset(view, leading, token) + stream, view->dtype,
                          leading ? view->stride[leading - 1] : 0, ow_view_column_stride(view)};
    return ow_block_from(row, 0, slice.channel);
}

/* A chunk's rows are too short and far apart for the hardware prefetcher. So its products fetch
 * those that it has yet to read and write, and the next chunk's x. */
static void plan_prefetches(ow_prefetch_queue *queue, const ow_mhc_pre *op, int64_t first,
                            int64_t tokens, ow_mhc_slice slice) {
    const int64_t products = (op->x_grad != NULL) + (op->phi_grad != NULL);
    const int64_t next = first + tokens, macs = products * tokens * op->R * slice.width;
    ow_prefetch_queue_init(queue, ow_ceil_div(macs, OW_SMALL_MACS_PER_ISSUE));
    if (next < op->tokens)
        ow_prefetch_queue_add(queue, row_of(op, op->x, next, slice), tokens, slice.width);
    if (op->x_grad) {
        ow_prefetch_queue_add(queue, row_of(op, op->x_grad, first, slice), tokens, slice.width);
        ow_prefetch_queue_add(queue, row_of(op, op->h_in_grad, first, slice), tokens, slice.width);
    }
}

static void spread_chunk(const ow_mhc_job *job, const ow_mhc_scratch *scratch, ow_mhc_slice slice,
                         int64_t first, int64_t tokens) {
    const ow_mhc_pre *op = &job->op;
    const ow_small_multiplier *small = &OW_SIMD_NAME(ow_float_small);
    const ow_floats u = scratch->x, grad = {job->mixes_grad.data + first, job->mixes_grad.stride};
    const int64_t width = slice.width, vectors = vf_count(width);
    float inv_rms[OW_MHC_CHUNK];
    for (int64_t t = 0; t < tokens; t++) {
        inv_rms[t] = ow_element_f32(op->inv_rms, first + t);
        vf_load_block(ow_floats_from(u, t), row_of(op, op->x, first + t, slice), 1, width);
        vf_scale_row(vf_row(u, t), vf_row(u, t), inv_rms[t], vectors);
    }
    ow_prefetch_queue queue;
    plan_prefetches(&queue, op, first, tokens, slice);
    if (op->phi_grad)
        small->multiply(&(ow_small_product){op->R, width, tokens, grad, u, scratch->phi_grad,
                                            .start = scratch->phi_grad.data},
                        &queue);
    if (!op->x_grad)
        return;
    small->multiply(&(ow_small_product){tokens, width, op->R, grad, scratch->phi, u,
                                        .a_is_transposed = true, .start = u.data,
                                        .factors = job->along + first},
                    &queue);
    for (int64_t t = 0; t < tokens; t++) {
        const vf pre = vf_splat(ow_floats_row(job->pre, slice.stream)[first + t]);
        const vf *through_norm = vf_row(u, t);
        vf *row = vf_row(scratch->row, 0);
        vf_load_block(scratch->row, row_of(op, op->h_in_grad, first + t, slice), 1, width);
        for (int64_t v = 0; v < vectors; v++)
            row[v] = vf_fma(row[v], pre, through_norm[v] * inv_rms[t]);
        vf_store_block(row_of(op, op->x_grad, first + t, slice), scratch->row, 1, width);
    }
}

static void spread(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t index) {
    const ow_mhc_pre *op = &job->op;
    const ow_mhc_slice slice = ow_mhc_slice_at(job, index);
    vf_load_block(scratch->phi, ow_mhc_columns(op->phi, slice, op->C), op->R, slice.width);
    vf_clear_rows(scratch->phi_grad, op->R);
    for (int64_t first = 0; first < op->tokens; first += OW_MHC_CHUNK)
        spread_chunk(job, scratch, slice, first, ow_min(OW_MHC_CHUNK, op->tokens - first));
    if (op->phi_grad)
        vf_store_block(ow_mhc_columns(op->phi_grad, slice, op->C), scratch->phi_grad, op->R,
                       slice.width);
}

const ow_mhc_backward_kernels OW_SIMD_NAME(ow_mhc_backward) = {differentiate, spread};
