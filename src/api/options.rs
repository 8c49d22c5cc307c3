//! What is fixed when an endpoint is opened.

use crate::bulk::Access;
use crate::protocol::{EndpointConfig, Sources};
use crate::transport::Identity;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EndpointOptions {
    pub identity: Identity,
    pub sources: Sources,
    /// Peers may do this with the domain's regions, as far as each region allows it too.
    pub remote_access: Access,
    /// Its reads and writes take effect in the order of posting, among themselves and with its sends.
    pub keeps_order: bool,
    /// Its sends of up to [`super::DATAGRAM_SIZE`] do not wait for a receive, and it drops the messages
    /// that have none once its budget is spent.
    pub has_datagrams: bool,
    /// It talks to one peer, once it has connected or accepted. Its identity must have a socket address.
    pub is_connection: bool,
}

impl EndpointOptions {
    pub fn has_chosen_port(&self) -> bool {
        self.identity.address.is_some_and(|address| address.port() != 0)
    }

    pub(super) fn config(self) -> EndpointConfig {
        let Self { sources, remote_access, keeps_order, has_datagrams, is_connection, .. } = self;
        EndpointConfig {
            sources,
            remote_access,
            keeps_order,
            has_datagrams,
            is_hub: is_connection,
            ..Default::default()
        }
    }
}
