//! Feeds an endpoint frames that no engine would send, as a script says. A seeded test and the fuzzer both run it.
//!
//! The applications keep real operations of every kind in flight, so most frames are good ones that reach deep into the
//! protocols. The script damages some, and forges others from the words that have passed. At its end the session is
//! broken, and then each operation must have completed once, and no memory but lent buffers and writable regions may
//! have changed.

use arbitrary::{Arbitrary, Unstructured};
use rsfab::api::{Filter, Flags, MAX_PAYLOAD, NO_ADDRESS, Receive};
use rsfab::settings::Paths;
use rsfab::simulation::{BulkThresholds, EndpointConfig, MAX_WORDS, Redirect};

use crate::Rank;

use super::active::ActiveTrial;
use super::cluster::{Application, Cluster};
use super::connections::ConnectionTrial;
use super::memory::{Arena, content};
use super::network::{Contact, InTransit, Pipe, WireFrame};
use super::plan::{Pace, Plan};
use super::transport::name_of;
use super::trial::Trial;

/// The test and the fuzzer allow the process this much heap, the arena of each thread included. A script is too short
/// to send a tenth of it, so only a length that is believed can reach it.
pub const HEAP_LIMIT: usize = 256 << 20;
const MOST_STEPS: usize = 400;
/// The bits of a kind that a transport passes on.
const KIND_BITS: u16 = 0x7dff;
/// `docs/protocol.md` gives these. The frames of connections have the throttle's opcode, and a selector.
const CONNECTION_OPCODE: u16 = 8;
const SELECTOR_SHIFT: u16 = 10;
const FAR_CONTEXT: u16 = 31;

#[derive(Arbitrary, Debug)]
enum Word {
    Small(u8),
    /// It is one of the words that have passed, counted from the newest.
    Seen(u8),
    NearSeen {
        age: u8,
        difference: i8,
    },
    NearPower {
        exponent: u8,
        difference: i8,
    },
}

#[derive(Arbitrary, Debug)]
enum Damage {
    SetWord {
        index: u8,
        word: Word,
    },
    FlipKind {
        bit: u8,
    },
    Resize {
        len: u16,
    },
    Duplicate,
    SwapWithNext,
    /// It becomes a frame that changes nothing.
    Blank,
    Forge {
        opcode: u8,
        selector: u8,
        words: [Word; MAX_WORDS - 1],
        len: Option<u16>,
    },
    /// A request goes to a context that its kind cannot hold, such as a connection.
    SetFarContext {
        context: Word,
    },
    /// A frame of a connection comes next, with the tickets of one that has passed the same way.
    ForgeStep {
        step: u8,
        age: u8,
        name: Option<u8>,
        len: u16,
    },
}

/// Each step is followed by a tick.
#[derive(Arbitrary, Debug)]
struct Step {
    /// It decides the calls that the applications make.
    seed: u8,
    /// One step in four does damage, so that a session lasts for a while.
    dice: u8,
    /// The damage is done to this one of the frames that are on their way.
    position: u8,
}

fn resolve(word: &Word, seen: &[u64]) -> u64 {
    let recall = |age: u8| seen.iter().rev().nth(usize::from(age) % seen.len().max(1)).copied().unwrap_or(0);
    match *word {
        Word::Small(value) => value.into(),
        Word::Seen(age) => recall(age),
        Word::NearSeen { age, difference } => recall(age).wrapping_add_signed(difference.into()),
        Word::NearPower { exponent, difference } => {
            1u64.unbounded_shl(u32::from(exponent) % 65).wrapping_add_signed((difference % 3).into())
        }
    }
}

fn do_damage(damage: Damage, pipe: &mut Pipe, position: usize, seen: &[u64], tickets: &[Vec<u64>]) {
    if let Damage::ForgeStep { step, age, name, len } = damage {
        let words = tickets.iter().rev().nth(usize::from(age) % tickets.len().max(1)).cloned();
        let name = name.map(|rank| name_of(Rank::from(rank % 4)).at(([192, 0, 2, 1], 7000).into()));
        let mut payload = name.map_or(Vec::new(), |name| name.bytes().to_vec());
        payload.extend(content(0, usize::from(len % 270)));
        let kind = CONNECTION_OPCODE | u16::from(1 + step % 8) << SELECTOR_SHIFT;
        return pipe.forge(WireFrame { kind, words: words.unwrap_or_default(), payload });
    }
    if let Damage::Forge { opcode, selector, words, len } = &damage {
        return pipe.forge(WireFrame {
            kind: (u16::from(opcode & 0x3f) | u16::from(selector % 14) << SELECTOR_SHIFT) & KIND_BITS,
            words: words.iter().map(|word| resolve(word, seen)).collect(),
            payload: content(0, len.map_or(0, |len| usize::from(len) % (MAX_PAYLOAD + 2))),
        });
    }
    let Some(position) = position.checked_rem(pipe.frames.len()) else { return };
    let frame = &mut pipe.frames[position].frame;
    match damage {
        Damage::SetWord { index, word } => {
            if let Some(index) = usize::from(index).checked_rem(frame.words.len()) {
                frame.words[index] = resolve(&word, seen);
            }
        }
        Damage::FlipKind { bit } => frame.kind = (frame.kind ^ 1 << (bit % 15)) & KIND_BITS,
        Damage::Resize { len } => frame.payload.resize(usize::from(len) >> (len % 16), 0),
        Damage::SetFarContext { context } => {
            if frame.kind >> SELECTOR_SHIFT == FAR_CONTEXT || frame.words.len() + 1 == MAX_WORDS {
                frame.words.pop();
            }
            frame.kind |= FAR_CONTEXT << SELECTOR_SHIFT;
            frame.words.push(resolve(&context, seen));
        }
        Damage::Duplicate => {
            let copy = frame.clone();
            pipe.forge(copy);
        }
        Damage::Blank => *frame = WireFrame::throttle(0),
        Damage::SwapWithNext if position + 1 < pipe.frames.len() => pipe.frames.swap(position, position + 1),
        Damage::SwapWithNext | Damage::Forge { .. } | Damage::ForgeStep { .. } => {}
    }
}

/// The first two bytes choose the kind of endpoint and the plan.
pub fn run(script: &[u8]) {
    let mut script = Unstructured::new(script);
    let seed = u16::arbitrary(&mut script).unwrap_or(0);
    let plan = Plan::new(seed.into(), Pace::Hostile);
    match seed % 8 {
        7 => follow(ActiveTrial::<true>::new(plan), script, &[(1, 0)]),
        // These are the ways between the client and the server, and between the client and the listener.
        5 | 6 => {
            follow(ConnectionTrial::new(plan), script, &[(2, 1), (1, 2), (2, 1), (1, 2), (2, 0), (0, 2)])
        }
        _ => follow(Trial::<true>::new(plan), script, &[(1, 0)]),
    }
}

/// The script damages what goes by the `ways`, each of which is from one rank to another.
fn follow(mut application: impl Application<true>, mut script: Unstructured<'_>, ways: &[(Rank, Rank)]) {
    let network = application.cluster().network.clone();
    let mut seen = Vec::new();
    let mut tickets = vec![Vec::new(); ways.len()];
    for _ in 0..MOST_STEPS {
        if script.is_empty() {
            break;
        }
        let Ok(Step { seed, dice, position }) = script.arbitrary() else { break };
        // A step means the same wherever it stands, which lets the fuzzer splice scripts.
        application.cluster().rng.seed(u64::from(seed) << 8 | u64::from(dice));
        for rank in 0..application.cluster().plan.ranks {
            application.act(rank);
        }
        {
            let mut network = network.borrow_mut();
            for (&(from, to), tickets) in ways.iter().zip(&mut tickets) {
                for (from, to) in [(to, from), (from, to)] {
                    let newest = network.pipe(from, to).frames.iter().rev().take(2);
                    seen.extend(newest.flat_map(|in_transit| &in_transit.frame.words));
                }
                for InTransit { frame, .. } in &network.pipe(from, to).frames {
                    if frame.kind & 0xf == CONNECTION_OPCODE && !tickets.contains(&frame.words) {
                        tickets.push(frame.words.clone());
                    }
                }
            }
            if dice % 4 == 0
                && let Ok(damage) = script.arbitrary()
            {
                crate::trace!("{damage:?}");
                let way = usize::from(dice / 4) % ways.len();
                let (from, to) = ways[way];
                do_damage(damage, network.pipe(from, to), position.into(), &seen, &tickets[way]);
            }
        }
        application.tick();
    }
    for &(from, to) in ways {
        network.borrow_mut().corrupt(from, to);
    }
    application.finish();
}

/// Frames that each leave something with their receiver, though they use up no receive and count against no budget.
#[derive(Clone, Copy, Debug)]
pub enum Flood {
    BulkWrites,
    RegionKeys,
    /// The receiver keeps nothing but its reply to each.
    BulkWritesGivenUp,
    /// The receiver keeps only its refusal of each.
    Connects,
    /// These are chunks of one byte, for a message that the receiver reads.
    Chunks,
}

impl Flood {
    /// `docs/protocol.md` gives the kinds and the words.
    fn frames(self, number: u64) -> Vec<WireFrame> {
        let step = |selector: u16, words: &[u64]| WireFrame {
            kind: 12 | selector << 10,
            words: words.to_vec(),
            payload: Vec::new(),
        };
        let connect = step(0, &[number]);
        let transfer = 1 << 63 | number;
        // The length lies above the 24 bits of the context.
        let write = step(4, &[0, 0, 1 << 20 << 24, 0, transfer]);
        let offer = WireFrame { kind: 2, words: vec![0, 0, 1 << 63 | 1 << 20, 0], payload: Vec::new() };
        match self {
            Self::RegionKeys | Self::Chunks if number == 0 => vec![connect, offer],
            // The endpoint may take a few ticks to open its end.
            Self::RegionKeys | Self::Chunks if number < Self::SET_UP => Vec::new(),
            Self::RegionKeys => vec![step(10, &[number, 0, 1, 0, 0])],
            Self::Chunks => vec![step(6, &[0, 1, 0, 0])],
            Self::BulkWrites => vec![write],
            Self::BulkWritesGivenUp => vec![write, step(9, &[transfer])],
            Self::Connects => vec![connect],
        }
    }

    const SET_UP: u64 = 5;

    /// Floods an endpoint from a peer that reads nothing. Returns after how many rounds the endpoint ended the session.
    pub fn run(self, most_rounds: u64) -> Option<u64> {
        let plan = Plan { bulk_fault_percent: 0, renewal_percent: 0, ..Plan::new(0, Pace::Hostile) };
        let mut cluster = Cluster::<true>::new(plan);
        cluster.start_process();
        // It allows no RMA, and so declines each write.
        cluster.open_endpoint(EndpointConfig::default());
        let receive =
            Receive::new(Arena::default().plain(1 << 20).lend(), 0, Flags::MESSAGE | Flags::RECEIVE);
        let filter = Filter { from: NO_ADDRESS, tag: 0, ignore: 0, context_index: 0 };
        cluster
            .endpoint(0)
            .receive(filter, receive, Redirect::default())
            .expect("a good receive is accepted");
        let network = cluster.network.clone();
        network.borrow_mut().link(0, 1).contact = Contact::Made;
        network.borrow_mut().link(0, 1).path = Paths::VERBS;
        network.borrow_mut().link(0, 1).limits.bulk =
            (!matches!(self, Self::Connects)).then_some(BulkThresholds { kept: 1, single_use: 1 });
        (0..most_rounds).find(|&number| {
            for frame in self.frames(number).into_iter().rev() {
                network.borrow_mut().pipe(1, 0).forge(frame);
            }
            if number < Self::SET_UP {
                cluster.fabric.advance();
            }
            cluster.engine(0).progress();
            let mut network = network.borrow_mut();
            network.arrivals.clear();
            network.pipe(1, 0).is_abandoned
        })
    }
}
