//! An endpoint of the engine, with blocking calls. Memory that it is lent is never freed while the engine may use it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rsfab::completion::{Address, Completion, CompletionQueue, Flags, Read};
use rsfab::domain::Domain;
use rsfab::endpoint::{Filter, Operation, Options, Receive, Route, Sources, Target, Ticket};
use rsfab::settings::{Paths, Settings};
use rsfab::sys::buffer::Buffer;
use rsfab::transport::Identity;
use rsfab::transport::name::Name;

/// It stays open until the process ends: closing would wait for peers that cannot be reached.
pub struct Endpoint {
    domain: ManuallyDrop<Arc<Domain>>,
    index: usize,
    address_vector: usize,
    pub name: Name,
    queue: Arc<CompletionQueue>,
    /// Tells a conversation's completions from the late ones of those before it.
    conversations: u64,
}

/// The traffic with one peer. After an error it must be dropped.
pub struct Conversation<'a> {
    endpoint: &'a mut Endpoint,
    peer: Address,
    patience: Duration,
    sends_under_way: usize,
    /// A message for each receive under way, which leaks if that never completes.
    posted: Vec<Option<ManuallyDrop<Message>>>,
    arrived: Vec<(usize, Message)>,
}

pub struct Message {
    pub tag: u64,
    pub bytes: Vec<u8>,
}

impl Endpoint {
    pub fn open(settings: Settings) -> Result<Self> {
        let domain = ManuallyDrop::new(Domain::open(Arc::new(settings), None, false)?);
        let options = Options {
            identity: Identity::default(),
            sources: Sources::Hidden,
            remote_access: Flags::empty(),
        };
        let index = domain.open_endpoint(options)?;
        let queue = Arc::new(CompletionQueue::new(false, Arc::default()));
        let (address_vector, name) = domain.with_endpoint(index, |endpoint, resources| {
            let address_vector = resources.address_vectors.insert(Default::default());
            endpoint.ledger.address_vector = Some(address_vector);
            let bindings = endpoint.ledger.reports.bindings_mut(0);
            (bindings.transmit_queue, bindings.receive_queue) = (Some(queue.clone()), Some(queue.clone()));
            Ok((address_vector, *endpoint.name()))
        })?;
        Ok(Self { domain, index, address_vector, name, queue, conversations: 0 })
    }

    /// A call fails once nothing has completed for `patience`.
    pub fn talk_to(&mut self, peer: Name, patience: Duration) -> Result<Conversation<'_>> {
        let peer = self
            .domain
            .enter(|state| Ok(state.resources.address_vectors[self.address_vector].insert(peer)))?;
        self.conversations += 1;
        Ok(Conversation {
            endpoint: self,
            peer,
            patience,
            sends_under_way: 0,
            posted: Vec::new(),
            arrived: Vec::new(),
        })
    }
}

impl Conversation<'_> {
    /// Empty before first contact.
    pub fn path(&self) -> Result<Paths> {
        Ok(self
            .endpoint
            .domain
            .with_endpoint(self.endpoint.index, |endpoint, _| Ok(endpoint.path_to(self.peer)))?)
    }

    /// The context of an operation. Sends have no slot of their own.
    fn context(&self, slot: usize) -> u64 {
        self.endpoint.conversations << 32 | slot as u64
    }

    pub fn send(&mut self, tag: u64, bytes: &'static [u8]) -> Result<()> {
        // SAFETY: the bytes last for ever, and a send only reads them.
        let buffer = unsafe { Buffer::lent(bytes.as_ptr().cast_mut(), bytes.len()) };
        let ticket = Ticket { context: self.context(0), flags: Flags::TAGGED | Flags::SEND | Flags::REPORT };
        let operation = Operation::new(ticket, Target::Tag(tag), buffer);
        self.endpoint.domain.with_endpoint(self.endpoint.index, |endpoint, resources| {
            endpoint.transmit_by(resources, self.peer, operation, Route::default())
        })?;
        self.sends_under_way += 1;
        Ok(())
    }

    /// Posts a receive into `bytes` for the peer's next message, and returns the slot to [`Self::take`] it from.
    pub fn post(&mut self, bytes: Vec<u8>) -> Result<usize> {
        let slot = self.posted.len();
        self.posted.push(Some(ManuallyDrop::new(Message { tag: 0, bytes })));
        let bytes = &mut self.posted[slot].as_mut().expect("it was just put there").bytes;
        // SAFETY: nothing touches or frees the vector's memory until this receive has completed.
        let buffer = unsafe { Buffer::lent(bytes.as_mut_ptr(), bytes.len()) };
        let receive =
            Receive::new(buffer, self.context(slot), Flags::TAGGED | Flags::RECEIVE | Flags::REPORT);
        let filter = Filter { from: self.peer, tag: 0, ignore: u64::MAX, context_index: 0 };
        self.endpoint.domain.with_endpoint(self.endpoint.index, |endpoint, resources| {
            endpoint.receive_by(resources, filter, receive, Route::default())
        })?;
        Ok(slot)
    }

    pub fn take(&mut self, slot: usize) -> Result<Message> {
        loop {
            match self.arrived.iter().position(|(filled, _)| *filled == slot) {
                Some(place) => return Ok(self.arrived.swap_remove(place).1),
                None => self.await_completion()?,
            }
        }
    }

    pub fn finish_sends(&mut self) -> Result<()> {
        while self.sends_under_way > 0 {
            self.await_completion()?;
        }
        Ok(())
    }

    fn await_completion(&mut self) -> Result<()> {
        let Endpoint { domain, queue, conversations, .. } = &*self.endpoint;
        let is_own = |completion: &Completion| completion.context >> 32 == *conversations;
        let outcome = domain.wait(&queue.signal, Some(self.patience), |_| {
            let mut read = None;
            match queue.read(1, |_, completion| read = Some(completion)) {
                Read::FailureNext => {
                    queue.read_failure().filter(|failed| is_own(&failed.completion)).map(Err)
                }
                _ => read.filter(is_own).map(Ok),
            }
        })?;
        let Some(outcome) = outcome else {
            bail!("no answer in {}", humantime::format_duration(self.patience))
        };
        let completion = outcome.map_err(|failed| anyhow!(failed.failure))?;
        if completion.flags.contains(Flags::SEND) {
            self.sends_under_way -= 1;
        } else {
            let slot = completion.context as u32 as usize;
            let mut message =
                ManuallyDrop::into_inner(self.posted[slot].take().expect("a receive ends once"));
            message.tag = completion.tag;
            message.bytes.truncate(completion.len as usize);
            self.arrived.push((slot, message));
        }
        Ok(())
    }
}
