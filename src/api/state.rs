//! All that a shard's lock covers.

use std::sync::Arc;
use std::time::Instant;

use crate::error::{Error, Result};
use crate::progress::{CloseStep, Due, Handoff, Progress};
use crate::protocol::{EndpointHandle, EndpointMut, Engine, ProgressModel};
use crate::transport::{CloseRequest, SystemTransport};

use super::options::EndpointOptions;
use super::registry::Holder;
use super::triggers::Triggers;

pub(super) const CLOSED: Error = Error::BadState("the endpoint is closed");

/// The endpoint that carries all the connections with the same options.
pub(super) struct Hub {
    pub options: EndpointOptions,
    pub handle: EndpointHandle,
    /// The application has so many of them open.
    pub connections: usize,
    /// This is when the close of one last gave up waiting for its peer.
    pub last_stall: Option<Instant>,
}

/// The engine, the work that waits for counters, and the turns that the application and the helper thread take at them.
pub(super) struct State {
    pub(super) engine: Engine<SystemTransport>,
    pub(super) triggers: Triggers,
    pub(super) hubs: Vec<Hub>,
    /// Only the shard of a port has one.
    pub(super) holder: Option<Arc<Holder>>,
    handoff: Handoff,
}

impl State {
    pub(super) fn new(engine: Engine<SystemTransport>, handoff: Handoff) -> Self {
        Self { engine, triggers: Triggers::default(), hubs: Vec::new(), holder: None, handoff }
    }

    #[inline(always)]
    pub(super) fn endpoint(&mut self, handle: EndpointHandle) -> Result<EndpointMut<'_, SystemTransport>> {
        self.engine.endpoint(handle).ok_or(CLOSED)
    }

    /// The application's poll. Returns true if anything happened.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        self.begin_poll();
        self.progress()
    }

    pub(super) fn deregister_closed(&mut self) {
        if let Some(holder) = &self.holder {
            holder.deregister_closed(&mut self.engine);
        }
    }

    /// Lets go of the application's memory in one endpoint.
    pub(super) fn begin_close(&mut self, handle: EndpointHandle) {
        self.triggers.forget_endpoint(handle);
        if let Some(mut endpoint) = self.engine.endpoint(handle) {
            endpoint.begin_close();
        }
    }

    /// Makes progress if some peer has yet to stop copying memory that has been withdrawn.
    pub(super) fn continue_revoking(&mut self) -> CloseStep {
        if self.engine.is_revoking() { self.close_step() } else { CloseStep::DONE }
    }

    /// Makes progress for a close that is not done.
    pub(super) fn close_step(&mut self) -> CloseStep {
        self.service();
        CloseStep { is_done: false, has_worked: self.progress(), delivered: 0 }
    }

    /// Makes progress, and takes one step of closing each of these endpoints.
    pub(super) fn continue_close(&mut self, handles: &[EndpointHandle], request: CloseRequest) -> CloseStep {
        self.service();
        let mut step = CloseStep { has_worked: self.progress(), ..CloseStep::DONE };
        for &handle in handles {
            if let Some(mut endpoint) = self.engine.endpoint(handle) {
                let progress = endpoint.continue_close(request);
                step.is_done &= progress.is_done;
                step.delivered = step.delivered.wrapping_add(progress.delivered);
            }
        }
        step
    }
}

impl Progress for State {
    #[inline(always)]
    fn handoff(&mut self) -> &mut Handoff {
        &mut self.handoff
    }

    #[inline(always)]
    fn progress(&mut self) -> bool {
        self.engine.progress() | (!self.triggers.is_empty() && self.triggers.run_due(&mut self.engine))
    }

    fn service_due(&mut self, due: Due) {
        self.deregister_closed();
        self.engine.service(due.elapsed);
        if due.check_liveness {
            let model = if self.handoff.has_automatic_progress() {
                ProgressModel::Automatic
            } else {
                ProgressModel::Manual
            };
            self.engine.check_liveness(model);
        }
    }

    fn arm(&mut self) {
        self.engine.arm();
    }

    fn disarm(&mut self) {
        self.engine.disarm();
    }

    fn has_stopped_senders(&self) -> bool {
        self.engine.has_stopped_senders()
    }

    fn wait_for_core(&self) -> std::time::Duration {
        self.engine.transports().map(SystemTransport::wait_for_core).max().unwrap_or_default()
    }

    fn note_presence(&mut self) {
        self.engine.note_presence();
    }
}
