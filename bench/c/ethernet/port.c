#include "port.h"

#include "../support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static double field(const char *json, const char *key) {
    const char *found = strstr(json, key);
    if (!found)
        quit(STATUS_FAILED, "tc shows no %s for port0", key);
    return strtod(found + strlen(key), NULL);
}

struct port_counts port_read(void) {
    static const char command[] = "tc -statistics -json qdisc show dev port0";
    char json[1024] = {0};
    FILE *output = popen(command, "r");
    require(output != NULL, command);
    const size_t length = fread(json, 1, sizeof json - 1, output);
    if (pclose(output) != 0 || length == 0 || !strstr(json, "\"tbf\""))
        quit(STATUS_USAGE, "no port is limited: give scripts/two-hosts a --rate");
    return (struct port_counts){field(json, "\"packets\":"), field(json, "\"drops\":")};
}
