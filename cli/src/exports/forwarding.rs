//! Open MPI's launcher passes other hosts only its own variables, and those that it is told of.

use std::collections::BTreeSet;
use std::env;

use anyhow::Result;

use super::recipe::Variables;
use super::shell::{self, Shell};
use crate::mpi::Kind;

/// Open MPI 5 passes on the variables that match a pattern in this.
pub const HARVESTED: &str = "PMIX_MCA_pmdl_ompi_include_envars";
/// Open MPI 4's list of names. Its `mpiexec` refuses `-x` beside this one.
pub const LISTED: &str = "OMPI_MCA_mca_base_env_list";
/// Where Open MPI 4 keeps the `-x` lines of a `--tune` file. It takes `-x` beside this list, but not [`LISTED`].
pub const LISTED_BESIDE_X: &str = "OMPI_MCA_mca_base_env_list_internal";

/// Adds the variable that makes the launcher pass on the others. `site_list` is what Open MPI's own files give for
/// [`LISTED`].
pub fn add(variables: &mut Variables, kind: Kind, site_list: Option<&str>, shell: &Shell) -> Result<()> {
    let foreign = variables.iter().filter(|(name, _)| !name.starts_with("OMPI_"));
    let (list, items): (_, Vec<_>) = match kind {
        Kind::Openmpi5 => {
            let names = foreign.map(|(name, _)| name.clone()).filter(|name| !name.starts_with("FI_"));
            (HARVESTED, ["OMPI_*", "OPAL_*", "FI_*"].map(String::from).into_iter().chain(names).collect())
        }
        Kind::Openmpi4 => {
            // Open MPI cuts a value at an equals sign, unless the value is given in the list.
            let item_for = |(name, value): (&String, &String)| {
                if value.contains('=') { format!("{name}={value}") } else { name.clone() }
            };
            // It also stops at a name that is unset. So the user's own settings come last.
            let items = foreign.map(item_for).chain(users_settings(variables, shell));
            match (shell.get(LISTED)?, site_list) {
                (Some(_), _) => (LISTED, items.collect()),
                (None, Some(site_list)) => (LISTED, items.chain([site_list.to_owned()]).collect()),
                (None, None) => (LISTED_BESIDE_X, items.collect()),
            }
        }
        _ => return Ok(()),
    };
    variables.insert(list.to_owned(), shell.prepended(list, &items)?);
    Ok(())
}

/// The variables of libfabric and its providers that are set, other than the recipe's.
fn users_settings(recipe: &Variables, shell: &Shell) -> BTreeSet<String> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(|name| name.starts_with("FI_") && shell::is_identifier(name) && !recipe.contains_key(name))
        .filter(|name| !matches!(shell.get(name), Ok(None)))
        .collect()
}
