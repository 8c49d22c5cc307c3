//! When to raise the ceiling of the [`Budget`](super::budget::Budget), by what the application is doing.

use std::time::Duration;

use crate::completion::Flags;
use crate::transport::Transport;
use crate::transport::directory::Directory;

use super::connection::pause;
use super::endpoint::Scope;
use super::matching::pattern::ANY_SOURCE;

/// Each step takes this long while the application may want something of a stopped sender's.
const QUICK_STEP: Duration = Duration::from_millis(10);
/// It takes this long while the application waits for something else, which could still depend on that sender by way
/// of a third process.
const SLOW_STEP: Duration = Duration::from_millis(250);

/// How the application has shown that it is waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Poll,
    Peek,
}

/// Whether the application has been promised progress without polling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgressModel {
    Manual,
    Automatic,
}

#[inline]
pub(super) fn note_presence<T: Transport>(scope: &mut Scope<'_>, transport: &T, presence: Presence) {
    if scope.endpoint.budget.has_stopped_senders() {
        consider_raising(scope, transport, presence);
    }
}

#[cold]
fn consider_raising<T: Transport>(scope: &mut Scope<'_>, transport: &T, presence: Presence) {
    let unread = scope.endpoint.completions.most_unread();
    let waited = scope.endpoint.budget.note_poll(transport.now(), unread, scope.channels);
    let is_due = scope.endpoint.budget.is_later_message_wanted
        || waited >= SLOW_STEP
        || waited >= QUICK_STEP
            && (presence == Presence::Peek || may_need_stopped_sender(scope, transport.directory()));
    if is_due {
        scope.endpoint.budget.raise_ceiling(scope.channels);
    }
}

/// Call this about once a second. It also raises the ceiling for what the application may await without ever polling.
pub(super) fn on_second(scope: &mut Scope<'_>, directory: &Directory, model: ProgressModel) {
    scope.endpoint.budget.trim_if_drained(scope.channels);
    if !scope.endpoint.budget.has_stopped_senders() {
        scope.endpoint.budget.is_later_message_wanted = false;
        return;
    }
    let is_later_message_wanted = may_want_later_message(scope, directory);
    scope.endpoint.budget.is_later_message_wanted = is_later_message_wanted;
    let may_await_data = is_later_message_wanted || !scope.resources.regions.is_empty();
    if scope.endpoint.groups.is_joining() || model == ProgressModel::Automatic && may_await_data {
        scope.endpoint.budget.raise_ceiling(scope.channels);
    }
}

fn may_need_stopped_sender(scope: &mut Scope<'_>, directory: &Directory) -> bool {
    let endpoint = &*scope.endpoint;
    let channels = &*scope.channels;
    let is_sending_to = |peer| channels.find(peer).is_some_and(|channel| channel.is_backlogged);
    let awaited_members = endpoint.groups.awaited().filter_map(|member| endpoint.peers.session(member));
    let is_involved = (endpoint.budget.throttled_senders().filter(|&peer| is_sending_to(peer)))
        .chain(awaited_members)
        .any(|peer| channels.is_stopped(peer));
    is_involved || endpoint.budget.has_many_unread() || may_want_later_message(scope, directory)
}

fn may_want_later_message(scope: &mut Scope<'_>, directory: &Directory) -> bool {
    if scope.endpoint.connections.is_hub {
        let is_stopped = |peer| scope.channels.is_stopped(peer);
        let held_up = scope.endpoint.connections.list(|connection| connection.peer.is_some_and(is_stopped));
        return held_up.into_iter().any(|context_index| pause::awaits_later_message(scope, context_index));
    }
    let stopped = scope.endpoint.budget.throttled_senders().filter(|&peer| scope.channels.is_stopped(peer));
    let stopped: hashbrown::HashSet<_> = stopped.map(|peer| directory[peer].key).collect();
    let mut receives = scope.all_posted().flat_map(|(_, posted)| posted.iter());
    receives.any(|(pattern, receive)| match pattern.source {
        // An MPI always has buffers posted for its own messages. Those are untagged, and take any sender.
        ANY_SOURCE => receive.flags.contains(Flags::TAGGED),
        source => stopped.contains(&source),
    })
}
