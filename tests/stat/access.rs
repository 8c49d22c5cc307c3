//! Who is answered, and who is believed.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use rsfab_tests::plugin;
use serde_json::json;

use crate::stage::{column, command_file, processes, same, says, start, stat};

const OWNER: u32 = 40_001;
const STRANGER: u32 = 40_002;

pub(crate) fn another_user_is_refused(subject: &str) -> Result<()> {
    // The checkout may be out of other users' reach.
    let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
    let program = shell_words::split(subject)?.into_iter().nth_back(1).context("no program")?;
    for (from, to) in [(plugin()?, "librsfab_fi.so"), (command_file(), "rsfab"), (program.into(), "subject")]
    {
        fs::copy(from, dir.path().join(to))?;
    }
    let place = shell_words::quote(dir.path().to_str().context("not UTF-8")?);
    let [pid] = start(&format!(
        "FI_PROVIDER=rsfab FI_PROVIDER_PATH={place} setpriv --reuid {OWNER} --regid {OWNER} --clear-groups {place}/subject idle"
    ))?;
    let ask_as = |user, arguments: &[&str]| {
        let mut command = Command::new(dir.path().join("rsfab"));
        command.arg("stat").args(arguments).uid(user).gid(user);
        command
    };
    let pid = &pid.to_string();
    says(
        ask_as(STRANGER, &[pid]),
        3,
        &[r"^rsfab: cannot ask process \d+: it answers only its own user and root\n$"],
    )?;
    says(ask_as(STRANGER, &[]), 3, &["none of your processes"])?;
    says(ask_as(OWNER, &[]), 0, &["Endpoint"])?;
    says(ask_as(0, &[pid]), 0, &["Endpoint"])
}

pub(crate) fn slow_and_bad_callers(subject: &str) -> Result<()> {
    start::<1>(subject)?;
    let sockets = fs::read_to_string("/proc/net/unix")?;
    let name =
        sockets.split(['@', '\n']).find(|word| word.starts_with("rsfab-stat.")).context("no socket")?;
    let call = |request: &[u8]| {
        let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        stream.write_all(request).map(|()| stream)
    };
    for nonsense in [&b"\xff\n"[..], b"{\"limit\":-1}\n", &[b' '; 5000]] {
        ensure!(call(nonsense)?.read(&mut [0]).unwrap_or(0) == 0, "nonsense is answered");
    }
    let _mute = (0..20).map(|_| call(b"{")).collect::<Result<Vec<_>, _>>()?;
    // These replies are longer than a socket's buffer.
    drop(call(b"{\"limit\":5000}\n")?);
    let mut slow = call(b"{\"limit\":5000}\n")?;
    slow.read_exact(&mut [0])?;
    says(stat(""), 0, &["Posted receives: 5000"])?;
    let mut rest = String::new();
    slow.read_to_string(&mut rest)?;
    ensure!(rest.len() > 500_000 && rest.ends_with("}\n"), "the slow caller got {} bytes", rest.len());
    Ok(())
}

pub(crate) fn an_answer_is_not_trusted(subject: &str) -> Result<()> {
    let [pid] = start(subject)?;
    let pretend = |claimed: u32, replies: Vec<String>| -> Result<()> {
        let listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!("rsfab-stat.{claimed}.0"))?)?;
        thread::spawn(move || {
            for (reply, mut stream) in replies.into_iter().zip(listener.incoming().flatten()) {
                _ = BufReader::new(&stream).read_line(&mut String::new());
                _ = stream.write_all((reply + "\n").as_bytes());
            }
        });
        Ok(())
    };
    let survey = json!({"pid": pid, "host": "\x1b[2J", "build": "", "endpoints": [], "busy": 0, "broken": 0});
    let reply = json!({"version": 1, "survey": survey}).to_string();
    pretend(pid, vec![reply.clone()])?;
    same(&column(&processes(&pid.to_string())?.into(), "name"), json!(["subject"]))?;

    let own = std::process::id();
    pretend(own, vec![reply, r#"{"version":2,"survey":7}"#.to_owned(), "nonsense".to_owned()])?;
    says(stat(&own.to_string()), 0, &[r"on \\u\{1b\}\[2J"])?;
    says(stat(&own.to_string()), 3, &["it answers in version 2"])?;
    says(stat(&own.to_string()), 1, &["its answer cannot be read"])
}
