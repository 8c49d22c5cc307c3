//! An endpoint of the engine, with blocking calls. Memory that it is lent is never freed while the engine may use it.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rsfab::api::{
    self, Address, AddressOptions, AddressVector, Buffer, Completion, CompletionInfo, CompletionQueue,
    Domain, DomainOptions, EndpointOptions, Filter, Flags, Name, Poller, ProgressModel, Read, Readers,
    Receive, Request, Side,
};
use rsfab::settings::{Paths, Settings};

/// The command's endpoint. Open it, give its name to the peers, and [`connect`](Self::connect) to one at a time.
///
/// It stays open until the process ends, because closing would wait for peers that cannot be reached.
pub(crate) struct Endpoint {
    poller: ManuallyDrop<Poller>,
    engine: api::Endpoint,
    addresses: AddressVector,
    pub name: Name,
    queue: Arc<CompletionQueue>,
    /// Counts the calls of [`Self::connect`], to tell a connection's completions from the late ones of those before it.
    connections: u64,
}

/// Exchanges tagged messages with one peer.
///
/// Sends and receives are posted without blocking, and the `wait_for_` calls drive them. After an error the
/// connection must be dropped.
pub(crate) struct PeerConnection<'a> {
    endpoint: &'a mut Endpoint,
    peer: Address,
    timeout: Duration,
    pending_sends: usize,
    /// Each receive has a slot here, by whose index the caller and the completion name it.
    receives: Vec<ReceiveSlot>,
}

enum ReceiveSlot {
    /// The engine may still write the message, so it leaks if the receive never completes.
    Posted(ManuallyDrop<Message>),
    Complete(Message),
    Taken,
}

/// A message that has been received.
pub(crate) struct Message {
    pub tag: u64,
    pub bytes: Vec<u8>,
}

impl Endpoint {
    pub(crate) fn from_environment() -> Result<Self> {
        let listed = |bad: Vec<_>| anyhow!(Vec::from_iter(bad.iter().map(ToString::to_string)).join("; "));
        Self::open(Settings::from_environment().map_err(listed)?)
    }

    pub(crate) fn open(settings: Settings) -> Result<Self> {
        let options = DomainOptions { model: ProgressModel::Manual, may_spread: false };
        let domain = Domain::open(Arc::new(settings), options)?;
        let poller = ManuallyDrop::new(Poller::new(&domain));
        let engine = api::Endpoint::open(&domain, EndpointOptions::default(), None)?;
        let addresses = AddressVector::open(&domain, AddressOptions::default())?;
        let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
        engine.bind_address_vector(&addresses, None)?;
        engine.bind_queue(Side::Transmit, &queue, &poller)?;
        engine.bind_queue(Side::Receive, &queue, &poller)?;
        Ok(Self { name: engine.name()?, poller, engine, addresses, queue, connections: 0 })
    }

    /// Starts an exchange with `peer`, in which a wait fails once nothing has completed for `timeout`.
    pub(crate) fn connect(&mut self, peer: Name, timeout: Duration) -> Result<PeerConnection<'_>> {
        let peer = self.addresses.insert(peer)?;
        self.connections += 1;
        Ok(PeerConnection { endpoint: self, peer, timeout, pending_sends: 0, receives: Vec::new() })
    }
}

impl PeerConnection<'_> {
    /// Returns the path to the peer, which is empty before first contact.
    pub(crate) fn path(&self) -> Result<Paths> {
        Ok(self.endpoint.engine.path_to(self.peer)?)
    }

    /// Returns an operation's context: the connection's number above the receive's slot. Sends pass slot 0.
    fn context(&self, slot: usize) -> u64 {
        self.endpoint.connections << 32 | slot as u64
    }

    /// Posts a send, which [`Self::wait_for_sends`] waits for.
    pub(crate) fn send(&mut self, tag: u64, bytes: &'static [u8]) -> Result<()> {
        // SAFETY: the bytes last for ever, and a send only reads them.
        let buffer = unsafe { Buffer::lent(bytes.as_ptr().cast_mut(), bytes.len()) };
        self.send_buffer(tag, buffer)
    }

    pub(crate) fn send_buffer(&mut self, tag: u64, buffer: Buffer) -> Result<()> {
        let completion =
            CompletionInfo { context: self.context(0), flags: Flags::TAGGED | Flags::SEND | Flags::REPORT };
        self.endpoint.engine.transmit(self.peer, Request::message(completion, tag, buffer))?;
        self.pending_sends += 1;
        Ok(())
    }

    /// Posts a receive into `bytes` for the peer's next message, and returns the slot for [`Self::wait_for_receive`].
    pub(crate) fn post_receive(&mut self, mut bytes: Vec<u8>) -> Result<usize> {
        // SAFETY: moving the vector leaves its memory in place, and nothing touches or frees that until this receive
        // has completed.
        let buffer = unsafe { Buffer::lent(bytes.as_mut_ptr(), bytes.len()) };
        self.post_receive_into(buffer, bytes)
    }

    /// Blocks until the peer's next message is in `buffer`.
    pub(crate) fn receive_into(&mut self, buffer: Buffer) -> Result<()> {
        let slot = self.post_receive_into(buffer, Vec::new())?;
        self.wait_for_receive(slot).map(drop)
    }

    /// `bytes` are kept until the receive has completed.
    fn post_receive_into(&mut self, buffer: Buffer, bytes: Vec<u8>) -> Result<usize> {
        let slot = self.receives.len();
        self.receives.push(ReceiveSlot::Posted(ManuallyDrop::new(Message { tag: 0, bytes })));
        let receive =
            Receive::new(buffer, self.context(slot), Flags::TAGGED | Flags::RECEIVE | Flags::REPORT);
        let filter = Filter { from: self.peer, tag: 0, ignore: u64::MAX, context_index: 0 };
        self.endpoint.engine.receive(filter, receive)?;
        Ok(slot)
    }

    /// Blocks until the receive in `slot` has completed, and hands its message over. Call it once for each slot.
    pub(crate) fn wait_for_receive(&mut self, slot: usize) -> Result<Message> {
        while matches!(self.receives[slot], ReceiveSlot::Posted(_)) {
            self.wait_for_completion()?;
        }
        match mem::replace(&mut self.receives[slot], ReceiveSlot::Taken) {
            ReceiveSlot::Complete(message) => Ok(message),
            _ => bail!("the message of receive {slot} has been taken already"),
        }
    }

    /// Blocks until every send has completed.
    pub(crate) fn wait_for_sends(&mut self) -> Result<()> {
        while self.pending_sends > 0 {
            self.wait_for_completion()?;
        }
        Ok(())
    }

    /// Blocks until one operation of this connection completes, and records it.
    fn wait_for_completion(&mut self) -> Result<()> {
        let Endpoint { poller, queue, connections, .. } = &*self.endpoint;
        let is_own = |completion: &Completion| completion.context >> 32 == *connections;
        let outcome = poller.wait(&queue.signal, Some(self.timeout), |_| {
            let mut read = None;
            match queue.read(1, |_, completion| read = Some(completion)) {
                Read::FailureNext => {
                    queue.read_failure().filter(|failed| is_own(&failed.completion)).map(Err)
                }
                _ => read.filter(is_own).map(Ok),
            }
        })?;
        let Some(outcome) = outcome else {
            bail!("no answer in {}", humantime::format_duration(self.timeout))
        };
        let completion = outcome.map_err(|failed| anyhow!(failed.failure))?;
        if completion.flags.contains(Flags::SEND) {
            self.pending_sends -= 1;
        } else {
            let slot = completion.context as u32 as usize;
            let ReceiveSlot::Posted(message) = mem::replace(&mut self.receives[slot], ReceiveSlot::Taken)
            else {
                unreachable!("a receive completes once")
            };
            let mut message = ManuallyDrop::into_inner(message);
            message.tag = completion.tag;
            message.bytes.truncate(completion.len as usize);
            self.receives[slot] = ReceiveSlot::Complete(message);
        }
        Ok(())
    }
}
