// The limits of work queues and completion queues, and what wakes a sleeper.
#include <fcntl.h>

#include "rig.h"

RULE(only_a_polled_completion_frees_send_slots) {
    OPEN_RC();
    for (int i = 1; i <= DEPTH; i++) {
        struct ibv_send_wr *wr = request(&a, IBV_WR_RDMA_WRITE, 8);
        wr->send_flags = i == DEPTH - 1 ? IBV_SEND_SIGNALED : 0;
        OK(post(&a, wr));
    }
    let_fabric_run();
    CHECK_EQ(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)), ENOMEM);
    COMPLAINED("send queue is full");
    OK(await_completion(&a).status);
    for (int i = 1; i <= DEPTH; i++)
        CHECK_EQ(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)), i < DEPTH ? 0 : ENOMEM);
    COMPLAINED("send queue is full");
}

RULE(a_receive_queue_has_its_depth) {
    OPEN_RC(.has_srq = true);
    for (int i = 0; i <= DEPTH; i++)
        CHECK_EQ(post_receive(&b, 8), i < DEPTH ? 0 : ENOMEM);
    COMPLAINED("receive queue is full");
    OK(run(&a, request(&a, IBV_WR_SEND, 8)));
    OK(await_completion(&b).status);
    OK(post_receive(&b, 8));
}

RULE(an_overrun_breaks_the_completion_queue) {
    OPEN_RC(.cq_depth = 2);
    for (int i = 0; i < 3; i++)
        OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    CHECK_EQ(await_event(&a), IBV_EVENT_CQ_ERR);
    CHECK_EQ(await_event(&a), IBV_EVENT_QP_FATAL);
    COMPLAINED("has overrun");
    CHECK_EQ(state_of(&a), IBV_QPS_ERR);
}

static struct ibv_send_wr *in_two_pieces(uint32_t length, unsigned flags) {
    struct ibv_send_wr *wr = request(&a, IBV_WR_SEND, 3);
    wr->sg_list[1] = (struct ibv_sge){(uintptr_t)a.bytes + 1000, length - 3, a.mr->lkey};
    wr->num_sge = 2;
    wr->send_flags |= flags;
    return wr;
}

RULE(a_request_keeps_to_the_capacities) {
    OPEN_RC(.max_inline = 32);
    CHECK_EQ(post(&a, in_two_pieces(33, IBV_SEND_INLINE)), EINVAL);
    COMPLAINED("cannot be inline");
    struct ibv_send_wr *wr = in_two_pieces(8, 0);
    wr->num_sge = 3;
    CHECK_EQ(post(&a, wr), EINVAL);
    COMPLAINED("max_send_sge");
}

RULE(only_inline_data_is_read_during_the_post) {
    OPEN_RC(.max_inline = 32);
    for (unsigned is_inline = 0; is_inline < 2; is_inline++) {
        memcpy(a.bytes, "abc", 4);
        memcpy(a.bytes + 1000, "def", 4);
        OK(post_receive(&b, 32));
        standin_set(DEVICE(0), STANDIN_PAUSED, true);
        OK(post(&a, in_two_pieces(7, is_inline ? IBV_SEND_INLINE : 0)));
        a.bytes[0] = a.bytes[1000] = '!';
        standin_set(DEVICE(0), STANDIN_PAUSED, false);
        CHECK_EQ(await_completion(&b).byte_len, 7);
        OK(strcmp((char *)b.bytes, is_inline ? "abcdef" : "!bc!ef"));
    }
}

RULE(only_a_completion_after_arming_wakes_the_channel) {
    OPEN_UD();
    OK(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK));
    for (int i = 0; i < 3; i++)
        OK(post_receive(&b, 100));
    OK(run(&a, request(&a, IBV_WR_SEND, 8)));
    OK(ibv_req_notify_cq(b.cq, false));
    let_fabric_run();
    CHECK(!is_readable(b.channel->fd, 0));
    OK(post(&a, request(&a, IBV_WR_SEND, 8)));
    CHECK(is_readable(b.channel->fd, 30000));
    struct ibv_cq *cq;
    OK(ibv_get_cq_event(b.channel, &cq, &(void *){NULL}));
    CHECK(cq == b.cq);
    ibv_ack_cq_events(cq, 1);
    OK(post(&a, request(&a, IBV_WR_SEND, 8)));
    let_fabric_run();
    CHECK(!is_readable(b.channel->fd, 0));
    CHECK(ibv_get_cq_event(b.channel, &cq, &(void *){NULL}) == -1 && errno == EAGAIN);
}

RULE(calls_are_counted_and_logged) {
    standin_set_rank(5);
    OPEN_RC(.max_inline = 32, .timeout = 14, .retry_count = 6);
    struct ibv_mr *mr = ibv_reg_mr(a.pd, a.bytes, 100, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING);
    OK(post_receive(&b, 32));
    OK(run(&a, in_two_pieces(7, IBV_SEND_INLINE)));
    OK(run(&a, request(&a, IBV_WR_RDMA_READ, 300)) | run(&a, request(&a, IBV_WR_RDMA_WRITE, 200)));
    OK(ibv_dereg_mr(mr) | ibv_destroy_qp(a.qp));

    struct standin_counts counts = standin_counts(5, 0);
    CHECK(counts.registrations == 2 && counts.deregistrations == 1);
    CHECK(counts.remote_read.all == 2 && counts.remote_read.relaxed == 1 && counts.remote_write.relaxed == 0);
    CHECK(counts.rc_sends == 1 && counts.rc_inline_sends == 1 && counts.ud_sends == 0);
    CHECK(counts.read_bytes == 300 && counts.written_bytes == 200);
    CHECK(counts.total_rc_qps == 1 && counts.live_rc_qps == 0 && standin_counts(5, 1).live_rc_qps == 1);
    CHECK(counts.timeout == 14 && counts.retry_count == 6);
    const enum standin_verb verbs[] = {STANDIN_REGISTER, STANDIN_REGISTER, STANDIN_REGISTER,  STANDIN_RC_SEND,
                                       STANDIN_READ,     STANDIN_WRITE,    STANDIN_DEREGISTER};
    CHECK_EQ(standin_call_count(), COUNT(verbs));
    for (size_t i = 0; i < COUNT(verbs); i++) {
        const struct standin_call *call = &standin_calls()[i];
        CHECK(call->verb == verbs[i] && call->rank == 5 && call->adapter == (i == 1));
    }
}
