/* A grid's threads as fibers on one thread of the host.
 *
 * Blocks run one after another. Within a block, a warp runs as far as it can before another gets a
 * turn, and so does a lane within its warp. So a missing barrier gives a stale value in one of the
 * orders that shim_set_order chooses, and a barrier that some thread never reaches is reported. */
#ifndef OW_SHIM_THREADS_H
#define OW_SHIM_THREADS_H

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>

struct dim3 {
    unsigned x;
    dim3(unsigned count = 1) : x(count) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr int WARP = 32, MOST_THREADS = 1024, MOST_SHARED_BYTES = 227 << 10;

/* Ends the process, naming the block and the thread. */
[[noreturn]] void fault(const char *what);

/* Runs `thread` for each thread of each block. Shared memory starts poisoned in each block, and
 * ends at a page that faults. So do the `forbidden` pages meanwhile. */
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()> &thread, std::span<char> forbidden);

/* Waits for all threads of the block that have not returned. Gives how many came with `vote`. */
int barrier(bool vote);

/* Lets other threads of the block run until `is_ready`, which must change nothing. */
void wait_until(const std::function<bool()> &is_ready);

/* Waits for the lanes in `mask`, and copies each one's `bytes` at `mine` to its place in `all`. */
void gather_bytes(unsigned mask, const void *mine, size_t bytes, void *all);

/* What every warp-wide instruction is made of. Lanes outside `mask` give poison. */
template <typename T> std::array<T, WARP> gather(unsigned mask, const T &mine) {
    std::array<T, WARP> all;
    gather_bytes(mask, &mine, sizeof mine, all.data());
    return all;
}

inline int lane() {
    return (int)threadIdx.x % WARP;
}

} // namespace shim

#endif
