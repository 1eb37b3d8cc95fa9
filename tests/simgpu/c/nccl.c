/* NCCL. A call starts when its stream reaches it, and ends a transfer time after the last rank's.
 *
 * No data passes between ranks. Each acts as if the others had sent what it did itself, which is
 * enough for DDP's check of its parameters and for its agreeing on buckets. Like the real NCCL, it
 * puts an NVTX range around each launch.
 */
#include "machine.h"

/* nccl.h includes these two needlessly, and they would need the nvidia-cuda-cccl wheel. */
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__

#include <nccl.h>
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LATENCY 20000 /* ns */

struct ncclComm {
    int number, first_channel, rank, size, splits;
    double bytes_per_ns;
    uint64_t rounds[CHANNELS_PER_COMMUNICATOR];
    int last_call; /* a marker */
};

struct group {
    int depth, count;
    struct call {
        ncclComm_t communicator;
        struct stream *stream;
        struct operation operation;
    } calls[MAX_GROUP];
};

static __thread struct group group; /* the calls since ncclGroupStart */

/* ---- Communicators ---- */

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t communicator) { return "not simulated"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    int number = the_machine()->communicator_count++;
    if (number >= MAX_COMMUNICATORS) fail("too many communicators");
    *id = (ncclUniqueId){{number}};
    return ncclSuccess;
}

/* Like the real one, it returns once every rank has called it. */
ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    int number = id.internal[0];
    if (size > MAX_RANKS || (size > 1 && !getenv("SIMGPU_FILE")))
        fail("ranks need one SIMGPU_FILE, and there can be only a few");
    if (!(*made = malloc(sizeof **made))) return ncclSystemError;
    **made = (struct ncclComm){
        .number = number,
        .first_channel = number * CHANNELS_PER_COMMUNICATOR,
        .rank = rank,
        .size = size,
        .bytes_per_ns = setting("SIMGPU_LINK_GB_PER_S", 10),
    };
    struct machine *machine = the_machine();
    for (int channel = 0; channel < CHANNELS_PER_COMMUNICATOR; channel++)
        machine->channels[(*made)->first_channel + channel].size = channel == 0 ? size : 2;
    machine->ranks_joined[number]++;
    while (machine->ranks_joined[number] < size) usleep(1000);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return ncclCommInitRank(made, size, id, rank);
}

/* Each rank offers a number for the new communicator, and the first of each colour's is taken. */
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *made,
                           ncclConfig_t *config) {
    if (parent->splits == MAX_SPLITS) fail("too many splits of a communicator");
    struct split *split = &the_machine()->splits[parent->number][parent->splits++];
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    split->ranks[parent->rank] = (struct split_choice){color, key, id.internal[0]};
    split->ranks_joined++;
    while (split->ranks_joined < parent->size) usleep(1000);
    *made = NULL;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    int size = 0, rank = 0;
    for (int other = 0; other < parent->size; other++) {
        struct split_choice choice = split->ranks[other];
        if (choice.color != color) continue;
        if (!size++) id.internal[0] = choice.number;
        rank += choice.key < key || (choice.key == key && other < parent->rank);
    }
    return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int *size) {
    *size = communicator->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int *rank) {
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
    *error = ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
    spin_for_marker(communicator->last_call);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) { return ncclCommFinalize(communicator); }

/* Channel 0 is all ranks. In each of the others, member 0 sends and member 1 receives. */
static int pair_channel(int sender, int receiver) { return 1 + sender * MAX_RANKS + receiver; }

/* This rank stops waiting for those that have not come. */
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    struct machine *machine = the_machine();
    struct channel *channels = &machine->channels[communicator->first_channel];
    int rank = communicator->rank;
    lock(machine);
    channels[0].members[rank].aborted_at = now();
    for (int peer = 0; peer < communicator->size; peer++) {
        channels[pair_channel(rank, peer)].members[0].aborted_at = now();
        channels[pair_channel(peer, rank)].members[1].aborted_at = now();
    }
    settle_everything();
    unlock(machine);
    return ncclSuccess;
}

/* ---- Groups ---- */

ncclResult_t ncclGroupStart(void) {
    group.depth++;
    return ncclSuccess;
}

/* A group enters all its calls before it waits in any, or a ring of sends would never end.
 * It also follows the communicator's earlier calls, whichever streams those were on. */
static void launch(struct group *calls) {
    struct call *end = calls->calls + calls->count;
    for (struct call *call = calls->calls; call < end; call++) {
        ncclComm_t communicator = call->communicator;
        follow_marker(call->stream, &communicator->last_call);
        call->operation.kind = ARRIVE;
        call->operation.round =
            communicator->rounds[call->operation.channel - communicator->first_channel]++;
        enqueue(call->stream, call->operation);
    }
    for (struct call *call = calls->calls; call < end; call++) {
        TRACE_CALL(cudaLaunchKernelExC_v11060, .name = "ncclDevKernel_Generic");
        call->operation.kind = EXCHANGE;
        enqueue(call->stream, call->operation);
        record_marker(call->stream, &call->communicator->last_call);
    }
}

static void replay(struct stream *stream, void *argument) {
    struct group *calls = argument;
    for (int index = 0; index < calls->count; index++) calls->calls[index].stream = stream;
    launch(calls);
}

ncclResult_t ncclGroupEnd(void) {
    if (--group.depth > 0 || !group.count) return ncclSuccess;
    if (capture_of(group.calls[0].stream))
        capture_node(replay, memcpy(malloc(sizeof group), &group, sizeof group));
    else
        launch(&group);
    group.count = 0;
    return ncclSuccess;
}

static ncclResult_t add_call(const char *name, ncclComm_t communicator, cudaStream_t stream,
                             int channel, int member, double bytes_on_link) {
    static nvtxDomainHandle_t domain;
    if (!domain) domain = nvtxDomainCreateA("NCCL");
    if (group.count == MAX_GROUP) fail("too many calls in one NCCL group");
    nvtxDomainRangePushEx(domain, &(nvtxEventAttributes_t){.version = NVTX_VERSION,
                                                           .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                                           .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                                           .message.ascii = name});
    ncclGroupStart();
    struct operation operation = {
        .channel = communicator->first_channel + channel,
        .member = member,
        .duration = LATENCY + bytes_on_link / communicator->bytes_per_ns,
    };
    group.calls[group.count++] = (struct call){communicator, stream_of(stream), operation};
    ncclGroupEnd();
    nvtxDomainRangePop(domain);
    return ncclSuccess;
}

/* ---- Collectives. Their transfer times are those of a ring. ---- */

static size_t bytes_in(size_t count, ncclDataType_t type) {
    switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
        return 8 * count;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
        return 4 * count;
    case ncclFloat16:
    case ncclBfloat16:
        return 2 * count;
    default:
        return count;
    }
}

static ncclResult_t collective(const char *name, ncclComm_t communicator, cudaStream_t stream,
                               double bytes_on_link) {
    return add_call(name, communicator, stream, 0, communicator->rank, bytes_on_link);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    size_t bytes = bytes_in(count, type), size = communicator->size;
    copy_if_small(output, input, bytes);
    return collective(__func__, communicator, stream, 2.0 * bytes * (size - 1) / size);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
    size_t bytes = bytes_in(count, type);
    for (int rank = 0; rank < communicator->size; rank++)
        copy_if_small((char *)output + rank * bytes, input, bytes);
    return collective(__func__, communicator, stream, bytes * (communicator->size - 1));
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator,
                               cudaStream_t stream) {
    return collective(__func__, communicator, stream,
                      bytes_in(count, type) * (communicator->size - 1));
}

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
    return collective(__func__, communicator, stream,
                      bytes_in(count, type) * (communicator->size - 1));
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t communicator,
                        cudaStream_t stream) {
    return collective(__func__, communicator, stream, bytes_in(count, type));
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
    return collective(__func__, communicator, stream, bytes_in(count, type));
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root,
                       ncclComm_t communicator, cudaStream_t stream) {
    return collective(__func__, communicator, stream, bytes_in(count, type));
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    int channel = pair_channel(communicator->rank, peer);
    return add_call(__func__, communicator, stream, channel, 0, bytes_in(count, type));
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    int channel = pair_channel(peer, communicator->rank);
    return add_call(__func__, communicator, stream, channel, 1, bytes_in(count, type));
}
