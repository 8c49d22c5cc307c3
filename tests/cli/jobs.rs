//! Job scripts as users write them: the MPI on `PATH`, `eval "$(rsfab env)"`, and its own launcher.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Result, ensure};
use rsfab_tests::mpi::{Layout, Mpi, Recipe, checker, failed_start};
use rsfab_tests::{Finished, Job, plugin_dir};

use crate::rig;

const BOTH: [&str; 2] = ["host-a", "host-b"];
const PROVIDER: &str = "librsfab_fi.so";
const UCX_TRANSPORT: &str = "libuct_rsfab.so.0";
const SET_UP: &str = r#"eval "$("$RSFAB" env)""#;

/// Runs `line` on the first host. `$CHECK` is the checker, and the second host inherits no environment.
fn script(mpi: Mpi, line: &str) -> Result<Job> {
    Ok(rig::with_module(rig::on_three_hosts("true", line)?, mpi)?
        .env("CHECK", checker::program(mpi)?)
        .env("FI_RSFAB_STATS", "1")
        // Only because ranks may outnumber cores.
        .env("OMPI_MCA_mpi_yield_when_idle", "1")
        .env("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"))
}

/// A launch on two hosts in which each rank first insists on the variable that `passing` gives it.
fn launch(mpi: Mpi, passing: &str) -> String {
    let rank = r#"sh -c 'test "$OWN" = "a b" && exec "$0" typed_matched_receives' "$CHECK""#;
    format!("{} {passing} {rank}", rig::launcher(mpi, &BOTH, 2))
}

fn launch_with_own_variable(mpi: Mpi) -> String {
    launch(mpi, if mpi.has_mpich_abi() { "-env OWN 'a b'" } else { "-x OWN='a b'" })
}

fn judge(job: Finished, mpi: Mpi, recipe: Recipe) -> Result<()> {
    let remote_bytes =
        checker::judge(job, mpi, recipe, Layout::TwoHosts { ranks_on_each: 2, loss_percent: 0 })?;
    ensure!(remote_bytes > 0, "nothing passed between the hosts");
    Ok(())
}

/// A second run and the user's own `-x` do no harm.
pub(crate) fn exports_suffice(mpi: Mpi, options: &str) -> Result<()> {
    let line =
        format!(r#"{SET_UP} && eval "$("$RSFAB" env {options})" && {}"#, launch_with_own_variable(mpi));
    judge(script(mpi, &line)?.run()?, mpi, Recipe::Default)
}

/// Open MPI 4 refuses a second list beside the user's.
pub(crate) fn join_the_users_own_list() -> Result<()> {
    let job = script(Mpi::Open4, &format!("{SET_UP} && {}", launch(Mpi::Open4, "")))?;
    judge(job.env("OWN", "a b").env("OMPI_MCA_mca_base_env_list", "OWN").run()?, Mpi::Open4, Recipe::Default)
}

/// The same goes for a list in Open MPI's own files.
pub(crate) fn join_the_sites_list() -> Result<()> {
    let home = tempfile::tempdir()?;
    fs::create_dir(home.path().join(".openmpi"))?;
    fs::write(home.path().join(".openmpi/mca-params.conf"), "mca_base_env_list = SITE=1\n")?;
    let launcher = rig::launcher(Mpi::Open4, &BOTH, 1);
    for options in ["", "--all-traffic"] {
        let rank = r#"sh -c 'echo "got $SITE $FI_RSFAB_STATS ${UCX_TLS:-$FI_PROVIDER}"'"#;
        let job = script(Mpi::Open4, &format!(r#"eval "$("$RSFAB" env {options})" && {launcher} {rank}"#))?;
        let job = job.env("HOME", home.path()).run()?.success()?;
        ensure!(job.stdout.matches("got 1 1 rsfab").count() == 2, "a host lacks a variable: {job}");
    }
    Ok(())
}

/// Each of two ranks of Open MPI 4 must expand `shown` to `expected`. `conf` is the user's parameter file.
fn both_hosts_get(conf: &str, steps: &str, flags: &str, shown: &str, expected: &str) -> Result<()> {
    let home = tempfile::tempdir()?;
    fs::create_dir(home.path().join(".openmpi"))?;
    fs::write(home.path().join(".openmpi/mca-params.conf"), conf)?;
    fs::write(home.path().join("tuning"), "-x TUNED=2\n")?;
    let launcher = rig::launcher(Mpi::Open4, &BOTH, 1);
    let line = format!(r#"{steps} && {launcher} {flags} sh -c 'echo "got {shown}."'"#);
    let job = script(Mpi::Open4, &line)?.env("HOME", home.path()).run()?.success()?;
    ensure!(job.stdout == format!("got {expected}.\n").repeat(2), "expected {expected:?}: {job}");
    Ok(())
}

pub(crate) fn leave_every_x_alone() -> Result<()> {
    let steps = format!("export FI_RSFAB_IFACE==eth0 && {SET_UP} && {SET_UP}");
    let (flags, shown) = ("--tune ~/tuning -x OWN=3", "$SITE $TUNED $OWN $FI_RSFAB_IFACE $UCX_TLS");
    both_hosts_get("-x SITE=1\n", &steps, flags, shown, "1 2 3 =eth0 rsfab,self")
}

/// No file can hold the first value, or be written in that folder.
pub(crate) fn pass_variables_without_a_file() -> Result<()> {
    for (own, value) in [("FI_OWN='a=b c'", "a=b c"), ("FI_OWN=a XDG_STATE_HOME=/dev/null", "a")] {
        let (steps, expected) = (format!("export {own} && {SET_UP}"), format!("1 3 {value} rsfab"));
        both_hosts_get("-x SITE=1\n", &steps, "-x OWN=3", "$SITE $OWN $FI_OWN $FI_PROVIDER", &expected)?;
    }
    Ok(())
}

pub(crate) fn outlast_an_unset_variable() -> Result<()> {
    let steps = format!("{SET_UP} && unset FI_PROVIDER FI_RSFAB_STATS");
    for conf in ["-x SITE=1\n", "mca_base_env_list = SITE=1\n"] {
        both_hosts_get(conf, &steps, "", "$SITE $UCX_TLS", "1 rsfab,self")?;
    }
    Ok(())
}

pub(crate) fn follow_the_lists_delimiter() -> Result<()> {
    let in_a_file = ("mca_base_env_list_delimiter = +\nmca_base_env_list = A=1+B=2\n", "");
    let exported = ("", "export OMPI_MCA_mca_base_env_list_delimiter=+ OMPI_MCA_mca_base_env_list=A=1+B=2;");
    for (conf, own) in [in_a_file, exported] {
        both_hosts_get(conf, &format!("{own} {SET_UP} && {SET_UP}"), "", "$A $B $UCX_TLS", "1 2 rsfab,self")?;
    }
    Ok(())
}

/// A copy of the command with the named plugins beside it.
fn install(folder: &Path, plugins: &[&str]) -> Result<()> {
    fs::copy(rig::command()?, folder.join("rsfab"))?;
    plugins.iter().try_for_each(|name| Ok(symlink(plugin_dir().join(name), folder.join(name))?))
}

/// To UCX, a library that registers no transport is the same as one that has refused its version.
pub(crate) fn go_around_a_ucx_that_refuses(mpi: Mpi) -> Result<()> {
    let folder = tempfile::tempdir()?;
    install(folder.path(), &[PROVIDER])?;
    symlink(plugin_dir().join(PROVIDER), folder.path().join(UCX_TRANSPORT))?;
    let with_copy = |line: &str| script(mpi, line)?.env("RSFAB", folder.path().join("rsfab")).run();
    rig::expect(&with_copy(r#""$RSFAB" env --ucx"#)?, 3, &["does not take the plugin"])?;

    let mut job = with_copy(&format!("{SET_UP} && {}", launch_with_own_variable(mpi)))?;
    let (notice, rest) = job.stderr.split_once('\n').unwrap_or_default();
    ensure!(notice.contains("going through libfabric, since UCX"), "{job}");
    job.stderr = rest.to_owned();
    judge(job, mpi, Recipe::Libfabric)
}

/// Each fault comes after the `eval` unless it says otherwise, and no script looks at the status of that.
pub(crate) fn fail_rather_than_move(mpi: Mpi) -> Result<()> {
    const BAD: &str = "FI_RSFAB_VERIFY=ye";
    let [one_host, two_hosts] = [rig::launcher(mpi, &BOTH[..1], 2), rig::launcher(mpi, &BOTH, 1)];
    let remove = r#"rm "${RSFAB%/*}"/lib*"#;
    // MPICH's launcher overlooks a rank that fails early in MPI_Init, unless a signal ends it.
    let on_the_second =
        format!(r#"sh -c '[ "$(hostname)" = host-a ] || export {BAD}; "$0" "$@" || kill -KILL $$'"#);
    let mut cases = vec![
        (format!("{SET_UP}; {BAD} {one_host}"), "FI_RSFAB_VERIFY"),
        (format!("{SET_UP}; {two_hosts} {on_the_second}"), "FI_RSFAB_VERIFY"),
        (format!("{SET_UP}; {remove}; {one_host}"), ""),
        (format!("{SET_UP}; {remove}; {two_hosts}"), ""),
        (format!("{remove}; {SET_UP}; {two_hosts}"), "is in none of"),
    ];
    if !mpi.has_mpich_abi() {
        let without_ucx = r#"eval "$("$RSFAB" env --libfabric)""#;
        cases.push((format!("export {BAD}; {without_ucx}; {one_host}"), "FI_RSFAB_VERIFY"));
        cases.push((
            format!("export FI_RSFAB_VERIFY=no; {without_ucx}; {BAD} {two_hosts}"),
            "FI_RSFAB_VERIFY",
        ));
    }
    for (line, cause) in cases {
        let folder = tempfile::tempdir()?;
        install(folder.path(), &[PROVIDER, UCX_TRANSPORT])?;
        let job =
            script(mpi, &format!(r#"{line} "$CHECK" blocking"#))?.env("RSFAB", folder.path().join("rsfab"));
        let job = failed_start::expect(mpi, |checker| job.env("CHECK", checker))?;
        ensure!(job.stderr.contains(cause), "expected {cause:?}: {job}");
    }
    Ok(())
}

/// `FI_PROVIDER=rsfab`, and only what makes the MPI use libfabric at all: Debian's own settings turn that off in
/// Open MPI, and conda-forge's MPICH and MVAPICH would take UCX.
pub(crate) fn the_provider_alone_works(mpi: Mpi) -> Result<()> {
    let flags = match mpi {
        Mpi::Open4 => "--mca mtl ofi -x FI_PROVIDER -x FI_PROVIDER_PATH -x FI_RSFAB_STATS",
        Mpi::Open5 => "-x FI_PROVIDER -x FI_PROVIDER_PATH -x FI_RSFAB_STATS",
        Mpi::Intel => "",
        _ => "-genv MPIR_CVAR_CH4_NETMOD ofi",
    };
    let line = format!(r#"{} {flags} "$CHECK" blocking"#, rig::launcher(mpi, &BOTH, 1));
    let layout = Layout::TwoHosts { ranks_on_each: 1, loss_percent: 0 };
    checker::judge(script(mpi, &line)?.over_rsfab()?.run()?, mpi, Recipe::AllTraffic, layout).map(drop)
}
