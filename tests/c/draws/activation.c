#include "draws/ops.h"

void draw_prelu(ow_text *line, rng *source) {
    static const char *const formats[] = {"NCHW", "NC", "NCL", "NCDHW", "NHWC", "NLC", "NDHWC"};
    const int rank = (int)rng_int(source, 0, 5), format = (int)rng_int(source, 0, 6);
    int64_t shape[OPW_MAX_RANK], room = rng_bits(source) % 6 ? 3000 : 200000;
    for (int i = 0, first = (int)rng_int(source, 0, 4); i < rank; i++) {
        const int64_t size =
            i + 1 == rank && rng_bits(source) % 2 ? room : draw_size(source, (int)ow_min(room, 70));
        shape[(first + i) % rank] = size;
        room /= ow_max(size, 1);
    }
    ow_text_add_dims(line, rank, shape);
    ow_text_add(line, " data_format=%s ", formats[format]);
    const int64_t mode = rng_int(source, 0, rank < 2 ? rank : 3);
    const int64_t channels = rank < 2 ? 1 : shape[format < 4 ? 1 : rank - 1];
    shape[0] = 1;
    if (mode == 0)
        ow_text_add(line, "alpha=%s", rng_bits(source) % 2 ? "[]" : "[1,1]");
    else if (mode == 1) {
        ow_text_add(line, "mode=element alpha=");
        ow_text_add_dims(line, rank, shape);
    } else if (channels % 2 == 0 && mode == 2)
        ow_text_add(line, "mode=channel alpha=[2,1,%d]", (int)channels / 2);
    else
        ow_text_add(line, "mode=channel alpha=[%d]", (int)channels);
}
