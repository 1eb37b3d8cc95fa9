/* The C API of profd.client._native, for the extensions in profd/integrations.
 *
 * The client publishes one table of functions in a capsule, which an extension imports once. The
 * API is private: both sides are always built and installed together. Callers hold the GIL. */
#ifndef PROFD_API_H
#define PROFD_API_H

#include "extension.h"

#include "core.h"

#define CLIENT_API_CAPSULE "profd.client._native._C_API"

struct client_api {
    PyTypeObject *range_type; /* profd.range */

    /* These enter and leave a profd.range, as `with` does. `error_type` is the type of the
     * exception that ends it, or None. They return -1 only if a signal handler has raised. */
    int (*range_begin)(PyObject *range);
    int (*range_end)(PyObject *range, PyObject *error_type);

    /* Clears the pending exception and returns 0, unless it must reach the program (a signal
     * handler raised it, say). Then it stays pending, and the result is -1. */
    int (*forgive_error)(void);
};

/* Copies the table into `api`, so that a call goes through only one pointer. Returns -1 with an
 * exception on failure. */
static inline int import_client_api(struct client_api *api) {
    const struct client_api *table = PyCapsule_Import(CLIENT_API_CAPSULE, 0);
    if (!table) return -1;
    *api = *table;
    return 0;
}

#endif
