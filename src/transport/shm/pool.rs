//! An endpoint's own segment: its doorbell, and the lanes that it lends to peers for streaming.
//!
//! A peer gets at most one lane, so a stopped receiver cannot capture the pool.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::sys::segment::{self, ALIGNMENT, Mapping};
use crate::transport::frame::Peer;

use super::doorbell::Doorbell;
use super::ring::{LANES, Lanes};

/// A segment as its owner or a peer maps it.
#[derive(Clone)]
pub struct PoolView {
    pub doorbell: Mapping<Doorbell>,
    pub lanes: Mapping<Lanes>,
}

impl PoolView {
    pub fn map(segment: BorrowedFd<'_>, is_writable: bool) -> io::Result<Self> {
        let map = if is_writable { Mapping::writable } else { Mapping::read_only };
        Ok(Self { doorbell: Mapping::writable(segment, 0)?, lanes: map(segment, ALIGNMENT)? })
    }
}

pub struct Pool {
    pub view: PoolView,
    /// `None` for a pool that serves only the endpoint itself.
    segment: Option<OwnedFd>,
    pub borrowers: [Borrower; LANES],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Borrower {
    Nobody,
    Peer(Peer),
    /// A peer that was given up on, for as long as it may wake and read what the lane holds.
    Former,
}

impl Pool {
    pub fn create() -> io::Result<Self> {
        let segment = segment::create("rsfab-pool", ALIGNMENT + size_of::<Lanes>())?;
        let view = PoolView::map(segment.as_fd(), true)?;
        Ok(Self { view, segment: Some(segment), borrowers: [Borrower::Nobody; LANES] })
    }

    pub fn private() -> io::Result<Self> {
        let view = PoolView { doorbell: Mapping::private()?, lanes: Mapping::private()? };
        Ok(Self { view, segment: None, borrowers: [Borrower::Nobody; LANES] })
    }

    pub fn segment(&self) -> Option<BorrowedFd<'_>> {
        self.segment.as_ref().map(AsFd::as_fd)
    }

    /// Lends `peer` the first lane that is free, or that `take_back` can get from its borrower. Low lanes come
    /// first so that few pages are ever touched.
    pub fn lend(&mut self, peer: Peer, mut take_back: impl FnMut(Peer) -> bool) -> Option<usize> {
        let lane = self.borrowers.iter().position(|borrower| match *borrower {
            Borrower::Nobody => true,
            Borrower::Peer(holder) => take_back(holder),
            Borrower::Former => false,
        })?;
        self.borrowers[lane] = Borrower::Peer(peer);
        Some(lane)
    }
}
