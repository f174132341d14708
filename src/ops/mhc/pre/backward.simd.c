/* With factors = inv_rms * mixes_grad, and along = -factors . mixes / (n C):
 *
 *     phi_grad = sum over the tokens of factors x^T
 *     x_grad = phi^T factors + along * inv_rms * x + pre h_in_grad^T */
#include "ops/mhc/pre/gates.h"
#include "ops/mhc/pre/kernel.h"
#include "ops/rowwise.h"
#include "simd/rows.h"
#include "simd/spans.h"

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
        vf along = vf_splat(0), inv_rms = along;
        for (int64_t lane = 0; lane < lanes; lane++)
            inv_rms[lane] = ow_element_f32(op->inv_rms, first + lane);
        for (int64_t r = 0; r < R; r++) {
            const int64_t part = ow_mhc_part(op, r);
            const vf mix_grad = grads[r] * ow_element_f32(op->alpha, part);
            vf_row(job->factors, r)[v] = mix_grad * inv_rms;
            along = vf_fma(mix_grad, mixes[r], along);
            for (int64_t lane = 0; lane < lanes; lane++) {
                sums[r] += grads[r][lane];
                sums[R + part] += (double)grads[r][lane] * mixes[r][lane];
            }
        }
        vf_store(job->along + first, OPW_FLOAT32, along * inv_rms / -(float)(op->n * op->C));
        for (int64_t i = 0; i < op->n; i++)
            vf_row(job->pre, i)[v] = gates[i] + (float)op->hc_eps;
    }
}

/* ---- On to x and phi ----
 *
 * Both products have the same factors, so one loop serves them. A tile is one vector of a few
 * tokens. It stays in registers while that vector of each row of phi and phi_grad passes. */

enum { TILE_TOKENS = VF_REGISTERS == 32 ? 12 : 6 };

/* A slice of phi and phi_grad is an array [vectors, R] of these, in the order of their use. */
typedef struct phi_entry {
    vf value, grad;
} phi_entry;

typedef struct token_slice {
    ow_span x, h_in_grad, x_grad;
    float inv_rms, along, pre;
} token_slice;

/* Past `count`, the last token repeats with factors of 0. */
typedef struct token_group {
    int64_t count, R;
    bool has_x_grad, has_phi_grad;
    int64_t x_lead, h_in_grad_lead, x_grad_lead; /* the bytes to the next group's rows */
    token_slice token[TILE_TOKENS];
    float (*factors)[TILE_TOKENS]; /* [R] */
} token_group;

static int64_t lead_of(const ow_mhc_pre *op, const ow_view *view) {
    return view && op->x->rank > 2 ? TILE_TOKENS * view->stride[op->x->rank - 3] : 0;
}

static void find_tokens(token_group *group, const ow_mhc_job *job, ow_mhc_slice slice,
                        int64_t first) {
    const ow_mhc_pre *op = &job->op;
    group->count = ow_min(TILE_TOKENS, op->tokens - first);
    for (int t = 0; t < TILE_TOKENS; t++) {
        const int64_t token = first + ow_min(t, group->count - 1);
        group->token[t] = (token_slice){
            .x = ow_mhc_slice_of(op->x, token, slice),
            .h_in_grad = ow_span_from(ow_span_of(op->h_in_grad, token), slice.channel),
            .x_grad = op->x_grad ? ow_mhc_slice_of(op->x_grad, token, slice) : (ow_span){0},
            .inv_rms = ow_element_f32(op->inv_rms, token),
            .along = job->along[token],
            .pre = ow_floats_row(job->pre, slice.stream)[token],
        };
        for (int64_t r = 0; r < op->R; r++)
            group->factors[r][t] = t < group->count ? ow_floats_row(job->factors, r)[token] : 0;
    }
}

/* Even and odd tokens add to phi_grad in chains of their own, to hide their latency. */
OW_INLINE void pass_phi(vf *x_grad, const vf *x, phi_entry *phi, const token_group *group,
                        bool has_phi_grad) {
    const float *factors = *group->factors;
    for (const phi_entry *end = phi + group->R; phi < end; phi++, factors += TILE_TOKENS) {
        const vf value = phi->value;
        vf sums[2];
        OW_UNROLL
        for (int t = 0; t < TILE_TOKENS; t++) {
            const vf factor = vf_splat(factors[t]);
            x_grad[t] = vf_accumulate(x_grad[t], factor, value);
            if (has_phi_grad)
                sums[t % 2] = t < 2 ? factor * x[t] : vf_accumulate(sums[t % 2], factor, x[t]);
        }
        if (has_phi_grad)
            phi->grad += sums[0] + sums[1];
    }
}

OW_INLINE void spread_tile(opw_dtype dense, const token_group *group, phi_entry *phi, int64_t c,
                           int64_t count) {
    vf x[TILE_TOKENS], x_grad[TILE_TOKENS];
    OW_UNROLL
    for (int t = 0; t < TILE_TOKENS; t++) {
        const token_slice *token = &group->token[t];
        x[t] = vf_read(token->x, dense, c, count);
        x_grad[t] = vf_fma(vf_read(token->h_in_grad, dense, c, count), vf_splat(token->pre),
                           x[t] * token->inv_rms * token->along);
    }
    if (group->has_phi_grad)
        pass_phi(x_grad, x, phi, group, true);
    else
        pass_phi(x_grad, x, phi, group, false);
    OW_UNROLL
    for (int t = 0; t < TILE_TOKENS; t++)
        if (group->has_x_grad && t < group->count)
            vf_write(group->token[t].x_grad, dense, c, count, x_grad[t]);
}

/* The whole vectors of a slice. Returns their channels. The tiles of a cache line take turns to
 * prefetch it for the next group. */
OW_INLINE int64_t spread_dense(opw_dtype dense, const token_group *group, phi_entry *phi,
                               int64_t width) {
    const int64_t turns = OW_CACHE_LINE / (VF_LANES * ow_dtype_size(dense));
    int64_t c = 0;
    for (; c + VF_LANES <= width; c += VF_LANES, phi += group->R) {
        for (int64_t t = c / VF_LANES % turns; t < TILE_TOKENS; t += turns) {
            vf_prefetch(group->token[t].x, dense, c, group->x_lead);
            vf_prefetch(group->token[t].h_in_grad, dense, c, group->h_in_grad_lead);
            if (group->has_x_grad)
                vf_prefetch(group->token[t].x_grad, dense, c, group->x_grad_lead);
        }
        spread_tile(dense, group, phi, c, VF_LANES);
    }
    return c;
}

static void spread_group(opw_dtype dense, const token_group *group, phi_entry *phi, int64_t width) {
    int64_t c = 0;
    switch (vf_build_for(dense)) {
    case OPW_FLOAT32: c = spread_dense(OPW_FLOAT32, group, phi, width); break;
    case OPW_BFLOAT16: c = spread_dense(OPW_BFLOAT16, group, phi, width); break;
    case OPW_FLOAT16: c = spread_dense(OPW_FLOAT16, group, phi, width); break;
    default: break;
    }
    for (; c < width; c += VF_LANES)
        spread_tile(OW_ANY_LAYOUT, group, phi + c / VF_LANES * group->R, c,
                    ow_min(width - c, VF_LANES));
}

static void spread(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t index) {
    const ow_mhc_pre *op = &job->op;
    const ow_mhc_slice slice = ow_mhc_slice_at(job, index);
    const ow_view *const rows[] = {op->x, op->h_in_grad, op->x_grad};
    const opw_dtype dense = ow_dense_dtype(op->x->dtype, rows, OW_COUNT(rows));
    phi_entry *phi = scratch->phi_entries;
    for (int64_t r = 0; r < op->R; r++) {
        const ow_span row = ow_matrix_row(ow_mhc_columns(op->phi, slice, op->C), r);
        for (int64_t c = 0; c < slice.width; c += VF_LANES)
            phi[c / VF_LANES * op->R + r] = (phi_entry){
                .value = vf_read(row, OW_ANY_LAYOUT, c, ow_min(slice.width - c, VF_LANES))};
    }
    token_group group = {.R = op->R,
                         .has_x_grad = op->x_grad,
                         .has_phi_grad = op->phi_grad,
                         .x_lead = lead_of(op, op->x),
                         .h_in_grad_lead = lead_of(op, op->h_in_grad),
                         .x_grad_lead = lead_of(op, op->x_grad),
                         .factors = scratch->factors};
    for (int64_t first = 0; first < op->tokens; first += TILE_TOKENS) {
        find_tokens(&group, job, slice, first);
        spread_group(dense, &group, phi, slice.width);
    }
    for (int64_t r = 0; op->phi_grad && r < op->R; r++) {
        const ow_span row = ow_matrix_row(ow_mhc_columns(op->phi_grad, slice, op->C), r);
        for (int64_t c = 0; c < slice.width; c += VF_LANES)
            vf_write(row, OW_ANY_LAYOUT, c, ow_min(slice.width - c, VF_LANES),
                     phi[c / VF_LANES * op->R + r].grad);
    }
}

const ow_mhc_backward_kernels OW_SIMD_NAME(ow_mhc_backward) = {differentiate, spread};
