/* Each thread's stack of open module calls. It also predicts the next call for fast_path.c, and
 * remembers which call site made each autograd node for backward.c. */
#include "layers.h"

#include <structmember.h>

enum {
    MIN_OWNERS_KEPT = 40000,        /* a call adds two, so this covers the last 20,000 calls */
    OWNERS_DROPPED_AT_ONCE = 10000, /* so that the rest are seldom moved */
};

struct call {
    ModuleCallSite *site;
    ModuleCallSite *latest_callee; /* the last call that has ended within this one, or NULL */
    PyObject *counts;              /* a submodule's path -> its calls within this one; or NULL */
};

/* Autograd numbers a thread's nodes in the order in which it makes them. `site` made those from
 * `first_number` up to the next owner's. */
struct node_owner {
    uint64_t first_number;
    ModuleCallSite *site; /* NULL outside any module */
};

typedef struct {
    PyObject_HEAD
    ModuleCallSite *innermost; /* borrowed from `calls`, or NULL */
    /* How many open calls hide the modules within them. Those are the calls whose layers are not
     * wanted, and those of compiled code, since a compiler runs modules of its own. */
    int hidden_depth;
    uint32_t depth, capacity; /* of `calls` */
    uint32_t owner_count, owner_capacity;
    struct call *calls;        /* the outermost first */
    struct node_owner *owners; /* the oldest first */
} CallStack;

/* PyTorch's function, or NULL if it was not found. */
static uint64_t (*next_node_number)(void);
static PyTypeObject CallStackType;

/* The stack that was last asked for, which saves a look-up in the thread's dict. */
static struct {
    uint64_t thread_state;
    CallStack *stack;
} cache;

/* Returns a borrowed reference. The thread state's dict owns it, so it is freed with the thread. */
static CallStack *this_threads_stack(void) {
    uint64_t thread_state = PyThreadState_Get()->id;
    if (cache.stack && cache.thread_state == thread_state) return cache.stack;
    PyObject *dict = PyThreadState_GetDict();
    PyObject *key = (PyObject *)&CallStackType;
    PyObject *fresh = dict ? CallStackType.tp_alloc(&CallStackType, 0) : PyErr_NoMemory();
    cache.stack = fresh ? (CallStack *)PyDict_SetDefault(dict, key, fresh) : NULL;
    cache.thread_state = thread_state;
    Py_XDECREF(fresh);
    return cache.stack;
}

static void release_call(struct call call) {
    Py_DECREF(call.site);
    Py_XDECREF(call.latest_callee);
    Py_XDECREF(call.counts);
}

static void call_stack_dealloc(CallStack *self) {
    if (cache.stack == self) cache.stack = NULL;
    for (uint32_t i = 0; i < self->depth; i++) release_call(self->calls[i]);
    for (uint32_t i = 0; i < self->owner_count; i++) Py_XDECREF(self->owners[i].site);
    free(self->calls);
    free(self->owners);
    PyObject_Free(self);
}

/* Releasing a site can run Python code, so each pointer is cleared before that happens. */
static void drop_oldest_owners(CallStack *self) {
    for (uint32_t i = 0; i < OWNERS_DROPPED_AT_ONCE; i++) Py_CLEAR(self->owners[i].site);
    self->owner_count -= OWNERS_DROPPED_AT_ONCE;
    memmove(self->owners, self->owners + OWNERS_DROPPED_AT_ONCE,
            self->owner_count * sizeof *self->owners);
}

static int set_owner_of_new_nodes(CallStack *self, ModuleCallSite *site) {
    if (!next_node_number) return 0;
    uint64_t first_number = next_node_number();
    struct node_owner *last = self->owner_count ? &self->owners[self->owner_count - 1] : NULL;
    if (last && last->first_number == first_number) { /* the previous owner made no nodes */
        Py_XSETREF(last->site, (ModuleCallSite *)Py_XNewRef((PyObject *)site));
        return 0;
    }
    struct node_owner *owners =
        with_room(self->owners, self->owner_count, &self->owner_capacity, sizeof *owners);
    if (!owners) return out_of_memory();
    self->owners = owners;
    owners[self->owner_count++] =
        (struct node_owner){first_number, (ModuleCallSite *)Py_XNewRef((PyObject *)site)};
    if (self->owner_count == MIN_OWNERS_KEPT + OWNERS_DROPPED_AT_ONCE) drop_oldest_owners(self);
    return 0;
}

int push_call(ModuleCallSite *site) {
    CallStack *self = this_threads_stack();
    if (!self || set_owner_of_new_nodes(self, site) < 0) return -1;
    struct call *calls = with_room(self->calls, self->depth, &self->capacity, sizeof *calls);
    if (!calls) return out_of_memory();
    self->calls = calls;
    calls[self->depth++] = (struct call){.site = (ModuleCallSite *)Py_NewRef(site)};
    self->innermost = site;
    if (site->is_compiled) self->hidden_depth++;
    return 0;
}

int pop_call(ModuleCallSite *site) {
    CallStack *self = this_threads_stack();
    if (!self) return -1;
    if (site->is_compiled) self->hidden_depth--;
    if (self->depth) {
        struct call ended = self->calls[--self->depth];
        self->innermost = self->depth ? self->calls[self->depth - 1].site : NULL;
        if (self->depth)
            Py_XSETREF(self->calls[self->depth - 1].latest_callee,
                       (ModuleCallSite *)Py_NewRef(site));
        release_call(ended);
    }
    return set_owner_of_new_nodes(self, self->innermost);
}

static Py_ssize_t count_of(const struct call *call, PyObject *path) {
    PyObject *count = call->counts ? PyDict_GetItem(call->counts, path) : NULL;
    return count ? PyLong_AsSsize_t(count) : 0;
}

/* A garbage collection could run finalizers that call modules. Those would reallocate `calls`
 * while our caller holds a pointer into it. */
static PyObject *dict_without_collecting(void) {
    bool was_enabled = PyGC_Disable();
    PyObject *dict = PyDict_New();
    if (was_enabled) PyGC_Enable();
    return dict;
}

static int set_count(struct call *call, PyObject *path, Py_ssize_t count) {
    if (!call->counts && !(call->counts = dict_without_collecting())) return -1;
    PyObject *value = PyLong_FromSsize_t(count);
    int result = value ? PyDict_SetItem(call->counts, path, value) : -1;
    Py_XDECREF(value);
    return result;
}

static PyObject *call_stack_count_call(CallStack *self, PyObject *args) {
    Py_ssize_t index;
    PyObject *path;
    if (!PyArg_ParseTuple(args, "nU", &index, &path)) return NULL;
    if (index < 0 || index >= self->depth)
        return PyErr_Format(PyExc_IndexError, "call stack index out of range");
    Py_ssize_t number = count_of(&self->calls[index], path);
    return set_count(&self->calls[index], path, number + 1) < 0 ? NULL : PyLong_FromSsize_t(number);
}

/* Where the prediction of the next call is kept. The stack must not be empty. */
static PyObject **prediction_slot(CallStack *self) {
    struct call *call = &self->calls[self->depth - 1];
    return call->latest_callee ? &call->latest_callee->next_sibling : &call->site->first_callee;
}

static PyObject *call_stack_predict(CallStack *self, PyObject *args) {
    ModuleCallSite *site;
    PyObject *module, *path;
    uint32_t index;
    Py_ssize_t number;
    if (!PyArg_ParseTuple(args, "O!OIUn", &ModuleCallSiteType, &site, &module, &index, &path,
                          &number))
        return NULL;
    PyObject *weak_module = PyWeakref_NewRef(module, NULL);
    if (!weak_module) return NULL;
    site->parent_index = index;
    site->number = number;
    Py_XSETREF(site->module, weak_module);
    Py_XSETREF(site->path, Py_NewRef(path));
    PyObject *weak_site = PyWeakref_NewRef((PyObject *)site, NULL);
    if (!weak_site) return NULL;
    if (self->depth) {
        PyObject **slot = prediction_slot(self);
        Py_XSETREF(*slot, Py_NewRef(weak_site));
    }
    Py_DECREF(weak_site);
    Py_RETURN_NONE;
}

/* Returns a weak reference's object (borrowed), or NULL if that has been freed. */
static PyObject *referent(PyObject *weak) {
    if (!weak) return NULL;
#if PY_VERSION_HEX >= 0x030d0000
    PyObject *strong;
    if (PyWeakref_GetRef(weak, &strong) > 0) Py_DECREF(strong); /* never the last reference */
#else
    PyObject *strong = PyWeakref_GET_OBJECT(weak);
#endif
    return strong == Py_None ? NULL : strong;
}

static ModuleCallSite *predicted_site(CallStack *self, PyObject *module) {
    if (!self->depth) return NULL;
    ModuleCallSite *site = (ModuleCallSite *)referent(*prediction_slot(self));
    bool is_right = site && site->caller == self->innermost && site->parent_index < self->depth &&
                    referent(site->module) == module &&
                    count_of(&self->calls[site->parent_index], site->path) == site->number;
    return is_right ? site : NULL;
}

bool are_modules_hidden(void) {
    CallStack *self = this_threads_stack();
    if (!self) PyErr_Clear();
    return self && self->hidden_depth;
}

ModuleCallSite *take_prediction(PyObject *module) {
    CallStack *self = this_threads_stack();
    ModuleCallSite *site = self ? predicted_site(self, module) : NULL;
    if (site && set_count(&self->calls[site->parent_index], site->path, site->number + 1) == 0)
        return (ModuleCallSite *)Py_NewRef(site);
    PyErr_Clear();
    return NULL;
}

ModuleCallSite *owner_of_node(uint64_t number) {
    CallStack *self = this_threads_stack();
    if (!self) PyErr_Clear();
    /* A binary search for the last owner that began at or before `number`. */
    uint32_t low = 0, high = self ? self->owner_count : 0;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (self->owners[middle].first_number <= number)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? self->owners[low - 1].site : NULL;
}

static PyTypeObject CallStackType = {
    TYPE_HEAD,
    .tp_name = "profd.integrations.torch._layers.CallStack",
    .tp_basicsize = sizeof(CallStack),
    .tp_dealloc = (destructor)call_stack_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"innermost", T_OBJECT, offsetof(CallStack, innermost), READONLY, NULL},
            {"hidden_depth", T_INT, offsetof(CallStack, hidden_depth), 0, NULL},
            {"node_owner_count", T_UINT, offsetof(CallStack, owner_count), READONLY, NULL},
            {NULL, 0, 0, 0, NULL},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"count_call", METHOD(call_stack_count_call), METH_VARARGS, NULL},
            {"predict", METHOD(call_stack_predict), METH_VARARGS, NULL},
            {NULL, NULL, 0, NULL},
        },
};

static PyObject *call_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return Py_XNewRef((PyObject *)this_threads_stack());
}

static PyObject *set_node_counter(PyObject *Py_UNUSED(module), PyObject *address) {
    next_node_number = (uint64_t(*)(void))(uintptr_t)PyLong_AsVoidPtr(address);
    return none_unless(PyErr_Occurred());
}

int call_stack_init(PyObject *extension) {
    static PyMethodDef functions[] = {
        {"call_stack", call_stack, METH_NOARGS, NULL},
        {"set_node_counter", set_node_counter, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyType_Ready(&CallStackType) < 0 ? -1 : PyModule_AddFunctions(extension, functions);
}
