// The driver's own interface, through which torch and Triton load and launch the kernels that they compile at run time.
#include <cuda.h>
#include <dlfcn.h>

#include "state.h"

// For the errors that occur here, the driver's numbers are the runtime's.
static CUresult result(cudaError_t error) { return CUresult(error); }
static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
    // torch looks up dozens at once and insists on each, though it calls few of them.
    void* ours = dlsym(RTLD_DEFAULT, name);
    *function = ours ? ours : reinterpret_cast<void*>(unsupported);
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuInit(unsigned) { return result(start()); }
CUresult cuDriverGetVersion(int* version) { return result(cudaDriverGetVersion(version)); }

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "an error of the null CUDA runtime";
    return CUDA_SUCCESS;
}

// Unlike the runtime's call, this one does not start CUDA. So it tells whether anything else has.
CUresult cuDeviceGetCount(int* count) {
    *count = visible_gpus();
    return is_started() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int gpu) {
    *device = gpu;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice gpu) {
    return result(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), gpu));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* active) {
    *flags = 0;
    *active = has_context(gpu);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = reinterpret_cast<CUcontext>(8);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* gpu) { return result(cudaGetDevice(gpu)); }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return unsupported();
    *static_cast<CUdeviceptr*>(value) = pointer;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
    return result(enqueue(stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction, void**, void**) {
    return result(enqueue(launch->hStream));
}

// The real NVRTC compiles some of torch's kernels, and does without this private interface if it is refused.
CUresult cuGetExportTable(const void**, const CUuuid*) { return unsupported(); }
}
