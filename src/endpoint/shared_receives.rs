//! Receives that any of several endpoints may fill. Messages that come first wait at the endpoint that they came to.

use slab::Slab;

use crate::completion::{Flags, NO_ADDRESS};
use crate::error::{Error, Result};

use super::inbox::{LEAST_MULTI_RECEIVE, Receive};
use super::matching::{ANY_SOURCE, Pattern, Posted};
use super::receive::{Filter, cancel_among};
use super::{Endpoint, Resources};

#[derive(Debug)]
pub struct SharedReceives {
    /// Untagged, then tagged.
    pub(super) posted: [Posted<Receive>; 2],
    pub least_multi_receive: usize,
}

impl Default for SharedReceives {
    fn default() -> Self {
        Self { posted: Default::default(), least_multi_receive: LEAST_MULTI_RECEIVE }
    }
}

/// An endpoint's use of them.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    /// Into [`Resources::shared_receives`].
    pub index: usize,
    /// [`Flags::REPORT`], unless the endpoint's completions are selective.
    pub forced: Flags,
}

/// Shared receives with the endpoints that use them.
pub struct Sharers<'a> {
    pub endpoints: &'a mut Slab<Endpoint>,
    pub resources: &'a mut Resources,
    pub index: usize,
}

impl Sharers<'_> {
    fn members(&mut self) -> (impl Iterator<Item = &mut Endpoint>, &mut Resources) {
        let (all, index) = (self.endpoints.iter_mut().map(|(_, endpoint)| endpoint), self.index);
        (
            all.filter(move |endpoint| {
                !endpoint.ledger.closing
                    && endpoint.ledger.sharing.is_some_and(|sharing| sharing.index == index)
            }),
            self.resources,
        )
    }

    /// The first member for which `is_fit` holds, or else the first.
    pub fn member(
        &mut self,
        mut is_fit: impl FnMut(&mut Endpoint, &Resources) -> bool,
    ) -> Result<(&mut Endpoint, &mut Resources)> {
        let (members, resources) = self.members();
        let chosen =
            members.map(|member| (!is_fit(member, resources), member)).min_by_key(|(is_unfit, _)| *is_unfit);
        Ok((
            chosen.ok_or(Error::BadState("no endpoint is bound to the shared receive context"))?.1,
            resources,
        ))
    }

    pub fn receive(&mut self, filter: Filter, mut receive: Receive) -> Result<()> {
        let (mut pattern, index) =
            (Pattern { source: ANY_SOURCE, tag: filter.tag, ignore: filter.ignore }, self.index);
        if filter.from != NO_ADDRESS {
            // All members have the same address vector.
            let (member, resources) = self.member(|_, _| true)?;
            pattern = member.checked_pattern(resources, filter)?;
        }
        self.resources.shares.enter(&mut receive);
        let (members, resources) = self.members();
        for member in members {
            *member.least_multi_receive() = resources.shared_receives[index].least_multi_receive;
            let (_, mut arrivals) = member.split(resources);
            let left = arrivals.inbox.fill_from_unexpected(0, pattern, receive, &mut arrivals.outlet);
            member.advance_active(resources);
            let Some(left) = left else { return Ok(()) };
            receive = left;
        }
        resources.shared_receives[index].posted[usize::from(receive.flags.contains(Flags::TAGGED))]
            .push(pattern, receive);
        Ok(())
    }

    /// The first member reports it.
    pub fn cancel(&mut self, context: u64) -> Result<()> {
        let (member, resources) = self.member(|_, _| true)?;
        let (_, arrivals) = member.split(resources);
        cancel_among(
            arrivals.shared.into_iter().flat_map(|shared| &mut shared.posted).map(|posted| (0, posted)),
            context,
            &arrivals.outlet,
        );
        Ok(())
    }
}
