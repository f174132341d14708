#include "ops/conv/task.h"

#include "gemm/prefetch.h"

/* ---- The task's part of each tensor ---- */

/* Of a tensor [rows, dim] or [rows, dim, tokens], from token t on. */
static ow_block block_of(const ow_conv_task *task, const ow_view *view, int64_t row, int64_t t) {
    const ow_block all = {view->data + row * view->stride[0], view->dtype,
                          view->rank == 3 ? view->stride[2] : 0, view->stride[1]};
    return ow_block_from(all, t, task->channel);
}

static ow_block tokens_of(const ow_conv_task *task, const ow_view *view, int64_t t) {
    return block_of(task, view, task->b, t);
}

static ow_block state_of(const ow_conv_task *task, const ow_view *view, int64_t column) {
    return block_of(task, view, task->state_row, column);
}

static ow_block taps_of(const ow_conv_task *task, const ow_view *view) {
    return ow_block_from(ow_conv_taps(view), 0, task->channel);
}

static void load(const ow_conv_task *task, ow_floats to, ow_block from, int64_t rows) {
    task->method->mover->load(to, from, rows, task->channels);
}

static void store(const ow_conv_task *task, ow_block to, ow_floats from, int64_t rows) {
    task->method->mover->store(to, from, rows, task->channels);
}

static void clear(const ow_conv_task *task, ow_floats to, int64_t rows) {
    const size_t bytes = (size_t)ow_round_up(task->channels, OW_LINE_FLOATS) * sizeof(float);
    for (int64_t row = 0; row < rows; row++)
        memset(ow_floats_row(to, row), 0, bytes);
}

/* ---- Sequences ---- */

static int64_t sequence_of(const ow_conv_task *task, int64_t t) {
    return ow_sequence_id(task->op->seq_idx, task->b, t);
}

/* The taps that fall within token t's sequence: none if it has a negative id. */
static uint64_t tap_mask(const ow_conv_task *task, int64_t t) {
    const int64_t id = sequence_of(task, t), w = task->op->w;
    uint64_t mask = 0;
    for (int64_t i = 0; id >= 0 && i < w; i++)
        mask |= (uint64_t)(sequence_of(task, t - (w - 1) + i) == id) << i;
    return mask;
}

/* How many of the `most` tokens from `first` on a loop can take: they must have all their taps. */
static int64_t tokens_for(const ow_conv_task *task, ow_conv_loop loop, int64_t first,
                          int64_t most) {
    if (!loop.run || most < loop.tokens)
        return 0;
    if (task->op->seq_idx) {
        const int64_t id = sequence_of(task, first);
        int64_t t = 1 - task->op->w;
        while (id >= 0 && t < most && sequence_of(task, first + t) == id)
            t++;
        most = ow_max(t, 0);
    }
    return most - most % loop.tokens;
}

/* Whether the final states keep token t, as they do only for the last token's sequence. */
static bool stays_in_history(const ow_conv_task *task, int64_t t) {
    return sequence_of(task, t) == sequence_of(task, task->op->S - 1);
}

/* ---- The history and the carry ---- */

static ow_conv_carry carry_of(const ow_conv_task *task) {
    return ow_conv_carry_in(task->carry, task->op->w, task->op->out_grad);
}

/* The column of the history's oldest token, after it has taken so many more. */
static int64_t oldest_column(const ow_conv_task *task, int64_t more) {
    const ow_conv *op = task->op;
    return op->counts ? (ow_view_index(op->counts, task->b) % op->length + more) % op->length : 0;
}

static void load_history(const ow_conv_task *task) {
    const ow_conv *op = task->op;
    if (!op->history) {
        clear(task, task->history, op->length);
        return;
    }
    const int64_t oldest = oldest_column(task, 0);
    load(task, task->history, state_of(task, op->history, oldest), op->length - oldest);
    load(task, ow_floats_from(task->history, op->length - oldest), state_of(task, op->history, 0),
         oldest);
}

/* After load_history. */
static void store_final_states(const ow_conv_task *task) {
    const ow_conv *op = task->op;
    const int64_t entering = ow_min(op->S, op->length), oldest = oldest_column(task, op->S);
    const ow_floats rows = ow_floats_from(task->history, entering);
    if (entering)
        load(task, ow_floats_from(task->history, op->length),
             tokens_of(task, op->x, op->S - entering), entering);
    for (int64_t j = 0; op->seq_idx && j < op->length; j++)
        if (!stays_in_history(task, op->S - op->length + j))
            clear(task, ow_floats_from(rows, j), 1);
    store(task, state_of(task, op->final, oldest), rows, op->length - oldest);
    store(task, state_of(task, op->final, 0), ow_floats_from(rows, op->length - oldest), oldest);
}

/* The taps, and the tokens before `first`. */
static void load_carry(const ow_conv_task *task, int64_t first) {
    const ow_conv *op = task->op;
    const ow_conv_carry carry = carry_of(task);
    const int64_t past = op->w - 1;
    load(task, carry.taps, taps_of(task, op->weight), op->w);
    if (op->bias)
        load(task, ow_floats_from(carry.taps, op->w), taps_of(task, op->bias), 1);
    else
        clear(task, ow_floats_from(carry.taps, op->w), 1);
    if (first) {
        load(task, carry.past, tokens_of(task, op->x, first - past), past);
    } else if (op->length) {
        load_history(task);
        load(task, carry.past, ow_block_of(ow_floats_from(task->history, op->length - past)), past);
    }
}

/* ---- Sweeps ---- */

/* How many tokens a sweep's results lie behind its inputs. */
static int64_t lag_of(const ow_conv *op) {
    return op->out_grad ? op->w - 1 : 0;
}

static const ow_view *result_of(const ow_conv *op) {
    return op->out_grad ? op->x_grad : op->out;
}

/* Each dense span must start a cache line. */
static bool suits_nontemporal(const ow_conv_task *task, ow_block to) {
    const int64_t stride = task->method->has_lines ? to.column_stride : to.row_stride;
    return ((uintptr_t)to.data | (uintptr_t)stride) % OW_CACHE_LINE == 0;
}

static void sweep_directly(const ow_conv_task *task, int64_t first, int64_t tokens) {
    const ow_conv *op = task->op;
    ow_conv_sweep sweep = {task->carry,
                           .x = tokens_of(task, op->x, first),
                           .result = tokens_of(task, result_of(op), first - lag_of(op)),
                           .tokens = tokens,
                           .channels = task->channels,
                           .has_silu = op->has_silu};
    if (op->out_grad)
        sweep.out_grad = tokens_of(task, op->out_grad, first);
    sweep.is_nontemporal =
        task->method->prefers_nontemporal && suits_nontemporal(task, sweep.result);
    task->method->direct.run(&sweep);
}

/* Queues a staged block of a tensor, which may be absent. */
static void prefetch(ow_prefetch_queue *ahead, const ow_conv_task *task, const ow_view *view,
                     int64_t first) {
    if (view && first < task->op->S && task->op->S > 1)
        ow_prefetch_queue_add(ahead, tokens_of(task, view, first),
                              ow_min(task->method->staged_tokens, task->op->S - first),
                              task->channels);
}

/* Leaves the results in `signal`. */
static void sweep_staged(const ow_conv_task *task, int64_t first, int64_t tokens) {
    enum { TOKENS_BETWEEN_PREFETCHES = 4 };
    const ow_conv *op = task->op;
    load(task, task->signal, tokens_of(task, op->x, first), tokens);
    if (op->out_grad)
        load(task, task->grads, tokens_of(task, op->out_grad, first), tokens);
    ow_prefetch_queue ahead;
    ow_prefetch_queue_init(&ahead, tokens);
    if (!task->method->direct.run) {
        prefetch(&ahead, task, op->x, first + tokens);
        prefetch(&ahead, task, op->out_grad, first + tokens);
        prefetch(&ahead, task, result_of(op), first);
    }
    ow_conv_sweep sweep = {task->carry, .channels = task->channels, .has_silu = op->has_silu};
    for (int64_t t = 0; t < tokens;) {
        sweep.x = sweep.result = ow_block_of(ow_floats_from(task->signal, t));
        if (op->out_grad)
            sweep.out_grad = ow_block_of(ow_floats_from(task->grads, t));
        sweep.tokens = tokens_for(task, task->method->staged, first + t,
                                  ow_min(TOKENS_BETWEEN_PREFETCHES, tokens - t));
        if (sweep.tokens)
            task->method->staged.run(&sweep);
        else
            task->method->sweeps->token(&sweep, op->w, tap_mask(task, first + t));
        for (const int64_t end = t + ow_max(sweep.tokens, 1); t < end; t++)
            ow_prefetch_queue_issue(&ahead);
    }
}

/* Those below token 0 are gradients of the history. */
static void store_results(const ow_conv_task *task, ow_floats rows, int64_t first, int64_t tokens) {
    const ow_conv *op = task->op;
    const int64_t early = ow_min(ow_max(-first, 0), tokens);
    if (early && op->history_grad)
        store(task, state_of(task, op->history_grad, op->length + first), rows, early);
    if (early < tokens && result_of(op))
        store(task, tokens_of(task, result_of(op), first + early), ow_floats_from(rows, early),
              tokens - early);
}

/* Makes one sweep from token `first`, which goes no further than `end`. Returns its tokens. */
static int64_t sweep(const ow_conv_task *task, int64_t first, int64_t end) {
    const ow_conv_method *method = task->method;
    const int64_t lag = lag_of(task->op);
    int64_t most = end - first;
    if (method->direct.run && (method->has_lines || task->channels % OW_LINE_FLOATS == 0)) {
        if (first < lag) {
            most = ow_min(most, lag - first);
        } else {
            const int64_t tokens =
                tokens_for(task, method->direct, first, ow_min(most, method->direct_tokens));
            if (tokens) {
                sweep_directly(task, first, tokens);
                return tokens;
            }
        }
    }
    const int64_t tokens = ow_min(most, method->staged_tokens);
    sweep_staged(task, first, tokens);
    store_results(task, task->signal, first - lag, tokens);
    return tokens;
}

/* ---- Forward ---- */

static void step(const ow_conv_task *task) {
    const ow_conv *op = task->op;
    task->method->stepper->run(&(ow_conv_step){
        .x = tokens_of(task, op->x, 0),
        .state = state_of(task, op->history, 0),
        .weight = taps_of(task, op->weight),
        .bias = op->bias ? taps_of(task, op->bias) : (ow_block){0},
        .out = tokens_of(task, op->out, 0),
        .channels = task->channels,
        .has_silu = op->has_silu,
        .has_short_state = op->length < op->w,
    });
}

void ow_conv_forward(const ow_conv_task *task, int64_t first, int64_t end) {
    if (task->state_row < 0) {
        clear(task, task->signal, 1);
        store_results(task, (ow_floats){task->signal.data, 0}, first, end - first);
    } else if (task->method->stepper && task->channels % OW_LINE_FLOATS == 0) {
        step(task);
    } else {
        load_carry(task, first);
        if (task->op->final && task->op->length && first == 0)
            store_final_states(task);
        while (first < end)
            first += sweep(task, first, end);
    }
}

/* ---- Backward ---- */

static void collect_dtaps(const ow_conv_task *task) {
    const ow_floats dtaps = carry_of(task).dtaps;
    for (int64_t i = 0; i <= task->op->w; i++)
        task->method->convert->add_wide(task->sums + i * task->op->dim, ow_floats_row(dtaps, i),
                                        task->channels);
    clear(task, dtaps, task->op->w + 1);
}

/* After a row's last token, what is pending lacks only the gradient of the final states. */
static void store_pending(const ow_conv_task *task) {
    const ow_conv *op = task->op;
    const ow_floats pending = carry_of(task).pending;
    if (op->final_grad)
        load(task, task->history, state_of(task, op->final_grad, 0), op->length);
    for (int64_t j = 0; op->final_grad && j < op->length; j++)
        if (stays_in_history(task, op->S - op->length + j))
            ow_accumulate(task->method->convert, ow_floats_row(pending, j), 1,
                          ow_f32_span(ow_floats_row(task->history, j)), task->channels);
    store_results(task, pending, op->S - op->length, op->length);
}

void ow_conv_backward(const ow_conv_task *task, int64_t first, int64_t end) {
    const ow_conv *op = task->op;
    const ow_conv_carry carry = carry_of(task);
    /* A later chunk finds what is pending by going over the tokens before it again. */
    const int64_t start = ow_max(first - op->length, 0), most = task->method->staged_tokens;
    load_carry(task, start);
    clear(task, carry.pending, op->length);
    clear(task, carry.dtaps, op->w + 1);
    if (start < first) {
        for (int64_t t = start; t < first; t += most)
            sweep_staged(task, t, ow_min(most, first - t));
        clear(task, carry.dtaps, op->w + 1);
    }
    while (first < end) {
        first += sweep(task, first, end);
        collect_dtaps(task);
    }
    if (end == op->S && op->length)
        store_pending(task);
}
