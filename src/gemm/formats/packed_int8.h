/* A packed int8 matrix: a header, then the int8 engine's panels, each over all of k. */
#ifndef OW_GEMM_FORMATS_PACKED_INT8_H
#define OW_GEMM_FORMATS_PACKED_INT8_H

#include "gemm/gemm.h"

typedef struct ow_packed_header {
    char magic[8];
    uint32_t isa, nr;
    int64_t k, n;
    char unused[32]; /* keeps the panels as aligned as the tensor */
} ow_packed_header;

ow_packed_header ow_packed_header_for(const ow_i8_tier *tier, int64_t k, int64_t n);

/* One group of plain or packed weights, as the engine takes it. */
static inline ow_i8_weights ow_i8_weights_of(const ow_weights *weights, int64_t group) {
    const int64_t header_bytes = weights->format->header_bytes;
    return (ow_i8_weights){ow_weights_of_group(weights, group) + header_bytes, header_bytes > 0,
                           weights->k_stride, weights->n_stride};
}

/* Entries of ow_format_packed_int8. */
ow_dim ow_packed_int8_bytes(ow_shapes *shapes, ow_dim n, ow_dim k, const ow_cpu *cpu);
opw_status ow_packed_int8_read_header(const ow_view *packed, int64_t *n, int64_t *k, const char *op,
                                      const char *name);
void ow_packed_int8_pack(const ow_gemm_plan *plan, char *packed, const ow_weights *plain,
                         const ow_team *team);
void ow_packed_int8_unpack(const ow_gemm_plan *plan, const char *packed, const ow_weights *plain,
                           const ow_team *team);

#endif
