// The state of the process: counters, the last error, and whether CUDA has started.
#include "state.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>

Counters counters;

static std::recursive_mutex* mutex = new std::recursive_mutex;
static pid_t started_by;
static thread_local cudaError_t last_error;

// Another thread may hold the lock at a fork, and the child would never get it.
__attribute__((constructor)) static void renew_lock_after_forks() {
    pthread_atfork(nullptr, nullptr, [] { mutex = new std::recursive_mutex; });
}

Lock::Lock() : lock_guard(*mutex) {}

long setting(const char* name, long otherwise) {
    const char* text = getenv(name);
    return text && *text ? atol(text) : otherwise;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t start() {
    if (!started_by) {
        if (setting("NULL_CUDA_OLD_DRIVER", 0)) return fail(cudaErrorInsufficientDriver);
        if (visible_gpus() == 0) return fail(cudaErrorNoDevice);
        started_by = getpid();
        counters.started = 1;
    }
    return is_started() ? cudaSuccess : fail(cudaErrorInitializationError);
}

bool is_started() { return started_by == getpid(); }

extern "C" {

const Counters* null_cuda_counters() { return &counters; }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}
}
