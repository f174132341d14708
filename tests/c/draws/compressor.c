#include <stdio.h>

#include "draws/ops.h"

enum { MOST_SEQUENCES = 4, PAGES = 12 };

typedef struct scene {
    int count, ratio, overlap, width, longest;
    int rows; /* of the results; for each sequence, unless packed */
    bool is_packed;
    int start[MOST_SEQUENCES], end[MOST_SEQUENCES];
} scene;

static scene draw_scene(ow_text *line, rng *source, bool may_continue) {
    /* The longest sequence, the widest D and the largest H. */
    static const int most[][3] = {{3, 150, 300}, {40, 70, 100}, {900, 20, 40}, {12, 8, 2300}};
    static const int ratios[] = {1, 2, 3, 4, 4, 8, 37, 128, 1030};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    scene s = {.count = draw_size(source, MOST_SEQUENCES), .is_packed = rng_bits(source) % 2};
    s.ratio = ratios[rng_int(source, 0, limit[0] > 100 ? 8 : 5)];
    s.overlap = (int)rng_int(source, 1, 2);
    s.width = rng_bits(source) % 30 ? 5 + draw_size(source, limit[1]) : 0;
    s.longest = draw_size(source, limit[0]);
    const int hidden = rng_bits(source) % 30 ? 7 + draw_size(source, limit[2]) : 0;
    const bool has_used = rng_bits(source) % 2, has_start = may_continue && rng_bits(source) % 4;
    int edges[MOST_SEQUENCES + 1] = {0}, used[MOST_SEQUENCES];
    for (int b = 0; b < s.count; b++) {
        const int length = s.is_packed ? (int)rng_int(source, 0, s.longest) : s.longest;
        edges[b + 1] = edges[b] + length;
        used[b] = has_used ? (int)rng_int(source, 0, length) : length;
        s.start[b] = has_start ? (int)rng_int(source, 0, 3 * s.ratio) : 0;
        s.end[b] = s.start[b] + used[b];
    }
    const int total = edges[s.count];
    s.rows = (int)(s.is_packed ? ow_min(total, total / s.ratio + s.count)
                               : ow_ceil_div(s.longest, s.ratio));
    ow_text_add(line, "%d %d cmp_ratio=%d coff=%d cu_seqlens=none seqused=none start_pos=none",
                s.overlap * s.width, hidden, s.ratio, s.overlap);
    if (s.is_packed) {
        ow_text_add(line, " x=[%d,%d]", total, hidden);
        add_indices(line, "cu_seqlens", edges, s.count + 1, source);
    } else {
        ow_text_add(line, " x=[%d,%d,%d]", s.count, s.longest, hidden);
    }
    if (has_used)
        add_indices(line, "seqused", used, s.count, source);
    if (has_start)
        add_indices(line, "start_pos", s.start, s.count, source);
    return s;
}

void draw_compressor(ow_text *line, rng *source) {
    const int mode = (int)rng_int(source, 0, 3);
    const scene s = draw_scene(line, source, mode != 0);
    if (mode == 0) {
        ow_text_add(line, " state_cache=none state_block_table=none");
        return;
    }
    int longest = 1;
    for (int b = 0; b < s.count; b++)
        longest = (int)ow_max(longest, s.end[b]);
    const int pages = mode == 1 ? (int)rng_int(source, 1, PAGES) : 1, entries = s.count * pages;
    const int least = mode == 1 ? (int)ow_ceil_div(longest, pages) : s.overlap * s.ratio - 1;
    const int block_size = (int)ow_max(least + rng_int(source, 0, 3), 1);
    ow_text_add(line, " cache_mode=%d state_cache=[%d,%d,%d] state_block_table=", mode, entries + 1,
                block_size, 2 * s.overlap * s.width);
    ow_text_add(line, mode == 1 ? "[%d,%d]" : "[%d]", s.count, pages);
    for (int i = 0; i < entries; i++) {
        const int b = i / pages, first = i % pages * block_size;
        const int history = (s.start[b] / s.ratio - (s.overlap - 1)) * s.ratio;
        const bool is_read = s.end[b] / s.ratio > s.start[b] / s.ratio && history < s.start[b] &&
                             first < s.start[b] && first + block_size > history;
        const bool is_unallocated = mode == 1 && rng_bits(source) % 6 == 0 && !is_read;
        ow_text_add(line, "%c%d%s", i ? ',' : '{', is_unallocated ? 0 : entries - i - (mode > 1),
                    i + 1 == entries ? "}" : "");
    }
}

void draw_compressor_grad(ow_text *line, rng *source) {
    const scene s = draw_scene(line, source, true);
    char rows[32];
    if (s.is_packed)
        snprintf(rows, sizeof rows, "%d", s.rows);
    else
        snprintf(rows, sizeof rows, "%d,%d", s.count, s.rows);
    ow_text_add(line, " d_cmp_kv=[%s,%d]", rows, s.width);
    ow_text_add(line, " softmax_score=[%s,%d,%d]", rows, s.overlap * s.ratio, s.width);
    ow_text_add(line, " kv=[%s,%d,%d]", rows, s.overlap * s.ratio, s.width);
}

void draw_rope(ow_text *line, rng *source) {
    const int outer = draw_size(source, 5), rows = draw_size(source, 60);
    const int width = 8 + draw_size(source, 300), pairs = (int)rng_int(source, 0, width / 2);
    ow_text_add(line, "%dx%d %d cos=[", outer, rows, width);
    switch (rng_bits(source) % 4) {
    case 0: ow_text_add(line, "%d,%d,", outer, rows); break;
    case 1: ow_text_add(line, "%d,1,", outer); break;
    case 2: ow_text_add(line, "%d,", rows); break;
    default: break;
    }
    ow_text_add(line, "%d]", pairs);
}
