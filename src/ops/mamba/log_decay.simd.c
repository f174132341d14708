#include "ops/mamba/log_decay.h"

#include "simd/math.h"
#include "simd/rows.h"

OW_INLINE vf load(const float *floats, int64_t at, int64_t count) {
    return vf_load_upto(floats + at, OPW_FLOAT32, count - at);
}

OW_INLINE void store(float *floats, int64_t at, int64_t count, vf value) {
    vf_store_upto(floats + at, OPW_FLOAT32, value, count - at);
}

OW_INLINE int64_t last_vector(int64_t count) {
    return (vf_count(count) - 1) * VF_LANES;
}

/* An inclusive prefix sum over consecutive vectors, upwards (direction 1) or downwards (-1). */
OW_INLINE vf sum_with_own(vf *carry, vf terms, int direction) {
    const vf own = vf_running_sum(terms, direction), sums = own + *carry;
    *carry += vf_broadcast_lane(own, direction > 0 ? VF_LANES - 1 : 0);
    return sums;
}

/* The exclusive one. It shifts the inclusive sums, since subtracting a lane's own term would fail
 * if that is NaN or huge. */
OW_INLINE vf sum_without_own(vf *carry, vf terms, int direction) {
    const vf own = vf_running_sum(terms, direction), sums = vf_shift(own, direction) + *carry;
    *carry += vf_broadcast_lane(own, direction > 0 ? VF_LANES - 1 : 0);
    return sums;
}

/* ---- Forward ---- */

static void sums(float *up_to, float *after, const float *a, int64_t count) {
    vf rising = vf_splat(0), falling = vf_splat(0);
    for (int64_t up = 0, down = last_vector(count); up < count; up += VF_LANES, down -= VF_LANES) {
        store(up_to, up, count, sum_with_own(&rising, load(a, up, count), 1));
        store(after, down, count, sum_without_own(&falling, load(a, down, count), -1));
    }
}

/* So many `vectors` of columns of segsum from `first` on, of which the last may be cut short. */
OW_INLINE void sum_columns(ow_floats segsum, const float *a, int64_t count, int64_t side,
                           int64_t first, int vectors) {
    vf sum[VF_CHAINS] = {{0}};
    for (int64_t i = 0; i < side; i++) {
        const vf term = vf_splat(i < count ? a[i] : 0), row = vf_splat((float)(i - first));
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const vmask is_below = vf_greater(row, vi_to_float(vi_lanes() + v * VF_LANES));
            sum[v] = vf_select(is_below, sum[v] + term, sum[v]);
            store(ow_floats_row(segsum, i), first + v * VF_LANES, side,
                  vf_min(vf_splat(0), sum[v]));
        }
    }
}

static void segment_sums(ow_floats segsum, const float *a, int64_t count, int64_t side) {
    int64_t first = 0;
    for (; first + VF_CHAINS * VF_LANES <= side; first += VF_CHAINS * VF_LANES)
        sum_columns(segsum, a, count, side, first, VF_CHAINS);
    for (; first < side; first += VF_LANES)
        sum_columns(segsum, a, count, side, first, 1);
}

static void clamp(float *values, int64_t count) {
    for (int64_t at = 0; at < count; at += VF_LANES)
        store(values, at, count, vf_min(vf_splat(0), load(values, at, count)));
}

OW_INLINE void weigh_rows(ow_floats terms, ow_floats exponents, int64_t row, int rows, int64_t at,
                          int64_t count) {
    vf weights[VF_CHAINS];
    OW_UNROLL
    for (int i = 0; i < rows; i++)
        weights[i] = load(ow_floats_row(exponents, row + i), at, count);
    vf_exp_each(weights, rows);
    OW_UNROLL
    for (int i = 0; i < rows; i++)
        vf_row(terms, row + i)[at / VF_LANES] *= weights[i];
}

static void weigh(ow_floats terms, ow_floats exponents, int64_t count) {
    for (int64_t at = 0; at < count; at += VF_LANES) {
        int64_t row = at;
        for (; row + VF_CHAINS <= count; row += VF_CHAINS)
            weigh_rows(terms, exponents, row, VF_CHAINS, at, count);
        for (; row < count; row++)
            weigh_rows(terms, exponents, row, 1, at, count);
    }
}

/* ---- Backward ---- */

/* terms = grads * exp(exponents), for VF_CHAINS vectors. */
OW_INLINE void make_terms(vf *terms, const float *grads, const float *exponents) {
    enum { LEAD = 512 * sizeof(float) };
    OW_UNROLL
    for (int v = 0; v < VF_CHAINS; v++)
        terms[v] = vf_load(exponents + v * VF_LANES, OPW_FLOAT32);
    vf_exp_each(terms, VF_CHAINS);
    OW_UNROLL
    for (int v = 0; v < VF_CHAINS; v++)
        terms[v] *= vf_load(grads + v * VF_LANES, OPW_FLOAT32);
    OW_UNROLL
    for (size_t at = 0; at < sizeof(vf[VF_CHAINS]); at += OW_CACHE_LINE) {
        ow_prefetch((uintptr_t)grads + LEAD + at);
        ow_prefetch((uintptr_t)exponents + LEAD + at);
    }
}

/* A chunk of any length: VF_CHAINS vectors at a time, then the rest one by one. */
OW_INLINE void cumsum_of_chunk(float *da, ow_cumsum_terms in, int64_t first, int64_t count) {
    enum { UNROLLED = VF_CHAINS * VF_LANES };
    const int64_t end = first + count, rest = end - count % UNROLLED;
    vf terms[VF_CHAINS], carry = vf_splat(0);
    for (int64_t at = first; at < rest; at += UNROLLED) {
        make_terms(terms, in.ddA_cs_rev + at, in.dA_cs_rev + at);
        OW_UNROLL
        for (int v = 0; v < VF_CHAINS; v++)
            vf_store(da + at + v * VF_LANES, OPW_FLOAT32, sum_without_own(&carry, terms[v], 1));
    }
    for (int64_t at = rest; at < end; at += VF_LANES) {
        const vf term = load(in.ddA_cs_rev, at, end) * vf_exp(load(in.dA_cs_rev, at, end));
        store(da, at, end, sum_without_own(&carry, term, 1));
    }
    carry = vf_splat(0);
    for (int64_t at = first + last_vector(count); at >= rest; at -= VF_LANES) {
        const vf term = load(in.ddA_cs, at, end) * vf_exp(load(in.dA_cs, at, end));
        store(da, at, end, load(da, at, end) + sum_with_own(&carry, term, -1));
    }
    for (int64_t at = rest - UNROLLED; at >= first; at -= UNROLLED) {
        make_terms(terms, in.ddA_cs + at, in.dA_cs + at);
        OW_UNROLL
        for (int v = VF_CHAINS - 1; v >= 0; v--) {
            float *to = da + at + v * VF_LANES;
            vf_store(to, OPW_FLOAT32,
                     vf_load(to, OPW_FLOAT32) + sum_with_own(&carry, terms[v], -1));
        }
    }
}

/* Chunks of 1, 2, 4 or 8 whole `vectors`, whose sums stay in registers. An iteration takes as many
 * chunks as fill VF_CHAINS vectors, or one. Returns the tokens that it has done. */
OW_INLINE int64_t cumsum_in_registers(float *da, ow_cumsum_terms in, int64_t count, int vectors) {
    enum { MAX_VECTORS = 2 * VF_CHAINS };
    const int unrolled = vectors > VF_CHAINS ? vectors : VF_CHAINS;
    int64_t first = 0;
    for (; first + unrolled * VF_LANES <= count; first += unrolled * VF_LANES) {
        vf before[MAX_VECTORS], terms[VF_CHAINS], carry = vf_splat(0);
        OW_UNROLL
        for (int v = 0; v < unrolled; v++) {
            const int64_t at = first + v * VF_LANES;
            if (v % VF_CHAINS == 0)
                make_terms(terms, in.ddA_cs_rev + at, in.dA_cs_rev + at);
            carry = v % vectors ? carry : vf_splat(-0.0f);
            before[v] = sum_without_own(&carry, terms[v % VF_CHAINS], 1);
        }
        OW_UNROLL
        for (int v = unrolled - 1; v >= 0; v--) {
            const int64_t at = first + (v - v % VF_CHAINS) * VF_LANES;
            if ((v + 1) % VF_CHAINS == 0)
                make_terms(terms, in.ddA_cs + at, in.dA_cs + at);
            carry = (v + 1) % vectors ? carry : vf_splat(-0.0f);
            vf_store(da + first + v * VF_LANES, OPW_FLOAT32,
                     before[v] + sum_with_own(&carry, terms[v % VF_CHAINS], -1));
        }
    }
    return first;
}

static void cumsum_backward(float *da, ow_cumsum_terms in, int64_t count, int64_t chunk) {
    int64_t first = 0;
    switch (chunk) {
    case VF_LANES: first = cumsum_in_registers(da, in, count, 1); break;
    case 2 * VF_LANES: first = cumsum_in_registers(da, in, count, 2); break;
    case 4 * VF_LANES: first = cumsum_in_registers(da, in, count, 4); break;
    case 8 * VF_LANES: first = cumsum_in_registers(da, in, count, 8); break;
    default: break;
    }
    for (; first < count; first += chunk)
        cumsum_of_chunk(da, in, first, ow_min(chunk, count - first));
}

/* Suffix sums down the columns of a square of VF_LANES terms a side. `rows` counts those from its
 * top to the end of the matrix. totals[i] gains the sums from row i down. The top row is replaced
 * by its sums, from which the square above starts. */
OW_INLINE void sum_square(vf *totals, ow_floats square, int64_t rows, bool is_diagonal) {
    vf sum = rows > VF_LANES ? *vf_row(square, VF_LANES) : vf_splat(0);
    OW_UNROLL
    for (int i = VF_LANES - 1; i >= 0; i--) {
        if (i < rows)
            sum += *vf_row(square, i);
        totals[i] += is_diagonal ? vf_select(vmask_below(i), sum, vf_splat(0)) : sum;
    }
    *vf_row(square, 0) = sum;
}

static void segsum_backward(float *da, ow_floats terms, int64_t count, int64_t rows) {
    for (int64_t first = last_vector(rows); first >= 0; first -= VF_LANES) {
        vf totals[VF_LANES] = {{0}};
        ow_floats square = ow_floats_from(terms, first);
        for (int64_t at = 0; at < first; at += VF_LANES, square.data += VF_LANES)
            sum_square(totals, square, rows - first, false);
        sum_square(totals, square, rows - first, true);
        if (first < count)
            store(da, first, count, load(da, first, count) + vf_reduce_each(totals));
    }
}

static void trap_backward(float *ddt, float *dtrap, ow_trap_terms in, int64_t count) {
    for (int64_t at = 0; at < count; at += VF_LANES) {
        const vf trap = load(in.trap, at, count), dfactor = load(in.dfactor, at, count);
        const vf own = vf_sigmoid(trap), previous = vf_sigmoid(-trap);
        const vf g = dfactor + load(in.dgamma, at, count);
        const vf p =
            at ? load(in.dfactor, at - 1, count - 1)
               : vf_select(vmask_below(1), vf_splat(in.dfactor_before), vf_shift(dfactor, 1));
        store(ddt, at, count, vf_fma(own, g, previous * p));
        store(dtrap, at, count, load(in.dt, at, count) * (g - p) * own * previous);
    }
}

const ow_decay_kernels OW_SIMD_NAME(ow_decay) = {
    sums, segment_sums, clamp, weigh, cumsum_backward, segsum_backward, trap_backward};
