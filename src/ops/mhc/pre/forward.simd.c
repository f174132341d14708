#include "gemm/float/tile.h"
#include "gemm/split.h"
#include "ops/mhc/pre/gates.h"
#include "ops/mhc/pre/kernel.h"
#include "ops/rowwise.h"
#include "simd/norm.h"
#include "simd/rows.h"
#include "simd/spans.h"

/* ---- The projection ---- */

/* Widens a span into whole vectors, and returns the sum of its squares. */
OW_INLINE float widen_as(opw_dtype dense, vf *to, ow_span from, int64_t count) {
    enum { CHAINS = 4 };
    vf squares[CHAINS] = {0};
    int64_t c = 0;
    for (; c + CHAINS * VF_LANES <= count; c += CHAINS * VF_LANES) {
        OW_UNROLL
        for (int v = 0; v < CHAINS; v++) {
            const vf x = *to++ = vf_read(from, dense, c + v * VF_LANES, VF_LANES);
            squares[v] = vf_fma(x, x, squares[v]);
        }
    }
    for (; c < count; c += VF_LANES) {
        const vf x = *to++ = vf_read(from, dense, c, ow_min(count - c, VF_LANES));
        squares[0] = vf_fma(x, x, squares[0]);
    }
    return vf_reduce_add((squares[0] + squares[1]) + (squares[2] + squares[3]));
}

static float widen(vf *to, ow_span from, int64_t count) {
    switch (from.stride == ow_dtype_size(from.dtype) ? vf_build_for(from.dtype) : OW_ANY_LAYOUT) {
    case OPW_FLOAT32: return widen_as(OPW_FLOAT32, to, from, count);
    case OPW_BFLOAT16: return widen_as(OPW_BFLOAT16, to, from, count);
    case OPW_FLOAT16: return widen_as(OPW_FLOAT16, to, from, count);
    default: return widen_as(OW_ANY_LAYOUT, to, from, count);
    }
}

/* The float engine's dot products, with the tokens as its rows and the rows of phi as its columns.
 * A few of those stay in L1 while the tokens pass. Meanwhile the first tile prefetches the next
 * rows of phi, and each of the others the next slice of one token. */
static void project(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t block,
                    int64_t index, float *sums) {
    const ow_mhc_pre *op = &job->op;
    const ow_float_tier *tier = &OW_SIMD_NAME(ow_float_f32);
    const ow_mhc_slice slice = ow_mhc_slice_at(job, index);
    const int64_t tokens = ow_mhc_tokens_in(op, block);
    const int64_t x_bytes = slice.width * ow_dtype_size(op->x->dtype);
    sums += index * ow_mhc_slice_sums(op);
    if (tokens < OW_MHC_BLOCK)
        memset(sums, 0, (size_t)ow_mhc_slice_sums(op) * sizeof(float));

    uintptr_t next_x[OW_MHC_BLOCK];
    for (int64_t t = 0; t < tokens; t++) {
        const ow_span x = ow_mhc_slice_of(op->x, block * OW_MHC_BLOCK + t, slice);
        sums[op->R * OW_MHC_BLOCK + t] = widen(vf_row(scratch->x, t), x, slice.width);
        next_x[t] = (uintptr_t)x.data + (uintptr_t)x_bytes;
    }
    ow_block phi = ow_mhc_columns(op->phi, slice, op->C);
    if (!ow_view_rows_are_dense(op->phi)) {
        vf_load_block(scratch->phi, phi, op->R, slice.width);
        phi = ow_block_of(scratch->phi);
    }

    const row_split split = split_rows(tokens, tier->dot_rows);
    const int columns = tokens == 1 ? OW_FLOAT_MAX_DOT_COLUMNS : tier->dot_columns;
    const int64_t phi_bytes = slice.width * ow_dtype_size(phi.dtype);
    const int64_t x_advance = ow_ceil_div(x_bytes * OW_CACHE_LINE, phi_bytes * columns);
    const ow_block x = ow_block_of(scratch->x);
    ow_float_dots dots = {
        {.depth = slice.width, .a_stride = x.row_stride, .b = phi, .sums_stride = 1},
        .sums_spacing = OW_MHC_BLOCK};
    for (int64_t r = 0, prefetched = 0; r < op->R; r += columns) {
        const int64_t next_phi = r + columns < op->R ? (r + columns) * phi.row_stride : phi_bytes;
        dots.gemv.b.data = phi.data + r * phi.row_stride;
        dots.gemv.columns = ow_min(columns, op->R - r);
        for (int tile = 0, t = 0; tile < split.count; t += height_of(split, tile++)) {
            const bool is_for_x = tile > 0 && prefetched < tokens;
            dots.address =
                is_for_x ? next_x[prefetched++] : (uintptr_t)phi.data + (uintptr_t)next_phi;
            dots.gap = is_for_x ? x_bytes / columns : phi.row_stride;
            dots.advance = is_for_x ? x_advance : OW_CACHE_LINE;
            dots.gemv.rows = height_of(split, tile);
            dots.gemv.a = x.data + t * x.row_stride;
            dots.gemv.sums = sums + r * OW_MHC_BLOCK + t;
            tier->dot(&dots);
        }
    }
}

/* ---- The rest ---- */

/* `squares` is their sum in floats. If that will not do, the token is summed again in doubles. */
static float inverse_rms(const ow_mhc_pre *op, int64_t token, float squares) {
    const int64_t count = op->n * op->C;
    const float mean_square = squares / (float)count + (float)op->norm_eps;
    if (ow_norm_fits_floats(mean_square))
        return 1 / sqrtf(mean_square);
    double sum = 0;
    for (int64_t k = token * count; k < (token + 1) * count; k++) {
        const double x = ow_element_f32(op->x, k);
        sum += x * x;
    }
    return (float)(1 / sqrt(sum / (double)count + op->norm_eps));
}

static vf add_slices(const ow_mhc_job *job, const float *sums) {
    vf total = vf_splat(0);
    for (int64_t slice = 0; slice < job->op.n * job->slices; slice++)
        total += vf_load(sums + slice * ow_mhc_slice_sums(&job->op), OPW_FLOAT32);
    return total;
}

static void store_token(const ow_mhc_pre *op, int64_t token, const vf *mixes, const vf *gates,
                        int64_t lane) {
    const int64_t n = op->n;
    ow_streams x, to;
    ow_streams_find(&to, NULL, op->mixes, token);
    store_lane(&to, mixes, lane, op->R);
    ow_streams_find(&to, NULL, op->h_post, token);
    store_lane(&to, gates + n, lane, n);
    ow_streams_find(&to, op->h_res, NULL, token);
    store_lane(&to, op->is_head ? NULL : gates + 2 * n, lane, n);

    float pre[OW_MAX_STREAMS];
    for (int64_t i = 0; i < n; i++)
        pre[i] = gates[i][lane] + (float)op->hc_eps;
    ow_streams_find(&x, op->x, NULL, token);
    ow_streams_find(&to, NULL, op->h_in, token);
    OW_SIMD_NAME(ow_mhc_streams).mix(&to, pre, &x, op->C);
}

static void finish(const ow_mhc_job *job, const ow_mhc_scratch *scratch, int64_t block,
                   const float *sums) {
    const ow_mhc_pre *op = &job->op;
    const int64_t end = block * OW_MHC_BLOCK + ow_mhc_tokens_in(op, block);
    vf *mixes = scratch->mixes, *gates = scratch->gates;
    for (int64_t first = block * OW_MHC_BLOCK; first < end; first += VF_LANES, sums += VF_LANES) {
        const int64_t lanes = ow_min(end - first, VF_LANES);
        const vf squares = add_slices(job, sums + op->R * OW_MHC_BLOCK);
        vf inv_rms = vf_splat(0);
        for (int64_t lane = 0; lane < lanes; lane++) {
            inv_rms[lane] = inverse_rms(op, first + lane, squares[lane]);
            if (op->inv_rms)
                ow_store_f32(ow_view_element(op->inv_rms, first + lane), OPW_FLOAT32,
                             inv_rms[lane]);
        }
        for (int64_t r = 0; r < op->R; r++)
            mixes[r] = add_slices(job, sums + r * OW_MHC_BLOCK) * inv_rms;
        activate(gates, mixes, op);
        if (!op->is_head) {
            vf_scale_row(gates + op->n, gates + op->n, 2, op->n);
            sinkhorn(gates + 2 * op->n, NULL, op);
        }
        for (int64_t lane = 0; lane < lanes; lane++)
            store_token(op, first + lane, mixes, gates, lane);
    }
}

const ow_mhc_forward_kernels OW_SIMD_NAME(ow_mhc_forward) = {project, finish};
