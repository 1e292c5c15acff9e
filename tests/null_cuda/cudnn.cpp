// cuDNN's convolutions, batch normalisation and attention. Its heuristics offer one engine, which needs no workspace.
// As in cublas.cpp, a handle is its stream, and trailing arguments are left out.
#include "state.h"

// From cudnn_graph.h, whose declarations would clash with the shortened ones here.
constexpr int NOT_SUPPORTED = 3000;
constexpr int EXECUTION_FAILED = 5000;
constexpr int TYPE_INT64 = 3;
constexpr int TYPE_INT32 = 23;
constexpr int ATTR_ENGINEHEUR_RESULTS = 202;
constexpr int ATTR_ENGINECFG_ENGINE = 300;
constexpr int ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT = 802;

static int needs_nothing(size_t* bytes) {
    *bytes = 0;
    return 0;
}

extern "C" {

int cudnnCreate(cudaStream_t** handle) {
    *handle = new cudaStream_t{};
    return 0;
}

int cudnnSetStream(cudaStream_t* handle, cudaStream_t stream) {
    *handle = stream;
    return 0;
}

int cudnnGetStream(cudaStream_t* handle, cudaStream_t* stream) {
    *stream = *handle;
    return 0;
}

int cudnnBackendCreateDescriptor(int type, long** descriptor) {
    *descriptor = new long;
    return 0;
}

int cudnnBackendDestroyDescriptor(long* descriptor) {
    delete descriptor;
    return 0;
}

// A list of engines has one entry, any other list has none, and every number but the count of engines is 0.
int cudnnBackendGetAttribute(void* descriptor, int attribute, int type, long wanted, long* count, void* values) {
    bool is_number = type == TYPE_INT64 || type == TYPE_INT32;
    if (count) *count = is_number || attribute == ATTR_ENGINEHEUR_RESULTS || attribute == ATTR_ENGINECFG_ENGINE;
    if (!wanted || !values) return 0;
    if (type == TYPE_INT64) *static_cast<long*>(values) = attribute == ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    if (type == TYPE_INT32) *static_cast<int*>(values) = 0;
    return 0;
}

#define LAUNCHES(name) \
    int name(cudaStream_t* handle) { return enqueue(*handle) ? EXECUTION_FAILED : 0; }

LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnSpatialTfGridGeneratorForward)
LAUNCHES(cudnnSpatialTfGridGeneratorBackward)
LAUNCHES(cudnnSpatialTfSamplerForward)
LAUNCHES(cudnnSpatialTfSamplerBackward)

// The CTC loss is not imitated. It gets an error, where the real library would crash.
int cudnnCreateCTCLossDescriptor() { return NOT_SUPPORTED; }

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void* handle, int mode, int operations, void* x, void* z,
                                                             void* y, void* scale, void* activation, size_t* bytes) {
    return needs_nothing(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void* handle, int mode, int operations, void* x, void* y,
                                                      void* dy, void* dz, void* dx, void* scale, void* activation,
                                                      size_t* bytes) {
    return needs_nothing(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void* handle, int mode, int operations, void* activation,
                                                         void* x, size_t* bytes) {
    return needs_nothing(bytes);
}
}
