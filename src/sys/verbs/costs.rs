//! What an endpoint has asked of its adapter. These counts hold on any hardware, as timings under emulation do not.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A counter that only the holder of the shard's lock changes, so that it needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.store(self.get().wrapping_add(amount as u64), Relaxed);
    }
}

macro_rules! costs {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Debug, Default)]
        pub(crate) struct Costs {
            $($(#[$doc])* pub $name: Count,)*
            /// The cache may unpin under another shard's lock, or none, so this takes locked instructions.
            pinned_bytes: AtomicU64,
        }

        impl Costs {
            /// Adds the counts of another adapter to these.
            pub(crate) fn include(&self, other: &Self) {
                $(self.$name.add(other.$name.get() as usize);)*
            }

            /// Counts from 0 again, but for the peak, which starts at what is pinned now.
            pub(crate) fn restart(&self) {
                $(self.$name.0.store(0, Relaxed);)*
                self.peak_pinned_bytes.add(self.pinned_bytes.load(Relaxed) as usize);
            }
        }

        impl fmt::Display for Costs {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&[$(format!("{}={}", stringify!($name), self.$name.get())),*].join(" "))
            }
        }
    };
}

costs! {
    /// This counts the calls of `ibv_post_send`.
    send_posts,
    /// This counts the calls of `ibv_post_recv`.
    receive_posts,
    /// This counts the calls of `ibv_poll_cq` that found something.
    fruitful_polls,
    /// This counts sends and RDMA operations.
    work_requests,
    inline_requests,
    signalled_requests,
    /// This includes rsfab's own headers.
    datagram_bytes,
    rdma_sent_bytes,
    rdma_received_bytes,
    /// So many of those that this side moved were copied through a bounce buffer.
    bounced_bytes,
    /// This counts the frames that were sent to steer RDMA, an RTS that offers it included.
    rdma_frames,
    registrations,
    /// This counts the times that a kept registration served, whether the cache's or a descriptor's.
    cache_hits,
    /// This counts the times that one was needed and none served.
    cache_misses,
    peak_pinned_bytes,
    /// This counts the RC queue pairs that were connected.
    connections,
    /// This counts those that were connected for datagrams, which the last does not.
    circuits,
    /// So many bytes of datagrams' bodies were copied into send slots, since they were neither inline nor in the arena.
    staged_bytes,
}

impl Costs {
    pub(super) fn pin(&self, len: usize) {
        self.registrations.add(1);
        let pinned = self.pinned_bytes.fetch_add(len as u64, Relaxed) + len as u64;
        self.peak_pinned_bytes.add(pinned.saturating_sub(self.peak_pinned_bytes.get()) as usize);
    }

    pub(super) fn unpin(&self, len: usize) {
        self.pinned_bytes.fetch_sub(len as u64, Relaxed);
    }
}
