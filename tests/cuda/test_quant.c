#include <stdio.h>

#include "harness.h"

/* Rows that take wide accesses, which the shared draws seldom give. */
static void draw_whole_tokens(ow_text *line, rng *source) {
    ow_text_add(line, "%d", draw_size(source, 40));
    ow_text_add(line, " %d", 16 * draw_size(source, 100));
}

static void draw_whole_layer(ow_text *line, rng *source) {
    ow_text_add(line, "%d", draw_size(source, 80));
    ow_text_add(line, " %d", 8 * draw_size(source, 10));
    ow_text_add(line, " %d 1", 16 * draw_size(source, 16));
    if (one_in(2, source))
        ow_text_add(line, " block_size=%d", one_in(2, source) ? 64 : 128);
}

static void check_quantizing(void) {
    static const char *const lines[] = {
        "quantize_per_token 70 32 x=bfloat16", /* the smallest teams */
        "quantize_per_token 3x5 512",          /* a warp each */
        "quantize_per_token 3 4096 x=float16", /* a block each */
        "quantize_per_token 2 20004",          /* more than a block holds */
        "quantize_per_token 2 33001 x=bfloat16",
        "quantize_per_token 5 0",
    };
    for (size_t i = 0; i < OW_COUNT(lines); i++)
        check_line(lines[i], CPU_BITS);
    check_drawn("quantize_per_token", draw_tokens, 30, CPU_BITS);
    check_drawn("quantize_per_token", draw_whole_tokens, 90, CPU_BITS);
}

/* A layer of this size with each kind of scales; the dtypes take turns. */
static void check_layer(int m, int n, int k) {
    static const char *const dtypes[] = {"bfloat16", "float16", "float32"};
    static const char *const blocks[] = {"", "block_size=64", "block_size=128"};
    static size_t turn;
    turn++;
    for (size_t i = 0; i < OW_COUNT(blocks); i++) {
        char line[128];
        snprintf(line, sizeof line, "quant_linear %d %d %d 1 bias=auto x=%s %s", m, n, k,
                 dtypes[(turn + i) % OW_COUNT(dtypes)], blocks[i]);
        check_line(line, CPU_BITS);
    }
}

static void check_products(void) {
    static const char *const lines[] = {
        "quant_matmul 1 40 4112 0 1",
        "quant_matmul 70 132 160 0 1 out_dtype=float32",
        "quant_matmul 72 136 150 1 0 out_dtype=bfloat16", /* both transposed */
        "quant_matmul 67 35 131 0 1",                     /* both shifted */
        "quant_matmul 3 5 0 0 1 bias=auto",
        "quant_linear 3 5 0 1 bias=auto",
        "quant_linear 3 5 0 1 block_size=64",
    };
    for (size_t i = 0; i < OW_COUNT(lines); i++)
        check_line(lines[i], CPU_BITS);
    check_layer(5, 24, 4240); /* streams, over three rounds */
    check_layer(13, 20, 2064);
    check_layer(2100, 136, 16); /* bands of tiles, and of cuBLAS's rows */
    check_layer(130, 70, 464);  /* laps of the ring of stages */
    check_drawn("quant_matmul", draw_matmul, 24, CPU_BITS);
    check_drawn("quant_matmul", draw_matmul_in_blocks, 24, CPU_BITS);
    check_drawn("quant_linear", draw_linear, 24, CPU_BITS);
    check_drawn("quant_linear", draw_linear_in_blocks, 24, CPU_BITS);
    check_drawn("quant_linear", draw_whole_layer, 60, CPU_BITS);
}

int main(void) {
    check_quantizing();
    check_products();
    return 0;
}
