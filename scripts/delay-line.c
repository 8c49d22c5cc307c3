/* Joins two new tap interfaces, tap0 and tap1, by a wire that takes time, for kernels that have no netem.
 * scripts/two-hosts builds and starts it. It returns once the taps exist, and goes on in the background until
 * its caller ends. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* These are TUN_F_USO4 and TUN_F_USO6, which older headers lack. */
enum { UDP_SEGMENTATION = 0x20 | 0x40 };

/* A frame may be a whole burst, with the headers of Ethernet and virtio. */
enum { MAX_FRAME = 65536 + 128, QUEUE_BYTES = 64 << 20, BATCH = 32 };

enum { MILLION = 1000 * 1000, BILLION = 1000 * MILLION, NANOSECONDS_PER_MICROSECOND = 1000 };

/* While frames flow, they gather for so many nanoseconds. Waking for each would cost more than moving it. */
static const int64_t gathering_time = 40000;
static const int64_t never = INT64_MAX;

struct frame {
    int64_t due;
    size_t length;
    char bytes[];
};

/* A ring of frames that all wait equally long, and so fall due in order. The positions only grow. */
struct queue {
    char *memory;
    uint64_t head;
    uint64_t tail;
    int64_t delay;
};

struct direction {
    int from;
    int to;
    long late_per_million;
    struct queue punctual;
    struct queue late;
};

static void require(bool succeeded, const char *call) {
    if (succeeded)
        return;
    (void)fprintf(stderr, "delay-line: %s: %s\n", call, strerror(errno));
    exit(1);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * BILLION + time.tv_nsec;
}

static struct queue queue_create(long microseconds) {
    /* A frame that starts near the end runs on past it. */
    char *memory = malloc(QUEUE_BYTES + sizeof(struct frame) + MAX_FRAME);
    require(memory, "malloc");
    return (struct queue){.memory = memory, .delay = (int64_t)microseconds * NANOSECONDS_PER_MICROSECOND};
}

static struct frame *frame_at(const struct queue *queue, uint64_t position) {
    return (struct frame *)(queue->memory + position % QUEUE_BYTES);
}

static size_t footprint(const struct frame *frame) {
    return sizeof *frame + (frame->length + sizeof *frame - 1) / sizeof *frame * sizeof *frame;
}

static int64_t first_due(const struct queue *queue) {
    return queue->head == queue->tail ? never : frame_at(queue, queue->head)->due;
}

static struct queue *first_queue(struct direction *direction) {
    return first_due(&direction->late) < first_due(&direction->punctual) ? &direction->late
                                                                         : &direction->punctual;
}

/* Returns false if there was no frame, or no room for one. */
static bool take(struct direction *direction) {
    const bool is_late = random() % MILLION < direction->late_per_million;
    struct queue *queue = is_late ? &direction->late : &direction->punctual;
    /* Starting afresh keeps to memory that is already mapped. */
    if (queue->head == queue->tail)
        queue->head = queue->tail = 0;
    if (queue->tail - queue->head > QUEUE_BYTES - sizeof(struct frame) - MAX_FRAME)
        return false;
    struct frame *frame = frame_at(queue, queue->tail);
    ssize_t length = read(direction->from, frame->bytes, MAX_FRAME);
    require(length >= 0 || errno == EAGAIN, "read from a tap");
    if (length <= 0)
        return false;
    frame->length = (size_t)length;
    frame->due = now() + queue->delay;
    queue->tail += footprint(frame);
    return true;
}

/* Returns false if no frame was due. */
static bool deliver(struct direction *direction) {
    struct queue *queue = first_queue(direction);
    if (first_due(queue) > now())
        return false;
    const struct frame *frame = frame_at(queue, queue->head);
    /* An interface that is down loses the frame. */
    require(write(direction->to, frame->bytes, frame->length) >= 0 || errno == EIO, "write to a tap");
    queue->head += footprint(frame);
    return true;
}

/* Returns the longest run of frames that it moved, which is BATCH if more may be waiting. */
static int move_frames(struct direction directions[2]) {
    int most = 0;
    for (int step = 0; step < 4; step++) {
        int count = 0;
        while (count < BATCH && (step < 2 ? take : deliver)(&directions[step % 2]))
            count++;
        most = count > most ? count : most;
    }
    return most;
}

static int64_t time_until_due(struct direction directions[2]) {
    int64_t shortest = BILLION;
    for (int side = 0; side < 2; side++) {
        int64_t left = first_due(first_queue(&directions[side])) - now();
        shortest = left < shortest ? left : shortest;
    }
    return shortest > 0 ? shortest : 0;
}

/* Returns once the process behind the descriptor `caller` has ended. */
static void run(struct direction directions[2], int caller) {
    struct pollfd watched[] = {
        {caller, POLLIN, 0}, {directions[0].from, POLLIN, 0}, {directions[1].from, POLLIN, 0}};
    while (!watched[0].revents) {
        const int moved = move_frames(directions);
        const int64_t pause = moved == BATCH ? 0 : moved ? gathering_time : time_until_due(directions);
        const struct timespec timeout = {pause / BILLION, pause % BILLION};
        require(ppoll(watched, moved ? 1 : 3, &timeout, NULL) >= 0 || errno == EINTR, "ppoll");
    }
}

static int open_tap(int number, bool has_offload) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    (void)snprintf(request.ifr_name, sizeof request.ifr_name, "tap%d", number);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    require(tap >= 0 && ioctl(tap, TUNSETIFF, &request) == 0, "/dev/net/tun");
    /* Checksums are left out either way, as on a veth pair. */
    unsigned long offloads = TUN_F_CSUM | (has_offload ? TUN_F_TSO4 | TUN_F_TSO6 | UDP_SEGMENTATION : 0);
    require(ioctl(tap, TUNSETOFFLOAD, offloads) == 0,
            "TUNSETOFFLOAD, which needs Linux 6.2 without --no-offload");
    return tap;
}

/* The hosts' processes may spin on every CPU, and a frame must not wait for the end of a time slice. */
static void take_priority(void) {
    require(prctl(PR_SET_TIMERSLACK, 1) == 0, "prctl");
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        (void)fputs("delay-line: real-time priority is not allowed, so busy CPUs will add delay\n", stderr);
}

int main(int argc, char **argv) {
    if (argc != 5) {
        (void)fputs("usage: delay-line ONE_WAY_US LATE_PER_MILLION LATE_BY_US true|false (for offloads)\n",
                    stderr);
        return 2;
    }
    const long delay = strtol(argv[1], NULL, 10);
    const bool has_offload = strcmp(argv[4], "true") == 0;
    const int taps[2] = {open_tap(0, has_offload), open_tap(1, has_offload)};
    int caller = (int)syscall(SYS_pidfd_open, getppid(), 0);
    require(caller >= 0, "pidfd_open");
    take_priority();
    /* The caller becomes a command that may wait for all its children, so this must not stay one. */
    require(daemon(true, true) == 0, "daemon");

    static struct direction directions[2];
    for (int side = 0; side < 2; side++)
        directions[side] = (struct direction){.from = taps[side],
                                              .to = taps[1 - side],
                                              .late_per_million = strtol(argv[2], NULL, 10),
                                              .punctual = queue_create(delay),
                                              .late = queue_create(delay + strtol(argv[3], NULL, 10))};
    srandom((unsigned)now());
    run(directions, caller);
    return 0;
}
