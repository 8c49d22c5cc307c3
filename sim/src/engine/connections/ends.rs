//! Making and ending connections, and the events that each end may get.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rsfab::api::{
    CompletionQueue, ConnectionEvent, ContextIndex, OnEvent, PRIVATE_DATA_LIMIT, Readers, Side,
};
use rsfab::simulation::Answer;

use crate::Rank;
use crate::engine::coverage::reach;
use crate::engine::memory::content;
use crate::engine::plan::one_in;
use crate::engine::transport::name_of;

use super::traffic::Sent;
use super::{ConnectionTrial, LISTENER, SERVER};

const LISTENER_ADDRESS: ([u8; 4], u16) = ([192, 0, 2, 1], 7000);

/// What the engine has told one end.
pub(super) struct Inbox {
    events: Arc<Mutex<Vec<ConnectionEvent>>>,
    /// No other end reports to it, so a completion shows which connection it is for.
    pub queue: Arc<CompletionQueue>,
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").finish_non_exhaustive()
    }
}

/// One end of a connection, as its application knows it. Its index is never used again, though its context is.
#[derive(Debug)]
pub(super) struct End {
    pub rank: Rank,
    pub remote_rank: Rank,
    pub context_index: ContextIndex,
    /// A client learns it from the private data of the Accept.
    pub peer: Option<usize>,
    pub inbox: Inbox,
    pub shares_receives: bool,
    pub is_connected: bool,
    /// It has had its last event.
    pub has_ended: bool,
    pub is_shut_down: bool,
    pub is_closed: bool,
    /// Its session is one that breaks.
    pub may_break: bool,
    /// The listener's application will never answer its request.
    is_ignored: bool,
    is_rejected: bool,
    pub sent: Vec<Sent>,
    /// It has sent a last message, which shows that no pause outlasts its cause.
    pub has_probed: bool,
    /// For each class, a receive has been cancelled since no message will come.
    pub is_drained: [bool; 2],
}

impl End {
    pub(super) fn has_left(&self) -> bool {
        self.is_shut_down || self.is_closed
    }

    pub(super) fn is_usable(&self) -> bool {
        self.is_connected && !self.has_ended && !self.has_left()
    }
}

/// Returns private data that names an end, and whose length varies up to the limit.
fn private_data(end: usize) -> Vec<u8> {
    let len = [1, 17, PRIVATE_DATA_LIMIT][end % 3];
    [&(end as u16).to_le_bytes()[..], &content(end as u64, len.saturating_sub(2))].concat()
}

fn end_named_by(data: &[u8]) -> usize {
    let end = u16::from_le_bytes(*data.first_chunk().expect("private data has been cut")).into();
    assert_eq!(data, private_data(end), "private data has been changed");
    end
}

impl ConnectionTrial {
    fn open_end(&mut self, rank: Rank, remote_rank: Rank, shares_receives: bool) -> usize {
        let random = self.cluster.rng.u64(..);
        let shared = self.shared_receives[self.process_of(rank)].filter(|_| shares_receives);
        let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
        let mut hub = self.cluster.endpoint(rank);
        let context_index = hub.open_connection(random).expect("a hub has room");
        for side in [Side::Transmit, Side::Receive] {
            hub.bind_queue(context_index, side, queue.clone()).expect("a new connection has no queue");
        }
        if let Some(shared) = shared {
            hub.bind_shared_receives(context_index, shared).expect("a new connection shares nothing");
        }
        if self.ends.iter().any(|end| (end.rank, end.context_index) == (rank, context_index)) {
            reach("a context that is reused");
        }
        crate::trace!("{}: end {} is context {context_index} of {rank}", self.cluster.now(), self.ends.len());
        self.ends.push(End {
            rank,
            remote_rank,
            context_index,
            peer: None,
            inbox: Inbox { events: Arc::default(), queue },
            shares_receives,
            is_connected: false,
            has_ended: false,
            is_shut_down: false,
            is_closed: false,
            may_break: self.cluster.network.borrow_mut().link(rank, remote_rank).is_broken,
            is_ignored: false,
            is_rejected: false,
            sent: Vec::new(),
            has_probed: false,
            is_drained: [false; 2],
        });
        self.ends.len() - 1
    }

    fn on_event(&self, end: usize) -> OnEvent {
        let events = self.ends[end].inbox.events.clone();
        Box::new(move |event| events.lock().expect("no holder panics").push(event))
    }

    pub(super) fn connect(&mut self, rank: Rank) {
        let shares_receives = one_in(&mut self.cluster.rng, 3);
        let end = self.open_end(rank, SERVER, shares_receives);
        let (context_index, on_event) = (self.ends[end].context_index, self.on_event(end));
        let listener = name_of(LISTENER).at(LISTENER_ADDRESS.into());
        let mut hub = self.cluster.endpoint(rank);
        hub.connect(context_index, listener, &private_data(end), on_event)
            .expect("a new connection connects");
    }

    /// Deals with one of the requests, in any order. Returns false if there is none.
    pub(super) fn answer_any(&mut self) -> bool {
        let request = {
            let mut requests = self.requests.lock().expect("no holder panics");
            let Some(position) = self.cluster.rng.choice(0..requests.len()) else { return false };
            requests.swap_remove(position)
        };
        if !self.cluster.is_open(LISTENER) {
            return true;
        }
        let client = self.trusts_peers.then(|| end_named_by(&request.data));
        assert!(client.is_none() || request.dialled == SocketAddr::from(LISTENER_ADDRESS));
        let dice = self.cluster.rng.u8(..12);
        if dice == 0 {
            reach("a request without an answer");
            client.into_iter().for_each(|client| self.ends[client].is_ignored = true);
        } else if dice == 1 || !self.cluster.is_open(SERVER) {
            client.into_iter().for_each(|client| self.ends[client].is_rejected = true);
            let data = private_data(client.unwrap_or(0));
            self.cluster.endpoint(LISTENER).answer(request.client, Answer::Reject, &data);
        } else {
            let shares_receives = one_in(&mut self.cluster.rng, 3);
            let end = self.open_end(SERVER, request.client.name.id() as Rank - 1, shares_receives);
            self.ends[end].peer = client;
            let (context_index, on_event) = (self.ends[end].context_index, self.on_event(end));
            let data = private_data(end);
            let server = self.cluster.endpoint(SERVER).accept(context_index, request.client, &data, on_event);
            let answer = Answer::Accept(server.expect("a new connection accepts"));
            // Without the listener's answer, the client has only the server's own to go by.
            if dice == 2 {
                client.into_iter().for_each(|client| self.ends[client].is_ignored = true);
            } else {
                self.cluster.endpoint(LISTENER).answer(request.client, answer, &data);
            }
        }
        true
    }

    pub(super) fn shut_down(&mut self, end: usize) {
        let End { rank, context_index, is_connected, is_shut_down, .. } = self.ends[end];
        if !is_shut_down {
            crate::trace!("{}: end {end} shuts down", self.cluster.now());
            reach(if is_connected { "a shutdown" } else { "a shutdown in the handshake" });
        }
        self.ends[end].is_shut_down = true;
        self.cluster.endpoint(rank).shut_down(context_index);
        self.observe();
        self.check_all_cancelled(end);
    }

    pub(super) fn close_end(&mut self, end: usize) {
        let End { rank, context_index, is_connected, .. } = self.ends[end];
        crate::trace!("{}: end {end} closes", self.cluster.now());
        reach(if is_connected { "a connection that is closed" } else { "a close in the handshake" });
        self.cluster.endpoint(rank).close_connection(context_index);
        self.forget(end);
        self.observe();
    }

    /// Is due once an end has been closed, or its process has died.
    pub(super) fn forget(&mut self, end: usize) {
        self.ends[end].is_closed = true;
        self.withdraw_operations(end);
    }

    /// Whether something has happened that ends the connection of an end, but for its own calls.
    pub(super) fn may_be_cut_off(&self, end: usize) -> bool {
        let end = &self.ends[end];
        !self.trusts_peers || end.may_break || end.peer.is_some_and(|peer| self.ends[peer].has_left())
    }

    fn may_fail(&self, end: usize) -> bool {
        let has_server_left = self.ends.iter().any(|server| server.peer == Some(end) && server.has_left());
        self.has_had_loss || has_server_left || self.may_be_cut_off(end)
    }

    pub(super) fn take_events(&mut self, index: usize) {
        let events = std::mem::take(&mut *self.ends[index].inbox.events.lock().expect("no holder panics"));
        for event in events {
            crate::trace!("{}: end {index} hears {event:?}", self.cluster.now());
            let end = &self.ends[index];
            let is_in_handshake = !end.is_connected && !end.is_shut_down;
            let is_due = match &event {
                _ if end.is_closed || end.has_ended => false,
                ConnectionEvent::Connected { .. } => is_in_handshake,
                ConnectionEvent::Rejected { data } => {
                    reach("a rejection");
                    // A listener that is closing rejects by itself.
                    let is_by_engine = data.is_empty() && !self.cluster.is_open(LISTENER);
                    is_in_handshake
                        && (!self.trusts_peers
                            || is_by_engine
                            || end.is_rejected && end_named_by(data) == index)
                }
                ConnectionEvent::Failed(_) => {
                    reach("a handshake that fails");
                    is_in_handshake && self.may_fail(index)
                }
                ConnectionEvent::Shutdown => {
                    end.is_connected && (end.is_shut_down || self.may_be_cut_off(index))
                }
            };
            assert!(is_due, "end {index} has no reason to hear {event:?}: {end:?}");
            match event {
                ConnectionEvent::Connected { data } => self.on_connected(index, &data),
                _ => self.ends[index].has_ended = true,
            }
        }
    }

    fn on_connected(&mut self, end: usize, data: &[u8]) {
        self.ends[end].is_connected = true;
        if self.ends[end].rank == SERVER {
            assert!(data.is_empty(), "a server gets private data with its event");
        } else if self.trusts_peers {
            let server = end_named_by(data);
            assert_eq!(self.ends[server].peer, Some(end), "end {end} is joined to another's server");
            self.ends[end].peer = Some(server);
        }
    }

    pub(super) fn awaits_event(&self, index: usize) -> bool {
        let end = &self.ends[index];
        if end.has_ended {
            false
        } else if end.is_connected {
            end.is_shut_down || end.peer.is_some_and(|peer| self.ends[peer].has_left())
        } else {
            !(end.is_shut_down || end.is_ignored && self.cluster.is_open(LISTENER))
        }
    }
}
