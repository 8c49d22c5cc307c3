//! For each [`Site`], a model that fails without that ordering, and how.
#![allow(non_snake_case)]

use std::process::{self, Command};
use std::{env, panic};

use crate::sys::sync::{Site, WEAKENED};

use super::{completion_ring, doorbell, gate, lock, shm_ring, signal};

const IS_CHILD: &str = "RSFAB_WEAKENED_MODEL";
const RACE: &str = "Causality violation";

/// The model runs in a process of its own, which ends at the first panic: unwinding through loom can abort.
fn assert_breaks(site: Site, model: fn(), reason: &str) {
    if env::var_os(IS_CHILD).is_some() {
        panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            process::exit(1);
        }));
        WEAKENED.set(Some(site));
        return model();
    }
    let (_, module) = module_path!().split_once("::").unwrap();
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", &format!("{module}::{site:?}"), "--nocapture"])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&child.stderr);
    assert!(!child.status.success(), "the model passes without {site:?}");
    assert!(
        report.contains(reason),
        "without {site:?} the model should fail with {reason:?}, not:\n{report}"
    );
}

/// The match makes a site without an entry a compile error.
macro_rules! weakenings {
    ($($site:ident breaks $model:path => $reason:expr;)*) => {
        const _: fn(Site) = |site| match site { $(Site::$site => ()),* };
        $(#[test]
        fn $site() {
            assert_breaks(Site::$site, $model, $reason);
        })*
    };
}

weakenings! {
    RingPublish breaks shm_ring::slots_are_reused => RACE;
    RingRead breaks shm_ring::slots_are_reused => RACE;
    RingRelease breaks shm_ring::slots_are_reused => RACE;
    RingReuse breaks shm_ring::slots_are_reused => RACE;
    BytesRelease breaks shm_ring::lane_bytes_are_reused => RACE;
    BytesReuse breaks shm_ring::own_bytes_are_reused => RACE;
    BellRing breaks doorbell::a_heard_bell_delivers_in_that_poll => "the frame was not delivered";
    BellHear breaks doorbell::a_sleeper_is_woken_or_finds_the_frame => "sleeps on a frame";
    GateClose breaks gate::memory_is_reused_after_a_close => RACE;
    GateEnter breaks gate::memory_is_reused_after_a_close => RACE;
    GateLeave breaks gate::memory_is_reused_after_a_close => RACE;
    GateObserve breaks gate::memory_is_reused_after_a_close => RACE;
    QueuePublish breaks completion_ring::two_readers_share_the_entries => "lost or torn";
    QueueRead breaks completion_ring::one_reader_frees_cells_for_reuse => "lost or torn";
    QueueRelease breaks completion_ring::one_reader_frees_cells_for_reuse => RACE;
    QueueReuse breaks completion_ring::one_reader_frees_cells_for_reuse => RACE;
    QueueGrow breaks completion_ring::one_reader_follows_growth => RACE;
    LockLeave breaks lock::an_unfenced_owner_and_a_visitor_take_turns => RACE;
    LockObserve breaks lock::a_fenced_owner_and_a_visitor_take_turns => RACE;
    LockReopen breaks lock::a_fenced_owner_and_a_visitor_take_turns => RACE;
    LockEnter breaks lock::an_unfenced_owner_and_a_visitor_take_turns => RACE;
    LockBarrier breaks lock::an_unfenced_owner_and_a_visitor_take_turns => RACE;
    LockFence breaks lock::a_fenced_owner_and_a_visitor_take_turns => RACE;
    LockOfferSeat breaks lock::a_new_seat_is_seen_whole => RACE;
    LockFindSeat breaks lock::a_new_seat_is_seen_whole => RACE;
    SignalWake breaks signal::an_interruption_is_found_or_wakes => "a wake-up was lost";
    SignalArm breaks signal::an_interruption_is_found_or_wakes => "a wake-up was lost";
}
