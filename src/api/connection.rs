//! Listeners, and the calls of an endpoint that is a connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Doing, Error, Result};
use crate::progress::{self, CloseStep};
use crate::protocol::{
    Answer, Client, ContextIndex, EndpointConfig, EndpointHandle, Engine, OnEvent, OnRequest, ProgressModel,
    check_private_data,
};
use crate::settings::Settings;
use crate::sys::process::random_word;
use crate::transport::Identity;
use crate::transport::name::Name;

use super::endpoint::Endpoint;
use super::options::EndpointOptions;
use super::poller::EventPoller;
use super::shard::Shard;
use super::state::{Hub, State};

/// Closing a connection waits this long for its peer, and then leaves the rest to its hub. A server closes the connections
/// of clients that have vanished, and must not stand still for each.
const CLOSE_PATIENCE: Duration = Duration::from_millis(250);
/// After that has run out, closes do not wait at all for this long, since the same client may have thousands more.
const IMPATIENCE: Duration = Duration::from_secs(10);
/// A listener has only answers to deliver. A client that misses one learns of the close, or hears from the accepting hub.
const LISTENER_PATIENCE: Duration = Duration::from_secs(2);

/// An endpoint at a socket address that takes requests for connections. It belongs to no domain.
pub struct Listener {
    shard: Arc<Shard>,
    handle: EndpointHandle,
    name: Name,
}

impl Listener {
    /// It rejects all requests until [`Self::listen`].
    pub fn open(settings: Arc<Settings>, identity: Identity) -> Result<Self> {
        let shard = Shard::open(settings, ProgressModel::Manual, 0, Engine::default())?;
        let config = EndpointConfig { is_hub: true, ..Default::default() };
        let handle = shard.open_endpoint(identity, config)?;
        let name = shard.control(|state| state.endpoint(handle).map(|endpoint| endpoint.name()))??;
        Ok(Self { shard, handle, name })
    }

    /// Returns false in a forked child, which must leave the listener as it is.
    pub fn is_in_own_process(&self) -> bool {
        self.shard.is_in_own_process()
    }

    pub fn name(&self) -> Name {
        self.name
    }

    pub fn event_poller(&self) -> EventPoller {
        EventPoller(Arc::downgrade(&self.shard))
    }

    /// Has `on_request` told of each request, or with `None` rejects them again.
    pub fn listen(&self, on_request: Option<OnRequest>) -> Result<()> {
        self.shard.control(|state| state.endpoint(self.handle).map(|mut hub| hub.listen(on_request)))?
    }

    pub fn reject(&self, client: Client, data: &[u8]) -> Result<()> {
        check_private_data(data)?;
        self.answer(client, Answer::Reject, data)
    }

    fn answer(&self, client: Client, answer: Answer, data: &[u8]) -> Result<()> {
        self.shard
            .control(|state| state.endpoint(self.handle).map(|mut hub| hub.answer(client, answer, data)))?
    }

    /// Waits until its answers have been delivered. It must not be used afterwards.
    pub fn close(&self) -> Result<()> {
        self.shard.close_endpoint_within(self.handle, LISTENER_PATIENCE)
    }
}

/// Adds a connection to the hub that has these options, which is opened if there is none.
pub(super) fn open(shard: &Shard, options: EndpointOptions) -> Result<(EndpointHandle, ContextIndex)> {
    let random = random_word().doing("draw a connection's ticket")?;
    shard.control(|state| {
        let position = match state.hubs.iter().position(|hub| hub.options == options) {
            Some(position) => position,
            None => {
                let handle = shard.open_endpoint_in(state, options.identity, options.config())?;
                state.hubs.push(Hub { options, handle, connections: 0, last_stall: None });
                state.hubs.len() - 1
            }
        };
        let handle = state.hubs[position].handle;
        let context_index = state.endpoint(handle)?.open_connection(random)?;
        state.hubs[position].connections += 1;
        Ok((handle, context_index))
    })?
}

impl Endpoint {
    pub fn event_poller(&self) -> EventPoller {
        EventPoller(Arc::downgrade(&self.shard))
    }

    /// Asks the listener at a socket address for a connection. `on_event` hears what becomes of it.
    pub fn connect(&self, listener: Name, data: &[u8], on_event: OnEvent) -> Result<()> {
        self.control(|hub| hub.connect(self.context_index, listener, data, on_event))?
    }

    /// Answers a request that `listener` has reported.
    pub fn accept(&self, listener: &Listener, client: Client, data: &[u8], on_event: OnEvent) -> Result<()> {
        let server = self.control(|hub| hub.accept(self.context_index, client, data, on_event))??;
        listener.answer(client, Answer::Accept(server), data)
    }

    /// Cancels the connection's operations but for its injects, and tells the peer.
    pub fn shut_down(&self) -> Result<()> {
        self.shard.control(|state| {
            state.triggers.cancel_context(self.handle, self.context_index, &mut state.engine);
            state.endpoint(self.handle).map(|mut hub| hub.shut_down(self.context_index))
        })??;
        self.shard.await_revocations()
    }

    pub(super) fn close_connection(&self) -> Result<()> {
        let (ticket, frees_port) = self.shard.control(|state| {
            state.triggers.forget_context(self.handle, self.context_index, None);
            let ticket = state.endpoint(self.handle)?.close_connection(self.context_index);
            Ok::<_, Error>((ticket, leave_hub(state, self.handle)))
        })??;
        if frees_port {
            return self.shard.close_endpoint(self.handle);
        }
        self.shard.await_revocations()?;
        let start = Instant::now();
        progress::linger(Duration::MAX, |_| {
            self.shard.control(|state| {
                let is_delivering =
                    state.endpoint(self.handle).is_ok_and(|mut hub| hub.is_delivering(ticket));
                let hub = state.hubs.iter_mut().find(|hub| hub.handle == self.handle);
                if is_delivering && hub.is_some_and(|hub| may_wait(hub, start)) {
                    state.close_step()
                } else {
                    CloseStep::DONE
                }
            })
        })
    }
}

/// Whether the close of a connection, which began at `start`, is to go on waiting for its peer.
fn may_wait(hub: &mut Hub, start: Instant) -> bool {
    if start.elapsed() >= CLOSE_PATIENCE {
        hub.last_stall = Some(Instant::now());
    }
    hub.last_stall.is_none_or(|stall| stall.elapsed() >= IMPATIENCE)
}

/// Returns true if the hub is to be closed, because it holds a port that the application has chosen and no longer uses.
/// Any other stays for the domain's next connection.
fn leave_hub(state: &mut State, handle: EndpointHandle) -> bool {
    let Some(position) = state.hubs.iter().position(|hub| hub.handle == handle) else { return false };
    let hub = &mut state.hubs[position];
    hub.connections -= 1;
    let is_unused = hub.connections == 0 && hub.options.has_chosen_port();
    if is_unused {
        state.hubs.remove(position);
    }
    is_unused
}
