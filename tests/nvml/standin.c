/* A stand-in for libnvidia-ml.so.1, type-checked against NVIDIA's own header.
 *
 * $NVML_STANDIN names a script, which is read again whenever it is replaced. Each line is
 *     KEY GPU VALUE        (GPU is an index, or -1 for all; later lines win)
 * KEY is a quantity below, `error:CALL` with an NVML error code, or `hang:CALL`. CALL is a
 * function's name without `nvml` or `nvmlDeviceGet`, `fieldN`, or `*` for every call on a GPU.
 * It checks the binary interface and profd's handling of errors, not a real driver's behaviour. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MAX_GPUS = 16, MAX_RULES = 128, ALL = -1 };
#define GIB 1073741824.0
#define OK NVML_SUCCESS

static struct nvmlDevice_st { int index; } gpus[MAX_GPUS];

static struct rule {
    char key[64];
    int gpu;
    double value;
} rules[MAX_RULES];

static int rule_count, initialised, xids_sent;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Reloads the rules if the script was replaced. It checks at most every 10 ms. */
static void read_script(void) {
    static struct stat known;
    static double checked_at;
    const char *path = getenv("NVML_STANDIN");
    struct stat status;
    if (seconds() - checked_at < 0.01) return;
    checked_at = seconds();
    if (!path || stat(path, &status)) return;
    if (status.st_ino == known.st_ino && status.st_mtim.tv_nsec == known.st_mtim.tv_nsec) return;
    known = status;
    FILE *script = fopen(path, "r");
    for (rule_count = 0; rule_count < MAX_RULES; rule_count++) {
        struct rule *rule = &rules[rule_count];
        if (fscanf(script, "%63s %d %lf", rule->key, &rule->gpu, &rule->value) != 3) break;
    }
    fclose(script);
}

/* The value of the last rule for this GPU whose key is `prefix` followed by `key`. */
static double lookup(const char *prefix, const char *key, int gpu, double fallback) {
    size_t skip = strlen(prefix);
    for (int i = rule_count - 1; i >= 0; i--)
        if (!strncmp(rules[i].key, prefix, skip) && !strcmp(rules[i].key + skip, key) &&
            (rules[i].gpu == ALL || rules[i].gpu == gpu))
            return rules[i].value;
    return fallback;
}

/* With `noise` set, every reading differs from the last, as on a busy GPU. */
static double quantity(nvmlDevice_t gpu, const char *key, double fallback) {
    double value = lookup("", key, gpu ? gpu->index : ALL, fallback);
    return lookup("", "noise", ALL, 0) && gpu ? value * (1 - rand() % 100 / 500.0) : value;
}

static unsigned long long to_unsigned(double value) {
    return value < 0 ? ~0ull : (unsigned long long)value; /* all ones means "not available" */
}

/* Blocks for as long as the script says that the call hangs, then returns its error code. */
static nvmlReturn_t scripted_result(const char *call, int gpu) {
    read_script();
    for (; lookup("hang:", call, gpu, 0); read_script()) usleep(10000);
    return (nvmlReturn_t)lookup("error:", call, gpu,
                                gpu == ALL ? OK : lookup("error:", "*", gpu, OK));
}

/* Starts each function: returns from it if the script says that the call fails. */
#define PLAY(call, index)                                                                          \
    do {                                                                                           \
        nvmlReturn_t result =                                                                      \
            initialised ? scripted_result(call, index) : NVML_ERROR_UNINITIALIZED;                 \
        if (result != OK) return result;                                                           \
    } while (0)

#define GETTER(name, type, key, fallback)                                                          \
    nvmlReturn_t nvmlDeviceGet##name(nvmlDevice_t gpu, type *value) {                              \
        PLAY(#name, gpu->index);                                                                   \
        *value = (type)to_unsigned(quantity(gpu, key, fallback));                                  \
        return OK;                                                                                 \
    }

GETTER(PowerUsage, unsigned, "power", 312500)
GETTER(EnforcedPowerLimit, unsigned, "power_limit", 700000)
GETTER(CurrentClocksThrottleReasons, unsigned long long, "throttle", 1)
#ifndef OLD_DRIVER
GETTER(CurrentClocksEventReasons, unsigned long long, "throttle", 1)
#endif

/* The count is constant, unless `draw` gives a power in watts for it to rise by. */
nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t gpu, unsigned long long *value) {
    static double drawn[MAX_GPUS], read_at[MAX_GPUS];
    PLAY("TotalEnergyConsumption", gpu->index);
    double now = seconds(), *then = &read_at[gpu->index];
    if (*then) drawn[gpu->index] += 1000 * (now - *then) * lookup("", "draw", gpu->index, 0);
    *then = now;
    *value = to_unsigned(quantity(gpu, "energy", 5e6) + drawn[gpu->index]);
    return OK;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    nvmlReturn_t result = scripted_result("Init", ALL);
    initialised += result == OK;
    return result;
}

nvmlReturn_t nvmlShutdown(void) { return initialised-- ? OK : NVML_ERROR_UNINITIALIZED; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "580.65.06");
    return OK;
}

const char *nvmlErrorString(nvmlReturn_t result) {
    (void)result;
    return "stand-in error";
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    PLAY("Count", ALL);
    *count = (unsigned)quantity(NULL, "count", 2);
    return OK;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *gpu) {
    PLAY("HandleByIndex", (int)index);
    gpus[index].index = (int)index;
    *gpu = &gpus[index];
    return OK;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t gpu, char *name, unsigned size) {
    PLAY("Name", gpu->index);
    snprintf(name, size, "%s", lookup("", "garbled_name", gpu->index, 0) ? "\xf8" : "Stand-in");
    return OK;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t gpu, char *uuid, unsigned size) {
    PLAY("UUID", gpu->index);
    snprintf(uuid, size, "GPU-%08d", (int)lookup("", "serial", gpu->index, gpu->index));
    return OK;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *rates) {
    PLAY("UtilizationRates", gpu->index);
    rates->gpu = (unsigned)to_unsigned(quantity(gpu, "utilization", 87));
    rates->memory = (unsigned)quantity(gpu, "memory_utilization", 41);
    return OK;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t gpu, nvmlMemory_t *memory) {
    PLAY("MemoryInfo", gpu->index);
    *memory = (nvmlMemory_t){.total = 80 * GIB, .free = 59 * GIB, .used = 21 * GIB};
    return OK;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t gpu, nvmlMemory_v2_t *memory) {
    PLAY("MemoryInfo_v2", gpu->index);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memory->total = 80 * GIB;
    memory->reserved = GIB;
    memory->used = to_unsigned(quantity(gpu, "memory", 20 * GIB));
    return OK;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t gpu, nvmlTemperature_t *reading) {
    PLAY("TemperatureV", gpu->index);
    reading->temperature = (int)quantity(gpu, "temperature", 61);
    return OK;
}
#endif

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t gpu, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius) {
    PLAY("Temperature", gpu->index);
    *celsius = sensor == NVML_TEMPERATURE_GPU ? (unsigned)quantity(gpu, "temperature", 61) : 0;
    return OK;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t gpu, nvmlClockType_t clock, unsigned *mhz) {
    PLAY("ClockInfo", gpu->index);
    *mhz = clock == NVML_CLOCK_SM ? (unsigned)quantity(gpu, "sm_clock", 1980) : 2619;
    return OK;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t gpu, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t since, unsigned long long *count) {
    PLAY("TotalEccErrors", gpu->index);
    *count = since != NVML_VOLATILE_ECC ? 99 : type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? 3 : 1;
    return OK;
}

nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t gpu, nvmlPcieUtilCounter_t way,
                                         unsigned *kilobytes) {
    PLAY("PcieThroughput", gpu->index);
    usleep(20000);
    *kilobytes = way == NVML_PCIE_UTIL_RX_BYTES ? 7000 : 3000;
    return OK;
}

static nvmlReturn_t read_field(nvmlDevice_t gpu, nvmlFieldValue_t *field) {
    char call[32];
    snprintf(call, sizeof call, "field%u", field->fieldId);
    PLAY(call, gpu->index);
    unsigned link_count = (unsigned)lookup("", "links", gpu->index, 18);
    double links = field->scopeId == ~0u ? link_count : 1;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    switch (field->fieldId) {
    case NVML_FI_DEV_MEMORY_TEMP:
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = 70;
        return OK;
    case NVML_FI_DEV_PCIE_COUNT_RX_BYTES:
    case NVML_FI_DEV_PCIE_COUNT_TX_BYTES: /* 12 GB/s, which wraps three times a second */
        field->value.ullVal = to_unsigned(seconds() * 12e9) & 0xffffffff;
        return OK;
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX:
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: /* 1 GB/s a link, in KiB */
        field->value.ullVal =
            to_unsigned(lookup("", "nvlink_kib", gpu->index, seconds() * links * 1e9 / 1024));
        return OK;
    case NVML_FI_DEV_NVLINK_LINK_COUNT:
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = link_count;
        return OK;
    case NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES:  /* 2 GB/s a link */
    case NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES: /* 3 GB/s; the header gives these no sum of links */
        if (field->scopeId >= link_count) return NVML_ERROR_INVALID_ARGUMENT;
        if (field->scopeId == lookup("", "link_down", gpu->index, -1)) break;
        double rate = field->fieldId == NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES ? 2e9 : 3e9;
        field->value.ullVal = to_unsigned(seconds() * rate);
        return OK;
    }
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t gpu, int count, nvmlFieldValue_t *fields) {
    PLAY("FieldValues", gpu->index);
    for (int i = 0; i < count; i++) {
        fields[i].value.ullVal = 0xdeadbeefdeadbeef; /* in case nvmlReturn is ignored */
        fields[i].nvmlReturn = read_field(gpu, &fields[i]);
    }
    return OK;
}

#ifndef OLD_DRIVER
/* Lines of the form `process:PID GPU BYTES`. */
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t gpu, unsigned *count,
                                                     nvmlProcessInfo_t *processes) {
    PLAY("ComputeRunningProcesses", gpu->index);
    unsigned room = *count, pid;
    *count = 0;
    for (int i = 0; i < rule_count; i++)
        if (rules[i].gpu == gpu->index && sscanf(rules[i].key, "process:%u", &pid) == 1 &&
            (*count)++ < room)
            processes[*count - 1] = (nvmlProcessInfo_t){pid, to_unsigned(rules[i].value), ~0u, ~0u};
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : OK;
}

struct nvmlGpmSample_st {
    nvmlDevice_t gpu;
    double taken;
};

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t gpu, nvmlGpmSupport_t *support) {
    PLAY("GpmQueryDeviceSupport", gpu->index);
    support->isSupportedDevice = (unsigned)lookup("", "gpm", gpu->index, 1);
    return OK;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    return (*sample = calloc(1, sizeof **sample)) ? OK : NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t gpu, nvmlGpmSample_t sample) {
    PLAY("GpmSampleGet", gpu->index);
    *sample = (struct nvmlGpmSample_st){gpu, seconds()};
    return OK;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    if (request->version != NVML_GPM_METRICS_GET_VERSION || !request->sample1->gpu ||
        request->sample2->taken - request->sample1->taken < 0.1)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (unsigned i = 0; i < request->numMetrics; i++) { /* each is ten times its id */
        nvmlGpmMetric_t *metric = &request->metrics[i];
        metric->nvmlReturn = OK;
        metric->value = quantity(request->sample2->gpu, "", metric->metricId * 10.0);
    }
    return OK;
}
#endif

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    PLAY("EventSetCreate", ALL);
    *set = (nvmlEventSet_t)gpus;
    return OK;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t gpu, unsigned long long types,
                                      nvmlEventSet_t set) {
    PLAY("RegisterEvents", gpu->index);
    return set && types == nvmlEventTypeXidCriticalError ? OK : NVML_ERROR_INVALID_ARGUMENT;
}

/* Each line of the form `xid GPU CODE` is delivered once. */
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms) {
    PLAY("EventSetWait", ALL);
    for (int i = 0, seen = 0; set && i < rule_count; i++) {
        if (strcmp(rules[i].key, "xid") || seen++ < xids_sent) continue;
        xids_sent++;
        *event = (nvmlEventData_t){.device = &gpus[rules[i].gpu],
                                   .eventType = nvmlEventTypeXidCriticalError,
                                   .eventData = to_unsigned(rules[i].value)};
        return OK;
    }
    if (timeout_ms) usleep(timeout_ms * 1000);
    return NVML_ERROR_TIMEOUT;
}
