//! A parameter file of `-x` lines for Open MPI 4. Only its launcher needs to read it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::{env, fs};

/// Writes the file and returns its path, or `None` if it cannot be written or Open MPI would misread it. The file is
/// named after its text, so jobs side by side never change each other's.
pub(super) fn with_x_lines(items: &[String]) -> Option<String> {
    let text = String::from_iter(items.iter().map(|item| format!("-x {item}\n")));
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let folder = state_folder()?.join("rsfab");
    let path = format!("{}/openmpi4-{:016x}.conf", folder.to_str()?, hasher.finish());
    if !is_plain(&path, "") || !items.iter().all(|item| is_plain(item, "=,:*")) {
        return None;
    }
    if !fs::read_to_string(&path).is_ok_and(|found| found == text) {
        fs::create_dir_all(&folder).ok()?;
        // Another job, perhaps on another host, must never read half of it.
        let draft = format!("{path}.{:x}", fastrand::u64(..));
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).ok()?;
    }
    Some(path)
}

fn state_folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    chosen.or_else(|| Some(env::home_dir().filter(|home| home.is_absolute())?.join(".local/state")))
}

fn is_plain(text: &str, also: &str) -> bool {
    text.chars().all(|each| each.is_ascii_alphanumeric() || "/._-+@".contains(each) || also.contains(each))
}
