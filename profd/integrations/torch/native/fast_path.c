/* Runs most calls of modules without entering the Python wrapper of Module._call_impl: those that
 * repeat the previous forward pass and those that are not to be recorded.
 *
 * The wrapper stays a Python function, because torch.compile must be able to read it. Only its
 * vectorcall, the C function that CPython uses to call it, is replaced. */
#include "layers.h"

static vectorcallfunc run_python;  /* the wrapper's own vectorcall: the slow path */
static PyObject *original;         /* PyTorch's Module._call_impl */
static PyObject *on_runtime_error; /* called with each RuntimeError that leaves a module */

/* `site` may be NULL. An exception is still set on return: the module's, unless a signal handler
 * has raised another. */
static void leave_after_error(ModuleCallSite *site) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    bool has_left = !site || leave_call_site(site, type) == 0;
    /* A RecursionError is a RuntimeError too, but leaves no room for another call. */
    if (has_left && PyErr_GivenExceptionMatches(type, PyExc_RuntimeError) &&
        !PyErr_GivenExceptionMatches(type, PyExc_RecursionError))
        Py_XDECREF(PyObject_CallOneArg(on_runtime_error, error));
    if (PyErr_Occurred() && client.forgive_error() < 0) {
        Py_DECREF(type);
        Py_DECREF(error);
        Py_XDECREF(traceback);
    } else {
        PyErr_Restore(type, error, traceback);
    }
}

static PyObject *call_unrecorded(PyObject *const *args, size_t count, PyObject *keywords) {
    PyObject *result = PyObject_Vectorcall(original, args, count, keywords);
    if (!result) leave_after_error(NULL);
    return result;
}

/* `began` is from begin_cost(). */
static PyObject *call_recorded(ModuleCallSite *site, uint64_t began, PyObject *const *args,
                               size_t count, PyObject *keywords) {
    if (enter_call_site(site) < 0) return NULL;
    end_cost(began);
    PyObject *result = PyObject_Vectorcall(original, args, count, keywords);
    began = begin_cost();
    if (!result)
        leave_after_error(site);
    else if (leave_call_site(site, Py_None) < 0)
        Py_CLEAR(result);
    end_cost(began);
    return result;
}

static PyObject *call_module(PyObject *wrapper, PyObject *const *args, size_t count,
                             PyObject *keywords) {
    if (are_modules_hidden()) return call_unrecorded(args, count, keywords);
    uint64_t began = begin_cost();
    ModuleCallSite *site = PyVectorcall_NARGS(count) ? take_prediction(args[0]) : NULL;
    if (!site) return run_python(wrapper, args, count, keywords);
    PyObject *result = call_recorded(site, began, args, count, keywords);
    Py_DECREF(site);
    return result;
}

static PyObject *install_fast_path(PyObject *Py_UNUSED(module), PyObject *args) {
    PyFunctionObject *wrapper;
    if (run_python) return PyErr_Format(PyExc_RuntimeError, "the fast path is already installed");
    if (!PyArg_ParseTuple(args, "O!OO", &PyFunction_Type, &wrapper, &original, &on_runtime_error))
        return NULL;
    Py_INCREF(original);
    Py_INCREF(on_runtime_error);
    run_python = wrapper->vectorcall;
#if PY_VERSION_HEX >= 0x030c0000
    PyFunction_SetVectorcall(wrapper, call_module);
#else
    wrapper->vectorcall = call_module;
#endif
    Py_RETURN_NONE;
}

int fast_path_init(PyObject *extension) {
    static PyMethodDef functions[] = {
        {"install_fast_path", install_fast_path, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(extension, functions);
}
