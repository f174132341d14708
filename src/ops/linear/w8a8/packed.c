/* pack, unpack and the header of packed weights. */
#include "ops/linear/w8a8/packed.h"

#include <inttypes.h>

#include "base/status.h"
#include "gemm/int8/int8.h"
#include "generated/quant.h"
#include "machine/os.h"

/* The last byte counts the changes to the layout. */
static const char MAGIC[8] = {'o', 'p', 'w', 'i', 'n', 't', '8', 1};

enum { HEADER_BYTES = sizeof(ow_packed_header) };

ow_packed_header ow_packed_header_for(const ow_i8_tier *tier, int64_t k, int64_t n) {
    ow_packed_header header = {.isa = tier->isa, .panel_width = (uint32_t)tier->nr, .k = k, .n = n};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    return header;
}

static bool has_room_for(const ow_view *packed, const ow_i8_tier *tier, int64_t k, int64_t n) {
    int64_t bytes;
    return k >= 0 && k <= OW_MAX_BYTES && n >= 0 && n <= OW_MAX_BYTES &&
           !__builtin_mul_overflow(ow_i8_panel_bytes(tier, k), ow_ceil_div(n, tier->nr), &bytes) &&
           bytes == packed->numel - HEADER_BYTES;
}

opw_status ow_packed_read_header(ow_packed_header *header, const ow_view *packed, const char *op,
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
    memcpy(header, packed->data, sizeof *header);
    if (header->isa != tier->isa || header->panel_width != (uint32_t)tier->nr) {
        const char *made_for = ow_isa_name((ow_isa)header->isa);
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` was packed for the tier %s, but %s is in use; pack the weights again",
                       name, made_for ? made_for : "of another machine", ow_isa_name(tier->isa));
    }
    if (!has_room_for(packed, tier, header->k, header->n))
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`%s` is cut off or damaged: %" PRId64 " bytes are not [%" PRId64 ",%" PRId64
                       "] packed",
                       name, packed->numel, header->k, header->n);
    return OPW_OK;
}

opw_status ow_check_weights(const ow_view *b, int64_t k, int64_t n, const char *op) {
    if (!ow_is_packed(b))
        return OPW_OK;
    ow_packed_header header;
    OW_TRY(ow_packed_read_header(&header, b, op, "b"));
    if (header.k != k || header.n != n)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`b` must have shape [k, n] = [%" PRId64 ",%" PRId64
                       "] to fit the activations and `b_scale`, got [%" PRId64 ",%" PRId64
                       "] packed",
                       k, n, header.k, header.n);
    return OPW_OK;
}

ow_i8_weights ow_weights_of(const ow_view *b) {
    if (!ow_is_packed(b))
        return ow_i8_plain(b);
    const bool has_panels = ow_view_has_data(b) && b->numel >= HEADER_BYTES;
    return (ow_i8_weights){.data = has_panels ? b->data + HEADER_BYTES : NULL, .is_packed = true};
}

/* ---- Shapes ---- */

static ow_dim round_up(ow_shapes *shapes, ow_dim dim, int64_t multiple) {
    return ow_dim_apply(shapes, ow_dim_ceil_div(shapes, dim, multiple), OW_MULTIPLY,
                        ow_dim_constant(multiple));
}

opw_status ow_pack_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *b = ow_pack_operands(call).b;
    ow_cpu cpu;
    OW_TRY(ow_cpu_get(&cpu, "pack"));
    const ow_dim depth = round_up(shapes, ow_dim_of(call, b, 0), OW_I8_GROUP);
    const ow_dim width = round_up(shapes, ow_dim_of(call, b, 1), ow_i8_tier_for(&cpu)->nr);
    const ow_dim panels = ow_dim_apply(shapes, depth, OW_MULTIPLY, width);
    ow_shapes_bind(shapes, OW_QUANT_packed_size,
                   ow_dim_apply(shapes, panels, OW_ADD, ow_dim_constant(HEADER_BYTES)));
    return OPW_OK;
}

opw_status ow_unpack_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *packed = ow_unpack_operands(call).packed;
    ow_packed_header header = {0};
    if (!shapes->is_symbolic)
        OW_TRY(ow_packed_read_header(&header, packed, "unpack", "packed"));
    ow_shapes_bind(shapes, OW_QUANT_k, ow_dim_from_data(header.k));
    ow_shapes_bind(shapes, OW_QUANT_n, ow_dim_from_data(header.n));
    return OPW_OK;
}

opw_status opw_packed_size(int64_t k, int64_t n, int64_t *size) {
    if (!size)
        return ow_fail(OPW_ERROR_ARGUMENT, "packed_size", "`size` is NULL");
    if (k < 0 || n < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, "packed_size",
                       "k and n must be at least 0, got %" PRId64 " and %" PRId64, k, n);
    const int64_t shape[] = {k, n};
    const opw_tensor b = opw_dense_tensor(NULL, OPW_INT8, 2, shape);
    opw_pack_args args = opw_pack_defaults();
    args.b = &b;
    opw_shape packed;
    OW_TRY(opw_pack_infer(&args, &packed, 1));
    *size = packed.dims[0];
    return OPW_OK;
}

/* ---- Moving panels ---- */

typedef struct panel_job {
    const ow_i8_tier *tier;
    const ow_view *plain, *packed;
} panel_job;

static char *panel_at(const panel_job *job, int64_t column) {
    return job->packed->data + HEADER_BYTES +
           ow_i8_column_offset(job->tier, job->plain->shape[0], column);
}

static void pack_panels(const void *context, ow_worker *worker) {
    const panel_job *job = context;
    const ow_i8_weights plain = ow_i8_plain(job->plain);
    const int64_t k = job->plain->shape[0], n = job->plain->shape[1];
    const int width = job->tier->nr;
    for (int64_t index; (index = ow_next_task(worker)) >= 0;)
        ow_i8_pack_panel(job->tier, panel_at(job, index * width), &plain, 0, k, index * width,
                         (int)ow_min(width, n - index * width));
}

/* A task takes so many k of all panels, so that it writes whole cache lines in either layout. */
enum { UNPACKED_DEPTH = OW_CACHE_LINE };

static void unpack_rows(const void *context, ow_worker *worker) {
    const panel_job *job = context;
    const int64_t k = job->plain->shape[0], n = job->plain->shape[1];
    const int width = job->tier->nr;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t first = task * UNPACKED_DEPTH, depth = ow_min(UNPACKED_DEPTH, k - first);
        ow_i8_weights rows = ow_i8_plain(job->plain);
        rows.data += first * rows.k_stride;
        for (int64_t column = 0; column < n; column += width) {
            const char *piece = panel_at(job, column) + first * width;
            ow_prefetch_run((uintptr_t)piece + (uintptr_t)ow_i8_panel_bytes(job->tier, k),
                            depth * width);
            ow_i8_unpack_panel(job->tier, piece, &rows, depth, column,
                               (int)ow_min(width, n - column));
        }
    }
}

static void plan_moving(opw_plan *plan, const ow_view *plain, const char *kernel) {
    plan->kernel = kernel;
    plan->isa = ow_i8_tier_for(&plan->cpu)->isa;
    plan->threads = ow_threads_worth(plan->threads, (double)plain->numel / 8);
}

void ow_pack_plan(opw_plan *plan) {
    plan_moving(plan, ow_pack_operands(&plan->call).b, "pack");
}

void ow_pack_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_pack op = ow_pack_operands(call);
    const panel_job job = {ow_i8_tier_for(&plan->cpu), op.b, op.packed};
    const ow_packed_header header = ow_packed_header_for(job.tier, op.k, op.n);
    ow_advise_huge_pages(op.packed->data, op.packed->numel);
    memcpy(op.packed->data, &header, sizeof header);
    if (op.b->numel)
        ow_parallel(team, ow_ceil_div(op.n, job.tier->nr), pack_panels, &job);
}

opw_status ow_pack_check(const ow_call *call) {
    const ow_view *packed = ow_pack_operands(call).packed;
    if (packed->stride[0] != 1)
        return ow_fail(OPW_ERROR_ARGUMENT, "pack", "`packed` must have stride 1, got %" PRId64,
                       packed->stride[0]);
    return OPW_OK;
}

void ow_unpack_plan(opw_plan *plan) {
    plan_moving(plan, ow_unpack_operands(&plan->call).b, "unpack");
}

void ow_unpack_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_unpack op = ow_unpack_operands(call);
    const panel_job job = {ow_i8_tier_for(&plan->cpu), op.b, op.packed};
    if (op.b->numel)
        ow_parallel(team, ow_ceil_div(op.k, UNPACKED_DEPTH), unpack_rows, &job);
}
