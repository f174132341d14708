#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>

ow_text ow_text_in(char *buffer, size_t size) {
    if (size)
        buffer[0] = '\0';
    return (ow_text){buffer, size, 0};
}

void ow_text_add_list(ow_text *text, const char *format, va_list values) {
    const size_t room = text->length < text->size ? text->size - text->length : 0;
    const int added = vsnprintf(room ? text->data + text->length : NULL, room, format, values);
    if (added > 0)
        text->length += (size_t)added;
}

void ow_text_add(ow_text *text, const char *format, ...) {
    va_list values;
    va_start(values, format);
    ow_text_add_list(text, format, values);
    va_end(values);
}

void ow_text_add_dims(ow_text *text, int rank, const int64_t *dims) {
    ow_text_add(text, "[");
    for (int i = 0; i < rank; i++)
        ow_text_add(text, "%s%" PRId64, i ? "," : "", dims[i]);
    ow_text_add(text, "]");
}

void ow_text_add_dtype(ow_text *text, opw_dtype dtype) {
    static const char *const codes[] = {"int",    "uint",    "float", "handle",
                                        "bfloat", "complex", "bool"};
    static const char *const float8s[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                          "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
    const unsigned code = dtype & 0xff, bits = dtype >> 8 & 0xff, lanes = dtype >> 16;
    if (code < OW_COUNT(codes) && lanes == 1)
        ow_text_add(text, "%s%u", codes[code], bits);
    else if (code < OW_COUNT(codes) + OW_COUNT(float8s) && bits == 8 && lanes == 1)
        ow_text_add(text, "float8_%s", float8s[code - OW_COUNT(codes)]);
    else
        ow_text_add(text, "DLPack type {code %u, bits %u, lanes %u}", code, bits, lanes);
}

void ow_text_add_choice(ow_text *text, const char *item, int index, bool is_last) {
    ow_text_add(text, "%s%s", index == 0 ? "" : is_last ? " or " : ", ", item);
}

void ow_text_add_dtypes(ow_text *text, const opw_dtype *dtypes) {
    for (int i = 0; dtypes[i]; i++)
        ow_text_add_choice(text, opw_dtype_name(dtypes[i]), i, !dtypes[i + 1]);
}
