//! The side that lends windows of a receive's buffer or of a region.

use std::collections::VecDeque;

use crate::completion::Flags;
use crate::endpoint::arrivals::{Arrivals, Handled};
use crate::endpoint::regions::{Regions, Remote};
use crate::endpoint::session::{Filling, Traffic};
use crate::endpoint::wire;
use crate::sys::verbs::{Access, Pin};
use crate::transport::frame::{Origin, Violation};

use super::connection::Link;
use super::{OUT_OF_TURN, PINNED_LIMIT, Step, window_len};

/// Bounds the registrations that short pieces could take.
const MOST_WINDOWS: usize = 32;

enum Memory {
    Receive(Filling),
    /// With [`Flags::REMOTE_READ`] or [`Flags::REMOTE_WRITE`], and the data for a completion.
    Region(Remote, Flags, Option<u64>),
}

pub struct Loan {
    number: u64,
    /// Oldest first, each with its length. Those of a closed region or context have lost their pins.
    windows: VecDeque<(usize, Option<Pin>)>,
    memory: Memory,
    len: usize,
    granted: usize,
    is_declined: bool,
}

impl Loan {
    fn new(number: u64, memory: Memory, len: usize) -> Self {
        Self { number, windows: VecDeque::new(), memory, len, granted: 0, is_declined: false }
    }

    fn next_pin(&self, link: &Link, regions: &mut Regions) -> Option<Pin> {
        let most = window_len(self.granted).min(self.len - self.granted);
        match self.memory {
            Memory::Receive(ref filling) => {
                link.pin(&filling.receive.buffer, self.granted, most, Access::REMOTE_WRITE)
            }
            Memory::Region(remote, access, _) => {
                let (region, offset) = regions.open(remote, self.len as u64, access).ok()?;
                link.pin(&region.memory, offset + self.granted, most, adapter_access(access))
            }
        }
    }

    fn recall(&mut self, traffic: &mut Traffic) {
        self.windows.iter_mut().for_each(|(_, pin)| *pin = None);
        self.decline(traffic);
    }

    /// Its windows stay until the peer gives up, since RDMA into a missing one would break the link.
    fn decline(&mut self, traffic: &mut Traffic) {
        if !std::mem::replace(&mut self.is_declined, true) {
            Step::NoWindow.say(traffic, &[self.number]);
        }
    }
}

pub fn adapter_access(access: Flags) -> Access {
    let granted = |ours, theirs| if access.contains(ours) { theirs } else { Access::empty() };
    granted(Flags::REMOTE_READ, Access::REMOTE_READ) | granted(Flags::REMOTE_WRITE, Access::REMOTE_WRITE)
}

#[derive(Default)]
pub struct Loans {
    /// In the order in which they get windows.
    all: VecDeque<Loan>,
    lent_bytes: usize,
    lent_windows: usize,
}

impl Loans {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn fillings(&self) -> impl Iterator<Item = &Filling> {
        self.all.iter().filter_map(|loan| match &loan.memory {
            Memory::Receive(filling) => Some(filling),
            Memory::Region(..) => None,
        })
    }

    pub fn invite(&mut self, offer: u64, filling: Filling, traffic: &mut Traffic) {
        let len = filling.wanted();
        Step::Invite.say(traffic, &[offer, len as u64]);
        self.all.push_back(Loan::new(offer, Memory::Receive(filling), len));
    }

    /// An access that is not allowed is declined, and then gets its reason by asking again in frames.
    pub fn begin(&mut self, (mut loan, is_allowed): (Loan, bool), traffic: &mut Traffic) {
        if !is_allowed {
            loan.decline(traffic);
        }
        self.all.push_back(loan);
    }

    pub fn lend(&mut self, link: &Link, regions: &mut Regions, traffic: &mut Traffic) {
        for loan in &mut self.all {
            while !loan.is_declined && loan.granted < loan.len {
                if self.lent_bytes + window_len(loan.granted) > PINNED_LIMIT
                    || self.lent_windows == MOST_WINDOWS
                {
                    return;
                }
                let Some(pin) = loan.next_pin(link, regions) else {
                    loan.decline(traffic);
                    break;
                };
                let len = pin.size();
                Step::Window.say(traffic, &[loan.number, len as u64, pin.address(), pin.remote_key().into()]);
                loan.windows.push_back((len, Some(pin)));
                loan.granted += len;
                (self.lent_bytes, self.lent_windows) = (self.lent_bytes + len, self.lent_windows + 1);
            }
        }
    }

    fn position(&self, number: u64) -> Result<usize, Violation> {
        self.all.iter().position(|loan| loan.number == number).ok_or(OUT_OF_TURN)
    }

    /// Unpins the loan's oldest window, and returns the loan if that was its last.
    pub fn pass(&mut self, number: u64) -> Result<Option<Loan>, Violation> {
        let index = self.position(number)?;
        let loan = &mut self.all[index];
        let (len, pin) = loan.windows.pop_front().ok_or(OUT_OF_TURN)?;
        (self.lent_bytes, self.lent_windows) = (self.lent_bytes - len, self.lent_windows - 1);
        if let Some(costs) = pin.as_ref().map(|pin| &pin.adapter.costs) {
            let is_read = matches!(loan.memory, Memory::Region(_, Flags::REMOTE_READ, _));
            if is_read { &costs.rdma_sent_bytes } else { &costs.rdma_received_bytes }.add(len);
        }
        Ok((loan.granted == loan.len && loan.windows.is_empty()).then(|| self.all.remove(index)).flatten())
    }

    /// Ends a loan that the peer has given up. A receive must now pull its message.
    pub fn take_back(&mut self, number: u64) -> Result<Option<Filling>, Violation> {
        let Loan { windows, memory, .. } = self.all.remove(self.position(number)?).ok_or(OUT_OF_TURN)?;
        self.lent_bytes -= windows.iter().map(|(len, _)| len).sum::<usize>();
        self.lent_windows -= windows.len();
        Ok(memory.into_filling())
    }

    pub fn withdraw(&mut self, key: u64, traffic: &mut Traffic) {
        for loan in self
            .all
            .iter_mut()
            .filter(|loan| matches!(loan.memory, Memory::Region(remote, ..) if remote.key == key))
        {
            loan.recall(traffic);
        }
    }

    pub fn orphan_receives(&mut self, context_index: u8, traffic: &mut Traffic) {
        for loan in &mut self.all {
            if let Memory::Receive(filling) = &mut loan.memory
                && filling.envelope.context_index == context_index
            {
                filling.orphan();
                loan.recall(traffic);
            }
        }
    }

    pub fn into_fillings(self) -> impl Iterator<Item = Filling> {
        self.all.into_iter().filter_map(|loan| loan.memory.into_filling())
    }
}

impl Memory {
    fn into_filling(self) -> Option<Filling> {
        if let Self::Receive(filling) = self { Some(filling) } else { None }
    }
}

impl Arrivals<'_> {
    /// The loan that is asked for, and whether the endpoint allows it. The region is checked at each window.
    pub(super) fn consider_ask(
        &mut self,
        from: Origin<'_>,
        step: Step,
        kind: u16,
        [number, key, address, len, data]: [u64; 5],
    ) -> (Loan, bool) {
        let access = if step == Step::AskToRead { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        let memory =
            Memory::Region(Remote { key, address }, access, (kind & wire::DATA != 0).then_some(data));
        self.consider_lease(from, key);
        (Loan::new(number, memory, len as usize), len > 0 && self.admit(access).is_ok())
    }

    pub(super) fn finish_loan(&mut self, from: Origin<'_>, loan: Loan) -> Handled {
        match loan.memory {
            Memory::Receive(Filling { receive, envelope }) => {
                self.outlet.complete(receive, &envelope);
                Ok(())
            }
            Memory::Region(remote, access, data) => {
                let changed = (access == Flags::REMOTE_WRITE).then_some(remote.key);
                self.report_access(from, (Flags::RMA | access, 0), changed, (loan.len as u64, data))
            }
        }
    }
}
