/* Appended to nvml.c: making and destroying MIG instances.
 *
 * As on a real card: a GPU instance is no MIG device until it has a compute instance; its id, and
 * so its UUID, is used again once it is gone; and nothing that a process uses can be destroyed.
 * Its device nodes are listed under $NVML_STANDIN/capabilities. A GPU instance's handle is its
 * `Instance`, and so is that of its one compute instance.
 */
#include <sys/stat.h>

enum { MIG_IN_USE = 19, MIG_INSUFFICIENT_RESOURCES = 23, FIRST_CAPABILITY = 10 };

#define MIG(handle) CARD(owner(handle)); \
    if (card->mig_enabled <= 0) return NOT_SUPPORTED; \
    if (!machine->privileged) return NO_PERMISSION
#define GPU_INSTANCE(handle) MIG(handle); Instance *part = handle; \
    if (!part->size) return INVALID_ARGUMENT

static Profile *profile_by_id(Card *card, unsigned id) {
    for (Profile *one = card->profiles; one < card->profiles + MAX_PROFILES; one++)
        if (one->size && one->id == id) return one;
    return NULL;
}
static int64_t slices(int64_t start, int64_t size) { return ((1 << size) - 1) << start; }

static void list_capability(Card *card, Instance *part, int of_compute_instance, int listed) {
    char path[4096];
    snprintf(path, sizeof path, "%s/capabilities/gpu%d/mig/gi%d/%saccess", getenv("NVML_STANDIN"),
             (int)card->minor, (int)part->gi, of_compute_instance ? "ci0/" : "");
    if (!listed) { unlink(path); return; }
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0755);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    int minor = FIRST_CAPABILITY + 2 * (card->minor * MAX_INSTANCES + part->gi - 1);
    fprintf(file, "DeviceFileMinor: %d\nDeviceFileMode: 292\n", minor + of_compute_instance);
    fclose(file);
}

int nvmlDeviceSetMigMode(void *handle, unsigned mode, int *activation) {
    CARD(handle);
    if (card->mig_enabled < 0) return NOT_SUPPORTED;
    if (!machine->privileged) return NO_PERMISSION;
    card->mig_switches++;
    *activation = card->architecture < HOPPER ? RESET_REQUIRED : card->mig_switch_error;
    if (*activation == OK) card->mig_enabled = mode;
    return OK;
}

typedef struct {
    unsigned version, id, p2p, slice_count, instance_count, multiprocessors, engines[5];
    uint64_t memory_mib;
    char name[96];
} ProfileInfo;
int nvmlDeviceGetGpuInstanceProfileInfoV(void *handle, unsigned number, ProfileInfo *out) {
    MIG(handle);
    if (out->version != (2 << 24 | sizeof *out)) return VERSION_MISMATCH;
    if (number >= MAX_PROFILES) return INVALID_ARGUMENT; /* The driver is older than pynvml. */
    Profile *one = &card->profiles[number];
    if (!one->size) return NOT_SUPPORTED;
    *out = (ProfileInfo){out->version, one->id, 0, one->compute_slices, one->most};
    out->memory_mib = one->memory_mib;
    snprintf(out->name, sizeof out->name, "MIG %s", one->name);
    return OK;
}
typedef struct { unsigned start, size; } Placement;
int nvmlDeviceGetGpuInstancePossiblePlacements_v2(void *handle, unsigned id, Placement *out,
                                                  unsigned *count) {
    MIG(handle);
    Profile *one = profile_by_id(card, id);
    if (!one) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned start = 0; start < 8; start++)
        if (one->starts >> start & 1) {
            if (out) out[*count] = (Placement){start, one->size};
            ++*count;
        }
    return OK;
}
int nvmlDeviceGetGpuInstances(void *handle, unsigned id, void **out, unsigned *count) {
    MIG(handle);
    if (!profile_by_id(card, id)) return INVALID_ARGUMENT;
    *count = 0;
    for (Instance *part = card->instances; part < card->instances + MAX_INSTANCES; part++)
        if (part->size && part->profile_id == id) out[(*count)++] = part;
    return OK;
}
typedef struct { void *device; unsigned id, profile_id; Placement placement; } InstanceInfo;
int nvmlGpuInstanceGetInfo(void *handle, InstanceInfo *out) {
    GPU_INSTANCE(handle);
    *out = (InstanceInfo){card, part->gi, part->profile_id, {part->start, part->size}};
    return OK;
}
int nvmlDeviceCreateGpuInstanceWithPlacement(void *handle, unsigned id, Placement *at, void **out) {
    MIG(handle);
    Profile *one = profile_by_id(card, id);
    if (!one || at->size != one->size || !(one->starts >> at->start & 1)) return INVALID_ARGUMENT;
    Instance *made = NULL;
    int64_t alike = 0;
    for (Instance *part = card->instances; part < card->instances + MAX_INSTANCES; part++) {
        if (!part->size && !made) made = part;
        alike += part->size && part->profile_id == id;
        if (slices(part->start, part->size) & slices(at->start, at->size) || alike >= one->most)
            return MIG_INSUFFICIENT_RESOURCES;
    }
    *made = (Instance){.gi = made - card->instances + 1, .memory_mib = one->memory_mib,
                       .profile_id = id, .start = at->start, .serial = ++card->instances_made};
    snprintf(made->uuid, sizeof made->uuid, "MIG-%.60s-%d", card->uuid, (int)made->gi);
    snprintf(made->name, sizeof made->name, "%.50s MIG %.30s", card->name, one->name);
    list_capability(card, made, 0, 1);
    made->size = at->size;
    *out = made;
    return OK;
}
int nvmlGpuInstanceDestroy(void *handle) {
    GPU_INSTANCE(handle);
    if (part->present) return MIG_IN_USE;
    list_capability(card, part, 0, 0);
    part->size = 0;
    return OK;
}

typedef struct { unsigned version, id, slice_count, instance_count, multiprocessors, engines[5];
                 char name[96]; } ComputeProfileInfo;
/* The first four profiles have 1 to 4 slices, and the fifth 7. */
int nvmlGpuInstanceGetComputeInstanceProfileInfoV(void *handle, unsigned number, unsigned engines,
                                                  ComputeProfileInfo *out) {
    GPU_INSTANCE(handle);
    if (out->version != (2 << 24 | sizeof *out)) return VERSION_MISMATCH;
    unsigned wanted = number == 4 ? 7 : number + 1;
    unsigned have = profile_by_id(card, part->profile_id)->compute_slices;
    if (engines || number > 4 || wanted > have) return NOT_SUPPORTED;
    *out = (ComputeProfileInfo){out->version, wanted, wanted, have / wanted, 16 * wanted};
    return OK;
}
int nvmlGpuInstanceCreateComputeInstance(void *handle, unsigned id, void **out) {
    GPU_INSTANCE(handle);
    while (((volatile Card *)card)->compute_instances_hang) usleep(5000);
    CHECK(card->compute_instance_error);
    if (part->present) return MIG_INSUFFICIENT_RESOURCES;
    /* Smaller ones are legal, but this stand-in has room for only one. */
    if (id != profile_by_id(card, part->profile_id)->compute_slices) return NOT_SUPPORTED;
    list_capability(card, part, 1, 1);
    part->present = 1;
    *out = part;
    return OK;
}
int nvmlGpuInstanceGetComputeInstances(void *handle, unsigned id, void **out, unsigned *count) {
    GPU_INSTANCE(handle);
    *count = part->present && id == profile_by_id(card, part->profile_id)->compute_slices;
    *out = part;
    return OK;
}
int nvmlComputeInstanceDestroy(void *handle) {
    GPU_INSTANCE(handle);
    if (part->in_use) return MIG_IN_USE;
    list_capability(card, part, 1, 0);
    part->present = 0;
    if (part->last_xid) {
        Raised raised = {card - machine->cards, 8, part->last_xid, part->gi, part->ci};
        if (write(events, &raised, sizeof raised) < 0) abort();
    }
    return OK;
}
