//! The names by which an engine's owner knows its objects.

use crate::transport::frame::EndpointIndex;

/// Names an endpoint of an engine, until that endpoint is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointHandle {
    endpoint: u32,
    /// The handle holds both indices, so that the fast path's two lookups do not wait for each other.
    multiplexer: u32,
}

impl EndpointHandle {
    /// No engine has this endpoint.
    pub(crate) const NONE: Self = Self { endpoint: u32::MAX, multiplexer: u32::MAX };
    /// A new engine gives this to the first endpoint that it opens.
    pub(crate) const FIRST: Self = Self { endpoint: 0, multiplexer: 0 };

    pub(crate) fn new(endpoint: EndpointIndex, multiplexer: usize) -> Self {
        Self { endpoint: endpoint as u32, multiplexer: multiplexer as u32 }
    }

    /// Returns the index that its transport knows it by.
    #[inline(always)]
    pub fn index(self) -> EndpointIndex {
        self.endpoint as EndpointIndex
    }

    #[inline(always)]
    pub(crate) fn multiplexer(self) -> usize {
        self.multiplexer as usize
    }

    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.endpoint) | u64::from(self.multiplexer) << 32
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { endpoint: bits as u32, multiplexer: (bits >> 32) as u32 }
    }
}

/// Names an address vector of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressVectorHandle(pub(crate) usize);

/// Names a shared receive context of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedReceivesHandle(pub(crate) usize);
