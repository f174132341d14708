/* The state and the weight hold a quad of four elements for each channel. Transposing the quads of
 * four vectors gives a vector for each tap, with no shuffle that leaves its 128 bits. The channels
 * are then in another order, into which x and the bias are brought. */
#include "ops/conv/kernel.h"

#include "ops/conv/silu.h"
#include "simd/spans.h"

enum { TAPS = OW_CONV_TAPS, SHORT = TAPS - 1, VECTOR_QUADS = VF_LANES / TAPS };

/* Two perfect shuffles. */
OW_INLINE void transpose_quads(vf rows[TAPS]) {
    const vi lane = vi_lanes(), low = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * VF_LANES;
    OW_UNROLL
    for (int round = 0; round < 2; round++) {
        const vf old[] = {rows[0], rows[1], rows[2], rows[3]};
        OW_UNROLL
        for (int i = 0; i < TAPS; i++)
            rows[i] = vf_permute_two(old[i / 2], old[i / 2 + 2], low + i % 2 * 2);
    }
}

OW_INLINE vf to_quad_order(vf channels) {
    return vf_permute(channels, vi_lanes() % TAPS * VECTOR_QUADS + vi_lanes() / TAPS);
}

OW_INLINE vf to_channel_order(vf quads) {
    return vf_permute(quads, vi_lanes() % VECTOR_QUADS * TAPS + vi_lanes() / VECTOR_QUADS);
}

/* Vector v of a dense block. `common` is the dtype of all blocks, or 0. */
OW_INLINE char *vector_at(ow_block block, opw_dtype common, int64_t v) {
    return block.data + v * VF_LANES * ow_dtype_size(common ? common : block.dtype);
}

OW_INLINE vf load(ow_block block, opw_dtype common, int64_t v) {
    return vf_load(vector_at(block, common, v), common ? common : block.dtype);
}

OW_INLINE void store(ow_block block, opw_dtype common, int64_t v, vf value) {
    vf_store(vector_at(block, common, v), common ? common : block.dtype, value);
}

/* The quads of vector v of the channels. A short state lacks the first element of each. */
OW_INLINE void load_state(vf quads[TAPS], const ow_conv_step *step, opw_dtype common, int64_t v) {
    const int64_t first = v * (step->has_short_state ? SHORT : TAPS);
    vf stored[TAPS];
    OW_UNROLL
    for (int i = 0; i < TAPS; i++)
        if (i * sizeof(vf) % OW_CACHE_LINE == 0)
            ow_prefetch_near((uintptr_t)vector_at(step->state, common, first + i) + OW_NEAR_LEAD);
    OW_UNROLL
    for (int i = 0; i < SHORT; i++)
        quads[i] = stored[i] = load(step->state, common, first + i);
    if (!step->has_short_state) {
        quads[SHORT] = load(step->state, common, first + SHORT);
        return;
    }
    stored[SHORT] = stored[SHORT - 1];
    OW_UNROLL
    for (int i = 0; i < TAPS; i++) {
        const int from = i * SHORT / TAPS;
        const vi at = vi_lanes() + i * VF_LANES, element = at - (at + SHORT) / TAPS;
        quads[i] = vf_permute_two(stored[from], stored[from + 1], element - from * VF_LANES);
    }
}

OW_INLINE void store_state(const vf quads[TAPS], const ow_conv_step *step, opw_dtype common,
                           int64_t v) {
    if (step->has_short_state) {
        OW_UNROLL
        for (int i = 0; i < SHORT; i++) {
            const vi element = vi_lanes() + i * VF_LANES, at = element + element / SHORT + 1;
            store(step->state, common, SHORT * v + i,
                  vf_permute_two(quads[i], quads[i + 1], at - i * VF_LANES));
        }
    } else {
        OW_UNROLL
        for (int i = 0; i < TAPS; i++)
            store(step->state, common, TAPS * v + i, quads[i]);
    }
}

OW_INLINE void run_as(ow_conv_step step, opw_dtype common) {
    for (int64_t v = 0; v < step.channels / VF_LANES; v++) {
        vf history[TAPS], taps[TAPS];
        ow_prefetch_near((uintptr_t)vector_at(step.x, common, v) + OW_STREAM_LEAD);
        ow_prefetch_near((uintptr_t)vector_at(step.out, common, v) + OW_STREAM_LEAD);
        load_state(history, &step, common, v);
        OW_UNROLL
        for (int i = 0; i < TAPS; i++)
            taps[i] = load(step.weight, common, TAPS * v + i);
        transpose_quads(history);
        transpose_quads(taps);
        vf z = step.bias.data ? to_quad_order(load(step.bias, common, v)) : vf_splat(0);
        OW_UNROLL
        for (int i = 0; i < TAPS; i++) {
            history[i] = i + 1 < TAPS ? history[i + 1] : to_quad_order(load(step.x, common, v));
            z = vf_fma(taps[i], history[i], z);
        }
        transpose_quads(history);
        store_state(history, &step, common, v);
        if (step.has_silu) {
            vf sigmoid;
            sigmoid_each(&sigmoid, &z, 1);
            z *= sigmoid;
        }
        store(step.out, common, v, to_channel_order(z));
    }
}

static void run(const ow_conv_step *step) {
    const opw_dtype dtype = step->x.dtype;
    const bool is_common = step->state.dtype == dtype && step->weight.dtype == dtype &&
                           (!step->bias.data || step->bias.dtype == dtype);
    if (is_common && dtype == OPW_FLOAT32)
        run_as(*step, OPW_FLOAT32);
    else if (VF_INLINES_HALVES && is_common && dtype == OPW_BFLOAT16)
        run_as(*step, OPW_BFLOAT16);
    else if (VF_INLINES_HALVES && is_common)
        run_as(*step, OPW_FLOAT16);
    else
        run_as(*step, (opw_dtype)0);
}

const ow_conv_stepper OW_SIMD_NAME(ow_conv_step_loop) = {run};
