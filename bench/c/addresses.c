#include "addresses.h"

#include "support.h"

#include <netinet/in.h>
#include <string.h>

/* The layout is in docs/protocol.md. */
static const char rsfab_magic[3] = {'r', 's', 'f'};
enum { RSFAB_ID_OFFSET = 4 };

/* Changes a copy of a real name so that it differs for each `number`, which starts at 1. */
static void vary(char *name, uint32_t format, size_t number) {
    if (memcmp(name, rsfab_magic, sizeof rsfab_magic) == 0) {
        uint64_t id = number * 0x9e3779b97f4a7c15;
        memcpy(name + RSFAB_ID_OFFSET, &id, sizeof id);
    } else if (format == FI_SOCKADDR_IN) {
        uint32_t host = htonl(INADDR_LOOPBACK + (uint32_t)number);
        memcpy(name + offsetof(struct sockaddr_in, sin_addr), &host, sizeof host);
    } else {
        quit(STATUS_UNSUPPORTED, "cannot make up names in this provider's format");
    }
}

static void check_name(const struct endpoint *endpoint, fi_addr_t address, const char *expected) {
    struct name found;
    size_t length = sizeof found;
    TRY(fi_av_lookup(endpoint->av, address, &found, &length));
    if (memcmp(&found, expected, endpoint->name_length) != 0)
        quit(STATUS_FAILED, "fi_av_lookup gave another name than was inserted");
}

double addresses_insert(struct endpoint *endpoint, uint32_t format, size_t count) {
    const size_t length = endpoint->name_length;
    char *names = allocate(count * length);
    fi_addr_t *addresses = allocate(count * sizeof *addresses);
    for (size_t index = 0; index < count; index++)
        vary(memcpy(names + index * length, &endpoint->peer_name, length), format, index + 1);

    double start = seconds_now();
    int inserted = fi_av_insert(endpoint->av, names, count, addresses, 0, NULL);
    double seconds = seconds_now() - start;
    if (inserted != (int)count)
        quit(STATUS_FAILED, "fi_av_insert of %zu names returned %d", count, inserted);

    for (size_t index = 0; index < count; index++)
        check_name(endpoint, addresses[index], names + index * length);
    release(names, count * length);
    release(addresses, count * sizeof *addresses);
    endpoint->peer = endpoint_insert(endpoint, &endpoint->peer_name);
    return seconds;
}
