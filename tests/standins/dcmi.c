/* A stand-in for libdcmi.so. Its chips live in the file $DCMI_STANDIN, which dcmi.py edits. */

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CHIPS = 16, VNPUS = 4, BAD_PARAMETER = -8001, NO_DRIVER = -8005, NOT_READY = -8012 };
enum { VNPU_ABSENT, VNPU_UNUSED, VNPU_USED, FIRST_VNPU_ID = 100 };

static struct chip {
    char name[32];
    uint32_t present, dropped, card, device, physical_id, bus, health, error_code;
    uint32_t die[5], vnpus[VNPUS];
    char templates[VNPUS][16];
} *chips;

/* Sizes and offsets on 64-bit Linux, as a compiler gives them for Huawei's header. */
enum { CHIP_INFO_SIZE = 100, CHIP_INFO_NAME = 32 };
enum { PCIE_INFO_SIZE = 64, PCIE_INFO_BUS = 20 };
enum { VDEV_QUERY_SIZE = 264, VDEV_QUERY_NAME = 8, VDEV_QUERY_USED = 28, TOTAL_RESOURCE_SIZE = 360 };

static struct chip *find(int card, int device) {
    for (struct chip *chip = chips; chip < chips + CHIPS; chip++)
        if (chip->present && chip->card == card && chip->device == device) return chip;
    return NULL;
}

#define FIND_CHIP                           \
    struct chip *chip = find(card, device); \
    if (!chip) return BAD_PARAMETER;        \
    if (chip->dropped) return NOT_READY

int dcmi_init(void) {
    const char *path = getenv("DCMI_STANDIN");
    int file = path ? open(path, O_RDWR) : -1;
    if (file < 0) return NO_DRIVER;
    chips = mmap(NULL, CHIPS * sizeof *chips, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return 0;
}

int dcmi_get_driver_version(char *version, unsigned int length) {
    snprintf(version, length, "24.1.0");
    return 0;
}

int dcmi_get_card_list(int *count, int *cards, int length) {
    *count = 0;
    for (int card = 0; card < length; card++)
        if (find(card, 0)) cards[(*count)++] = card;
    return 0;
}

int dcmi_get_device_num_in_card(int card, int *count) {
    for (*count = 0; find(card, *count); ++*count)
        if (find(card, *count)->dropped) return NOT_READY;
    return 0;
}

int dcmi_get_device_chip_info(int card, int device, char *info) {
    FIND_CHIP;
    memset(info, 0, CHIP_INFO_SIZE);
    strcpy(info, "Ascend");
    strcpy(info + CHIP_INFO_NAME, chip->name);
    return 0;
}

int dcmi_get_device_die_v2(int card, int device, int kind, unsigned int *die) {
    FIND_CHIP;
    if (kind != 1) return BAD_PARAMETER;
    memcpy(die, chip->die, sizeof chip->die);
    return 0;
}

int dcmi_get_device_pcie_info_v2(int card, int device, char *info) {
    FIND_CHIP;
    memset(info, 0, PCIE_INFO_SIZE);
    memcpy(info + PCIE_INFO_BUS, &chip->bus, sizeof chip->bus);
    return 0;
}

int dcmi_get_device_logic_id(int *logical, int card, int device) {
    FIND_CHIP;
    *logical = chip - chips;
    return 0;
}

int dcmi_get_device_phyid_from_logicid(unsigned int logical, unsigned int *physical) {
    if (logical >= CHIPS) return BAD_PARAMETER;
    *physical = chips[logical].physical_id;
    return 0;
}

int dcmi_get_device_health(int card, int device, unsigned int *health) {
    FIND_CHIP;
    *health = chip->health;
    return 0;
}

int dcmi_get_device_errorcode_v2(int card, int device, int *count, unsigned int *codes,
                                 unsigned int length) {
    FIND_CHIP;
    *count = chip->error_code && length;
    if (*count) codes[0] = chip->error_code;
    return 0;
}

int dcmi_get_device_info(int card, int device, int command, unsigned int subcommand, void *buffer,
                         unsigned int *size) {
    FIND_CHIP;
    uint32_t *words = buffer;
    if (command == 52 && subcommand == 1 && *size == TOTAL_RESOURCE_SIZE) {
        memset(buffer, 0, *size);
        for (int n = 0; n < VNPUS; n++)
            if (chip->vnpus[n]) words[++words[0]] = FIRST_VNPU_ID + n;
        return 0;
    }
    if (command == 52 && subcommand == 0 && *size == VDEV_QUERY_SIZE) {
        uint32_t n = words[0] - FIRST_VNPU_ID;
        if (n >= VNPUS || !chip->vnpus[n]) return BAD_PARAMETER;
        memcpy((char *)buffer + VDEV_QUERY_NAME, chip->templates[n], sizeof chip->templates[n]);
        words[VDEV_QUERY_USED / sizeof *words] = chip->vnpus[n] == VNPU_USED;
        return 0;
    }
    return BAD_PARAMETER;
}

int dcmi_set_destroy_vdevice(int card, int device, unsigned int id) {
    FIND_CHIP;
    if (id - FIRST_VNPU_ID >= VNPUS || chip->vnpus[id - FIRST_VNPU_ID] != VNPU_UNUSED)
        return BAD_PARAMETER;
    chip->vnpus[id - FIRST_VNPU_ID] = VNPU_ABSENT;
    return 0;
}
