//! Turns the rounds' times into figures, and into rsfab's ratio to the best other provider.

use std::collections::BTreeMap;

use serde::Serialize;

use super::RSFAB;
use super::provider::Provider;
use super::traffic::{Measurement, Pattern};
use crate::measure::median;

/// A stream of shorter messages is given as a rate, since its cost hardly depends on their size.
const SHORTEST_FOR_BANDWIDTH: usize = 4 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) enum Quantity {
    #[serde(rename = "latency_us")]
    Latency,
    #[serde(rename = "million_messages_s")]
    Rate,
    #[serde(rename = "bandwidth_gb_s")]
    Bandwidth,
}

/// One measurement's results, for every provider that has not failed.
#[derive(Serialize)]
pub(super) struct Row {
    pub quantity: Quantity,
    pub size: usize,
    pub figures: BTreeMap<String, Figure>,
    pub ratio: Option<Ratio>,
}

#[derive(Serialize)]
pub(super) struct Figure {
    pub median: f64,
    pub rounds: Vec<f64>,
}

/// How many times as fast rsfab is as the best other provider.
#[derive(Serialize)]
pub(super) struct Ratio {
    pub to: String,
    pub of_medians: f64,
    /// These two are the extremes of the ratios within single rounds.
    pub lowest: f64,
    pub highest: f64,
}

/// One provider's seconds for a message, in each round.
struct Times<'a> {
    provider: &'a str,
    rounds: Vec<f64>,
    median: f64,
}

impl Row {
    /// `index` is the measurement's place in a round.
    pub(super) fn new(
        index: usize,
        Measurement { pattern, size }: Measurement,
        providers: &[Provider],
    ) -> Self {
        let quantity = match pattern {
            Pattern::PingPong => Quantity::Latency,
            Pattern::Stream if size < SHORTEST_FOR_BANDWIDTH => Quantity::Rate,
            Pattern::Stream => Quantity::Bandwidth,
        };
        let in_unit = |seconds: f64| match quantity {
            Quantity::Latency => seconds * 1e6,
            Quantity::Rate => 1e-6 / seconds,
            Quantity::Bandwidth => size as f64 * 1e-9 / seconds,
        };
        let times = Vec::from_iter(providers.iter().filter_map(|provider| {
            let rounds: Vec<_> = provider.rounds.iter().map(|round| round[index]).collect();
            Some(Times { provider: &provider.name, median: median(rounds.iter().copied())?, rounds })
        }));
        let figures = times.iter().map(|times| {
            let rounds = times.rounds.iter().copied().map(in_unit).collect();
            (times.provider.to_owned(), Figure { median: in_unit(times.median), rounds })
        });
        Self { quantity, size, figures: figures.collect(), ratio: ratio(&times) }
    }
}

fn ratio(times: &[Times]) -> Option<Ratio> {
    let own = times.iter().find(|times| times.provider == RSFAB)?;
    let others = times.iter().filter(|times| times.provider != RSFAB);
    let best = others.min_by(|one, other| one.median.total_cmp(&other.median))?;
    let in_rounds = best.rounds.iter().zip(&own.rounds).map(|(theirs, ours)| theirs / ours);
    Some(Ratio {
        to: best.provider.to_owned(),
        of_medians: best.median / own.median,
        lowest: in_rounds.clone().reduce(f64::min)?,
        highest: in_rounds.reduce(f64::max)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(pattern: Pattern, size: usize) -> Row {
        let timed: [(&str, &[f64]); 4] =
            [(RSFAB, &[1.0, 2.0, 8.0]), ("slow", &[1.0, 9.0, 9.0]), ("fast", &[4.0; 3]), ("failed", &[])];
        let providers = timed.map(|(name, times)| Provider {
            name: name.into(),
            rounds: times.iter().map(|time| vec![0.0, time * 1e-6]).collect(),
            ..Provider::default()
        });
        Row::new(1, Measurement { pattern, size }, &providers)
    }

    #[test]
    fn each_quantity_has_its_unit_and_a_ratio_over_one_favours_rsfab() {
        for (row, quantity, expected) in [
            (row(Pattern::PingPong, 8), Quantity::Latency, 2.0),
            (row(Pattern::Stream, 8), Quantity::Rate, 0.5),
            (row(Pattern::Stream, 10_000), Quantity::Bandwidth, 5.0),
        ] {
            assert_eq!(row.quantity, quantity);
            assert!((row.figures[RSFAB].median - expected).abs() < 1e-9);
            assert!(!row.figures.contains_key("failed"));
            let Ratio { to, of_medians, lowest, highest } = row.ratio.unwrap();
            assert_eq!((to.as_str(), of_medians, lowest, highest), ("fast", 2.0, 0.5, 4.0));
        }
    }
}
