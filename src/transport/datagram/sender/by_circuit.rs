//! Sending by a [circuit](super::super::circuit). Its packets are numbered and acknowledged as datagrams are, so it can
//! end at any moment. It has a window and resends of its own, so they take no part in congestion control.

use arrayvec::ArrayVec;

use crate::settings::Shortcut;

use super::super::circuit::{CircuitNews, CircuitWish};
use super::super::packet::{Header, Packet, Position, URGENT};
use super::super::{CIRCUIT_BATCH, MILLISECOND, Time};
use super::transmit::Output;
use super::{Fate, MAX_SEGMENTS, NEAR_WINDOW, Outlet, Segment, Sender};

/// Less than this arrives sooner in datagrams.
const LEAST_CARRIED: usize = 48 << 10;
/// An acknowledgement is asked for after so many bytes. That is more than the longest eager message, whose reply is
/// likely to acknowledge it.
const UNPROMPTED: usize = NEAR_WINDOW * 9 / 32;
/// A circuit has stalled once a probe has overtaken it by this time and so many round trips. TCP would take 200 ms or
/// for ever.
const PATIENCE: Time = 10 * MILLISECOND;
const PATIENT_ROUNDS: Time = 4;

impl Sender {
    #[inline]
    pub(super) fn uses_circuit(&self) -> bool {
        self.circuit.as_ref().is_some_and(|circuit| circuit.is_in_use())
    }

    /// Whether the bytes that wait are to go by the circuit.
    #[inline]
    pub(super) fn takes_circuit(&mut self) -> bool {
        let is_long = (self.backlog.end - self.next) as usize >= LEAST_CARRIED;
        if is_long && self.circuit.is_none() && self.circuit_use != Shortcut::Off {
            self.circuit = Some(Box::default());
        }
        // Datagrams would overtake what the circuit still has.
        let follows = |carried_until: u64| carried_until > self.backlog.start;
        self.circuit
            .as_ref()
            .is_some_and(|circuit| circuit.is_in_use() && (is_long || follows(circuit.carried_until)))
    }

    /// Returns how much is worth waiting for while more is being pushed.
    #[inline]
    pub(in crate::transport::datagram) fn batch_len(&self) -> usize {
        self.burst_len() * if self.uses_circuit() { CIRCUIT_BATCH } else { 1 }
    }

    /// Sends one batch, in packets that each hold as much as a burst of datagrams. Returns false if nothing could be sent.
    pub(super) fn send_by_circuit(
        &mut self,
        header: Header,
        outlet: &mut impl Outlet,
        output: &mut Output,
    ) -> bool {
        let now = outlet.now();
        let is_short = ((self.backlog.end - self.next) as usize) < self.batch_len();
        if self.is_corked && is_short || self.segments.len() + CIRCUIT_BATCH > MAX_SEGMENTS {
            return false;
        }
        let mut packets = ArrayVec::<Packet<'_>, CIRCUIT_BATCH>::new();
        let (mut position, mut serial, mut unprompted) = (self.next, self.serial, self.unprompted as usize);
        while position < self.backlog.end && !packets.is_full() {
            let bytes = self.backlog.run(position, self.burst_len());
            let end = position + bytes.len() as u64;
            serial = serial.wrapping_add(1);
            unprompted += bytes.len();
            let mut header =
                Header { position: Position::of(position), serial: (serial as u16).into(), ..header };
            if (position < self.awaited && self.awaited <= end)
                || unprompted.min(self.backlog.len()) >= UNPROMPTED
            {
                header.flags |= URGENT;
                unprompted = 0;
            }
            packets.push(Packet::new(header, bytes, false));
            position = end;
        }
        let taken = outlet.send_by_circuit(&packets);
        for packet in &packets[..taken] {
            let len = packet.body.len();
            self.serial = self.serial.wrapping_add(1);
            self.segments.push_back(Segment {
                position: self.next,
                sent_at: now,
                serial: self.serial,
                len: len as u16,
                fate: Fate::InCircuit,
                link: 0,
            });
            self.next += len as u64;
            let is_urgent = packet.header().flags & URGENT != 0;
            self.unprompted = if is_urgent { 0 } else { self.unprompted.saturating_add(len as u32) };
            self.last_sent = now;
            output.bytes_by_circuit += len;
        }
        if let Some(circuit) = &mut self.circuit {
            circuit.carried_until = self.next;
        }
        output.packets += taken;
        if taken < packets.len() {
            output.due = now;
        }
        taken == packets.len()
    }

    /// Takes the acknowledgement of so many further `bytes`, before their segments are removed.
    #[inline]
    pub(super) fn time_circuit(&mut self, now: Time, bytes: u64) {
        if self.circuit.is_none() {
            return;
        }
        // A long link needs a larger window than a circuit has.
        let usage = if self.stretch() == 1 { self.circuit_use } else { Shortcut::Off };
        if let Some((circuit, first)) = self.circuit.as_mut().zip(self.segments.front()) {
            circuit.note_progress(now, first.sent_at, bytes as u32, usage);
        }
    }

    pub(in crate::transport::datagram) fn note_circuit(&mut self, news: CircuitNews) {
        let segment_len = self.segment_len();
        let Some(circuit) = &mut self.circuit else { return };
        let was_in_use = circuit.is_in_use();
        match news {
            CircuitNews::Ready => circuit.note_ready(),
            CircuitNews::Congested => circuit.note_congestion(self.circuit_use),
            CircuitNews::Ended => {
                circuit.leave();
                for segment in self.segments.iter_mut().filter(|segment| segment.fate == Fate::InCircuit) {
                    segment.fate = Fate::LostWithCircuit;
                    self.lost += 1;
                }
            }
        }
        // The window was learnt while the network was clear.
        if was_in_use && !circuit.is_in_use() {
            self.links.first.congestion.restart(segment_len);
        }
    }

    /// Has the owner close the circuit, and resends in datagrams what that has not delivered.
    pub(super) fn give_circuit_up(&mut self) {
        self.note_circuit(CircuitNews::Ended);
        if let Some(circuit) = &mut self.circuit {
            circuit.wish = Some(CircuitWish::Close);
        }
    }

    /// Takes the news that a datagram which was sent at this time has arrived.
    pub(super) fn check_circuit(&mut self, overtaken_at: Time) {
        let Some((first, circuit)) = self.segments.front().zip(self.circuit.as_ref()) else { return };
        let patience = PATIENCE + PATIENT_ROUNDS * self.links.first.round_trip.smoothed();
        if first.fate == Fate::InCircuit && overtaken_at >= first.sent_at.max(circuit.progress_at) + patience
        {
            self.give_circuit_up();
        }
    }
}
