// The scenario program. `--list` describes the scenarios, and `--core` names the loaded libfabric.
// `TOPIC::NAME NETWORK` runs one scenario. The networks `udp` and `lossy` need scripts/two-hosts around the
// program, `standin` and `lossy-standin` need scripts/standin inside that, and `verbs` and `lossy-verbs` need
// scripts/rdma-guest. RSFAB_TEST_SEED changes every random choice.
#include <dlfcn.h>
#include <sys/param.h>

#include "scenario.h"

enum { MAX_SCENARIOS = 1024, SECONDS = 30, HEAVY_SECONDS = 120, GUEST_SLOWNESS = 3, WRAPPER_SLOWNESS = 10 };

static struct scenario scenarios[MAX_SCENARIOS];
static size_t scenario_count;

void register_scenario(struct scenario scenario) {
    CHECK(scenario_count < MAX_SCENARIOS);
    const char *topic = basename(scenario.file);
    char *name;
    CHECK(asprintf(&name, "%.*s::%s", (int)strcspn(topic, "."), topic, scenario.name) > 0);
    scenario.name = name;
    scenarios[scenario_count++] = scenario;
}

static int time_allowed(const struct scenario *scenario) {
    return (scenario->heavy ? HEAVY_SECONDS : SECONDS) *
           (getenv("RSFAB_TEST_WRAPPER") ? WRAPPER_SLOWNESS : 1);
}

static void print_field(const char *key, const char *value) {
    if (value)
        printf(", \"%s\": \"%s\"", key, value);
}

static void print_flag(const char *key, bool value) {
    printf(", \"%s\": %s", key, value ? "true" : "false");
}

static void print_networks(const struct scenario *scenario) {
    enum placement placement =
        scenario->placement == ANYWHERE && scenario->ranks == 1 ? ONE_HOST : scenario->placement;
    const char *first[] = {[ANYWHERE] = "shm",       [ONE_HOST] = "shm",    [OWN_HOSTS] = "udp",
                           [RDMA_DEVICES] = "verbs", [STANDIN] = "standin", [ANY_ADAPTER] = "verbs"};
    printf(", \"networks\": [\"%s\"", first[placement]);
    if (placement == ANYWHERE)
        printf(", \"udp\"%s", scenario->lossy ? ", \"lossy\"" : "");
    if (placement == ANYWHERE && !scenario->heavy)
        printf(", \"single-copy\"");
    if (placement == ANYWHERE && !scenario->heavy && !scenario->needs_real_speed)
        printf(", \"verbs\", \"standin\"%s", scenario->lossy ? ", \"lossy-verbs\", \"lossy-standin\"" : "");
    // An ordinary user's locked-memory limit would add warnings.
    bool is_too_slow_only_for_the_guest =
        scenario->heavy && !scenario->needs_real_speed && !scenario->unprivileged;
    if (placement == ANY_ADAPTER || (placement == ANYWHERE && is_too_slow_only_for_the_guest))
        printf(", \"standin\"");
    printf("]");
}

static void print_as_json(const struct scenario *scenario) {
    printf("{\"seconds\": %d", time_allowed(scenario));
    printf(", \"hosts\": %d",
           howmany(scenario->ranks, MAX(1, scenario->ranks_per_host)) + scenario->spare_hosts);
    print_flag("heavy", scenario->heavy);
    print_flag("greedy", scenario->greedy);
    print_flag("unprivileged", scenario->unprivileged);
    print_flag("corrupts_data", scenario->corrupts_data);
    print_flag("breaks_rdma", scenario->breaks_rdma);
    print_networks(scenario);
    print_field("driver", (const char *[]){NULL, "any", "standin"}[scenario->driver]);
    print_field("name", scenario->name);
    print_field("profiles", scenario->profiles);
    print_field("path", scenario->path);
    print_field("warns", scenario->warns);
    print_field("may_warn", scenario->may_warn);
    printf("}\n");
}

static int run(struct scenario *scenario, const char *network) {
    const char *seed = getenv("RSFAB_TEST_SEED");
    seed_random(seed ? strtoull(seed, NULL, 0) : 0);
    bool on_verbs = strstr(network, "verbs");
    if (on_verbs) {
        // The guest has one slow processor, which a rank that waits must leave to the rank with work.
        set_patience(time_allowed(scenario) * GUEST_SLOWNESS, 4e-3);
        nap_every(4);
    } else {
        // The more ranks wait, the longer each naps, so that those with work get the processors.
        set_patience(time_allowed(scenario), 20e-6 * scenario->ranks);
    }
    if (strstr(network, "standin")) {
        scenario->placement = STANDIN;
        use_standin(MAX(1, scenario->ranks_per_host));
    }
    if (strcmp(network, "single-copy") == 0)
        OK(setenv("FI_RSFAB_SINGLE_COPY", "always", true));
    if (scenario->setting)
        OK(putenv((char *)scenario->setting));
    if (scenario->prepare)
        scenario->prepare();
    scenario->lossy = strcmp(network, "lossy") == 0;
    if (on_verbs)
        scenario->placement = RDMA_DEVICES;
    // RC waits out a timeout for most losses, so it has one short scenario of its own.
    if (strcmp(network, "lossy-verbs") == 0) {
        OK(setenv("FI_RSFAB_RC_LIMIT", "0", false));
        lose_on_link(LOSS_PERCENT);
    }
    if (strcmp(network, "lossy-standin") == 0)
        standin_set(EVERY_DEVICE, STANDIN_DATAGRAM_LOSS, LOSS_PERCENT);
    if (scenario->lossy || strcmp(network, "udp") == 0)
        scenario->placement = OWN_HOSTS;
    return run_ranks(scenario);
}

int main(int argc, char **argv) {
    const char *request = argc > 1 ? argv[1] : "", *network = argc > 2 ? argv[2] : "shm";
    if (strcmp(request, "--list") == 0) {
        for (size_t i = 0; i < scenario_count; i++)
            print_as_json(&scenarios[i]);
        return EXIT_SUCCESS;
    }
    if (strcmp(request, "--core") == 0) {
        Dl_info core;
        CHECK(dladdr(dlsym(RTLD_NEXT, "fi_version"), &core));
        puts(core.dli_fname);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < scenario_count; i++)
        if (strcmp(request, scenarios[i].name) == 0)
            return run(&scenarios[i], network);
    fprintf(stderr,
            "usage: %s --list | --core | TOPIC::NAME "
            "[shm | single-copy | udp | lossy | [lossy-]verbs | [lossy-]standin]\n",
            argv[0]);
    return EXIT_FAILURE;
}
