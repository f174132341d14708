/* compressor. cuBLAS projects a chunk of x into the workspace, in float32, and pool.cu takes it
 * from there. Padding is projected too, since only the device knows where it lies, but never used.
 *
 * A window may begin up to N - 1 rows before the chunk in which it ends; those rows are projected
 * again. */
#include "ops/compressor/cuda/few_tokens.cuh"
#include "ops/compressor/cuda/rows.cuh"

namespace ow_compress {
namespace {

/* Slices of H start at multiples of 256 bytes, which keeps the operands' alignment. */
constexpr int64_t SLICE_MULTIPLE = 128;

/* A call, and its arrays in the workspace. */
struct forward {
    ow_gpu_arena arena;
    const ow_compressor op;
    inspection checks;
    const ow_compress::batch &batch = checks.batch;
    int64_t chunk_size = 0;
    float *planes[2] = {};
    char *scratch = nullptr;
    ow_view x = {};                                /* as a matrix, if cuBLAS can address it */
    ow_view gathered_x = {}, stacked_weights = {}; /* copies of what it cannot */

    forward(const ow_compressor &operands, const ow_gpu &gpu, char *workspace)
        : arena{workspace}, op(operands), checks(OW_WINDOWING_OF(operands), &operands, gpu, arena) {
        if (op.cmp_kv->numel == 0)
            return;
        const opw_dtype dtype = op.x->dtype;
        x = for_blas(*op.x);
        const int64_t gathered_bytes = x.rank ? 0 : op.H * ow_dtype_size(dtype);
        chunk_size = chunk_rows(batch, gpu, 2 * op.C * (int64_t)sizeof(float) + gathered_bytes);
        const int64_t projected = ow_min(chunk_size + batch.slots - 1, batch.rows);
        for (float *&plane : planes)
            plane = arena.take<float>(ow_capped_product(projected, op.C));
        scratch = arena.take<char>(ow_blas_workspace_bytes(gpu));
        if (!x.rank)
            gathered_x = take_matrix(arena, dtype, projected, op.H);
        if (!ow_blas_takes(*op.wkv) || !ow_blas_takes(*op.wgate))
            stacked_weights = take_matrix(arena, dtype, 2 * op.C, op.H);
    }

    opw_status project(const ow_queue *queue, const ow_view &wkv, const ow_view &wgate,
                       const projections &to, int64_t count) const {
        const ow_view results[] = {ow_matrix_view(to.value, OPW_FLOAT32, count, op.C, op.C),
                                   ow_matrix_view(to.gate, OPW_FLOAT32, count, op.C, op.C)};
        if (op.H == 0) {
            for (const ow_view &result : results)
                OW_TRY(clear(queue, result));
            return OPW_OK;
        }
        if (!x.rank)
            OW_TRY(copy_rows(queue, batch, {{gathered_x}, {*op.x, to.first_row}, count}));
        const ow_view tokens =
            x.rank ? cut(x, 0, to.first_row, count) : cut(gathered_x, 0, 0, count);
        const int64_t slices = op.x->dtype == OPW_FLOAT32 ? 1 : ow_ceil_div(op.H, LONGEST_SUM);
        const int64_t slice = ow_round_up(ow_ceil_div(op.H, slices), SLICE_MULTIPLE);
        for (int64_t k = 0; k < op.H; k += slice) {
            const auto part = [&](const ow_view &of) {
                return cut(of, 1, k, ow_min(slice, op.H - k));
            };
            OW_TRY(ow_blas_multiply_pair(queue, results, part(tokens),
                                         {ow_transposed(part(wkv)), ow_transposed(part(wgate))},
                                         scratch, k > 0));
        }
        return OPW_OK;
    }

    opw_status run(const ow_queue *queue) {
        if (x.rank && has_few_tokens(x, *op.wkv, *op.wgate)) {
            const projections projected = {planes[0], planes[1], 0};
            OW_TRY(project_few_tokens(queue, x, *op.wkv, *op.wgate, checks, projected));
            return pool_and_store(queue, op, batch, checks.cache, projected, {0, batch.rows});
        }
        OW_TRY(checks.enqueue(queue));
        ow_view wkv = *op.wkv, wgate = *op.wgate;
        if (stacked_weights.rank) {
            OW_TRY(stack_weights(queue, batch, stacked_weights, wkv, wgate));
            wkv = cut(stacked_weights, 0, 0, op.C);
            wgate = cut(stacked_weights, 0, op.C, op.C);
        }
        /* The planes follow the weights' order in memory, so that one launch makes both. */
        const bool is_gate_first = (uintptr_t)wgate.data < (uintptr_t)wkv.data;
        for (int64_t first = 0; chunk_size && first < batch.rows; first += chunk_size) {
            const chunk rows = {first, ow_min(first + chunk_size, batch.rows)};
            const projections projected = {planes[is_gate_first], planes[!is_gate_first],
                                           ow_max(first - (batch.slots - 1), 0)};
            OW_TRY(project(queue, wkv, wgate, projected, rows.end - projected.first_row));
            OW_TRY(pool_and_store(queue, op, batch, checks.cache, projected, rows));
        }
        return OPW_OK;
    }
};

} // namespace
} // namespace ow_compress

opw_status ow_compressor_cuda_plan(opw_plan *plan) {
    const ow_compress::forward call(ow_compressor_operands(&plan->call), plan->gpu, nullptr);
    plan->kernel = "compressor_chunks";
    plan->shared.used = call.arena.bytes;
    plan->checks_values = call.checks.blocks > 0;
    return OPW_OK;
}

opw_status ow_compressor_cuda_run(const opw_plan * /*plan*/, const ow_call *call,
                                  const ow_queue *queue) {
    return ow_compress::forward(ow_compressor_operands(call), queue->gpu, queue->workspace)
        .run(queue);
}
