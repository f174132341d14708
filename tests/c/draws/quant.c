#include "draws/ops.h"

static void draw_product(ow_text *line, rng *source, bool has_batch, bool has_blocks) {
    /* The longest m, n and k: few rows, blocks of rows, wide, streams, deep, and a bit of each. */
    static const int most[][3] = {{13, 200, 700}, {1100, 20, 70}, {5, 4500, 40},
                                  {2, 2200, 100}, {30, 20, 4500}, {70, 200, 300}};
    const int *limit = most[rng_int(source, 0, OW_COUNT(most) - 1)];
    const int m = draw_size(source, limit[0]), n = draw_size(source, limit[1]);
    const int k = draw_size(source, limit[2]), layouts = (int)rng_int(source, 0, 3);
    if (!has_batch)
        ow_text_add(line, "%d %d %d %d %d", m, n, k, layouts / 2, layouts % 2);
    else if (m == 1)
        ow_text_add(line, "[] %d %d %d", n, k, layouts % 2);
    else
        ow_text_add(line, "[%s%d] %d %d %d", m % 3 ? "" : "3,", m % 3 ? m : m / 3, n, k,
                    layouts % 2);
    const int block_size = has_blocks ? 64 << rng_bits(source) % 2 : 0;
    if (has_blocks)
        ow_text_add(line, " block_size=%d", block_size);
    if (has_blocks && !has_batch)
        ow_text_add(line, " a_block_scale=%s[%d,%d]", m % 2 ? "float32" : "bfloat16", m,
                    (int)ow_ceil_div(k, block_size));
    else if (!has_batch)
        ow_text_add(line, " a_block_scale=none");
}

void draw_matmul(ow_text *line, rng *source) {
    draw_product(line, source, false, false);
}

void draw_matmul_in_blocks(ow_text *line, rng *source) {
    draw_product(line, source, false, true);
}

void draw_linear(ow_text *line, rng *source) {
    draw_product(line, source, true, false);
}

void draw_linear_in_blocks(ow_text *line, rng *source) {
    draw_product(line, source, true, true);
}

void draw_tokens(ow_text *line, rng *source) {
    ow_text_add(line, "%d", draw_size(source, 70));
    ow_text_add(line, " %d", draw_size(source, 1600));
}
