/* The extension profd.integrations.torch._layers: the code that runs for every call of a module.
 *
 * It is in C because a layer's work empties the CPU's caches, so that Python there costs many
 * times what it would in a loop. ../_layers.pyi documents what Python sees of it.
 *
 *   call_site.c   ModuleCallSite, which records a module's forward range
 *   call_stack.c  each thread's open module calls, and which module made each autograd node
 *   fast_path.c   runs the calls that repeat the previous forward pass, without Python
 *   backward.c    finds the boundaries between modules in the graph, and records backward ranges
 *   cost.c        adds up the time that all this takes, for layer_period=auto
 *   teardown.c    keeps a graph that backward.c has walked from overflowing the stack
 *
 * Unless a comment says otherwise, a function that returns int gives -1 with an exception set. */
#ifndef PROFD_LAYERS_H
#define PROFD_LAYERS_H

#include "api.h"
#include "room.h"

/* A module under one name and one caller. Every forward pass that gets there uses this object. */
typedef struct ModuleCallSite {
    PyObject_HEAD
    PyObject *forward;             /* a profd.range */
    PyObject *backward;            /* a profd.range */
    struct ModuleCallSite *caller; /* or NULL */
    int depth;                     /* 1 if there is no caller */
    bool is_compiled;

    /* Most forward passes repeat the previous one, so these predict the next call. Each is a weak
     * reference to a call site, or NULL. */
    PyObject *first_callee; /* the one that was called first within this one */
    PyObject *next_sibling; /* the one that was called next after this one */

    /* A prediction of this site is right if the call is of `module`, and if the submodule at `path`
     * has been called `number` times within the open call at `parent_index` in the call stack. */
    PyObject *module; /* a weak reference */
    PyObject *path;
    uint32_t parent_index;
    Py_ssize_t number;
} ModuleCallSite;

/* extension.c */
extern struct client_api client;

/* Each adds its file's types and functions to the extension. */
int backward_init(PyObject *extension);
int call_site_init(PyObject *extension);
int call_stack_init(PyObject *extension);
int cost_init(PyObject *extension);
int fast_path_init(PyObject *extension);
int teardown_init(void);

/* call_site.c: these begin and end a call of the module, as `with site` does. */
extern PyTypeObject ModuleCallSiteType;
int enter_call_site(ModuleCallSite *site);
int leave_call_site(ModuleCallSite *site, PyObject *error_type);

/* call_stack.c: these act on the calling thread's stack. */
int push_call(ModuleCallSite *site);
/* Pops the innermost call even if it is not `site`'s, as when greenlets end calls out of order, so
 * that the stack does empty. */
int pop_call(ModuleCallSite *site);
/* Whether the thread is within a call whose modules are not to be recorded. */
bool are_modules_hidden(void);
/* If this call of `module` was predicted, counts it and returns a new reference to its site.
 * Otherwise returns NULL, with no exception. */
ModuleCallSite *take_prediction(PyObject *module);
/* Returns the site that made the autograd node with this sequence number (borrowed), or NULL. */
ModuleCallSite *owner_of_node(uint64_t number);

/* cost.c: call these around the work of recording a layer. */
uint64_t begin_cost(void);
void end_cost(uint64_t began);

/* teardown.c: call it for every node of a large graph that Python has seen. */
int limit_teardown_depth(PyObject *node, uint64_t number);

#endif
