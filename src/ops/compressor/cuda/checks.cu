#include "ops/compressor/cuda/checks.cuh"

#include <bit>

namespace ow_compress {
namespace {

__global__ void __launch_bounds__(inspection::THREADS)
    inspect(const __grid_constant__ inspection it) {
    it.run();
}

int64_t power_of_two_from(int64_t least) {
    return (int64_t)std::bit_ceil((uint64_t)least);
}

} // namespace

inspection::inspection(const ow_windowing &of, const ow_compressor *forward, const ow_gpu &gpu,
                       ow_gpu_arena &arena)
    : batch(of), cache{}, cu_seqlens(or_none(of.batch.sequences.cu_seqlens)),
      seqused(or_none(of.batch.seqused)), start_pos(or_none(of.batch.start_pos)),
      needs_history(forward), spilled_claims(nullptr), claim_count(0),
      threads_per_sequence(1), verdict{} {
    constexpr int ENTRIES_PER_THREAD = 4;
    const bool has_cache = forward && forward->state_cache;
    blocks = has_cache || batch.is_packed || of.batch.seqused || of.batch.start_pos;
    if (blocks)
        batch.table = arena.take<ow_windowed_sequence>(batch.count + 1);
    if (!has_cache)
        return;

    cache = {*forward->state_cache, *forward->state_block_table, (ow_cache_mode)forward->cache_mode,
             forward->block_size};
    const int64_t entries = cache.table.numel;
    blocks = (int)ow_min(entries / (THREADS * ENTRIES_PER_THREAD) + 1, gpu.multiprocessors);
    threads_per_sequence = (int)ow_max(THREADS / power_of_two_from(batch.count), 1);
    /* The tokens of a sequence fill whole pages but for two. */
    const int64_t written = ow_min(entries, batch.rows / cache.block_size.value + 2 * batch.count);
    claim_count = power_of_two_from(2 * written);
    if (claim_count > MOST_SHARED_CLAIMS)
        spilled_claims = arena.take<claim>(claim_count);
}

opw_status inspection::enqueue(const ow_queue *queue) {
    verdict = queue->verdict;
    return ow_launch(queue, {blocks, THREADS, sizeof(shared)}, inspect, *this);
}

} // namespace ow_compress
