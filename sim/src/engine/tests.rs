//! Cases that the seeded trials do not reach.

use std::sync::Arc;
use std::time::Duration;

use rsfab::api::{
    Access, Buffer, CompletionInfo, CompletionQueue, Destination, Direction, Filter, Flags, Flush,
    NO_ADDRESS, Readers, Receive, RegionOptions, RemoteAddress, Request, Side,
};
use rsfab::simulation::{BulkFrame, BulkThresholds, EndpointConfig, Frame, Redirect};

use super::cluster::Cluster;
use super::memory::Arena;
use super::network::WireFrame;
use super::plan::{Pace, Plan};
use super::transport::name_of;

#[test]
fn a_shared_multi_receive_is_released_though_a_member_closed_with_its_cts_unsent() {
    const CLOSING: usize = 0;
    const STAYING: usize = 1;
    const SENDER: usize = 2;
    let mut cluster = Cluster::<true>::new(Plan { ranks: 3, ..Plan::new(0, Pace::Free) });
    let mut arena = Arena::default();
    let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
    cluster.start_process();
    let shared = cluster.engines[0].open_shared_receives();
    let addresses = cluster.engines[0].open_address_vector(Default::default());
    let sender = cluster.engines[0].insert_address(addresses, name_of(SENDER));
    for rank in [CLOSING, STAYING] {
        cluster.open_endpoint(EndpointConfig::default());
        let mut endpoint = cluster.endpoint(rank);
        endpoint.bind_address_vector(addresses, None).unwrap();
        endpoint.bind_shared_receives(0, shared).unwrap();
        endpoint.bind_queue(0, Side::Receive, queue.clone()).unwrap();
    }
    let filter = Filter { from: NO_ADDRESS, tag: 0, ignore: 0, context_index: 0 };
    let receive = Receive::new(arena.plain(1000).lend(), 7, Flags::MESSAGE | Flags::MULTI_RECEIVE);
    cluster.engines[0].shared_receives(shared).receive(filter, receive).unwrap();

    // The sender reads nothing, so these fill the path to it.
    for _ in 0..20_000 {
        let completion = CompletionInfo { context: 0, flags: Flags::MESSAGE | Flags::SEND };
        let request = Request::message(completion, 0, Buffer::EMPTY);
        cluster.endpoint(CLOSING).transmit(sender, request, Redirect::default()).unwrap();
    }
    for _ in 0..40 {
        cluster.advance();
        cluster.engines[0].progress();
    }
    let rts = WireFrame { kind: 2, words: vec![0, 0, 100, 0], payload: Vec::new() };
    cluster.network.borrow_mut().pipe(SENDER, CLOSING).forge(rts);
    cluster.engines[0].progress();
    assert_eq!(
        cluster.snapshots()[CLOSING].receives.total,
        2,
        "the RTS should have taken a part of the buffer"
    );

    cluster.endpoint(CLOSING).begin_close();
    cluster.engines[0].shared_receives(shared).cancel(7).unwrap();
    let cancelled = queue.read_failure().expect("the receive is cancelled");
    assert!(cancelled.completion.flags.contains(Flags::MULTI_RECEIVE), "the buffer is never released");
}

/// Each try costs a message its retries, so on a fabric that carries only datagrams they must become rare.
#[test]
fn rdma_that_always_fails_is_tried_ever_less_often() {
    const LEN: usize = 50_000;
    const TICK: Duration = Duration::from_millis(50);
    let mut cluster = Cluster::<true>::new(Plan {
        ranks: 2,
        tick: TICK,
        favours_rma: true,
        lost_acknowledgement_percent: 100,
        bulk_fault_percent: 0,
        renewal_percent: 0,
        ..Plan::new(0, Pace::Free)
    });
    cluster.network.borrow_mut().link(0, 1).limits.bulk = Some(BulkThresholds { kept: 1, single_use: 1 });
    let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
    for rank in 0..2 {
        cluster.start_process();
        cluster.open_endpoint(EndpointConfig::default());
        let addresses = cluster.engine(rank).open_address_vector(Default::default());
        cluster.engine(rank).insert_address(addresses, name_of(1 - rank));
        cluster.endpoint(rank).bind_address_vector(addresses, None).unwrap();
    }
    cluster.endpoint(1).bind_queue(0, Side::Receive, queue.clone()).unwrap();
    let mut arena = Arena::default();
    let (sent, received) = (arena.plain(LEN), arena.plain(LEN));

    let mut messages = 0;
    while TICK * (cluster.now() as u32) < Duration::from_secs(300) {
        let filter = Filter { from: NO_ADDRESS, tag: 0, ignore: 0, context_index: 0 };
        let receive = Receive::new(received.lend(), 0, Flags::MESSAGE | Flags::RECEIVE | Flags::REPORT);
        cluster.endpoint(1).receive(filter, receive, Redirect::default()).unwrap();
        let completion = CompletionInfo { context: 0, flags: Flags::MESSAGE | Flags::SEND };
        cluster
            .endpoint(0)
            .transmit(0, Request::message(completion, 0, sent.lend()), Redirect::default())
            .unwrap();
        let mut has_come = false;
        while !has_come {
            assert!(cluster.now() < 100_000, "a message is stuck");
            cluster.advance();
            cluster.engines.iter_mut().for_each(|engine| _ = engine.progress());
            queue.read(1, |_, _| has_come = true);
        }
        messages += 1;
    }
    let arrivals = &cluster.network.borrow().arrivals;
    let failures =
        arrivals.iter().filter(|arrival| arrival.frame == Frame::Bulk(BulkFrame::Disconnect)).count();
    assert!(messages > 30 && (4..=12).contains(&failures), "{failures} of {messages} messages met a failure");
}

/// Refusing it would starve the flush for as long as other peers' operations keep completing.
#[test]
fn a_flush_begins_while_a_completion_is_untaken_and_ends_behind_it() {
    const PUT: u64 = 1;
    const FLUSH: u64 = 2;
    let mut cluster = Cluster::<true>::new(Plan { ranks: 2, ..Plan::new(0, Pace::Free) });
    for _ in 0..2 {
        cluster.start_process();
        cluster.open_endpoint(EndpointConfig {
            active_signal: Some(Arc::default()),
            remote_access: Access::all(),
            ..Default::default()
        });
    }
    let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
    cluster.endpoint(0).bind_queue(0, Side::Transmit, queue.clone()).unwrap();
    let mut arena = Arena::default();
    let memory = arena.plain(8).lend();
    let options =
        RegionOptions { memory, base: 0, access: Access::all(), auth_key: None, keeps_its_pages: true };
    cluster.engine(1).register(0, options).unwrap();
    let settle = |cluster: &mut Cluster<true>| {
        for _ in 0..200 {
            cluster.advance();
            cluster.engines.iter_mut().for_each(|engine| _ = engine.progress());
        }
    };

    let to = Destination::new(name_of(1));
    let completion = CompletionInfo { context: PUT, flags: Flags::WRITE | Flags::RMA | Flags::REPORT };
    let put = Request::rma(
        completion,
        Direction::Write,
        RemoteAddress { key: 0, address: 0 },
        arena.plain(8).lend(),
    );
    cluster.endpoint(0).transfer(&to, put).unwrap();
    settle(&mut cluster);
    assert_eq!(queue.waiting(), 1);
    assert_eq!(cluster.endpoint(0).flush(&to, Some(FLUSH)), Flush::Begun);
    settle(&mut cluster);

    let mut contexts = Vec::new();
    queue.read(3, |_, completion| contexts.push(completion.context));
    assert_eq!(contexts, [PUT, FLUSH]);
    assert_eq!(cluster.endpoint(0).flush(&to, None), Flush::Done);
}
