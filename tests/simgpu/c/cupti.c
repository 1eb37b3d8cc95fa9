/* As much of CUPTI as torch.profiler needs: records of calls, kernels, copies and sets.
 *
 * The real library still reads the buffers and names the calls, which it can do with no GPU.
 * SIMGPU_CUPTI=taken acts as if another tool had subscribed, and =untimed gives kernels no times.
 */
#include "machine.h"

#include <cupti.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_STREAM_ID = 7 }; /* as the default stream has on a real GPU */

static _Atomic bool is_enabled;
static _Atomic uint32_t last_correlation;
static __thread struct origin origin; /* of the outermost call that this thread is in */
static __thread int depth;
static __thread uint64_t external_ids[64];
static __thread int external_count;

static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static CUpti_TimestampCallbackFunc read_clock;
static struct reading {
    nanoseconds time;
    uint64_t ticks;
} first_reading;

/* Finished calls. The machine's lock guards them. */
static struct finished_call {
    struct traced_call call;
    nanoseconds end;
    uint32_t thread;
    uint64_t external_id;
} calls[MAX_RECORDS];
static size_t call_count;

static struct {
    uint8_t *data;
    size_t size, used;
    double ticks_per_ns;
} buffer;

/* The profiler asks for a flush only if it has given out a buffer. The lock is held. */
static void take_buffer(void) {
    size_t max_records;
    if (buffer.data) return;
    request_buffer(&buffer.data, &buffer.size, &max_records);
    buffer.used = 0;
}

static bool is_mode(const char *mode) { return !strcmp(getenv("SIMGPU_CUPTI") ?: "", mode); }

/* ---- Calls of the runtime ---- */

struct traced_call begin_call(uint32_t function, struct origin work) {
    uint32_t outer = origin.correlation;
    if (work.name || !depth) origin = work;
    if (depth++ || !is_enabled) {
        origin.correlation = outer;
        return (struct traced_call){0};
    }
    origin.correlation = ++last_correlation;
    return (struct traced_call){function, origin.correlation, now()};
}

void end_call(struct traced_call *call) {
    if (!--depth) origin = (struct origin){0};
    if (!call->correlation) return;
    lock(the_machine());
    take_buffer();
    if (call_count == MAX_RECORDS) fail("CUPTI's records are full");
    calls[call_count++] =
        (struct finished_call){*call, now(), (uint32_t)pthread_self(),
                               external_count ? external_ids[external_count - 1] : 0};
    unlock(the_machine());
}

struct origin current_origin(void) {
    return origin;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                   uint64_t id) {
    if (kind == CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0) external_ids[external_count++] = id;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                  uint64_t *id) {
    if (kind == CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0 && external_count) external_count--;
    return CUPTI_SUCCESS;
}

/* ---- Setting up ---- */

static struct reading take_reading(void) {
    struct reading best = {0};
    nanoseconds shortest = UNKNOWN;
    for (int attempt = 0; attempt < 20; attempt++) { /* the thread may lose its core in one */
        nanoseconds before = now();
        uint64_t ticks = read_clock();
        nanoseconds took = now() - before;
        if (took < shortest) best = (struct reading){before + (shortest = took) / 2, ticks};
    }
    return best;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    read_clock = clock;
    if (!first_reading.time) first_reading = take_reading();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
    request_buffer = request;
    complete_buffer = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback,
                           void *data) {
    return is_mode("taken") ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (is_mode("taken")) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) is_enabled = true;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) is_enabled = false;
    return CUPTI_SUCCESS;
}

/* ---- Handing records over ---- */

static void hand_over(void) {
    if (buffer.data) complete_buffer(NULL, 0, buffer.data, buffer.size, buffer.used);
    buffer.data = NULL;
}

static void put(const void *record, size_t size) {
    if (buffer.used + size > buffer.size) hand_over();
    take_buffer();
    if (!buffer.data) return; /* the profiler has reached its limit */
    memcpy(buffer.data + buffer.used, record, size);
    buffer.used += size;
}

#define PUT(type, ...) put(&(type){__VA_ARGS__}, sizeof(type))

static uint64_t ticks_at(nanoseconds time) {
    return first_reading.ticks + (int64_t)((time - first_reading.time) * buffer.ticks_per_ns);
}

static void put_call(const struct finished_call *done) {
    if (done->external_id)
        PUT(CUpti_ActivityExternalCorrelation, .kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
            .externalKind = CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0,
            .externalId = done->external_id, .correlationId = done->call.correlation);
    PUT(CUpti_ActivityAPI, .kind = CUPTI_ACTIVITY_KIND_RUNTIME, .cbid = done->call.function,
        .start = ticks_at(done->call.start), .end = ticks_at(done->end), .processId = getpid(),
        .threadId = done->thread, .correlationId = done->call.correlation);
}

static void put_record(const struct record *record) {
    struct origin work = record->origin;
    bool is_untimed = work.kind == KERNEL && is_mode("untimed") && work.correlation % 2;
    uint64_t start = ticks_at(record->start), end = is_untimed ? start : ticks_at(record->end);
#define COMMON                                                                                     \
    .start = start, .end = end, .deviceId = own_context()->device, .contextId = 1,                 \
    .streamId = FIRST_STREAM_ID + record->stream, .correlationId = work.correlation
    if (work.kind == KERNEL)
        PUT(CUpti_ActivityKernel10, .kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, COMMON,
            .name = work.name ?: "unregistered_kernel", .gridX = 1, .gridY = 1, .gridZ = 1,
            .blockX = 1, .blockY = 1, .blockZ = 1);
    else if (work.kind == SET)
        PUT(CUpti_ActivityMemset4, .kind = CUPTI_ACTIVITY_KIND_MEMSET, COMMON, .bytes = work.bytes,
            .memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
    else
        PUT(CUpti_ActivityMemcpy6, .kind = CUPTI_ACTIVITY_KIND_MEMCPY, COMMON, .bytes = work.bytes,
            .copyKind = work.kind == COPY_IN    ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                        : work.kind == COPY_OUT ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                                : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD,
            .srcKind = work.kind == COPY_IN ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                                            : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
            .dstKind = work.kind == COPY_OUT ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                                             : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
}

/* What the GPU has yet to finish stays for the next flush. */
CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    if (!request_buffer || !read_clock) return CUPTI_SUCCESS;
    struct reading last = take_reading();
    struct context *context = own_context();
    lock(the_machine());
    buffer.ticks_per_ns =
        (double)(last.ticks - first_reading.ticks) / (last.time - first_reading.time);
    for (size_t index = 0; index < call_count; index++) put_call(&calls[index]);
    call_count = 0;
    int kept = 0;
    for (int index = 0; index < context->record_count; index++) {
        if (context->records[index].end <= last.time)
            put_record(&context->records[index]);
        else
            context->records[kept++] = context->records[index];
    }
    context->record_count = kept;
    hand_over();
    unlock(the_machine());
    return CUPTI_SUCCESS;
}
