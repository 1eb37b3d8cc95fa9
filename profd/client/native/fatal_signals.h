#ifndef PROFD_FATAL_SIGNALS_H
#define PROFD_FATAL_SIGNALS_H

#include <Python.h>

/* Functions of _hooks, which _hooks.pyi documents. */
PyObject *catch_fatal_signals(PyObject *module, PyObject *args);
PyObject *precede_fatal_handlers(PyObject *module, PyObject *none);

#endif
