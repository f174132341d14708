#include "draws/ops.h"

typedef struct chunks {
    int b, H, S, L, slots;
} chunks;

static chunks draw_chunks(ow_text *packing, int most_tokens, rng *source) {
    static const int lengths[] = {1, 2, 4, 7, 8, 16, 16, 32, 33, 64, 64, 128, 150};
    chunks c = {.b = draw_size(source, 2), .L = lengths[rng_int(source, 0, OW_COUNT(lengths) - 1)]};
    c.H = draw_size(source, 3);
    c.S = draw_size(source, most_tokens);
    ow_text_add(packing, " cu_seqlens=none");
    c.slots = one_in(2, source) ? c.S / c.L + add_cu_seqlens(packing, c.S, source)
                                : (int)ow_ceil_div(c.S, c.L);
    return c;
}

/* `format` has a letter for each number: b, H, S, L, or s for the slots. */
static void draw_decays(ow_text *line, const char *format, int most_tokens, rng *source) {
    char words[256];
    ow_text packing = ow_text_in(words, sizeof words);
    const chunks c = draw_chunks(&packing, most_tokens, source);
    const int numbers[] = {['b'] = c.b, ['H'] = c.H, ['S'] = c.S, ['s'] = c.slots, ['L'] = c.L};
    for (const char *name = format; *name; name++)
        ow_text_add(line, " %d", numbers[(int)*name]);
    ow_text_add(line, "%s", words);
}

void draw_cumsum(ow_text *line, rng *source) {
    draw_decays(line, "bHSL", one_in(8, source) ? 9000 : 400, source);
}

void draw_segsum(ow_text *line, rng *source) {
    draw_decays(line, "bHSL", 200, source);
}

void draw_squares(ow_text *line, rng *source) {
    draw_decays(line, "bHSsL", 130, source);
}

void draw_trap(ow_text *line, rng *source) {
    draw_decays(line, "bHS", one_in(4, source) ? 9000 : 100, source);
}
