/* The type profd.range, which works in `with`, in `async with` and as a decorator. This is the hot
 * path of the Python client. */
#include "native.h"

/* One open range. */
struct entry {
    profd_handle handle;
    profd_track *track; /* it may have been freed, so it is only ever compared */
};

/* An object may be entered again before it is left, recursively or by other threads and tasks, so
 * it keeps a list of entries. */
typedef struct {
    PyObject_HEAD
    struct spec spec;
    enum profd_placement placement;
    bool named_by_callable;     /* probably @profd.range, without its parentheses */
    bool allows_stop_iteration; /* it surrounds a call of next(), where that is no failure */
    Py_ssize_t count, capacity;
    struct entry *entries; /* points to first_entry until it needs more than one */
    struct entry first_entry;
} Range;

static PyObject *error_key, *operator_category;
static struct freelist freelist;

/* The caller must initialize `spec`. */
static Range *allocate(void) {
    Range *self = new_object(&freelist, &RangeType);
    if (!self) return NULL;
    self->placement = PROFD_NESTED;
    self->named_by_callable = self->allows_stop_iteration = false;
    self->count = 0;
    self->capacity = 1;
    self->entries = &self->first_entry;
    return self;
}

static void range_dealloc(Range *self) {
    spec_clear(&self->spec);
    if (self->entries != &self->first_entry) PyMem_Free(self->entries);
    free_object(&freelist, self);
}

static bool reserve_entry(Range *self) {
    if (self->count < self->capacity) return true;
    struct entry *entries = PyMem_New(struct entry, 2 * (size_t)self->capacity);
    if (!entries) return false;
    memcpy(entries, self->entries, (size_t)self->count * sizeof *entries);
    if (self->entries != &self->first_entry) PyMem_Free(self->entries);
    self->entries = entries;
    self->capacity *= 2;
    return true;
}

/* Returns the latest entry on this track, or else the latest on any, or NULL if none is open. */
static struct entry *entry_for_track(Range *self, profd_track *track) {
    for (Py_ssize_t i = self->count - 1; i >= 0; i--)
        if (self->entries[i].track == track) return &self->entries[i];
    return self->count ? &self->entries[self->count - 1] : NULL;
}

static int annotate(Range *self, PyObject *args) {
    PyObject *details = encode_details(args, NULL, NULL);
    if (!details) return -1;
    struct entry *entry = entry_for_track(self, current_track());
    if (entry)
        profd_core_annotate(entry->handle, bytes_text(details));
    else
        profd_core_count_loss(PROFD_BAD_CALL);
    Py_DECREF(details);
    return 0;
}

/* Flags the range as failed, and names the exception's type in the arg `error`. */
static void record_error(Range *self, PyObject *type) {
    if (!PyType_Check(type)) return;
    if (type == PyExc_GeneratorExit) return; /* closing a generator is not a failure */
    if (self->allows_stop_iteration && type == PyExc_StopIteration) return;
    const char *name = ((PyTypeObject *)type)->tp_name;
    const char *dot = strrchr(name, '.');
    PyObject *args = Py_BuildValue("{Os}", error_key, dot ? dot + 1 : name);
    if (!args || annotate(self, args) < 0) PyErr_Clear();
    Py_XDECREF(args);
    struct entry *entry = entry_for_track(self, current_track());
    if (entry) profd_core_set_failed(entry->handle);
}

/* Ends the track's range and removes its entry. Returns its handle, or 0 if none was open. */
static profd_handle end_entry(Range *self, profd_track *track) {
    struct entry *entry = entry_for_track(self, track);
    if (!entry) {
        profd_core_count_loss(PROFD_BAD_CALL);
        return 0;
    }
    profd_handle handle = entry->handle;
    profd_core_end(track, handle);
    self->count--;
    for (; entry < self->entries + self->count; entry++) entry[0] = entry[1]; /* close the gap */
    return handle;
}

/* Begins a range. Listeners are told that it nests only if a `with` block guarantees that. */
static int enter(Range *self, bool is_with_block) {
    if (mirror && load_mirror() < 0) return -1;
    publish_thread_name();
    profd_track *track = current_track();
    if (has_seen_task && load_loop_monitor() < 0) return -1;
    if (!reserve_entry(self)) return 0;
    profd_label label = spec_label(&self->spec);
    profd_handle handle =
        profd_core_begin(track, self->placement, &label, bytes_text(self->spec.details));
    self->entries[self->count++] = (struct entry){handle, track};
    profd_track *nests_in = is_with_block && self->placement == PROFD_NESTED ? track : NULL;
    if (announce_begin(handle, &self->spec, nests_in) == 0) return 0;
    end_entry(self, track); /* __exit__ will not be called */
    return -1;
}

int range_begin(PyObject *range) { return enter((Range *)range, true); }

int range_end(PyObject *range, PyObject *error_type) {
    if (error_type != Py_None) record_error((Range *)range, error_type);
    return announce_end(end_entry((Range *)range, current_track()));
}

static int leave(Range *self, PyObject *const *args, Py_ssize_t count) {
    return range_end((PyObject *)self, count ? args[0] : Py_None);
}

static PyObject *range_enter(Range *self, PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count)) {
    return enter(self, true) < 0 ? NULL : Py_NewRef(self);
}

static PyObject *range_start(Range *self, PyObject *Py_UNUSED(none)) {
    return enter(self, false) < 0 ? NULL : Py_NewRef(self);
}

static PyObject *range_around_next(Range *self, PyObject *Py_UNUSED(none)) {
    self->allows_stop_iteration = true;
    return Py_NewRef(self);
}

static PyObject *range_exit(Range *self, PyObject *const *args, Py_ssize_t count) {
    return none_unless(leave(self, args, count) < 0);
}

static PyObject *range_aenter(Range *self, PyObject *const *Py_UNUSED(args),
                              Py_ssize_t Py_UNUSED(count)) {
    return enter(self, true) < 0 ? NULL : ready_awaitable((PyObject *)self);
}

static PyObject *range_aexit(Range *self, PyObject *const *args, Py_ssize_t count) {
    return leave(self, args, count) < 0 ? NULL : ready_awaitable(Py_None);
}

static PyObject *range_set(Range *self, PyObject *positional, PyObject *args) {
    if (PyTuple_GET_SIZE(positional)) profd_core_count_loss(PROFD_BAD_CALL);
    if (args && annotate(self, args) < 0) return NULL;
    Py_RETURN_NONE;
}

/* _copy(default_name, own_track, code), or _copy(). A decorator calls the first form once, and then
 * the second for each call of its function. */
static PyObject *range_copy(Range *self, PyObject *const *args, Py_ssize_t count) {
    Range *copy = allocate();
    if (!copy) return NULL;
    struct spec *spec = &copy->spec;
    *spec = self->spec;
    copy->placement = count == 3 && args[1] == Py_True ? PROFD_OWN_TRACK : self->placement;
    if (count == 3) spec->definition = PyCode_Check(args[2]) ? args[2] : NULL;
    Py_XINCREF(spec->name);
    Py_XINCREF(spec->domain);
    Py_XINCREF(spec->category);
    Py_XINCREF(spec->details);
    Py_XINCREF(spec->op);
    Py_XINCREF(spec->definition);
    if (count && !spec->name && !(spec->name = to_text(args[0]))) Py_CLEAR(copy);
    return (PyObject *)copy;
}

/* Ranges can be pickled, so that a model that holds one can be copied, and so that a decorated
 * function can be pickled by value. */
static PyObject *range_reduce(Range *self, PyObject *Py_UNUSED(none)) {
    struct spec *spec = &self->spec;
    return Py_BuildValue("O()(OOOOIiii)", &RangeType, or_none(spec->name), or_none(spec->domain),
                         or_none(spec->category), or_none(spec->details), spec->color,
                         (int)self->placement, (int)spec->traceback, (int)spec->gpu);
}

static PyObject *range_setstate(Range *self, PyObject *state) {
    arguments given = {0};
    PyObject *details;
    unsigned color;
    int placement, traceback = 0, gpu = 0;
    if (!PyArg_ParseTuple(state, "OOOOIi|ii", &given[NAME], &given[DOMAIN], &given[CATEGORY],
                          &details, &color, &placement, &traceback, &gpu))
        return NULL;
    for (int i = NAME; i <= CATEGORY; i++)
        if (given[i] == Py_None) given[i] = NULL;
    spec_clear(&self->spec);
    if (spec_init(&self->spec, given) < 0) return NULL;
    self->spec.details = PyBytes_Check(details) ? Py_NewRef(details) : NULL;
    self->spec.color = color;
    self->spec.traceback = traceback;
    self->spec.gpu = gpu;
    self->placement = (enum profd_placement)placement;
    Py_RETURN_NONE;
}

static PyObject *range_call(Range *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *function;
    /* This is the one misuse that raises. Without parentheses, the range has replaced the program's
     * function, so carrying on would change the program's results. */
    if (self->named_by_callable)
        return PyErr_Format(PyExc_TypeError, "as a decorator it needs parentheses: @profd.range()");
    if (!PyArg_UnpackTuple(args, "range", 1, 1, &function)) return NULL;
    return PyObject_CallFunctionObjArgs(decorate, self, function, NULL);
}

PyObject *new_range(arguments given) {
    Range *self = allocate();
    if (!self) return NULL;
    PyTypeObject *name_type = given[NAME] ? Py_TYPE(given[NAME]) : &PyUnicode_Type;
    self->named_by_callable = name_type->tp_call || name_type->tp_descr_get;
    if (spec_init(&self->spec, given) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

PyObject *new_operator(arguments given) {
    given[CATEGORY] = operator_category;
    return new_range(given);
}

PyObject *new_named_operator(arguments given, PyObject *type, PyObject *code) {
    Range *self = (Range *)new_operator(given);
    if (self && PyCode_Check(code)) self->spec.definition = Py_NewRef(code);
    if (self && !(self->spec.op = to_text(type))) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *range_vectorcall(PyObject *Py_UNUSED(type), PyObject *const *args, size_t count,
                                  PyObject *keywords) {
    arguments given = {0};
    parse_arguments(args, PyVectorcall_NARGS(count), keywords, given);
    return new_range(given);
}

static PyObject *range_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    return PyVectorcall_Call((PyObject *)type, args, keywords);
}

enum { CONTEXT_METHOD_COUNT = 4 }; /* the first of range_methods, which `with` statements call */

static PyMethodDef range_methods[] = {
    {"__enter__", METHOD(range_enter), METH_FASTCALL, NULL},
    {"__exit__", METHOD(range_exit), METH_FASTCALL, NULL},
    {"__aenter__", METHOD(range_aenter), METH_FASTCALL, NULL},
    {"__aexit__", METHOD(range_aexit), METH_FASTCALL, NULL},
    {"__reduce__", METHOD(range_reduce), METH_NOARGS, NULL},
    {"__setstate__", METHOD(range_setstate), METH_O, NULL},
    {"set", METHOD(range_set), METH_VARARGS | METH_KEYWORDS,
     "Add args to the range, while it is open."},
    {"_start", METHOD(range_start), METH_NOARGS, "Like __enter__, but the range need not nest."},
    {"_around_next", METHOD(range_around_next), METH_NOARGS,
     "Do not count StopIteration as a failure."},
    {"_copy", METHOD(range_copy), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject RangeType = {
    TYPE_HEAD,
    .tp_name = "profd.range",
    .tp_doc = "range(name=None, *, domain=None, category=None, color=None, args=None, "
              "flow_out=None, flow_in=None, traceback=False, gpu=False)\n--\n\n"
              "Record a span of time: use it in `with` or `async with`, or as a decorator.",
    .tp_basicsize = sizeof(Range),
    .tp_dealloc = (destructor)range_dealloc,
    .tp_new = range_new,
    .tp_vectorcall = range_vectorcall,
    .tp_call = (ternaryfunc)range_call,
    .tp_methods = range_methods,
};

int range_init(void) {
    error_key = PyUnicode_InternFromString("error");
    operator_category = PyUnicode_InternFromString("operator");
    if (!error_key || !operator_category || PyType_Ready(&RangeType) < 0) return -1;
    for (int i = 0; i < CONTEXT_METHOD_COUNT; i++)
        if (use_fast_bound_method(&RangeType, range_methods[i].ml_name) < 0) return -1;
    return 0;
}
