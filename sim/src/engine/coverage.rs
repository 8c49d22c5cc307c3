//! Records which protocols and faults a trial has reached, so that a test can tell when it has gone hollow.

use std::cell::RefCell;
use std::collections::BTreeSet;

use rsfab::simulation::{BulkFrame, Frame, Step, Throttle};

thread_local! {
    static REACHED: RefCell<BTreeSet<&'static str>> = RefCell::default();
}

pub(super) fn reach(what: &'static str) {
    REACHED.with_borrow_mut(|reached| reached.insert(what));
}

/// Returns what this thread has reached since the last call.
pub fn take() -> BTreeSet<&'static str> {
    REACHED.take()
}

pub(super) fn reach_frame(frame: Frame, payload: &[u8]) {
    reach(match frame {
        Frame::Eager(_) => "Eager",
        Frame::EagerFirst { .. } => "EagerFirst",
        Frame::Rts { is_offer: false, .. } => "Rts",
        Frame::Rts { .. } if payload.is_empty() => "Rts whose keys follow",
        Frame::Rts { .. } => "Rts with keys",
        Frame::Write(_) => "Write",
        Frame::Read(_) => "Read",
        Frame::Atomic(_) => "Atomic",
        Frame::Collective { .. } => "Collective",
        Frame::Active { .. } => "Active",
        Frame::ActiveFirst { .. } => "ActiveFirst",
        Frame::Continuation => "Continuation",
        Frame::Abort(_) => "Abort",
        Frame::Cts { .. } => "Cts",
        Frame::Throttle(Throttle::Off) => "Throttle::Off",
        Frame::Throttle(Throttle::Long) => "Throttle::Long",
        Frame::Throttle(Throttle::All) => "Throttle::All",
        Frame::Throttle(Throttle::Stop) => "Throttle::Stop",
        Frame::Connection(frame) => match frame.step {
            Step::Request => "Connection::Request",
            Step::Accept => "Connection::Accept",
            Step::Reject => "Connection::Reject",
            Step::Ready => "Connection::Ready",
            Step::Shutdown => "Connection::Shutdown",
            Step::Pause => "Connection::Pause",
            Step::Resume => "Connection::Resume",
        },
        Frame::Data => "Data",
        Frame::Ack { .. } => "Ack",
        Frame::Nak(_) => "Nak",
        Frame::Bulk(BulkFrame::Connect { .. }) => "Bulk::Connect",
        Frame::Bulk(BulkFrame::Unavailable { .. }) => "Bulk::Unavailable",
        Frame::Bulk(BulkFrame::Disconnect) => "Bulk::Disconnect",
        Frame::Bulk(BulkFrame::Cts { from: 0, .. }) => "Bulk::Cts",
        Frame::Bulk(BulkFrame::Cts { .. }) => "Bulk::Cts for the rest",
        Frame::Bulk(BulkFrame::Rma { .. }) => "Bulk::Rma",
        Frame::Bulk(BulkFrame::Chunk { .. }) => "Bulk::Chunk",
        Frame::Bulk(BulkFrame::Decline { .. }) => "Bulk::Decline",
        Frame::Bulk(BulkFrame::ChunkDone { .. }) => "Bulk::ChunkDone",
        Frame::Bulk(BulkFrame::Done { .. }) => "Bulk::Done",
        Frame::Bulk(BulkFrame::GiveUp { .. }) => "Bulk::GiveUp",
        Frame::Bulk(BulkFrame::RegionKey { .. }) => "Bulk::RegionKey",
        Frame::Bulk(BulkFrame::Notice) => "Bulk::Notice",
        Frame::Bulk(BulkFrame::Drained) => "Bulk::Drained",
        Frame::Bulk(BulkFrame::RevokeKey { .. }) => "Bulk::RevokeKey",
    });
}
