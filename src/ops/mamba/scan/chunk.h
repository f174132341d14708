/* From a chunk's tensors to the q, k, v and numbers of one head, and from its y to the output.
 * The two passes and the step share this. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_CHUNK_H
#define OW_OPS_MAMBA_SCAN_CHUNK_H

#include "ops/mamba/scan/kernel.h"
#include "simd/math.h"
#include "simd/norm.h"
#include "simd/rows.h"

#define OW_PI 3.14159265358979323846

static inline ow_floats as_row(float *numbers) {
    return (ow_floats){numbers, 0};
}

static inline void set_chunk(ow_scan_work *work, int64_t first, int64_t tokens) {
    work->first = first;
    work->tokens = tokens;
    work->rows = tokens * work->scan->R;
}

/* ---- Moving tensors ---- */

static inline void load_parameters(const ow_scan *scan, ow_scan_head *head) {
    for (ow_role role = 0; role < OW_PARAMETERS; role++)
        if (ow_scan_has(scan, role))
            vf_load_block(head->parameter[role], ow_field_ranks(&scan->value[role], 0, head->index),
                          ow_parameter_rows(scan, role), ow_parameter_columns(scan, role));
}

/* The chunk's rows of a tensor with `ranks` of them for each token. */
static inline void load_rows(const ow_scan_work *work, ow_floats to, const ow_field *field,
                             int64_t head, int64_t ranks, int64_t columns) {
    for (int64_t r = 0; r < ranks; r++)
        vf_load_block((ow_floats){ow_floats_row(to, r), ranks * to.stride},
                      ow_field_tokens(field, work->span.b, work->first, r, head), work->tokens,
                      columns);
}

static inline void load_numbers(const ow_scan_work *work, float *to, ow_role role, int64_t head,
                                int64_t count) {
    vf_load_block(as_row(to),
                  ow_field_numbers(&work->scan->value[role], work->span.b, work->first, head), 1,
                  count);
}

/* The field may be absent. */
static inline void store_rows(const ow_scan_work *work, const ow_field *field, ow_floats from,
                              int64_t head, int64_t ranks, int64_t columns) {
    for (int64_t r = 0; field->view && r < ranks; r++)
        vf_store_block(ow_field_tokens(field, work->span.b, work->first, r, head),
                       (ow_floats){ow_floats_row(from, r), ranks * from.stride}, work->tokens,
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

static inline void load_turns(const ow_scan *scan, const ow_scan_head *head, int64_t sequence) {
    vf *turns = vf_row(head->turns, 0);
    load_small_state(head->turns, &scan->value[OW_FIRST_ANGLE], sequence, head->index, 1,
                     scan->pairs);
    rescale_angles(scan, head->turns.data, 1 / (2 * OW_PI));
    for (int64_t i = 0; i < vf_count(scan->pairs); i++)
        turns[i] = vf_fraction(turns[i]);
}

/* In [0, 2 pi). The float nearest to 2 pi is above it. */
static inline void store_turns(const ow_scan *scan, const ow_field *field, const ow_scan_head *head,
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
static inline void make_rates(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_floats rates = work->rates;
    const int64_t tokens = work->tokens, vectors = vf_count(work->scan->pairs);
    load_rows(work, rates, &work->scan->value[OW_ANGLES], head->index, 1, work->scan->pairs);
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t i = 0; i < vectors; i++)
            vf_row(rates, t)[i] = vf_tanh(vf_row(rates, t)[i]);
}

/* Each token's rates, cosines and sines. */
static inline void make_angles(const ow_scan_work *work, const ow_scan_head *head, const vf *start,
                               vf *end) {
    const ow_floats rates = work->rates, cos = work->cos, sin = work->sin;
    const int64_t tokens = work->tokens, vectors = vf_count(work->scan->pairs);
    make_rates(work, head);
    for (int64_t i = 0; i < vectors; i++) {
        vf turns = start[i];
        for (int64_t t = 0; t < tokens; t++) {
            turns =
                vf_fraction(vf_fma(vf_row(rates, t)[i], vf_splat(work->number.dt[t] / 2), turns));
            const vf_angle angle = vf_angle_of(turns);
            vf_row(cos, t)[i] = angle.cos;
            vf_row(sin, t)[i] = angle.sin;
        }
        end[i] = turns;
    }
}

/* Where pair n is: (n, n + half), or (2n, 2n + 1) if half is 0. */
typedef struct pairing {
    int64_t count, half;
} pairing;

static inline pairing pairing_of(const ow_scan *scan) {
    return (pairing){scan->pairs, scan->is_mimo ? scan->N / 2 : 0};
}

OW_INLINE vf_pair load_pairs(pairing of, const float *row, int64_t n) {
    const int64_t left = of.count - n;
    if (of.half)
        return (vf_pair){vf_load_upto(row + n, OPW_FLOAT32, left),
                         vf_load_upto(row + of.half + n, OPW_FLOAT32, left)};
    return vf_unzip(
        vf_load_upto(row + 2 * n, OPW_FLOAT32, 2 * left),
        vf_load_upto(row + 2 * n + VF_LANES, OPW_FLOAT32, ow_max(2 * left - VF_LANES, 0)));
}

OW_INLINE void store_pairs(pairing of, float *row, int64_t n, vf_pair value) {
    const int64_t left = of.count - n;
    if (of.half) {
        vf_store_upto(row + n, OPW_FLOAT32, value.x, left);
        vf_store_upto(row + of.half + n, OPW_FLOAT32, value.y, left);
        return;
    }
    const vf_pair zipped = vf_zip(value.x, value.y);
    vf_store_upto(row + 2 * n, OPW_FLOAT32, zipped.x, 2 * left);
    vf_store_upto(row + 2 * n + VF_LANES, OPW_FLOAT32, zipped.y, ow_max(2 * left - VF_LANES, 0));
}

OW_INLINE vf_pair turned(vf_pair value, vf cos, vf sin) {
    return (vf_pair){vf_fma(value.x, cos, -(value.y * sin)), vf_fma(value.x, sin, value.y * cos)};
}

/* to = rot(from + bias) */
static inline void turn_rows(const ow_scan_work *work, ow_floats to, ow_floats from,
                             ow_floats bias) {
    const pairing of = pairing_of(work->scan);
    const ow_floats cos = work->cos, sin = work->sin;
    const int64_t tokens = work->tokens, R = work->scan->R, vectors = vf_count(work->scan->N);
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            for (int64_t i = 0; i < vectors; i++)
                vf_row(to, row)[i] = vf_row(from, row)[i] + vf_row(bias, r)[i];
            float *at = ow_floats_row(to, row);
            for (int64_t n = 0, i = 0; n < of.count; n += VF_LANES, i++)
                store_pairs(of, at, n,
                            turned(load_pairs(of, at, n), vf_row(cos, t)[i], vf_row(sin, t)[i]));
        }
}

/* ---- Values and outputs ---- */

/* v = V * MIMO_V. Without that, v is V already. */
static inline void spread_values(const ow_scan_work *work, const ow_scan_head *head) {
    const int64_t R = work->scan->R, vectors = vf_count(work->scan->P);
    for (int64_t t = 0; work->scan->is_mimo && t < work->tokens; t++)
        for (int64_t r = 0; r < R; r++)
            vf_multiply_rows(vf_row(work->v, t * R + r), vf_row(work->V, t),
                             vf_row(head->parameter[OW_MIMO_V], r), vectors);
}

static inline void load_values(const ow_scan_work *work, const ow_scan_head *head) {
    load_rows(work, work->V, &work->scan->value[OW_V], head->index, 1, work->scan->P);
    spread_values(work, head);
}

/* What stands between a head's y and its output. The rows of absent parameters are NULL. */
typedef struct finish {
    const vf *skip, *gain;
    ow_floats mimo_z, mimo_out;
    bool has_norm, has_gate;
    int64_t vectors;
} finish;

static inline ow_floats parameter_or_null(const ow_scan *scan, const ow_scan_head *head,
                                          ow_role role) {
    return ow_scan_has(scan, role) ? head->parameter[role] : (ow_floats){NULL, 0};
}

/* Loads the gate. */
static inline finish finish_of(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    if (ow_scan_has(scan, OW_Z))
        load_rows(work, work->Z, &scan->value[OW_Z], head->index, 1, scan->P);
    return (finish){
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
OW_INLINE double skip_and_normalise(const ow_scan *scan, finish with, vf *y, const vf *v) {
    if (with.skip)
        vf_add_product(y, with.skip, v, with.vectors);
    if (!with.has_norm)
        return 1;
    const double factor =
        ow_inverse_rms((float *)y, scan->P, vf_dot(y, y, with.vectors), scan->eps);
    scale_by_norm(scan, y, factor);
    return factor;
}

/* Z * MIMO_Z, in the first row of `scaled` if there is a product. */
OW_INLINE const vf *gate_of(const ow_scan_work *work, finish with, int64_t t, int64_t r) {
    if (!with.mimo_z.data)
        return vf_row(work->Z, t);
    vf_multiply_rows(vf_row(work->scaled, 0), vf_row(work->Z, t), vf_row(with.mimo_z, r),
                     with.vectors);
    return vf_row(work->scaled, 0);
}

/* Uses up y. */
static inline void store_output(const ow_scan_work *work, const ow_scan_head *head) {
    const ow_scan *scan = work->scan;
    const finish with = finish_of(work, head);
    const ow_floats ys = work->y, vs = work->v;
    const int64_t tokens = work->tokens, R = scan->R;
    for (int64_t t = 0, row = 0; t < tokens; t++)
        for (int64_t r = 0; r < R; r++, row++) {
            vf *y = vf_row(ys, row);
            skip_and_normalise(scan, with, y, vf_row(vs, row));
            if (with.gain)
                vf_multiply_rows(y, y, with.gain, with.vectors);
            if (with.has_gate) {
                vf *gate = vf_row(work->scaled, 0); /* on its own, since y * z may overflow */
                vf_silu_row(gate, gate_of(work, with, t, r), with.vectors);
                vf_multiply_rows(y, y, gate, with.vectors);
            }
            /* The sum over the ranks goes into row t, which is done with. */
            if (with.mimo_out.data && r == 0)
                vf_multiply_rows(vf_row(ys, t), y, vf_row(with.mimo_out, r), with.vectors);
            else if (with.mimo_out.data)
                vf_add_product(vf_row(ys, t), y, vf_row(with.mimo_out, r), with.vectors);
        }
    store_rows(work, &scan->value[OW_OUT], ys, head->index, with.mimo_out.data ? 1 : R, scan->P);
}

#endif
