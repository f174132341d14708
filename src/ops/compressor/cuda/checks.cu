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

inspection::inspection(const ow_batch &of, const ow_cache *kept, const ow_gpu &gpu,
                       ow_gpu_arena &arena)
    : batch(of), cache{}, cu_seqlens(or_none(of.sequences.cu_seqlens)),
      seqused(or_none(of.seqused)), start_pos(or_none(of.start_pos)), needs_history(kept),
      spilled_claims(nullptr), claim_count(0), threads_per_sequence(1), verdict{} {
    constexpr int ENTRIES_PER_THREAD = 4;
    const bool has_cache = kept && kept->state;
    blocks = has_cache || batch.is_packed || of.seqused || of.start_pos;
    if (blocks)
        batch.table = arena.take<ow_sequence>(batch.count + 1);
    if (!has_cache)
        return;

    cache = {*kept->state, *kept->table, kept->mode, kept->state->shape[1]};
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
