/* The functions that the files of profd.client._native, the Python binding of the core, share.
 *
 * A recording call must not raise, whatever the program passes to it. The only exceptions that get
 * through are the program's own, as from a signal handler that runs while a value is being
 * converted. Below, "the program's exception" means one of those, and it is left pending.
 *
 * A file's own init function runs once at import, and returns -1 with an exception on failure. */
#ifndef PROFD_NATIVE_H
#define PROFD_NATIVE_H

#include "extension.h"

#include "core.h"

/* A few freed objects of one type, for reuse. Each range creates and frees several objects. */
struct freelist {
    size_t count;
    PyObject *objects[8];
};

/* Like PyObject_New, but reuses an object from the freelist if there is one. */
static inline void *new_object(struct freelist *freelist, PyTypeObject *type) {
    return freelist->count ? PyObject_Init(freelist->objects[--freelist->count], type)
                           : PyObject_New(PyObject, type);
}

/* Like PyObject_Free, but keeps the object in the freelist if that is not full. */
static inline void free_object(struct freelist *freelist, void *object) {
    if (freelist->count < Py_ARRAY_LENGTH(freelist->objects))
        freelist->objects[freelist->count++] = object;
    else
        PyObject_Free(object);
}

/* module.c */

/* values.describe, decorators.decorate and colors.NAMED. */
extern PyObject *describe_value, *decorate, *color_names;
/* Clears the pending exception, counts a bad call and returns 0. If it is the program's exception,
 * returns -1 instead. */
int suppress_error(void);

/* arguments.c */

/* The parameters of all recording calls. */
enum parameter {
    NAME,
    DOMAIN,
    CATEGORY,
    COLOR,
    ARGS,
    FLOW_OUT,
    FLOW_IN,
    VALUE,
    TRACEBACK,
    GPU,
    PARAMETER_COUNT
};
/* Borrowed references to a call's arguments. One that is absent or None is NULL. */
typedef PyObject *arguments[PARAMETER_COUNT];

/* The arguments of a range or mark, checked and converted, so that it can be reused. */
struct spec {
    PyObject *name, *domain, *category; /* str, or NULL */
    PyObject *details;                  /* bytes, or NULL */
    PyObject *op;         /* the type of an operator whose name is already unique, or NULL */
    PyObject *definition; /* the code of a decorated function, which is its call site, or NULL */
    uint32_t color;
    bool traceback, gpu;
};

int arguments_init(void);
/* Fills `given`, which must be zeroed, from a vectorcall's arguments. Only the name and a counter's
 * value may be positional. */
void parse_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords, arguments given);
/* Converts a call's arguments. Returns -1, leaving `spec` clear, with the program's exception. */
int spec_init(struct spec *spec, arguments given);
/* Releases its references. */
void spec_clear(struct spec *spec);
/* Returns a label that borrows from `spec`. With traceback=True, it has the current stack. */
profd_label spec_label(const struct spec *spec);
/* These borrow the contents of a bytes, or of a str from to_text. NULL is taken as empty. */
profd_text bytes_text(PyObject *bytes);
profd_text str_text(PyObject *str);
/* Converts any value to a str of bounded length, whose UTF-8 is cached. Returns a new reference, or
 * NULL with the program's exception. */
PyObject *to_text(PyObject *value);

/* json.c */

/* Returns the details as bytes, or NULL with the program's exception. Any argument may be NULL. */
PyObject *encode_details(PyObject *args, PyObject *flow_out, PyObject *flow_in);

/* callers.c. These run no Python code, and return 0 if the table of frames is full. */

int callers_init(void);
/* Stores the calling thread's Python stack. */
profd_stack current_stack(void);
/* Stores a list of frame objects, outermost first. Of a long one, the innermost are kept. */
profd_stack stack_of_frames(PyObject *list);
/* Stores one frame: the first line of the code object `definition`, or if that is NULL, the line
 * that made the recording call. It serves as a label's `locate`. */
profd_stack find_call_site(void *definition);

/* mirror.c. These return 0, or -1 with the program's exception. */

extern PyObject *mirror, *gpu_timer, *step_callback; /* each is NULL until it is in use */
/* Has the mirror import its tools. Call it before a range begins, so that the time is not counted
 * as the range's. */
int load_mirror(void);
/* Starts the event loop's monitor, the first time. Call it once a task has recorded something. */
int load_loop_monitor(void);
/* The slow paths of announce_begin and announce_end. */
int notify_begin(profd_handle range, const struct spec *spec, bool is_on_thread);
int notify_end(profd_handle range);
/* Forwards a mark to the mirror, which must be set. */
int mirror_mark(const struct spec *spec);
/* Tells the step callback and the mirror that a step has begun. */
int notify_step(void);

/* Tells any listeners that a range has begun. `nests_in` is its track, if it is sure to nest. */
static inline int announce_begin(profd_handle range, const struct spec *spec,
                                 profd_track *nests_in) {
    if (!mirror && !spec->gpu) return 0;
    return notify_begin(range, spec, nests_in && !profd_core_task_of(nests_in));
}

/* Tells any listeners that a range has ended. */
static inline int announce_end(profd_handle range) {
    return mirror || gpu_timer ? notify_end(range) : 0;
}

/* integrations.c */

/* Adds the functions and the C API that integrations use to `module`. */
int integrations_init(PyObject *module);

/* tracks.c */

/* An asyncio task that has recorded something. Times are monotonic ns. */
struct task {
    profd_track *track;
    PyObject *reference; /* a weak one, to the task */
    uint64_t thread;     /* the id of the thread state that runs it */
    /* The rest is for awaits.c. */
    uint64_t looked_at, marked_at;
    profd_stack marked_stack;
};

extern PyObject *tasks;    /* each task's address -> a capsule of its struct task */
extern bool has_seen_task; /* it is set when the first of those is made */

int tracks_init(void);
/* Returns the running asyncio task's track, or else the thread's. It never fails. */
profd_track *current_track(void);
/* Gives the core the calling thread's Python name, unless it has done so already. */
void publish_thread_name(void);
/* Returns a dict that tells a sampler where the task hints and a thread's context are. */
PyObject *describe_task_hints(void);

/* awaits.c */

/* Adds the functions that sample what tasks await to `module`. */
int awaits_init(PyObject *module);

/* range.c */

extern PyTypeObject RangeType;
int range_init(void);
/* These create a profd.range that has not been entered. */
PyObject *new_range(arguments given);
PyObject *new_operator(arguments given);
/* This operator's name is already unique. If `code` is a code object, it is the call site. */
PyObject *new_named_operator(arguments given, PyObject *type, PyObject *code);
/* These enter and leave a range, as `with` does. `error_type` is that of the exception that ends
 * it, or None. They return 0, or -1 with the program's exception. */
int range_begin(PyObject *range);
int range_end(PyObject *range, PyObject *error_type);

/* fast_bound_methods.c */

/* Makes a METH_FASTCALL method of `type` cheaper to bind. Returns -1 on failure. */
int use_fast_bound_method(PyTypeObject *type, const char *name);

/* awaitable.c */

int awaitable_init(void);
/* Returns an awaitable that gives `result` without suspending. */
PyObject *ready_awaitable(PyObject *result);

#endif
