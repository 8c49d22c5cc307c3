// The states of queue pairs, and what may be destroyed when.
#include <pthread.h>

#include "rig.h"

RULE(a_transition_needs_exactly_its_mask) {
    a = open_end(0, (struct options){.type = IBV_QPT_UD});
    struct ibv_qp_attr attributes = {.port_num = 1};
    int required = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    const int wrong[] = {required & ~IBV_QP_QKEY, required | IBV_QP_ACCESS_FLAGS};
    for (size_t i = 0; i < COUNT(wrong); i++) {
        CHECK_EQ(move_to(a.qp, IBV_QPS_INIT, attributes, wrong[i]), EINVAL);
        COMPLAINED("from RESET to INIT");
    }
    CHECK_EQ(move_to(a.qp, IBV_QPS_RTR, attributes, 0), EINVAL);
    COMPLAINED("from RESET to RTR");
    CHECK_EQ(move_to(a.qp, IBV_QPS_INIT, (struct ibv_qp_attr){.port_num = 1, .pkey_index = 16}, required),
             EINVAL);
    COMPLAINED("pkey_index is out of range");
    OK(move_to(a.qp, IBV_QPS_INIT, attributes, required));
}

RULE(work_waits_for_the_right_state) {
    a = open_end(0, (struct options){.type = IBV_QPT_RC});
    CHECK_EQ(post_receive(&a, 8), EINVAL);
    COMPLAINED("RESET");
    OK(initialise(&a));
    OK(post_receive(&a, 8));
    CHECK_EQ(post(&a, request(&a, IBV_WR_SEND, 8)), EINVAL);
    COMPLAINED("not ready to send");
}

RULE(the_error_state_flushes_all_work) {
    OPEN_RC();
    OK(post_receive(&a, 8));
    OK(move_to(a.qp, IBV_QPS_ERR, (struct ibv_qp_attr){0}, 0));
    struct ibv_wc wc = await_completion(&a);
    CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == 8 && wc.qp_num == a.qp->qp_num);
    CHECK(wc.opcode != IBV_WC_RECV);
    struct ibv_send_wr *unsignalled = request(&a, IBV_WR_SEND, 8);
    unsignalled->send_flags = 0;
    CHECK_EQ(run(&a, unsignalled), IBV_WC_WR_FLUSH_ERR);
    OK(post_receive(&a, 8));
    CHECK_EQ(await_completion(&a).status, IBV_WC_WR_FLUSH_ERR);
}

RULE(what_is_in_use_cannot_be_destroyed) {
    OPEN_RC(.has_srq = true);
    CHECK_EQ(ibv_destroy_srq(a.srq), EBUSY);
    COMPLAINED("ibv_destroy_srq");
    CHECK_EQ(ibv_destroy_cq(a.cq), EBUSY);
    COMPLAINED("ibv_destroy_cq");
    CHECK_EQ(ibv_destroy_comp_channel(a.channel), EBUSY);
    COMPLAINED("ibv_destroy_comp_channel");
    OK(ibv_destroy_qp(a.qp) | ibv_destroy_srq(a.srq) | ibv_destroy_cq(a.cq));
    CHECK_EQ(ibv_dealloc_pd(a.pd), EBUSY);
    COMPLAINED("ibv_dealloc_pd");
    OK(ibv_destroy_comp_channel(a.channel) | ibv_dereg_mr(a.mr) | ibv_dealloc_pd(a.pd));
    CHECK_EQ(ibv_destroy_qp(a.qp), EINVAL);
    COMPLAINED("has been destroyed");
    OK(ibv_close_device(a.context));
    CHECK(!standin_take_complaint());
    OK(ibv_close_device(b.context));
    COMPLAINED("have not been destroyed");
}

RULE(a_handle_is_in_use_until_a_completion_is_polled) {
    OPEN_UD();
    OK(run(&b, request(&b, IBV_WR_SEND, 8)));
    OK(ibv_destroy_ah(b.ah));
    CHECK(!standin_take_complaint());
    CHECK_EQ(post(&b, request(&b, IBV_WR_SEND, 8)), EINVAL);
    COMPLAINED("address handle");
    OK(post(&a, request(&a, IBV_WR_SEND, 8)));
    let_fabric_run();
    OK(ibv_destroy_ah(a.ah));
    COMPLAINED("ibv_destroy_ah");
}

RULE(a_region_is_in_use_while_a_request_names_it) {
    OPEN_RC();
    standin_set(DEVICE(0), STANDIN_PAUSED, true);
    OK(post(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    OK(ibv_dereg_mr(a.mr));
    COMPLAINED("ibv_dereg_mr");
    standin_set(DEVICE(0), STANDIN_PAUSED, false);
    CHECK_EQ(await_completion(&a).status, IBV_WC_LOC_PROT_ERR);
    COMPLAINED("has been deregistered");
    OK(post_receive(&b, 8));
    OK(ibv_dereg_mr(b.mr));
    COMPLAINED("ibv_dereg_mr");
}

static struct ibv_async_event take_event(void) {
    struct ibv_async_event event;
    standin_raise(DEVICE(0), IBV_EVENT_PATH_MIG, IBV_QPT_RC);
    OK(ibv_get_async_event(a.context, &event));
    CHECK(event.element.qp == a.qp);
    return event;
}

RULE(an_event_must_be_acknowledged) {
    OPEN_RC();
    OK(ibv_req_notify_cq(a.cq, false));
    OK(run(&a, request(&a, IBV_WR_RDMA_WRITE, 8)));
    OK(ibv_get_cq_event(a.channel, &(struct ibv_cq *){NULL}, &(void *){NULL}));
    take_event();
    ibv_destroy_qp(a.qp);
    COMPLAINED("ibv_destroy_qp would wait for ever");
    ibv_destroy_cq(a.cq);
    COMPLAINED("ibv_destroy_cq would wait for ever");
}

static void *destroy_qp(void *qp) {
    OK(ibv_destroy_qp(qp));
    return NULL;
}

RULE(destruction_waits_for_another_threads_acknowledgement) {
    OPEN_RC();
    struct ibv_async_event event = take_event();
    pthread_t thread;
    OK(pthread_create(&thread, NULL, destroy_qp, a.qp));
    usleep(20000);
    CHECK_EQ(pthread_tryjoin_np(thread, NULL), EBUSY);
    ibv_ack_async_event(&event);
    OK(pthread_join(thread, NULL));
}

RULE(a_destroyed_queue_pair_loses_its_completions_and_events) {
    OPEN_RC(.has_srq = true);
    struct end a2 = a, b2 = b;
    CHECK((a2.qp = create_qp(&a)) && (b2.qp = create_qp(&b)));
    connect_to(&a2, &b2);
    connect_to(&b2, &a2);
    for (int i = 0; i < DEPTH; i++) {
        OK(post_receive(&b, 100 + i));
        OK(run(i % 2 ? &a : &a2, request(&a, IBV_WR_SEND, 8)));
    }
    OK(move_to(b2.qp, IBV_QPS_ERR, (struct ibv_qp_attr){0}, 0));
    CHECK(is_readable(b.context->async_fd, 0));
    OK(ibv_destroy_qp(b2.qp));
    CHECK(!is_readable(b.context->async_fd, 0));
    for (int i = 1; i < DEPTH; i += 2) {
        struct ibv_wc wc = await_completion(&b);
        CHECK(wc.wr_id == 100U + i && wc.qp_num == b.qp->qp_num);
    }
    CHECK(has_no_completion(&b));
}
