/* Appended to nvml.c: the process queries. A card's processes are the lines of the file
 * $NVML_STANDIN/processes-UUID, which nvml_processes.py writes.
 */
#include <time.h>

enum { INSUFFICIENT_SIZE = 7 };
enum { COMPUTE = 1, GRAPHICS = 2, MPS_CLIENT = 4, MAX_PROCESSES = 256 };

typedef struct { unsigned pid; uint64_t bytes; unsigned gi, ci; } Info;
typedef struct { Info info; unsigned kinds, percent; } Process;
typedef struct { int status; unsigned count; Process all[MAX_PROCESSES]; } Listing;

/* The file's first line is the status that every query gives. */
static int list(void *handle, Listing *out) {
    char uuid[96], path[4096];
    if ((out->status = nvmlDeviceGetUUID(handle, uuid, sizeof uuid))) return out->status;
    snprintf(path, sizeof path, "%s/processes-%s", getenv("NVML_STANDIN"), uuid);
    out->count = 0;
    FILE *file = fopen(path, "re");
    if (!file) return OK;
    if (fscanf(file, "%d", &out->status) == 1)
        for (Process *p = out->all; out->count < MAX_PROCESSES; p++, out->count++)
            if (fscanf(file, "%u %lu %u %u %u %u", &p->info.pid, &p->info.bytes, &p->info.gi,
                       &p->info.ci, &p->kinds, &p->percent) != 6) break;
    fclose(file);
    return out->status;
}

static int running(void *handle, unsigned kind, unsigned *count, Info *out) {
    Listing listing;
    if (list(handle, &listing)) return listing.status;
    unsigned room = *count;
    *count = 0;
    for (Process *p = listing.all; p < listing.all + listing.count; p++)
        if (p->kinds & kind && (*count)++ < room) *out++ = p->info;
    return *count > room ? INSUFFICIENT_SIZE : OK;
}
#define RUNNING(function, kind) \
    int function(void *handle, unsigned *count, Info *out) { return running(handle, kind, count, out); }
RUNNING(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE)
RUNNING(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS)
RUNNING(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS_CLIENT)

static int list_unless_mig(void *handle, Listing *out) {
    unsigned mig = 0, pending;
    nvmlDeviceGetMigMode(handle, &mig, &pending);
    return mig ? out->status = NOT_SUPPORTED : list(handle, out);
}

int nvmlDeviceGetUtilizationRates(void *handle, unsigned *out) {
    Listing listing;
    if (list_unless_mig(handle, &listing)) return listing.status;
    unsigned percent = 0;
    for (Process *p = listing.all; p < listing.all + listing.count; p++) percent += p->percent;
    *out = percent > 100 ? 100 : percent;
    return OK;
}

/* As in the real library, an idle process has no sample, and having none at all is an error. */
typedef struct { unsigned pid; uint64_t microseconds; unsigned sm, memory, encoder, decoder; } Sample;
int nvmlDeviceGetProcessUtilization(void *handle, Sample *out, unsigned *count, uint64_t since) {
    Listing listing;
    if (list_unless_mig(handle, &listing)) return listing.status;
    if (!out || *count < MAX_PROCESSES) { *count = MAX_PROCESSES; return INSUFFICIENT_SIZE; }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t microseconds = now.tv_sec * 1000000 + now.tv_nsec / 1000;
    *count = 0;
    for (Process *p = listing.all; p < listing.all + listing.count; p++)
        if (p->percent && microseconds > since)
            out[(*count)++] = (Sample){p->info.pid, microseconds, p->percent};
    return *count ? OK : NOT_FOUND;
}
