//! Open MPI's launcher passes other hosts only its own variables, and those that it is told of.

use std::collections::BTreeSet;
use std::env;

use anyhow::{Result, ensure};

use super::open_mpi::Build;
use super::param_file;
use super::recipe::Variables;
use super::shell::{self, Shell};
use crate::mpi::Kind;

/// Open MPI 5 passes on the variables that match a pattern in this.
pub(super) const HARVESTED: &str = "PMIX_MCA_pmdl_ompi_include_envars";
/// Open MPI 4 passes on the variables that this one lists. While it is set, `mpiexec` refuses every `-x`.
pub(super) const LISTED: &str = "OMPI_MCA_mca_base_env_list";
/// This holds the character that separates the items of [`LISTED`], and of no other list.
pub(super) const DELIMITER: &str = "OMPI_MCA_mca_base_env_list_delimiter";
/// This lists Open MPI 4's parameter files. Their `-x` lines add to those of `--tune` files and of the command line.
pub(super) const FILES: &str = "OMPI_MCA_mca_base_param_files";
/// Open MPI 4 gathers the `-x` lines of all files in this variable, so setting it replaces them.
pub(super) const GATHERED: &str = "OMPI_MCA_mca_base_env_list_internal";

/// Adds the variable that makes the launcher pass on the others.
pub(super) fn add(variables: &mut Variables, kind: Kind, build: Option<&Build>, shell: &Shell) -> Result<()> {
    match kind {
        Kind::Openmpi4 => add_list(variables, build, shell),
        Kind::Openmpi5 => {
            let names =
                variables.keys().filter(|name| !name.starts_with("OMPI_") && !name.starts_with("FI_"));
            let patterns = ["OMPI_*", "OPAL_*", "FI_*"].map(String::from).into_iter().chain(names.cloned());
            variables.insert(HARVESTED.to_owned(), shell.prepended(HARVESTED, &Vec::from_iter(patterns))?);
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Open MPI 4 stops at a listed name that is unset, so what the user or the site has listed stays in front.
fn add_list(variables: &mut Variables, build: Option<&Build>, shell: &Shell) -> Result<()> {
    let current = |name| anyhow::Ok(shell.get(name)?.or_else(|| build?.parameter(name).map(String::from)));
    if let Some(list) = current(LISTED)? {
        let delimiter = current(DELIMITER)?.unwrap_or_else(|| ";".to_owned());
        ensure!(delimiter.len() == 1, "{DELIMITER} must be one character, not {delimiter:?}");
        let items = items(variables, shell, &delimiter)?;
        variables.insert(LISTED.to_owned(), appended(&list, &items, &delimiter));
        // The delimiter is exported because it may come from a file, and `--undo` needs to know it.
        variables.insert(DELIMITER.to_owned(), delimiter);
        return Ok(());
    }
    let items = items(variables, shell, ";")?;
    if shell.get(GATHERED)?.is_none()
        && let Some(files) = current(FILES)?
        && let Some(ours) = param_file::with_x_lines(&items)
    {
        // Our file goes first, because Open MPI reads the list from its end.
        variables.insert(FILES.to_owned(), format!("{ours},{files}"));
    } else {
        variables.insert(GATHERED.to_owned(), appended(&current(GATHERED)?.unwrap_or_default(), &items, ";"));
    }
    Ok(())
}

/// Returns an item for each variable that must be passed on. Those that a job is likeliest to unset come last.
fn items(recipe: &Variables, shell: &Shell, delimiter: &str) -> Result<Vec<String>> {
    let mut passed =
        Vec::from_iter(recipe.clone().into_iter().filter(|(name, _)| !name.starts_with("OMPI_")));
    passed.sort_by_key(|(name, _)| name.starts_with("FI_"));
    for name in libfabric_names().into_iter().filter(|name| !recipe.contains_key(name)) {
        passed.extend(shell.get(&name)?.map(|value| (name, value)));
    }
    let item_for = |(name, value): (String, String)| {
        // Open MPI cuts a value at an equals sign, unless the value is given in the list.
        let item = if value.contains('=') { format!("{name}={value}") } else { name };
        ensure!(
            !item.contains(delimiter),
            "Open MPI 4 cannot pass on {item}, since it splits at {delimiter:?}"
        );
        Ok(item)
    };
    passed.into_iter().map(item_for).collect()
}

/// Returns the names of the variables of libfabric and its providers that are set.
fn libfabric_names() -> BTreeSet<String> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with("FI_") && shell::is_identifier(name)).collect()
}

fn appended(list: &str, items: &[String], delimiter: &str) -> String {
    let others = list.split(delimiter).filter(|other| !other.is_empty());
    Vec::from_iter(others.chain(items.iter().map(String::as_str))).join(delimiter)
}
