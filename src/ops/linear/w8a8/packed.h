/* Packed weights: a header, then the engine's panels, each over all of k. */
#ifndef OW_OPS_LINEAR_W8A8_PACKED_H
#define OW_OPS_LINEAR_W8A8_PACKED_H

#include "gemm/int8/pack.h"

typedef struct ow_packed_header {
    char magic[8];
    uint32_t isa, panel_width;
    int64_t k, n;
    char unused[32]; /* keeps the panels as aligned as the tensor */
} ow_packed_header;

ow_packed_header ow_packed_header_for(const ow_i8_tier *tier, int64_t k, int64_t n);

/* Fails unless `packed` is whole and made for this CPU's tier. */
opw_status ow_packed_read_header(ow_packed_header *header, const ow_view *packed, const char *op,
                                 const char *name);

/* The check of values for an op whose weights `b` may be packed. */
opw_status ow_check_weights(const ow_view *b, int64_t k, int64_t n, const char *op);

/* Plain or packed. */
ow_i8_weights ow_weights_of(const ow_view *b);

#endif
