/* A layer's range, forward. */
#include "places.h"

/* For PyArg_Parse's O&. None gives NULL. */
static int to_place(PyObject *given, void *place) {
    *(PyObject **)place = given == Py_None ? NULL : given;
    if (given == Py_None || PyObject_TypeCheck(given, &PlaceType)) return true;
    PyErr_SetString(PyExc_TypeError, "expected a Place or None");
    return false;
}

static PyObject *place_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *forward, *backward;
    Place *caller;
    int is_compiled;
    if (!PyArg_ParseTuple(args, "O!O!O&p", &RangeType, &forward, &RangeType, &backward, to_place,
                          &caller, &is_compiled))
        return NULL;
    Place *self = (Place *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->forward = Py_NewRef(forward);
    self->backward = Py_NewRef(backward);
    self->caller = (Place *)Py_XNewRef((PyObject *)caller);
    self->depth = caller ? caller->depth + 1 : 1;
    self->is_compiled = is_compiled;
    return (PyObject *)self;
}

/* No other member can lead back here. */
static int place_traverse(Place *self, visitproc visit, void *arg) {
    Py_VISIT(self->caller);
    return 0;
}

static void place_dealloc(Place *self) {
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->forward);
    Py_DECREF(self->backward);
    Py_XDECREF(self->caller);
    Py_XDECREF(self->module);
    Py_XDECREF(self->path);
    Py_XDECREF(self->first_part);
    Py_XDECREF(self->next);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *place_enter(Place *self, PyObject *const *Py_UNUSED(args),
                             Py_ssize_t Py_UNUSED(count)) {
    if (push_call(self) < 0) return NULL;
    if (range_begin(self->forward) == 0) Py_RETURN_NONE;
    PyObject *type, *error, *traceback; /* __exit__ will not be called */
    PyErr_Fetch(&type, &error, &traceback);
    pop_call(self);
    PyErr_Restore(type, error, traceback);
    return NULL;
}

/* Checkpointing raises this when it has recomputed enough. */
static bool is_early_stop(PyObject *type) {
    return PyType_Check(type) &&
           !strcmp(((PyTypeObject *)type)->tp_name, "_StopRecomputationError");
}

static PyObject *place_exit(Place *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *error_type = count && !is_early_stop(args[0]) ? args[0] : Py_None;
    return none_unless(pop_call(self) < 0 || range_end(self->forward, error_type) < 0);
}

PyTypeObject PlaceType = {
    TYPE_HEAD,
    .tp_name = "profd.client._native.Place",
    .tp_basicsize = sizeof(Place),
    .tp_flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = place_new,
    .tp_traverse = (traverseproc)place_traverse,
    .tp_dealloc = (destructor)place_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"__enter__", METHOD(place_enter), METH_FASTCALL, NULL},
            {"__exit__", METHOD(place_exit), METH_FASTCALL, NULL},
            {NULL, NULL, 0, NULL},
        },
};

int places_init(PyObject *module) {
    if (PyModule_AddType(module, &PlaceType) < 0) return -1;
    return bind_cheaply(&PlaceType, "__enter__") < 0 ? -1 : bind_cheaply(&PlaceType, "__exit__");
}
