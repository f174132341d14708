#include "draws/ops.h"

void draw_prune(ow_text *line, rng *source) {
    const int n_expert = (int)rng_int(source, 1, 8), n_worker = (int)rng_int(source, 1, 3);
    const int rows = draw_size(source, rng_bits(source) % 8 ? 50 : 30000);
    ow_text_add(line, "%dx3 %d %d expert_count=[%d,%d]", rows, n_expert, n_worker, n_worker,
                n_expert);
    for (int e = 0; e < n_expert * n_worker; e++)
        add_value(line, rng_int(source, -1, 4 * rows / n_expert), e, n_expert * n_worker);
}
