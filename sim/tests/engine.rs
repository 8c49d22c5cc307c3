//! The whole engine against its model. `SIM_SEEDS=7` or `SIM_SEEDS=0..5000` chooses other seeds than the usual.

use std::alloc::System;
use std::ops::Range;

use rsfab_sim::engine::hostile::{self, Flood};
use rsfab_sim::engine::{self, coverage};
use rsfab_sim::seeds;

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, hostile::HEAP_LIMIT);

/// Each thing in the lists below must be reached by so many of the usual seeds.
const LEAST_SEEDS: usize = 3;

#[rustfmt::skip]
const FRAMES: &[&str] = &[
    "Eager", "EagerFirst", "Rts", "Cts", "Data", "Write", "Read", "Atomic", "Collective", "Active", "Continuation",
    "Abort", "Ack", "Nak", "Throttle::Off", "Throttle::Long", "Throttle::All", "Throttle::Stop", "Bulk::Connect",
    "Bulk::Unavailable", "Bulk::Disconnect", "Bulk::Cts", "Bulk::Rma", "Bulk::Chunk", "Bulk::Decline",
    "Bulk::ChunkDone", "Bulk::GiveUp", "Bulk::RegionKey", "Bulk::RevokeKey", "Bulk::Done", "Bulk::Cts for the rest",
    "Bulk::Drained", "Rts with keys", "Rts whose keys follow", "ActiveFirst",
];

#[rustfmt::skip]
const FAST_PATHS: &[&str] = &["a send by the fast path", "a receive by the fast path", "an atomic by the fast path"];

#[rustfmt::skip]
const CALLS: &[&str] = &[
    "an expected message", "an unexpected message", "a match far down the unexpected queue", "a truncation",
    "a multi-receive", "a claim", "a discard", "a peek that finds nothing", "a cancel", "match complete",
    "delivery complete", "a fence that has to wait", "remote CQ data", "an inject that must be tried again",
    "a collective that succeeds", "an active message in place", "an active message that has waited",
    "an active message that is refused", "a flush that has waited", "a sleeper that may send again",
    "a message behind a fence", "a transfer that is withdrawn", "overlapping operations in order",
];

#[rustfmt::skip]
const FAULTS: &[&str] = &[
    "a full path", "a frame in pieces", "a paused poll", "a shared transport", "a failed first contact", "a violation",
    "a death", "a close in mid-flight", "a context that is closed", "an inject that is delivered through a close",
    "a matched receive that is withdrawn", "a matched receive that fails", "a receive from a failed peer",
    "a collective that fails", "a peer that is down", "a bad key", "a forbidden access",
    "a region that is closed in mid-flight", "no bulk connection", "a failed bulk connect", "a failed registration",
    "work that cannot be posted", "a lost acknowledgement", "bulk work on withdrawn memory", "a bounced read",
    "a renewal", "an eviction", "a change of path", "a connection that opens later",
    "a write that outlives its queue pair", "a write over one that has landed", "an atomic over a write that has landed",
];

#[rustfmt::skip]
const CONNECTION_FRAMES: &[&str] = &[
    "Connection::Request", "Connection::Accept", "Connection::Reject", "Connection::Ready", "Connection::Shutdown",
    "Connection::Pause", "Connection::Resume",
];

#[rustfmt::skip]
const CONNECTIONS: &[&str] = &[
    "Eager", "EagerFirst", "Rts", "Rts with keys", "Abort", "Nak", "Bulk::Rma", "Bulk::Done", "Bulk::GiveUp",
    "Bulk::RegionKey", "Throttle::All", "Throttle::Stop", "a rejection", "a request without an answer",
    "a handshake that fails", "a shutdown", "a shutdown in the handshake", "a connection that is closed",
    "a close in the handshake", "a context that is reused", "a message", "a shared receive", "remote CQ data",
    "a receive by the fast path", "a send that must be tried again", "an operation that fails",
    "a promise that is kept through a shutdown or a close", "a session that is released", "a second session",
    "a violation", "a death", "a close in mid-flight",
];

/// Runs the seeds. If those are the usual ones, it checks that they reach all that is `wanted`.
fn run_seeds(test: &str, usual: Range<u64>, wanted: &[&[&str]], run: fn(u64)) {
    let chosen = seeds::chosen();
    let reached = seeds::run_all(&format!("engine {test}"), chosen.clone().unwrap_or(usual), |seed| {
        coverage::take();
        run(seed);
        Ok(coverage::take())
    });
    if chosen.is_none() {
        let is_rare = |what: &&str| reached.iter().filter(|set| set.contains(what)).count() < LEAST_SEEDS;
        let rare: Vec<&str> = wanted.concat().into_iter().filter(is_rare).collect();
        assert!(rare.is_empty(), "the seeds seldom reach these: {rare:?}");
    }
}

#[test]
fn every_seed_agrees_with_the_model() {
    run_seeds("every_seed", 0..500, &[FRAMES, FAST_PATHS, CALLS, FAULTS], |seed| _ = engine::run(seed));
}

#[test]
fn connections_keep_their_promises() {
    run_seeds("connections", 0..300, &[CONNECTION_FRAMES, CONNECTIONS], |seed| {
        _ = engine::run_connections(seed)
    });
}

#[test]
fn the_general_path_agrees_with_the_fast_one() {
    run_seeds("the_general_path", 0..150, &[FRAMES, FAST_PATHS, CALLS], engine::compare_paths);
}

#[test]
fn hostile_frames_do_no_harm() {
    run_seeds("hostile_frames", 0..800, &[FRAMES, CONNECTION_FRAMES, &["a violation"]], |seed| {
        let mut script = [0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        hostile::run(&script);
    });
}

#[test]
fn a_flood_of_bulk_steps_is_cut_off() {
    // These are the limits that docs/protocol.md gives. An end before them would mean that the frames are malformed.
    let floods = [
        (Flood::BulkWrites, 256),
        (Flood::Chunks, 128),
        (Flood::RegionKeys, 1 << 16),
        (Flood::BulkWritesGivenUp, 1 << 18),
        (Flood::Connects, 1 << 18),
    ];
    for (flood, limit) in floods {
        let rounds = flood.run(300_000);
        assert!(
            rounds.is_some_and(|rounds| rounds >= limit),
            "{flood:?} was cut off after {rounds:?} rounds"
        );
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..16 {
        assert!(
            engine::run_connections(seed) == engine::run_connections(seed),
            "seed {seed} does not replay"
        );
        assert!(engine::run(seed) == engine::run(seed), "seed {seed} does not replay");
    }
}
