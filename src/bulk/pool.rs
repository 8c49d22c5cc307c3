//! The RDMA connections of one transport, which are made on demand and only up to a limit.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use arrayvec::ArrayVec;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::memory;
use crate::sys::verbs::{Adapter, Costs, ReliableQueue, is_pinning_fork_safe};
use crate::transport::frame::{EndpointIndex, Peer};
use crate::warn_once;

use super::rails::{Rail, Rails};
use super::rdma::Rdma;
use super::route::{Ends, MOST_ROUTES, RailRoute};
use super::status::Status;

/// A connection can be evicted once it has been idle for so many ticks. So an all-to-all among more peers than the limit
/// keeps the connections that it has, and does not make a new one for each message.
const IDLE_TICKS: u32 = 10;
/// One that the peer may be using unseen must seem idle for so many.
const UNSEEN_IDLE_TICKS: u32 = 600;

/// Work that has taken so many ticks suggests that one of its routes is dead.
const STUCK_TICKS: u32 = 3;

/// What the pool knows of a connection that it has opened.
struct Member {
    peer: Peer,
    ends: ArrayVec<Ends, MOST_ROUTES>,
    queue_numbers: ArrayVec<u32, MOST_ROUTES>,
    status: Arc<Status>,
    idle_ticks: u32,
    stuck_ticks: u32,
}

impl Member {
    fn exists(&self) -> bool {
        Arc::strong_count(&self.status) > 1
    }

    fn is_live(&self) -> bool {
        self.exists() && self.status.alert().is_none()
    }

    fn is_in_use(&self) -> bool {
        self.status.was_used.get() || self.status.has_work.get()
    }

    fn may_be_evicted(&self) -> bool {
        let least = if self.status.has_unseen_use.get() { UNSEEN_IDLE_TICKS } else { IDLE_TICKS };
        self.is_live() && !self.is_in_use() && self.idle_ticks >= least
    }

    fn has_queue(&self, own: u64, number: u32) -> bool {
        (0..self.ends.len()).any(|index| {
            self.ends[index].own == own
                && self.queue_numbers[index] == number
                && !self.status.is_queue_gone[index].get()
        })
    }
}

/// Opens connections, and has them ended. The protocol owns them, and so hears of that by [`Self::next_alert`].
pub(crate) struct RdmaPool {
    limit: usize,
    members: Vec<Member>,
    alerts: Vec<Peer>,
    /// Each endpoint has a protection domain of its own on each port, so that a peer of one, which need not have the
    /// `auth_key` of the others, cannot reach their memory by guessing a remote key.
    domains: HashMap<(EndpointIndex, u64), Arc<Adapter>>,
    /// What the domains on forgotten ports have cost.
    past_costs: HashMap<EndpointIndex, Costs>,
}

impl RdmaPool {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            members: Vec::new(),
            alerts: Vec::new(),
            domains: HashMap::new(),
            past_costs: HashMap::new(),
        }
    }

    /// Opens our end of a connection on one route or two, best first. Returns `None` if transfers with the peer, whom
    /// `label` names, must be copied for now. The user is told why, unless the settings ask for that.
    pub(crate) fn open(
        &mut self,
        endpoint: EndpointIndex,
        peer: Peer,
        routes: &[RailRoute],
        label: impl Display,
    ) -> Option<Rdma> {
        const INSTEAD: &str = "are copied through datagrams, which is slower";
        self.members.retain(Member::exists);
        let limit = self.limit;
        let has_room = self.connections().count() < limit || self.evict();
        match limit {
            0 => {}
            _ if !has_room => warn_once!(
                "all {limit} RC queue pairs of a transport are in use, so large transfers with {label} and maybe others \
                 {INSTEAD}. Raise FI_RSFAB_RC_LIMIT"
            ),
            _ if !is_pinning_fork_safe() => warn_once!(
                "on this kernel a fork would corrupt RDMA, so large transfers {INSTEAD}. Set RDMAV_FORK_SAFE=1, or use \
                 Linux 5.13 or later; either needs rdma-core 35"
            ),
            _ => match self.open_member(endpoint, peer, routes) {
                Ok(rdma) => return Some(rdma),
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => warn_once!(
                    "the RDMA adapter gives no more RC queue pairs ({error}), so large transfers with {label} \
                     {INSTEAD}. Lower FI_RSFAB_RC_LIMIT to share them out, or set it to 0"
                ),
                // Most likely the device has just failed, and its event is still to be read.
                Err(error) => warn_once!(
                    "RDMA with {label} has failed (no RC queue pair could be made: {error}), so its transfers are \
                     tried again or copied. See the kernel's log"
                ),
            },
        }
        None
    }

    /// Has the connection ended that has been idle for longest. Returns false if none has been for long enough.
    fn evict(&mut self) -> bool {
        let idle = self.members.iter().filter(|member| member.may_be_evicted());
        let oldest = idle.max_by_key(|member| member.idle_ticks);
        oldest.map(|member| member.peer).inspect(|&peer| self.renew(peer)).is_some()
    }

    fn open_member(&mut self, endpoint: EndpointIndex, peer: Peer, routes: &[RailRoute]) -> io::Result<Rdma> {
        let longest_transfer = routes.iter().map(|route| route.longest_transfer).min();
        let longest_transfer = longest_transfer.ok_or(io::ErrorKind::HostUnreachable)?;
        let mut rails = Rails::new();
        for (index, route) in routes.iter().enumerate() {
            let queue = ReliableQueue::open(self.domain(endpoint, route)?, route.membership, route.mtu)?;
            rails.push(Rail { queue, route: route.route, ends: route.ends, gigabits: route.gigabits, index });
        }
        let status = Arc::<Status>::default();
        self.members.push(Member {
            peer,
            ends: rails.iter().map(|rail| rail.ends).collect(),
            queue_numbers: rails.iter().map(|rail| rail.queue.parameters().number).collect(),
            status: status.clone(),
            idle_ticks: 0,
            stuck_ticks: 0,
        });
        Ok(Rdma::new(rails, longest_transfer, status))
    }

    fn domain(&mut self, endpoint: EndpointIndex, route: &RailRoute) -> io::Result<&Arc<Adapter>> {
        Ok(match self.domains.entry((endpoint, route.ends.own)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(route.adapter.with_own_domain()?),
        })
    }

    /// Lists what each connection was opened with, but for those that are about to end.
    pub(crate) fn connections(&self) -> impl Iterator<Item = (Peer, &[Ends])> {
        self.members.iter().filter(|member| member.is_live()).map(|member| (member.peer, &member.ends[..]))
    }

    /// Lists the peers whose connections have had work for a while, and have finished none.
    pub(crate) fn stuck(&self) -> impl Iterator<Item = Peer> {
        self.members.iter().filter(|member| member.stuck_ticks >= STUCK_TICKS).map(|member| member.peer)
    }

    /// Has a peer's connection drained and ended, with no blame and no warning. The next takes the routes of its time.
    pub(crate) fn renew(&mut self, peer: Peer) {
        for member in self.members.iter().filter(|member| member.is_live() && member.peer == peer) {
            member.status.must_drain.set(true);
            self.alerts.push(peer);
        }
        self.end_stuck_drains();
    }

    fn end_stuck_drains(&mut self) {
        self.end(|member| member.status.must_drain.get() && member.stuck_ticks >= STUCK_TICKS);
    }

    fn end(&mut self, is_chosen: impl Fn(&Member) -> bool) {
        let is_due = |member: &&Member| member.exists() && !member.status.must_end.get() && is_chosen(member);
        for member in self.members.iter().filter(is_due) {
            member.status.must_end.set(true);
            self.alerts.push(member.peer);
        }
    }

    /// Ends all the connections that use a port of ours, and lets go of all that is kept on it.
    pub(crate) fn forget_port(&mut self, own: u64) {
        self.end(|member| member.ends.iter().any(|ends| ends.own == own));
        for ((endpoint, _), domain) in self.domains.extract_if(|&(_, port), _| port == own) {
            memory::forget_adapter(&domain);
            self.past_costs.entry(endpoint).or_default().include(&domain.costs);
        }
    }

    /// Takes note that the adapter has stopped a queue pair on a port of ours. Returns false if it is not the pool's.
    pub(crate) fn queue_failed(&mut self, own: u64, queue_number: u32) -> bool {
        self.end(|member| member.has_queue(own, queue_number));
        self.members.iter().any(|member| member.exists() && member.has_queue(own, queue_number))
    }

    /// Call this ten times a second.
    pub(crate) fn tick(&mut self) {
        self.members.retain(Member::exists);
        for member in &mut self.members {
            member.idle_ticks = if member.is_in_use() { 0 } else { member.idle_ticks.saturating_add(1) };
            let is_stuck = member.status.has_work.get() && !member.status.has_finished_work.get();
            member.stuck_ticks = if is_stuck { member.stuck_ticks.saturating_add(1) } else { 0 };
            member.status.was_used.set(false);
            member.status.has_finished_work.set(false);
        }
        self.end_stuck_drains();
        memory::collect();
    }

    /// Returns a peer whose connection the protocol must look at. Its session may have ended since.
    pub(crate) fn next_alert(&mut self) -> Option<Peer> {
        self.alerts.pop()
    }

    /// Returns what the RDMA of an endpoint has cost.
    pub(crate) fn costs(&self, endpoint: EndpointIndex) -> Costs {
        let costs = Costs::default();
        let domains = self.domains.iter().filter(|((owner, _), _)| *owner == endpoint);
        for part in domains.map(|(_, domain)| &domain.costs).chain(self.past_costs.get(&endpoint)) {
            costs.include(part);
        }
        costs
    }

    pub(crate) fn remove_endpoint(&mut self, endpoint: EndpointIndex) {
        for (_, domain) in self.domains.extract_if(|&(owner, _), _| owner == endpoint) {
            memory::forget_adapter(&domain);
        }
        self.past_costs.remove(&endpoint);
    }
}
