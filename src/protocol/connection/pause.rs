//! Holding back one connection whose messages are not taken, before the budget stops its whole session.

use crate::completion::Flags;
use crate::protocol::budget::ALLOWANCE;
use crate::protocol::endpoint::Scope;
use crate::protocol::limits::ContextIndex;
use crate::protocol::matching::matcher::Waiter;

use super::frame::Step;
use super::table::Phase;

/// Call this for each unexpected message. It does nothing for a context that is no connection.
pub(crate) fn hold(scope: &mut Scope<'_>, context_index: ContextIndex, bytes: usize) {
    let endpoint = &mut *scope.endpoint;
    let Some(connection) = endpoint.connections.get_mut(context_index) else { return };
    connection.held_bytes += bytes;
    if let Some(shared) = connection.receiving.shared
        && !std::mem::replace(&mut connection.is_listed_as_waiting, true)
    {
        let waiter = Waiter { endpoint: endpoint.handle, ticket: connection.own };
        scope.resources.shared_receives[shared.0].waiting.push_back(waiter);
    }
    if connection.held_bytes > ALLOWANCE
        && endpoint.budget.is_half_spent()
        && !awaits_later_message(scope, context_index)
    {
        set(scope, context_index, true);
    }
}

pub(crate) fn release(scope: &mut Scope<'_>, context_index: ContextIndex, bytes: usize) {
    let Some(connection) = scope.endpoint.connections.get_mut(context_index) else { return };
    connection.held_bytes -= bytes;
    if connection.held_bytes <= ALLOWANCE / 2 {
        set(scope, context_index, false);
    }
}

/// Call this when the application wants a message that is not among those held, since a pause would keep it away.
pub(crate) fn resume(scope: &mut Scope<'_>, context_index: ContextIndex) {
    set(scope, context_index, false);
}

/// Call this about once a second, for the receives that the fast path and shared contexts have posted.
pub(crate) fn resume_awaited(scope: &mut Scope<'_>) {
    for context_index in scope.endpoint.connections.list(|connection| connection.has_paused_peer) {
        if awaits_later_message(scope, context_index) {
            resume(scope, context_index);
        }
    }
}

/// Whether a receive is posted that no held message matches.
pub(crate) fn awaits_later_message(scope: &mut Scope<'_>, context_index: ContextIndex) -> bool {
    [Flags::MESSAGE, Flags::TAGGED].into_iter().any(|class| {
        scope.endpoint.matcher.queues(context_index, class).posted.count() > 0
            || scope.shared_queues(context_index).is_some_and(|shared| shared.posted(class).count() > 0)
    })
}

fn set(scope: &mut Scope<'_>, context_index: ContextIndex, is_paused: bool) {
    if let Some(connection) = scope.endpoint.connections.get_mut(context_index)
        && std::mem::replace(&mut connection.has_paused_peer, is_paused) != is_paused
        && let (Phase::Open, Some(peer)) = (connection.phase, connection.peer)
    {
        let step = if is_paused { Step::Pause } else { Step::Resume };
        scope.channels.push_connection_frame(peer, connection.frame(step), &[]);
    }
}
