//! Finds the hosts that cannot be reached, are slow or differ. It only reads the results, and does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::rank_info::Host;
use super::report::Link;
use crate::findings::Findings;
use crate::measure::{Figures, median};

/// A finding lists this many names or pairs, and only counts the rest.
const MOST_LISTED: usize = 8;
const OPEN_THE_WAY: &str = "let UDP in (FI_RSFAB_PORTS narrows the ports), check routes and the MTU, \
                            or choose the network with FI_RSFAB_IFACE";
const CHECK_THE_LINK: &str = "check the link's speed, its error counters, and what else is running";

/// A figure by which a link can be slow.
struct Metric {
    name: &'static str,
    /// This turns a link's figures into a number that is higher the slower the link is.
    cost: fn(&Figures) -> f64,
    shown: fn(f64) -> String,
    /// A link is slow if its cost is over this many times the usual one. Latency gets more room, since it varies with
    /// the number of switches on the way.
    tolerance: f64,
}

const METRICS: [Metric; 2] = [
    Metric {
        name: "bandwidth",
        cost: |figures| figures.bandwidth_mb_s.recip(),
        shown: |cost| format!("{:.0} MB/s", cost.recip()),
        tolerance: 2.0,
    },
    Metric {
        name: "latency",
        cost: |figures| figures.latency_us,
        shown: |cost| format!("{cost:.1} us"),
        tolerance: 4.0,
    },
];

fn listed(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    match items.split_at_checked(MOST_LISTED) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

pub(super) fn diagnose(hosts: &[Host], links: &[Link]) -> Findings {
    let mut diagnosis = Diagnosis { hosts, findings: Findings::default() };
    diagnosis.own_reports();
    diagnosis.differences();
    for link in links.iter().filter(|link| link.from == link.to) {
        if let Some(error) = &link.error {
            let problem = format!("two processes on {} cannot talk: {error}", hosts[link.from].name);
            diagnosis.findings.fault(problem, "run `rsfab doctor` there");
        }
    }
    let between: Vec<_> = links.iter().filter(|link| link.from != link.to).collect();
    diagnosis.failures(&between);
    let working: Vec<_> = between.into_iter().filter(|link| link.figures.is_some()).collect();
    diagnosis.fallbacks(&working);
    for metric in &METRICS {
        diagnosis.slowness(&working, metric);
    }
    if hosts.len() == 1 {
        diagnosis.findings.warn(
            "every process is on one host, so no network was tested",
            "start one on each host, as with `srun --ntasks-per-node 1`, `--map-by node` or `-ppn 1`",
        );
    }
    diagnosis.findings
}

/// Bad links, divided between the hosts that explain them and the rest.
struct Blame<'a> {
    hosts: BTreeMap<usize, Vec<&'a Link>>,
    unexplained: Vec<&'a Link>,
}

/// A host is to blame if all that it sends is bad, or all that it receives, while some link between others is good.
fn blame<'a>(links: &[&'a Link], is_bad: impl Fn(&Link) -> bool) -> Blame<'a> {
    let (bad, good): (Vec<&Link>, Vec<&Link>) = links.iter().partition(|link| is_bad(link));
    let sends_well: BTreeSet<_> = good.iter().map(|link| link.from).collect();
    let receives_well: BTreeSet<_> = good.iter().map(|link| link.to).collect();
    let others_work = |host| good.iter().any(|link| link.from != host && link.to != host);
    let mut blame = Blame { hosts: BTreeMap::new(), unexplained: Vec::new() };
    for link in bad {
        let ends = [(link.from, &sends_well), (link.to, &receives_well)];
        let mut is_explained = false;
        for (host, healthy) in ends {
            if !healthy.contains(&host) && others_work(host) {
                blame.hosts.entry(host).or_default().push(link);
                is_explained = true;
            }
        }
        if !is_explained {
            blame.unexplained.push(link);
        }
    }
    blame
}

/// The findings so far. Each of its methods looks for one kind of problem, and adds what it finds.
struct Diagnosis<'a> {
    hosts: &'a [Host],
    findings: Findings,
}

impl Diagnosis<'_> {
    fn pairs(&self, links: &[&Link]) -> String {
        let pairs: BTreeSet<_> =
            links.iter().map(|link| (link.from.min(link.to), link.from.max(link.to))).collect();
        listed(
            pairs
                .into_iter()
                .map(|(one, other)| format!("{} and {}", self.hosts[one].name, self.hosts[other].name)),
        )
    }

    fn own_reports(&mut self) {
        let mut errors = BTreeMap::<_, Vec<_>>::new();
        for Host { name, error, warnings, .. } in self.hosts {
            if let Some(error) = error {
                errors.entry(error).or_default().push(name.clone());
            }
            for warning in warnings {
                self.findings.warn(format!("{name}: {warning}"), "run `rsfab doctor` there");
            }
        }
        for (error, names) in errors {
            self.findings.fault(
                format!("{} cannot open an endpoint: {error}", listed(names)),
                "run `rsfab doctor` there",
            );
        }
    }

    fn differences(&mut self) {
        let hosts: Vec<_> = self.hosts.iter().filter(|host| host.error.is_none()).collect();
        let subjects: BTreeSet<_> = hosts.iter().flat_map(|host| host.traits.keys()).collect();
        for subject in subjects {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for host in &hosts {
                let value = host.traits.get(subject).map_or("unset", String::as_str);
                groups.entry(value).or_default().push(host.name.clone());
            }
            let mut groups = Vec::from_iter(groups);
            groups.sort_by_key(|(_, names)| names.len());
            let Some((usual, majority)) = groups.pop() else { continue };
            for (value, names) in groups {
                self.findings.warn(
                    format!(
                        "{subject} differs: {value} on {}, but {usual} on {}",
                        listed(names),
                        listed(majority.clone())
                    ),
                    "make it the same on every host",
                );
            }
        }
    }

    fn failures(&mut self, links: &[&Link]) {
        let cause = |links: &[&Link]| {
            // The end that only waited knows less than the one that saw what went wrong.
            let errors = links.iter().filter_map(|link| link.error.clone());
            errors.min_by_key(|error| error.starts_with("no answer")).unwrap_or_default()
        };
        let Blame { hosts, unexplained } = blame(links, |link| link.error.is_some());
        for (host, links) in hosts {
            let name = &self.hosts[host].name;
            self.findings.fault(
                format!("{name} cannot be reached: {}", cause(&links)),
                format!("on {name}, {OPEN_THE_WAY}"),
            );
        }
        if !unexplained.is_empty() {
            let problem =
                format!("no data passes between {}: {}", self.pairs(&unexplained), cause(&unexplained));
            self.findings.fault(problem, format!("on both, {OPEN_THE_WAY}"));
        }
    }

    fn fallbacks(&mut self, links: &[&Link]) {
        const CURE: &str = "run `rsfab doctor` there, and compare the RDMA ports, GIDs and subnets";
        let is_on_udp = |link: &Link| link.figures.as_ref().is_some_and(|figures| figures.path == "udp");
        if links.iter().all(|link| is_on_udp(link)) {
            return;
        }
        let Blame { hosts, unexplained } = blame(links, is_on_udp);
        for host in hosts.into_keys() {
            self.findings
                .warn(format!("{} is reached by UDP, unlike the others", self.hosts[host].name), CURE);
        }
        if !unexplained.is_empty() {
            self.findings.warn(format!("UDP is used only between {}", self.pairs(&unexplained)), CURE);
        }
    }

    /// The usual cost is the median of each host's best, since among three hosts most links touch the slow one.
    fn slowness(&mut self, links: &[&Link], &Metric { name, cost, shown, tolerance }: &Metric) {
        let cost = |link: &Link| link.figures.as_ref().map_or(f64::INFINITY, cost);
        let mut bests = BTreeMap::new();
        for link in links {
            let best = bests.entry(link.from).or_insert(f64::INFINITY);
            *best = cost(link).min(*best);
        }
        let Some(usual) = median(bests.into_values()) else { return };
        let compared = |links: &[&Link]| {
            let own = median(links.iter().map(|link| cost(link))).unwrap_or(usual);
            format!("{name} {}, where {} is usual", shown(own), shown(usual))
        };
        let Blame { hosts, unexplained } = blame(links, |link| cost(link) > usual * tolerance);
        for (host, links) in hosts {
            let host = &self.hosts[host].name;
            self.findings.fault(
                format!("{host} is slow: {}", compared(&links)),
                format!("on {host}, {CHECK_THE_LINK}"),
            );
        }
        if !unexplained.is_empty() {
            let problem =
                format!("it is slow between {}: {}", self.pairs(&unexplained), compared(&unexplained));
            self.findings.warn(problem, CHECK_THE_LINK);
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Result, bail};

    use super::*;

    fn hosts(count: usize) -> Vec<Host> {
        (0..count).map(|number| Host { name: format!("n{number}"), ..Host::default() }).collect()
    }

    fn figures(path: &str, latency_us: f64, bandwidth_mb_s: f64) -> Result<Figures> {
        Ok(Figures { path: path.into(), latency_us, bandwidth_mb_s })
    }

    /// Returns the problems that are found when the links that `is_odd` picks give `odd`, and the others vary a little.
    fn problems(
        hosts: &[Host],
        is_odd: fn(usize, usize) -> bool,
        odd: fn() -> Result<Figures>,
    ) -> Vec<String> {
        let pairs = (0..hosts.len()).flat_map(|from| (0..hosts.len()).map(move |to| (from, to)));
        let links = pairs.filter(|(from, to)| from != to).map(|(from, to)| {
            let usual = figures("verbs", 1.0 + (from % 3) as f64 / 2.0, 1000.0 - (to % 2) as f64 * 100.0);
            Link::new(from, to, if is_odd(from, to) { odd() } else { usual })
        });
        diagnose(hosts, &Vec::from_iter(links)).0.into_iter().map(|finding| finding.problem).collect()
    }

    fn silence() -> Result<Figures> {
        bail!("no answer")
    }

    #[test]
    fn an_even_cluster_is_healthy() {
        (2..9).for_each(|count| assert_eq!(problems(&hosts(count), |_, _| false, silence), [""; 0]));
    }

    #[test]
    fn an_unreachable_host_is_blamed_and_its_partners_are_not() {
        for count in [3, 4, 40] {
            let found = problems(&hosts(count), |from, to| from == 1 || to == 1, silence);
            assert_eq!(found, ["n1 cannot be reached: no answer"]);
        }
    }

    #[test]
    fn no_host_is_blamed_without_evidence() {
        let pair = ["no data passes between n0 and n1: no answer"];
        assert_eq!(problems(&hosts(2), |_, _| true, silence), pair);
        assert_eq!(problems(&hosts(5), |from, to| from + to == 1, silence), pair);
        assert!(problems(&hosts(9), |_, _| true, silence)[0].ends_with("and 28 more: no answer"));
    }

    #[test]
    fn a_slow_host_is_found_in_either_direction() {
        let directions: [fn(usize, usize) -> bool; 3] =
            [|from, _| from == 2, |_, to| to == 2, |from, to| from == 2 || to == 2];
        for (count, is_odd) in
            [3, 4, 12].into_iter().flat_map(|count| directions.map(|is_odd| (count, is_odd)))
        {
            let found = problems(&hosts(count), is_odd, || figures("verbs", 1.0, 100.0));
            assert!(found.len() == 1 && found[0].starts_with("n2 is slow: bandwidth 100 MB/s"), "{found:?}");
            let found = problems(&hosts(count), is_odd, || figures("verbs", 50.0, 1000.0));
            assert!(found.len() == 1 && found[0].starts_with("n2 is slow: latency 50.0 us"), "{found:?}");
        }
    }

    #[test]
    fn the_host_that_differs_is_named() {
        let mut hosts = hosts(3);
        hosts[0].traits.insert("MTU".into(), "9000".into());
        let found = problems(&hosts, |from, to| from == 0 || to == 0, || figures("udp", 1.0, 1000.0));
        assert_eq!(
            found,
            ["MTU differs: 9000 on n0, but unset on n1, n2", "n0 is reached by UDP, unlike the others"]
        );
    }
}
