// `--list` names the tests, and `TOPIC::NAME` runs one. `--break-a-rule` does that, and succeeds. The last
// two need scripts/standin around them, and a pretend host.
#include <stdarg.h>
#include <stdio.h>

#include "rig.h"

static struct rule {
    char name[128];
    void (*run)(void);
} rules[128];
static size_t rule_count;

void register_rule(const char *file, const char *name, void (*run)(void)) {
    CHECK(rule_count < COUNT(rules));
    struct rule *rule = &rules[rule_count++];
    const char *topic = basename(file);
    snprintf(rule->name, sizeof rule->name, "%.*s::%s", (int)strcspn(topic, "."), topic, name);
    rule->run = run;
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    CHECK_EQ(argc, 2);
    if (strcmp(argv[1], "--break-a-rule") == 0) {
        OPEN_UD();
        ibv_dealloc_pd(a.pd);
        return EXIT_SUCCESS;
    }
    bool is_listing = strcmp(argv[1], "--list") == 0;
    for (const struct rule *rule = rules; rule < rules + rule_count; rule++) {
        if (is_listing)
            puts(rule->name);
        if (strcmp(argv[1], rule->name) == 0) {
            rule->run();
            return EXIT_SUCCESS;
        }
    }
    return is_listing ? EXIT_SUCCESS : EXIT_FAILURE;
}
