//! Cases that the seeded trials do not reach, or cannot judge.

use rsfab::api::{Flags, INJECT_LIMIT};

use crate::engine::cluster::Application;
use crate::engine::network::{Contact, WireFrame};
use crate::engine::plan::{Pace, Plan};

use super::{ConnectionTrial, FIRST_CLIENT, SERVER};

fn trial() -> ConnectionTrial {
    ConnectionTrial::new(Plan { ranks: 2, unexpected_limit: 64 << 20, ..Plan::new(0, Pace::Free) })
}

fn wait(trial: &mut ConnectionTrial) {
    (0..100).for_each(|_| trial.tick());
}

/// Returns the client's end of a new connection. The listener answers at random, so it may take several tries.
fn connect(trial: &mut ConnectionTrial) -> usize {
    loop {
        let client = trial.ends.len();
        trial.connect(FIRST_CLIENT);
        wait(trial);
        trial.answer_any();
        wait(trial);
        if trial.ends[client].is_usable() {
            return client;
        }
    }
}

#[test]
fn a_fence_waits_for_its_own_connection_alone() {
    let mut trial = trial();
    let [one, other] = [(); 2].map(|()| connect(&mut trial));
    let flags = Flags::MESSAGE | Flags::REPORT;
    trial.send(one, 8, flags | Flags::MATCH_COMPLETE);
    trial.send(other, 8, flags | Flags::FENCE);
    trial.send(one, 8, flags | Flags::FENCE);
    wait(&mut trial);
    assert_eq!(Vec::from_iter(trial.operations.keys().copied()), [1, 3]);
}

#[test]
fn injects_that_outlast_the_peers_shutdown_are_no_failures() {
    let mut trial = trial();
    let client = connect(&mut trial);
    trial.shut_down(trial.ends[client].peer.unwrap());
    while trial.send(client, INJECT_LIMIT, Flags::MESSAGE | Flags::INJECT) {}
    let injects = trial.operations.len();
    wait(&mut trial);
    assert!(trial.ends[client].has_ended);
    assert_eq!(trial.operations.len(), injects, "none should have a completion");
}

#[test]
fn a_closing_hub_starts_no_session() {
    let mut trial = trial();
    while trial.ends.iter().all(|end| end.rank != SERVER) {
        trial.connect(FIRST_CLIENT);
        wait(&mut trial);
        trial.answer_any();
    }
    trial.close(FIRST_CLIENT);
    // The hub is not asked whether its close is done, so it is still there for the Accept.
    for _ in 0..20 {
        trial.cluster.network.borrow_mut().advance();
        trial.cluster.engines.iter_mut().for_each(|engine| _ = engine.progress());
    }
    assert_eq!(trial.cluster.network.borrow_mut().link(FIRST_CLIENT, SERVER).contact, Contact::None);
}

#[test]
fn a_shutdown_inside_a_message_ends_the_session() {
    let mut trial = trial();
    let client = connect(&mut trial);
    let server = trial.ends[client].peer.unwrap();
    let context_index = trial.ends[server].context_index;
    trial.trusts_peers = false;
    trial.shut_down(client);
    {
        let mut network = trial.cluster.network.borrow_mut();
        network.pace = Pace::Hostile;
        let pipe = network.pipe(FIRST_CLIENT, SERVER);
        assert_eq!(pipe.frames.len(), 1, "the Shutdown should be on its way");
        // It is the first byte of an EagerFirst of two, for a far context.
        pipe.forge(WireFrame {
            kind: 1 | 31 << 10,
            words: vec![0, 0, 2, context_index.into()],
            payload: vec![0],
        });
    }
    wait(&mut trial);
    assert!(trial.cluster.network.borrow_mut().pipe(FIRST_CLIENT, SERVER).is_abandoned);
}
