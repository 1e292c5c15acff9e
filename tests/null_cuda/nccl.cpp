// NCCL. Nothing is sent and no rank waits. Each call is counted, and appended to $NULL_CUDA_NCCL_LOG if that is set,
// so that a test can tell whether the ranks' calls would have paired up. nccl_log.py reads that file.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "state.h"

namespace {

constexpr int UNHANDLED_CUDA_ERROR = 1;
constexpr int NO_PEER = -1;
constexpr size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t

struct UniqueId {
    unsigned long number;
    char unused[120];
};

struct Communicator {
    unsigned long id;
    int size, rank;
    unsigned long splits = 0;
};

int group_depth, batches;

int call(const char* name, size_t count, int type, int peer, Communicator* comm, cudaStream_t stream) {
    Lock lock;
    if (group_depth == 0) batches++;
    if (const char* path = getenv("NULL_CUDA_NCCL_LOG")) {
        FILE* log = fopen(path, "a");
        fprintf(log, "%lx %d %d %d %s %zu %d\n", comm->id, comm->size, comm->rank, batches, name,
                count * TYPE_BYTES[type], peer);
        fclose(log);
    }
    return enqueue(stream, counters.nccl_calls) ? UNHANDLED_CUDA_ERROR : 0;
}

}  // namespace

extern "C" {

// Communicators

int ncclGetUniqueId(UniqueId* id) {
    std::random_device random;
    *id = {std::uniform_int_distribution<unsigned long>()(random)};
    return 0;
}

int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
    *comm = new Communicator{id.number, size, rank};
    return 0;
}

int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank) {
    return ncclCommInitRank(comm, size, id, rank);
}

// torch's key is the rank in the new group. Its size only the other ranks could tell, so the log has 0 for it.
int ncclCommSplit(Communicator* parent, int colour, int key, Communicator** comm) {
    unsigned long id = (parent->id * 31 + ++parent->splits) * 31 + colour;
    *comm = colour < 0 ? nullptr : new Communicator{id, 0, key};
    return 0;
}

int ncclCommCount(Communicator* comm, int* size) {
    *size = comm->size;
    return 0;
}

int ncclCommUserRank(Communicator* comm, int* rank) {
    *rank = comm->rank;
    return 0;
}

int ncclCommGetAsyncError(Communicator*, int* error) {
    *error = 0;
    return 0;
}

// The calls between these two run at once, and share a batch number in the log.

int ncclGroupStart() {
    Lock lock;
    if (group_depth++ == 0) batches++;
    return 0;
}

int ncclGroupEnd() {
    Lock lock;
    group_depth--;
    return 0;
}

// Transfers

int ncclSend(void*, size_t count, int type, int peer, Communicator* comm, cudaStream_t stream) {
    return call("send", count, type, peer, comm, stream);
}

int ncclRecv(void*, size_t count, int type, int peer, Communicator* comm, cudaStream_t stream) {
    return call("recv", count, type, peer, comm, stream);
}

int ncclAllReduce(void*, void*, size_t count, int type, int op, Communicator* comm, cudaStream_t stream) {
    return call("all_reduce", count, type, NO_PEER, comm, stream);
}

int ncclReduceScatter(void*, void*, size_t count, int type, int op, Communicator* comm, cudaStream_t stream) {
    return call("reduce_scatter", count, type, NO_PEER, comm, stream);
}

int ncclAllGather(void*, void*, size_t count, int type, Communicator* comm, cudaStream_t stream) {
    return call("all_gather", count, type, NO_PEER, comm, stream);
}

int ncclAlltoAll(void*, void*, size_t count, int type, Communicator* comm, cudaStream_t stream) {
    return call("all_to_all", count, type, NO_PEER, comm, stream);
}

int ncclReduce(void*, void*, size_t count, int type, int op, int root, Communicator* comm, cudaStream_t stream) {
    return call("reduce", count, type, root, comm, stream);
}

int ncclGather(void*, void*, size_t count, int type, int root, Communicator* comm, cudaStream_t stream) {
    return call("gather", count, type, root, comm, stream);
}

int ncclScatter(void*, void*, size_t count, int type, int root, Communicator* comm, cudaStream_t stream) {
    return call("scatter", count, type, root, comm, stream);
}

int ncclBroadcast(void*, void*, size_t count, int type, int root, Communicator* comm, cudaStream_t stream) {
    return call("broadcast", count, type, root, comm, stream);
}

int ncclBcast(void*, size_t count, int type, int root, Communicator* comm, cudaStream_t stream) {
    return call("broadcast", count, type, root, comm, stream);
}
}
