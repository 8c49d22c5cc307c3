//! What a stream gets out of networks that are long, disorderly, noisy or crowded. The time is virtual, so these figures
//! are the same on any machine.

use rsfab::simulation::datagram::{MICROSECOND, MILLISECOND, Time};

use crate::SECOND;
use crate::stream::run;
use crate::world::Conditions;

/// Returns hosts on one switch, and the MB/s that a link of theirs can carry.
fn switch(hosts: usize, gigabits: u64, round_trip: Time) -> (Conditions, f64) {
    let mut conditions = Conditions::of_cluster(hosts, 1);
    conditions.topology.hosts_per_leaf = hosts;
    conditions.topology.gigabits = gigabits;
    conditions.topology.hop_delay = round_trip / 4;
    conditions.setup.megabits = Some(1000 * gigabits as u32);
    (conditions, gigabits as f64 * 125.0 * 1428.0 / 1538.0)
}

#[test]
fn late_datagrams_are_not_taken_for_lost() {
    let (mut conditions, capacity) = switch(2, 2, 2 * MILLISECOND);
    conditions.faults.reordering = 0.01;
    conditions.faults.lateness = 400 * MICROSECOND;
    let outcome = run(conditions, SECOND);
    assert!(outcome.goodput() > 0.9 * capacity && outcome.resent < 0.001, "{outcome:?}");
}

#[test]
fn a_long_link_is_filled_despite_a_small_receive_buffer() {
    // The send buffer covers the first link, so the way is cut into four.
    let (mut conditions, capacity) = switch(2, 1, 10 * MILLISECOND);
    conditions.topology.hosts_per_leaf = 1;
    let outcome = run(conditions, 2 * SECOND);
    assert!(outcome.goodput() > 0.9 * capacity, "{outcome:?}");
}

#[test]
fn distance_and_interrupts_are_not_taken_for_queues() {
    let paths = [(8, 0), (8, 10), (24, 10), (40, 20), (40, 50), (100, 20), (300, 100)];
    for (senders, (round_trip, interval)) in
        [1, 2, 3, 8].into_iter().flat_map(|senders| paths.map(|path| (senders, path)))
    {
        let (mut conditions, capacity) = switch(1 + senders, 10, round_trip * MICROSECOND);
        conditions.setup.buffer = 8 << 20;
        conditions.topology.queue = if interval % 20 == 0 { 256 << 10 } else { 4 << 20 };
        conditions.faults.interrupt_interval = interval * MICROSECOND;
        let outcome = run(conditions, 200 * MILLISECOND);
        assert!(
            outcome.goodput() > 0.8 * capacity && outcome.least() > 0.4 * capacity / senders as f64,
            "{senders} {round_trip} {interval}: {outcome:?}"
        );
    }
}

#[test]
fn an_incast_is_shared_fairly_with_few_drops() {
    for (senders, marks_above) in [(4, None), (16, None), (64, None), (200, None), (16, Some(32 << 10))] {
        let (mut conditions, capacity) = switch(1 + senders, 10, 8 * MICROSECOND);
        conditions.setup.buffer = 8 << 20;
        conditions.topology.marks_above = marks_above;
        let outcome = run(conditions, 200 * MILLISECOND);
        let is_fair = outcome.least() > 0.5 * capacity / senders as f64;
        assert!(
            outcome.goodput() > 0.9 * capacity && is_fair && outcome.dropped < 0.005,
            "{senders}: {outcome:?}"
        );
    }
}

#[test]
fn marks_alone_prevent_drops() {
    let (mut conditions, capacity) = switch(9, 10, 8 * MICROSECOND);
    conditions.setup.buffer = 8 << 20;
    conditions.setup.megabits = None;
    assert!(run(conditions.clone(), 100 * MILLISECOND).dropped > 0.0);
    conditions.topology.marks_above = Some(32 << 10);
    let outcome = run(conditions, 100 * MILLISECOND);
    assert!(outcome.goodput() > 0.9 * capacity && outcome.dropped == 0.0, "{outcome:?}");
}
