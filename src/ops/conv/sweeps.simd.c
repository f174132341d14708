/* A sweep goes a piece at a time, which passes through L1 in short loops: one long loop would fill
 * the core's scheduler with a single dependency chain, and run out of registers.
 *
 *     convolve     z = bias + the taps times x
 *     activate     out = silu(z), or backward g = out_grad * silu'(z)
 *     spread       backward: g goes to the gradients of x and of the taps
 *
 * A core can await only a few cache lines, so each loop prefetches one tensor's next piece. */
#include "ops/conv/kernel.h"

#include "ops/conv/silu.h"
#include "simd/rows.h"
#include "simd/strips.h"

enum { TAPS = OW_CONV_TAPS, PAST = TAPS - 1, PIECE_VECTORS = 256 / VF_LANES };

/* What a loop is specialised for. */
typedef struct build {
    opw_dtype dtype;
    bool is_backward;
} build;

OW_INLINE int64_t vector_bytes(build as) {
    return VF_LANES * ow_dtype_size(as.dtype);
}

OW_INLINE ow_conv_carry unrolled_carry(const ow_conv_sweep *sweep, build as, int64_t c) {
    return ow_conv_carry_in((ow_floats){sweep->carry.data + c, OW_CONV_CARRY_STRIDE}, TAPS,
                            as.is_backward);
}

OW_INLINE void store(char *to, build as, bool is_nontemporal, vf value) {
    if (is_nontemporal)
        vf_store_nontemporal(to, as.dtype, value);
    else
        vf_store(to, as.dtype, value);
}

/* Consecutive vectors, of which bfloat16 is quicker in twos. */
OW_INLINE void store_each(char *to, build as, bool is_nontemporal, const vf *values,
                          int64_t count) {
    const int64_t paired = as.dtype == OPW_BFLOAT16 && !is_nontemporal ? count / 2 * 2 : 0;
#pragma GCC unroll 2
    for (int64_t v = 0; v < paired; v += 2)
        vf_store_two_bf16(to + v * vector_bytes(as), values[v], values[v + 1]);
#pragma GCC unroll 4
    for (int64_t v = paired; v < count; v++)
        store(to + v * vector_bytes(as), as, is_nontemporal, values[v]);
}

/* ---- Pieces ---- */

/* The pieces of a span are nearly equal, so that each prefetches all of the next. */
OW_INLINE int64_t piece_length(int64_t elements) {
    const int64_t pieces = ow_ceil_div(elements, PIECE_VECTORS * VF_LANES);
    return ow_round_up(ow_ceil_div(elements, pieces), VF_CHAINS * VF_LANES);
}

/* Where to prefetch. As an integer, it may lie outside any object. */
typedef struct target {
    uintptr_t data;
    int64_t row_stride;
} target;

OW_INLINE target target_at(ow_block block, int64_t t, int64_t c) {
    return (target){(uintptr_t)block.data +
                        (uintptr_t)(t * block.row_stride + c * block.column_stride),
                    block.row_stride};
}

/* Vector v of some rows, if a cache line may start there. */
OW_INLINE void prefetch(target next, int rows, build as, int64_t v) {
    if (v * vector_bytes(as) % OW_CACHE_LINE != 0)
        return;
    OW_UNROLL
    for (int row = 0; row < rows; row++)
        ow_prefetch_near(next.data + (uintptr_t)(row * next.row_stride + v * vector_bytes(as)));
}

/* A result that bypasses the caches is not prefetched. The loop that would do so repeats x. */
OW_INLINE ow_block prefetched_result(const ow_conv_sweep *sweep) {
    return sweep->is_nontemporal ? sweep->x : sweep->result;
}

/* What the activation reads or writes. */
OW_INLINE ow_block prefetched_span(const ow_conv_sweep *sweep, build as) {
    return as.is_backward ? sweep->out_grad : prefetched_result(sweep);
}

/* ---- The activation ---- */

/* Of two NaNs a product keeps one, and the compiler picks which, anew for each `count` below. A
 * block of channels may end within VF_CHAINS of the widest vectors, and where it ends follows the
 * threads. */
OW_INLINE vf product_in_any_block(vf a, vf b) {
    return VF_CHAINS * VF_LANES > OW_CONV_BLOCK_UNIT ? vf_unify_nan(a * b) : a * b;
}

/* `span` is of out, or of out_grad. */
OW_INLINE void activate_vectors(vf *z, char *span, build as, bool has_silu, bool is_nontemporal,
                                int count) {
    vf factor[VF_CHAINS], out[VF_CHAINS];
    if (has_silu)
        sigmoid_each(factor, z, count);
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        char *at = span + i * vector_bytes(as);
        if (!as.is_backward)
            out[i] = has_silu ? z[i] * factor[i] : z[i];
        else if (has_silu)
            z[i] = product_in_any_block(vf_load(at, as.dtype), vf_silu_slope(z[i], factor[i]));
        else
            z[i] = vf_load(at, as.dtype);
    }
    if (!as.is_backward)
        store_each(span, as, is_nontemporal, out, count);
}

/* For the dense vectors from token t and channel c on. Backward, g replaces z. */
OW_INLINE void activate_span(const ow_conv_sweep *sweep, build as, vf *z, int64_t t, int64_t c,
                             int64_t vectors, target next) {
    const bool has_silu = sweep->has_silu, is_nontemporal = sweep->is_nontemporal;
    char *span = ow_block_from(as.is_backward ? sweep->out_grad : sweep->result, t, c).data;
    int64_t v = 0;
    for (; v + VF_CHAINS <= vectors; v += VF_CHAINS) {
        OW_UNROLL
        for (int i = 0; i < VF_CHAINS; i++)
            prefetch(next, 1, as, v + i);
        activate_vectors(z + v, span + v * vector_bytes(as), as, has_silu, is_nontemporal,
                         VF_CHAINS);
    }
    for (; v < vectors; v++)
        activate_vectors(z + v, span + v * vector_bytes(as), as, has_silu, is_nontemporal, 1);
}

/* ---- Tiles: the lanes are channels, and each token of a tile is a stream ---- */

enum { TILE_TOKENS = 4 };

typedef vf tile_rows[TILE_TOKENS][PIECE_VECTORS];

/* Vector v of the past and the tile's tokens. With `moves_on`, the last of them become the past. */
OW_INLINE void load_window(vf x[PAST + TILE_TOKENS], ow_floats past, ow_block tile, build as,
                           int64_t v, bool moves_on) {
    OW_UNROLL
    for (int t = 0; t < PAST; t++)
        x[t] = vf_row(past, t)[v];
    OW_UNROLL
    for (int t = 0; t < TILE_TOKENS; t++)
        x[PAST + t] = vf_load(tile.data + t * tile.row_stride + v * vector_bytes(as), as.dtype);
    OW_UNROLL
    for (int t = 0; t < PAST; t++)
        if (moves_on)
            vf_row(past, t)[v] = x[TILE_TOKENS + t];
}

OW_INLINE void convolve_tile(tile_rows z, ow_conv_carry carry, ow_block tile, build as,
                             int64_t vectors, target next) {
    for (int64_t v = 0; v < vectors; v++) {
        prefetch(next, TILE_TOKENS, as, v);
        vf x[PAST + TILE_TOKENS], sum[TILE_TOKENS];
        load_window(x, carry.past, tile, as, v, !as.is_backward);
        const vf bias = vf_row(carry.taps, TAPS)[v];
        OW_UNROLL
        for (int n = 0; n < TAPS * TILE_TOKENS; n++) {
            const int i = n / TILE_TOKENS, t = n % TILE_TOKENS;
            sum[t] = vf_fma(vf_row(carry.taps, i)[v], x[t + i], i ? sum[t] : bias);
        }
        OW_UNROLL
        for (int t = 0; t < TILE_TOKENS; t++)
            z[t][v] = sum[t];
    }
}

/* The gradients of x replace g. */
OW_INLINE void spread_tile(tile_rows grads, ow_conv_carry carry, ow_block tile, build as,
                           int64_t vectors, target next) {
    for (int64_t v = 0; v < vectors; v++) {
        prefetch(next, TILE_TOKENS, as, v);
        vf x[PAST + TILE_TOKENS], g[TILE_TOKENS], taps[TAPS];
        load_window(x, carry.past, tile, as, v, true);
        OW_UNROLL
        for (int t = 0; t < TILE_TOKENS; t++)
            g[t] = grads[t][v];
        OW_UNROLL
        for (int i = 0; i <= TAPS; i++) {
            vf sum = vf_row(carry.dtaps, i)[v];
            OW_UNROLL
            for (int t = 0; t < TILE_TOKENS; t++)
                sum = i < TAPS ? vf_fma(g[t], x[t + i], sum) : sum + g[t];
            vf_row(carry.dtaps, i)[v] = sum;
        }
        OW_UNROLL
        for (int i = 0; i < TAPS; i++)
            taps[i] = vf_row(carry.taps, i)[v];
        OW_UNROLL
        for (int row = 0; row < PAST + TILE_TOKENS; row++) {
            vf sum = row < PAST ? vf_row(carry.pending, row)[v] : taps[PAST] * g[row - PAST];
            OW_UNROLL
            for (int i = PAST - 1; i >= 0; i--)
                if (row - i >= 0 && row - i < TILE_TOKENS)
                    sum = vf_fma(taps[i], g[row - i], sum);
            if (row < TILE_TOKENS)
                grads[row][v] = sum;
            else
                vf_row(carry.pending, row - TILE_TOKENS)[v] = sum;
        }
    }
}

/* A row at a time, since non-temporal stores should fill one cache line after another. */
OW_INLINE void store_tile(ow_block to, tile_rows rows, build as, bool is_nontemporal,
                          int64_t vectors) {
    for (int t = 0; t < TILE_TOKENS; t++)
        store_each(to.data + t * to.row_stride, as, is_nontemporal, rows[t], vectors);
}

OW_INLINE void run_tiles(const ow_conv_sweep *sweep, build as) {
    const int64_t piece = piece_length(sweep->channels);
    tile_rows z;
    for (int64_t t = 0; t < sweep->tokens; t += TILE_TOKENS)
        for (int64_t c = 0; c < sweep->channels; c += piece) {
            const int64_t vectors = vf_count(ow_min(sweep->channels - c, piece)),
                          next_c = c + piece < sweep->channels ? c + piece : 0,
                          next_t = next_c ? t : t + TILE_TOKENS;
            const ow_conv_carry carry = unrolled_carry(sweep, as, c);
            const ow_block tile = ow_block_from(sweep->x, t, c);
            if (sweep->has_silu || !as.is_backward)
                convolve_tile(z, carry, tile, as, vectors, target_at(sweep->x, next_t, next_c));
            for (int row = 0; row < TILE_TOKENS; row++)
                activate_span(sweep, as, z[row], t + row, c, vectors,
                              target_at(prefetched_span(sweep, as), next_t + row, next_c));
            if (as.is_backward) {
                spread_tile(z, carry, tile, as, vectors,
                            target_at(prefetched_result(sweep), next_t, next_c));
                store_tile(ow_block_from(sweep->result, t, c), z, as, sweep->is_nontemporal,
                           vectors);
            }
        }
}

/* ---- Lines: the lanes are the tokens of one channel ---- */

/* A channel's carry. Its past is the last lanes of `before`, and row i of what is pending is the
 * last lane of pending[i]. */
typedef struct line_carry {
    vf taps[TAPS + 1], dtaps[TAPS + 1], before, pending[PAST];
} line_carry;

/* The tokens that lie `by` before those of `now`. */
OW_INLINE vf earlier(vf before, vf now, int by) {
    return by ? vf_permute_two(before, now, vi_lanes() + (VF_LANES - by)) : now;
}

OW_INLINE line_carry open_line(ow_conv_carry column, build as) {
    line_carry line = {0};
    OW_UNROLL
    for (int i = 0; i <= TAPS; i++)
        line.taps[i] = vf_splat(*ow_floats_row(column.taps, i));
    OW_UNROLL
    for (int i = 0; i < PAST; i++) {
        line.before = earlier(line.before, vf_splat(*ow_floats_row(column.past, i)), VF_LANES - 1);
        if (as.is_backward)
            line.pending[i] = vf_splat(*ow_floats_row(column.pending, i));
    }
    return line;
}

OW_INLINE void close_line(ow_conv_carry column, const line_carry *line, build as) {
    OW_UNROLL
    for (int i = 0; i < PAST; i++) {
        *ow_floats_row(column.past, i) = line->before[VF_LANES - PAST + i];
        if (as.is_backward)
            *ow_floats_row(column.pending, i) = line->pending[i][VF_LANES - 1];
    }
    OW_UNROLL
    for (int i = 0; i <= TAPS; i++)
        if (as.is_backward)
            *ow_floats_row(column.dtaps, i) += vf_reduce_add(line->dtaps[i]);
}

OW_INLINE void convolve_line(vf *z, line_carry *line, const char *x, build as, int64_t vectors,
                             target next) {
    vf before = line->before;
#pragma GCC unroll 2
    for (int64_t v = 0; v < vectors; v++) {
        prefetch(next, 1, as, v);
        const vf now = vf_load(x + v * vector_bytes(as), as.dtype);
        vf sum = line->taps[TAPS];
        OW_UNROLL
        for (int i = 0; i < TAPS; i++)
            sum = vf_fma(line->taps[i], earlier(before, now, PAST - i), sum);
        z[v] = sum;
        before = now;
    }
    if (!as.is_backward)
        line->before = before;
}

/* The gradient of x follows Horner's rule in the delay of one token. */
OW_INLINE void spread_line(const ow_conv_sweep *sweep, line_carry *line, vf *g, build as,
                           int64_t first, int64_t c, int64_t vectors, target next) {
    const char *x = ow_block_from(sweep->x, first, c).data;
    char *result = ow_block_from(sweep->result, first, c).data;
    const bool is_nontemporal = sweep->is_nontemporal;
    for (int64_t v = 0; v < vectors; v++) {
        prefetch(next, 1, as, v);
        const vf now = vf_load(x + v * vector_bytes(as), as.dtype);
        OW_UNROLL
        for (int i = 0; i < TAPS; i++)
            line->dtaps[i] = vf_fma(g[v], earlier(line->before, now, PAST - i), line->dtaps[i]);
        line->dtaps[TAPS] += g[v];
        line->before = now;
        vf sum = line->taps[PAST] * g[v];
        OW_UNROLL
        for (int i = PAST - 1; i >= 0; i--) {
            const vf delayed = earlier(line->pending[i], sum, 1);
            line->pending[i] = sum;
            sum = vf_fma(line->taps[i], g[v], delayed);
        }
        if (as.dtype == OPW_BFLOAT16)
            g[v] = sum;
        else
            store(result + v * vector_bytes(as), as, is_nontemporal, sum);
    }
    if (as.dtype == OPW_BFLOAT16)
        store_each(result, as, is_nontemporal, g, vectors);
}

OW_INLINE void run_lines(const ow_conv_sweep *sweep, build as) {
    const int64_t piece = piece_length(sweep->tokens);
    vf z[PIECE_VECTORS];
    for (int64_t c = 0; c < sweep->channels; c++) {
        line_carry line = open_line(unrolled_carry(sweep, as, c), as);
        for (int64_t t = 0; t < sweep->tokens; t += piece) {
            const int64_t vectors = ow_min(sweep->tokens - t, piece) / VF_LANES,
                          next_t = t + piece < sweep->tokens ? t + piece : 0,
                          next_c = next_t ? c : c + 1;
            if (sweep->has_silu || !as.is_backward)
                convolve_line(z, &line, ow_block_from(sweep->x, t, c).data, as, vectors,
                              target_at(sweep->x, next_t, next_c));
            activate_span(sweep, as, z, t, c, vectors,
                          target_at(prefetched_span(sweep, as), next_t, next_c));
            if (as.is_backward)
                spread_line(sweep, &line, z, as, t, c, vectors,
                            target_at(prefetched_result(sweep), next_t, next_c));
        }
        close_line(unrolled_carry(sweep, as, c), &line, as);
    }
}

/* ---- Single tokens, with any taps ---- */

OW_INLINE void copy_row(vf *to, const vf *from, int64_t vectors) {
    memcpy(to, from, (size_t)vectors * sizeof(vf));
}

/* Row i of the past and then the token. */
OW_INLINE const vf *window_row(ow_floats past, const vf *x, int64_t w, int64_t i) {
    return i < w - 1 ? vf_row(past, i) : x;
}

/* Moves w - 1 rows up, and appends one. */
static void shift_in(ow_floats rows, const vf *row, int64_t w, int64_t vectors) {
    for (int64_t i = 0; i < w - 1; i++)
        copy_row(vf_row(rows, i), window_row(rows, row, w, i + 1), vectors);
}

OW_INLINE void run_token_piece(const ow_conv_sweep *token, build as, int64_t w, uint64_t mask,
                               int64_t c) {
    const ow_conv_carry carry = ow_conv_carry_in(
        (ow_floats){token->carry.data + c, token->carry.stride}, w, as.is_backward);
    const int64_t vectors = ow_min(vf_count(token->channels - c), PIECE_VECTORS);
    const vf *x = (const vf *)ow_block_from(token->x, 0, c).data;
    vf z[PIECE_VECTORS], *result = (vf *)ow_block_from(token->result, 0, c).data;
    if (mask)
        copy_row(z, vf_row(carry.taps, w), vectors);
    else
        vf_fill(z, 0, vectors);
    OW_FOR_EACH_BIT (i, mask)
        vf_add_product(z, vf_row(carry.taps, i), window_row(carry.past, x, w, i), vectors);
    if (!as.is_backward)
        shift_in(carry.past, x, w, vectors);
    if (mask || !as.is_backward)
        activate_span(token, as, z, 0, c, vectors, target_at(token->x, 0, c));
    if (!as.is_backward)
        return;

    vf_add_row(vf_row(carry.dtaps, w), z, vectors);
    OW_FOR_EACH_BIT (i, mask) {
        vf_add_product(vf_row(carry.dtaps, i), z, window_row(carry.past, x, w, i), vectors);
        if (i < w - 1)
            vf_add_product(vf_row(carry.pending, i), z, vf_row(carry.taps, i), vectors);
        else
            vf_multiply_rows(z, z, vf_row(carry.taps, i), vectors);
    }
    shift_in(carry.past, x, w, vectors);
    copy_row(result, window_row(carry.pending, z, w, 0), vectors);
    shift_in(carry.pending, z, w, vectors);
}

static void run_token(const ow_conv_sweep *token, int64_t w, uint64_t mask) {
    for (int64_t c = 0; c < token->channels; c += PIECE_VECTORS * VF_LANES)
        if (token->out_grad.data)
            run_token_piece(token, (build){OPW_FLOAT32, true}, w, mask, c);
        else
            run_token_piece(token, (build){OPW_FLOAT32, false}, w, mask, c);
}

/* ---- The builds ---- */

OW_INLINE void run_as(const ow_conv_sweep *sweep, bool has_lines, build as) {
    if (has_lines)
        run_lines(sweep, as);
    else
        run_tiles(sweep, as);
}

OW_INLINE void run(const ow_conv_sweep *sweep, bool has_lines, bool is_backward) {
    if (VF_INLINES_HALVES && sweep->x.dtype == OPW_BFLOAT16)
        run_as(sweep, has_lines, (build){OPW_BFLOAT16, is_backward});
    else if (VF_INLINES_HALVES && sweep->x.dtype == OPW_FLOAT16)
        run_as(sweep, has_lines, (build){OPW_FLOAT16, is_backward});
    else
        run_as(sweep, has_lines, (build){OPW_FLOAT32, is_backward});
    if (sweep->is_nontemporal)
        vf_fence_nontemporal();
}

static void tiles_forward(const ow_conv_sweep *sweep) {
    run(sweep, false, false);
}

static void tiles_backward(const ow_conv_sweep *sweep) {
    run(sweep, false, true);
}

static void lines_forward(const ow_conv_sweep *sweep) {
    run(sweep, true, false);
}

static void lines_backward(const ow_conv_sweep *sweep) {
    run(sweep, true, true);
}

static ow_conv_loop tiles(opw_dtype dtype, bool is_backward) {
    if (!vf_build_for(dtype))
        return (ow_conv_loop){0};
    return (ow_conv_loop){is_backward ? tiles_backward : tiles_forward, TILE_TOKENS};
}

static ow_conv_loop lines(opw_dtype dtype, bool is_backward) {
    if (!vf_build_for(dtype))
        return (ow_conv_loop){0};
    return (ow_conv_loop){is_backward ? lines_backward : lines_forward, VF_LANES};
}

const ow_conv_sweeps OW_SIMD_NAME(ow_conv_sweep_loops) = {tiles, lines, run_token};
