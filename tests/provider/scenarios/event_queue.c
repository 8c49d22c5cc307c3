// Event queues, which carry only what the application writes.
#include <pthread.h>

#include "../harness/scenario.h"

static struct fid_eq *open_queue(struct node *node) {
    struct fid_eq *eq;
    struct fi_eq_attr attributes = {.size = 32, .flags = FI_WRITE, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_eq_open(node->fabric, &attributes, &eq, NULL));
    return eq;
}

static void write_event(struct fid_eq *eq, uint64_t data) {
    struct fi_eq_entry entry = {.fid = &eq->fid, .context = eq, .data = data};
    CHECK_EQ(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
}

// A timeout of zero picks the call that does not block.
static void expect_event(struct fid_eq *eq, uint64_t data, int timeout, uint64_t flags) {
    uint32_t event = FI_SHUTDOWN;
    struct fi_eq_entry entry = {0};
    CHECK_EQ(timeout ? fi_eq_sread(eq, &event, &entry, sizeof entry, timeout, flags)
                     : fi_eq_read(eq, &event, &entry, sizeof entry, flags),
             sizeof entry);
    CHECK_EQ(event, FI_NOTIFY);
    CHECK(entry.fid == &eq->fid && entry.context == eq);
    CHECK_EQ(entry.data, data);
}

SCENARIO(write_peek_and_read, .ranks = 1, .path = "none") {
    enum { EVENTS = 5 };
    struct node *node = OPEN();
    struct fid_eq *eq = open_queue(node);
    for (int i = 0; i < EVENTS; i++)
        write_event(eq, i);
    for (int i = 0; i < EVENTS; i++) {
        expect_event(eq, i, 0, FI_PEEK);
        expect_event(eq, i, 0, 0);
    }
    uint32_t event;
    struct fi_eq_err_entry entry = {0};
    CHECK_EQ(fi_eq_read(eq, &event, &entry, sizeof entry, 0), -FI_EAGAIN);
    CHECK_EQ(fi_eq_readerr(eq, &entry, 0), -FI_EAGAIN);

    struct fid_ep *ep;
    OK(fi_endpoint(node->domain, node->info, &ep, NULL));
    OK(fi_ep_bind(ep, &eq->fid, 0));
    OK(fi_close(&ep->fid));
    OK(fi_close(&eq->fid));
    node_close(node);
}

static void *write_later(void *eq) {
    sleep_for(0.1);
    write_event(eq, 7);
    return NULL;
}

SCENARIO(blocking_read_times_out_and_wakes, .ranks = 1, .path = "none") {
    struct node *node = OPEN();
    struct fid_eq *eq = open_queue(node);
    uint32_t event;
    struct fi_eq_entry entry;
    double started = now();
    CHECK_EQ(fi_eq_sread(eq, &event, &entry, sizeof entry, 100, 0), -FI_EAGAIN);
    CHECK(now() - started >= 0.099);

    pthread_t writer;
    OK(pthread_create(&writer, NULL, write_later, eq));
    expect_event(eq, 7, -1, 0);
    OK(pthread_join(writer, NULL));
    OK(fi_close(&eq->fid));
    node_close(node);
}
