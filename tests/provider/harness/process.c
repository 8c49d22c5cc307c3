#include <glob.h>
#include <grp.h>
#include <linux/capability.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#include "scenario.h"

static int real_stderr;

unsigned long long proc_number(const char *path, const char *name, int base) {
    FILE *file = fopen(path, "re");
    CHECK(file);
    char line[512];
    while (fgets(line, sizeof line, file))
        if (strncmp(line, name, strlen(name)) == 0 && line[strlen(name)] == ':') {
            OK(fclose(file));
            return strtoull(line + strlen(name) + 1, NULL, base);
        }
    fail("%s has no %s", path, name);
}

size_t resident_data_bytes(void) {
    const char *status = "/proc/self/status";
    return (proc_number(status, "RssAnon", 10) + proc_number(status, "RssShmem", 10)) * KIB;
}

size_t allocated_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

size_t peak_resident_bytes(void) {
    return proc_number("/proc/self/status", "VmHWM", 10) * KIB;
}

double processor_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

int stay_on_numa_node(void) {
    unsigned processor, node;
    cpu_set_t only;
    OK(getcpu(&processor, &node));
    CPU_ZERO(&only);
    CPU_SET(processor, &only);
    OK(sched_setaffinity(0, sizeof only, &only));
    return (int)node;
}

size_t count_paths(const char *pattern) {
    glob_t found = {0};
    int result = glob(pattern, GLOB_BRACE, NULL, &found);
    CHECK(result == 0 || result == GLOB_NOMATCH);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

size_t count_lines(const char *path, const char *containing) {
    FILE *file = fopen(path, "re");
    CHECK(file);
    size_t count = 0;
    for (char line[1024]; fgets(line, sizeof line, file);)
        count += strstr(line, containing) != NULL;
    OK(fclose(file));
    return count;
}

pid_t thread_named(const char *name) {
    glob_t threads;
    pid_t found = 0;
    OK(glob("/proc/self/task/*/comm", 0, NULL, &threads));
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char own_name[32] = "";
        // The thread may have ended since.
        FILE *file = fopen(threads.gl_pathv[i], "re");
        if (file && fgets(own_name, sizeof own_name, file) && strstr(own_name, name))
            found = (pid_t)strtol(threads.gl_pathv[i] + strlen("/proc/self/task/"), NULL, 10);
        if (file)
            fclose(file);
    }
    globfree(&threads);
    return found;
}

size_t open_descriptors(void) {
    return count_paths("/proc/self/fd/*");
}

void visit_segments(const char *name, void (*visit)(struct iovec segment, uint64_t argument),
                    uint64_t argument) {
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    int found = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        void *start, *end;
        char access[5];
        CHECK_EQ(sscanf(line, "%p-%p %4s", &start, &end, access), 3);
        if (!strstr(line, "/memfd:") || !strstr(line, name) || access[1] != 'w')
            continue;
        found++;
        visit((struct iovec){start, (char *)end - (char *)start}, argument);
    }
    OK(fclose(maps));
    CHECK(found > 0);
}

void load_provider(void) {
    struct fi_info *info;
    OK(fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, &info));
    fi_freeinfo(info);
}

// A thread that unmaps cached memory waits in the kernel for the cache's thread. If that one has stopped
// first, the stop is never reported to the parent, so waitpid() cannot tell.
bool is_stopped(pid_t process) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", process);
    glob_t threads = {0};
    glob(pattern, 0, NULL, &threads);
    size_t stopped = 0, held = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        // The thread may have ended meanwhile.
        FILE *file = fopen(threads.gl_pathv[i], "re");
        char state = '?';
        if (file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1) {
            stopped += state == 'T';
            held += state == 'D';
        }
        if (file)
            fclose(file);
    }
    bool are_all_still = stopped > 0 && stopped + held == threads.gl_pathc;
    globfree(&threads);
    return are_all_still;
}

void await_child(pid_t child) {
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    OK(status);
}

void become_ordinary_user(void) {
    enum { NOBODY = 65534 };
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
    // Only the real root may do this. Anyone else is unprivileged already, even as root of a user namespace.
    if (setgroups(0, NULL) != 0 || setgid(NOBODY) != 0)
        return;
    OK(setuid(NOBODY));
    OK(prctl(PR_SET_DUMPABLE, 1));
}

void give_up_unlimited_pinning(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    OK(syscall(SYS_capget, &header, sets));
    sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    OK(syscall(SYS_capset, &header, sets));
}

void enter_namespaces(int kinds) {
    if (unshare(kinds) != 0)
        skip("permission to create namespaces");
    // Otherwise new mounts would show outside.
    if (kinds & CLONE_NEWNS)
        OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
}

void enter_pid_namespace(void) {
    enter_namespaces(CLONE_NEWPID);
    pid_t child = fork();
    if (child != 0) {
        await_child(child);
        _exit(EXIT_SUCCESS);
    }
    CHECK_EQ(getpid(), 1);
}

void cover_with_tmpfs(const char *path) {
    OK(mount("tmpfs", path, "tmpfs", 0, "size=1m"));
}

void capture_stderr(void) {
    int file = memfd_create("stderr", MFD_CLOEXEC);
    real_stderr = dup(STDERR_FILENO);
    CHECK(file >= 0 && real_stderr >= 0);
    CHECK_EQ(dup2(file, STDERR_FILENO), STDERR_FILENO);
    OK(close(file));
}

const char *captured_stderr(void) {
    static char text[64 * KIB];
    ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, 0);
    CHECK_EQ(dup2(real_stderr, STDERR_FILENO), STDERR_FILENO);
    OK(close(real_stderr));
    CHECK(length >= 0);
    text[length] = '\0';
    return text;
}
