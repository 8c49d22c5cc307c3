//! The handles that one peer has sent, and their mappings.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::sys::cuda::{Context, CudaError, IpcHandle, Mapping};
use crate::transport::frame::Violation;

use super::exports::own_allocation;
use super::notice::{MOST_EXPORTS, Notice};

struct Import {
    handle: IpcHandle,
    /// There is one for each of our contexts that has used it, since opening takes far longer than a copy.
    mappings: Vec<Arc<Mapping>>,
}

#[derive(Default)]
pub(super) struct Imports {
    by_number: HashMap<u64, Import>,
}

impl Imports {
    pub(super) fn on_notice(&mut self, notice: Notice) -> Result<(), Violation> {
        match notice.handle {
            Some(handle) => self.by_number.insert(notice.number, Import { handle, mappings: Vec::new() }),
            None => self.by_number.remove(&notice.number),
        };
        if self.by_number.len() > MOST_EXPORTS {
            Err(Violation(&"more IPC handles than it may share"))
        } else {
            Ok(())
        }
    }

    /// Returns `None` if the peer has no export with that number.
    pub(super) fn mapping(
        &mut self,
        number: u64,
        context: &Arc<Context>,
    ) -> Result<Option<Arc<Mapping>>, CudaError> {
        let Some(Import { handle, mappings }) = self.by_number.get_mut(&number) else { return Ok(None) };
        if let Some(mapping) = mappings.iter().find(|mapping| mapping.context().id() == context.id()) {
            return Ok(Some(mapping.clone()));
        }
        let mapping = match own_allocation(*handle) {
            Some(own) => Mapping::of_own(context, &own),
            None => Mapping::open(context, *handle)?,
        };
        mappings.push(Arc::new(mapping));
        Ok(mappings.last().cloned())
    }
}
