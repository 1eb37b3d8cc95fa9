/* The simulated machine: every context, stream and communicator, in one file that all ranks map.
 *
 * No thread plays the GPU. An operation's start and end are worked out as soon as everything that
 * it depends on is known, usually when it is queued, and it is done once the clock passes its end.
 * Only a collective can leave a time unknown. The rank that completes it then works out the times
 * on every GPU, so a GPU goes on running while its own process sleeps.
 */
#ifndef SIMGPU_MACHINE_H
#define SIMGPU_MACHINE_H

#include <cupti_runtime_cbid.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define DEVICE_BYTES (80ULL << 30)

enum {
    MAX_CONTEXTS = 64, /* one for each process that ever uses a GPU */
    MAX_RANKS = 4,
    MAX_STREAMS = 192, /* PyTorch makes 128 at once */
    QUEUE_LENGTH = 1024,
    MAX_MARKERS = 1 << 17,
    MAX_SPANS = 1 << 22,
    MAX_RECORDS = 1 << 20, /* that CUPTI has yet to hand over */
    MAX_COMMUNICATORS = 64,
    MAX_SPLITS = 16, /* of one communicator */
    MAX_GROUP = 32,  /* calls between ncclGroupStart and ncclGroupEnd */
    CHANNELS_PER_COMMUNICATOR = 1 + MAX_RANKS * MAX_RANKS,
};

typedef int64_t nanoseconds; /* on CLOCK_MONOTONIC */
#define UNKNOWN INT64_MAX

enum operation_kind {
    RUN,      /* a kernel or a copy */
    RECORD,   /* gives a marker its time */
    FOLLOW,   /* waits for a marker */
    ARRIVE,   /* tells a channel that this GPU is there */
    EXCHANGE, /* waits for the rest of the channel, and then transfers */
};

/* What CUPTI says of an operation. The name is at an address of the operation's own process. */
struct origin {
    uint32_t correlation; /* that of the call that queued it, or 0 if CUPTI was off */
    enum { KERNEL, COPY_IN, COPY_OUT, COPY_WITHIN, SET } kind;
    const char *name;
    size_t bytes;
};

struct record {
    struct origin origin;
    int stream;
    nanoseconds start, end;
};

struct operation {
    enum operation_kind kind;
    int marker;          /* for RECORD and FOLLOW */
    int channel, member; /* for ARRIVE and EXCHANGE */
    uint64_t round;      /* how many exchanges the channel had before this */
    nanoseconds duration, queued_at;
    struct origin origin;
};

/* A ring that is also the launch queue: a slot is free once its operation has ended. */
struct stream {
    _Atomic uint64_t queued;
    uint64_t settled; /* how many have a known end */
    nanoseconds tail; /* the end of the last of those */
    struct operation operations[QUEUE_LENGTH];
    _Atomic nanoseconds ends[QUEUE_LENGTH];
};

/* One recording of an event. It outlives a later recording while a stream still waits for it. */
struct marker {
    _Atomic nanoseconds time;
    int references, next_free;
};

/* In order of precedence: time counts as the first of these that is going on in any stream. */
enum activity { COMPUTE, TRANSFER, WAIT, IDLE, ACTIVITIES };

struct span {
    nanoseconds start, end;
    enum activity activity;
};

/* What one process does on its GPU. Contexts on one GPU do not slow one another. */
struct context {
    int pid, device, stream_count, marker_count, free_marker, span_count, record_count;
    nanoseconds measured_from, measured_until;
    uint64_t kernels, exchanges;
    struct stream streams[MAX_STREAMS];
    struct marker markers[MAX_MARKERS]; /* 0 stands for none */
    struct span spans[MAX_SPANS];
    struct record records[MAX_RECORDS];
};

/* Those who exchange data: all ranks of a communicator, or one sender and its receiver. */
struct channel {
    int size;
    struct {
        uint64_t rounds_entered;
        nanoseconds arrivals[2 * MAX_GROUP]; /* nobody gets more than one group ahead */
        nanoseconds aborted_at;
    } members[MAX_RANKS];
};

/* What each rank gave to one call of ncclCommSplit. */
struct split {
    _Atomic int ranks_joined;
    struct split_choice {
        int color, key, number;
    } ranks[MAX_RANKS];
};

struct machine {
    pthread_mutex_t lock;
    bool is_ready;
    int context_count;
    _Atomic int communicator_count, ranks_joined[MAX_COMMUNICATORS];
    struct channel channels[MAX_COMMUNICATORS * CHANNELS_PER_COMMUNICATOR];
    struct split splits[MAX_COMMUNICATORS][MAX_SPLITS];
    struct context contexts[MAX_CONTEXTS];
};

/* machine.c */
INTERNAL nanoseconds now(void);
INTERNAL _Noreturn void fail(const char *why);
INTERNAL int device_count(void);
INTERNAL void uuid_of(int device, unsigned char uuid[16]);
INTERNAL double setting(const char *name, double otherwise);
INTERNAL struct machine *map_machine(const char *path);
INTERNAL void lock(struct machine *machine);
INTERNAL void unlock(struct machine *machine);

/* schedule.c: all of these concern the calling process's context, which the first call claims. */
INTERNAL struct machine *the_machine(void);
INTERNAL struct context *own_context(void);
INTERNAL struct stream *new_stream(void);
INTERNAL struct stream *stream_of(const void *handle);
INTERNAL void enqueue(struct stream *stream, struct operation operation);
INTERNAL void run_kernel(struct stream *stream, nanoseconds duration);
INTERNAL void run_ordinary_kernel(struct stream *stream);
INTERNAL void run_or_capture(struct stream *stream, nanoseconds duration); /* with no slowdown */
INTERNAL void record_marker(struct stream *stream, int *marker);
INTERNAL void follow_marker(struct stream *stream, const int *marker);
INTERNAL void drop_marker(int *marker);
INTERNAL nanoseconds marker_time(int marker);
INTERNAL bool is_finished(struct stream *stream);
INTERNAL void spin_for_marker(int marker);
INTERNAL void spin_for_stream(struct stream *stream);
INTERNAL void spin_for_device(void);
INTERNAL void settle_everything(void); /* with the lock held */

/* device.c */
INTERNAL int current_device(void);
INTERNAL void use_current_device(void);
INTERNAL int remember_error(int error); /* for cudaGetLastError; returns it */

/* graphs.c. A node is a function that replays something on a stream, and its argument. */
typedef void replay_function(struct stream *stream, void *argument);
INTERNAL uint64_t capture_of(const struct stream *stream); /* its id, or 0 */
INTERNAL void join_capture(struct stream *stream, uint64_t id);
INTERNAL void capture_kernel(nanoseconds duration);
INTERNAL void capture_node(replay_function *replay, void *argument);
/* Each returns CUDA's error, and invalidates the capture, if the call is not allowed now. */
INTERNAL int check_unsafe_call(void);
INTERNAL int check_wait_for_stream(struct stream *stream);
INTERNAL int check_wait_for_device(void);
INTERNAL int check_wait_for_event(uint64_t captured_in);
INTERNAL int check_launch(struct stream *stream);

/* cupti.c. TRACE_CALL begins a function of the runtime, and names the work that it queues. */
struct traced_call {
    uint32_t function, correlation;
    nanoseconds start;
};
INTERNAL struct traced_call begin_call(uint32_t function, struct origin origin);
INTERNAL void end_call(struct traced_call *call);
INTERNAL struct origin current_origin(void);
#define TRACE_CALL(function, ...)                                                                  \
    struct traced_call traced __attribute__((cleanup(end_call))) =                                 \
        begin_call(CUPTI_RUNTIME_TRACE_CBID_##function, (struct origin){__VA_ARGS__})

/* memory.c */
INTERNAL void copy_if_small(void *to, const void *from, size_t bytes);

/* truth.c. `add_up` needs the lock, and skips the spans before `first_span`. */
INTERNAL void add_up(const struct context *context, int first_span, nanoseconds from,
                     nanoseconds until, nanoseconds totals[ACTIVITIES]);
INTERNAL void print_truth(struct machine *machine, struct context *context);

#endif
