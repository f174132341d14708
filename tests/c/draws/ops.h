/* The sizes of ops that are tested on more than one device. */
#ifndef OW_TESTS_DRAWS_OPS_H
#define OW_TESTS_DRAWS_OPS_H

#include "draws/draw.h"

draw_sizes draw_prelu;
draw_sizes draw_matmul, draw_matmul_in_blocks, draw_linear, draw_linear_in_blocks, draw_tokens;
draw_sizes draw_compressor, draw_compressor_grad, draw_rope;
draw_sizes draw_cumsum, draw_segsum, draw_squares, draw_trap;
draw_sizes draw_prune;

/* Appends " name=LAYOUT" for any low-bit matrix. */
void add_layout(ow_text *line, const char *name, rng *source);

#endif
