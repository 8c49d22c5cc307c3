//! Cases that the seeded trials do not reach.

use std::sync::Arc;

use rsfab::api::{
    Buffer, CompletionInfo, CompletionQueue, Filter, Flags, NO_ADDRESS, Readers, Receive, Request, Side,
};
use rsfab::simulation::{EndpointConfig, Redirect};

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
    let addresses = cluster.engines[0].open_address_vector(0);
    let sender = cluster.engines[0].insert_address(addresses, name_of(SENDER));
    for rank in [CLOSING, STAYING] {
        cluster.open_endpoint(EndpointConfig::default());
        let mut endpoint = cluster.endpoint(rank);
        endpoint.bind_address_vector(addresses, None).unwrap();
        endpoint.bind_shared_receives(shared).unwrap();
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
