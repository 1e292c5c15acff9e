// Streams, events and graph capture. A capture fails for the reasons that the CUDA programming guide gives:
// the host waits, a stream waits for work outside the capture, or a stream that joined it never joins back.
#include <algorithm>
#include <map>
#include <memory>

#include "state.h"

namespace {

// How many pieces of each stream's captured work are known to be done.
using Progress = std::map<cudaStream_t, long>;

struct Capture {
    unsigned long long id;
    cudaStream_t origin;
    std::map<cudaStream_t, Progress> streams;  // those that take part, and what each has waited for
    long nodes = 0;
    bool spoiled = false, ended = false;
};

struct Event {
    bool recorded = false;
    std::shared_ptr<Capture> capture;  // the one that it was last recorded in
    Progress progress;
};

struct Graph {
    long nodes;
};

auto& captures = *new std::map<cudaStream_t, std::shared_ptr<Capture>>;

std::shared_ptr<Capture> capture_on(cudaStream_t stream) {
    auto found = captures.find(stream);
    return found == captures.end() ? nullptr : found->second;
}

cudaError_t spoil(Capture& capture, cudaError_t error) {
    capture.spoiled = true;
    return fail(error);
}

bool all_joined(Capture& capture) {
    Progress& awaited = capture.streams[capture.origin];
    return std::ranges::all_of(capture.streams, [&](auto& entry) {
        auto& [stream, progress] = entry;
        return awaited[stream] >= progress[stream];
    });
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

}  // namespace

cudaError_t enqueue(cudaStream_t stream, long& counter) {
    Lock lock;
    START();
    create_context();
    if (auto capture = capture_on(stream)) {
        if (capture->spoiled) return fail(cudaErrorStreamCaptureInvalidated);
        capture->nodes++;
        capture->streams[stream][stream]++;
    } else {
        counter++;
    }
    return cudaSuccess;
}

extern "C" {

// Streams

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
    *stream = reinterpret_cast<cudaStream_t>(new long);  // only its address matters
    return start();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    Lock lock;
    auto capture = capture_on(stream);
    return capture ? spoil(*capture, cudaErrorStreamCaptureUnsupported) : start();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock;
    if (cudaError_t error = cudaStreamQuery(stream)) return error;
    counters.syncs++;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Lock lock;
    for (auto& [stream, capture] : captures) capture->spoiled = true;
    return captures.empty() ? cudaStreamSynchronize(nullptr) : fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
    if (Lock lock; capture_on(stream)) return enqueue(stream);
    function(argument);
    return cudaSuccess;
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* event) {
    *event = reinterpret_cast<cudaEvent_t>(new Event);
    return start();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete &event_of(event);
    return start();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock;
    auto capture = capture_on(stream);
    event_of(event) = {true, capture, capture ? capture->streams[stream] : Progress{}};
    return start();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, flags & cudaEventRecordExternal ? nullptr : stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Lock lock;
    auto capture = event_of(event).capture;
    return capture ? spoil(*capture, cudaErrorCapturedEvent) : start();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Lock lock;
    counters.event_waits++;
    return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 1;  // not 0, which a caller would divide by
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
    Lock lock;
    Event& event = event_of(handle);
    if (!event.recorded || flags & cudaEventWaitExternal) return cudaSuccess;
    auto ours = capture_on(stream);
    if (!event.capture || event.capture->ended) {
        return ours ? spoil(*ours, cudaErrorStreamCaptureIsolation) : cudaSuccess;
    }
    if (!stream) return spoil(*event.capture, cudaErrorStreamCaptureImplicit);
    if (ours && ours != event.capture) return spoil(*ours, cudaErrorStreamCaptureMerge);
    captures[stream] = event.capture;
    Progress& awaited = event.capture->streams[stream];
    for (auto [other, done] : event.progress) awaited[other] = std::max(awaited[other], done);
    return cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    Lock lock;
    static unsigned long long last_id;
    if (!stream) return fail(cudaErrorStreamCaptureUnsupported);
    if (capture_on(stream)) return fail(cudaErrorIllegalState);
    captures[stream] = std::make_shared<Capture>(++last_id, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    Lock lock;
    *graph = nullptr;
    auto capture = capture_on(stream);
    if (!capture) return fail(cudaErrorIllegalState);
    if (stream != capture->origin) return spoil(*capture, cudaErrorStreamCaptureUnmatched);
    capture->ended = true;
    std::erase_if(captures, [&](auto& entry) { return entry.second == capture; });
    if (capture->spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    if (!all_joined(*capture)) return fail(cudaErrorStreamCaptureUnjoined);
    *graph = reinterpret_cast<cudaGraph_t>(new Graph{capture->nodes});
    counters.graphs++;
    counters.graph_nodes += capture->nodes;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    Lock lock;
    *status = cudaStreamCaptureStatusNone;
    if (auto capture = capture_on(stream)) {
        *status = capture->spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    }
    return start();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* dependency_count) {
    Lock lock;
    auto capture = capture_on(stream);
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture ? reinterpret_cast<cudaGraph_t>(&capture->nodes) : nullptr;  // laid out as a Graph
    if (dependencies) *dependencies = nullptr;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = reinterpret_cast<Graph*>(graph)->nodes;
    return cudaSuccess;
}

// The executable graph is the graph itself, which is why neither is ever freed.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    *executable = reinterpret_cast<cudaGraphExec_t>(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Lock lock;
    counters.replayed_nodes += reinterpret_cast<Graph*>(executable)->nodes;
    return enqueue(stream, counters.replays);
}
}
