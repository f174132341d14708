#include "gemm/formats/packed_int8.h"

#include <inttypes.h>

#include "base/status.h"

/* ---- The header ---- */

/* The last byte counts the changes to the layout. */
static const char MAGIC[8] = {'o', 'p', 'w', 'i', 'n', 't', '8', 1};

enum { HEADER_BYTES = sizeof(ow_packed_header) };

ow_packed_header ow_packed_header_for(const ow_i8_tier *tier, int64_t k, int64_t n) {
    ow_packed_header header = {.isa = tier->isa, .nr = (uint32_t)tier->nr, .k = k, .n = n};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    return header;
}

static ow_dim round_up(ow_shapes *shapes, ow_dim dim, int64_t multiple) {
    return ow_dim_apply(shapes, ow_dim_ceil_div(shapes, dim, multiple), OW_MULTIPLY,
                        ow_dim_constant(multiple));
}

ow_dim ow_packed_int8_bytes(ow_shapes *shapes, ow_dim n, ow_dim k, const ow_cpu *cpu) {
    const ow_dim depth = round_up(shapes, k, OW_I8_GROUP);
    const ow_dim width = round_up(shapes, n, ow_i8_tier_for(cpu)->nr);
    return ow_dim_apply(shapes, ow_dim_apply(shapes, depth, OW_MULTIPLY, width), OW_ADD,
                        ow_dim_constant(HEADER_BYTES));
}

/* For any k and n that a damaged header may hold. */
static bool has_length_for(const ow_view *packed, const ow_i8_tier *tier, int64_t k, int64_t n) {
    int64_t bytes;
    return k >= 0 && k <= OW_MAX_BYTES && n >= 0 && n <= OW_MAX_BYTES &&
           !__builtin_mul_overflow(ow_i8_panel_bytes(tier, k), ow_ceil_div(n, tier->nr), &bytes) &&
           bytes == packed->numel - HEADER_BYTES;
}

opw_status ow_packed_int8_read_header(const ow_view *packed, int64_t *n, int64_t *k, const char *op,
                                      const char *name) {
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, op));
    const ow_i8_tier *tier = ow_i8_tier_for(&cpu);
    if (!ow_view_has_data(packed) && packed->numel)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "the data of `%s` is NULL", name);
    if (packed->stride[0] != 1)
        return ow_fail(OPW_ERROR_ARGUMENT, op, "packed `%s` must have stride 1, got %" PRId64, name,
                       packed->stride[0]);
    if (packed->numel < HEADER_BYTES || memcmp(packed->data, MAGIC, sizeof MAGIC) != 0)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` is a uint8 vector, but not one that this release's `pack` made", name);
    ow_packed_header header;
    memcpy(&header, packed->data, sizeof header);
    if (header.isa != tier->isa || header.nr != (uint32_t)tier->nr) {
        const char *made_for = ow_isa_name((ow_isa)header.isa);
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` was packed for the tier %s, but %s is in use; pack the weights again",
                       name, made_for ? made_for : "of another machine", ow_isa_name(tier->isa));
    }
    if (!has_length_for(packed, tier, header.k, header.n))
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` is cut off or damaged: %" PRId64 " bytes are not [%" PRId64 ",%" PRId64
                       "] packed",
                       name, packed->numel, header.k, header.n);
    *n = header.n;
    *k = header.k;
    return OPW_OK;
}

/* ---- Packing. A task is one panel. ---- */

typedef struct pack_job {
    const ow_i8_tier *tier;
    const ow_weights *plain;
    char *panels;
} pack_job;

static void pack_panels(const void *context, ow_worker *worker) {
    const pack_job *job = context;
    const ow_i8_weights plain = ow_i8_weights_of(job->plain, 0);
    const int64_t k = job->plain->k, n = job->plain->n, nr = job->tier->nr;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t column = task * nr;
        ow_i8_pack_panel(job->tier, job->panels + ow_i8_column_offset(job->tier, k, column), &plain,
                         0, k, column, (int)ow_min(nr, n - column));
    }
}

void ow_packed_int8_pack(const ow_gemm_plan *plan, char *packed, const ow_weights *plain,
                         const ow_team *team) {
    const pack_job job = {plan->tiling[0].int8.tier, plain, packed + HEADER_BYTES};
    const ow_packed_header header = ow_packed_header_for(job.tier, plain->k, plain->n);
    memcpy(packed, &header, sizeof header);
    if (plain->n && plain->k)
        ow_parallel(team, ow_ceil_div(plain->n, job.tier->nr), pack_panels, &job);
}

/* ---- Unpacking. A task is 64 k of all panels, so it writes whole lines in either layout. ---- */

enum { UNPACK_DEPTH = OW_CACHE_LINE };

typedef struct unpack_job {
    const ow_i8_tier *tier;
    const ow_weights *plain;
    const char *panels;
} unpack_job;

static void unpack_rows(const void *context, ow_worker *worker) {
    const unpack_job *job = context;
    const int64_t k = job->plain->k, n = job->plain->n, nr = job->tier->nr;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t first = task * UNPACK_DEPTH, depth = ow_min(UNPACK_DEPTH, k - first);
        ow_i8_weights rows = ow_i8_weights_of(job->plain, 0);
        rows.data += first * rows.k_stride;
        for (int64_t column = 0; column < n; column += nr) {
            const char *from = job->panels + ow_i8_column_offset(job->tier, k, column) + first * nr;
            ow_prefetch_span((uintptr_t)from + (uintptr_t)ow_i8_panel_bytes(job->tier, k),
                             depth * nr);
            ow_i8_unpack_panel(job->tier, from, &rows, depth, column, (int)ow_min(nr, n - column));
        }
    }
}

void ow_packed_int8_unpack(const ow_gemm_plan *plan, const char *packed, const ow_weights *plain,
                           const ow_team *team) {
    const unpack_job job = {plan->tiling[0].int8.tier, plain, packed + HEADER_BYTES};
    if (plain->n && plain->k)
        ow_parallel(team, ow_ceil_div(plain->k, UNPACK_DEPTH), unpack_rows, &job);
}
