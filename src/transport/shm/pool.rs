//! A transport's own segment: its doorbell, and the lanes through which its sessions stream.
//!
//! A session gets at most one lane, so one stopped receiver cannot capture the pool.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::sys::segment::{self, ALIGNMENT, Mapping};
use crate::transport::frame::Peer;

use super::doorbell::Doorbell;
use super::ring::{LANES, Lanes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LaneAccess {
    ReadOnly,
    Writable,
}

/// A pool as its owner or a peer maps it.
#[derive(Clone)]
pub(super) struct PoolView {
    pub doorbell: Mapping<Doorbell>,
    pub lanes: Mapping<Lanes>,
}

impl PoolView {
    pub(super) fn map(segment: BorrowedFd<'_>, access: LaneAccess) -> io::Result<Self> {
        let doorbell = Mapping::writable(segment, 0)?;
        let lanes = match access {
            LaneAccess::ReadOnly => Mapping::read_only(segment, ALIGNMENT)?,
            LaneAccess::Writable => Mapping::writable(segment, ALIGNMENT)?,
        };
        Ok(Self { doorbell, lanes })
    }
}

/// The owner's side of a pool, which knows who holds each lane.
pub(super) struct Pool {
    pub view: PoolView,
    /// It is `None` for a pool that serves only endpoints that send to themselves.
    segment: Option<OwnedFd>,
    pub holders: [LaneHolder; LANES],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LaneHolder {
    Nobody,
    Session(Peer),
    /// The session has ended here, but its peer may still read what the lane holds.
    EndedSession,
}

impl Pool {
    pub(super) fn create() -> io::Result<Self> {
        let segment = segment::create("rsfab-pool", ALIGNMENT + size_of::<Lanes>())?;
        let view = PoolView::map(segment.as_fd(), LaneAccess::Writable)?;
        Ok(Self { view, segment: Some(segment), holders: [LaneHolder::Nobody; LANES] })
    }

    pub(super) fn private() -> io::Result<Self> {
        let view = PoolView { doorbell: Mapping::private()?, lanes: Mapping::private()? };
        Ok(Self { view, segment: None, holders: [LaneHolder::Nobody; LANES] })
    }

    pub(super) fn segment(&self) -> Option<BorrowedFd<'_>> {
        self.segment.as_ref().map(AsFd::as_fd)
    }

    /// Gives `peer` the first lane that is free, or that `take_back` can get from its holder. Low lanes come first so
    /// that few pages are ever touched.
    pub(super) fn assign_lane(
        &mut self,
        peer: Peer,
        mut take_back: impl FnMut(Peer) -> bool,
    ) -> Option<usize> {
        let lane = self.holders.iter().position(|holder| match *holder {
            LaneHolder::Nobody => true,
            LaneHolder::Session(holder) => take_back(holder),
            LaneHolder::EndedSession => false,
        })?;
        self.holders[lane] = LaneHolder::Session(peer);
        Some(lane)
    }
}
