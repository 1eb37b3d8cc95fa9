/* Streams that run behind the CPU: when each operation starts and ends, and waiting for that. */
#include "machine.h"

#include <stdlib.h>
#include <unistd.h>

static struct machine *machine;
static struct context *own;
static double slowdown;
static nanoseconds ordinary_duration;

static nanoseconds later(nanoseconds a, nanoseconds b) { return a > b ? a : b; }

/* ---- This process's context ---- */

static void claim_context(void) {
    slowdown = setting("SIMGPU_SLOWDOWN", 1);
    ordinary_duration = setting("SIMGPU_KERNEL_US", 20) * 1000;
    machine = map_machine(getenv("SIMGPU_FILE"));
    lock(machine);
    if (machine->context_count == MAX_CONTEXTS)
        fail("no context is left: each run needs a new SIMGPU_FILE");
    own = &machine->contexts[machine->context_count++];
    own->pid = getpid();
    own->device = current_device();
    own->stream_count = 1; /* the default stream */
    own->measured_from = now();
    own->measured_until = UNKNOWN;
    unlock(machine);
}

struct context *own_context(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, claim_context);
    return own;
}

struct machine *the_machine(void) {
    own_context();
    return machine;
}

struct stream *new_stream(void) {
    lock(the_machine());
    if (own->stream_count == MAX_STREAMS) fail("too many streams");
    struct stream *stream = &own->streams[own->stream_count++];
    unlock(machine);
    return stream;
}

/* 0, 1 and 2 are CUDA's names for the default streams. */
struct stream *stream_of(const void *handle) {
    return (uintptr_t)handle <= 2 ? &own_context()->streams[0] : (struct stream *)handle;
}

/* ---- Working out times. The lock is held, and the GPU may be another process's. ---- */

static void release_marker(struct context *context, int marker) {
    if (marker && --context->markers[marker].references == 0) {
        context->markers[marker].next_free = context->free_marker;
        context->free_marker = marker;
    }
}

static void log_span(struct context *context, enum activity activity, nanoseconds start,
                     nanoseconds end) {
    if (start == end) return;
    struct span *last = context->span_count ? &context->spans[context->span_count - 1] : NULL;
    if (last && last->activity == activity && last->end == start)
        last->end = end;
    else if (context->span_count < MAX_SPANS)
        context->spans[context->span_count++] = (struct span){start, end, activity};
    else
        fail("the log of what the GPU did is full");
}

/* When the last member arrives, or this one gives up. */
static nanoseconds last_arrival(const struct operation *exchange) {
    const struct channel *channel = &machine->channels[exchange->channel];
    nanoseconds aborted_at = channel->members[exchange->member].aborted_at, latest = 0;
    for (int member = 0; member < channel->size; member++) {
        if (channel->members[member].rounds_entered <= exchange->round)
            return aborted_at ? aborted_at : UNKNOWN;
        latest =
            later(latest, channel->members[member].arrivals[exchange->round % (2 * MAX_GROUP)]);
    }
    return latest;
}

/* Returns the operation's end; or UNKNOWN, and then nothing has changed. */
static nanoseconds perform(struct context *context, const struct operation *operation,
                           nanoseconds start) {
    struct channel *channel = &machine->channels[operation->channel];
    nanoseconds time;
    switch (operation->kind) {
    case RUN:
        context->kernels++;
        log_span(context, COMPUTE, start, start + operation->duration);
        return start + operation->duration;
    case RECORD:
        context->markers[operation->marker].time = start;
        release_marker(context, operation->marker);
        return start;
    case FOLLOW:
        time = context->markers[operation->marker].time;
        if (time != UNKNOWN) release_marker(context, operation->marker);
        return later(start, time);
    case ARRIVE:
        channel->members[operation->member].arrivals[operation->round % (2 * MAX_GROUP)] = start;
        channel->members[operation->member].rounds_entered = operation->round + 1;
        return start;
    case EXCHANGE:
        time = later(start, last_arrival(operation));
        if (time == UNKNOWN) return UNKNOWN;
        context->exchanges++;
        log_span(context, WAIT, start, time);
        log_span(context, TRANSFER, time, time + operation->duration);
        return time + operation->duration;
    }
    fail("the shared file is damaged");
}

static void log_record(struct context *context, struct record record) {
    if (context->record_count == MAX_RECORDS) fail("CUPTI's records are full");
    context->records[context->record_count++] = record;
}

/* Returns whether any more times became known. */
static bool settle_stream(struct context *context, struct stream *stream) {
    uint64_t before = stream->settled;
    for (; stream->settled < stream->queued; stream->settled++) {
        size_t slot = stream->settled % QUEUE_LENGTH;
        const struct operation *operation = &stream->operations[slot];
        nanoseconds start = later(operation->queued_at, stream->tail);
        nanoseconds end = perform(context, operation, start);
        if (end == UNKNOWN) break;
        if (operation->origin.correlation)
            log_record(context,
                       (struct record){operation->origin, stream - context->streams, start, end});
        stream->ends[slot] = stream->tail = end;
    }
    return stream->settled != before;
}

void settle_everything(void) {
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (struct context *context = machine->contexts;
             context < machine->contexts + machine->context_count; context++)
            for (int index = 0; index < context->stream_count; index++)
                has_changed |= settle_stream(context, &context->streams[index]);
    }
}

/* ---- Waiting. Like CUDA, it burns a core, and it takes no lock. ---- */

/* Whether the stream's first `count` operations have ended. */
static bool has_done(struct stream *stream, uint64_t count) {
    if (count == 0 || stream->ends[(count - 1) % QUEUE_LENGTH] <= now()) return true;
    return stream->queued >= count + QUEUE_LENGTH; /* its slot has been used again */
}

static void spin_until_done(struct stream *stream, uint64_t count) {
    while (!has_done(stream, count)) continue;
}

bool is_finished(struct stream *stream) { return has_done(stream, stream->queued); }

void spin_for_stream(struct stream *stream) { spin_until_done(stream, stream->queued); }

void spin_for_device(void) {
    for (int index = 0; index < own_context()->stream_count; index++)
        spin_for_stream(&own->streams[index]);
}

/* An event that was never recorded counts as having happened. */
nanoseconds marker_time(int marker) { return own_context()->markers[marker].time; }

void spin_for_marker(int marker) {
    while (marker_time(marker) > now()) continue;
}

/* ---- Queueing ---- */

static void lock_with_room(struct stream *stream) {
    lock(the_machine());
    while (stream->ends[stream->queued % QUEUE_LENGTH] > now()) {
        uint64_t must_be_done = stream->queued - QUEUE_LENGTH + 1;
        unlock(machine);
        spin_until_done(stream, must_be_done);
        lock(machine);
    }
}

static void push_and_unlock(struct stream *stream, struct operation operation) {
    size_t slot = stream->queued % QUEUE_LENGTH;
    operation.queued_at = now();
    if (operation.kind == RUN || operation.kind == EXCHANGE) operation.origin = current_origin();
    stream->operations[slot] = operation;
    stream->ends[slot] = UNKNOWN;
    stream->queued++;
    if (settle_stream(own, stream) && operation.kind == ARRIVE)
        settle_everything(); /* nothing else can release another stream */
    unlock(machine);
}

void enqueue(struct stream *stream, struct operation operation) {
    lock_with_room(stream);
    push_and_unlock(stream, operation);
}

void run_or_capture(struct stream *stream, nanoseconds duration) {
    if (capture_of(stream))
        capture_kernel(duration);
    else
        enqueue(stream, (struct operation){.kind = RUN, .duration = duration});
}

void run_kernel(struct stream *stream, nanoseconds duration) {
    run_or_capture(stream, duration * slowdown);
}

void run_ordinary_kernel(struct stream *stream) { run_kernel(stream, ordinary_duration); }

/* Replaces *marker with one that gets its time when the stream has come this far. */
void record_marker(struct stream *stream, int *marker) {
    lock_with_room(stream);
    release_marker(own, *marker);
    int fresh = own->free_marker;
    if (fresh)
        own->free_marker = own->markers[fresh].next_free;
    else if ((fresh = ++own->marker_count) == MAX_MARKERS)
        fail("too many events");
    own->markers[fresh].time = UNKNOWN;
    own->markers[fresh].references = 2; /* the caller's and the operation's */
    *marker = fresh;
    push_and_unlock(stream, (struct operation){.kind = RECORD, .marker = fresh});
}

void follow_marker(struct stream *stream, const int *marker) {
    if (!*marker) return;
    lock_with_room(stream);
    own->markers[*marker].references++;
    push_and_unlock(stream, (struct operation){.kind = FOLLOW, .marker = *marker});
}

void drop_marker(int *marker) {
    if (own_context()->pid != getpid()) /* a forked child is collecting its parent's events */
        return;
    lock(machine);
    release_marker(own, *marker);
    *marker = 0;
    unlock(machine);
}
