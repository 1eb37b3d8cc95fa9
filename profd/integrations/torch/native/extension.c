/* The entry point of the extension profd.integrations.torch._layers. */
#include "layers.h"

struct client_api client;

PyMODINIT_FUNC PyInit__layers(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                     .m_name = "profd.integrations.torch._layers", .m_size = -1};
    if (import_client_api(&client) < 0) return NULL;
    PyObject *extension = PyModule_Create(&definition);
    if (!extension) return NULL;
    if (backward_init(extension) < 0 || call_site_init(extension) < 0 ||
        call_stack_init(extension) < 0 || cost_init(extension) < 0 ||
        fast_path_init(extension) < 0 || teardown_init() < 0)
        Py_CLEAR(extension);
    return extension;
}
