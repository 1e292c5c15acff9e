// cuBLAS. A handle is the stream that it was given, and a product is one launch there.
// Arguments after the last one that matters are left out, which the C calling convention allows.
#include <cstring>

#include "state.h"

constexpr int EXECUTION_FAILED = 13;
constexpr size_t HEURISTIC_RESULT_BYTES = 96;

static int launch(cudaStream_t stream) { return enqueue(stream) ? EXECUTION_FAILED : 0; }

extern "C" {

int cublasCreate_v2(cudaStream_t** handle) {
    *handle = new cudaStream_t{};
    return 0;
}

int cublasSetStream_v2(cudaStream_t* handle, cudaStream_t stream) {
    *handle = stream;
    return 0;
}

int cublasGetStream_v2(cudaStream_t* handle, cudaStream_t* stream) {
    *stream = *handle;
    return 0;
}

#define LAUNCHES(name) \
    int name(cudaStream_t* handle) { return launch(*handle); }
#define LAUNCHES_IN_EACH_TYPE(name) \
    LAUNCHES(cublasS##name) LAUNCHES(cublasD##name) LAUNCHES(cublasC##name) LAUNCHES(cublasZ##name)

LAUNCHES_IN_EACH_TYPE(gemm_v2)
LAUNCHES_IN_EACH_TYPE(gemmStridedBatched)
LAUNCHES_IN_EACH_TYPE(gemv_v2)
LAUNCHES_IN_EACH_TYPE(trsm_v2)
LAUNCHES_IN_EACH_TYPE(trsmBatched)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)

int cublasLtMatmul(void* handle, void* operation, void* alpha, void* a, void* a_layout, void* b, void* b_layout,
                   void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm, void* workspace,
                   size_t workspace_bytes, cudaStream_t stream) {
    return launch(stream);
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a_layout, void* b_layout, void* c_layout,
                                   void* d_layout, void* preference, int wanted, void* results, int* found) {
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *found = 1;
    return 0;
}
}
