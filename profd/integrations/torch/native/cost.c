/* Adds up the time that recording layers takes in C, from which layer_period.py chooses a period.
 * The clock is read only while that has asked for it. */
#include "layers.h"

#include <time.h>

static bool is_measuring;
static uint64_t total; /* ns, on all threads; the GIL guards it */

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

uint64_t begin_cost(void) { return is_measuring ? now() : 0; }

void end_cost(uint64_t began) {
    if (began) total += now() - began;
}

static PyObject *measure_cost(PyObject *Py_UNUSED(module), PyObject *is_wanted) {
    is_measuring = is_wanted == Py_True;
    return PyLong_FromUnsignedLongLong(total);
}

int cost_init(PyObject *extension) {
    static PyMethodDef functions[] = {
        {"measure_cost", measure_cost, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(extension, functions);
}
