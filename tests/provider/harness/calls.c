// Turns a transfer into the one libfabric call that its verb and form stand for.
#include "scenario.h"

// What the calls of every family are made from.
struct call {
    struct fid_ep *ep;
    struct op op;
    const struct iovec *iov;
    size_t count;
    void *bytes;
    size_t length;
    void *descriptor, **descriptors;
    fi_addr_t peer;
    bool with_data;
    uint64_t data;
    void *context;
};

static struct fi_msg untagged_message(struct call c) {
    return (struct fi_msg){c.iov, c.descriptors, c.count, c.peer, c.context, c.data};
}

static struct fi_msg_tagged tagged_message(struct call c) {
    return (struct fi_msg_tagged){c.iov,    c.descriptors, c.count,   c.peer,
                                  c.op.tag, c.op.ignore,   c.context, c.data};
}

static ssize_t send_untagged(struct call c) {
    struct fi_msg message = untagged_message(c);
    switch (c.op.form) {
    case PLAIN:
        return c.with_data ? fi_senddata(c.ep, c.bytes, c.length, c.descriptor, c.data, c.peer, c.context)
                           : fi_send(c.ep, c.bytes, c.length, c.descriptor, c.peer, c.context);
    case VECTOR:
        return fi_sendv(c.ep, c.iov, c.descriptors, c.count, c.peer, c.context);
    case INJECT:
        return c.with_data ? fi_injectdata(c.ep, c.bytes, c.length, c.data, c.peer)
                           : fi_inject(c.ep, c.bytes, c.length, c.peer);
    default:
        return fi_sendmsg(c.ep, &message, c.op.flags);
    }
}

static ssize_t send_tagged(struct call c) {
    struct fi_msg_tagged message = tagged_message(c);
    switch (c.op.form) {
    case PLAIN:
        return c.with_data
                   ? fi_tsenddata(c.ep, c.bytes, c.length, c.descriptor, c.data, c.peer, c.op.tag, c.context)
                   : fi_tsend(c.ep, c.bytes, c.length, c.descriptor, c.peer, c.op.tag, c.context);
    case VECTOR:
        return fi_tsendv(c.ep, c.iov, c.descriptors, c.count, c.peer, c.op.tag, c.context);
    case INJECT:
        return c.with_data ? fi_tinjectdata(c.ep, c.bytes, c.length, c.data, c.peer, c.op.tag)
                           : fi_tinject(c.ep, c.bytes, c.length, c.peer, c.op.tag);
    default:
        return fi_tsendmsg(c.ep, &message, c.op.flags);
    }
}

static ssize_t receive_untagged(struct call c) {
    struct fi_msg message = untagged_message(c);
    switch (c.op.form) {
    case PLAIN:
        return fi_recv(c.ep, c.bytes, c.length, c.descriptor, c.peer, c.context);
    case VECTOR:
        return fi_recvv(c.ep, c.iov, c.descriptors, c.count, c.peer, c.context);
    default:
        return fi_recvmsg(c.ep, &message, c.op.flags);
    }
}

static ssize_t receive_tagged(struct call c) {
    struct fi_msg_tagged message = tagged_message(c);
    switch (c.op.form) {
    case PLAIN:
        return fi_trecv(c.ep, c.bytes, c.length, c.descriptor, c.peer, c.op.tag, c.op.ignore, c.context);
    case VECTOR:
        return fi_trecvv(c.ep, c.iov, c.descriptors, c.count, c.peer, c.op.tag, c.op.ignore, c.context);
    default:
        return fi_trecvmsg(c.ep, &message, c.op.flags);
    }
}

static ssize_t rma_message(struct call c) {
    struct fi_rma_iov target = {c.op.offset, c.op.size, c.op.key};
    struct fi_msg_rma message = {c.iov, c.descriptors, c.count, c.peer, &target, 1, c.context, c.data};
    return (c.op.verb == WRITE ? fi_writemsg : fi_readmsg)(c.ep, &message, c.op.flags);
}

static ssize_t write_remote(struct call c) {
    uint64_t offset = c.op.offset, key = c.op.key;
    switch (c.op.form) {
    case PLAIN:
        return c.with_data ? fi_writedata(c.ep, c.bytes, c.length, c.descriptor, c.data, c.peer, offset, key,
                                          c.context)
                           : fi_write(c.ep, c.bytes, c.length, c.descriptor, c.peer, offset, key, c.context);
    case VECTOR:
        return fi_writev(c.ep, c.iov, c.descriptors, c.count, c.peer, offset, key, c.context);
    case INJECT:
        return c.with_data ? fi_inject_writedata(c.ep, c.bytes, c.length, c.data, c.peer, offset, key)
                           : fi_inject_write(c.ep, c.bytes, c.length, c.peer, offset, key);
    default:
        return rma_message(c);
    }
}

static ssize_t read_remote(struct call c) {
    switch (c.op.form) {
    case PLAIN:
        return fi_read(c.ep, c.bytes, c.length, c.descriptor, c.peer, c.op.offset, c.op.key, c.context);
    case VECTOR:
        return fi_readv(c.ep, c.iov, c.descriptors, c.count, c.peer, c.op.offset, c.op.key, c.context);
    default:
        return rma_message(c);
    }
}

// Under FI_MR_HMEM, this registers the pieces that are on a GPU. Returns false if there are none.
static bool declare(struct node *node, struct transfer *transfer, void **descriptors) {
    struct buffer *buffer = &transfer->buffer;
    bool has_any = false;
    if (!(node->info->domain_attr->mr_mode & FI_MR_HMEM) || transfer->op.is_undeclared)
        return false;
    for (size_t i = 0; i < buffer->count; i++) {
        if (!is_on_gpu(buffer->memories[i]))
            continue;
        if (!buffer->regions[i])
            OK(register_on_gpu(node, buffer->pieces[i], FI_SEND | FI_RECV, 0, &buffer->regions[i]));
        descriptors[i] = fi_mr_desc(buffer->regions[i]);
        has_any = true;
    }
    return has_any;
}

ssize_t submit(struct node *node, struct transfer *transfer) {
    struct op op = transfer->op;
    // The provider may not keep the caller's array, so it gets one that does not outlive this call.
    struct iovec iov[MAX_PIECES];
    memcpy(iov, transfer->buffer.pieces, sizeof iov);
    void *descriptors[MAX_PIECES] = {NULL};
    bool is_declared = declare(node, transfer, descriptors);
    struct call call = {.ep = node->ep,
                        .op = op,
                        .iov = iov,
                        .count = transfer->buffer.count,
                        .bytes = iov[0].iov_base,
                        .length = iov[0].iov_len,
                        .descriptor = descriptors[0],
                        .descriptors = is_declared ? descriptors : NULL,
                        .peer = op.verb == RECEIVE && op.any_source ? FI_ADDR_UNSPEC : op.peer,
                        .with_data = (op.flags & FI_REMOTE_CQ_DATA) != 0,
                        .data = remote_data(op),
                        .context = transfer};
    switch (op.verb) {
    case SEND:
        return op.untagged ? send_untagged(call) : send_tagged(call);
    case RECEIVE:
        call.op.tag ^= op.ignore;
        call.op.flags &= ~FI_REMOTE_CQ_DATA;
        return op.untagged ? receive_untagged(call) : receive_tagged(call);
    case WRITE:
        return write_remote(call);
    default:
        return read_remote(call);
    }
}
