//! The user's variables, and the record that lets `rsfab env` take its own back.

use std::collections::BTreeMap;
use std::env::{self, VarError};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::forwarding;
use super::recipe::Variables;

const RECORD: &str = "RSFAB_ENV_UNDO";

/// Changes to an environment, by variable. A value of `None` unsets its variable.
pub(crate) type Changes = BTreeMap<String, Option<String>>;

/// What the record keeps of one variable: its value before `rsfab env`, and the value that was set.
#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<String>,
    set: String,
}

/// The environment as it would be had `rsfab env` never run. Every recipe starts from this, so none leaves anything
/// to the next.
pub(crate) struct Shell {
    undoing: Changes,
}

impl Shell {
    pub(crate) fn read() -> Result<Self> {
        let Some(text) = variable(RECORD)? else { return Ok(Self { undoing: Changes::new() }) };
        let record = serde_json::from_str::<BTreeMap<String, Entry>>(&text)
            .ok()
            .filter(|record| record.keys().all(|name| is_identifier(name)))
            .with_context(|| format!("{RECORD} is not as `rsfab env` left it; unset it"))?;
        let mut undoing = Changes::from([(RECORD.to_owned(), None)]);
        for (name, entry) in record {
            let own = entry.taken_back(variable(&name)?, separator_of(&name).as_deref());
            undoing.insert(name, own);
        }
        Ok(Self { undoing })
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<String>> {
        self.undoing.get(name).map_or_else(|| variable(name), |own| Ok(own.clone()))
    }

    /// Returns the list in the variable `name`, with `items` at its front and nowhere else.
    pub(crate) fn prepended(&self, name: &str, items: &[String]) -> Result<String> {
        let separator = &*separator_of(name).context("the variable is not a list")?;
        let former = self.get(name)?.unwrap_or_default();
        let items = Vec::from_iter(items.iter().map(String::as_str));
        let others = former.split(separator).filter(|other| !other.is_empty() && !items.contains(other));
        Ok(Vec::from_iter(items.iter().copied().chain(others)).join(separator))
    }

    /// Returns the changes that undo the last recipe.
    pub(crate) fn undoing(&self) -> Changes {
        self.undoing.clone()
    }

    /// Returns the changes that undo the last recipe, set `variables`, and record what those were before.
    pub(crate) fn setting(&self, variables: Variables) -> Result<Changes> {
        let mut changes = self.undoing();
        let mut record = BTreeMap::new();
        for (name, set) in variables {
            changes.insert(name.clone(), Some(set.clone()));
            let was = self.get(&name)?;
            record.insert(name, Entry { was, set });
        }
        changes.insert(RECORD.to_owned(), Some(serde_json::to_string(&record)?));
        Ok(changes)
    }
}

impl Entry {
    /// Returns what the variable should be once the recipe is undone. A value that the user has changed since is kept,
    /// and from a list only the items that the recipe added are taken out.
    fn taken_back(self, now: Option<String>, separator: Option<&str>) -> Option<String> {
        match (now, separator) {
            (Some(now), _) if now == self.set => self.was,
            (Some(now), Some(separator)) => {
                let was = self.was.unwrap_or_default();
                let holds = |list: &str, item| list.split(separator).any(|other| other == item);
                let kept = now.split(separator).filter(|item| holds(&was, *item) || !holds(&self.set, *item));
                Some(Vec::from_iter(kept).join(separator))
            }
            (now, _) => now,
        }
    }
}

fn separator_of(name: &str) -> Option<String> {
    match name {
        "FI_PROVIDER_PATH" | "UCX_PLUGIN_PATH" | "LD_PRELOAD" => Some(":".into()),
        forwarding::HARVESTED | forwarding::FILES => Some(",".into()),
        forwarding::GATHERED => Some(";".into()),
        forwarding::LISTED => Some(env::var(forwarding::DELIMITER).unwrap_or_else(|_| ";".into())),
        _ => None,
    }
}

fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Err(VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
        value => Ok(value.ok()),
    }
}

/// Returns whether `name` is safe as a variable's name, which goes to the shell unquoted.
pub(super) fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|each| each.is_ascii_alphanumeric() || each == '_')
}
