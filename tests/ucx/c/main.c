/* usage: PROGRAM SCENARIO */
#include "pair.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct scenario *scenarios;

void add_scenario(struct scenario *scenario) {
    scenario->next = scenarios;
    scenarios = scenario;
}

int main(int argc, char **argv) {
    for (const struct scenario *scenario = scenarios; argc == 2 && scenario; scenario = scenario->next)
        if (strcmp(argv[1], scenario->name) == 0) {
            scenario->run();
            return EXIT_SUCCESS;
        }
    (void)fprintf(stderr, "no such scenario\n");
    return EXIT_FAILURE;
}
