// The open fabrics and domains that hints can name, and that answers point to.
#include "../harness/scenario.h"

#define ALONE .ranks = 1, .path = "none"

struct instances {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
};

static void check_answer(struct fi_info *hints, uint32_t version, struct instances expected) {
    struct fi_info *info;
    OK(fi_getinfo(version, NULL, NULL, 0, hints, &info));
    CHECK(info->fabric_attr->fabric == expected.fabric);
    CHECK(info->domain_attr->domain == expected.domain);
    fi_freeinfo(info);
    fi_freeinfo(hints);
}

static void check_refusal(struct fi_info *hints) {
    struct fi_info *info;
    CHECK_EQ(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info), -FI_ENODATA);
    fi_freeinfo(hints);
}

static struct instances instances_of(const struct node *node) {
    return (struct instances){node->fabric, node->domain};
}

static struct fi_info *naming(struct instances named, struct options options) {
    struct fi_info *hints = hints_for(options);
    hints->fabric_attr->fabric = named.fabric;
    hints->domain_attr->domain = named.domain;
    return hints;
}

SCENARIO(an_answer_points_to_the_first_that_is_open, ALONE) {
    const struct options usual = {0};
    check_answer(hints_for(usual), API_VERSION, (struct instances){0});
    struct node *first = OPEN_BARE(), *second = OPEN_BARE();
    check_answer(hints_for(usual), API_VERSION, instances_of(first));
    node_close(first);
    check_answer(hints_for(usual), API_VERSION, instances_of(second));
    node_close(second);
    check_answer(hints_for(usual), API_VERSION, (struct instances){0});
}

// Open MPI 5 uses the domain in an answer, and opens none.
SCENARIO(an_answer_points_to_no_domain_that_behaves_otherwise, ALONE) {
    struct node *node = OPEN_BARE();
    const struct options others[] = {{.threading = FI_THREAD_SAFE},
                                     {.progress = FI_PROGRESS_AUTO},
                                     {.addr_format = FI_SOCKADDR_IN},
                                     {.mr_mode = 1},
                                     {.domain_auth_key = "another"}};
    for (size_t i = 0; i < COUNT(others); i++) {
        note("options %zu", i);
        check_answer(hints_for(others[i]), API_VERSION, (struct instances){.fabric = node->fabric});
    }
    check_answer(hints_for((struct options){0}), FI_VERSION(1, 9), (struct instances){0});
    node_close(node);
}

SCENARIO(a_forked_child_is_pointed_to_none, ALONE) {
    struct node *node = OPEN_BARE();
    pid_t child = fork();
    if (child == 0) {
        check_answer(hints_for((struct options){0}), API_VERSION, (struct instances){0});
        _exit(0);
    }
    await_child(child);
    node_close(node);
}

SCENARIO(hints_choose_among_them, ALONE) {
    const struct options usual = {0};
    struct node *first = OPEN_BARE(), *second = OPEN_BARE();
    struct instances chosen = instances_of(second);
    check_answer(naming(chosen, usual), API_VERSION, chosen);
    check_answer(naming((struct instances){.fabric = chosen.fabric}, usual), API_VERSION, chosen);
    check_answer(naming((struct instances){.domain = chosen.domain}, usual), API_VERSION, chosen);
    check_refusal(naming((struct instances){first->fabric, second->domain}, usual));
    check_refusal(naming(chosen, (struct options){.threading = FI_THREAD_SAFE}));
    node_close(first);
    node_close(second);
}

SCENARIO(a_named_domain_settles_what_hints_leave_open, ALONE) {
    struct node *node = OPEN_BARE(.addr_format = FI_SOCKADDR_IN, .progress = FI_PROGRESS_AUTO);
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->domain_attr->domain = node->domain;
    OK(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info));
    CHECK_EQ(info->addr_format, FI_SOCKADDR_IN);
    CHECK_EQ(info->domain_attr->threading, FI_THREAD_DOMAIN);
    CHECK_EQ(info->domain_attr->data_progress, FI_PROGRESS_AUTO);
    fi_freeinfo(info);
    fi_freeinfo(hints);
    node_close(node);
}

SCENARIO(an_answer_serves_as_hints_once_they_are_closed, ALONE) {
    struct node *node = OPEN_BARE();
    struct fi_info *hints = naming(instances_of(node), (struct options){0});
    node_close(node);
    check_answer(hints, API_VERSION, (struct instances){0});
}

SCENARIO(another_providers_are_refused, ALONE) {
    struct fid_fabric fabric = {.fid.fclass = FI_CLASS_FABRIC};
    struct fid_domain domain = {.fid.fclass = FI_CLASS_DOMAIN};
    check_refusal(naming((struct instances){.fabric = &fabric}, (struct options){0}));
    check_refusal(naming((struct instances){.domain = &domain}, (struct options){0}));
}
