//! The verbs path: UD queue pairs and circuits on one or more rails, as a wire for the datagram protocol.

mod choice;
mod circuits;
mod handles;
mod listing;
mod native;
mod opening;
mod rail;

use std::fmt;

use ipnet::IpNet;

use crate::bulk::RdmaPool;
use crate::sys::verbs::{Costs, Gid, VerbsPort};

use super::datagram::packet::Packet;
use super::name::UdAddress;
pub(super) use circuits::SessionIds;
pub(super) use listing::ListedRail;
pub(super) use native::native_provider_notice;
use opening::Setup;
pub use opening::{first_card, has_device};
use rail::Checkup;
pub(super) use rail::Rail;

/// A process knows of at most so many rails.
pub(super) const MOST_RAILS: usize = 8;
/// A rail that is down or could not be opened is looked at again after so many ticks.
const RETRY_TICKS: u8 = 10;
/// A rail but the first is polled for so many ticks after its last use, and a spare is closed after so many.
const POLLED_TICKS: u8 = 10;
const SPARE_TICKS: u8 = 100;

/// A rail's place among those of its transport, best first.
pub(super) type RailNumber = u8;

/// The way from one of our rails to a UD queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UdRoute {
    pub rail: RailNumber,
    pub to: UdAddress,
}

impl fmt::Display for UdRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to.fmt(f)
    }
}

/// A port that may be used, and its rail while that is open.
struct Place {
    port: VerbsPort,
    gid: Gid,
    subnet: IpNet,
    rail: Option<Box<Rail>>,
    /// It is not opened or looked at again for so many ticks.
    rest_ticks: u8,
    unused_ticks: u8,
    /// It has reached a port that the first rail did not.
    is_needed: bool,
}

/// How far to go in opening spare rails for a peer that does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Search {
    /// Only those are opened that are in the peer's subnet, if none of the open ones is.
    BySubnet,
    /// Two fabrics can look alike, so all are opened that may lead there.
    Everywhere,
}

/// The rails of a transport. The first one or two are kept open. The others are *spares*, which are opened for a peer that
/// those do not reach.
///
/// [`Self::service`] is due with the transport's, and [`Self::tick`] ten times a second.
pub(super) struct Verbs {
    places: Vec<Place>,
    /// So many are kept open.
    kept: usize,
    setup: Setup,
    /// What the rails that have been closed had cost.
    past_costs: Costs,
}

impl Verbs {
    pub(super) fn numbers(&self) -> std::ops::Range<RailNumber> {
        0..self.places.len() as RailNumber
    }

    /// Whether long transfers may use two rails.
    pub(super) fn has_second_rail(&self) -> bool {
        self.kept > 1
    }

    /// Returns the rail if it is open.
    #[inline]
    pub(super) fn rail(&self, number: RailNumber) -> Option<&Rail> {
        self.places.get(usize::from(number))?.rail.as_deref()
    }

    #[inline]
    pub(super) fn rail_mut(&mut self, number: RailNumber) -> Option<&mut Rail> {
        self.places.get_mut(usize::from(number))?.rail.as_deref_mut()
    }

    pub(super) fn rails(&self) -> impl Iterator<Item = &Rail> {
        self.places.iter().filter_map(|place| place.rail.as_deref())
    }

    pub(super) fn is_up(&self, number: RailNumber) -> bool {
        self.rail(number).is_some_and(Rail::is_up)
    }

    /// Returns the port of a rail, as it was when that was last open.
    pub(super) fn port(&self, number: RailNumber) -> &VerbsPort {
        &self.places[usize::from(number)].port
    }

    /// Whether every poll should read the rail. The others are left to the helper thread.
    #[inline]
    pub(super) fn is_polled(&self, number: RailNumber) -> bool {
        number == 0 || self.places[usize::from(number)].unused_ticks < POLLED_TICKS
    }

    /// Keeps a rail polled, and a spare open.
    #[inline]
    pub(super) fn note_use(&mut self, number: RailNumber) {
        self.places[usize::from(number)].unused_ticks = 0;
    }

    /// Sends as [`Wire::send`](super::datagram::Wire::send) does.
    #[inline]
    pub(super) fn send(&mut self, route: UdRoute, packets: &[Packet<'_>]) -> bool {
        self.rail_mut(route.rail).is_none_or(|rail| rail.send(route.to, packets))
    }

    /// Returns the route from a rail to a peer's, if ours is up and both may be on one fabric.
    pub(super) fn route(&self, rail: RailNumber, theirs: &ListedRail) -> Option<UdRoute> {
        let place = self.places.get(usize::from(rail)).filter(|_| self.is_up(rail))?;
        Some(UdRoute { rail, to: theirs.address_from(&place.port, place.gid.value)? })
    }

    pub(super) fn routes<'a>(&'a self, theirs: &'a ListedRail) -> impl Iterator<Item = UdRoute> {
        self.numbers().filter_map(|rail| self.route(rail, theirs))
    }

    /// Returns the route that is likeliest to reach a port which has not been tried. Subnets are taken to be routed to
    /// each other, until a peer has shown a rail to be needed for its own.
    pub(super) fn likeliest_route(&self, theirs: &ListedRail) -> Option<UdRoute> {
        self.routes(theirs).min_by_key(|route| {
            let place = &self.places[usize::from(route.rail)];
            !(place.is_needed && place.shares_subnet(theirs) && !self.places[0].shares_subnet(theirs))
        })
    }

    /// Notes that a rail has reached a port that the first did not.
    pub(super) fn note_needed(&mut self, number: RailNumber) {
        self.places[usize::from(number)].is_needed = true;
    }

    /// Opens a rail, unless it is open or was tried lately. Returns true if it has.
    fn open_rail(&mut self, number: RailNumber) -> bool {
        if self.rail(number).is_some() || self.places[usize::from(number)].rest_ticks > 0 {
            return false;
        }
        let others: Vec<UdAddress> = self.rails().map(Rail::address).collect();
        let place = &mut self.places[usize::from(number)];
        place.rest_ticks = RETRY_TICKS;
        match Rail::open_again(&place.port, place.gid, &others, &self.setup) {
            Ok(rail) => {
                place.port = rail.port.clone();
                place.gid = rail.gid;
                place.rail = Some(rail);
                place.unused_ticks = 0;
            }
            Err(error) => log::info!("cannot open {}: {error}", place.port),
        }
        place.rail.is_some()
    }

    pub(super) fn open_spares(&mut self, theirs: &ListedRail, search: Search) {
        for number in self.numbers() {
            let is_served =
                self.routes(theirs).any(|route| self.places[usize::from(route.rail)].shares_subnet(theirs));
            let place = &self.places[usize::from(number)];
            let is_worthwhile = search == Search::Everywhere || !is_served && place.shares_subnet(theirs);
            if is_worthwhile && theirs.address_from(&place.port, place.gid.value).is_some() {
                self.open_rail(number);
            }
        }
    }

    /// Hears of each port's state, and mends what it can. Returns the rails whose peers must find them again, because
    /// they have gone down, come up or changed.
    pub(super) fn service(&mut self, rdma: &mut RdmaPool) -> Vec<RailNumber> {
        let mut changed = Vec::new();
        for number in self.numbers() {
            let place = &mut self.places[usize::from(number)];
            let Some(rail) = &mut place.rail else { continue };
            let checkup = rail.service(rdma);
            if checkup == Checkup::Unchanged {
                continue;
            }
            changed.push(number);
            rdma.forget_port(rail.port_id());
            if checkup == Checkup::BeyondRepair {
                place.close(&self.past_costs);
                self.open_rail(number);
            }
        }
        changed
    }

    /// Runs the timers. Returns the rails that it has opened.
    pub(super) fn tick(&mut self, rdma: &mut RdmaPool) -> Vec<RailNumber> {
        let mut changed = Vec::new();
        for number in self.numbers() {
            let place = &mut self.places[usize::from(number)];
            place.rest_ticks = place.rest_ticks.saturating_sub(1);
            place.unused_ticks = place.unused_ticks.saturating_add(1);
            let is_spare = usize::from(number) >= self.kept;
            match &mut place.rail {
                Some(rail) if is_spare && place.unused_ticks > SPARE_TICKS && !rail.has_rdma(rdma) => {
                    rdma.forget_port(rail.port_id());
                    place.close(&self.past_costs);
                }
                Some(rail) => {
                    rail.tick();
                    // An adapter need not announce all that makes a port usable again.
                    if !rail.is_up() && place.rest_ticks == 0 {
                        rail.ask_for_checkup();
                        place.rest_ticks = RETRY_TICKS;
                    }
                }
                None if is_spare => {}
                None => changed.extend(self.open_rail(number).then_some(number)),
            }
        }
        // With all the others down, the best spare that works stands in.
        for number in self.numbers() {
            if usize::from(number) >= self.kept {
                self.note_use(number);
                changed.extend(self.open_rail(number).then_some(number));
            }
            if self.is_up(number) {
                break;
            }
        }
        changed
    }

    /// Ends the circuits that were agreed on in a session which is over.
    pub(super) fn forget_session(&mut self, ids: SessionIds) {
        for rail in self.places.iter_mut().filter_map(|place| place.rail.as_mut()) {
            rail.forget_session(ids);
        }
    }

    pub(super) fn costs(&self) -> impl Iterator<Item = &Costs> {
        self.rails().map(|rail| &rail.adapter().costs).chain([&self.past_costs])
    }
}

impl Place {
    fn shares_subnet(&self, theirs: &ListedRail) -> bool {
        self.subnet.contains(&theirs.address().gid.to_canonical())
    }

    fn close(&mut self, past_costs: &Costs) {
        if let Some(rail) = self.rail.take() {
            past_costs.include(&rail.adapter().costs);
        }
    }
}
