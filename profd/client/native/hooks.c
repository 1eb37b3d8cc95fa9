/* profd.client._hooks: the audit hook and the calls into the core that watch.py and its helpers
 * need. _hooks.pyi documents the functions.
 *
 * It keeps to the stable ABI, so that `profctl run` can load it into any CPython from 3.10 on. */
#include <Python.h>
#include <string.h>

#include "core.h"
#include "fatal_signals.h"

/* These are outside the limited API, but are the same in every version. */
PyAPI_FUNC(int) PySys_AddAuditHook(int (*hook)(const char *, PyObject *, void *), void *context);
PyAPI_FUNC(PyThreadState *) PyInterpreterState_ThreadHead(PyInterpreterState *interpreter);

static PyInterpreterState *watched_interpreter;
static PyObject *on_exec, *on_uncaught;

/* These exist from 3.11 on. They suspend tracing, or a debugger would step into our callbacks. */
__attribute__((weak)) void PyThreadState_EnterTracing(PyThreadState *state);
__attribute__((weak)) void PyThreadState_LeaveTracing(PyThreadState *state);

/* Avoids a call into Python when a program evaluates the same code object in a loop, or code that
 * has no file. */
static bool may_have_new_source(PyObject *code) {
    static PyObject *last, *attribute;
    if (code == last) return false;
    if (!attribute) attribute = PyUnicode_InternFromString("co_filename");
    if (!attribute) return false;
    PyObject *previous = last;
    PyObject *file = PyObject_GetAttr(code, attribute);
    bool has_file = file && PyUnicode_Check(file) && PyUnicode_ReadChar(file, 0) != '<';
    Py_XDECREF(file);
    PyErr_Clear();
    if (!has_file) return false;
    last = Py_NewRef(code);
    Py_XDECREF(previous);
    return true;
}

/* Python calls this for every audited event, even each id(), so it must reject others quickly. */
static int audit(const char *event, PyObject *args, void *Py_UNUSED(context)) {
    bool is_exec = event[0] == 'e' && !strcmp(event, "exec");
    if (!is_exec && (event[0] != 's' || strcmp(event, "sys.excepthook"))) return 0;
    if (!Py_IsInitialized() || PyInterpreterState_Get() != watched_interpreter) return 0;
    if (PyTuple_Size(args) != (is_exec ? 1 : 4)) return 0;
    if (is_exec && !may_have_new_source(PyTuple_GetItem(args, 0))) return 0;
    if (PyThreadState_EnterTracing) PyThreadState_EnterTracing(PyThreadState_Get());
    PyObject *result = PyObject_CallObject(is_exec ? on_exec : on_uncaught, args);
    if (PyThreadState_LeaveTracing) PyThreadState_LeaveTracing(PyThreadState_Get());
    Py_XDECREF(result);
    if (result) return 0;
    /* on_exec suppresses its own errors, so this one comes from the program's signal handler. */
    if (is_exec && !PyErr_ExceptionMatches(PyExc_RecursionError)) return -1;
    PyErr_Clear();
    return 0;
}

static PyObject *listen_to_audits(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *exec, *uncaught;
    if (!PyArg_ParseTuple(args, "OO", &exec, &uncaught)) return NULL;
    if (watched_interpreter) return Py_NewRef(Py_None);
    on_exec = Py_NewRef(exec);
    on_uncaught = Py_NewRef(uncaught);
    watched_interpreter = PyInterpreterState_Get();
    return PySys_AddAuditHook(audit, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *addresses(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    return Py_BuildValue("NNN", PyLong_FromVoidPtr(interpreter),
                         PyLong_FromVoidPtr(PyInterpreterState_ThreadHead(interpreter)),
                         PyLong_FromVoidPtr(PyThreadState_Get()));
}

/* A converter for "O&". The format "y#", if built with the headers of 3.13 or later, would fail in
 * every earlier Python. */
static int to_text(PyObject *bytes, void *text) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) return false;
    *(profd_text *)text = (profd_text){data, (size_t)size};
    return true;
}

static PyObject *declare(PyObject *args, enum profd_declaration kind) {
    profd_text data;
    if (!PyArg_ParseTuple(args, "O&", to_text, &data)) return NULL;
    profd_core_declare(kind, data);
    return Py_NewRef(Py_None);
}

static PyObject *declare_interpreter(PyObject *Py_UNUSED(module), PyObject *args) {
    return declare(args, PROFD_DECLARE_INTERPRETER);
}

static PyObject *declare_source(PyObject *Py_UNUSED(module), PyObject *args) {
    return declare(args, PROFD_DECLARE_SOURCE);
}

static PyObject *declare_fact(PyObject *Py_UNUSED(module), PyObject *args) {
    return declare(args, PROFD_DECLARE_FACT);
}

static PyObject *frame(PyObject *Py_UNUSED(module), PyObject *args) {
    profd_text function, file;
    unsigned caller, line;
    if (!PyArg_ParseTuple(args, "IO&O&I", &caller, to_text, &function, to_text, &file, &line))
        return NULL;
    return PyLong_FromUnsignedLong(profd_core_frame(true, caller, function, file, line));
}

static PyObject *mark_exception(PyObject *Py_UNUSED(module), PyObject *args) {
    profd_label label = {.name = PROFD_TEXT("uncaught exception"),
                         .category = PROFD_TEXT("exception"),
                         .color = 0xff0000};
    profd_text details;
    if (!PyArg_ParseTuple(args, "IO&", &label.stack, to_text, &details)) return NULL;
    profd_core_mark(PROFD_THREAD, &label, details);
    return Py_NewRef(Py_None);
}

static PyObject *is_enabled(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(profd_core_enabled());
}

static PyObject *connect_now(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    profd_core_connect();
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"listen", listen_to_audits, METH_VARARGS, NULL},
    {"catch_fatal_signals", catch_fatal_signals, METH_VARARGS, NULL},
    {"precede_fatal_handlers", precede_fatal_handlers, METH_NOARGS, NULL},
    {"addresses", addresses, METH_NOARGS, NULL},
    {"declare_interpreter", declare_interpreter, METH_VARARGS, NULL},
    {"declare_source", declare_source, METH_VARARGS, NULL},
    {"declare_fact", declare_fact, METH_VARARGS, NULL},
    {"frame", frame, METH_VARARGS, NULL},
    {"mark_exception", mark_exception, METH_VARARGS, NULL},
    {"is_enabled", is_enabled, METH_NOARGS, NULL},
    {"connect", connect_now, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__hooks(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_hooks", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "DETAIL_ARG", PROFD_DETAIL_ARG) < 0 ||
                   PyModule_AddIntConstant(module, "ITEM_TAG_SHIFT", PROFD_ITEM_TAG_SHIFT) < 0))
        Py_CLEAR(module);
    return module;
}
