/* compressor_grad. With G = [dV | dZ] and W = [wkv; wgate], cuBLAS makes d_x = G W and
 * [d_wkv; d_wgate] = G^T x, a chunk of rows at a time. Between chunks the weights' sums wait in
 * float32.
 *
 * Rows in no emitted window are "idle". They may hold NaN, and 0 * NaN is NaN, so where they lie
 * among the others, G^T x takes a copy of x with zeros in them. */
#include "ops/compressor/cuda/checks.cuh"
#include "ops/compressor/cuda/rows.cuh"
#include "ops/compressor/cuda/slot_gradients.cuh"

namespace ow_compress {
namespace {

/* A call, and its arrays in the workspace. */
struct backward {
    ow_gpu_arena arena;
    const ow_compressor_grad op;
    inspection checks;
    const ow_compress::batch &batch = checks.batch;
    const slot_gradients slots;
    const bool may_be_refused = checks.blocks > 0;
    const int64_t trailing =
        batch.first.length % batch.ratio; /* idle rows, without index tensors */
    const bool masks = may_be_refused || (trailing && batch.count != 1);
    const int64_t rows = batch.rows - (masks ? 0 : trailing); /* that go through the products */
    const int64_t weight_rows = (!!op.d_wkv + !!op.d_wgate) * op.C;
    int64_t chunk_size;
    char *scratch;
    ow_view x = {}, d_x = {}; /* as matrices, if cuBLAS may use them in place */
    ow_view g = {}, stacked_weights = {}, staged = {}, weight_sums = {};

    backward(const ow_call *call, const ow_gpu &gpu, char *workspace)
        : arena{workspace}, op(ow_compressor_grad_operands(call)),
          checks(OW_WINDOWING_OF(op), nullptr, gpu, arena), slots(op, batch, gpu, arena) {
        const opw_dtype dtype = op.x->dtype;
        if (!masks)
            x = for_blas(*op.x);
        if (op.d_x && !may_be_refused)
            d_x = for_blas(*op.d_x);
        const bool stages_x = weight_rows && !x.rank, stages_d_x = op.d_x && !d_x.rank;
        const int64_t row_size = 2 * op.C + (stages_x || stages_d_x ? op.H : 0);
        chunk_size = chunk_rows(batch, gpu, row_size * ow_dtype_size(dtype));

        scratch = arena.take<char>(ow_blas_workspace_bytes(gpu));
        if (op.d_x || weight_rows)
            g = take_matrix(arena, dtype, chunk_size, 2 * op.C);
        if (op.d_x)
            stacked_weights = take_matrix(arena, dtype, 2 * op.C, op.H);
        if (stages_x || stages_d_x) /* the one is used up before the other is made */
            staged = take_matrix(arena, dtype, chunk_size, op.H);
        if (weight_rows && !writes_weights_in_place(gpu))
            weight_sums = take_matrix(arena, OPW_FLOAT32, weight_rows, op.H);
    }

    /* Two products that each leave the GPU half empty are slower than one and a copy. */
    bool writes_weights_in_place(const ow_gpu &gpu) const {
        constexpr int64_t TILE_SIZE = 128 * 96;
        for (const ow_view *gradient : {op.d_wkv, op.d_wgate})
            if (gradient && !ow_blas_takes(*gradient))
                return false;
        return !may_be_refused && rows <= chunk_size &&
               (weight_rows == op.C || op.wkv->numel >= gpu.multiprocessors * TILE_SIZE);
    }

    /* W where it lies, if the weights are the halves of one matrix. Else it has rank 0. */
    ow_view joined_weights() const {
        const ow_view both = cut(*op.wkv, 0, 0, 2 * op.C);
        const bool follows = (uintptr_t)op.wgate->data - (uintptr_t)op.wkv->data ==
                             (uintptr_t)(op.C * both.stride[0]);
        return follows && ow_view_same_layout(op.wkv, op.wgate) && ow_view_rows_are_dense(&both) &&
                       ow_blas_takes(both)
                   ? both
                   : ow_view{};
    }

    opw_status add_to_weights(const ow_queue *queue, int64_t first, int64_t count) const {
        const ow_view gradients = ow_transposed(cut(g, 0, 0, count));
        if (!x.rank) {
            const int64_t masked_as = masks ? first : transfer::UNMASKED;
            OW_TRY(copy_rows(queue, batch, {{staged}, {*op.x, first}, count, masked_as},
                             {{g}, {}, masks ? count : 0, masked_as}));
        }
        const ow_view tokens = x.rank ? cut(x, 0, first, count) : cut(staged, 0, 0, count);
        if (weight_sums.rank)
            return multiply(queue, weight_sums, cut(gradients, 0, op.d_wkv ? 0 : op.C, weight_rows),
                            tokens, scratch, first > 0);
        if (op.d_wkv)
            OW_TRY(multiply(queue, *op.d_wkv, cut(gradients, 0, 0, op.C), tokens, scratch));
        if (op.d_wgate)
            OW_TRY(multiply(queue, *op.d_wgate, cut(gradients, 0, op.C, op.C), tokens, scratch));
        return OPW_OK;
    }

    opw_status make_d_x(const ow_queue *queue, const ow_view &weights, int64_t first,
                        int64_t count) const {
        const ow_view result = d_x.rank ? cut(d_x, 0, first, count) : cut(staged, 0, 0, count);
        OW_TRY(multiply(queue, result, cut(g, 0, 0, count), weights, scratch));
        return d_x.rank ? OPW_OK
                        : copy_rows(queue, batch, {{*op.d_x, first}, {staged}, count, first});
    }

    opw_status narrow_weight_sums(const ow_queue *queue) const {
        const transfer first = {{op.d_wkv ? *op.d_wkv : *op.d_wgate}, {weight_sums}, op.C};
        if (weight_rows == op.C)
            return copy_rows(queue, batch, first);
        return copy_rows(queue, batch, first, {{*op.d_wgate}, {weight_sums, op.C}, op.C});
    }

    opw_status run(const ow_queue *queue) {
        OW_TRY(checks.enqueue(queue));
        ow_view weights = joined_weights();
        if (op.d_x && !weights.rank) {
            weights = stacked_weights;
            OW_TRY(stack_weights(queue, batch, weights, *op.wkv, *op.wgate));
        }
        int64_t first = 0;
        do { /* once even without rows, for the zeros of the sums */
            const int64_t count = ow_min(chunk_size, rows - first);
            OW_TRY(slots.spread(queue, g, {first, first + count}));
            if (weight_rows)
                OW_TRY(add_to_weights(queue, first, count));
            if (op.d_x)
                OW_TRY(make_d_x(queue, weights, first, count));
            first += count;
        } while (first < rows);

        if (op.d_x && trailing && !may_be_refused) {
            const int64_t from = masks ? 0 : rows;
            OW_TRY(copy_rows(queue, batch, {{*op.d_x, from}, {}, batch.rows - from, from}));
        }
        if (weight_sums.rank)
            OW_TRY(narrow_weight_sums(queue));
        return slots.finish_d_ape(queue);
    }
};

} // namespace
} // namespace ow_compress

opw_status ow_compressor_grad_cuda_plan(opw_plan *plan) {
    const ow_compress::backward call(&plan->call, plan->gpu, nullptr);
    plan->kernel = "compressor_grad_chunks";
    plan->shared.used = call.arena.bytes;
    plan->checks_values = call.may_be_refused;
    return OPW_OK;
}

opw_status ow_compressor_grad_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                       const ow_queue *queue) {
    return ow_compress::backward(call, queue->gpu, queue->workspace).run(queue);
}
