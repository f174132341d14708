/* Builds text in a fixed buffer. What does not fit is dropped but counted. */
#ifndef OW_BASE_TEXT_H
#define OW_BASE_TEXT_H

#include <stdarg.h>

#include "base/base.h"

typedef struct ow_text {
    char *data;
    size_t size;
    size_t length;
} ow_text;

ow_text ow_text_in(char *buffer, size_t size);
OW_PRINTF(2, 3) void ow_text_add(ow_text *text, const char *format, ...);
OW_PRINTF(2, 0) void ow_text_add_list(ow_text *text, const char *format, va_list values);

/* "[2,3]" */
void ow_text_add_dims(ow_text *text, int rank, const int64_t *dims);

/* "float32", or DLPack's code and bits for a dtype that has no name here. */
void ow_text_add_dtype(ow_text *text, opw_dtype dtype);

/* Item `index` of "a, b or c". */
void ow_text_add_choice(ow_text *text, const char *item, int index, bool is_last);

/* "float32, float16 or bfloat16", from a list that ends in 0. */
void ow_text_add_dtypes(ow_text *text, const opw_dtype *dtypes);

#endif
