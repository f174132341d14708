/* The kernels that pool windows and update the cache. A block takes some channels of one window.
 *
 * New tokens may replace the history that a window needs, so a second kernel stores them. In
 * decoding, where launches are the cost, a block instead takes its channels through a whole
 * sequence, and stores after a barrier. */
#include "ops/compressor/cuda/pool.cuh"

#include "cuda/ptx.cuh"
#include "ops/compressor/cuda/pool_window.cuh"

namespace ow_compress {
namespace {

constexpr int THREAD_BITS = 7, THREADS = 1 << THREAD_BITS;

/* ---- Pooling ---- */

template <int L>
__global__ void __launch_bounds__(THREADS, 3) pool_windows(const __grid_constant__ pooling job) {
    ow_await_earlier_kernels();
    if (job.verdict.is_refused())
        return;
    const int64_t channel = job.channel<L>(), end = job.batch.out_rows_before(job.rows.end);
    for (int64_t out_row = job.batch.out_rows_before(job.rows.first) + job.item(); out_row < end;
         out_row += gridDim.x / (unsigned)job.channel_blocks) {
        if (const window it = job.batch.window_at(out_row); it.is_emitted())
            pool_window<L>(job, it, out_row, channel);
        else
            clear_row<L>(job, out_row, channel);
    }
}

/* ---- Storing ---- */

/* Some channels of a token, in each of its halves. */
template <int L>
__device__ void store(const pooling &job, int64_t b, const ow_windowed_sequence &s,
                      int64_t position, int64_t channel) {
    const batch &batch = job.batch;
    const cache &cache = job.cache;
    const int64_t phase = position % batch.ratio;
    const int64_t block = cache.block_of(b, cache.page_of(position));
    const int64_t columns[] = {channel, (batch.overlap - 1) * batch.width + channel};
    floats<L> value[2], gate[2];
    OW_UNROLL
    for (int half = 0; half < 2; half++) {
        const int64_t at = job.offset_of(s.row + (position - s.start), columns[half]);
        value[half] = read<L>(job.projected.value, at);
        gate[half] =
            read<L>(job.projected.gate, at) + job.bias<L>(job.ape_offset_of(phase, columns[half]));
    }
    char *to = cache.row_in(block, position);
    OW_UNROLL
    for (int half = 0; half < 2; half++)
        if (half < batch.overlap && !cache.is_unallocated(block)) {
            in_row<L>(cache.state, to, columns[half]) = value[half];
            in_row<L>(cache.state, to, batch.columns + columns[half]) = gate[half];
        }
}

/* A block takes a token. Only windows that end in a sequence's first N rows read its history, so
 * tokens among those wait for the chunk that has the last of them. */
template <int L> __global__ void store_tokens(const __grid_constant__ pooling job) {
    ow_await_earlier_kernels();
    if (job.verdict.is_refused())
        return;
    const batch &batch = job.batch;
    for (int64_t row = job.projected.first_row + blockIdx.x; row < job.rows.end; row += gridDim.x) {
        const int64_t b = batch.holding(row);
        const ow_windowed_sequence s = batch.at(b);
        const int64_t position = s.start + (row - s.row);
        const int64_t due = ow_max(row, s.row + ow_min(batch.slots, s.length) - 1);
        if (position < job.cache.first_stored(batch, s) || position >= s.end ||
            due < job.rows.first || due >= job.rows.end)
            continue;
        for (int64_t channel = (int64_t)threadIdx.x * L; channel < batch.width;
             channel += THREADS * L)
            store<L>(job, b, s, position, channel);
    }
}

/* ---- Decoding ---- */

template <int L>
__global__ void __launch_bounds__(THREADS, 2)
    advance_sequences(const __grid_constant__ pooling job) {
    ow_await_earlier_kernels();
    const batch &batch = job.batch;
    const int64_t b = job.item(), channel = job.channel<L>();
    const ow_windowed_sequence s = batch.table[b];
    const int64_t emitted = batch.table[batch.count].out_row;
    if (job.verdict.is_refused())
        return;
    for (int64_t index = 0; index < s.windows; index++)
        pool_window<L>(job, batch.window_of(b, s, index), s.out_row + index, channel);

    /* Packed sequences share the padding at the end of the results. */
    const chunk padding = batch.is_packed
                              ? chunk{emitted + b, batch.out_rows}
                              : chunk{s.out_row + s.windows, s.out_row + batch.out_rows_each};
    for (int64_t row = padding.first; row < padding.end; row += batch.is_packed ? batch.count : 1)
        clear_row<L>(job, row, channel);

    __syncthreads();
    for (int64_t position = job.cache.first_stored(batch, s) + job.team.part();
         position < s.end && channel < batch.width; position += job.team.parts())
        store<L>(job, b, s, position, channel);
}

/* Whether each sequence has few tokens. Of packed ones, only the mean is known. */
bool is_decoding(const pooling &job) {
    constexpr int FEW = 4, FEW_IN_THE_MEAN = 2;
    const batch &batch = job.batch;
    return job.cache.state.data && job.rows.end - job.rows.first == batch.rows &&
           (batch.first.length <= FEW || batch.rows <= FEW_IN_THE_MEAN * batch.count);
}

template <int L> opw_status enqueue(const ow_queue *queue, pooling job) {
    constexpr int WARP_BITS = 5;
    const batch &batch = job.batch;
    team &team = job.team;
    team.part_bits = bits_for(ow_ceil_div(batch.slots, HELD_SLOTS), THREAD_BITS);
    team.lane_bits = bits_for(batch.width / L, THREAD_BITS - team.part_bits);
    team.lane_bits = max(team.lane_bits, WARP_BITS - team.part_bits);
    job.channel_blocks = ow_ceil_div(batch.width / L, team.lanes());
    const auto for_items = [&](int64_t items) {
        return ow_grid{.blocks = items * job.channel_blocks,
                       .threads = team.threads(),
                       .shared_bytes = team.threads() * (int64_t)sizeof(floats<L>),
                       .starts_early = true};
    };
    if (is_decoding(job))
        return ow_launch(queue, for_items(batch.count), advance_sequences<L>, job);

    /* The chunk's windows are known only on the device, so the blocks stride over them. */
    const int64_t chunks = batch.rows / (job.rows.end - job.rows.first);
    const int64_t windows =
        ow_min(ow_ceil_div(batch.out_rows, chunks), ow_ceil_div(INT32_MAX / 2, job.channel_blocks));
    OW_TRY(ow_launch(queue, for_items(windows), pool_windows<L>, job));
    const int64_t tokens = job.cache.state.data ? job.rows.end - job.projected.first_row : 0;
    const ow_grid grid = {
        .blocks = ow_blocks_for(queue->gpu, tokens), .threads = THREADS, .starts_early = true};
    return ow_launch(queue, grid, store_tokens<L>, job);
}

} // namespace

opw_status pool_and_store(const ow_queue *queue, const ow_compressor &op, const batch &batch,
                          const cache &cache, const projections &projected, chunk rows) {
    pooling job = {batch,
                   cache,
                   projected,
                   rows,
                   or_none(op.ape),
                   *op.cmp_kv,
                   or_none(op.softmax_score),
                   or_none(op.kv),
                   queue->verdict};
    for (int slot = 0; slot < HELD_SLOTS; slot++) {
        const int64_t column = batch.half_of(slot) * batch.width;
        job.steps[slot] = {batch.token_of(slot), batch.token_of(slot) * batch.columns + column,
                           job.ape_offset_of(batch.phase_of(slot), column)};
    }
    return allow_wide_accesses(batch,
                               {&cache.state, &job.ape, &job.pooled, &job.scores, &job.values})
               ? enqueue<WIDE>(queue, job)
               : enqueue<1>(queue, job);
}

} // namespace ow_compress
