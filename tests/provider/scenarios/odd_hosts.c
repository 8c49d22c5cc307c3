// Hosts that refuse something, or that pass for one another. Each row of the table is tried at every moment,
// on one side and on both, with either side or both making first contact.
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "../harness/scenario.h"
#include "../harness/wire.h"

#define FALLBACK_WARNINGS                                                                                    \
    "^rsfab: (process [0-9]+ cannot use (shared memory|UDP)|peer .* cannot be given shared memory|"          \
    "other hosts cannot call)"

enum moment { BEFORE_OPENING, BEFORE_CONTACT, AFTER_CONTACT };
enum { BOTH = 2, MESSAGES = 12, FIRST_USER = 20000 };
enum { UNTRIED, SHM = FI_RSFAB_PATH_SHM, UDP = FI_RSFAB_PATH_UDP };

struct oddity {
    const char *name;
    // The path on one host, if it comes before opening and if it comes later. An open session keeps its path.
    uint32_t early_path, late_path;
    bool is_tried_between_hosts;
    // A system call to deny, a family of sockets to deny, and anything else to do.
    long call;
    int family;
    void (*apply)(void);
};

static void write_file(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    CHECK_EQ(write(file, text, strlen(text)), strlen(text));
    OK(close(file));
}

static void hide_proc_and_sys(void) {
    enter_namespaces(CLONE_NEWNS);
    cover_with_tmpfs("/proc");
    cover_with_tmpfs("/sys");
}

// A clone has the same boot id, and the same inode for its network namespace.
static void pass_for_a_clone(void) {
    hide_proc_and_sys();
    const char *folders[] = {"/proc/sys", "/proc/sys/kernel", "/proc/sys/kernel/random", "/proc/thread-self",
                             "/proc/thread-self/ns"};
    for (size_t i = 0; i < COUNT(folders); i++)
        OK(mkdir(folders[i], 0755));
    write_file("/proc/sys/kernel/random/boot_id", "5f0c1a52-7a1e-4c59-9d0b-3c6f2e8a4b17\n");
    OK(symlink("/dev/null", "/proc/thread-self/ns/net"));
}

static void deny_ipv6(void) {
    deny_sockets(AF_INET6, EAFNOSUPPORT);
}

static void limit_file_size(void) {
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}));
}

static void leave_descriptors(int count) {
    enum { LIMIT = 64 };
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    int spare[LIMIT], taken = 0;
    while ((spare[taken] = dup(STDERR_FILENO)) >= 0)
        taken++;
    CHECK(taken >= count);
    while (count-- > 0)
        OK(close(spare[--taken]));
}

static void use_up_descriptors(void) {
    leave_descriptors(0);
}

// That is enough to offer a ring, and too few to take the peer's, which by then has ours.
static void leave_two_descriptors(void) {
    leave_descriptors(2);
}

// Each rank becomes a user of its own, whom its namespace shows as the one that stands for all strangers.
static void become_unmapped_user(void) {
    uid_t user = FIRST_USER + rank;
    if (setgroups(0, NULL) != 0 || setgid(user) != 0 || setuid(user) != 0)
        skip("root, to run as two users");
    OK(prctl(PR_SET_DUMPABLE, 1));
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    enter_namespaces(CLONE_NEWUSER);
}

static void become_root_in_a_container(void) {
    become_unmapped_user();
    char map[32];
    snprintf(map, sizeof map, "0 %d 1", FIRST_USER + rank);
    write_file("/proc/self/uid_map", map);
    CHECK_EQ(getuid(), 0);
}

static const struct oddity HOSTS[] = {
    {"a clone", SHM, UNTRIED, true, .apply = pass_for_a_clone},
    {"no /proc or /sys", SHM, SHM, true, .apply = hide_proc_and_sys},
    {"no files", SHM, SHM, true, .call = SYS_openat},
    {"memfd_create", UDP, UDP, true, .call = SYS_memfd_create},
    {"ftruncate", UDP, UDP, .call = SYS_ftruncate},
    {"seals", UDP, UDP, .call = SYS_fcntl},
    {"madvise", SHM, SHM, .call = SYS_madvise},
    {"fstat", UDP, UDP, .call = SYS_fstat},
    {"getrlimit", SHM, SHM, .call = SYS_prlimit64},
    {"ulimit -f", UDP, SHM, .apply = limit_file_size},
    {"no descriptor left", UNTRIED, UDP, true, .apply = use_up_descriptors},
    {"two descriptors left", UNTRIED, UDP, .apply = leave_two_descriptors},
    {"Unix sockets", UDP, UDP, true, .family = AF_UNIX},
    {"IP", SHM, SHM, .family = AF_INET, .apply = deny_ipv6},
    {"IPv4", SHM, SHM, .family = AF_INET},
    {"IPv6", SHM, SHM, true, .family = AF_INET6},
    {"netlink", SHM, SHM, true, .family = AF_NETLINK},
    {"netlink and ioctl", SHM, SHM, .call = SYS_ioctl, .family = AF_NETLINK},
    {"sendmsg, and so SCM_RIGHTS and segmentation", UDP, UDP, true, .call = SYS_sendmsg},
    {"recvmsg, and so credentials and ICMP errors", UDP, UDP, true, .call = SYS_recvmsg},
    {"sendto", SHM, SHM, true, .call = SYS_sendto},
    {"recvfrom", SHM, SHM, true, .call = SYS_recvfrom},
    {"setsockopt", UDP, SHM, true, .call = SYS_setsockopt},
    {"getsockopt", SHM, SHM, true, .call = SYS_getsockopt},
    {"getsockname", SHM, SHM, true, .call = SYS_getsockname},
    {"connect", SHM, SHM, true, .call = SYS_connect},
    {"the socket of rsfab stat", SHM, UNTRIED, .call = SYS_listen},
    {"uname", SHM, SHM, true, .call = SYS_uname},
};

static const struct oddity USERS[] = {
    {"root in a container", UDP, .apply = become_root_in_a_container},
    {"an unmapped user", UDP, .apply = become_unmapped_user},
};

struct trial {
    const struct oddity *oddity;
    enum moment moment;
    // Each is a rank, or BOTH.
    int odd_side, caller;
    uint32_t path;
    uint32_t addr_format;
};

static void strike(struct trial trial, enum moment moment) {
    if (trial.moment != moment || trial.odd_side == 1 - rank)
        return;
    if (trial.oddity->apply)
        trial.oddity->apply();
    if (trial.oddity->call)
        deny_system_call(trial.oddity->call, EPERM);
    if (trial.oddity->family)
        deny_sockets(trial.oddity->family, EAFNOSUPPORT);
}

// All have one tag, so each receive checks the order too. The first ones count as sent before there is a
// path.
static void move_burst(struct node *node, fi_addr_t other, bool sends, bool receives) {
    struct transfer *out[MESSAGES], *in[MESSAGES];
    for (size_t i = 0; i < MESSAGES; i++) {
        struct op op = {.peer = other, .seed = i, .size = protocol_sizes[i % PROTOCOLS]};
        op.form = i < 2 ? INJECT : PLAIN;
        out[i] = sends ? post(node, op) : NULL;
        in[i] = receives ? POST(node, RECEIVE, .peer = other, .seed = i, .size = op.size) : NULL;
    }
    for (size_t i = 0; i < MESSAGES; i++) {
        if (in[i])
            finish(node, in[i]);
        if (out[i])
            finish(node, out[i]);
    }
}

static uint32_t path_to(struct node *node, fi_addr_t other) {
    struct fi_rsfab_ops_ep *ops;
    OK(fi_open_ops(&node->ep->fid, FI_RSFAB_EP_OPS, 0, (void **)&ops, NULL));
    struct fi_rsfab_peer peer = {.size = sizeof peer};
    OK(ops->peer(node->ep, other, &peer));
    return peer.path;
}

static void talk(struct trial trial) {
    int other = 1 - rank;
    strike(trial, BEFORE_OPENING);
    struct node *node = JOIN(.addr_format = trial.addr_format);
    if (trial.oddity->apply == pass_for_a_clone && !trial.addr_format)
        OK(memcmp(name_slot(0) + NAME_HOST_AT, name_slot(1) + NAME_HOST_AT, sizeof(uint32_t)));
    strike(trial, BEFORE_CONTACT);
    barrier(NULL);
    move_burst(node, other, trial.caller != other, trial.caller != rank);
    barrier(node);
    strike(trial, AFTER_CONTACT);
    move_burst(node, other, true, true);
    move_burst(node, rank, true, true);
    CHECK_EQ(path_to(node, other), trial.path);
    CHECK_EQ(path_to(node, rank), FI_RSFAB_PATH_SELF);
    node_leave(node);
}

// In a child, since most oddities cannot be undone.
static void run_trial(struct trial trial) {
    note("%s: moment %d, odd side %d, caller %d", trial.oddity->name, trial.moment, trial.odd_side,
         trial.caller);
    pid_t child = fork();
    if (child == 0) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        talk(trial);
        _exit(EXIT_SUCCESS);
    }
    await_child(child);
}

static void try_every_way(const struct oddity *oddity, bool is_between_hosts, uint32_t addr_format) {
    static const int sides_and_callers[][2] = {{BOTH, BOTH}, {BOTH, 0}, {0, BOTH}, {0, 0}, {0, 1}};
    const uint32_t paths[] = {oddity->early_path, oddity->late_path, oddity->late_path ? SHM : UNTRIED};
    for (enum moment moment = BEFORE_OPENING; moment <= AFTER_CONTACT; moment++) {
        // It takes two to be clones, and it is of no weight who called once the session is open.
        size_t ways = oddity->apply == pass_for_a_clone ? 2
                      : moment == AFTER_CONTACT         ? 1
                                                        : COUNT(sides_and_callers);
        for (size_t way = 0; paths[moment] != UNTRIED && way < ways; way++)
            run_trial((struct trial){oddity, moment, sides_and_callers[way][0], sides_and_callers[way][1],
                                     is_between_hosts ? UDP : paths[moment], addr_format});
    }
}

// The driver's check of the path gives way to that of each trial.
#define ODD .path = "any", .heavy = true, .may_warn = FALLBACK_WARNINGS

SCENARIO(fall_back_on_one_host, .ranks = 2, .placement = ONE_HOST, ODD) {
    load_provider();
    for (size_t row = 0; row < COUNT(HOSTS); row++)
        try_every_way(&HOSTS[row], false, FI_FORMAT_UNSPEC);
}

SCENARIO(fall_back_between_hosts, ON_TWO_HOSTS, ODD) {
    configure_host("ip address add 2001:db8::%d/64 dev eth0 nodad", rank + 1);
    load_provider();
    for (size_t row = 0; row < COUNT(HOSTS); row++)
        if (HOSTS[row].is_tried_between_hosts)
            try_every_way(&HOSTS[row], true, FI_FORMAT_UNSPEC);
    try_every_way(&HOSTS[0], true, FI_SOCKADDR_IN);
}

SCENARIO(two_users_with_one_uid_take_the_network, .ranks = 2, .placement = ONE_HOST, .path = "self,udp") {
    load_provider();
    for (size_t row = 0; row < COUNT(USERS); row++) {
        try_every_way(&USERS[row], false, FI_FORMAT_UNSPEC);
        try_every_way(&USERS[row], false, FI_SOCKADDR_IN);
    }
}

SCENARIO(without_a_network_the_refusal_is_named, .ranks = 2, .placement = ONE_HOST, .path = "self",
         .setting = "FI_RSFAB_PATHS=shm", .warns = "^rsfab: " A_PEER " refused shared memory") {
    struct node *node = JOIN();
    if (rank == 1)
        deny_system_call(SYS_memfd_create, EPERM);
    barrier(NULL);
    if (rank == 0) {
        struct transfer *out = send_to_be_delivered(node, 1, TINY);
        check_contains(await(node, out)->explanation, "refused shared memory: Operation not permitted");
        check_contains(out->entry.explanation, "FI_RSFAB_PATHS");
        finish_with_error(node, out, FI_EHOSTUNREACH);
    }
    converse(node, rank);
    node_leave(node);
}
