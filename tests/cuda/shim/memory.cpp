#include "shim/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

#include "cuda_runtime_api.h"

namespace {

constexpr size_t ALIGNMENT = 256;
const auto page = (size_t)sysconf(_SC_PAGESIZE);

struct allocation {
    char *pages; /* between two that always fault */
    size_t page_bytes, bytes;
};

std::map<uintptr_t, allocation> allocations;

void protect_all(int access) {
    for (const auto &[start, it] : allocations)
        mprotect(it.pages, it.page_bytes, access);
}

size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

} // namespace

bool shim::is_on_device(const void *start, size_t bytes) {
    auto found = allocations.upper_bound((uintptr_t)start);
    if (found == allocations.begin())
        return false;
    --found;
    return (uintptr_t)start + bytes <= found->first + found->second.bytes;
}

shim::device_at_work::device_at_work() {
    protect_all(PROT_READ | PROT_WRITE);
}

shim::device_at_work::~device_at_work() {
    protect_all(PROT_NONE);
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    const size_t page_bytes = round_up(bytes, page);
    void *all = mmap(nullptr, page_bytes + 2 * page, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (all == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    char *pages = static_cast<char *>(all) + page;
    *memory = pages + page_bytes - round_up(bytes, ALIGNMENT);
    allocations[(uintptr_t)*memory] = {pages, page_bytes, bytes};
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    const auto found = allocations.find((uintptr_t)memory);
    if (found == allocations.end())
        return memory ? cudaErrorInvalidValue : cudaSuccess;
    munmap(found->second.pages - page, found->second.page_bytes + 2 * page);
    allocations.erase(found);
    return cudaSuccess;
}

cudaError_t cudaMallocAsync(void **memory, size_t bytes, cudaStream_t /*stream*/) {
    return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeAsync(void *memory, cudaStream_t /*stream*/) {
    return cudaFree(memory);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned /*flags*/) {
    *memory = malloc(bytes);
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = {
        shim::is_on_device(pointer, 1) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered, 0};
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t /*stream*/) {
    if (!bytes)
        return cudaSuccess;
    if (!shim::is_on_device(memory, bytes))
        return cudaErrorInvalidValue;
    const shim::device_at_work reachable;
    memset(memory, value, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
    if (!bytes)
        return cudaSuccess;
    if (shim::is_on_device(to, bytes) != (kind != cudaMemcpyDeviceToHost) ||
        shim::is_on_device(from, bytes) != (kind != cudaMemcpyHostToDevice))
        return cudaErrorInvalidValue;
    const shim::device_at_work reachable;
    memcpy(to, from, bytes);
    return cudaSuccess;
}
