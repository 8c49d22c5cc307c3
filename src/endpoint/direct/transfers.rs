//! The side that does the RDMA.

use std::collections::{BTreeMap, VecDeque};

use crate::completion::Flags;
use crate::endpoint::reports::{Reports, Ticket};
use crate::endpoint::session::{Offer, Operation, Target, Traffic};
use crate::endpoint::wire;
use crate::sys::verbs::{Access, BOUNCE_LEN, Direction, Failed, Local};
use crate::transport::frame::{COUNTED, Violation};

use super::connection::Link;
use super::{OUT_OF_TURN, PINNED_LIMIT, Step, say, window_len};

/// Set in the numbers of RMA transfers. Those of messages are their offers'.
const RMA: u64 = 1 << 63;

struct Transfer {
    operation: Operation,
    len: usize,
    /// Bytes that windows have come for, and bytes that have moved.
    granted: usize,
    passed: usize,
    in_flight: usize,
    /// The peer knows nothing of it.
    is_leased: bool,
    is_abandoned: bool,
}

/// What is left of a window.
struct Window {
    number: u64,
    offset: usize,
    len: usize,
    address: u64,
    key: u32,
}

/// One RDMA operation.
pub struct Piece {
    number: u64,
    offset: usize,
    len: usize,
    ends_window: bool,
}

#[derive(Default)]
pub struct Transfers {
    all: BTreeMap<u64, Transfer>,
    windows: VecDeque<Window>,
    /// To be given up once the adapter has finished with them.
    abandoned: Vec<u64>,
    serial: u64,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has_windows(&self) -> bool {
        !self.windows.is_empty()
    }

    fn insert(&mut self, number: u64, operation: Operation, len: usize, is_leased: bool) {
        let granted = if is_leased { len } else { 0 };
        self.all.insert(
            number,
            Transfer { operation, len, granted, passed: 0, in_flight: 0, is_leased, is_abandoned: false },
        );
    }

    /// Starts an RMA operation. `leased` is its address and remote key under a lease.
    pub fn start(&mut self, operation: Operation, leased: Option<(u64, u32)>, traffic: &mut Traffic) {
        self.serial += 1;
        let (number, len, flags) = (RMA | self.serial, operation.buffer.len(), operation.ticket.flags);
        match (leased, operation.target) {
            (Some((address, key)), _) => {
                self.windows.push_back(Window { number, offset: 0, len, address, key })
            }
            (None, Target::Region(remote)) => {
                let step = if flags.contains(Flags::READ) { Step::AskToRead } else { Step::AskToWrite };
                let kind = wire::kind(step.kind() | COUNTED, flags & Flags::DATA);
                say(traffic, kind, &[number, remote.key, remote.address, len as u64, operation.data], None);
            }
            (None, _) => unreachable!("messages are invited"),
        }
        self.insert(number, operation, len, leased.is_some());
    }

    /// The offer's place stays taken, so that its number is not given out again.
    pub fn accept(&mut self, number: u64, len: usize, traffic: &mut Traffic) -> Result<(), Violation> {
        if let Some(None) = traffic.offers.get(number as usize) {
            // It was withdrawn. The peer then pulls it, and is told so.
            Step::GiveUp.say(traffic, &[number]);
            return Ok(());
        }
        let fits = |offer: &mut Offer| (1..=offer.buffer.len()).contains(&len) && !offer.buffer.is_owned();
        let offer = traffic.offers.get_mut(number as usize).and_then(|slot| slot.take_if(fits));
        let Offer { ticket, buffer, tag, .. } = offer.ok_or(OUT_OF_TURN)?;
        self.insert(number, Operation::new(ticket, Target::Tag(tag), buffer), len, false);
        Ok(())
    }

    pub fn add_window(&mut self, [number, len, address, key, _]: [u64; 5]) -> Result<(), Violation> {
        // It may have crossed our giving up.
        let Some(transfer) = self.all.get_mut(&number).filter(|transfer| !transfer.is_abandoned) else {
            return Ok(());
        };
        let (offset, len) = (transfer.granted, len as usize);
        if !(1..=transfer.len - offset).contains(&len) {
            return Err(OUT_OF_TURN);
        }
        transfer.granted += len;
        self.windows.push_back(Window { number, offset, len, address, key: key as u32 });
        Ok(())
    }

    pub fn abandon(&mut self, number: u64) {
        if self
            .all
            .get_mut(&number)
            .is_some_and(|transfer| !std::mem::replace(&mut transfer.is_abandoned, true))
        {
            self.abandoned.push(number);
            self.windows.retain(|window| window.number != number);
        }
    }

    /// True if anything happened.
    pub fn advance(
        &mut self,
        link: &mut Link,
        reports: &Reports,
        traffic: &mut Traffic,
    ) -> Result<bool, Failed> {
        let mut any = false;
        if !link.queue.is_idle() {
            link.queue.poll(|piece, bytes| {
                any = true;
                if let Some(transfer) = self.all.get_mut(&piece.number) {
                    transfer.operation.buffer.write(piece.offset, bytes);
                }
                self.finish_piece(piece, reports, traffic);
            })?;
        }
        while !self.windows.is_empty() && !link.queue.is_full() && link.queue.bytes_in_flight() < PINNED_LIMIT
        {
            any = true;
            if let Err(number) = self.post_piece(link) {
                self.abandon(number);
            }
        }
        let all = &mut self.all;
        let idle: Vec<u64> = self.abandoned.extract_if(.., |number| all[number].in_flight == 0).collect();
        for (number, transfer) in idle.into_iter().filter_map(|number| all.remove_entry(&number)) {
            any = true;
            give_up(number, transfer, traffic);
        }
        Ok(any)
    }

    /// Posts the next part of the first window. The error is the transfer for which that cannot be done.
    fn post_piece(&mut self, link: &mut Link) -> Result<(), u64> {
        let Some(window) = self.windows.front_mut() else { return Ok(()) };
        let Window { number, offset, address, key, .. } = *window;
        let transfer = self.all.get_mut(&number).expect("a window has its transfer");
        let Operation { ticket, buffer, .. } = &transfer.operation;
        let run = buffer.run_at(offset).take(window.len.min(window_len(offset)).min(link.longest_transfer()));
        let (direction, access) = match ticket.flags.contains(Flags::READ) {
            true => (Direction::Read, Access::LOCAL_WRITE),
            false => (Direction::Write, Access::empty()),
        };
        let local = match run.len() {
            ..=BOUNCE_LEN => Local::Bounced(run),
            len => Local::Pinned(link.pin(buffer, offset, len, access).ok_or(number)?),
        };
        let piece = Piece { number, offset, len: run.len(), ends_window: run.len() == window.len };
        link.queue
            .post(piece, direction, local, (address, key))
            .inspect_err(Link::explain)
            .map_err(|_| number)?;
        (window.offset, window.len) = (offset + run.len(), window.len - run.len());
        window.address = address.wrapping_add(run.len() as u64);
        transfer.in_flight += 1;
        self.windows.pop_front_if(|window| window.len == 0);
        Ok(())
    }

    fn finish_piece(
        &mut self,
        Piece { number, len, ends_window, .. }: Piece,
        reports: &Reports,
        traffic: &mut Traffic,
    ) {
        let Some(transfer) = self.all.get_mut(&number) else { return };
        (transfer.in_flight, transfer.passed) = (transfer.in_flight - 1, transfer.passed + len);
        let Transfer { is_leased, operation: Operation { mut ticket, .. }, .. } = *transfer;
        if transfer.is_abandoned {
            return;
        } else if transfer.passed < transfer.len {
            if ends_window && !is_leased {
                Step::Passed.say(traffic, &[number]);
            }
            return;
        }
        self.all.remove(&number);
        if number & RMA == 0 {
            traffic.offers.remove(number as usize);
        } else if is_leased {
            return reports.transmitted(ticket);
        } else if ticket.flags.contains(Flags::WRITE) {
            // As with a write in frames, the target has counted it by the time it completes here.
            ticket.flags |= Flags::DELIVERY_COMPLETE;
        }
        say(
            traffic,
            wire::kind(Step::Passed.kind(), ticket.flags & wire::AWAITS_DELIVERY),
            &[number],
            Some(ticket),
        );
    }

    /// For when there is no link, and so nothing in flight.
    pub fn give_up_all(&mut self, traffic: &mut Traffic) {
        self.windows.clear();
        self.abandoned.clear();
        std::mem::take(&mut self.all)
            .into_iter()
            .for_each(|(number, transfer)| give_up(number, transfer, traffic));
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.all.values().map(|transfer| &transfer.operation)
    }

    pub fn into_tickets(self) -> VecDeque<Ticket> {
        self.all.into_values().map(|transfer| transfer.operation.ticket).collect()
    }
}

fn give_up(number: u64, Transfer { mut operation, is_leased, .. }: Transfer, traffic: &mut Traffic) {
    if !is_leased {
        Step::GiveUp.say(traffic, &[number]);
    }
    if let Operation { ticket, buffer, target: Target::Tag(tag), .. } = operation {
        traffic.offers[number as usize] = Some(Offer { ticket, buffer, tag, serial: 0 });
    } else {
        // Ahead of any fence, which was posted after it; its own it has passed already.
        operation.ticket.flags = (operation.ticket.flags - Flags::FENCE) | Flags::COPY;
        traffic.requests.items.insert(traffic.requests.progress.is_some().into(), operation);
    }
}
