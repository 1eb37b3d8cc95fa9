/* The CUDA runtime's streams and events. */
#include "machine.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>

/* ---- Streams ---- */

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    use_current_device();
    *stream = (cudaStream_t)new_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    cudaError_t error = check_wait_for_stream(stream_of(stream));
    if (error) return error;
    return is_finished(stream_of(stream)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    TRACE_CALL(cudaStreamSynchronize_v3020);
    cudaError_t error = check_wait_for_stream(stream_of(stream));
    if (!error) spin_for_stream(stream_of(stream));
    return error;
}

cudaError_t cudaDeviceSynchronize(void) {
    TRACE_CALL(cudaDeviceSynchronize_v3020);
    use_current_device();
    cudaError_t error = check_wait_for_device();
    if (!error) spin_for_device();
    return error;
}

/* ---- Events ---- */

struct CUevent_st {
    int marker; /* of its latest recording */
    unsigned flags;
    uint64_t captured_in; /* the capture that held that recording, or 0 */
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    use_current_device();
    if (!(*event = calloc(1, sizeof **event))) return cudaErrorMemoryAllocation;
    (*event)->flags = flags;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    drop_marker(&event->marker);
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->captured_in = capture_of(stream_of(stream));
    if (!event->captured_in) record_marker(stream_of(stream), &event->marker);
    return check_launch(stream_of(stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

static bool has_happened(cudaEvent_t event) { return marker_time(event->marker) <= now(); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
    cudaError_t error = check_wait_for_event(event->captured_in);
    if (error) return error;
    return has_happened(event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    TRACE_CALL(cudaEventSynchronize_v3020);
    cudaError_t error = check_wait_for_event(event->captured_in);
    if (!error) spin_for_marker(event->marker);
    return error;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
    cudaError_t error = check_wait_for_event(first->captured_in ?: last->captured_in);
    if (error) return error;
    if (!first->marker || !last->marker || (first->flags | last->flags) & cudaEventDisableTiming)
        return remember_error(cudaErrorInvalidResourceHandle);
    if (!has_happened(first) || !has_happened(last)) return cudaErrorNotReady;
    *milliseconds = (marker_time(last->marker) - marker_time(first->marker)) / 1e6;
    return cudaSuccess;
}

/* Waiting for a captured event brings a stream into the capture. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (event->captured_in)
        join_capture(stream_of(stream), event->captured_in);
    else if (!capture_of(stream_of(stream)))
        follow_marker(stream_of(stream), &event->marker);
    return check_launch(stream_of(stream));
}
