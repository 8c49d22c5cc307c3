//! A named address vector: each process keeps its own table, and replays the changes of all from one file.
//!
//! The file is in /dev/shm while some process has it open. One that a killed job has left is emptied by the next.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, fcntl};
use rsfab::api::{Address, AddressChange, NO_ADDRESS, Name, WIRE_VERSION};
use sha2::{Digest, Sha256};

/// A record is an address and then a name. A removal has the address, and an insertion has `NO_ADDRESS` and the name.
const RECORD_LEN: usize = size_of::<Address>() + Name::LEN;
/// Whoever changes the file holds an exclusive lock on this byte.
const WRITER_LOCK: i64 = 0;
/// All who have the file open hold a shared lock on this byte.
const USER_LOCK: i64 = 1;

/// What [`Journal::open`] does if no process has the address vector open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfAbsent {
    Create,
    Fail,
}

/// One process's handle on the file of a named address vector.
///
/// To read, call [`replay`](Self::replay). To write, call [`begin_changes`](Self::begin_changes), `replay`,
/// [`append`](Self::append), `replay` again and [`end_changes`](Self::end_changes). Every process thus applies the same
/// changes in the same order, and gives each name the same address.
pub(super) struct Journal {
    file: Arc<File>,
    path: PathBuf,
    /// This many bytes of the file have been replayed.
    replayed: u64,
}

impl Journal {
    pub(super) fn open(name: &[u8], if_absent: IfAbsent) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let digest = Sha256::digest(name);
        let path = PathBuf::from(format!("/dev/shm/rsfab-av{WIRE_VERSION}-{user}-{digest:.32x}"));
        loop {
            let file = File::options()
                .read(true)
                .append(true)
                .create(if_absent == IfAbsent::Create)
                .mode(0o600)
                .custom_flags(libc::O_NOFOLLOW)
                .open(&path)?;
            if file.metadata()?.uid() != user {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            lock(&file, WRITER_LOCK, libc::F_WRLCK)?;
            // The file's last user may have removed it while this process waited for the lock.
            if file.metadata()?.nlink() == 0 {
                continue;
            }
            let journal = Self { file: file.into(), path: path.clone(), replayed: 0 };
            if journal.is_alone() {
                if if_absent == IfAbsent::Fail {
                    return Err(io::ErrorKind::NotFound.into());
                }
                journal.file.set_len(0)?;
            }
            lock(&journal.file, USER_LOCK, libc::F_RDLCK)?;
            return journal.end_changes().map(|()| journal);
        }
    }

    fn is_alone(&self) -> bool {
        try_lock(&self.file, USER_LOCK, libc::F_WRLCK).is_ok()
    }

    /// Keeps others from changing the file until [`Self::end_changes`].
    pub(super) fn begin_changes(&self) -> io::Result<()> {
        lock(&self.file, WRITER_LOCK, libc::F_WRLCK)
    }

    pub(super) fn end_changes(&self) -> io::Result<()> {
        lock(&self.file, WRITER_LOCK, libc::F_UNLCK)
    }

    /// Returns the changes that have been recorded since the last call.
    pub(super) fn replay(&mut self) -> io::Result<Vec<AddressChange>> {
        read_changes(&self.file, &mut self.replayed)
    }

    /// Returns a function that replays the file from its start, with a position of its own and without borrowing the
    /// journal. It ignores errors, which [`Self::replay`] meets too and reports.
    pub(super) fn change_reader(&self) -> impl FnMut() -> Vec<AddressChange> + Send + use<> {
        let file = self.file.clone();
        let mut replayed = 0;
        move || read_changes(&file, &mut replayed).unwrap_or_default()
    }

    /// Records all of the changes or none. This process's table gets them at the next replay, like any other's.
    pub(super) fn append(&mut self, changes: &[AddressChange]) -> io::Result<()> {
        let record = |change: &AddressChange| match change {
            AddressChange::Insert(name) => [&NO_ADDRESS.to_le_bytes(), name.bytes()].concat(),
            AddressChange::Remove(address) => [&address.to_le_bytes()[..], &[0; Name::LEN]].concat(),
        };
        let bytes: Vec<u8> = changes.iter().flat_map(record).collect();
        (&*self.file).write_all(&bytes).inspect_err(|_| _ = self.file.set_len(self.replayed))
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.begin_changes().is_ok() && self.is_alone() {
            _ = std::fs::remove_file(&self.path);
        }
        // A forked child may keep the descriptor, and with it the locks.
        _ = lock(&self.file, USER_LOCK, libc::F_UNLCK).and(self.end_changes());
    }
}

fn read_changes(file: &File, replayed: &mut u64) -> io::Result<Vec<AddressChange>> {
    let mut bytes =
        vec![0; file.metadata()?.len().saturating_sub(*replayed) as usize / RECORD_LEN * RECORD_LEN];
    file.read_exact_at(&mut bytes, *replayed)?;
    *replayed += bytes.len() as u64;
    let changes: Option<_> = bytes.chunks(RECORD_LEN).map(decode_record).collect();
    changes.ok_or(io::ErrorKind::InvalidData.into())
}

fn decode_record(record: &[u8]) -> Option<AddressChange> {
    let (address, name) = record.split_first_chunk()?;
    match Address::from_le_bytes(*address) {
        NO_ADDRESS => Name::restore(name).map(AddressChange::Insert),
        address => Some(AddressChange::Remove(address)),
    }
}

/// Takes or releases a lock on one byte, waiting for other holders.
///
/// The lock belongs to the descriptor, so that two vectors of one process exclude each other too.
fn lock(file: &File, byte: i64, lock_type: i32) -> io::Result<()> {
    let range = lock_range(byte, lock_type);
    retry_if_interrupted(|| fcntl(file, FcntlArg::F_OFD_SETLKW(&range)))
}

/// Takes a lock as [`lock`] does, but fails if it would have to wait.
fn try_lock(file: &File, byte: i64, lock_type: i32) -> io::Result<()> {
    let range = lock_range(byte, lock_type);
    retry_if_interrupted(|| fcntl(file, FcntlArg::F_OFD_SETLK(&range)))
}

fn lock_range(byte: i64, lock_type: i32) -> libc::flock {
    libc::flock { l_type: lock_type as _, l_whence: libc::SEEK_SET as _, l_start: byte, l_len: 1, l_pid: 0 }
}

fn retry_if_interrupted(call: impl Fn() -> nix::Result<i32>) -> io::Result<()> {
    loop {
        match call() {
            Err(nix::errno::Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}
