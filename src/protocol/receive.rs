//! Posting, peeking, claiming and cancelling receives.

use crate::completion::{Completion, Failed, Flags, NO_ADDRESS};
use crate::error::{Error, Failure, Fault, Result};
use crate::sys::span::Span;
use crate::transport::directory::Directory;

use super::completions::{Redirect, Side};
use super::connection::pause;
use super::endpoint::{Endpoint, Resources, Scope};
use super::limits::ContextIndex;
use super::matching::message::{Body, MatchedReceive, UnexpectedMessage};
use super::matching::pattern::{ANY_SOURCE, Pattern};
use super::matching::posted::{CancelKey, Posted};
use super::request::{Filter, PeekMode, Receive};
use super::{eager, report, unexpected};

/// The fast path: posts a plain receive to the first context, if no message waits there and no allocation is needed.
/// Returns false if nothing was done.
#[inline(always)]
pub(super) fn try_post(
    endpoint: &mut Endpoint,
    resources: &Resources,
    filter: Filter,
    flags: Flags,
    receive: impl FnOnce() -> Receive,
) -> bool {
    // A socket address has to be hashed and may have an alias. That call would spill registers.
    let source = match filter.from {
        NO_ADDRESS => Some(ANY_SOURCE),
        from => resources.bound_addresses(endpoint).and_then(|table| table.get(from)?.plain_key()),
    };
    let Some(source) = source else { return false };
    let pattern = Pattern { source, tag: filter.tag, ignore: filter.ignore };
    endpoint.matcher.queues(0, flags).try_post(pattern, flags, receive)
}

#[inline]
pub(super) fn pattern_of(scope: &Scope<'_>, filter: Filter) -> Result<Pattern> {
    let source = match filter.from {
        NO_ADDRESS => ANY_SOURCE,
        from => scope.key_at(scope.addresses().split(from).address)?,
    };
    Ok(Pattern { source, tag: filter.tag, ignore: filter.ignore })
}

#[inline]
pub(super) fn post(
    scope: &mut Scope<'_>,
    filter: Filter,
    mut receive: Receive,
    redirect: Redirect,
) -> Result<()> {
    let pattern = pattern_of(scope, filter)?;
    // A receive's context follows from its queue, so only deferred work needs the redirect.
    if redirect.is_deferred {
        let completion = scope.endpoint.completions.redirect(receive.completion_info(), redirect);
        receive.context = completion.context;
        receive.flags = completion.flags;
    }
    scope.resources.multi_receives.add(&mut receive);
    match_or_post(scope, filter.context_index, pattern, receive);
    Ok(())
}

/// Gives a receive the oldest message that matches, or else adds it to the posted ones.
#[inline]
pub(super) fn match_or_post(
    scope: &mut Scope<'_>,
    context_index: ContextIndex,
    pattern: Pattern,
    receive: Receive,
) {
    let min_multi_receive = scope.endpoint.receiving(context_index).min_multi_receive;
    let Some(receive) = fill_from_unexpected(scope, context_index, pattern, receive, min_multi_receive)
    else {
        return;
    };
    if let Some(failure) = scope.endpoint.connections.ending_of(context_index) {
        return report::posted_receive_failed(scope, receive, context_index, failure);
    }
    pause::resume(scope, context_index);
    scope.endpoint.matcher.queues(context_index, receive.flags).posted.push(pattern, receive);
}

/// Returns the receive, unless the messages that were waiting have used it up.
#[inline(always)]
pub(super) fn fill_from_unexpected(
    scope: &mut Scope<'_>,
    context_index: ContextIndex,
    pattern: Pattern,
    mut receive: Receive,
    min_multi_receive: usize,
) -> Option<Receive> {
    loop {
        let waiting = &mut scope.endpoint.matcher.queues(context_index, receive.flags).unexpected;
        let Some(position) = waiting.find(&pattern) else { return Some(receive) };
        let message = waiting.remove(position);
        match scope.resources.multi_receives.split_off(&mut receive, &message.envelope, min_multi_receive) {
            Some(part) => deliver_unexpected(scope, part, message),
            None => {
                deliver_unexpected(scope, receive, message);
                return None;
            }
        }
    }
}

fn deliver_unexpected(scope: &mut Scope<'_>, receive: Receive, message: UnexpectedMessage) {
    unexpected::release(scope, &message);
    let sender = message.sender();
    let envelope = message.envelope;
    match message.body {
        Body::Inline(bytes) => {
            eager::deliver(scope, receive, &envelope, Span::from(&bytes[..]).take(envelope.len as usize));
        }
        Body::Heap(bytes) => eager::deliver(scope, receive, &envelope, bytes[..].into()),
        Body::Rts(rts_id) => {
            let sender = sender.expect("an RTS is marked as lost when its session ends");
            scope.channels.queue_cts(sender, MatchedReceive { receive, envelope }, rts_id);
        }
        Body::Lost(failure) => report::matched_receive_failed(scope, receive, &envelope, *failure),
    }
}

/// Checks a peek before the poll that goes with it.
pub(super) fn check_peek(scope: &Scope<'_>, filter: Filter, receive: &Receive, mode: PeekMode) -> Result<()> {
    if mode == PeekMode::Claim && scope.endpoint.matcher.claimed.contains_key(&receive.context) {
        return Err(Error::Invalid("this context already holds a claimed message".to_owned()));
    }
    pattern_of(scope, filter).map(drop)
}

/// Reports the oldest tagged message that matches, or that there is none.
pub(super) fn peek(
    scope: &mut Scope<'_>,
    directory: &Directory,
    filter: Filter,
    mut receive: Receive,
    mode: PeekMode,
) -> Result<()> {
    let pattern = pattern_of(scope, filter)?;
    let waiting = &mut scope.endpoint.matcher.queues(filter.context_index, receive.flags).unexpected;
    let Some(position) = waiting.find(&pattern) else {
        pause::resume(scope, filter.context_index);
        report_no_message(scope.endpoint, directory, filter, pattern, receive.context);
        return Ok(());
    };
    let envelope = waiting.get(position).envelope;
    match mode {
        PeekMode::Leave => {}
        PeekMode::Claim => {
            let message = waiting.remove(position);
            scope.endpoint.matcher.claimed.insert(receive.context, message);
        }
        PeekMode::Discard => {
            let message = waiting.remove(position);
            receive.flags |= Flags::DISCARD;
            deliver_unexpected(scope, receive, message);
            return Ok(());
        }
    }
    let completion = report::receive_completion(scope.endpoint, scope.resources, &receive, &envelope);
    scope.endpoint.completions.bindings(filter.context_index).push_received(completion);
    Ok(())
}

/// A peek at a peer that has failed says so, or a loop of them would never end.
fn report_no_message(
    endpoint: &mut Endpoint,
    directory: &Directory,
    filter: Filter,
    pattern: Pattern,
    context: u64,
) {
    let index = endpoint.index();
    let failure = match endpoint.peers.ended.get_mut(&pattern.source) {
        Some(ended) if ended.has_failed() && directory.find(index, pattern.source).is_none() => {
            ended.blame().clone()
        }
        // Shared receives outlast the connection that reports for them.
        _ => (endpoint.connections.ending_of(filter.context_index))
            .filter(|_| endpoint.receiving(filter.context_index).shared.is_none())
            .unwrap_or(Failure::new(Fault::NoMessage, "no message matches")),
    };
    let completion =
        Completion { tag: filter.tag, ..Completion::bare(context, Flags::TAGGED | Flags::RECEIVE) };
    endpoint
        .completions
        .bindings(filter.context_index)
        .push_failure(Side::Receive, Failed::new(completion, failure));
}

/// Whether a peek would find a message.
pub(super) fn has_message(scope: &mut Scope<'_>, filter: Filter) -> bool {
    let Ok(pattern) = pattern_of(scope, filter) else { return false };
    scope.endpoint.matcher.queues(filter.context_index, Flags::TAGGED).unexpected.find(&pattern).is_some()
}

pub(super) fn receive_claimed(scope: &mut Scope<'_>, receive: Receive) -> Result<()> {
    let message = scope.endpoint.matcher.claimed.remove(&receive.context);
    let message =
        message.ok_or_else(|| Error::Invalid("no message was claimed with this context".to_owned()))?;
    deliver_unexpected(scope, receive, message);
    Ok(())
}

/// Cancels one receive with this context that no message has matched, if there is one. A connection looks among its own,
/// and any other context among those of its whole endpoint.
pub(super) fn cancel(scope: &mut Scope<'_>, caller: ContextIndex, context: u64) {
    let redirects = scope.endpoint.completions.redirects_of(context);
    let mut keys: Vec<CancelKey> =
        redirects.map(|index| CancelKey { context: index, is_redirected: true }).collect();
    keys.push(CancelKey { context, is_redirected: false });
    let take = |posted: &mut Posted<Receive>| keys.iter().find_map(|&key| take_cancelled(posted, key));
    let matcher = &mut scope.endpoint.matcher;
    let found = if scope.endpoint.connections.is_hub {
        let mut classes = [Flags::MESSAGE, Flags::TAGGED].into_iter();
        classes.find_map(|class| Some((caller, take(&mut matcher.queues(caller, class).posted)?)))
    } else {
        matcher.all_posted().find_map(|(context_index, posted)| Some((context_index, take(posted)?)))
    };
    if let Some((context_index, receive)) = found {
        report::posted_receive_failed(scope, receive, context_index, Failure::cancelled());
    }
}

/// Does the same among the shared receives that a context is bound to.
pub(super) fn cancel_shared(scope: &mut Scope<'_>, context_index: ContextIndex, context: u64) {
    let key = CancelKey { context, is_redirected: false };
    let mut queues = scope.shared_queues(context_index).into_iter().flat_map(|shared| &mut shared.classes);
    if let Some(receive) = queues.find_map(|posted| take_cancelled(posted, key)) {
        report::posted_receive_failed(scope, receive, context_index, Failure::cancelled());
    }
}

fn take_cancelled(posted: &mut Posted<Receive>, key: CancelKey) -> Option<Receive> {
    let position = posted.find_to_cancel(key)?;
    Some(posted.remove(position))
}
