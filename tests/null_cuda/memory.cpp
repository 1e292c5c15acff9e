// Memory. A GPU's is address space that nobody may touch, so a large model costs no RAM, and reads as zeros.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "state.h"

namespace {

struct Block {
    size_t bytes;
    cudaMemoryType type;
    int gpu;
};

// These are never destroyed, because torch still frees memory while the process exits.
auto& blocks = *new std::map<const char*, Block>;
auto& used_on = *new std::map<int, size_t>;

const Block* block_around(const void* pointer) {
    auto next = blocks.upper_bound(static_cast<const char*>(pointer));
    if (next == blocks.begin()) return nullptr;
    auto& [first, block] = *--next;
    return pointer < first + block.bytes ? &block : nullptr;
}

void count(const Block& block, long sign) {
    long change = sign * block.bytes;
    if (block.type == cudaMemoryTypeDevice) {
        used_on[block.gpu] += change;
        counters.device_bytes += change;
    } else {
        counters.pinned_bytes += change;
    }
    counters.peak_device_bytes = std::max(counters.peak_device_bytes, counters.device_bytes);
    counters.peak_pinned_bytes = std::max(counters.peak_pinned_bytes, counters.pinned_bytes);
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
    Lock lock;
    START();
    create_context();
    *pointer = nullptr;
    if (bytes == 0) return cudaSuccess;
    bool on_gpu = type == cudaMemoryTypeDevice;
    if (on_gpu && used_on[current_gpu()] + bytes > gpu_bytes()) return fail(cudaErrorMemoryAllocation);
    int access = on_gpu ? PROT_NONE : PROT_READ | PROT_WRITE;
    void* first = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (first == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    madvise(first, bytes, MADV_DONTFORK);  // as the real driver does, so a forked worker cannot read pinned memory
    count(blocks[static_cast<char*>(first)] = {bytes, type, current_gpu()}, +1);
    *pointer = first;
    return cudaSuccess;
}

cudaError_t release(void* pointer) {
    Lock lock;
    START();
    if (!pointer) return cudaSuccess;
    auto found = blocks.extract(static_cast<char*>(pointer));
    if (!found) return fail(cudaErrorInvalidValue);
    munmap(pointer, found.mapped().bytes);
    count(found.mapped(), -1);
    return cudaSuccess;
}

// What a copy from a GPU leaves on the host.
void fill_with_zeros(void* target, size_t bytes) {
    const Block* block = block_around(target);
    if (block && block->type == cudaMemoryTypeDevice) return;
    // Pages that are handed back read as zeros, so a large checkpoint's pinned buffer costs no RAM either.
    size_t page = 4096, dropped = block && bytes >= 1 << 20 ? bytes / page * page : 0;
    if (dropped && madvise(target, dropped, MADV_DONTNEED) != 0) dropped = 0;
    memset(static_cast<char*>(target) + dropped, 0, bytes - dropped);
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    Lock lock;
    *total = gpu_bytes();
    *free = *total - used_on[current_gpu()];
    return start();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    Lock lock;
    const Block* block = block_around(pointer);
    *attributes = {};
    attributes->type = block ? block->type : cudaMemoryTypeUnregistered;
    attributes->device = block ? block->gpu : cudaInvalidDeviceId;
    return start();
}

cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    Lock lock;
    fill_with_zeros(target, bytes);
    return enqueue(stream, counters.copies);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(target, source, bytes, kind, nullptr);
    return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t stream) {
    return enqueue(stream, counters.copies);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return enqueue(stream); }
cudaError_t cudaMemset(void*, int, size_t) { return enqueue(nullptr); }
}
