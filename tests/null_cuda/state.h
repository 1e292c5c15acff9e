// A CUDA runtime whose kernels do nothing. Preloaded, it takes the place of the runtime, the driver, cuBLAS, cuDNN,
// NCCL and NVML, so that torch's own host code runs for real. This header has what its files share.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

// What this process has asked of its GPUs. `Counters` in runtime.py describes the fields, in the same order.
struct Counters {
    long started, launches, copies, nccl_calls, syncs, event_waits;
    long graphs, graph_nodes, replays, replayed_nodes;
    long device_bytes, peak_device_bytes, pinned_bytes, peak_pinned_bytes;
};

// A preloaded library's names come before everybody's, so these plain ones must not be exported.
#pragma GCC visibility push(hidden)

extern Counters counters;

// Guards all shared state, since autograd, NCCL's watchdog and the loader call from threads of their own.
struct Lock : std::lock_guard<std::recursive_mutex> {
    Lock();
};

// A number from the environment. It is read at each use, so that a forked process can describe another machine.
long setting(const char* name, long otherwise);

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// Starts CUDA, as nearly every real call does. It fails with an old driver, and in the fork of a started process.
cudaError_t start();
bool is_started();
#define START() \
    if (cudaError_t error = start()) return error

int installed_gpus();
int visible_gpus();
int current_gpu();
size_t gpu_bytes();
void create_context();
bool has_context(int gpu);

// Puts work on a stream. In a capture it becomes a node of the graph, and otherwise it adds one to `counter`.
cudaError_t enqueue(cudaStream_t stream, long& counter = counters.launches);

#pragma GCC visibility pop
