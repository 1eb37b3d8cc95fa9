/* Runs an expected call of a module without entering the Python wrapper. The wrapper stays a
 * Python function, for torch.compile to read; only what calling it does is replaced. */
#include "places.h"

static vectorcallfunc run_python;
static PyObject *wrapped, *on_error;

/* Returns with an error: the call's own, unless a signal handler has raised meanwhile. */
static void leave_failed(Place *place) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (leave_place(place, type) == 0 && PyErr_GivenExceptionMatches(type, PyExc_RuntimeError))
        Py_XDECREF(PyObject_CallOneArg(on_error, error));
    if (PyErr_Occurred() && forgive_error() < 0) {
        Py_DECREF(type);
        Py_DECREF(error);
        Py_XDECREF(traceback);
    } else {
        PyErr_Restore(type, error, traceback);
    }
}

static PyObject *call_module(PyObject *wrapper, PyObject *const *args, size_t count,
                             PyObject *keywords) {
    Place *place = PyVectorcall_NARGS(count) ? take_expected(args[0]) : NULL;
    if (!place) return run_python(wrapper, args, count, keywords);
    PyObject *result = NULL;
    if (enter_place(place) == 0) {
        result = PyObject_Vectorcall(wrapped, args, count, keywords);
        if (!result)
            leave_failed(place);
        else if (leave_place(place, Py_None) < 0)
            Py_CLEAR(result);
    }
    Py_DECREF(place);
    return result;
}

static PyObject *add_shortcut(PyObject *Py_UNUSED(module), PyObject *args) {
    PyFunctionObject *wrapper;
    if (run_python) return PyErr_Format(PyExc_RuntimeError, "there is a shortcut already");
    if (!PyArg_ParseTuple(args, "O!OO", &PyFunction_Type, &wrapper, &wrapped, &on_error))
        return NULL;
    Py_INCREF(wrapped);
    Py_INCREF(on_error);
    run_python = wrapper->vectorcall;
#if PY_VERSION_HEX >= 0x030c0000
    PyFunction_SetVectorcall(wrapper, call_module);
#else
    wrapper->vectorcall = call_module;
#endif
    Py_RETURN_NONE;
}

PyMethodDef shortcut_functions[] = {
    {"add_shortcut", add_shortcut, METH_VARARGS,
     "Take the wrapper of Module._call_impl, what it wraps, and what to tell of a RuntimeError."},
    {NULL, NULL, 0, NULL},
};
