/* Prints the median ns of each kind of range. The argument `profd` says that it is the tool. */
#include <nvtx3/nvToolsExt.h>
#include <profd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PASSES = 100000, ROUNDS = 21 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static int ascending(const void *a, const void *b) { return *(double *)a > *(double *)b ? 1 : -1; }

#define MEASURE(name, body)                                                                        \
    for (int round = 0; round < ROUNDS; round++) {                                                 \
        double began = now();                                                                      \
        for (int i = 0; i < PASSES; i++) body;                                                     \
        times[round] = (now() - began) / PASSES;                                                   \
        under_profd ? profd_dump() : usleep(300000); /* each tool catches up */                    \
    }                                                                                              \
    qsort(times, ROUNDS, sizeof *times, ascending);                                                \
    printf("ns %s %f\n", name, times[ROUNDS / 2])

int main(int count, char **arguments) {
    int under_profd = count > 1 && !strcmp(arguments[1], "profd");
    double times[ROUNDS];
    nvtxEventAttributes_t registered = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                        .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                        .message.registered = nvtxDomainRegisterStringA(NULL, "x")};
    MEASURE("nvtx", (nvtxRangePushA("x"), nvtxRangePop()));
    MEASURE("registered", (nvtxRangePushEx(&registered), nvtxRangePop()));
    if (!under_profd) return 0;
    MEASURE("profd", profd_end_range(profd_begin_range("x", NULL)));
}
