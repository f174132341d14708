#include <stdio.h>

#include "harness.h"

/* A problem of each shape that the walk treats in its own way. */
static const char *const shapes[] = {
    "3x5x16x40 alpha=[5] mode=channel",  /* a slope to a line */
    "2x3x23x23 alpha=[3] mode=channel",  /* lines between aligned addresses */
    "3x9x5 alpha=[9] mode=channel",      /* the same, shorter than a vector */
    "17x24x7x7 alpha=[24] mode=channel", /* vectors of two slopes */
    "131x3x7x7 alpha=[3] mode=channel",  /* and rows of several images */
    "3x20x20x64 alpha=[64] mode=channel data_format=NHWC",
    "5x21x21x3 alpha=[3] mode=channel data_format=NHWC", /* the last row is cut short */
    "9x5x67 alpha=[1,5,67] mode=element",
    "9x5x67 alpha=[1,5,67]:[1,1,5] mode=element", /* slopes on two axes */
    "20x12x9 alpha=[3,4]:[1,3] mode=channel",     /* slopes that are gathered */
    "2x2x2x2x2x2x2x9 alpha=[1,2,2,2,2,2,2,9]:[0,1,2,4,8,16,32,64] mode=element", /* most axes */
    "20001 alpha=[]",
    "0x4 alpha=[4] mode=channel",
    "4x0 alpha=[0] mode=channel",
};

static const char *const gradients[] = {
    "3x20x600 out_grad=:[0,0,0]",
    "3x20x600 out_grad=:[20,1,0]",
    "3x20x600 out_grad=:[12000,1,20]",
    "3x20x600 x=:[12000,1,20] x_grad=:[12000,1,20]",
    "3x20x600 x_grad=none",
    "3x20x600 alpha_grad=none",
    "3x20x600 x_grad=none alpha_grad=none",
};

static void check_shapes(const char *op, const char *dtype) {
    char line[256];
    for (int i = 0; i < OW_COUNT(shapes); i++) {
        snprintf(line, sizeof line, "%s %s x=%s", op, shapes[i], dtype);
        check_line(line, AS_DECLARED);
        if (!strstr(line, " 0x") && !strstr(line, "x0 "))
            check_line_in_place(line);
    }
}

int main(void) {
    static const char *const dtypes[] = {"float32", "float64", "bfloat16", "float16"};
    for (int i = 0; i < OW_COUNT(dtypes); i++) {
        check_shapes("prelu", dtypes[i]);
        check_shapes("prelu_grad", dtypes[i]);
    }
    for (int i = 0; i < OW_COUNT(gradients); i++) {
        char line[256];
        snprintf(line, sizeof line, "prelu_grad %s alpha=[20] mode=channel", gradients[i]);
        check_line(line, AS_DECLARED);
    }
    /* Threads that take several rounds of rows. */
    check_line("prelu_grad 1x1030x2100 alpha=[1030] mode=channel x=float64", AS_DECLARED);
    check_drawn("prelu", draw_prelu, 200, AS_DECLARED);
    check_drawn("prelu_grad", draw_prelu, 200, AS_DECLARED);
    return 0;
}
