/* CUDA graphs: capture, the calls that spoil a capture, and replay.
 *
 * A process makes one capture at a time. A replay runs the nodes one after another on the stream
 * that launches it, whichever streams they were captured on. */
#include "machine.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>

struct node {
    nanoseconds duration; /* of a run of kernels, if there is no `replay` */
    replay_function *replay;
    void *argument;
};

/* It is never freed, so it serves as its own executable graph. */
struct CUgraph_st {
    size_t count;
    struct node *nodes;
};

static struct {
    cudaGraph_t graph; /* NULL between captures */
    uint64_t id;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool is_invalid;
    uint64_t joined[MAX_STREAMS]; /* the last capture that each stream was in */
} capture;

static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static uint64_t *last_capture_of(const struct stream *stream) {
    return &capture.joined[stream - own_context()->streams];
}

uint64_t capture_of(const struct stream *stream) {
    return capture.graph && *last_capture_of(stream) == capture.id ? capture.id : 0;
}

void join_capture(struct stream *stream, uint64_t id) { *last_capture_of(stream) = id; }

/* ---- What is not allowed meanwhile ---- */

static int invalidate(cudaError_t error) {
    capture.is_invalid = true;
    return remember_error(error);
}

int check_unsafe_call(void) {
    if (!capture.graph || capture.mode == cudaStreamCaptureModeRelaxed ||
        thread_mode == cudaStreamCaptureModeRelaxed)
        return cudaSuccess;
    bool are_both_global =
        capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (are_both_global || pthread_equal(capture.thread, pthread_self()))
        return invalidate(cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

int check_wait_for_stream(struct stream *stream) {
    return capture_of(stream) ? invalidate(cudaErrorStreamCaptureUnsupported) : check_unsafe_call();
}

int check_wait_for_device(void) {
    return capture.graph ? invalidate(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

int check_wait_for_event(uint64_t captured_in) {
    if (!captured_in) return check_unsafe_call();
    if (capture.graph && captured_in == capture.id) return invalidate(cudaErrorCapturedEvent);
    return remember_error(cudaErrorInvalidValue);
}

int check_launch(struct stream *stream) {
    bool is_spoiled = capture_of(stream) && capture.is_invalid;
    return remember_error(is_spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

/* ---- Capture ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    TRACE_CALL(cudaStreamBeginCapture_v10000);
    if (stream_of(stream) == stream_of(NULL))
        return remember_error(cudaErrorStreamCaptureUnsupported);
    if (capture_of(stream_of(stream))) return remember_error(cudaErrorIllegalState);
    if (capture.graph) fail("two captures at once are not simulated");
    capture.mode = mode;
    capture.thread = pthread_self();
    capture.is_invalid = false;
    join_capture(stream_of(stream), ++capture.id);
    capture.graph = calloc(1, sizeof *capture.graph);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!capture_of(stream_of(stream))) return remember_error(cudaErrorIllegalState);
    *graph = capture.is_invalid ? NULL : capture.graph;
    capture.graph = NULL;
    return remember_error(*graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = !capture.graph || !capture_of(stream_of(stream)) ? cudaStreamCaptureStatusNone
              : capture.is_invalid                             ? cudaStreamCaptureStatusInvalidated
                                                               : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = capture.id;
    if (graph) *graph = capture.graph;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

void capture_node(replay_function *replay, void *argument) {
    cudaGraph_t graph = capture.graph;
    if (!(graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *graph->nodes)))
        fail("no memory for a graph");
    graph->nodes[graph->count++] = (struct node){.replay = replay, .argument = argument};
}

/* Kernels that follow one another share a node, so a replay takes little of the launch queue. */
void capture_kernel(nanoseconds duration) {
    cudaGraph_t graph = capture.graph;
    if (!graph->count || graph->nodes[graph->count - 1].replay) capture_node(NULL, NULL);
    graph->nodes[graph->count - 1].duration += duration;
}

/* ---- Replay ---- */

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = graph->count;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    TRACE_CALL(cudaGraphLaunch_v10000, .name = "kernels_of_a_graph");
    cudaGraph_t graph = (cudaGraph_t)executable;
    for (struct node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        if (node->replay)
            node->replay(stream_of(stream), node->argument);
        else
            run_or_capture(stream_of(stream), node->duration);
    }
    return check_launch(stream_of(stream));
}
