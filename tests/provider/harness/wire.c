#include "wire.h"

#include "scenario.h"

uint64_t id_in(int slot) {
    uint64_t id;
    memcpy(&id, name_slot(slot) + NAME_ID_AT, sizeof id);
    return id;
}

uint8_t version_in(int slot) {
    return (uint8_t)name_slot(slot)[NAME_VERSION_AT];
}

uint16_t port_in(int slot) {
    uint16_t port;
    memcpy(&port, name_slot(slot) + NAME_PORT_AT, sizeof port);
    return le16toh(port);
}

size_t bound_sockets(int family, struct sockaddr_storage *found, size_t room) {
    enum { MOST_DESCRIPTORS = 256 };
    size_t count = 0;
    for (int descriptor = 0; descriptor < MOST_DESCRIPTORS; descriptor++) {
        struct sockaddr_storage address = {0};
        int type;
        socklen_t length = sizeof address, type_length = sizeof type;
        if (getsockname(descriptor, (struct sockaddr *)&address, &length) != 0 ||
            address.ss_family != family || length == sizeof address.ss_family)
            continue;
        OK(getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &type_length));
        if (type != SOCK_DGRAM)
            continue;
        CHECK(count < room);
        found[count++] = address;
    }
    return count;
}
