/* What profd.client._native offers to profd/integrations beyond the public calls: some Python
 * functions, which _native.pyi documents, and the C API of api.h. */
#include "native.h"

#include <frameobject.h>

#include "api.h"
#include "writer.h"

static PyObject *settings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLong(profd_core_settings());
}

static PyObject *capture_request(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(profd_core_capture_request());
}

static PyObject *ring_use(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyFloat_FromDouble(profd_core_ring_use());
}

static PyObject *step_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(profd_core_step_count());
}

static PyObject *end_step(PyObject *Py_UNUSED(module), PyObject *keep) {
    profd_core_end_step(keep == Py_True);
    Py_RETURN_NONE;
}

static PyObject *named_op(PyObject *Py_UNUSED(module), PyObject *args) {
    arguments given = {0};
    PyObject *type, *code;
    if (!PyArg_ParseTuple(args, "UUOO|U", &given[NAME], &type, &given[ARGS], &code, &given[DOMAIN]))
        return NULL;
    if (given[ARGS] == Py_None) given[ARGS] = NULL;
    return new_named_operator(given, type, code);
}

static PyObject *backdate(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long range, start;
    if (!PyArg_ParseTuple(args, "KK", &range, &start)) return NULL;
    profd_core_backdate(range, start);
    Py_RETURN_NONE;
}

static PyObject *end_range_at(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long range, at;
    int failed = false;
    PyObject *more, *details;
    if (!PyArg_ParseTuple(args, "KOK|p", &range, &more, &at, &failed) ||
        !(details = encode_details(more, NULL, NULL)))
        return NULL;
    profd_core_annotate(range, bytes_text(details));
    if (failed) profd_core_set_failed(range);
    profd_core_end_at(range, at);
    Py_DECREF(details);
    return none_unless(announce_end(range) < 0);
}

static PyObject *name_track(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned tid;
    const char *name;
    if (!PyArg_ParseTuple(args, "Is", &tid, &name)) return NULL;
    profd_core_name_other_thread(tid, c_text(name));
    Py_RETURN_NONE;
}

static PyObject *record_range(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long start, end;
    unsigned tid;
    int depth, failed = false;
    const char *name, *category;
    PyObject *given, *flow_out, *flow_in, *details;
    if (!PyArg_ParseTuple(args, "IKKissOOO|p", &tid, &start, &end, &depth, &name, &category, &given,
                          &flow_out, &flow_in, &failed) ||
        !(details = encode_details(given, flow_out == Py_None ? NULL : flow_out,
                                   flow_in == Py_None ? NULL : flow_in)))
        return NULL;
    if (failed) {
        uint32_t item = profd_item_header(PROFD_DETAIL_FAILED, 0);
        PyBytes_ConcatAndDel(&details, PyBytes_FromStringAndSize((const char *)&item, sizeof item));
        if (!details) return NULL;
    }
    profd_label label = {
        .name = c_text(name), .category = c_text(category), .color = PROFD_NO_COLOR};
    profd_span span = {start, end, tid, depth < 0 ? 0 : (uint16_t)depth,
                       depth < 0 ? PROFD_OWN_TRACK : PROFD_NESTED};
    profd_core_record(span, &label, bytes_text(details));
    Py_DECREF(details);
    Py_RETURN_NONE;
}

static PyObject *set_step_callback(PyObject *Py_UNUSED(module), PyObject *callback) {
    Py_XSETREF(step_callback, Py_NewRef(callback));
    Py_RETURN_NONE;
}

static PyObject *count_lost_gpu_time(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    profd_core_count_loss(PROFD_GPU_TIME_UNREAD);
    Py_RETURN_NONE;
}

/* Whether this thread is in an import, and no step has begun. */
static bool is_importing_at_startup(void) {
    if (profd_core_step_count()) return false;
    bool is_importing = false;
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && !is_importing) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        is_importing =
            !PyUnicode_CompareWithASCIIString(code->co_filename, "<frozen importlib._bootstrap>");
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    PyErr_Clear(); /* there may have been no memory for a frame */
    return is_importing;
}

/* For gc.callbacks, where Python code would swallow a Ctrl-C. The youngest generation is left
 * out: it is collected hundreds of times a second, in microseconds. So are the hundreds of
 * collections that importing a framework causes. */
static PyObject *gc_callback(PyObject *Py_UNUSED(module), PyObject *args) {
    static profd_handle range;
    const char *phase;
    PyObject *info, *generation;
    if (!PyArg_ParseTuple(args, "sO!", &phase, &PyDict_Type, &info)) return NULL;
    if (!strcmp(phase, "stop")) {
        if (range) profd_core_end(profd_core_thread_track(), range);
        range = 0;
    } else if (profd_core_settings() & PROFD_SETTING_API &&
               (generation = PyDict_GetItemString(info, "generation")) &&
               PyLong_AsLong(generation) > 0 && !is_importing_at_startup()) {
        char data[40];
        struct writer out = {.data = data, .capacity = sizeof data};
        size_t start = begin_arg(&out, PROFD_TEXT("generation"));
        put_signed(&out, PyLong_AsLong(generation));
        end_item(&out, start, PROFD_DETAIL_ARG);
        profd_label label = {.name = PROFD_TEXT("garbage collection"),
                             .category = PROFD_TEXT("gc"),
                             .color = PROFD_NO_COLOR};
        range = profd_core_begin(profd_core_thread_track(), PROFD_NESTED, &label, written(&out));
    }
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"settings", settings, METH_NOARGS, NULL},
    {"capture_request", capture_request, METH_NOARGS, NULL},
    {"ring_use", ring_use, METH_NOARGS, NULL},
    {"step_count", step_count, METH_NOARGS, NULL},
    {"end_step", end_step, METH_O, NULL},
    {"named_op", named_op, METH_VARARGS, NULL},
    {"backdate", backdate, METH_VARARGS, NULL},
    {"end_range_at", end_range_at, METH_VARARGS, NULL},
    {"name_track", name_track, METH_VARARGS, NULL},
    {"record_range", record_range, METH_VARARGS, NULL},
    {"set_step_callback", set_step_callback, METH_O, NULL},
    {"count_lost_gpu_time", count_lost_gpu_time, METH_NOARGS, NULL},
    {"gc_callback", gc_callback, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int integrations_init(PyObject *module) {
    static struct client_api api = {
        .range_type = &RangeType,
        .range_begin = range_begin,
        .range_end = range_end,
        .forgive_error = suppress_error,
    };
    PyObject *capsule = PyCapsule_New(&api, CLIENT_API_CAPSULE, NULL);
    int result = capsule ? PyModule_AddObjectRef(module, "_C_API", capsule) : -1;
    Py_XDECREF(capsule);
    return result < 0 || awaits_init(module) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
