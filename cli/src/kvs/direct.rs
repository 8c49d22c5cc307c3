//! A store for two processes without a launcher, over one TCP connection. At each barrier they exchange a line of JSON.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Backend, KeyValueStore};

const DEFAULT_PORT: u16 = 7463;
const SERVER_RANK: usize = 0;
const CLIENT_RANK: usize = 1;
const LONGEST_LINE: u64 = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The other end may still be waiting out its own timeouts when this one reaches a barrier.
const BARRIER_ALLOWANCE: Duration = Duration::from_secs(60);

struct Direct {
    socket: BufReader<TcpStream>,
    own: HashMap<String, String>,
    unsent: Vec<(String, String)>,
    other: HashMap<String, String>,
}

/// Waits for one client, and ignores whatever else connects. `place` is a port, an address, or both.
pub(super) fn listen(subcommand: &str, place: Option<&str>, timeout: Duration) -> Result<KeyValueStore> {
    let default = DEFAULT_PORT.to_string();
    let place = place.unwrap_or(&default);
    let addresses = match place.parse::<u16>() {
        Ok(port) => vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()],
        Err(_) => resolve(place)?,
    };
    let listener = TcpListener::bind(&addresses[..]).with_context(|| format!("cannot listen on {place}"))?;
    let port = listener.local_addr()?.port();
    let host = rustix::system::uname().nodename().to_string_lossy().escape_debug().to_string();
    eprintln!("rsfab: waiting for `rsfab {subcommand} {host}:{port}` on the other host");
    loop {
        let (socket, client) = listener.accept()?;
        match handshake(subcommand, socket, SERVER_RANK, timeout) {
            Ok(store) => return Ok(store),
            Err(error) => eprintln!("rsfab: ignoring {client}: {error}"),
        }
    }
}

/// Connects to a server. It tries again while the connection is refused, since the server may only be starting.
pub(super) fn connect(subcommand: &str, server: &str, timeout: Duration) -> Result<KeyValueStore> {
    let addresses = resolve(server)?;
    let start = Instant::now();
    loop {
        let mut last_error = io::Error::from(ErrorKind::AddrNotAvailable);
        for address in &addresses {
            match TcpStream::connect_timeout(address, timeout) {
                Ok(socket) => {
                    return handshake(subcommand, socket, CLIENT_RANK, timeout)
                        .with_context(|| address.to_string());
                }
                Err(error) => last_error = error,
            }
        }
        if last_error.kind() != ErrorKind::ConnectionRefused || start.elapsed() >= timeout {
            let port = addresses.first().map_or(DEFAULT_PORT, SocketAddr::port);
            return Err(anyhow!(
                "cannot connect to {server}: {last_error}; run `rsfab {subcommand} --server` there, and let TCP port {port} in"
            ));
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

fn resolve(place: &str) -> Result<Vec<SocketAddr>> {
    let found = match place.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => return Ok(vec![(address, DEFAULT_PORT).into()]),
        Err(_) if place.contains(':') => place.to_socket_addrs(),
        Err(_) => (place, DEFAULT_PORT).to_socket_addrs(),
    };
    Ok(found.with_context(|| format!("cannot find {place}"))?.collect())
}

/// Checks that the other end runs `subcommand` too, and takes `rank` in a store of two.
fn handshake(subcommand: &str, socket: TcpStream, rank: usize, timeout: Duration) -> Result<KeyValueStore> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    let mut direct = Direct {
        socket: BufReader::new(socket),
        own: HashMap::new(),
        unsent: Vec::new(),
        other: HashMap::new(),
    };
    let greeting = format!("rsfab {subcommand} 1");
    ensure!(direct.exchange(&greeting).is_ok_and(|line| line == greeting), "it is not `rsfab {subcommand}`");
    direct
        .socket
        .get_ref()
        .set_read_timeout(Some(timeout.saturating_mul(2).saturating_add(BARRIER_ALLOWANCE)))?;
    Ok(KeyValueStore { backend: Box::new(direct), rank, size: 2 })
}

impl Direct {
    fn exchange(&mut self, line: &str) -> Result<String> {
        self.socket.get_mut().write_all(format!("{line}\n").as_bytes())?;
        let mut answer = String::new();
        self.socket.by_ref().take(LONGEST_LINE).read_line(&mut answer)?;
        ensure!(answer.pop() == Some('\n'), "the connection ended");
        Ok(answer)
    }
}

impl Backend for Direct {
    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.own.insert(key.into(), value.into());
        self.unsent.push((key.into(), value.into()));
        Ok(())
    }

    fn barrier(&mut self) -> Result<()> {
        let line = serde_json::to_string(&std::mem::take(&mut self.unsent))?;
        let answer = self.exchange(&line).context("lost touch with the other end")?;
        self.other.extend(serde_json::from_str::<Vec<(String, String)>>(&answer)?);
        Ok(())
    }

    fn get(&mut self, _: usize, key: &str) -> Result<String> {
        self.own
            .get(key)
            .or(self.other.get(key))
            .cloned()
            .with_context(|| format!("the other end sent no {key}"))
    }

    fn finalize(&mut self) -> Result<()> {
        Ok(())
    }
}
