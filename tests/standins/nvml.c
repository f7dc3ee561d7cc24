/* A stand-in for libnvidia-ml.so.1, with only the symbols gpubus calls.
 *
 * The hardware is the file $NVML_STANDIN/machine, which nvml.py maps too and edits while the
 * library runs. Events arrive through the FIFO $NVML_STANDIN/events. As with the real library,
 * an event reaches only a caller that registered that card for that type beforehand. Queries refuse
 * what nvml.h says that they refuse: by the card's generation, its MIG mode, the caller's rights
 * and the version of the caller's struct.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
       NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15, RESET_REQUIRED = 16,
       VERSION_MISMATCH = 25 };
enum { MAX_CARDS = 16, MAX_INSTANCES = 8, MAX_LINKS = 18, MAX_PROFILES = 10 };
enum { REMOTE_LINK_FIELD = 146, LINK_STATE_FIELD = 165, RECOVERY_ACTION_FIELD = 230 };
enum { AMPERE = 7, HOPPER = 9, LINK_ACTIVE = 1 };
#define NOT_GIVEN 0xFFFFFFFFu

/* Every number is 64 bits wide, so that nvml.py needs no padding rules. -1 is "not supported". */
typedef struct {
    char uuid[96], name[96];
    int64_t present, error, gi, ci, memory_mib;
    int64_t profile_id, start, size, serial, in_use, last_xid; /* for nvml_mig.c */
} Instance;
typedef struct { char name[32]; int64_t id, compute_slices, size, starts, most, memory_mib; } Profile;
typedef struct { int64_t state, remote_bus, remote_port; } Link;
typedef struct {
    char uuid[96], name[96];
    int64_t present, error, hung, bus, minor, numa, memory_mib, architecture, nvlink_group;
    int64_t mig_enabled, supported_events, recovery_action, ecc_uncorrectable;
    int64_t used_mib, remap_pending, remap_failed, energy_mj;
    int64_t reserved_mib, reset_required, retirement_pending, sram_failed, compute_mode;
    int64_t fabric_state, fabric_status, fabric_summary, fabric_mask;
    int64_t clock_reasons, pcie_lanes, performance_state, link_count, persistence;
    int64_t registered_events, registrations;
    int64_t instances_made, compute_instance_error, compute_instances_hang;
    int64_t mig_switches, mig_switch_error;
    Profile profiles[MAX_PROFILES];
    Link links[MAX_LINKS];
    Instance instances[MAX_INSTANCES];
} Card;
typedef struct {
    char driver_version[80];
    int64_t driver_loaded, privileged, wait_error, initialized, waits, newest_fabric_version;
    Card cards[MAX_CARDS];
} Machine;
typedef struct { int64_t card, type, data, gi, ci; } Raised;

static Machine *machine;
static int events = -1;

#define CHECK(status) do { int status_ = (status); if (status_) return status_; } while (0)
#define CARD(handle) CHECK(ready(handle)); Card *card = owner(handle)
/* A query that the card itself must answer. */
#define LIVE(handle) CARD(handle); if (card->reset_required) return RESET_REQUIRED
#define GIVE(out, value) do { if ((value) < 0) return NOT_SUPPORTED; *(out) = (value); } while (0)

static Card *owner(void *handle) {
    return &machine->cards[((char *)handle - (char *)machine->cards) / sizeof(Card)];
}
static Instance *instance(void *handle) { return handle == owner(handle) ? NULL : handle; }
static int loaded(void) {
    if (!machine || !machine->initialized) return UNINITIALIZED;
    return machine->driver_loaded ? OK : DRIVER_NOT_LOADED;
}
static int ready(void *handle) {
    CHECK(loaded());
    volatile Card *card = owner(handle);
    while (card->hung) usleep(5000);
    if (!card->present) return GPU_IS_LOST;
    CHECK(card->error);
    if (!instance(handle)) return OK;
    return instance(handle)->present ? instance(handle)->error : INVALID_ARGUMENT;
}
static int open_in_folder(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_STANDIN"), name);
    return open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
}
static void unregister(void) {
    for (int i = 0; i < MAX_CARDS; i++)
        machine->cards[i].registered_events = machine->cards[i].registrations = 0;
}

int nvmlInitWithFlags(unsigned flags) {
    if (!machine) {
        int file = open_in_folder("machine");
        if (file < 0) return DRIVER_NOT_LOADED;
        machine = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        flock(file, LOCK_SH); /* Until this process ends, nvidia_smi.py resets no card. */
        events = open_in_folder("events");
        machine->initialized = 0; /* Left over from a process that was killed. */
        unregister();
    }
    if (!machine->driver_loaded) return DRIVER_NOT_LOADED;
    machine->initialized++;
    return OK;
}
int nvmlShutdown(void) {
    if (!machine || !machine->initialized) return UNINITIALIZED;
    machine->initialized--;
    return OK;
}
const char *nvmlErrorString(int status) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    CHECK(loaded());
    snprintf(out, size, "%s", machine->driver_version);
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    CHECK(loaded());
    *count = 0;
    for (int i = 0; i < MAX_CARDS; i++) *count += machine->cards[i].present;
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
    CHECK(loaded());
    for (Card *card = machine->cards; card < machine->cards + MAX_CARDS; card++)
        if (card->present && index-- == 0) { *out = card; return ready(card); }
    return INVALID_ARGUMENT;
}
int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) {
    CARD(handle);
    snprintf(out, size, "%s", instance(handle) ? instance(handle)->uuid : card->uuid);
    return OK;
}
int nvmlDeviceGetName(void *handle, char *out, unsigned size) {
    CARD(handle);
    snprintf(out, size, "%s", instance(handle) ? instance(handle)->name : card->name);
    return OK;
}
int nvmlDeviceGetMemoryInfo(void *handle, uint64_t *out) {
    CARD(handle);
    if (!instance(handle) && card->mig_enabled > 0 && !machine->privileged) return NO_PERMISSION;
    int64_t mib = instance(handle) ? instance(handle)->memory_mib : card->memory_mib;
    GIVE(out, mib * 1024 * 1024);
    return OK;
}
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory2;
int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory2 *out) {
    if (out->version != (2 << 24 | sizeof *out)) return VERSION_MISMATCH;
    CHECK(nvmlDeviceGetMemoryInfo(handle, &out->total));
    out->used = instance(handle) ? 0 : owner(handle)->used_mib * 1024 * 1024;
    out->reserved = instance(handle) ? 0 : owner(handle)->reserved_mib * 1024 * 1024;
    return OK;
}
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } Pci;
int nvmlDeviceGetPciInfo_v3(void *handle, Pci *out) {
    CARD(handle);
    *out = (Pci){.bus = card->bus};
    snprintf(out->text, sizeof out->text, "00000000:%02X:00.0", out->bus);
    return OK;
}
int nvmlDeviceGetP2PStatus(void *handle, void *other, unsigned capability, unsigned *out) {
    CARD(handle);
    if (capability != 2) return INVALID_ARGUMENT; /* NVLink */
    *out = card->nvlink_group && card->nvlink_group == owner(other)->nvlink_group ? 0 : 5;
    return OK;
}

#define GETTER(function, type, field) \
    int function(void *handle, type *out) { CARD(handle); GIVE(out, card->field); return OK; }
GETTER(nvmlDeviceGetMinorNumber, unsigned, minor)
GETTER(nvmlDeviceGetNumaNodeId, int, numa)
GETTER(nvmlDeviceGetArchitecture, unsigned, architecture)
GETTER(nvmlDeviceGetPersistenceMode, unsigned, persistence)
GETTER(nvmlDeviceGetComputeMode, unsigned, compute_mode)
GETTER(nvmlDeviceGetCurrentClocksEventReasons, uint64_t, clock_reasons)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, pcie_lanes)
GETTER(nvmlDeviceGetPerformanceState, unsigned, performance_state)
GETTER(nvmlDeviceGetTotalEnergyConsumption, uint64_t, energy_mj)
GETTER(nvmlDeviceGetSupportedEventTypes, uint64_t, supported_events)

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    CARD(handle);
    GIVE(current, card->mig_enabled);
    *pending = *current;
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *out) {
    *out = MAX_INSTANCES;
    return ready(handle);
}
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **out) {
    CARD(handle);
    if (index >= MAX_INSTANCES) return INVALID_ARGUMENT;
    *out = &card->instances[index];
    return card->instances[index].present ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(void *handle, unsigned *out) {
    CHECK(ready(handle));
    GIVE(out, instance(handle) ? instance(handle)->gi : -1);
    return OK;
}
int nvmlDeviceGetComputeInstanceId(void *handle, unsigned *out) {
    CHECK(ready(handle));
    GIVE(out, instance(handle) ? instance(handle)->ci : -1);
    return OK;
}

int nvmlDeviceGetTotalEccErrors(void *handle, unsigned type, unsigned counter, uint64_t *out) {
    LIVE(handle);
    if (type != 1 || counter != 0) return INVALID_ARGUMENT; /* uncorrected, volatile */
    GIVE(out, card->ecc_uncorrectable);
    return OK;
}
int nvmlDeviceGetRemappedRows(void *handle, unsigned *correctable, unsigned *uncorrectable,
                              unsigned *pending, unsigned *failed) {
    LIVE(handle);
    if (card->architecture < AMPERE) return NOT_SUPPORTED;
    for (int i = 0; i < MAX_INSTANCES; i++)
        if (card->mig_enabled > 0 && card->instances[i].present) return NOT_SUPPORTED;
    GIVE(pending, card->remap_pending);
    GIVE(failed, card->remap_failed);
    return OK;
}
int nvmlDeviceGetRetiredPagesPendingStatus(void *handle, unsigned *out) {
    LIVE(handle);
    GIVE(out, card->architecture < AMPERE ? card->retirement_pending : -1);
    return OK;
}
typedef struct { unsigned version; uint64_t counts[11]; unsigned threshold_exceeded; } Sram;
int nvmlDeviceGetSramEccErrorStatus(void *handle, Sram *out) {
    LIVE(handle);
    if (out->version != (1 << 24 | sizeof *out)) return VERSION_MISMATCH;
    if (!machine->privileged) return NO_PERMISSION;
    GIVE(&out->threshold_exceeded, card->architecture < AMPERE ? -1 : card->sram_failed);
    return OK;
}

typedef struct { uint8_t cluster[16]; unsigned status, clique; uint8_t state; } Fabric;
typedef struct { unsigned version; Fabric fabric; unsigned health_mask; uint8_t summary; } Fabric3;
int nvmlDeviceGetGpuFabricInfo(void *handle, Fabric *out) {
    CARD(handle);
    if (card->architecture < HOPPER) return NOT_SUPPORTED;
    *out = (Fabric){.status = card->fabric_status, .state = card->fabric_state};
    return OK;
}
int nvmlDeviceGetGpuFabricInfoV(void *handle, Fabric3 *out) {
    CHECK(loaded());
    if (machine->newest_fabric_version < 3 || out->version != (3 << 24 | sizeof *out))
        return VERSION_MISMATCH;
    out->health_mask = owner(handle)->fabric_mask;
    out->summary = owner(handle)->fabric_summary;
    return nvmlDeviceGetGpuFabricInfo(handle, &out->fabric);
}

/* MIG mode switches the links off. */
static int64_t link_state(Card *card, unsigned link) {
    if (link >= card->link_count) return -1;
    return card->mig_enabled > 0 ? 0 : card->links[link].state;
}
int nvmlDeviceGetNvLinkState(void *handle, unsigned link, unsigned *active) {
    CARD(handle);
    if (link >= MAX_LINKS) return INVALID_ARGUMENT;
    if (link_state(card, link) < 0) return NOT_SUPPORTED;
    *active = link_state(card, link) == LINK_ACTIVE;
    return OK;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *handle, unsigned link, Pci *out) {
    CARD(handle);
    if (link_state(card, link) != LINK_ACTIVE) return NOT_SUPPORTED;
    *out = (Pci){.bus = card->links[link].remote_bus};
    return OK;
}

static int64_t field_value(Card *card, unsigned id, unsigned link) {
    if (id == RECOVERY_ACTION_FIELD) return card->recovery_action;
    if (id == LINK_STATE_FIELD) return link_state(card, link);
    int active = link_state(card, link) == LINK_ACTIVE;
    return id == REMOTE_LINK_FIELD && active ? card->links[link].remote_port : -1;
}
typedef struct { uint32_t id, scope; int64_t at, latency; unsigned type, status; uint64_t value; } Field;
int nvmlDeviceGetFieldValues(void *handle, int count, Field *fields) {
    CARD(handle);
    for (Field *field = fields; field < fields + count; field++) {
        int64_t value = field_value(card, field->id, field->scope);
        field->status = value < 0 ? NOT_SUPPORTED : OK;
        field->type = 1; /* unsigned int */
        field->value = value;
    }
    return OK;
}

int nvmlEventSetCreate(void **out) {
    CHECK(loaded());
    Raised stale;
    while (read(events, &stale, sizeof stale) > 0) {}
    *out = &events;
    return OK;
}
int nvmlEventSetFree(void *set) {
    unregister();
    return loaded();
}
int nvmlDeviceRegisterEvents(void *handle, uint64_t types, void *set) {
    CARD(handle);
    if (instance(handle) || types & ~card->supported_events) return NOT_SUPPORTED;
    card->registered_events |= types;
    card->registrations++;
    return OK;
}
typedef struct { void *device; uint64_t type, data; unsigned gi, ci; } Event;
int nvmlEventSetWait_v2(void *set, Event *out, unsigned timeout_ms) {
    machine->waits++;
    CHECK(loaded());
    CHECK(machine->wait_error);
    Raised raised;
    if (poll(&(struct pollfd){events, POLLIN, 0}, 1, timeout_ms) <= 0) return TIMEOUT;
    if (read(events, &raised, sizeof raised) != sizeof raised) return TIMEOUT;
    Card *card = &machine->cards[raised.card];
    if (!(card->registered_events & raised.type)) return TIMEOUT;
    if (card->mig_enabled > 0 && !machine->privileged && raised.gi != NOT_GIVEN) return TIMEOUT;
    *out = (Event){card, raised.type, raised.data, raised.gi, raised.ci};
    return OK;
}
