/* The CUDA runtime's kernels, and cuBLAS. Kernels take time, but never run. */
#include "machine.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

/* ---- Kernels ---- */

static const void *sleep_kernel; /* behind torch.cuda._sleep(cycles); a cycle is 1 ns here */

/* Each kernel's name, by its function's address. */
static struct registration {
    const void *function;
    const char *name;
} registrations[1 << 18];

static struct registration *registration_of(const void *function) {
    size_t count = sizeof registrations / sizeof *registrations, at = (uintptr_t)function / 16;
    while (registrations[at % count].function && registrations[at % count].function != function)
        at++;
    return &registrations[at % count];
}

/* nvcc turns kernel<<<...>>>() into a push and a pop, and the stream is known only through them. */
static __thread struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} pushed;

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const char *function, char *device_function,
                            const char *name) {
    if (strstr(name, "11spin_kernelEl")) sleep_kernel = function;
    *registration_of(function) = (struct registration){function, name};
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
    pushed = (typeof(pushed)){grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_bytes = pushed.shared_bytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    TRACE_CALL(cudaLaunchKernel_v7000, .name = registration_of(function)->name);
    if (function == sleep_kernel)
        run_kernel(stream_of(stream), *(int64_t *)arguments[0]);
    else
        run_ordinary_kernel(stream_of(stream));
    return check_launch(stream_of(stream));
}

extern typeof(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));
extern typeof(cudaLaunchKernel) cudaLaunchCooperativeKernel
    __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *function,
                                void **arguments) {
    return cudaLaunchKernel(function, launch->gridDim, launch->blockDim, arguments,
                            launch->dynamicSmemBytes, launch->stream);
}

/* ---- The time that the truth covers: torch.cuda.profiler.start() and stop() ---- */

cudaError_t cudaProfilerStart(void) {
    struct context *context = own_context();
    context->measured_from = now();
    context->measured_until = UNKNOWN;
    return cudaSuccess;
}

cudaError_t cudaProfilerStop(void) {
    own_context()->measured_until = now();
    return cudaSuccess;
}

/* ---- cuBLAS. A handle holds only its stream. ---- */

struct blas_handle {
    cudaStream_t stream;
};

int cublasCreate_v2(struct blas_handle **handle) {
    *handle = calloc(1, sizeof **handle);
    return *handle == NULL;
}

int cublasSetStream_v2(struct blas_handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

/* build.py sends every gemm, gemv and dot here. */
INTERNAL int run_blas_kernel(struct blas_handle *handle) {
    TRACE_CALL(cudaLaunchKernel_v7000, .name = "simulated_gemm");
    run_ordinary_kernel(stream_of(handle->stream));
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a_layout, void *b_layout,
                                   void *c_layout, void *d_layout, void *preference, int wanted,
                                   void *results, int *found) {
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    TRACE_CALL(cudaLaunchKernel_v7000, .name = "simulated_gemm");
    run_ordinary_kernel(stream_of(stream));
    return 0;
}
