// Preloaded into `rsfab compare`, this breaks the worker whose FI_PROVIDER is named in one of these:
//   CRASHES_AT_START  it aborts before it has found a device
//   HANGS             it stops for good at its first long send
//   DAMAGES           the last byte of each long send is wrong
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// No message of a provider's own is this long.
enum { LONG_SEND = 1000, MOST_PIECES = 16 };

static bool has_fault(const char *fault) {
    const char *provider = getenv("FI_PROVIDER"), *broken = getenv(fault);
    return provider && broken && strncmp(provider, broken, strlen(broken)) == 0;
}

__attribute__((constructor)) static void start(void) {
    if (has_fault("CRASHES_AT_START")) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        abort();
    }
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    const size_t count = message->msg_iovlen;
    if (count == 0 || count >= MOST_PIECES || message->msg_iov[count - 1].iov_len < LONG_SEND)
        return syscall(SYS_sendmsg, fd, message, flags);
    while (has_fault("HANGS"))
        pause();
    struct iovec pieces[MOST_PIECES], *last = &pieces[count - 1];
    memcpy(pieces, message->msg_iov, count * sizeof *pieces);
    unsigned char byte = ((unsigned char *)last->iov_base)[--last->iov_len] ^ has_fault("DAMAGES");
    pieces[count] = (struct iovec){&byte, 1};
    struct msghdr changed = *message;
    changed.msg_iov = pieces;
    changed.msg_iovlen = count + 1;
    return syscall(SYS_sendmsg, fd, &changed, flags);
}

ssize_t sendto(int fd, const void *buf, size_t n, int flags, __CONST_SOCKADDR_ARG addr, socklen_t addr_len) {
    struct iovec piece = {(void *)buf, n};
    const struct msghdr message = {
        .msg_name = (void *)addr.__sockaddr__, .msg_namelen = addr_len, .msg_iov = &piece, .msg_iovlen = 1};
    return sendmsg(fd, &message, flags);
}

ssize_t send(int fd, const void *buf, size_t n, int flags) {
    return sendto(fd, buf, n, flags, (const struct sockaddr *)NULL, 0);
}
