/* From a chunk's tensors to the q, k and v of one head, and from its y to the output. Both passes
 * of the scan and mamba3_step share this. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_CHUNK_IO_H
#define OW_OPS_MAMBA_CHUNK_IO_H

#include "ops/mamba/chunk.h"
#include "simd/math.h"
#include "simd/norm.h"
#include "simd/rows.h"

#define OW_PI 3.14159265358979323846

static inline ow_floats as_row(float *scalars) {
    return (ow_floats){scalars, 0};
}

static inline void set_chunk(ow_chunk *chunk, int64_t first, int64_t tokens) {
    chunk->first = first;
    chunk->tokens = tokens;
    chunk->rows = tokens * chunk->scan->R;
}

/* ---- Moving tensors ---- */

static inline void load_parameters(const ow_scan *scan, ow_head *head) {
    for (ow_role role = 0; role < OW_PARAMETERS; role++)
        if (ow_scan_has(scan, role))
            vf_load_block(head->parameter[role], ow_field_ranks(&scan->value[role], 0, head->index),
                          ow_parameter_rows(scan, role), ow_parameter_columns(scan, scan->P, role));
}

/* The chunk's rows of a tensor with `ranks` of them for each token. */
static inline void load_rows(const ow_chunk *chunk, ow_floats to, const ow_field *field,
                             int64_t head, int64_t ranks, int64_t columns) {
    for (int64_t r = 0; r < ranks; r++)
        vf_load_block((ow_floats){ow_floats_row(to, r), ranks * to.stride},
                      ow_field_tokens(field, chunk->segment.b, chunk->first, r, head),
                      chunk->tokens, columns);
}

static inline void load_scalars(const ow_chunk *chunk, float *to, ow_role role, int64_t head,
                                int64_t count) {
    vf_load_block(as_row(to),
                  ow_field_scalars(&chunk->scan->value[role], chunk->segment.b, chunk->first, head),
                  1, count);
}

/* The field may be absent. */
static inline void store_rows(const ow_chunk *chunk, const ow_field *field, ow_floats from,
                              int64_t head, int64_t ranks, int64_t columns) {
    for (int64_t r = 0; field->view && r < ranks; r++)
        vf_store_block(ow_field_tokens(field, chunk->segment.b, chunk->first, r, head),
                       (ow_floats){ow_floats_row(from, r), ranks * from.stride}, chunk->tokens,
                       columns);
}

/* A sequence's state of angles, k or v; zeros if it is absent. */
static inline void load_small_state(ow_floats to, const ow_field *field, int64_t sequence,
                                    int64_t head, int64_t rows, int64_t columns) {
    if (field->view)
        vf_load_block(to, ow_field_ranks(field, sequence, head), rows, columns);
    else
        vf_clear_rows(to, rows);
}

static inline void store_small_state(const ow_field *field, ow_floats from, int64_t sequence,
                                     int64_t head, int64_t rows, int64_t columns) {
    if (field->view)
        vf_store_block(ow_field_ranks(field, sequence, head), from, rows, columns);
}

/* ---- Angles ---- */

/* In double: a step converts both ways, and the error of a float 2 pi would add up over tokens. */
static inline void rescale_angles(const ow_scan *scan, float *angles, double factor) {
    const int64_t count = vf_count(scan->pairs) * VF_LANES;
    for (int64_t n = 0; n < count; n++)
        angles[n] = (float)(angles[n] * factor);
}

/* Angles are kept in turns, theta / (2 pi), where the reduction to one turn is exact. */
static inline void load_turns(const ow_scan *scan, const ow_head *head, int64_t sequence) {
    vf *turns = vf_row(head->turns, 0);
    load_small_state(head->turns, &scan->value[OW_FIRST_ANGLE], sequence, head->index, 1,
                     scan->pairs);
    rescale_angles(scan, head->turns.data, 1 / (2 * OW_PI));
    for (int64_t i = 0; i < vf_count(scan->pairs); i++)
        turns[i] = vf_fraction(turns[i]);
}

/* In [0, 2 pi). The float nearest to 2 pi is above it. */
static inline void store_turns(const ow_scan *scan, const ow_field *field, const ow_head *head,
                               int64_t sequence) {
    vf *turns = vf_row(head->turns, 0);
    for (int64_t i = 0; i < vf_count(scan->pairs); i++)
        turns[i] = vf_select(vf_greater(vf_splat(0), turns[i]), turns[i] + 1, turns[i]);
    rescale_angles(scan, head->turns.data, 2 * OW_PI);
    for (int64_t i = 0; i < vf_count(scan->pairs); i++)
        turns[i] = vf_min(vf_splat(0x1.921fb4p2f), turns[i]);
    store_small_state(field, head->turns, sequence, head->index, 1, scan->pairs);
}

/* Each token's tanh(Angles). */
static inline void make_rates(const ow_chunk *chunk, const ow_head *head) {
    const ow_floats rates = chunk->rates;
    const int64_t tokens = chunk->tokens, vectors = vf_count(chunk->scan->pairs);
    load_rows(chunk, rates, &chunk->scan->value[OW_ANGLES], head->index, 1, chunk->scan->pairs);
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t i = 0; i < vectors; i++)
            vf_row(rates, t)[i] = vf_tanh(vf_row(rates, t)[i]);
}

/* theta[t] = theta[t-1] + pi * rates[t] * dt[t], from the turns in `start` to those in `end`, with
 * the cosine and sine for each token. */
static inline void make_angles(const ow_chunk *chunk, const ow_head *head, const vf *start,
                               vf *end) {
    const ow_floats rates = chunk->rates, cos = chunk->cos, sin = chunk->sin;
    const int64_t tokens = chunk->tokens, vectors = vf_count(chunk->scan->pairs);
    make_rates(chunk, head);
    for (int64_t i = 0; i < vectors; i++) {
        vf turns = start[i];
        for (int64_t t = 0; t < tokens; t++) {
            turns =
                vf_fraction(vf_fma(vf_row(rates, t)[i], vf_splat(chunk->scalar.dt[t] / 2), turns));
            const vf_angle angle = vf_angle_of(turns);
            vf_row(cos, t)[i] = angle.cos;
            vf_row(sin, t)[i] = angle.sin;
        }
        end[i] = turns;
    }
}

/* Rotated pair n is components (n, n + half), or (2n, 2n + 1) if half is 0. */
typedef struct pairing {
    int64_t count, half;
} pairing;

static inline pairing pairing_of(const ow_scan *scan) {
    return (pairing){scan->pairs, scan->is_mimo ? scan->N / 2 : 0};
}

OW_INLINE vf_pair load_pairs(pairing pairs, const float *row, int64_t n) {
    const int64_t left = pairs.count - n;
    if (pairs.half)
        return (vf_pair){vf_load_upto(row + n, OPW_FLOAT32, left),
                         vf_load_upto(row + pairs.half + n, OPW_FLOAT32, left)};
    return vf_unzip(
        vf_load_upto(row + 2 * n, OPW_FLOAT32, 2 * left),
        vf_load_upto(row + 2 * n + VF_LANES, OPW_FLOAT32, ow_max(2 * left - VF_LANES, 0)));
}

OW_INLINE void store_pairs(pairing pairs, float *row, int64_t n, vf_pair value) {
    const int64_t left = pairs.count - n;
    if (pairs.half) {
        vf_store_upto(row + n, OPW_FLOAT32, value.x, left);
        vf_store_upto(row + pairs.half + n, OPW_FLOAT32, value.y, left);
        return;
    }
    const vf_pair zipped = vf_zip(value.x, value.y);
    vf_store_upto(row + 2 * n, OPW_FLOAT32, zipped.x, 2 * left);
    vf_store_upto(row + 2 * n + VF_LANES, OPW_FLOAT32, zipped.y, ow_max(2 * left - VF_LANES, 0));
}

OW_INLINE vf_pair rotated(vf_pair value, vf cos, vf sin) {
    return (vf_pair){vf_fma(value.x, cos, -(value.y * sin)), vf_fma(value.x, sin, value.y * cos)};
}

/* to = rot(from + bias) */
static inline void rotate_rows(const ow_chunk *chunk, ow_floats to, ow_floats from,
                               ow_floats bias) {
    const pairing pairs = pairing_of(chunk->scan);
    const ow_floats cos = chunk->cos, sin = chunk->sin;
    const int64_t tokens = chunk->tokens, R = chunk->scan->R, vectors = vf_count(chunk->scan->N);
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            for (int64_t i = 0; i < vectors; i++)
                vf_row(to, row)[i] = vf_row(from, row)[i] + vf_row(bias, r)[i];
            float *at = ow_floats_row(to, row);
            for (int64_t n = 0, i = 0; n < pairs.count; n += VF_LANES, i++)
                store_pairs(
                    pairs, at, n,
                    rotated(load_pairs(pairs, at, n), vf_row(cos, t)[i], vf_row(sin, t)[i]));
        }
}

/* ---- Values and outputs ---- */

/* v[t, r] = V[t] * MIMO_V[r]. Without MIMO_V, v is the same array as V. */
static inline void expand_values(const ow_chunk *chunk, const ow_head *head) {
    const int64_t R = chunk->scan->R, vectors = vf_count(chunk->scan->P);
    for (int64_t t = 0; chunk->scan->is_mimo && t < chunk->tokens; t++)
        for (int64_t r = 0; r < R; r++)
            vf_multiply_rows(vf_row(chunk->v, t * R + r), vf_row(chunk->V, t),
                             vf_row(head->parameter[OW_MIMO_V], r), vectors);
}

static inline void load_values(const ow_chunk *chunk, const ow_head *head) {
    load_rows(chunk, chunk->V, &chunk->scan->value[OW_V], head->index, 1, chunk->scan->P);
    expand_values(chunk, head);
}

/* out = norm(y + skip * v) * gain * silu(Z * mimo_z), summed over the ranks with the weights
 * mimo_out. Absent parameters are NULL. */
typedef struct epilogue {
    const vf *skip, *gain;
    ow_floats mimo_z, mimo_out;
    bool has_norm, has_gate;
    int64_t vectors;
} epilogue;

static inline ow_floats parameter_or_null(const ow_scan *scan, const ow_head *head, ow_role role) {
    return ow_scan_has(scan, role) ? head->parameter[role] : (ow_floats){NULL, 0};
}

/* Also loads Z. */
static inline epilogue load_epilogue(const ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    if (ow_scan_has(scan, OW_Z))
        load_rows(chunk, chunk->Z, &scan->value[OW_Z], head->index, 1, scan->P);
    return (epilogue){
        .skip = (vf *)parameter_or_null(scan, head, OW_SKIP).data,
        .gain = scan->has_norm ? (vf *)parameter_or_null(scan, head, OW_GAIN).data : NULL,
        .mimo_z = parameter_or_null(scan, head, OW_MIMO_Z),
        .mimo_out = parameter_or_null(scan, head, OW_MIMO_OUT),
        .has_norm = scan->has_norm,
        .has_gate = ow_scan_has(scan, OW_Z),
        .vectors = vf_count(scan->P),
    };
}

OW_INLINE void scale_by_norm(const ow_scan *scan, vf *row, double factor) {
    vf_scale_row(row, row, ow_factor_left((float *)row, scan->P, factor), vf_count(scan->P));
}

/* Turns a row of y into y + D * v, normalised if that is asked. Returns the norm's factor. */
OW_INLINE double skip_and_normalise(const ow_scan *scan, epilogue e, vf *y, const vf *v) {
    if (e.skip)
        vf_add_product(y, e.skip, v, e.vectors);
    if (!e.has_norm)
        return 1;
    const double factor = ow_inverse_rms((float *)y, scan->P, vf_dot(y, y, e.vectors), scan->eps);
    scale_by_norm(scan, y, factor);
    return factor;
}

/* Z * MIMO_Z, in the first row of `scaled` if there is a product. */
OW_INLINE const vf *gate_of(const ow_chunk *chunk, epilogue e, int64_t t, int64_t r) {
    if (!e.mimo_z.data)
        return vf_row(chunk->Z, t);
    vf_multiply_rows(vf_row(chunk->scaled, 0), vf_row(chunk->Z, t), vf_row(e.mimo_z, r), e.vectors);
    return vf_row(chunk->scaled, 0);
}

/* Applies the epilogue, which overwrites y. */
static inline void store_output(const ow_chunk *chunk, const ow_head *head) {
    const ow_scan *scan = chunk->scan;
    const epilogue e = load_epilogue(chunk, head);
    const ow_floats ys = chunk->y, vs = chunk->v;
    const int64_t tokens = chunk->tokens, R = scan->R;
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            vf *y = vf_row(ys, row);
            skip_and_normalise(scan, e, y, vf_row(vs, row));
            if (e.gain)
                vf_multiply_rows(y, y, e.gain, e.vectors);
            if (e.has_gate) {
                vf *gate = vf_row(chunk->scaled, 0); /* silu first: y * z alone may overflow */
                vf_silu_row(gate, gate_of(chunk, e, t, r), e.vectors);
                vf_multiply_rows(y, y, gate, e.vectors);
            }
            /* The sum over the ranks goes into row t, which is no longer needed. */
            if (e.mimo_out.data && r == 0)
                vf_multiply_rows(vf_row(ys, t), y, vf_row(e.mimo_out, r), e.vectors);
            else if (e.mimo_out.data)
                vf_add_product(vf_row(ys, t), y, vf_row(e.mimo_out, r), e.vectors);
        }
    store_rows(chunk, &scan->value[OW_OUT], ys, head->index, e.mimo_out.data ? 1 : R, scan->P);
}

#endif
