#include "ops/conv/kernel.h"

#include "gemm/prefetch.h"
#include "simd/convert.h"
#include "simd/math.h"
#include "simd/rows.h"

/* ---- Staging ---- */

/* The column of the history's oldest token. */
static int64_t oldest_column(const ow_conv *op, int64_t b) {
    return op->counts && op->length ? ow_view_index(op->counts, b) % op->length : 0;
}

/* The task's channels of a tensor [b, dim] or [b, dim, tokens], from a token on. */
static ow_block tokens_of(const ow_conv_task *task, const ow_view *view, int64_t t) {
    const bool is_state = view == task->op->history || view == task->op->final;
    const ow_block all = {view->data + (is_state ? task->state_row : task->b) * view->stride[0],
                          view->dtype, view->rank == 3 ? view->stride[2] : 0, view->stride[1]};
    return ow_block_from(all, t, task->channel);
}

/* Queues the block that starts at token `first`. The tensor may be absent. */
static void prefetch_block(ow_prefetch_queue *ahead, const ow_conv_task *task, const ow_view *view,
                           int64_t first) {
    if (view && first < task->op->S && task->op->S > 1)
        ow_prefetch_queue_add(ahead, tokens_of(task, view, first),
                              ow_min(task->block_tokens, task->op->S - first), task->channels);
}

static void load_taps(const ow_conv_task *task) {
    const ow_view *weight = task->op->weight, *bias = task->op->bias;
    const ow_floats bias_row = ow_floats_from(task->taps, task->op->w);
    const ow_block taps = {weight->data, weight->dtype, weight->stride[1], weight->stride[0]};
    vf_load_block(task->taps, ow_block_from(taps, 0, task->channel), task->op->w, task->channels);
    if (bias)
        vf_load_block(bias_row,
                      ow_block_from((ow_block){bias->data, bias->dtype, 0, bias->stride[0]}, 0,
                                    task->channel),
                      1, task->channels);
    else
        vf_clear_rows(bias_row, 1);
}

/* Tokens [first - length, end). */
static void load_signal(const ow_conv_task *task, int64_t first, int64_t end) {
    const ow_conv *op = task->op;
    const int64_t from_history = ow_max(op->length - first, 0), oldest = oldest_column(op, task->b);
    if (op->history && from_history) {
        vf_load_block(task->signal, tokens_of(task, op->history, oldest + first),
                      from_history - oldest, task->channels);
        vf_load_block(ow_floats_from(task->signal, from_history - oldest),
                      tokens_of(task, op->history, 0), oldest, task->channels);
    } else {
        vf_clear_rows(task->signal, from_history);
    }
    const int64_t t = first - op->length + from_history;
    vf_load_block(ow_floats_from(task->signal, from_history), tokens_of(task, op->x, t), end - t,
                  task->channels);
}

static uint64_t all_taps(int64_t w) {
    return UINT64_MAX >> (64 - w);
}

/* The taps that fall within token t's sequence: none if it does not exist or has a negative id. */
static uint64_t tap_mask(const ow_conv_task *task, int64_t t) {
    const ow_conv *op = task->op;
    if (t < 0 || t >= op->S)
        return 0;
    if (!op->seq_idx)
        return all_taps(op->w);
    const int64_t id = ow_sequence_id(op->seq_idx, task->b, t);
    uint64_t mask = 0;
    for (int64_t i = 0; id >= 0 && i < op->w; i++)
        mask |= (uint64_t)(ow_sequence_id(op->seq_idx, task->b, t - (op->w - 1) + i) == id) << i;
    return mask;
}

/* Whether the final states keep token t, as they do only for the last token's sequence. */
static bool stays_in_history(const ow_conv_task *task, int64_t t) {
    return ow_sequence_id(task->op->seq_idx, task->b, t) ==
           ow_sequence_id(task->op->seq_idx, task->b, task->op->S - 1);
}

/* ---- Rows ---- */

/* Mamba's w = 4 is unrolled, with accumulators for a tile of 4 tokens. */
enum { MAMBA_TAPS = 4, TILE_TOKENS = 4 };

/* to = start + the sum of taps[i] * rows[i] over the bits i of `mask`. `start` may be NULL. */
static void sum_taps(vf *to, const vf *start, ow_floats taps, ow_floats rows, uint64_t mask,
                     int64_t vectors) {
    const bool is_unrolled = mask == all_taps(MAMBA_TAPS);
    for (int64_t v = 0; v < vectors; v++) {
        vf sum = start ? start[v] : vf_splat(0);
        if (is_unrolled) {
            OW_UNROLL
            for (int i = 0; i < MAMBA_TAPS; i++)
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

/* The same for a tile of tokens with all MAMBA_TAPS. They share the loads of taps and rows. */
static void sum_tile(ow_floats to, const vf *start, ow_floats taps, ow_floats rows,
                     int64_t vectors) {
    for (int64_t v = 0; v < vectors; v++) {
        vf sum[TILE_TOKENS];
        OW_UNROLL
        for (int t = 0; t < TILE_TOKENS; t++)
            sum[t] = start[v];
        OW_UNROLL
        for (int i = 0; i < MAMBA_TAPS * TILE_TOKENS; i++) {
            const int tap = i / TILE_TOKENS, t = i % TILE_TOKENS;
            sum[t] = vf_fma(vf_row(taps, tap)[v], vf_row(rows, t + tap)[v], sum[t]);
        }
        OW_UNROLL
        for (int t = 0; t < TILE_TOKENS; t++)
            vf_row(to, t)[v] = sum[t];
    }
}

/* Convolves a tile if the masks of the `tokens` allow it, else one token. Returns how many. */
static int64_t convolve(const ow_conv_task *task, ow_floats to, ow_floats rows,
                        const uint64_t *masks, int64_t tokens) {
    const vf *bias = vf_row(task->taps, task->op->w);
    const int64_t vectors = vf_count(task->channels);
    bool is_unrolled = tokens >= TILE_TOKENS;
    for (int t = 0; is_unrolled && t < TILE_TOKENS; t++)
        is_unrolled = masks[t] == all_taps(MAMBA_TAPS);
    if (is_unrolled)
        sum_tile(to, bias, task->taps, rows, vectors);
    else
        sum_taps(vf_row(to, 0), *masks ? bias : NULL, task->taps, rows, *masks, vectors);
    return is_unrolled ? TILE_TOKENS : 1;
}

/* ---- Forward ---- */

/* The last `length` tokens start at `rows`. */
static void store_history(const ow_conv_task *task, ow_floats rows) {
    const ow_conv *op = task->op;
    for (int64_t j = 0; op->seq_idx && j < op->length; j++)
        if (!stays_in_history(task, op->S - op->length + j))
            vf_clear_rows(ow_floats_from(rows, j), 1);
    const int64_t oldest = op->counts ? (oldest_column(op, task->b) + op->S) % op->length : 0;
    vf_store_block(tokens_of(task, op->final, oldest), rows, op->length - oldest, task->channels);
    vf_store_block(tokens_of(task, op->final, 0), ow_floats_from(rows, op->length - oldest), oldest,
                   task->channels);
}

static void store_zeros(const ow_conv_task *task, int64_t first, int64_t end) {
    vf_clear_rows(task->result, 1);
    for (int64_t t = first; t < end; t++)
        vf_store_block(tokens_of(task, task->op->out, t), task->result, 1, task->channels);
}

static void forward(const ow_conv_task *task, int64_t first, int64_t end) {
    const ow_conv *op = task->op;
    const int64_t vectors = vf_count(task->channels);
    if (task->state_row < 0) {
        store_zeros(task, first, end);
        return;
    }
    load_taps(task);
    load_signal(task, first, first);
    for (int64_t tokens; first < end; first += tokens) {
        tokens = ow_min(task->block_tokens, end - first);
        vf_load_block(ow_floats_from(task->signal, op->length), tokens_of(task, op->x, first),
                      tokens, task->channels);
        ow_prefetch_queue ahead;
        ow_prefetch_queue_init(&ahead, tokens);
        prefetch_block(&ahead, task, op->x, first + tokens);
        prefetch_block(&ahead, task, op->out, first);
        for (int64_t t = 0; t < tokens; t++)
            task->masks[t] = tap_mask(task, first + t);
        for (int64_t t = 0, done = 0; t < tokens; t++) {
            vf *out = vf_row(task->result, t);
            if (t == done)
                done += convolve(task, ow_floats_from(task->result, t),
                                 ow_floats_from(task->signal, op->length - (op->w - 1) + t),
                                 task->masks + t, tokens - t);
            if (op->has_silu)
                vf_silu_row(out, out, vectors);
            ow_prefetch_queue_issue(&ahead);
        }
        vf_store_block(tokens_of(task, op->out, first), task->result, tokens, task->channels);
        memmove(task->signal.data, ow_floats_row(task->signal, tokens),
                (size_t)(op->length * task->signal.stride) * sizeof(float));
    }
    if (op->final && op->length && end == op->S)
        store_history(task, task->signal);
}

/* ---- Backward ---- */

/* The gradient before the activation, for the block's tokens and the w - 1 after them, whose taps
 * reach into the block. */
static void make_grads(const ow_conv_task *task, int64_t first, int64_t tokens) {
    const ow_conv *op = task->op;
    const int64_t past = op->length, count = ow_min(tokens + past, op->S - first),
                  vectors = vf_count(task->channels);
    load_signal(task, first, first + count);
    vf_load_block(ow_floats_from(task->grads, past), tokens_of(task, op->out_grad, first), count,
                  task->channels);
    for (int64_t row = 0; row < tokens + 2 * past; row++)
        task->masks[row] = tap_mask(task, first - past + row);
    ow_prefetch_queue ahead;
    ow_prefetch_queue_init(&ahead, count);
    prefetch_block(&ahead, task, op->x, first + tokens);
    prefetch_block(&ahead, task, op->out_grad, first + tokens);
    prefetch_block(&ahead, task, op->x_grad, first);
    for (int64_t t = 0, top = 0, done = 0; op->has_silu && t < count; t++) {
        if (t == done) {
            top = t;
            done += convolve(task, task->result, ow_floats_from(task->signal, t),
                             task->masks + past + t, count - t);
        }
        vf *sum = vf_row(task->result, t - top), *sigmoid = vf_row(task->dtaps, 0),
           *grad = vf_row(task->grads, past + t);
        vf_sigmoid_row(sigmoid, sum, vectors);
        for (int64_t v = 0; v < vectors; v++)
            grad[v] *= vf_silu_slope(sum[v], sigmoid[v]);
        ow_prefetch_queue_issue(&ahead);
    }
}

static void add_tap_gradients(const ow_conv_task *task, int64_t tokens) {
    const int64_t w = task->op->w, vectors = vf_count(task->channels);
    vf_clear_rows(task->dtaps, w + 1);
    for (int64_t t = 0; t < tokens; t++) {
        const vf *grad = vf_row(task->grads, w - 1 + t);
        const uint64_t mask = task->masks[w - 1 + t];
        for (int64_t i = 0; i < w; i++)
            if (mask >> i & 1)
                vf_add_product(vf_row(task->dtaps, i), grad, vf_row(task->signal, t + i), vectors);
        if (mask)
            vf_add_row(vf_row(task->dtaps, w), grad, vectors);
    }
    for (int64_t i = 0; i <= w; i++)
        OW_SIMD_NAME(ow_convert)
            .add_wide(task->sums + i * task->op->dim, ow_floats_row(task->dtaps, i),
                      task->channels);
}

/* Tap i carries a token to the one w - 1 - i after it. The first block also does the history. */
static void store_signal_gradients(const ow_conv_task *task, int64_t first, int64_t tokens) {
    const ow_conv *op = task->op;
    const int64_t past = op->length;
    for (int64_t row = first ? past : 0; row < past + tokens; row++) {
        const int64_t t = first - past + row;
        const bool is_final = op->final_grad && t >= op->S - past && stays_in_history(task, t);
        uint64_t mask = 0;
        for (int64_t i = 0; i < op->w; i++)
            mask |= task->masks[row + past - i] & UINT64_C(1) << i;
        vf *grad = vf_row(task->result, row);
        if (is_final)
            vf_load_block(ow_floats_from(task->result, row),
                          tokens_of(task, op->final_grad, t - (op->S - past)), 1, task->channels);
        sum_taps(grad, is_final ? grad : NULL, task->taps,
                 (ow_floats){ow_floats_row(task->grads, row + past), -task->grads.stride}, mask,
                 vf_count(task->channels));
    }
    if (op->history_grad && first == 0)
        vf_store_block(tokens_of(task, op->history_grad, 0), task->result, past, task->channels);
    if (op->x_grad)
        vf_store_block(tokens_of(task, op->x_grad, first), ow_floats_from(task->result, past),
                       tokens, task->channels);
}

static void backward(const ow_conv_task *task, int64_t first, int64_t end) {
    const ow_conv *op = task->op;
    load_taps(task);
    do {
        const int64_t tokens = ow_min(task->block_tokens, end - first);
        make_grads(task, first, tokens);
        if (op->weight_grad || op->bias_grad)
            add_tap_gradients(task, tokens);
        if (op->x_grad || op->history_grad)
            store_signal_gradients(task, first, tokens);
        first += tokens;
    } while (first < end);
}

const ow_conv_kernels OW_SIMD_NAME(ow_conv_blocks) = {forward, backward};
