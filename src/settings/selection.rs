//! Lists that choose or exclude interfaces, devices and paths, as UCX and NCCL spell them.

use ipnet::IpNet;

use super::parse::is_auto;

/// What a list asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Selection<T> {
    #[default]
    Any,
    /// Only these may be used, and the best comes first.
    Only(Vec<T>),
    AllBut(Vec<T>),
}

/// How much of a name must match, where no `*` says so.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    Whole,
    /// The start must match, as in NCCL, where `^docker` excludes `docker0`. A number is not cut, so `^mlx5_1` spares
    /// `mlx5_10`, as in UCX.
    Stem,
    /// The start must match, wherever it ends.
    Start,
}

/// The name of an interface or a device, or the start of several.
#[derive(Clone, Debug, PartialEq)]
pub struct NamePattern {
    /// The text is kept in lower case.
    text: String,
    reach: Reach,
}

impl NamePattern {
    /// Returns the pattern that only this name matches.
    pub fn exactly(name: &str) -> Self {
        Self { text: name.to_lowercase(), reach: Reach::Whole }
    }

    pub(super) fn parse(text: &str, reach: Reach) -> Option<Self> {
        let start = text.trim_end_matches('*');
        // A list such as `!docker0,lo` was meant to exclude, and must not select `lo`.
        let has_stray_mark = start.contains(['/', '*', '^', '=', '!', '~']);
        if text.is_empty() || has_stray_mark || is_auto(text) {
            return None;
        }
        Some(Self { text: start.to_lowercase(), reach: if start == text { reach } else { Reach::Start } })
    }

    pub fn matches(&self, name: &str) -> bool {
        let is_digit = |letter: char| letter.is_ascii_digit();
        name.to_lowercase().strip_prefix(&self.text).is_some_and(|rest| match self.reach {
            Reach::Whole => rest.is_empty(),
            Reach::Stem => !(self.text.ends_with(is_digit) && rest.starts_with(is_digit)),
            Reach::Start => true,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum InterfaceChoice {
    Name(NamePattern),
    Subnet(IpNet),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceChoice {
    pub pattern: NamePattern,
    /// This is `None` for all of the device's ports.
    pub port: Option<u8>,
}

/// Takes `mark` from the front of the first item, or of every item, and returns whether it was there. It returns `None`
/// if the list is empty, or if only some of the later items have the mark.
fn take_mark(items: &mut Vec<&str>, mark: char) -> Option<bool> {
    let marked = items.iter().filter(|item| item.starts_with(mark)).count();
    let is_first_marked = items.first()?.starts_with(mark);
    if marked != usize::from(is_first_marked) && marked != items.len() {
        return None;
    }
    for item in items.iter_mut() {
        *item = item.strip_prefix(mark).unwrap_or(item);
    }
    items.retain(|item| !item.is_empty());
    Some(is_first_marked)
}

impl<T> Selection<T> {
    /// A `^` at the front makes the whole list one of exclusions, and an `=` after it makes its names exact.
    pub(super) fn parse(text: &str, item: impl Fn(&str, Reach) -> Option<T>) -> Option<Self> {
        let mut items: Vec<&str> = text.split([',', ' ', '\t']).filter(|item| !item.is_empty()).collect();
        let excludes = take_mark(&mut items, '^')?;
        let is_exact = take_mark(&mut items, '=')?;
        if items.is_empty() {
            return None;
        }
        if items.len() == 1 && is_auto(items[0]) {
            return (!excludes).then_some(Self::Any);
        }
        let reach = if excludes && !is_exact { Reach::Stem } else { Reach::Whole };
        let items = items.into_iter().map(|text| item(text, reach)).collect::<Option<_>>()?;
        Some(if excludes { Self::AllBut(items) } else { Self::Only(items) })
    }
}
