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

/// The address removed, or else the name inserted.
const RECORD: usize = size_of::<Address>() + Name::LEN;
/// The bytes that are locked: one by whoever changes the file, and one, shared, by all who have it open.
const CHANGING: i64 = 0;
const PRESENT: i64 = 1;

pub(super) struct Journal {
    file: Arc<File>,
    path: PathBuf,
    replayed: u64,
}

impl Journal {
    pub(super) fn open(name: &[u8], must_exist: bool) -> io::Result<Self> {
        let (user, digest) = (rustix::process::geteuid().as_raw(), Sha256::digest(name));
        let path = PathBuf::from(format!("/dev/shm/rsfab-av{WIRE_VERSION}-{user}-{digest:.32x}"));
        loop {
            let file = File::options()
                .read(true)
                .append(true)
                .create(!must_exist)
                .mode(0o600)
                .custom_flags(libc::O_NOFOLLOW)
                .open(&path)?;
            if file.metadata()?.uid() != user {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            lock(&file, CHANGING, libc::F_WRLCK, true)?;
            // Its last user has removed it meanwhile.
            if file.metadata()?.nlink() == 0 {
                continue;
            }
            let journal = Self { file: file.into(), path: path.clone(), replayed: 0 };
            if journal.is_alone() {
                if must_exist {
                    return Err(io::ErrorKind::NotFound.into());
                }
                journal.file.set_len(0)?;
            }
            lock(&journal.file, PRESENT, libc::F_RDLCK, true)?;
            return journal.end_changes().map(|()| journal);
        }
    }

    fn is_alone(&self) -> bool {
        lock(&self.file, PRESENT, libc::F_WRLCK, false).is_ok()
    }

    /// Keeps others from changing it. Replay it next.
    pub(super) fn begin_changes(&self) -> io::Result<()> {
        lock(&self.file, CHANGING, libc::F_WRLCK, true)
    }

    pub(super) fn end_changes(&self) -> io::Result<()> {
        lock(&self.file, CHANGING, libc::F_UNLCK, true)
    }

    /// The changes since the last call.
    pub(super) fn replay(&mut self) -> io::Result<Vec<AddressChange>> {
        read_changes(&self.file, &mut self.replayed)
    }

    /// Replays from the start, apart from [`Self::replay`] and without its lock. What it cannot read, that reports.
    pub(super) fn follower(&self) -> impl FnMut() -> Vec<AddressChange> + Send + use<> {
        let (file, mut replayed) = (self.file.clone(), 0);
        move || read_changes(&file, &mut replayed).unwrap_or_default()
    }

    /// Records all of them or none. This process's table gets them at the next replay, like any other's.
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
        _ = lock(&self.file, PRESENT, libc::F_UNLCK, true).and(self.end_changes());
    }
}

fn read_changes(file: &File, replayed: &mut u64) -> io::Result<Vec<AddressChange>> {
    let mut bytes = vec![0; file.metadata()?.len().saturating_sub(*replayed) as usize / RECORD * RECORD];
    file.read_exact_at(&mut bytes, *replayed)?;
    *replayed += bytes.len() as u64;
    let change = |record: &[u8]| match record
        .split_first_chunk()
        .map(|(address, name)| (Address::from_le_bytes(*address), name))?
    {
        (NO_ADDRESS, name) => Name::restore(name).map(AddressChange::Insert),
        (address, _) => Some(AddressChange::Remove(address)),
    };
    bytes.chunks(RECORD).map(change).collect::<Option<_>>().ok_or(io::ErrorKind::InvalidData.into())
}

/// The lock belongs to the descriptor, so that two vectors of one process exclude each other too.
fn lock(file: &File, byte: i64, kind: i32, waits: bool) -> io::Result<()> {
    let range =
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: byte, l_len: 1, l_pid: 0 };
    let request = || if waits { FcntlArg::F_OFD_SETLKW(&range) } else { FcntlArg::F_OFD_SETLK(&range) };
    loop {
        match fcntl(file, request()) {
            Err(nix::errno::Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}
