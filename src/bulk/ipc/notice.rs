//! What the lender tells the mover of its allocations.

use crate::sys::cuda::IpcHandle;
use crate::sys::span::Span;
use crate::transport::frame::Violation;

/// A connection has at most so many exports each way.
pub(super) const MOST_EXPORTS: usize = 256;
const NUMBER_LEN: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug)]
pub(super) struct Notice {
    /// No other export of the connection has had it.
    pub number: u64,
    /// Without this, the export has ended.
    pub handle: Option<IpcHandle>,
}

impl Notice {
    pub(super) fn encode(self) -> Vec<u8> {
        self.number
            .to_le_bytes()
            .into_iter()
            .chain(self.handle.into_iter().flat_map(|handle| handle.0))
            .collect()
    }

    pub(super) fn decode(bytes: Span<'_>) -> Result<Self, Violation> {
        let handle = match bytes.len() {
            NUMBER_LEN => Ok(None),
            _ => bytes.skip(NUMBER_LEN).to_vec().try_into().map(|handle| Some(IpcHandle(handle))),
        };
        Ok(Self { number: bytes.word(0), handle: handle.map_err(|_| Violation(&"a malformed IPC handle"))? })
    }
}
