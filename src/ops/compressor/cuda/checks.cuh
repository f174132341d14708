/* The checks of sequence/batch.c and sequence/cache.c on the device, which also fill the table of
 * sequences.
 *
 * All inspecting blocks share the range check of `state_block_table`; the first does the rest. Its
 * threads take a sequence each. Then they enter the blocks that the call writes into a hash table,
 * where a second claim to a block, or another sequence's read of it, shows. So neither the time nor
 * the memory depends on the size of the cache. */
#ifndef OW_OPS_COMPRESSOR_CUDA_CHECKS_CUH
#define OW_OPS_COMPRESSOR_CUDA_CHECKS_CUH

#include "cuda/warp.cuh"
#include "ops/compressor/cuda/batch.cuh"

namespace ow_compress {

struct claim {
    static constexpr unsigned long long FREE = ~0ull;
    unsigned long long block;
    int64_t sequence;
};

struct inspection {
    static constexpr int THREADS = 512, MOST_SHARED_CLAIMS = 1024;

    struct shared {
        int64_t per_warp[THREADS / OW_WARP];
        claim claims[MOST_SHARED_CLAIMS];
    };

    ow_compress::batch batch;
    ow_compress::cache cache;
    ow_view cu_seqlens, seqused, start_pos;
    bool needs_history;       /* the forward op does */
    claim *spilled_claims;    /* where shared memory is too small for them */
    int64_t claim_count;      /* a power of two, and at most half are taken */
    int threads_per_sequence; /* which share its pages */
    int blocks;               /* 0 if the call has no values to check */
    ow_verdict verdict;

    /* Takes the table of sequences from the arena. `forward` is NULL for the backward op. */
    inspection(const ow_windowing &of, const ow_compressor *forward, const ow_gpu &gpu,
               ow_gpu_arena &arena);

    /* As a kernel of its own. */
    opw_status enqueue(const ow_queue *queue);

    /* For blocks [0, blocks) of a grid, with THREADS threads and a `shared` each. */
    __device__ void run() const {
        const bool is_in_range = blocks_are_in_range();
        if (blockIdx.x > 0 || __syncthreads_or(!is_in_range) || !fill_table() || !cache.state.data)
            return;
        claim *claims = spilled_claims ? spilled_claims : ow_shared<shared>().claims;
        for (int64_t i = threadIdx.x; i < claim_count; i += THREADS)
            claims[i].block = claim::FREE;
        __syncthreads();
        claim_written_blocks(claims);
        __syncthreads();
        check_read_blocks(claims);
    }

  private:
    template <typename... Numbers>
    __device__ bool refuse(const char *text, Numbers... numbers) const {
        verdict.refuse(text, numbers...);
        return false;
    }

    __device__ static int64_t read(const ow_view &vector, int64_t index, int64_t otherwise) {
        return vector.data ? ow_read_index(vector.data + index * vector.stride[0], vector.dtype)
                           : otherwise;
    }

    __device__ bool blocks_are_in_range() const {
        for (int64_t i = ow_thread_in_grid(); i < cache.table.numel;
             i += (int64_t)blocks * THREADS) {
            const int64_t b = i / cache.pages(), page = i % cache.pages();
            const int64_t block = cache.block_of(b, page);
            if (block < 0 || block >= cache.state.shape[0])
                return refuse("`state_block_table` must hold blocks in [0, {}), got {} at page {} "
                              "of sequence {}",
                              cache.state.shape[0], block, page, b);
        }
        return true;
    }

    /* ---- Sequences ---- */

    __device__ bool ends_are_right() const {
        const int64_t first = read(cu_seqlens, 0, 0),
                      last = read(cu_seqlens, batch.count, batch.rows);
        return (first == 0 && last == batch.rows) ||
               refuse("`cu_seqlens` must run from 0 to the {} tokens, got {} to {}", batch.rows,
                      first, last);
    }

    __device__ bool describe(ow_windowed_sequence &s, int64_t b) const {
        const int64_t row = read(cu_seqlens, b, b * batch.first.length);
        const int64_t next = read(cu_seqlens, b + 1, row + batch.first.length);
        const int64_t given = read(seqused, b, 0), start = read(start_pos, b, 0);
        if (next < row)
            return refuse("`cu_seqlens` must not decrease, got {} after {} at index {}", next, row,
                          b + 1);
        if (row < 0 || next > batch.rows) /* then it decreases elsewhere, or has a wrong end */
            return false;
        const int64_t length = next - row, used = seqused.data ? given : length;
        if (used < 0 || used > length)
            return refuse("`seqused`[{}] must be in [0, {}], got {}", b, length, used);
        if (start < 0 || start > OW_LAST_START_POS)
            return refuse("`start_pos`[{}] must be in [0, 2^62], got {}", b, start);
        s = ow_windowed({row, length, start, start + used}, batch.ratio, batch.overlap);
        if (!cache.state.data)
            return !needs_history || s.history == start ||
                   refuse("with `start_pos`[{}] = {}, a window needs the tokens from {} on, but "
                          "there is no `state_cache`",
                          b, start, s.history);
        return used == 0 || cache.page_of(s.end - 1) < cache.pages() ||
               refuse("sequence {} reaches position {}, but `state_block_table` has only {} pages "
                      "of {}",
                      b, s.end - 1, cache.pages(), cache.block_size.value);
    }

    /* Adds all threads' values to `total`. Gives the sum that lies before this thread's. */
    __device__ static int64_t running_sum(int64_t value, int64_t &total) {
        int64_t *per_warp = ow_shared<shared>().per_warp, sum = ow_warp_prefix_sum(value);
        if (ow_lane() == OW_WARP - 1)
            per_warp[ow_warp()] = sum;
        __syncthreads();
        for (int warp = 0; warp < THREADS / OW_WARP; warp++) {
            sum += warp == ow_warp() ? total : 0;
            total += per_warp[warp];
        }
        return sum - value;
    }

    __device__ bool fill_table() const {
        int64_t emitted = 0;
        bool is_valid = threadIdx.x > 0 || ends_are_right();
        for (int64_t first = 0; first <= batch.count; first += THREADS) {
            const int64_t b = first + threadIdx.x;
            ow_windowed_sequence s = {};
            is_valid = is_valid && (b >= batch.count || describe(s, b));
            if (__syncthreads_or(!is_valid))
                return false;
            s.out_row = batch.is_packed ? running_sum(s.windows, emitted) : b * batch.out_rows_each;
            if (b <= batch.count)
                batch.table[b] = s;
        }
        return true;
    }

    /* ---- Blocks ---- */

    /* Calls visit(b, page, block) for the pages of the positions that `span` gives a sequence. */
    template <typename Span, typename Visit>
    __device__ void for_pages(Span span, Visit visit) const {
        const int sharers = threads_per_sequence;
        for (int64_t b = threadIdx.x / sharers; b < batch.count; b += THREADS / sharers) {
            const chunk positions = span(batch.table[b]);
            if (positions.first == positions.end)
                continue;
            for (int64_t page = cache.page_of(positions.first) + threadIdx.x % sharers,
                         last = cache.page_of(positions.end - 1);
                 page <= last; page += sharers)
                visit(b, page, cache.block_of(b, page));
        }
    }

    /* Linear probing from a Fibonacci hash, until `stops` at an entry. */
    template <typename Stops>
    __device__ claim &probe(claim *claims, int64_t block, Stops stops) const {
        for (uint64_t i = (uint64_t)block * 0x9e3779b97f4a7c15 >> 24;; i++)
            if (claim &entry = claims[i & (claim_count - 1)]; stops(entry))
                return entry;
    }

    __device__ void refuse_sharing(int64_t block, int64_t b) const {
        refuse("`state_block_table` gives block {} to sequence {}, but this call writes that block "
               "and uses it elsewhere too",
               block, b);
    }

    __device__ void claim_written_blocks(claim *claims) const {
        const auto stored = [&](const ow_windowed_sequence &s) {
            return chunk{cache.first_stored(batch, s), s.end};
        };
        for_pages(stored, [&](int64_t b, int64_t, int64_t block) {
            if (cache.is_unallocated(block))
                return;
            const auto key = (unsigned long long)block;
            unsigned long long held;
            claim &entry = probe(claims, block, [&](claim &it) {
                held = atomicCAS(&it.block, claim::FREE, key);
                return held == claim::FREE || held == key;
            });
            if (held == claim::FREE)
                entry.sequence = b;
            else
                refuse_sharing(block, b);
        });
    }

    __device__ void check_read_blocks(claim *claims) const {
        const auto history = [](const ow_windowed_sequence &s) {
            return chunk{s.history, s.start};
        };
        for_pages(history, [&](int64_t b, int64_t page, int64_t block) {
            const claim &entry = probe(claims, block, [&](const claim &it) {
                return it.block == claim::FREE || it.block == (unsigned long long)block;
            });
            if (cache.is_unallocated(block))
                refuse("sequence {} needs its earlier token {}, but `state_block_table` puts that "
                       "in block 0, where a paged cache stores nothing; number the blocks from 1",
                       b, ow_max(page * cache.block_size.value, batch.table[b].history));
            else if (entry.block != claim::FREE && entry.sequence != b)
                refuse_sharing(block, b);
        });
    }
};

} // namespace ow_compress

#endif
