/* The shape rules and value checks of compressor and compressor_grad. */
#include <inttypes.h>

#include "base/status.h"
#include "ops/compressor/windows.h"

/* The shapes of cmp_kv and of the two saved tensors. */
typedef struct results {
    int rank; /* of cmp_kv; the saved ones have one more */
    ow_dim pooled[3], saved[4];
} results;

static opw_status check_layout(const ow_call *call, const ow_view *x, const ow_view *wkv,
                               const ow_view *cu_seqlens, int64_t coff) {
    const char *op = call->op->info.name;
    if (x->rank != 2 && x->rank != 3)
        return ow_fail_on_shape(call, x, "[B, S, H] or [T, H]");
    if (x->shape[x->rank - 1] != wkv->shape[1])
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "the last axis of `x` must be H = %" PRId64 " as in `wkv`, got %" PRId64,
                       wkv->shape[1], x->shape[x->rank - 1]);
    if ((x->rank == 2) != (cu_seqlens != NULL))
        return ow_fail(OPW_ERROR_ARGUMENT, op, "`cu_seqlens` must be %s",
                       cu_seqlens ? "absent when `x` is [B, S, H]" : "given when `x` is [T, H]");
    if (cu_seqlens && cu_seqlens->numel == 0)
        return ow_fail_on_shape(call, cu_seqlens, "[B + 1]");
    if (wkv->shape[0] % coff)
        return ow_fail(OPW_ERROR_ARGUMENT, op,
                       "`wkv` must have an even number of rows for coff = 2, got %" PRId64,
                       wkv->shape[0]);
    return OPW_OK;
}

static opw_status infer_results(results *shape, const ow_call *call, ow_shapes *shapes,
                                const ow_windowing *windowing, const ow_view *wkv) {
    OW_TRY(ow_expect_shape(call, windowing->batch.seqused, "[B]", 1,
                           &windowing->batch.sequences.count));
    OW_TRY(ow_expect_shape(call, windowing->batch.start_pos, "[B]", 1,
                           &windowing->batch.sequences.count));
    const ow_dim first = ow_dim_of(call, windowing->x, 0);
    int rank = 0;
    if (windowing->batch.sequences.cu_seqlens) {
        const ow_dim count =
            ow_dim_apply(shapes, ow_dim_of(call, windowing->batch.sequences.cu_seqlens, 0), OW_ADD,
                         ow_dim_constant(-1));
        const ow_dim whole =
            ow_dim_apply(shapes, first, OW_FLOOR_DIVIDE, ow_dim_constant(windowing->ratio));
        shape->pooled[rank++] =
            ow_dim_apply(shapes, first, OW_MINIMUM, ow_dim_apply(shapes, whole, OW_ADD, count));
    } else {
        shape->pooled[rank++] = first;
        shape->pooled[rank++] =
            ow_dim_ceil_div(shapes, ow_dim_of(call, windowing->x, 1), windowing->ratio);
    }
    memcpy(shape->saved, shape->pooled, (size_t)rank * sizeof(ow_dim));
    shape->saved[rank] = ow_dim_constant(windowing->slots);
    shape->saved[rank + 1] = shape->pooled[rank] = ow_dim_apply(
        shapes, ow_dim_of(call, wkv, 0), OW_FLOOR_DIVIDE, ow_dim_constant(windowing->overlap));
    shape->rank = rank + 1;
    return OPW_OK;
}

/* ---- compressor ---- */

static opw_status check_cache_shapes(const ow_call *call, const ow_compressor *op, int64_t count) {
    const char *name = call->op->info.name;
    const ow_view *table = op->state_block_table;
    const int64_t least = op->cache_mode == OW_PAGED ? 1 : ow_max(op->coff * op->cmp_ratio - 1, 1);
    OW_TRY(ow_expect_shape(call, op->state_cache, "[blocks, block_size, 2C]", 3,
                           (int64_t[]){op->blocks, op->block_size, 2 * op->C}));
    if (op->block_size < least)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "the blocks of `state_cache` must hold at least %" PRId64
                       " rows, got %" PRId64,
                       least, op->block_size);
    if (!table)
        return ow_fail(OPW_ERROR_TYPE, name, "`state_block_table` is missing; a cache needs it");
    if (op->cache_mode != OW_PAGED)
        return ow_expect_shape(call, table, "[B] for a ring", 1, &count);
    return ow_expect_shape(call, table, "[B, M] for a paged cache", 2,
                           (int64_t[]){count, table->rank ? table->shape[table->rank - 1] : 1});
}

opw_status ow_compressor_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_compressor op = ow_compressor_operands(call);
    OW_TRY(check_layout(call, op.x, op.wkv, op.cu_seqlens, op.coff));
    const ow_windowing windowing = OW_WINDOWING_OF(op);
    results shape;
    OW_TRY(infer_results(&shape, call, shapes, &windowing, op.wkv));
    if (op.state_cache)
        OW_TRY(check_cache_shapes(call, &op, windowing.batch.sequences.count));
    ow_shapes_set(shapes, OW_COMPRESSOR_cmp_kv, shape.rank, shape.pooled);
    ow_shapes_set(shapes, OW_COMPRESSOR_softmax_score, shape.rank + 1, shape.saved);
    ow_shapes_set(shapes, OW_COMPRESSOR_kv, shape.rank + 1, shape.saved);
    return OPW_OK;
}

static opw_status check_stateless(const ow_windowing *windowing, const char *op) {
    for (int64_t b = 0; windowing->batch.start_pos && b < windowing->batch.sequences.count; b++) {
        const ow_windowed_sequence s = ow_windowed_at(windowing, b);
        if (s.history < s.start)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "with `start_pos`[%" PRId64 "] = %" PRId64 ", a window needs the tokens "
                           "from %" PRId64 " on, but there is no `state_cache`",
                           b, s.start, s.history);
    }
    return OPW_OK;
}

static ow_cache_access access_of(const void *context, int64_t b) {
    const ow_compressor *op = context;
    const ow_windowing windowing = OW_WINDOWING_OF(*op);
    const ow_windowed_sequence s = ow_windowed_at(&windowing, b);
    return (ow_cache_access){.read = {s.history, s.start}, .written = ow_stored_positions(op, &s)};
}

opw_status ow_compressor_check(const ow_call *call) {
    const ow_compressor op = ow_compressor_operands(call);
    const ow_windowing windowing = OW_WINDOWING_OF(op);
    const ow_cache cache = ow_state_cache(&op);
    const char *name = call->op->info.name;
    OW_TRY(ow_batch_check(&windowing.batch, name));
    return op.state_cache ? ow_cache_check(&cache, access_of, &op, name, "state_block_table")
                          : check_stateless(&windowing, name);
}

/* ---- compressor_grad ---- */

static opw_status expect_dims(const ow_call *call, const ow_view *view, int rank,
                              const ow_dim *dims) {
    int64_t sizes[4];
    for (int axis = 0; axis < rank; axis++)
        sizes[axis] = dims[axis].size;
    return ow_expect_shape(call, view, NULL, rank, sizes);
}

opw_status ow_compressor_grad_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_compressor_grad op = ow_compressor_grad_operands(call);
    OW_TRY(check_layout(call, op.x, op.wkv, op.cu_seqlens, op.coff));
    const ow_windowing windowing = OW_WINDOWING_OF(op);
    results shape;
    OW_TRY(infer_results(&shape, call, shapes, &windowing, op.wkv));
    OW_TRY(expect_dims(call, op.d_cmp_kv, shape.rank, shape.pooled));
    OW_TRY(expect_dims(call, op.softmax_score, shape.rank + 1, shape.saved));
    return expect_dims(call, op.kv, shape.rank + 1, shape.saved);
}

opw_status ow_compressor_grad_check(const ow_call *call) {
    const ow_compressor_grad op = ow_compressor_grad_operands(call);
    const ow_windowing windowing = OW_WINDOWING_OF(op);
    return ow_batch_check(&windowing.batch, call->op->info.name);
}
