//! `rsfab check`: moves verified data between hosts, and finds the odd one out.

mod board;
mod card;
mod judge;
mod report;
mod schedule;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::findings::EngineWarnings;
use crate::measure;
use crate::output::{Format, Verdict};
use crate::progress::Progress;
use board::{Board, DEFAULT_PORT};
use card::Card;
use report::{Link, Report};
use schedule::Schedule;

#[derive(Args)]
pub struct Options {
    /// Without a launcher: the host where `rsfab check --server` waits
    #[arg(value_name = "HOST[:PORT]", conflicts_with = "server")]
    host: Option<String>,
    /// Without a launcher: wait for one other host, by default on TCP port 7463
    #[arg(long, value_name = "[ADDRESS:]PORT")]
    server: Option<Option<String>>,
    /// The most hosts that each host meets; with more hosts than that, pairs are sampled
    #[arg(long, value_name = "COUNT", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    partners: u32,
    /// How many seconds to wait for an answer before a pair has failed
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

pub fn run(options: Options, format: Format) -> Result<Verdict> {
    let patience = Duration::from_secs(options.timeout.into());
    let mut board = match (&options.host, &options.server) {
        (Some(host), _) => board::call(host, patience)?,
        (_, Some(place)) => board::serve(place.as_ref().unwrap_or(&DEFAULT_PORT.to_string()), patience)?,
        _ => Board::of_launcher()?,
    };
    let is_reporter = board.rank == 0 || options.host.is_some();

    let warnings = EngineWarnings::collect();
    let mut endpoint = card::open_endpoint();
    board.pin("card", &Card::new(&endpoint, warnings.take()))?;
    board.fence()?;
    let cards = (0..board.size).map(|rank| board.read("card", rank)).collect::<Result<Vec<Card>>>()?;
    let seating = Seating::new(&cards);
    let schedule = Schedule::new(seating.working.len(), options.partners as usize);

    let (progress, mut links) = (is_reporter.then(|| Progress), Vec::new());
    for round in 0..=schedule.rounds {
        progress
            .iter()
            .for_each(|line| line.show(format_args!("round {} of {}", round + 1, schedule.rounds + 1)));
        if let (Ok(endpoint), Some(partner)) = (&mut endpoint, seating.partner(board.rank, &schedule, round))
            && let Some(name) = cards[partner].endpoint()
        {
            let outcome = name.and_then(|name| measure::meet(endpoint, name, board.rank < partner, patience));
            links.push(Link::new(seating.host_of[board.rank], seating.host_of[partner], outcome));
        }
        board.fence()?;
    }
    drop(progress);
    board.pin("links", &(links, warnings.take()))?;
    board.fence()?;

    let mut verdict = Verdict::Healthy;
    if is_reporter {
        let report = gather(&mut board, &cards, &seating, schedule.is_sampled())?;
        format.print(&report)?;
        verdict = report.findings.verdict();
    }
    // After the report, because a launcher ends the job when any rank fails.
    board.leave()?;
    Ok(verdict)
}

/// Which rank speaks for each host. Its first does, and its second is the partner within the host.
struct Seating {
    ranks_of: Vec<Vec<usize>>,
    host_of: Vec<usize>,
    /// The hosts that have an endpoint, in order.
    working: Vec<usize>,
}

impl Seating {
    fn new(cards: &[Card]) -> Self {
        let (mut numbers, mut ranks_of, mut host_of) = (HashMap::new(), Vec::<Vec<_>>::new(), Vec::new());
        for (rank, card) in cards.iter().enumerate() {
            let host = *numbers.entry(&card.machine).or_insert(ranks_of.len());
            ranks_of.resize(numbers.len(), Vec::new());
            ranks_of[host].push(rank);
            host_of.push(host);
        }
        let working =
            (0..ranks_of.len()).filter(|&host| cards[ranks_of[host][0]].host.error.is_none()).collect();
        Self { ranks_of, host_of, working }
    }

    /// The round after the schedule's last is the one within each host.
    fn partner(&self, rank: usize, schedule: &Schedule, round: usize) -> Option<usize> {
        let host = self.host_of[rank];
        match self.ranks_of[host][..] {
            [first, second, ..] if round == schedule.rounds && rank <= second => Some(first + second - rank),
            [first, ..] if round < schedule.rounds && rank == first => {
                let seat = schedule.partner(self.working.binary_search(&host).ok()?, round)?;
                Some(self.ranks_of[self.working[seat]][0])
            }
            _ => None,
        }
    }
}

fn gather(board: &mut Board, cards: &[Card], seating: &Seating, is_sampled: bool) -> Result<Report> {
    let (mut hosts, mut links) = (Vec::new(), Vec::new());
    for ranks in &seating.ranks_of {
        let mut host = cards[ranks[0]].host.clone();
        host.error = ranks.iter().find_map(|&rank| cards[rank].host.error.clone());
        let (own, warnings): (Vec<Link>, Vec<String>) = board.read("links", ranks[0])?;
        // After a failure they would only repeat it.
        if own.iter().all(|link| link.error.is_none()) {
            host.warnings.extend(warnings);
        }
        hosts.push(host);
        links.extend(own.into_iter().filter(|link| link.from.max(link.to) < seating.ranks_of.len()));
    }
    Ok(Report { findings: judge::judge(&hosts, &links), is_sampled, hosts, links })
}
