#include "ops/conv/kernel.h"

#include "gemm/prefetch.h"
#include "simd/convert.h"
#include "simd/math.h"
#include "simd/rows.h"

/* ---- Staging ---- */

/* The work's channels of a tensor [b, dim] or [b, dim, tokens], from a token on. */
static ow_block tokens_of(const ow_conv_work *work, const ow_view *view, int64_t t) {
    const ow_block all = {view->data + work->b * view->stride[0], view->dtype,
                          view->rank == 3 ? view->stride[2] : 0, view->stride[1]};
    return ow_block_from(all, t, work->channel);
}

/* At the tile that starts with `first`. The tensor may be absent. */
static void aim(ow_prefetch_queue *ahead, const ow_conv_work *work, const ow_view *view,
                int64_t first) {
    if (view && first < work->op->S && work->op->S > 1)
        ow_prefetch_queue_add(ahead, tokens_of(work, view, first),
                              ow_min(work->tile_tokens, work->op->S - first), work->channels);
}

static void load_taps(const ow_conv_work *work) {
    const ow_view *weight = work->op->weight, *bias = work->op->bias;
    const ow_floats bias_row = ow_floats_from(work->taps, work->op->w);
    const ow_block taps = {weight->data, weight->dtype, weight->stride[1], weight->stride[0]};
    vf_load_block(work->taps, ow_block_from(taps, 0, work->channel), work->op->w, work->channels);
    if (bias)
        vf_load_block(bias_row,
                      ow_block_from((ow_block){bias->data, bias->dtype, 0, bias->stride[0]}, 0,
                                    work->channel),
                      1, work->channels);
    else
        vf_clear_rows(bias_row, 1);
}

/* Tokens [first - kept, end). */
static void load_signal(const ow_conv_work *work, int64_t first, int64_t end) {
    const ow_conv *op = work->op;
    const int64_t from_history = ow_max(op->kept - first, 0), oldest = ow_conv_oldest(op, work->b);
    if (op->history && from_history) {
        vf_load_block(work->signal, tokens_of(work, op->history, oldest + first),
                      from_history - oldest, work->channels);
        vf_load_block(ow_floats_from(work->signal, from_history - oldest),
                      tokens_of(work, op->history, 0), oldest, work->channels);
    } else {
        vf_clear_rows(work->signal, from_history);
    }
    const int64_t t = first - op->kept + from_history;
    vf_load_block(ow_floats_from(work->signal, from_history), tokens_of(work, op->x, t), end - t,
                  work->channels);
}

static uint64_t all_taps(int64_t w) {
    return UINT64_MAX >> (64 - w);
}

/* None for a token that does not exist or has a negative id. */
static uint64_t taps_of(const ow_conv_work *work, int64_t t) {
    const ow_conv *op = work->op;
    if (t < 0 || t >= op->S)
        return 0;
    if (!op->seq_idx)
        return all_taps(op->w);
    const int64_t id = ow_sequence_id(op->seq_idx, work->b, t);
    uint64_t mask = 0;
    for (int64_t i = 0; id >= 0 && i < op->w; i++)
        mask |= (uint64_t)(ow_sequence_id(op->seq_idx, work->b, t - (op->w - 1) + i) == id) << i;
    return mask;
}

static bool stays_in_history(const ow_conv_work *work, int64_t t) {
    return ow_sequence_id(work->op->seq_idx, work->b, t) ==
           ow_sequence_id(work->op->seq_idx, work->b, work->op->S - 1);
}

/* ---- Rows ---- */

enum { USUAL_TAPS = 4, TOGETHER = 4 };

/* to = start + the sum of taps[i] * rows[i] over the bits i of `mask`. `start` may be NULL. */
static void sum_taps(vf *to, const vf *start, ow_floats taps, ow_floats rows, uint64_t mask,
                     int64_t vectors) {
    const bool is_usual = mask == all_taps(USUAL_TAPS);
    for (int64_t v = 0; v < vectors; v++) {
        vf sum = start ? start[v] : vf_splat(0);
        if (is_usual) {
            OW_UNROLL
            for (int i = 0; i < USUAL_TAPS; i++)
                sum = vf_fma(vf_row(taps, i)[v], vf_row(rows, i)[v], sum);
        } else {
            for (uint64_t left = mask; left; left &= left - 1) {
                const int i = __builtin_ctzll(left);
                sum = vf_fma(vf_row(taps, i)[v], vf_row(rows, i)[v], sum);
            }
        }
        to[v] = sum;
    }
}

/* The same for TOGETHER tokens that have all the usual taps, and so share most loads. */
static void sum_usual_taps(ow_floats to, const vf *start, ow_floats taps, ow_floats rows,
                           int64_t vectors) {
    for (int64_t v = 0; v < vectors; v++) {
        vf sum[TOGETHER];
        OW_UNROLL
        for (int t = 0; t < TOGETHER; t++)
            sum[t] = start[v];
        OW_UNROLL
        for (int i = 0; i < USUAL_TAPS * TOGETHER; i++) {
            const int tap = i / TOGETHER, t = i % TOGETHER;
            sum[t] = vf_fma(vf_row(taps, tap)[v], vf_row(rows, t + tap)[v], sum[t]);
        }
        OW_UNROLL
        for (int t = 0; t < TOGETHER; t++)
            vf_row(to, t)[v] = sum[t];
    }
}

/* The convolution of the tokens with these `masks`, or of the first few. Returns how many. */
static int64_t convolve(const ow_conv_work *work, ow_floats to, ow_floats rows,
                        const uint64_t *masks, int64_t tokens) {
    const vf *bias = vf_row(work->taps, work->op->w);
    const int64_t vectors = vf_count(work->channels);
    bool is_usual = tokens >= TOGETHER;
    for (int t = 0; is_usual && t < TOGETHER; t++)
        is_usual = masks[t] == all_taps(USUAL_TAPS);
    if (is_usual)
        sum_usual_taps(to, bias, work->taps, rows, vectors);
    else
        sum_taps(vf_row(to, 0), *masks ? bias : NULL, work->taps, rows, *masks, vectors);
    return is_usual ? TOGETHER : 1;
}

/* ---- Forward ---- */

/* The last `kept` tokens start at `rows`. */
static void store_history(const ow_conv_work *work, ow_floats rows) {
    const ow_conv *op = work->op;
    for (int64_t j = 0; op->seq_idx && j < op->kept; j++)
        if (!stays_in_history(work, op->S - op->kept + j))
            vf_clear_rows(ow_floats_from(rows, j), 1);
    const int64_t oldest = op->counts ? (ow_conv_oldest(op, work->b) + op->S) % op->kept : 0;
    vf_store_block(tokens_of(work, op->final, oldest), rows, op->kept - oldest, work->channels);
    vf_store_block(tokens_of(work, op->final, 0), ow_floats_from(rows, op->kept - oldest), oldest,
                   work->channels);
}

static void forward(const ow_conv_work *work, int64_t first, int64_t end) {
    const ow_conv *op = work->op;
    const int64_t vectors = vf_count(work->channels);
    load_taps(work);
    load_signal(work, first, first);
    for (int64_t tokens; first < end; first += tokens) {
        tokens = ow_min(work->tile_tokens, end - first);
        vf_load_block(ow_floats_from(work->signal, op->kept), tokens_of(work, op->x, first), tokens,
                      work->channels);
        ow_prefetch_queue ahead;
        ow_prefetch_queue_init(&ahead, tokens);
        aim(&ahead, work, op->x, first + tokens);
        aim(&ahead, work, op->out, first);
        for (int64_t t = 0; t < tokens; t++)
            work->masks[t] = taps_of(work, first + t);
        for (int64_t t = 0, done = 0; t < tokens; t++) {
            vf *out = vf_row(work->result, t);
            if (t == done)
                done += convolve(work, ow_floats_from(work->result, t),
                                 ow_floats_from(work->signal, op->kept - (op->w - 1) + t),
                                 work->masks + t, tokens - t);
            if (op->has_silu)
                vf_silu_row(out, out, vectors);
            ow_prefetch_queue_issue(&ahead);
        }
        vf_store_block(tokens_of(work, op->out, first), work->result, tokens, work->channels);
        memmove(work->signal.data, ow_floats_row(work->signal, tokens),
                (size_t)(op->kept * work->signal.stride) * sizeof(float));
    }
    if (op->final && op->kept && end == op->S)
        store_history(work, work->signal);
}

/* ---- Backward ---- */

/* For the tile's tokens, and the w - 1 after them that read it. */
static void make_grads(const ow_conv_work *work, int64_t first, int64_t tokens) {
    const ow_conv *op = work->op;
    const int64_t past = op->kept, count = ow_min(tokens + past, op->S - first),
                  vectors = vf_count(work->channels);
    load_signal(work, first, first + count);
    vf_load_block(ow_floats_from(work->grads, past), tokens_of(work, op->out_grad, first), count,
                  work->channels);
    for (int64_t row = 0; row < tokens + 2 * past; row++)
        work->masks[row] = taps_of(work, first - past + row);
    ow_prefetch_queue ahead;
    ow_prefetch_queue_init(&ahead, count);
    aim(&ahead, work, op->x, first + tokens);
    aim(&ahead, work, op->out_grad, first + tokens);
    aim(&ahead, work, op->x_grad, first);
    for (int64_t t = 0, top = 0, done = 0; op->has_silu && t < count; t++) {
        if (t == done) {
            top = t;
            done += convolve(work, work->result, ow_floats_from(work->signal, t),
                             work->masks + past + t, count - t);
        }
        vf *sum = vf_row(work->result, t - top), *sigmoid = vf_row(work->dtaps, 0),
           *grad = vf_row(work->grads, past + t);
        vf_sigmoid_row(sigmoid, sum, vectors);
        for (int64_t v = 0; v < vectors; v++)
            grad[v] *= vf_silu_slope(sum[v], sigmoid[v]);
        ow_prefetch_queue_issue(&ahead);
    }
}

static void add_tap_gradients(const ow_conv_work *work, int64_t tokens) {
    const int64_t w = work->op->w, vectors = vf_count(work->channels);
    vf_clear_rows(work->dtaps, w + 1);
    for (int64_t t = 0; t < tokens; t++) {
        const vf *grad = vf_row(work->grads, w - 1 + t);
        const uint64_t mask = work->masks[w - 1 + t];
        for (int64_t i = 0; i < w; i++)
            if (mask >> i & 1)
                vf_add_product(vf_row(work->dtaps, i), grad, vf_row(work->signal, t + i), vectors);
        if (mask)
            vf_add_row(vf_row(work->dtaps, w), grad, vectors);
    }
    for (int64_t i = 0; i <= w; i++)
        OW_SIMD_NAME(ow_convert)
            .add_wide(work->sums + i * work->op->dim, ow_floats_row(work->dtaps, i),
                      work->channels);
}

/* Tap i carries a token to the one w - 1 - i after it. The first tile also does the history. */
static void store_signal_gradients(const ow_conv_work *work, int64_t first, int64_t tokens) {
    const ow_conv *op = work->op;
    const int64_t past = op->kept;
    for (int64_t row = first ? past : 0; row < past + tokens; row++) {
        const int64_t t = first - past + row;
        const bool is_final = op->final_grad && t >= op->S - past && stays_in_history(work, t);
        uint64_t mask = 0;
        for (int64_t i = 0; i < op->w; i++)
            mask |= work->masks[row + past - i] & UINT64_C(1) << i;
        vf *grad = vf_row(work->result, row);
        if (is_final)
            vf_load_block(ow_floats_from(work->result, row),
                          tokens_of(work, op->final_grad, t - (op->S - past)), 1, work->channels);
        sum_taps(grad, is_final ? grad : NULL, work->taps,
                 (ow_floats){ow_floats_row(work->grads, row + past), -work->grads.stride}, mask,
                 vf_count(work->channels));
    }
    if (op->history_grad && first == 0)
        vf_store_block(tokens_of(work, op->history_grad, 0), work->result, past, work->channels);
    if (op->x_grad)
        vf_store_block(tokens_of(work, op->x_grad, first), ow_floats_from(work->result, past),
                       tokens, work->channels);
}

static void backward(const ow_conv_work *work, int64_t first, int64_t end) {
    const ow_conv *op = work->op;
    load_taps(work);
    do {
        const int64_t tokens = ow_min(work->tile_tokens, end - first);
        make_grads(work, first, tokens);
        if (op->weight_grad || op->bias_grad)
            add_tap_gradients(work, tokens);
        if (op->x_grad || op->history_grad)
            store_signal_gradients(work, first, tokens);
        first += tokens;
    } while (first < end);
}

const ow_conv_kernels OW_SIMD_NAME(ow_conv_tiles) = {forward, backward};
