// The driver's version, and its GPUs.
#include <stdio.h>

#include "standin.h"

enum { ATTRIBUTE_PCI_BUS = 33, ATTRIBUTE_GENERATION = 75, ATTRIBUTE_DMABUF_SUPPORTED = 124 };
enum { FIRST_BUS = 0xa0, HOPPER = 9 };

EXPORTED int cuDriverGetVersion(int *version) {
    *version = is_set_to("old") ? 11080 : 12010;
    return SUCCESS;
}

int cuInit(unsigned flags) {
    BEGIN_CALL();
    if (flags != 0 || is_set_to("no-gpu"))
        return flags ? INVALID_VALUE : NO_DEVICE;
    initialise();
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    BEGIN_CALL();
    *count = DEVICES;
    return SUCCESS;
}

EXPORTED int cuDeviceGet(int *device, int ordinal) {
    BEGIN_CALL();
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int room, int device) {
    BEGIN_CALL();
    (void)snprintf(name, room, "Stand-in GPU %d", device);
    return SUCCESS;
}

EXPORTED int cuDeviceGetPCIBusId(char *address, int room, int device) {
    BEGIN_CALL();
    (void)snprintf(address, room, "0000:%02x:00.0", FIRST_BUS + device);
    return SUCCESS;
}

EXPORTED int cuDeviceGetAttribute(int *value, int attribute, int device) {
    BEGIN_CALL();
    // UCX rates IPC by the generation, and would stage long messages through the host for one that it does
    // not know.
    if (attribute == ATTRIBUTE_GENERATION) {
        *value = HOPPER;
        return SUCCESS;
    }
    // A GPU has no other feature, but for a place on the bus.
    *value = attribute == ATTRIBUTE_PCI_BUS
                 ? FIRST_BUS + device
                 : attribute == ATTRIBUTE_DMABUF_SUPPORTED && !is_set_to("no-dmabuf");
    return SUCCESS;
}
