/* Device and pinned memory, which are both host memory. Bytes move at the call; time is queued. */
#include "machine.h"

#include <cuda_runtime_api.h>
#include <string.h>
#include <sys/mman.h>

#define LARGEST_REAL_COPY (1 << 20) /* larger ones would cost CPU time that a real GPU does not */
#define PAGE 4096
#define COPY_LATENCY 2000
#define HOST_BYTES_PER_NS 25
#define DEVICE_BYTES_PER_NS 1000

/* Addresses are never used twice: PyTorch's allocators seldom give any back. */
struct arena {
    char *base;
    _Atomic size_t used;
};

static struct arena device, pinned;

static void reserve_arenas(void) {
    device.base = mmap(NULL, 2 * DEVICE_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (device.base == MAP_FAILED) fail("cannot reserve addresses for the GPU's memory");
    pinned.base = device.base + DEVICE_BYTES;
}

static cudaError_t allocate(struct arena *arena, void **address, size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, reserve_arenas);
    size_t rounded = (bytes + PAGE - 1) / PAGE * PAGE, offset = arena->used;
    do {
        if (rounded > DEVICE_BYTES - offset) return cudaErrorMemoryAllocation;
    } while (!atomic_compare_exchange_weak(&arena->used, &offset, offset + rounded));
    *address = arena->base + offset;
    return cudaSuccess;
}

static bool holds(const struct arena *arena, const void *address) {
    return (uintptr_t)address - (uintptr_t)arena->base < arena->used;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    use_current_device();
    return check_unsafe_call() ?: (int)allocate(&device, address, bytes);
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    return allocate(&pinned, address, bytes);
}

cudaError_t cudaFree(void *address) {
    cudaError_t error = address ? check_unsafe_call() : cudaSuccess;
    if (address && !error) spin_for_device();
    return error;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *total = DEVICE_BYTES;
    *available = DEVICE_BYTES - device.used;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *address) {
    *attributes = (struct cudaPointerAttributes){
        .type = holds(&device, address)   ? cudaMemoryTypeDevice
                : holds(&pinned, address) ? cudaMemoryTypeHost
                                          : cudaMemoryTypeUnregistered,
        .devicePointer = (void *)address,
        .hostPointer = (void *)address,
    };
    return cudaSuccess;
}

void copy_if_small(void *to, const void *from, size_t bytes) {
    if (bytes && bytes <= LARGEST_REAL_COPY) memmove(to, from, bytes);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    bool stays_on_device = holds(&device, to) && holds(&device, from);
    size_t speed = stays_on_device ? DEVICE_BYTES_PER_NS : HOST_BYTES_PER_NS;
    TRACE_CALL(cudaMemcpyAsync_v3020, .bytes = bytes,
               .kind = stays_on_device      ? COPY_WITHIN
                       : holds(&device, to) ? COPY_IN
                                            : COPY_OUT);
    copy_if_small(to, from, bytes);
    run_kernel(stream_of(stream), COPY_LATENCY + bytes / speed);
    if (!holds(&device, to) && !holds(&pinned, to)) /* a copy to pageable memory always waits */
        return cudaStreamSynchronize(stream);
    return check_launch(stream_of(stream));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
    TRACE_CALL(cudaMemsetAsync_v3020, .kind = SET, .bytes = bytes);
    if (bytes <= LARGEST_REAL_COPY) memset(address, value, bytes);
    run_kernel(stream_of(stream), COPY_LATENCY + bytes / DEVICE_BYTES_PER_NS);
    return check_launch(stream_of(stream));
}
