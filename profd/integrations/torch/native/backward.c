/* Finds the boundaries between modules in the autograd graph, and defines the hook that ends and
 * begins backward ranges there. backward.py attaches the hook. */
#include "layers.h"

#include <pthread.h>

/* Sequence numbers from here up are of nodes that accumulate a gradient. Those run as soon as they
 * can, not in the order of their making, so they are left out. */
#define NOT_NUMBERED (1ull << 63)

/* A larger graph needs teardown.c. Freeing a node may take some 200 bytes of stack. */
enum { MAX_NODES_FREED_RECURSIVELY = 1000 };

static PyObject *number_name, *edges_name;

struct numbered {
    uint64_t number;
    PyObject *node; /* borrowed from the walk's `nodes` */
};

/* A breadth-first walk of the graph, through PyTorch's Python objects. */
struct walk {
    PyObject *nodes;          /* a list of all that have been found */
    PyObject *seen;           /* a set of the same */
    uint32_t count, capacity; /* of `numbered` */
    struct numbered *numbered;
};

static int enqueue(struct walk *walk, PyObject *node) {
    Py_ssize_t before = PySet_GET_SIZE(walk->seen);
    if (node != Py_None && PySet_Add(walk->seen, node) < 0) return -1;
    return PySet_GET_SIZE(walk->seen) > before ? PyList_Append(walk->nodes, node) : 0;
}

static int follow_edges(struct walk *walk, PyObject *node) {
    PyObject *edges = PyObject_GetAttr(node, edges_name);
    Py_ssize_t count = edges ? PySequence_Size(edges) : -1;
    bool failed = count < 0;
    for (Py_ssize_t i = 0; i < count && !failed; i++) {
        PyObject *edge = PyTuple_GetItem(edges, i); /* (node, input number) */
        PyObject *next = edge ? PyTuple_GetItem(edge, 0) : NULL;
        failed = !next || enqueue(walk, next) < 0;
    }
    Py_XDECREF(edges);
    return failed ? -1 : 0;
}

static int visit(struct walk *walk, PyObject *node) {
    PyObject *given = PyObject_CallMethodNoArgs(node, number_name);
    uint64_t number = given ? PyLong_AsUnsignedLongLongMask(given) : 0;
    Py_XDECREF(given);
    if (PyErr_Occurred()) return -1;
    if (number >= NOT_NUMBERED) return 0;
    struct numbered *all = with_room(walk->numbered, walk->count, &walk->capacity, sizeof *all);
    if (!all) return out_of_memory();
    walk->numbered = all;
    all[walk->count++] = (struct numbered){number, node};
    return follow_edges(walk, node);
}

static int latest_first(const void *left, const void *right) {
    const struct numbered *a = left, *b = right;
    return (a->number < b->number) - (a->number > b->number);
}

/* The walk's nodes must be sorted in the order in which backward runs them. */
static PyObject *boundaries_of(const struct walk *walk) {
    PyObject *boundaries = PyList_New(0);
    PyObject *current = NULL;
    for (uint32_t i = 0; boundaries && i < walk->count; i++) {
        struct numbered each = walk->numbered[i];
        PyObject *owner = or_none(owner_of_node(each.number));
        bool is_last = i == walk->count - 1;
        if (owner == current && !is_last) continue;
        current = owner;
        PyObject *boundary =
            Py_BuildValue("KON", (unsigned long long)each.number, each.node, Py_NewRef(owner));
        if (!boundary || PyList_Append(boundaries, boundary) < 0) Py_CLEAR(boundaries);
        Py_XDECREF(boundary);
    }
    return boundaries;
}

static PyObject *find_boundaries(PyObject *Py_UNUSED(module), PyObject *roots) {
    struct walk walk = {.nodes = PySequence_List(roots)};
    bool failed = !walk.nodes || !(walk.seen = PySet_New(walk.nodes));
    for (Py_ssize_t i = 0; !failed && i < PyList_GET_SIZE(walk.nodes); i++)
        failed = visit(&walk, PyList_GET_ITEM(walk.nodes, i)) < 0;
    for (uint32_t i = 0; !failed && walk.count > MAX_NODES_FREED_RECURSIVELY && i < walk.count; i++)
        failed = limit_teardown_depth(walk.numbered[i].node, walk.numbered[i].number) < 0;
    if (walk.count) qsort(walk.numbered, walk.count, sizeof *walk.numbered, latest_first);
    PyObject *boundaries = failed ? NULL : boundaries_of(&walk);
    free(walk.numbered);
    Py_XDECREF(walk.seen);
    Py_XDECREF(walk.nodes);
    return boundaries;
}

static int depth_of(const ModuleCallSite *site) { return site ? site->depth : 0; }

/* Ends the backward ranges from `from` up to the two sites' common caller, and begins those from
 * there down to `to`. Either may be NULL, for outside all modules. */
static int switch_ranges(ModuleCallSite *from, ModuleCallSite *to, PyObject *error_type) {
    if (from == to) return 0;
    if (depth_of(from) < depth_of(to))
        return switch_ranges(from, to->caller, error_type) < 0 ? -1
                                                               : client.range_begin(to->backward);
    return client.range_end(from->backward, error_type) < 0
               ? -1
               : switch_ranges(from->caller, to, error_type);
}

/* The innermost call site whose backward range is open on a thread. */
struct position {
    pthread_t thread;
    ModuleCallSite *site; /* or NULL */
};

/* Follows one backward pass. Autograd has a thread for each device, so it keeps a position for each
 * thread. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    bool is_running;
    uint32_t thread_count, thread_capacity;
    struct position *positions;
} BackwardTracker;

/* Returns NULL, with no exception, if there is no memory for it. */
static struct position *this_threads_position(BackwardTracker *self) {
    pthread_t thread = pthread_self();
    for (uint32_t i = 0; i < self->thread_count; i++)
        if (pthread_equal(self->positions[i].thread, thread)) return &self->positions[i];
    struct position *all =
        with_room(self->positions, self->thread_count, &self->thread_capacity, sizeof *all);
    if (!all) return NULL;
    self->positions = all;
    all[self->thread_count] = (struct position){thread, NULL};
    return &all[self->thread_count++];
}

static int advance(struct position *position, ModuleCallSite *to, PyObject *error_type) {
    ModuleCallSite *from = position->site;
    position->site = (ModuleCallSite *)Py_XNewRef((PyObject *)to);
    int result = switch_ranges(from, to, error_type);
    Py_XDECREF(from);
    return result;
}

static PyObject *tracker_call(PyObject *callable, PyObject *const *args, size_t count,
                              PyObject *Py_UNUSED(keywords)) {
    BackwardTracker *self = (BackwardTracker *)callable;
    /* A hook stays on a node that its own pass never ran, and a later pass may run that node. */
    if (!self->is_running) Py_RETURN_NONE;
    bool has_site = PyVectorcall_NARGS(count) && PyObject_TypeCheck(args[0], &ModuleCallSiteType);
    struct position *position = this_threads_position(self);
    if (!position) Py_RETURN_NONE;
    ModuleCallSite *site = has_site ? (ModuleCallSite *)args[0] : NULL;
    uint64_t began = begin_cost();
    bool failed = advance(position, site, Py_None) < 0;
    end_cost(began);
    return none_unless(failed);
}

static PyObject *tracker_enter(BackwardTracker *self, PyObject *Py_UNUSED(none)) {
    self->is_running = true;
    Py_RETURN_NONE;
}

static PyObject *tracker_exit(BackwardTracker *self, PyObject *const *args, Py_ssize_t count) {
    self->is_running = false;
    bool failed = false;
    for (uint32_t i = 0; i < self->thread_count && !failed; i++)
        failed = advance(&self->positions[i], NULL, count ? args[0] : Py_None) < 0;
    return none_unless(failed);
}

static PyObject *tracker_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords)) {
    BackwardTracker *self = (BackwardTracker *)type->tp_alloc(type, 0);
    if (self) self->call = tracker_call;
    return (PyObject *)self;
}

static void tracker_dealloc(BackwardTracker *self) {
    for (uint32_t i = 0; i < self->thread_count; i++) Py_XDECREF(self->positions[i].site);
    free(self->positions);
    PyObject_Free(self);
}

static PyTypeObject BackwardTrackerType = {
    TYPE_HEAD,
    .tp_name = "profd.integrations.torch._layers.BackwardTracker",
    .tp_basicsize = sizeof(BackwardTracker),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = tracker_new,
    .tp_dealloc = (destructor)tracker_dealloc,
    .tp_vectorcall_offset = offsetof(BackwardTracker, call),
    .tp_call = PyVectorcall_Call,
    .tp_methods =
        (PyMethodDef[]){
            {"__enter__", METHOD(tracker_enter), METH_NOARGS, NULL},
            {"__exit__", METHOD(tracker_exit), METH_FASTCALL, NULL},
            {NULL, NULL, 0, NULL},
        },
};

int backward_init(PyObject *extension) {
    static PyMethodDef functions[] = {
        {"find_boundaries", find_boundaries, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    number_name = PyUnicode_InternFromString("_sequence_nr");
    edges_name = PyUnicode_InternFromString("next_functions");
    if (!number_name || !edges_name) return -1;
    if (PyModule_AddType(extension, &BackwardTrackerType) < 0) return -1;
    return PyModule_AddFunctions(extension, functions);
}
