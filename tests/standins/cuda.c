/* A stand-in for libcuda.so.1, with only the calls of the self-test.
 *
 * It cannot run PTX: its two kernels are C, chosen by name. The file $NVML_STANDIN/cuda may name a
 * trouble, and each cuInit adds the visible device to $NVML_STANDIN/cuda-runs.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
       INVALID_CONTEXT = 201, ECC_UNCORRECTABLE = 214, NOT_FOUND = 500, UNKNOWN = 999 };
enum { FILL = 1, CHECK = 2 };

static char trouble[64];
static int initialized, has_context;
static size_t free_bytes = 8 << 20;

static const char *path(const char *name) {
    static char joined[4096];
    snprintf(joined, sizeof joined, "%s/%s", getenv("NVML_STANDIN"), name);
    return joined;
}
static int has(const char *name) { return !strcmp(trouble, name); }

int cuInit(unsigned flags) {
    if (!getenv("CUDA_VISIBLE_DEVICES")) return NO_DEVICE;
    FILE *file = fopen(path("cuda-runs"), "a");
    fprintf(file, "%s\n", getenv("CUDA_VISIBLE_DEVICES"));
    fclose(file);
    if ((file = fopen(path("cuda"), "r")) && !fgets(trouble, sizeof trouble, file)) return UNKNOWN;
    if (has("flaky")) unlink(path("cuda"));
    if (has("flaky") || has("no_device")) return NO_DEVICE;
    initialized = 1;
    return OK;
}
int cuGetErrorName(int status, const char **name) {
    *name = status == ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL;
    return *name ? OK : INVALID_VALUE;
}
int cuDeviceGet(int *device, int index) { return !initialized ? NOT_INITIALIZED : index ? 101 : OK; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) {
    has_context = initialized;
    return initialized ? OK : NOT_INITIALIZED;
}
int cuModuleLoadData(const char **module, const char *text) {
    *module = strdup(text);
    return has_context ? OK : INVALID_CONTEXT;
}
int cuModuleGetFunction(uintptr_t *function, const char *module, const char *name) {
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    *function = strcmp(name, "fill") ? CHECK : FILL;
    return strstr(module, entry) ? OK : NOT_FOUND;
}
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = *total = free_bytes;
    return OK;
}
int cuMemAlloc_v2(void **start, size_t size) {
    if (size > free_bytes) return OUT_OF_MEMORY;
    free_bytes -= size;
    *start = calloc(size, 1);
    return OK;
}
int cuMemsetD32_v2(uint32_t *start, unsigned value, size_t words) {
    while (words--) start[words] = value;
    return OK;
}
int cuMemcpyDtoH_v2(char *to, const void *from, size_t size) {
    memcpy(to, from, size);
    if (has("bad_copy") && size > 4) to[size - 1] ^= 1;
    return OK;
}
int cuLaunchKernel(uintptr_t kernel, unsigned blocks, unsigned by, unsigned bz, unsigned threads,
                   unsigned ty, unsigned tz, unsigned shared, void *stream, void **given, void *extra) {
    if (!blocks || !threads || threads > 1024 || by * bz * ty * tz != 1 || extra) return INVALID_VALUE;
    uint32_t *start = *(uint32_t **)given[0], words = *(uint32_t *)given[1];
    uint32_t seed = *(uint32_t *)given[2], mask = *(uint32_t *)given[3];
    for (uint32_t i = 0; i < words && !has("idle"); i++) {
        uint32_t wanted = (i * 2654435761u + seed) ^ mask;
        if (kernel == FILL) start[i] = wanted | (has("stuck_bit") && i == words - 1);
        else **(uint32_t **)given[4] += start[i] == wanted;
    }
    return OK;
}
int cuCtxSynchronize(void) {
    while (has("hang") && !access(path("cuda"), F_OK)) usleep(10000);
    if (has("crash")) _exit(139);
    return has("ecc") ? ECC_UNCORRECTABLE : OK;
}
