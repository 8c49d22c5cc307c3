//! An endpoint of the engine, with blocking calls. Memory that it is lent is never freed while the engine may use it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rsfab::api::{
    self, Address, AddressVector, Buffer, Completion, CompletionInfo, CompletionQueue, Domain,
    EndpointOptions, Filter, Flags, Name, ProgressModel, Read, Readers, Receive, Request, Side,
};
use rsfab::settings::{Paths, Settings};

/// It stays open until the process ends: closing would wait for peers that cannot be reached.
pub struct Endpoint {
    domain: ManuallyDrop<Arc<Domain>>,
    engine: api::Endpoint,
    addresses: AddressVector,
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
        let domain = ManuallyDrop::new(Domain::open(Arc::new(settings), None, ProgressModel::Manual)?);
        let engine = api::Endpoint::open(&domain, EndpointOptions::default())?;
        let addresses = AddressVector::open(&domain, 0)?;
        let queue = Arc::new(CompletionQueue::new(Readers::One, Arc::default()));
        engine.bind_address_vector(&addresses, None)?;
        engine.bind_queue(Side::Transmit, &queue)?;
        engine.bind_queue(Side::Receive, &queue)?;
        Ok(Self { name: engine.name()?, domain, engine, addresses, queue, conversations: 0 })
    }

    /// A call fails once nothing has completed for `patience`.
    pub fn talk_to(&mut self, peer: Name, patience: Duration) -> Result<Conversation<'_>> {
        let peer = self.addresses.insert(peer)?;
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
        Ok(self.endpoint.engine.path_to(self.peer)?)
    }

    /// The context of an operation. Sends have no slot of their own.
    fn context(&self, slot: usize) -> u64 {
        self.endpoint.conversations << 32 | slot as u64
    }

    pub fn send(&mut self, tag: u64, bytes: &'static [u8]) -> Result<()> {
        // SAFETY: the bytes last for ever, and a send only reads them.
        let buffer = unsafe { Buffer::lent(bytes.as_ptr().cast_mut(), bytes.len()) };
        let completion =
            CompletionInfo { context: self.context(0), flags: Flags::TAGGED | Flags::SEND | Flags::REPORT };
        self.endpoint.engine.transmit(self.peer, Request::message(completion, tag, buffer))?;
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
        self.endpoint.engine.receive(filter, receive)?;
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
