#include "calls.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static const struct sockaddr_un address = {AF_UNIX, FABRIC_SOCKET};

union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

int connect_to_fabric(void) {
    int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection >= 0)
        MUST(TEMP_FAILURE_RETRY(connect(connection, (const struct sockaddr *)&address, sizeof address)) == 0);
    return connection;
}

int listen_for_calls(void) {
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    bool listens = listener >= 0 && bind(listener, (const struct sockaddr *)&address, sizeof address) == 0 &&
                   chmod(FABRIC_SOCKET, 0666) == 0 && listen(listener, SOMAXCONN) == 0;
    return listens ? listener : -1;
}

struct answer make_call(int connection, struct call call) {
    struct answer answer;
    union descriptor_space space;
    struct iovec piece = {&answer, sizeof answer};
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    MUST(TEMP_FAILURE_RETRY(send(connection, &call, sizeof call, MSG_NOSIGNAL)) == sizeof call);
    MUST(TEMP_FAILURE_RETRY(recvmsg(connection, &message, MSG_CMSG_CLOEXEC)) == sizeof answer);
    answer.descriptor = -1;
    if (CMSG_FIRSTHDR(&message))
        memcpy(&answer.descriptor, CMSG_DATA(&space.header), sizeof(int));
    if (message.msg_flags & MSG_CTRUNC)
        answer.error = EMFILE;
    return answer;
}

void send_answer(int connection, struct answer answer) {
    union descriptor_space space = {
        .header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec piece = {&answer, sizeof answer};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    if (answer.descriptor >= 0) {
        memcpy(CMSG_DATA(&space.header), &answer.descriptor, sizeof(int));
        message.msg_control = &space;
        message.msg_controllen = sizeof space;
    }
    // This fails only if the caller has ended.
    sendmsg(connection, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}
