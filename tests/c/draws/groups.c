#include "draws/ops.h"

void add_layout(ow_text *line, const char *name, rng *source) {
    static const char *const sizes[] = {"16", "32",  "32",  "48",  "64",
                                        "96", "128", "256", "384", "k"};
    static const char *const scales[] = {"float32", "bfloat16", "float16", "e4m3_scale"};
    static const char *const codes[] = {"u4",     "u4-zero", "u4-zero", "u4-table",
                                        "u4-fp4", "u8",      "u8-zero", "e4m3"};
    ow_text_add(line, " %s=%s", name, codes[rng_int(source, 0, OW_COUNT(codes) - 1)]);
    ow_text_add(line, "-g%s", sizes[rng_int(source, 0, OW_COUNT(sizes) - 1)]);
    ow_text_add(line, "-%s", scales[rng_int(source, 0, OW_COUNT(scales) - 1)]);
    ow_text_add(line, "%s", one_in(3, source) ? "-channel_scale" : "");
    ow_text_add(line, "%s", one_in(4, source) ? "-order" : "");
}
