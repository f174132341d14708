/* Its checked longjmp refuses to change stacks. */
#undef _FORTIFY_SOURCE

#include "shim/threads.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime_api.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

/* A multiple of any machine's page size. */
constexpr size_t PAGE = 64 << 10;
alignas(PAGE) char ow_shared_memory[(shim::MOST_SHARED_BYTES / PAGE + 2) * PAGE];

namespace shim {
namespace {

constexpr size_t STACK_BYTES = 256 << 10, MOST_GATHERED_BYTES = 1024;
constexpr char POISON = -1;

struct fiber {
    enum { RUNNABLE, IN_GATHER, AT_BARRIER, WAITING, DONE } state;
    bool has_stack;
    jmp_buf resume;
    /* What it waits for. */
    unsigned mask;
    const void *mine;
    void *all;
    size_t bytes;
    const std::function<bool()> *is_ready;
};

fiber fibers[MOST_THREADS];
jmp_buf scheduler;
const std::function<void()> *kernel;
int votes, votes_at_last_barrier;
unsigned order;
std::minstd_rand shuffler;

/* ---- Fibers. swapcontext would make a system call at each switch. ---- */

void pause(decltype(fiber::state) state) {
    fiber &me = fibers[threadIdx.x];
    me.state = state;
    if (!_setjmp(me.resume))
        _longjmp(scheduler, 1);
}

void serve_blocks() {
    for (;;) {
        (*kernel)();
        pause(fiber::DONE);
    }
}

void resume(unsigned thread) {
    threadIdx = thread;
    if (_setjmp(scheduler))
        return;
    fiber &it = fibers[threadIdx.x];
    if (it.has_stack)
        _longjmp(it.resume, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (context.uc_stack.ss_sp == MAP_FAILED)
        fault("no memory for a stack");
    makecontext(&context, serve_blocks, 0);
    it.has_stack = true;
    setcontext(&context);
}

/* ---- Scheduling ---- */

std::vector<unsigned> in_order(unsigned count) {
    std::vector<unsigned> items(count);
    std::iota(items.begin(), items.end(), 0);
    if (order == 1)
        std::reverse(items.begin(), items.end());
    else if (order > 1)
        std::shuffle(items.begin(), items.end(), shuffler);
    return items;
}

/* Completes the gather of `first` if all lanes that it names have come or returned. */
bool complete_gather(fiber *warp, unsigned lanes, const fiber &first) {
    static char values[WARP * MOST_GATHERED_BYTES];
    const unsigned mask = first.mask;
    const size_t bytes = first.bytes;
    const auto takes_part = [&](unsigned i) {
        return mask >> i & 1 && warp[i].state != fiber::DONE;
    };
    for (unsigned i = 0; i < lanes; i++)
        if (takes_part(i) &&
            (warp[i].state != fiber::IN_GATHER || warp[i].mask != mask || warp[i].bytes != bytes))
            return false;
    memset(values, POISON, WARP * bytes);
    for (unsigned i = 0; i < lanes; i++)
        if (takes_part(i))
            memcpy(values + i * bytes, warp[i].mine, bytes);
    for (unsigned i = 0; i < lanes; i++)
        if (takes_part(i)) {
            memcpy(warp[i].all, values, WARP * bytes);
            warp[i].state = fiber::RUNNABLE;
        }
    return true;
}

/* Until each lane has returned or needs another warp. False if none could move. */
bool run_warp(unsigned first, const std::vector<unsigned> &lane_order) {
    fiber *warp = fibers + first;
    const unsigned lanes = std::min<unsigned>(WARP, blockDim.x - first);
    for (bool has_moved = false;; has_moved = true) {
        bool moves = false;
        for (const unsigned lane : lane_order) {
            if (lane >= lanes)
                continue;
            const fiber &it = warp[lane];
            threadIdx = first + lane;
            if (it.state == fiber::RUNNABLE || (it.state == fiber::WAITING && (*it.is_ready)())) {
                resume(first + lane);
                moves = true;
            }
        }
        for (unsigned lane = 0; lane < lanes; lane++)
            if (warp[lane].state == fiber::IN_GATHER)
                moves |= complete_gather(warp, lanes, warp[lane]);
        if (!moves)
            return has_moved;
    }
}

void run_block() {
    fiber *const end = fibers + blockDim.x;
    const auto count = [&](auto state) {
        return std::count_if(fibers, end, [&](const fiber &it) { return it.state == state; });
    };
    const auto warp_order = in_order((blockDim.x + WARP - 1) / WARP), lane_order = in_order(WARP);
    std::for_each(fibers, end, [](fiber &it) { it.state = fiber::RUNNABLE; });
    while (count(fiber::DONE) < blockDim.x) {
        bool has_moved = false;
        for (const unsigned warp : warp_order)
            has_moved |= run_warp(warp * WARP, lane_order);
        if (count(fiber::AT_BARRIER) + count(fiber::DONE) == blockDim.x) {
            votes_at_last_barrier = votes;
            votes = 0;
            for (fiber *it = fibers; it < end; it++)
                it->state = it->state == fiber::DONE ? fiber::DONE : fiber::RUNNABLE;
        } else if (!has_moved) {
            fault("deadlock: threads wait at different barriers or warp instructions");
        }
    }
}

} // namespace

void fault(const char *what) {
    fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, what);
    abort();
}

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()> &thread, std::span<char> forbidden) {
    const auto page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t usable = (shared_bytes + page - 1) / page * page;
    char *const guard = ow_shared_memory + usable;
    gridDim = blocks;
    blockDim = threads;
    kernel = &thread;
    mprotect(guard, sizeof ow_shared_memory - usable, PROT_NONE);
    mprotect(forbidden.data(), forbidden.size(), PROT_NONE);
    for (const unsigned block : in_order(blocks)) {
        blockIdx = block;
        memset(ow_shared_memory, POISON, usable);
        run_block();
        if (std::any_of(ow_shared_memory + shared_bytes, guard, [](char c) { return c != POISON; }))
            fault("a write past the end of shared memory");
    }
    mprotect(guard, sizeof ow_shared_memory - usable, PROT_READ | PROT_WRITE);
    mprotect(forbidden.data(), forbidden.size(), PROT_READ | PROT_WRITE);
}

int barrier(bool vote) {
    votes += vote;
    pause(fiber::AT_BARRIER);
    return votes_at_last_barrier;
}

void wait_until(const std::function<bool()> &is_ready) {
    fibers[threadIdx.x].is_ready = &is_ready;
    if (!is_ready())
        pause(fiber::WAITING);
}

void gather_bytes(unsigned mask, const void *mine, size_t bytes, void *all) {
    if (!(mask >> lane() & 1) || bytes > MOST_GATHERED_BYTES)
        fault("a warp instruction whose mask lacks the calling lane, or on too large a value");
    fiber &me = fibers[threadIdx.x];
    me.mask = mask;
    me.mine = mine;
    me.bytes = bytes;
    me.all = all;
    pause(fiber::IN_GATHER);
}

} // namespace shim

void shim_set_order(unsigned order) {
    shim::order = order;
    shim::shuffler.seed(order);
}
