#include "ops/mamba/field.h"

ow_field ow_field_of(const ow_view *view, const char *axes) {
    ow_field field = {.view = view, .data = view ? view->data : NULL};
    const bool has_all = view && (int)strlen(axes) == view->rank;
    for (int axis = 0; view && *axes && axis < view->rank; axes++) {
        const bool is_capital = *axes < 'a';
        if (is_capital && !has_all)
            continue;
        const int64_t stride = view->stride[axis++];
        switch (is_capital ? *axes + 'a' - 'A' : *axes) {
        case 'b': field.b = stride; break;
        case 'r': field.r = stride; break;
        case 'h': field.h = stride; break;
        case 'c': field.c = stride, field.has_columns = true; break;
        default: field.t = stride; break;
        }
    }
    return field;
}
