// Lists, opens and describes the adapters of the host that the caller is on.
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "library.h"

struct device {
    struct ibv_device verbs;
    struct adapter *adapter;
};

struct device_list {
    struct ibv_device *pointers[STANDIN_ADAPTERS + 1];
    struct device devices[STANDIN_ADAPTERS];
};

struct answer call_fabric(struct ibv_context *verbs, struct call call) {
    if (context_of(verbs)->own_pid != getpid())
        return (struct answer){.error = complain(EACCES, "a child has used its parent's device")};
    pthread_mutex_lock(&verbs->mutex);
    struct answer answer = make_call(verbs->cmd_fd, call);
    pthread_mutex_unlock(&verbs->mutex);
    return answer;
}

void log_call(const struct context *context, enum standin_verb verb, size_t bytes) {
    // The ranks of a benchmark would wait for each other's cache lines.
    size_t place = world->is_modelled ? LOG_LENGTH : world->call_count++;
    if (place >= LOG_LENGTH)
        return;
    struct standin_call *call = &world->calls[place];
    call->rank = context->rank;
    call->adapter = context->adapter->index;
    call->bytes = bytes;
    call->verb = verb;
}

struct ibv_device **ibv_get_device_list(int *num_devices) {
    if (!enter_world())
        return failure(ENOSYS);
    struct device_list *list = calloc(1, sizeof *list);
    if (!list)
        return NULL;
    int host = own_host(), count = host < 0 || getenv(HIDING_VARIABLE) ? 0 : world->adapter_counts[host];
    for (int index = 0; index < count; index++) {
        struct adapter *adapter = list->devices[index].adapter = &world->adapters[host][index];
        struct ibv_device *device = list->pointers[index] = &list->devices[index].verbs;
        device->node_type = adapter->profile.is_foreign ? IBV_NODE_UNSPECIFIED : IBV_NODE_CA;
        device->transport_type = adapter->profile.is_foreign ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
        memcpy(device->name, adapter->name, sizeof adapter->name);
        snprintf(device->dev_name, sizeof device->dev_name, "uverbs%d", index);
        snprintf(device->ibdev_path, sizeof device->ibdev_path, SYSFS_FORMAT, host, adapter->name);
    }
    if (num_devices)
        *num_devices = count;
    return list->pointers;
}

void ibv_free_device_list(struct ibv_device **list) {
    explicit_bzero(list, sizeof(struct device_list));
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device) {
    return device->name;
}

static int check_port(const struct context *context, uint32_t port) {
    if (port != PORT)
        return complain(EINVAL, "%s has no port %u", context->adapter->name, port);
    return context->is_dead ? EIO : 0;
}

static int query_port(struct ibv_context *verbs, uint8_t port, struct ibv_port_attr *attributes,
                      size_t size) {
    enum { WIDTH_4X = 2, SPEED_EDR = 32, SPEED_HDR = 64, DISABLED = 3, LINK_UP = 5 };
    int error = check_port(context_of(verbs), port);
    if (error)
        return error;
    const struct adapter *adapter = context_of(verbs)->adapter;
    const struct profile *profile = &adapter->profile;
    bool is_down = adapter->conditions[STANDIN_PORT_DOWN];
    uint8_t link_layer = profile->is_ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    struct ibv_port_attr all = {.state = is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
                                .max_mtu = IBV_MTU_4096,
                                .active_mtu = __builtin_ctz(profile->mtu / 128),
                                .gid_tbl_len = GIDS,
                                .max_msg_sz = MAX_MESSAGE,
                                .pkey_tbl_len = profile->pkey_count,
                                .lid = adapter->lid,
                                .active_width = WIDTH_4X,
                                .active_speed = profile->gigabits > 100 ? SPEED_HDR : SPEED_EDR,
                                .phys_state = is_down ? DISABLED : LINK_UP,
                                .link_layer = profile->is_foreign ? IBV_LINK_LAYER_UNSPECIFIED : link_layer,
                                .flags =
                                    profile->is_ethernet || adapter->needs_grh ? IBV_QPF_GRH_REQUIRED : 0};
    memset(attributes, 0, size);
    memcpy(attributes, &all, MIN(size, sizeof all));
    return 0;
}

// The exported function knows only the older fields.
int ibv_query_port(struct ibv_context *context, uint8_t port_num, struct _compat_ibv_port_attr *port_attr) {
    return query_port(context, port_num, (struct ibv_port_attr *)port_attr,
                      offsetof(struct ibv_port_attr, flags));
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    int connection = connect_to_fabric();
    if (connection < 0)
        return NULL;
    // Under Yama, an orphan would otherwise be out of the fabric's reach.
    prctl(PR_SET_PTRACER, world->fabric_pid);
    world->has_been_opened = true;
    struct context *context = allocate_shared(sizeof *context);
    const char *rank = getenv(RANK_VARIABLE);
    context->device = *device;
    context->adapter = ((struct device *)device)->adapter;
    context->rank = rank ? atoi(rank) : context->adapter->host;
    context->counts = &world->ranks[context->rank][context->adapter->index].counts;
    context->own_pid = getpid();
    context->verbs.sz = sizeof context->verbs;
    context->verbs.query_port = query_port;
    struct ibv_context *verbs = &context->verbs.context;
    *verbs = (struct ibv_context){.device = &context->device,
                                  .ops = {.poll_cq = poll_cq,
                                          .req_notify_cq = req_notify_cq,
                                          .post_send = post_send,
                                          .post_recv = post_recv,
                                          .post_srq_recv = post_srq_recv},
                                  .cmd_fd = connection,
                                  .num_comp_vectors = 1,
                                  .mutex = PTHREAD_MUTEX_INITIALIZER,
                                  .abi_compat = __VERBS_ABI_IS_EXTENDED};
    struct answer answer = call_fabric(verbs, (struct call){ADD_CONTEXT, .object = context});
    verbs->async_fd = answer.descriptor;
    if (answer.error) {
        ibv_close_device(verbs);
        return failure(answer.error);
    }
    ADD(context->counts->opens, 1);
    return verbs;
}

int ibv_close_device(struct ibv_context *context) {
    struct context *device = context_of(context);
    REFUSE_DESTROYED(device, -1);
    if (device->users > 0)
        complain(0, "ibv_close_device: %d of its objects have not been destroyed", device->users);
    if (device->debt.events > 0)
        complain(0, "ibv_close_device: an event has not been acknowledged");
    if (call_fabric(context, (struct call){.kind = REMOVE_CONTEXT}).error)
        return -1;
    device->is_destroyed = true;
    close(context->cmd_fd);
    close(context->async_fd);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr) {
    const struct adapter *adapter = context_of(context)->adapter;
    const struct profile *profile = &adapter->profile;
    if (context_of(context)->is_dead)
        return EIO;
    *device_attr = (struct ibv_device_attr){.fw_ver = "stand-in",
                                            .node_guid = adapter->gids[0].gid.global.interface_id,
                                            .sys_image_guid = adapter->gids[0].gid.global.interface_id,
                                            .max_mr_size = UINT64_MAX,
                                            .page_size_cap = getpagesize(),
                                            .vendor_id = profile->vendor,
                                            .vendor_part_id = profile->part,
                                            .max_qp = QP_NUMBERS,
                                            .max_qp_wr = MAX_DEPTH,
                                            .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN,
                                            .max_sge = MAX_PIECES,
                                            .max_sge_rd = MAX_PIECES,
                                            .max_cq = 2 * QP_NUMBERS,
                                            .max_cqe = MAX_CQ_DEPTH,
                                            .max_mr = MAX_MRS,
                                            .max_pd = QP_NUMBERS,
                                            .max_qp_rd_atom = MAX_READS,
                                            .max_res_rd_atom = MAX_READS * QP_NUMBERS,
                                            .max_qp_init_rd_atom = MAX_READS,
                                            .max_ah = INT32_MAX,
                                            .max_srq = profile->has_srq ? QP_NUMBERS : 0,
                                            .max_srq_wr = profile->has_srq ? MAX_DEPTH : 0,
                                            .max_srq_sge = profile->has_srq ? MAX_PIECES : 0,
                                            .max_pkeys = profile->pkey_count,
                                            .phys_port_cnt = 1};
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey) {
    const struct adapter *adapter = context_of(context)->adapter;
    int error = check_port(context_of(context), port_num);
    if (error || index < 0 || index >= adapter->profile.pkey_count) {
        errno = error ? error : ENOENT;
        return -1;
    }
    *pkey = htobe16(adapter->pkeys[index]);
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries,
                             uint32_t flags, size_t entry_size) {
    if (flags || entry_size != sizeof *entries)
        return -complain(EINVAL, "ibv_query_gid_table: the flags or the size of an entry are wrong");
    if (context_of(context)->is_dead)
        return -EIO;
    size_t count = 0;
    for (uint32_t index = 0; index < GIDS; index++) {
        struct gid_entry entry = context_of(context)->adapter->gids[index];
        if (entry.is_valid && count == max_entries)
            return -EINVAL;
        if (entry.is_valid)
            entries[count++] = (struct ibv_gid_entry){entry.gid, index, PORT, entry.type, 0};
    }
    return (ssize_t)count;
}
