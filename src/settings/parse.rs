//! Parsers for values as people type them. Each is given trimmed text, and returns `None` if that is bad.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use super::selection::NamePattern;
use super::{
    CongestionSignals, CudaUse, DeviceChoice, GidChoice, InterfaceChoice, Paths, Selection, Shortcut,
};

pub(super) fn switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "1" | "y" | "yes" | "on" | "true" => Some(true),
        "0" | "n" | "no" | "off" | "false" => Some(false),
        _ => None,
    }
}

pub(super) fn cuda_use(text: &str) -> Option<CudaUse> {
    if text.eq_ignore_ascii_case("always") {
        return Some(CudaUse::Always);
    }
    switch(text).map(|is_on| if is_on { CudaUse::WhenAsked } else { CudaUse::Off })
}

pub(super) fn congestion(text: &str) -> Option<CongestionSignals> {
    match text.to_ascii_lowercase().as_str() {
        "delay" => Some(CongestionSignals::Delay),
        "loss" => Some(CongestionSignals::LossOnly),
        _ => None,
    }
}

pub(super) fn shortcut(text: &str) -> Option<Shortcut> {
    if text.eq_ignore_ascii_case("always") {
        return Some(Shortcut::Always);
    }
    let is_on = is_auto(text) || switch(text)?;
    Some(if is_on { Shortcut::WhereFaster } else { Shortcut::Off })
}

pub(super) fn size(text: &str) -> Option<usize> {
    parse_size::Config::new().with_binary().parse_size(text).ok()?.try_into().ok()
}

pub(super) fn size_or_auto(text: &str) -> Option<Option<usize>> {
    if is_auto(text) { Some(None) } else { size(text).map(Some) }
}

pub(super) fn time(text: &str) -> Option<Duration> {
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
    humantime::parse_duration(&(text.to_lowercase() + unit)).ok().filter(|time| !time.is_zero())
}

pub(super) fn paths(text: &str) -> Option<Paths> {
    let named = |name: &str, _| {
        if is_auto(name) { Some(Paths::all()) } else { Paths::from_name(&name.to_uppercase()) }
    };
    let paths = match Selection::parse(text, named)? {
        Selection::Any => Paths::all(),
        Selection::Only(listed) => Paths::from_iter(listed),
        Selection::AllBut(listed) => Paths::all() - Paths::from_iter(listed),
    };
    (!paths.is_empty()).then_some(paths)
}

pub(super) fn interfaces(text: &str) -> Option<Selection<InterfaceChoice>> {
    Selection::parse(text, |item, reach| match subnet(item) {
        Some(subnet) => Some(InterfaceChoice::Subnet(subnet)),
        None => NamePattern::parse(item, reach).map(InterfaceChoice::Name),
    })
}

pub(super) fn ports(text: &str) -> Option<Option<RangeInclusive<u16>>> {
    if is_auto(text) {
        return Some(None);
    }
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ports = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*ports.start() > 0 && !ports.is_empty()).then_some(Some(ports))
}

pub(super) fn is_auto(text: &str) -> bool {
    ["any", "all", "auto"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn subnet(text: &str) -> Option<IpNet> {
    text.parse().or(text.parse::<IpAddr>().map(IpNet::from)).ok()
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub(super) fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let text = text.to_lowercase();
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
        .ok()?
        .try_into()
        .ok()
}

pub(super) fn devices(text: &str) -> Option<Selection<DeviceChoice>> {
    Selection::parse(text, |item, reach| {
        let (name, port) = match item.split_once(':') {
            Some((name, port)) => (name, Some(number(port).filter(|&port| port > 0)?)),
            None => (item, None),
        };
        Some(DeviceChoice { pattern: NamePattern::parse(name, reach)?, port })
    })
}

pub(super) fn gid(text: &str) -> Option<GidChoice> {
    if is_auto(text) {
        return Some(GidChoice::Auto);
    }
    number(text).map(GidChoice::Index).or_else(|| subnet(text).map(GidChoice::Subnet))
}

pub(super) fn traffic_class(text: &str) -> Option<Option<u8>> {
    if is_auto(text) { Some(None) } else { number(text).map(Some) }
}

/// Parses a partition key. Its top bit only marks full membership, so the other bits must not all be 0.
pub(super) fn partition(text: &str) -> Option<Option<u16>> {
    if is_auto(text) { Some(None) } else { number::<u16>(text).filter(|key| key << 1 != 0).map(Some) }
}
