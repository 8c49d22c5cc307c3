//! An RC queue pair to one peer, made on demand and only up to a limit.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use crate::sys::buffer::Buffer;
use crate::sys::verbs::{Access, Partner, Pin, ReliableQueue, is_pinning_fork_safe};
use crate::transport::name::UdAddress;
use crate::warn_once;

use super::Place;
use super::opening::memory_limit;

/// `T` is the owner's note of an operation.
pub struct Link<T> {
    pub queue: ReliableQueue<T>,
    place: Arc<Place>,
    to: UdAddress,
}

impl<T> Link<T> {
    /// `None` if transfers with `peer` must be copied. The user is told why, unless the settings ask for that.
    pub fn open(place: &Arc<Place>, to: UdAddress, peer: impl Display) -> Option<Self> {
        const INSTEAD: &str = "are copied through datagrams, which is slower";
        match place.settings.rc_limit {
            0 => {}
            limit if Arc::strong_count(place) > limit => warn_once!(
                "all {limit} RC queue pairs of an endpoint are in use, so large transfers with {peer} and later ones \
                 {INSTEAD}. Raise FI_RSFAB_RC_LIMIT"
            ),
            _ if !is_pinning_fork_safe() => warn_once!(
                "on this kernel a fork would corrupt RDMA, so large transfers {INSTEAD}. Set RDMAV_FORK_SAFE=1, or use \
                 Linux 5.12 or later; either needs rdma-core 35"
            ),
            _ => match ReliableQueue::open(&place.adapter, place.membership, place.port.mtu) {
                Ok(queue) => return Some(Self { queue, place: place.clone(), to }),
                Err(error) => warn_once!(
                    "{place} gives no more RC queue pairs ({error}), so large transfers with {peer} {INSTEAD}. Lower \
                     FI_RSFAB_RC_LIMIT to share them out, or set it to 0"
                ),
            },
        }
        None
    }

    pub fn connect(&self, partner: Partner) -> io::Result<()> {
        self.queue.connect(self.place.route(self.to), partner)
    }

    pub fn longest_transfer(&self) -> usize {
        self.place.port.longest_transfer
    }

    /// As [`Pin::lent`].
    pub fn pin(&self, buffer: &Buffer, offset: usize, most: usize, access: Access) -> Option<Pin> {
        Pin::lent(&self.place.adapter, buffer, offset, most, access).inspect_err(Self::explain).ok()
    }

    /// Says why memory could not be pinned. Some never can be, such as a mapped file's.
    pub fn explain(error: &io::Error) {
        if matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied) {
            let pid = std::process::id();
            warn_once!(
                "process {pid} copies large transfers, because it cannot pin them for RDMA: {}",
                memory_limit()
            );
        } else {
            log::info!("a transfer is copied, because its memory cannot be used for RDMA: {error}");
        }
    }
}
