//! Sending by a [circuit](super::super::circuit). Its packets are numbered and acknowledged as datagrams are, so it can
//! end at any moment. It has a window and resends of its own, so they take no part in congestion control.

use crate::settings::Shortcut;

use super::super::circuit::{CircuitNews, CircuitWish};
use super::super::packet::{Header, Position, URGENT};
use super::super::{MILLISECOND, Time};
use super::transmit::Output;
use super::{Fate, MAX_SEGMENTS, Outlet, Segment, Sender};

/// Less than this arrives sooner in datagrams.
const LEAST_CARRIED: usize = 48 << 10;
/// Each packet costs both sides a system call. With packets of 64 KiB, TCP is no faster than UDP. This holds the longest
/// eager message, and an acknowledgement is asked for after as much.
const LONGEST_PACKET: usize = 320 << 10;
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
        if self.uses_circuit() { LONGEST_PACKET } else { self.burst_len() }
    }

    /// Sends one packet. Returns false if nothing could be sent.
    pub(super) fn send_by_circuit(
        &mut self,
        header: Header,
        outlet: &mut impl Outlet,
        output: &mut Output,
    ) -> bool {
        let now = outlet.now();
        let is_short = ((self.backlog.end - self.next) as usize) < LONGEST_PACKET;
        if self.is_corked && is_short || self.segments.len() >= MAX_SEGMENTS {
            return false;
        }
        let bytes = self.backlog.run(self.next, LONGEST_PACKET);
        let (len, serial) = (bytes.len(), self.serial.wrapping_add(1));
        let (first, end) = (self.next, self.next + len as u64);
        let is_urgent = (first < self.awaited && self.awaited <= end)
            || (self.unprompted as usize + len).min(self.backlog.len()) >= LONGEST_PACKET;
        let mut header = Header { position: Position::of(first), serial: (serial as u16).into(), ..header };
        header.flags |= if is_urgent { URGENT } else { 0 };
        if !outlet.send_by_circuit(&header, bytes) {
            output.due = now;
            return false;
        }
        self.segments.extend((first..end).step_by(u16::MAX.into()).map(|position| Segment {
            position,
            sent_at: now,
            serial,
            len: (end - position).try_into().unwrap_or(u16::MAX),
            fate: Fate::InCircuit,
            link: 0,
        }));
        if let Some(circuit) = &mut self.circuit {
            circuit.carried_until = end;
        }
        (self.next, self.serial, self.last_sent) = (end, serial, now);
        self.unprompted = if is_urgent { 0 } else { self.unprompted.saturating_add(len as u32) };
        output.packets += 1;
        output.bytes_by_circuit += len;
        true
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
