// The GPUs: how many there are, what they are, and which one a thread uses.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "state.h"

static thread_local int current;
static std::atomic<unsigned long> contexts;  // a bit for each GPU

// The machine's own numbers of the GPUs that this process sees.
static std::vector<int> visible() {
    std::vector<int> gpus;
    if (const char* chosen = getenv("CUDA_VISIBLE_DEVICES")) {
        std::istringstream list(chosen);
        for (int gpu; list >> gpu && gpu >= 0 && gpu < installed_gpus(); list.ignore()) gpus.push_back(gpu);
    } else {
        for (int gpu = 0; gpu < installed_gpus(); gpu++) gpus.push_back(gpu);
    }
    return gpus;
}

int installed_gpus() { return setting("NULL_CUDA_GPUS", 1); }
int visible_gpus() { return visible().size(); }
int current_gpu() { return current; }
size_t gpu_bytes() { return size_t(setting("NULL_CUDA_MEMORY_MB", 80000)) << 20; }
void create_context() { contexts |= 1ul << current; }
bool has_context(int gpu) { return contexts >> gpu & 1; }

// An H100's figures. The odd GPU has an A100's name, architecture and number of multiprocessors.
static cudaDeviceProp properties_of(int gpu) {
    int number = visible().at(gpu);
    bool odd = number == setting("NULL_CUDA_ODD_GPU", -1);
    cudaDeviceProp p{};
    strcpy(p.name, odd ? "Null A100" : "Null H100");
    p.uuid.bytes[15] = p.pciBusID = number + 1;
    p.major = odd ? 8 : 9;
    p.multiProcessorCount = odd ? 108 : 132;
    p.totalGlobalMem = gpu_bytes();
    p.l2CacheSize = 50 << 20;
    p.memoryBusWidth = 5120;
    p.warpSize = 32;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
    p.maxThreadsDim[2] = 64;
    p.maxGridSize[0] = 2147483647;
    p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.maxThreadsPerMultiProcessor = 2048;
    p.maxBlocksPerMultiProcessor = 32;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.sharedMemPerBlock = 49152;
    p.sharedMemPerBlockOptin = 232448;
    p.sharedMemPerMultiprocessor = 233472;
    return p;
}

static int attribute_of(const cudaDeviceProp& p, cudaDeviceAttr attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return p.major;
        case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
        case cudaDevAttrWarpSize: return p.warpSize;
        case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
        case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
        case cudaDevAttrMaxGridDimY: return p.maxGridSize[1];
        case cudaDevAttrMaxGridDimZ: return p.maxGridSize[2];
        case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
        case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
        case cudaDevAttrClockRate: return 1980000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        default: return 0;
    }
}

static cudaError_t check_gpu(int gpu) {
    START();
    return gpu >= 0 && gpu < visible_gpus() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
    cudaError_t error = start();
    *count = error ? 0 : visible_gpus();
    return error;
}

cudaError_t cudaGetDevice(int* gpu) {
    *gpu = current;
    return start();
}

cudaError_t cudaSetDevice(int gpu) {
    if (cudaError_t error = check_gpu(gpu)) return error;
    current = gpu;
    create_context();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
    if (cudaError_t error = check_gpu(gpu)) return error;
    *properties = properties_of(gpu);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
    if (cudaError_t error = check_gpu(gpu)) return error;
    *value = attribute_of(properties_of(gpu), attribute);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int gpu) {
    if (cudaError_t error = check_gpu(gpu)) return error;
    snprintf(text, length, "0000:%02x:00.0", properties_of(gpu).pciBusID);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = 0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = setting("NULL_CUDA_OLD_DRIVER", 0) ? 12040 : 13000;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

// NVML neither starts CUDA nor minds an old driver, and it lists the GPUs that CUDA_VISIBLE_DEVICES hides too.
int nvmlDeviceGetCount_v2(unsigned* count) {
    *count = installed_gpus();
    return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

int nvmlSystemGetDriverVersion(char* text, unsigned length) {
    snprintf(text, length, setting("NULL_CUDA_OLD_DRIVER", 0) ? "550.54.15" : "580.65.06");
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
    *count = 0;
    return 0;
}
}
