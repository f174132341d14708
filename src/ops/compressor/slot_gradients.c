#include "ops/compressor/slot_gradients.h"

/* Columns of G within one of its 2c segments of D channels: c halves of dV, then c of dZ. */
typedef struct column_strip {
    const ow_slot_source *source;
    bool is_gate;
    int64_t half, channel, channels;
} column_strip;

/* The strip's floats of one slot: where they lie, or in `spare` if they are not dense. */
static const char *slot_floats(const column_strip *strip, const ow_view *saved, const char *row,
                               int64_t slot, float *spare) {
    const int64_t stride = ow_view_column_stride(saved);
    const char *from = row + slot * saved->stride[saved->rank - 2] + strip->channel * stride;
    if (stride == sizeof(float))
        return from;
    strip->source->convert->widen(spare, from, stride, OPW_FLOAT32, strip->channels);
    return (const char *)spare;
}

void ow_pool_saved(const ow_slot_source *source, float *pooled, int64_t row, int64_t channel,
                   int64_t channels) {
    const ow_windowing *windowing = source->tokens.windowing;
    const column_strip strip = {source, .channel = channel, .channels = channels};
    const char *scores = ow_saved_row(source->score, row),
               *values = ow_saved_row(source->value, row);
    const int64_t slots = windowing->slots;
    alignas(OW_CACHE_LINE) float partial[OW_SLOT_COLUMNS], spare[2][OW_SLOT_COLUMNS];
    for (int64_t first = 0; first < slots; first += OW_SLOTS_IN_A_SUM) {
        float *sums = memset(first ? partial : pooled, 0, (size_t)channels * sizeof(float));
        for (int64_t slot = first; slot < ow_min(first + OW_SLOTS_IN_A_SUM, slots); slot++)
            source->kernels->add_weighted(
                sums, slot_floats(&strip, source->score, scores, slot, spare[0]),
                slot_floats(&strip, source->value, values, slot, spare[1]), channels);
        if (first)
            ow_accumulate(source->convert, pooled, 1, ow_f32_span(partial), channels);
    }
}

/* Writes the rows of tokens [first, end) among the r that feed this half of the window in `row`. */
static void write_window(const column_strip *strip, float *to, int64_t row, int64_t first,
                         int64_t end) {
    const ow_slot_source *source = strip->source;
    const ow_windowing *windowing = source->tokens.windowing;
    const char *scores = ow_saved_row(source->score, row),
               *values = ow_saved_row(source->value, row);
    const int64_t stride = ow_view_column_stride(source->grad);
    alignas(OW_CACHE_LINE) float grad[OW_SLOT_COLUMNS], pooled[OW_SLOT_COLUMNS],
        spare[2][OW_SLOT_COLUMNS];
    source->convert->widen(grad, ow_view_row(source->grad, row) + strip->channel * stride, stride,
                           source->grad->dtype, strip->channels);
    if (strip->is_gate && source->pooled)
        memcpy(pooled, source->pooled + row * windowing->width + strip->channel,
               (size_t)strip->channels * sizeof(float));
    else if (strip->is_gate)
        ow_pool_saved(source, pooled, row, strip->channel, strip->channels);
    for (int64_t j = first; j < end; j++, to += OW_SLOT_COLUMNS) {
        const int64_t slot = j * windowing->overlap + strip->half;
        source->kernels->slot_gradient(
            to, grad, slot_floats(strip, source->score, scores, slot, spare[0]),
            strip->is_gate ? slot_floats(strip, source->value, values, slot, spare[1]) : NULL,
            pooled, strip->channels);
    }
}

static void write_strip(const column_strip *strip, float *to, int64_t token, int64_t end) {
    const ow_windowing *windowing = strip->source->tokens.windowing;
    const ow_windowed_sequence *s = ow_tokens_find(&strip->source->tokens, token);
    while (token < end) {
        while (token >= s[1].token)
            s++;
        const int64_t position = s->start + token - s->token, first = position % windowing->ratio;
        const int64_t count = ow_min(windowing->ratio - first, end - token);
        const int64_t window =
            position / windowing->ratio + windowing->overlap - 1 - strip->half - s->window;
        if (window < s->windows)
            write_window(strip, to, s->out_row + window, first, first + count);
        else /* half 0 of the last window's tokens feeds a window that is not emitted */
            for (int64_t i = 0; i < count; i++)
                memset(to + i * OW_SLOT_COLUMNS, 0, (size_t)strip->channels * sizeof *to);
        token += count;
        to += count * OW_SLOT_COLUMNS;
    }
}

void ow_slot_gradients(const ow_slot_source *source, float *to, int64_t token, int64_t count,
                       int64_t column, int64_t columns) {
    const ow_windowing *windowing = source->tokens.windowing;
    for (const int64_t end = column + columns; column < end;) {
        const int64_t segment = column / windowing->width, channel = column % windowing->width;
        const int64_t channels = ow_min(windowing->width - channel, end - column);
        const column_strip strip = {source, segment >= windowing->overlap,
                                    segment % windowing->overlap, channel, channels};
        write_strip(&strip, to, token, token + count);
        to += channels;
        column += channels;
    }
}
